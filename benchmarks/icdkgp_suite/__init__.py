"""The data sets, splits and methods of `icdkgp.py`."""
