"""Segmentation targets, from mask files or run lengths."""
