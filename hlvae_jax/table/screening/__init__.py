"""The validation of a single column's values before modeling."""
