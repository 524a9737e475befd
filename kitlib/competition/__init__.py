"""kit.Competition: what the reader cannot work out, said in the recipe."""
