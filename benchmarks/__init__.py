"""Measurements behind the figures in docs/speed.md. Run `python -m benchmarks --help`."""
