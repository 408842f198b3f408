"""The default ICDKGP: a linear mixed model with two cross-fitted ensembles of networks."""
