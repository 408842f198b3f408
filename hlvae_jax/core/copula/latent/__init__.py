"""The latent Gaussian process of the copula model: its design, transforms and conditioning."""
