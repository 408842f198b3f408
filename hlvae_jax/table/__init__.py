"""DataFrames in, DataFrames out. The maths is all in `hlvae_jax.core`."""
