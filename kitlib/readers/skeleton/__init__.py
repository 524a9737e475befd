"""What the reader says when it gives up: the files that it found, and a kit.Competition to start from."""
