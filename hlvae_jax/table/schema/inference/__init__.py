"""Inference of a schema from training data, before any model is fitted.

`table_schema` determines each column's kind, levels and units. `longitudinal` then adds Box-Cox
powers, outlier thresholds and periodic terms, from observed values sorted by subject and time.
"""
