"""Fully connected networks, for tables (the paper's Table 6)."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hlvae_jax.core.backend.devices import select_network_dtype


class MLPEncoder(nn.Module):
    """An encoder with ReLU layers of the `hidden` widths, which outputs `n_latent` latents.

    Examples
    --------
    >>> encoder = networks.MLPEncoder(n_latent=3, hidden=(32, 32))
    >>> jax.eval_shape(encoder.init_with_output, key, jnp.ones((7, 4)))[0][0].shape
    (7, 3)
    """

    n_latent: int
    hidden: tuple[int, ...] = (50,)

    @nn.compact
    def __call__(self, inputs: Float[Array, "rows inputs"]) -> tuple[Array, Array]:
        outputs = apply_mlp(inputs, self.hidden, 2 * self.n_latent)
        mean, log_variance = jnp.split(outputs, 2, axis=-1)
        return mean, log_variance


class MLPDecoder(nn.Module):
    """A decoder with ReLU layers of the `hidden` widths, and `depth` (U) features per column.

    With `depth=None` it returns `n_columns` outputs directly, and there is no homogeneous layer.

    Examples
    --------
    >>> decoder = networks.MLPDecoder(n_columns=4)
    >>> jax.eval_shape(decoder.init_with_output, key, jnp.ones((7, 3)))[0].shape
    (7, 4, 5)
    """

    n_columns: int
    hidden: tuple[int, ...] = (50,)
    depth: int | None = 5

    @nn.compact
    def __call__(
        self, latents: Float[Array, "rows latents"]
    ) -> Float[Array, "rows columns *depth"]:
        if self.depth is None:
            return apply_mlp(latents, self.hidden, self.n_columns)
        homogeneous_layer = apply_mlp(latents, self.hidden, self.n_columns * self.depth)
        return homogeneous_layer.reshape(-1, self.n_columns, self.depth)


def apply_mlp(inputs: Array, layer_widths: tuple[int, ...], output_size: int) -> Array:
    """Apply ReLU layers of `layer_widths` and a linear output layer, as submodules of the caller.

    On a GPU or TPU they compute in bfloat16; the parameters and the result keep their precision.
    """
    dense_fn = partial(nn.Dense, dtype=select_network_dtype(inputs))
    output_dtype = jnp.promote_types(inputs.dtype, jnp.float32)
    activations = inputs
    for width in layer_widths:
        activations = nn.relu(dense_fn(width)(activations))
    return dense_fn(output_size)(activations).astype(output_dtype)
