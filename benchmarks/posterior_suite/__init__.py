"""The checks of `posterior.py`."""
