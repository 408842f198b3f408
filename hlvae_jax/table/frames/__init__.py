"""One interface to the columns of pandas and polars frames, and the parsers of their values."""
