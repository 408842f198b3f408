"""The ICDKGP of the paper: a state-space mean and a deep-kernel GP with inducing clusters."""
