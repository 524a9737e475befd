"""Measurements behind the figures in benchmarks/README.md. Run `python -m benchmarks --help`."""
