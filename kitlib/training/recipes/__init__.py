"""The user's code: running it, comparing it, and saying what is wrong with it."""
