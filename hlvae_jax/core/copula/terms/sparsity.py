"""The heavy-tailed prior of parameters that are mostly near 0, and sometimes large."""

import jax.numpy as jnp
from jaxtyping import Array


def compute_sparse_log_prior(x: Array, scale: float) -> Array:
    """Return the log density of Student's t with 2 degrees of freedom, up to a constant."""
    return -1.5 * jnp.log1p((x / scale) ** 2 / 2)
