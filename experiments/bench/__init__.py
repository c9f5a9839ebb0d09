"""Benchmarks against other libraries: `python -m experiments.bench NAME`."""
