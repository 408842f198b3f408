"""Summaries of an outcome that is rounded, or is modeled on the scale of a link function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import special

from hlvae_jax.core.icdkgp.common.conditioning import MixtureComponents
from hlvae_jax.core.training.steps import TrainState

InverseLink = Callable[[np.ndarray], np.ndarray]  # increasing; from the model's scale to the data's

# In scales below the location. A lower truncation point would put the mean outside its interval.
_MAX_TRUNCATION_DEPTH = 1.5
_QUADRATURE_Z_SCORES = np.linspace(-3.5, 3.5, 21)


def compute_interval_log_probability(
    state: TrainState, components: MixtureComponents, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Return each row's log P(`lower` < y < `upper`). The bounds have the shape (rows, 1)."""
    calibration = jax.device_get(state.buffers["calibration"])
    scale = np.sqrt(calibration["factor"] * components.variance)
    lower_score = (lower - components.mean) / scale
    upper_score = (upper - components.mean) / scale
    sign = np.where(lower_score > 0, -1.0, 1.0)  # the lower tail has no cancellation
    upper_cdf = special.stdtr(calibration["freedom"], sign * upper_score)
    lower_cdf = special.stdtr(calibration["freedom"], sign * lower_score)
    probabilities = np.exp(components.log_weight) * abs(upper_cdf - lower_cdf)
    return np.log(probabilities.sum(1, keepdims=True) + 1e-300)


def compute_linked_mean(
    state: TrainState, components: MixtureComponents, inverse_link_fn: InverseLink
) -> np.ndarray:
    """Return each row's E[inverse_link_fn(min(y, upper bound))], by quadrature.

    The bound is needed because the exponential of a Student t has no mean, and that of a row with
    an extreme covariate is implausibly large.
    """
    calibration = jax.device_get(state.buffers["calibration"])
    scale = np.sqrt(calibration["factor"] * components.variance)
    transform_fn = build_node_transform(components.mean, scale, components.upper_bound)
    component_means = 0.0
    for node, weight in zip(*build_quadrature(calibration["freedom"]), strict=True):
        component_means += weight * inverse_link_fn(transform_fn(node))
    return (np.exp(components.log_weight) * component_means).sum(1, keepdims=True)


def build_quadrature(degrees_of_freedom: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and the weights for an expectation under a standard Student t."""
    nodes = special.stdtrit(degrees_of_freedom, special.ndtr(_QUADRATURE_Z_SCORES))
    return nodes, special.softmax(-(_QUADRATURE_Z_SCORES**2) / 2)


def build_node_transform(location: Any, scale: Any, upper_bound: Any) -> Callable[[Any], Any]:
    """Return the map t ↦ min(location + scale · t, upper_bound), for NumPy or JAX arrays.

    A bound that lies far below `location` is raised.
    """
    xp = scale.__array_namespace__()
    upper_bound = xp.maximum(upper_bound, location - _MAX_TRUNCATION_DEPTH * scale)
    return lambda nodes: xp.minimum(location + scale * nodes, upper_bound)
