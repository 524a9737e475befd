"""A recipe's run: its folds, its folder, and its predictions."""
