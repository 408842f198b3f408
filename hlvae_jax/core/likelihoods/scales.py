"""Per-column standardization, so that the networks' inputs and outputs are of order 1.

The location and the scale are estimated once, and are stored among a head's free parameters.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hlvae_jax.core.backend.fusion import materialize_result

_MAX_Z_SCORE = 8.0  # Clipping limits the effect of an outlier on the networks.
_MIN_SCALE = 1e-12  # A column with a smaller standard deviation is constant, and has the scale 1.
_MIN_SOFTPLUS_INPUT = -30  # This keeps the mean positive in float32.
_MAX_LOG_DISPERSION = 7


def fit_scaler(values: np.ma.MaskedArray) -> dict[str, np.ndarray]:
    """Return the location (mean) and the scale (standard deviation) of each column of `values`."""
    std = values.std(0).filled(0)
    return {"centre": values.mean(0).filled(0), "unit": np.where(std > _MIN_SCALE, std, 1)}


def get_location_and_scale(params: PyTree) -> tuple[Array, Array]:
    """Return the location and the scale in `params`, without gradients, so they are not trained."""
    return jax.lax.stop_gradient((params["centre"], params["unit"]))


def standardize_values(params: PyTree, values: Array) -> Array:
    """Return (values − location) / scale, clipped to ±`_MAX_Z_SCORE`."""
    location, scale = get_location_and_scale(params)
    return jnp.clip((values - location) / scale, -_MAX_Z_SCORE, _MAX_Z_SCORE)


def init_mean_and_shape(
    values: np.ma.MaskedArray, log_values: np.ma.MaskedArray
) -> tuple[np.ndarray, PyTree]:
    """Return initial outputs and parameters for `compute_mean_and_shape`.

    They give about the column's mean, and part of its dispersion: the latents explain the rest.
    """
    params = fit_scaler(log_values)
    log_location = params["centre"]
    log_scale = params["unit"]
    mean = values.mean(0).filled(1)
    linear_tail_start = 2 * mean + values.std(0).filled(0) / 2
    # This inverts the link function at `mean`.
    linear_predictor = np.log(linear_tail_start * np.expm1(mean / linear_tail_start))
    mean_output = (linear_predictor - log_location) / log_scale
    outputs = np.stack([mean_output - log_scale / 4, np.full_like(mean_output, -1)])
    return outputs, params | {"log_knee": np.log(linear_tail_start)}


@materialize_result
def compute_mean_and_shape(params: PyTree, outputs: Array) -> tuple[Array, Array]:
    """Return the mean c softplus(location + scale h₁ − log c), and the shape exp(−h₂) / scale².

    The mean is about exp(location + scale h₁) below c, a point in the column's upper tail, and is
    linear in h₁ above it. With an exponential link, one extreme visit would give that subject's
    other visits implausibly large means.
    """
    location, scale = get_location_and_scale(params)
    log_tail_start = jax.lax.stop_gradient(params["log_knee"])
    log_ratio = jnp.maximum(location + scale * outputs[0] - log_tail_start, _MIN_SOFTPLUS_INPUT)
    mean = jnp.exp(log_tail_start) * jax.nn.softplus(log_ratio)
    log_dispersion = jnp.clip(outputs[1], -_MAX_LOG_DISPERSION, _MAX_LOG_DISPERSION)
    return mean, jnp.exp(-log_dispersion) / scale**2
