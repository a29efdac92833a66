"""Measurements of speed and accuracy. Run them from a checkout: `python -m benchmarks.NAME`."""
