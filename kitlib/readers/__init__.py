"""The built-in reading of a competition: layouts, tables, labels and folds."""
