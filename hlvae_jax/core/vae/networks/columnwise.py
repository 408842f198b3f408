"""Networks for tables, in which every column has separate latents.

At initialization they form one Gaussian process per column: a cell determines the sites of its
column's latents, and those latents determine its likelihood. Zero-initialized residual MLPs and a
few shared latents learn the dependence between columns. All costs are linear in the column count.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import block_diag

from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.backend.fusion import sum_unrolled
from hlvae_jax.core.likelihoods import Categorical, Head, Hurdle, Likelihood, Ordinal

_MISSING_LOG_VARIANCE = 14.0  # added for a missing cell, which makes its site uninformative
_LOG_VARIANCE_OFFSET = 1  # the site of an observed cell starts with variance exp(−1)
_SHARED_MEAN_DIVISOR = 4  # the shared latents start near 0
_MAX_UNROLLED_FEATURES = 4  # unrolled products of this size fuse; batched ones are slow


class InitialMaps(NamedTuple):
    """The initial linear maps of one column."""

    to_latents: Float[np.ndarray, "features latents"]  # from a cell's encoding
    to_outputs: Float[np.ndarray, "latents outputs"]  # to its head's outputs


class ColumnEncoder(nn.Module):
    """An encoder of the sites of each column's latents, followed by those of the shared latents.

    Its input must end with the observed mask.

    Parameters
    ----------
    likelihood
        The likelihood of the model.
    n_shared, width
        The number of shared latents, and the width of the MLP that links the columns.

    Examples
    --------
    >>> encoder = networks.ColumnEncoder(model.likelihood, n_shared=3)
    >>> jax.eval_shape(encoder.init_with_output, key, jnp.ones((7, 4)))[0][0].shape
    (7, 5)
    """

    likelihood: Likelihood
    n_shared: int = 4
    width: int = 64

    @nn.compact
    @use_full_precision
    def __call__(self, inputs: Float[Array, "rows inputs"]) -> tuple[Array, Array]:
        features, observed_mask = jnp.split(inputs, [len(self.likelihood.input_columns)], axis=-1)
        mean_weights = [maps.to_latents for maps in _list_initial_maps(self.likelihood)]
        log_variance_weights = [0 * weights for weights in mean_weights]
        column_mean = _apply_column_maps(self, "mean", features, mean_weights)
        column_log_variance = _apply_column_maps(
            self, "log_variance", features, log_variance_weights
        )
        column_indices = compute_latent_column_indices(self.likelihood)
        missing_indicator = 1 - observed_mask[:, column_indices]
        column_log_variance += _MISSING_LOG_VARIANCE * missing_indicator - _LOG_VARIANCE_OFFSET
        shared_mean = nn.Dense(self.n_shared)(features) / _SHARED_MEAN_DIVISOR

        latent_count = len(column_indices) + self.n_shared
        residuals = _apply_residual_mlp(inputs, self.width, 2 * latent_count)
        mean_residual, log_variance_residual = jnp.split(residuals, 2, axis=-1)
        return (
            jnp.hstack([column_mean, shared_mean]) + mean_residual,
            jnp.hstack([column_log_variance, jnp.zeros_like(shared_mean)]) + log_variance_residual,
        )


class ColumnDecoder(nn.Module):
    """A decoder from the latents of `ColumnEncoder` to the heads' flat outputs.

    Parameters
    ----------
    likelihood, width
        As for `ColumnEncoder`.

    Examples
    --------
    >>> decoder = networks.ColumnDecoder(model.likelihood)
    >>> jax.eval_shape(decoder.init_with_output, key, jnp.ones((7, 5)))[0].shape
    (7, 2)
    """

    likelihood: Likelihood
    width: int = 64

    @nn.compact
    @use_full_precision
    def __call__(self, latents: Float[Array, "rows latents"]) -> Float[Array, "rows outputs"]:
        initial_weights = [maps.to_outputs for maps in _list_initial_maps(self.likelihood)]
        column_outputs = _apply_column_maps(self, "own", latents, initial_weights)
        return column_outputs + _apply_residual_mlp(latents, self.width, self.likelihood.n_outputs)


def compute_latent_column_indices(likelihood: Likelihood) -> np.ndarray:
    """Return the index of the column of each latent, without the shared latents that follow."""
    indices = []
    for head, maps in zip(likelihood.heads, _list_initial_maps(likelihood), strict=True):
        latents_per_column = maps.to_latents.shape[1]
        indices.append(np.tile(head.columns, latents_per_column))
    return np.concatenate(indices)


def build_initial_maps(head: Head, feature_count: int) -> InitialMaps:
    """Return the initial maps of a column of `head`, whose encoding has `feature_count` entries."""
    if isinstance(head, Hurdle):
        # Each atom has one indicator, one latent and one logit, after those of the base head.
        atom_map = 2 * np.eye(len(head.atoms))
        base_maps = build_initial_maps(head.base, feature_count - len(head.atoms))
        return InitialMaps(
            block_diag(base_maps.to_latents, atom_map), block_diag(base_maps.to_outputs, atom_map)
        )
    if isinstance(head, Ordinal):
        # The thermometer code sums to levels that are evenly spaced on [−1.5, 1.5].
        increments = np.full((feature_count, 1), 3 / (feature_count - 1))
        increments[0] = -1.5
        return InitialMaps(increments, np.array([[2.0]]))
    if isinstance(head, Categorical) and feature_count == 2:
        # A binary column has one latent, at ±1.
        return InitialMaps(np.array([[-1.0], [1.0]]), np.array([[2.0]]))
    if isinstance(head, Categorical):
        # Each level has one latent, and the logits are contrasts with the first level.
        contrasts = np.vstack([-np.ones(feature_count - 1), np.eye(feature_count - 1)])
        return InitialMaps(2 * np.eye(feature_count), 2 * contrasts)
    # A numeric column has one latent, which passes its first feature to its first output.
    return InitialMaps(np.eye(feature_count, 1), np.eye(1, head.n_outputs))


def _list_initial_maps(likelihood: Likelihood) -> list[InitialMaps]:
    return [
        build_initial_maps(head, feature_count)
        for head, feature_count in zip(likelihood.heads, likelihood.feature_counts, strict=True)
    ]


def _apply_residual_mlp(inputs: Array, width: int, output_size: int) -> Array:
    """Apply an MLP whose one hidden layer is half linear and half ReLU, and which starts at 0."""
    linear_units, relu_inputs = jnp.split(nn.Dense(width)(inputs), 2, axis=-1)
    activations = jnp.hstack([linear_units, nn.relu(relu_inputs)])
    return nn.Dense(output_size, kernel_init=nn.initializers.zeros)(activations) / np.sqrt(width)


def _apply_column_maps(
    module: nn.Module, name: str, inputs: Array, initial_weights: list[np.ndarray]
) -> Array:
    """Multiply each column's entries of `inputs` by a learned matrix of that column.

    `initial_weights` has one matrix per head. The input and the output are both ordered by head,
    then feature, then column.
    """
    head_outputs = []
    offset = 0
    for head_index, (head, initial_weight) in enumerate(
        zip(module.likelihood.heads, initial_weights, strict=True)
    ):
        feature_count = len(initial_weight)
        column_count = len(head.columns)
        tiled = np.repeat(initial_weight[..., None], column_count, axis=-1).astype(np.float32)
        weights = module.param(f"{name}{head_index}", lambda _, value: jnp.asarray(value), tiled)

        input_size = feature_count * column_count
        features = inputs[:, offset : offset + input_size].reshape(-1, feature_count, column_count)
        if feature_count <= _MAX_UNROLLED_FEATURES:
            outputs = sum_unrolled(
                features[:, index, None] * weight for index, weight in enumerate(weights)
            )
        else:
            outputs = jnp.einsum("rfc,fkc->rkc", features, weights)
        head_outputs.append(outputs.reshape(len(inputs), -1))
        offset += input_size
    return jnp.hstack(head_outputs)
