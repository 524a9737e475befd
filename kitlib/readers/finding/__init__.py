"""Where a data set's pictures lie, and which of them each id names."""
