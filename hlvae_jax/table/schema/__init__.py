"""Descriptions of a table's columns: their kinds, levels, missing-value codes and prior terms.

The subpackage `inference` derives these descriptions from training data.
"""
