"""The data sets, methods, protocols and report of `paper.py`."""
