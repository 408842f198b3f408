"""The features of a cell: its head's encoding, plus a linear-scale value for a log-encoded column.

A logarithm suits the bulk of a skewed column, but the column's tail dominates the squared error.
Features are ordered by head, then feature, then column.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.likelihoods import Likelihood
from hlvae_jax.core.likelihoods.base import OutcomeArray

# In standard deviations: the range in which the extra feature is nearly linear, and its clip.
_LINEAR_RANGE = 4.0
_MAX_Z_SCORE = 1e3

Features = Float[Array, "*rows features"]


def count_features(likelihood: Likelihood) -> list[int]:
    """Return the number of features of one cell, for each head."""
    return [
        encoding_size + 1 if head.encodes_logarithm else encoding_size
        for head, encoding_size in zip(likelihood.heads, likelihood.feature_counts, strict=True)
    ]


def compute_column_indices(likelihood: Likelihood) -> np.ndarray:
    """Return the index of the column of each feature."""
    indices = [
        np.tile(head.columns, feature_count)
        for head, feature_count in zip(likelihood.heads, count_features(likelihood), strict=True)
    ]
    return np.concatenate(indices)


def encode_values(
    likelihood: Likelihood,
    head_params: PyTree,
    scales: PyTree,
    values: OutcomeArray,
    observed_mask: Array,
) -> Features:
    """Return the features of the observed cells of `values`, and 0 for the missing cells."""
    encodings = likelihood.encode_by_head(head_params, values, observed_mask)
    safe_values = jnp.where(observed_mask, values, scales["centre"])
    return _concatenate_features(
        likelihood, scales, encodings, likelihood.split_columns(safe_values)
    )


def compute_expected_features(
    likelihood: Likelihood, head_params: PyTree, scales: PyTree, outputs: list[Array]
) -> Features:
    """Approximate the mean of `encode_values`, for cells that follow the heads at `outputs`."""
    encodings = [
        head.compute_expected_encoding(params["free"], output)
        for head, params, output in zip(likelihood.heads, head_params, outputs, strict=True)
    ]
    means = likelihood.compute_expectations(head_params, outputs)
    return _concatenate_features(likelihood, scales, encodings, means)


def _concatenate_features(
    likelihood: Likelihood, scales: PyTree, encodings: list[Array], head_values: list[Array]
) -> Features:
    centers = likelihood.split_columns(scales["centre"])
    stds = likelihood.split_columns(scales["unit"])
    features = []
    for index, head in enumerate(likelihood.heads):
        features += list(encodings[index])
        if head.encodes_logarithm:
            z_score = (head_values[index] - centers[index]) / stds[index]
            z_score = z_score.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
            features.append(_LINEAR_RANGE * jnp.arcsinh(z_score / _LINEAR_RANGE))
    return jnp.concatenate(features, axis=-1)
