"""From a table's columns, or from the names of files, to targets and metadata."""
