"""Decoding each image once: building, storing, finding and reading a cache."""
