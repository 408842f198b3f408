"""Gaussian processes: kernels, the additive prior (Eq. 2), and conditioning on Gaussian sites."""
