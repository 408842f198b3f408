"""The inference of the HL-VAE paper, with the exact KL and its bound (Eq. 6), and its baselines."""
