"""Kaggle's particulars: its mounts and limits, bundling, rehearsing and its command line."""
