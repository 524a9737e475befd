"""From files to a Dataset: tables, source formats, decoding and folds."""
