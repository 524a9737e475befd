"""How predictions are spelled in a sample submission's rows and cells."""
