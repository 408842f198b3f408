"""Long-format arrays, their fixed-shape batches, within-subject operations and held-out masks."""
