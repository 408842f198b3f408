"""The network that maps a cell's inputs to a Gaussian mixture for its latent.

The mixture starts near the copula model's marginal. One network serves all columns. Each latent
has separate biases and gains, and a few linear projections of the other cells in its row.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.backend.fusion import prevent_fusion, subtract_max, sum_unrolled
from hlvae_jax.core.copula.latent import posterior
from hlvae_jax.core.copula.residual.context import CellInputs

# A narrow and a wide component, and one each for a repeat of the previous and of the next value.
_INITIAL_LOG_SCALES = np.array([-0.1, 0.25, -0.7, -0.7], np.float32)[:, None]
_INITIAL_LOGITS = np.array([0, -1, -3, -3], np.float32)[:, None]
COMPONENT_COUNT = len(_INITIAL_LOGITS)

_PROJECTION_COUNT = 4
# A location, a scale and a logit for each component, after a common shift and a common scale.
_OUTPUT_COUNT = 3 * COMPONENT_COUNT + 2
_MAX_LOG_SCALE = 3.0  # of a component's standard deviation, relative to the copula model's


class GaussianMixture(NamedTuple):
    """The Gaussian mixture of each cell's latent."""

    mean: Float[Array, "components cells"]
    variance: Float[Array, "components cells"]
    log_weight: Float[Array, "components cells"]


def init(
    rng: np.random.Generator, inputs: CellInputs, latent_count: int, width: int, depth: int
) -> PyTree:
    """Return one member's parameters, whose outputs are 0. Only the shapes of `inputs` matter."""
    feature_arrays = inputs.row_features, inputs.cell_features, inputs.baselines
    feature_count = sum(array.shape[-1] for array in feature_arrays)
    input_count = feature_count + 1 + _PROJECTION_COUNT  # the 1 is the copula model's mean
    per_latent_count = 2 * width + _OUTPUT_COUNT + _PROJECTION_COUNT * 2 * latent_count

    def sample_weights(*shape: int) -> np.ndarray:
        return rng.normal(size=shape) / np.sqrt(shape[-2])

    return {
        "first_kernel": sample_weights(input_count, width) / 2,
        "later_kernel": sample_weights(depth, width, width),
        "later_bias": np.zeros((depth, width)),
        "last_kernel": np.zeros((width, _OUTPUT_COUNT)),
        "last_bias": np.zeros(_OUTPUT_COUNT),
        "per_latent_kernel": np.zeros((latent_count, per_latent_count)),
    }


@use_full_precision
def apply_member(params: PyTree, inputs: CellInputs) -> Float[Array, "outputs cells"]:
    """Return the raw outputs of one member. An ensemble averages those of its members."""
    latent_count = len(params["per_latent_kernel"])
    width = len(params["last_kernel"])
    cell_params = params["per_latent_kernel"].at[inputs.latent_index].get(mode="promise_in_bounds")
    split_points = np.cumsum([width, width, _OUTPUT_COUNT])
    input_bias, gain, output_bias, slopes = jnp.split(cell_params, split_points, axis=1)

    slopes = slopes.reshape(len(cell_params), _PROJECTION_COUNT, -1)
    projections = jnp.matvec(slopes, inputs.row_features[:, : 2 * latent_count])
    features: list[Array | np.ndarray] = [
        inputs.row_features,
        inputs.cell_features,
        jnp.arcsinh(_standardize_baselines(inputs)),
        inputs.mean[:, None],
        projections,
    ]
    activations = jnp.hstack(features) @ params["first_kernel"] + input_bias
    for kernel, bias in zip(params["later_kernel"], params["later_bias"], strict=True):
        activations += jax.nn.silu(activations) @ kernel + bias
    result = (jax.nn.silu(activations) * (1 + gain)) @ params["last_kernel"] / np.sqrt(width)

    # The first projection also has a skip connection to the common shift.
    skip_connection = jnp.pad(projections[:, :1] / 4, ((0, 0), (0, _OUTPUT_COUNT - 1)))
    result += output_bias + params["last_bias"] + skip_connection
    return prevent_fusion(result.T)


def build_mixture(
    raw_outputs: Float[Array, "outputs cells"], inputs: CellInputs
) -> GaussianMixture:
    """Return the mixture that `raw_outputs` define, relative to the copula model's marginal."""
    common, offsets, log_scales, logits = jnp.split(raw_outputs, 2 + COMPONENT_COUNT * np.arange(3))
    common_shift, common_log_scale = common
    neighbor_values = _standardize_baselines(inputs).T[:2]
    locations = jnp.concatenate([common_shift + offsets[:2], neighbor_values + offsets[2:] / 4])
    log_scales = _INITIAL_LOG_SCALES + common_log_scale + log_scales
    log_scales = _MAX_LOG_SCALE * jnp.tanh(log_scales / _MAX_LOG_SCALE)
    logits = 2 * logits + _INITIAL_LOGITS
    return GaussianMixture(
        mean=inputs.mean + inputs.std * locations,
        variance=inputs.std**2 * jnp.exp(2 * log_scales),
        log_weight=logits - _compute_logsumexp(logits),
    )


def compute_log_likelihood_ratio(
    network_mixture: GaussianMixture, inputs: CellInputs, intervals: posterior.Intervals
) -> Float[Array, " cells"]:
    """Return log p(`intervals` | `network_mixture`) − log p(`intervals` | copula model)."""
    means = jnp.vstack([inputs.mean, network_mixture.mean])
    variances = jnp.vstack([inputs.std**2, network_mixture.variance])
    log_probabilities = posterior.compute_log_probability(intervals, means, variances)
    component_terms = prevent_fusion(log_probabilities[1:] + network_mixture.log_weight)
    return _compute_logsumexp(component_terms) - log_probabilities[0]


def _standardize_baselines(inputs: CellInputs) -> Float[Array, "cells baselines"]:
    """Return the baselines' z-scores under the copula model, and 0 where one is unavailable."""
    return jnp.nan_to_num(inputs.baselines - inputs.mean[:, None]) / inputs.std[:, None]


def _compute_logsumexp(terms: Array) -> Array:
    shifted_terms, maximum = subtract_max(terms)
    return maximum + jnp.log(sum_unrolled(jnp.exp(shifted_terms)))
