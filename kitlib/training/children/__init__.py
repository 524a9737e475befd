"""Training in child processes, and watching over them."""
