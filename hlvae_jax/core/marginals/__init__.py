"""Marginal distributions: Box-Cox and piecewise linear transforms, and normal scores."""
