"""Imputation of a frame's missing cells from a model's predictions, subject to the rules."""
