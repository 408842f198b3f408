"""The checks of `benchmarks/draws.py`."""
