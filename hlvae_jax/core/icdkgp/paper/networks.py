"""The encoder g of the deep kernel, and the state-space mean μ."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.icdkgp.common import population
from hlvae_jax.core.icdkgp.common.config import Form


def init_layers(rng: np.random.Generator, *widths: int) -> PyTree:
    """Return dense layers between `widths`, with weights and biases from U(±1 / √inputs)."""
    layers = []
    for input_count, output_count in pairwise(widths):
        kernel = rng.uniform(-1, 1, (input_count, output_count)) / np.sqrt(input_count)
        bias = rng.uniform(-1, 1, output_count) / np.sqrt(input_count)
        layers.append({"kernel": kernel, "bias": bias})
    return layers


def apply_layers(
    layers: PyTree, inputs: Array, dropout: float = 0.0, key: PRNGKeyArray | None = None
) -> Array:
    """Apply dense `layers` with CELU between them, and with `dropout` if there is a `key`."""
    *inner_layers, output_layer = layers
    dropout_masks = jnp.ones(len(inner_layers), inputs.dtype)
    if dropout and key is not None:
        shape = len(inner_layers), *inputs.shape[:-1], len(output_layer["kernel"])
        is_retained = jax.random.bernoulli(key, 1 - dropout, shape)
        dropout_masks = is_retained.astype(inputs.dtype) / (1 - dropout)
    activations = inputs
    for layer, mask in zip(inner_layers, jnp.unstack(dropout_masks), strict=True):
        preactivations = linalg.matmul(activations, layer["kernel"]) + layer["bias"]
        activations = jax.nn.celu(preactivations) * mask
    return linalg.matmul(activations, output_layer["kernel"]) + output_layer["bias"]


def compute_latent_points(
    form: Form,
    params: PyTree,
    covariates: Float[Array, "*rows q"],
    embedding_index: Int[Array, "*rows"],
    key: PRNGKeyArray | None = None,
) -> Float[Array, "*rows d"]:
    """Return e = [g(x); h]. `embedding_index` selects rows of h, and a `key` enables dropout."""
    inputs = covariates[..., : population.count_inputs(params)]
    encoded = apply_layers(params["encoder"], inputs, form.dropout, key)
    if not form.embedding:
        return encoded
    return jnp.concatenate([encoded, jnp.asarray(params["subjects"])[embedding_index]], axis=-1)


def select_encoder_params(params: PyTree) -> PyTree:
    """Return the groups of `params` that determine the latent points."""
    return {name: params[name] for name in ("encoder", "subjects") if name in params}


def freeze_encoder(params: PyTree, latent_points: np.ndarray) -> PyTree:
    """Return μ's copy of the encoder, with the mean and the pooled scale of `latent_points`."""
    pooled_std = np.sqrt(latent_points.var(0).mean()) or 1.0
    return select_encoder_params(params) | {"centre": latent_points.mean(0), "unit": pooled_std}


def init_state_space_mean(
    rng: np.random.Generator, state_count: int, point_size: int, width: int
) -> PyTree:
    """Return parameters for which μ is 0."""
    inner_layer, output_layer = init_layers(rng, point_size, width, 1)
    states = rng.normal(0, point_size**-0.5, (state_count, point_size))
    return {"states": states, "layers": [inner_layer, jax.tree.map(np.zeros_like, output_layer)]}


def compute_state_space_mean(
    params: PyTree, points: Float[Array, "*rows d"]
) -> Float[Array, "*rows"]:
    """Return μ = MLP(Cᵀ softmax(C ẽ)), which changes sharply where the dominant state does."""
    state_weights = jax.nn.softmax(linalg.matmul(points, params["states"].T))
    return apply_layers(params["layers"], linalg.matmul(state_weights, params["states"]))[..., 0]
