"""A column's value as a sum of smooth steps in its latent, whose mean has a closed form."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.copula.model import Joint, compute_mean_knot_values
from hlvae_jax.core.copula.residual.network import GaussianMixture
from hlvae_jax.core.training.steps import TrainState

_STEP_COUNT = 16
_INTERVALS_PER_STEP = 32
_LATENT_GRID = np.linspace(-5, 5, _STEP_COUNT * _INTERVALS_PER_STEP + 1)
_MIN_INDICATOR_STD = 0.3  # keeps a rare level from dominating the squared error
# Φ(z) ≈ sigmoid(z (a + b z²)). Without b, the tails are too heavy for a skewed column's last steps.
_CDF_LINEAR = 1.5976
_CDF_CUBIC = 0.070566
_MAX_SQUARED_SCORE = 100


class StepFunction(NamedTuple):
    """value(z) = Σ increment · Φ((z − location) / √variance), for each latent z.

    The value is in standard deviations of the column, and is 0 at the lower end of the grid.
    """

    increment: Float[np.ndarray, "latents steps"]
    location: Float[np.ndarray, "latents steps"]
    variance: Float[np.ndarray, "latents steps"]


def fit_step_function(
    model: Joint, state: TrainState, values: np.ndarray
) -> tuple[StepFunction, Float[np.ndarray, "rows latents"]]:
    """Return the step function of each latent, and `values` on the scale of those functions.

    The value of an unordered column's latent is the indicator of its level.
    """
    marginal_transforms = transforms.MarginalTransforms(
        **state.buffers["joint"]["marginal_transforms"]
    )
    knot_values = compute_mean_knot_values(state)
    values = values[:, model.latent_column_indices].astype(np.float32)
    curves = []
    for latent, column in enumerate(model.latent_column_indices):
        support = model.supports[column]
        if support.unordered:
            is_level = values[:, latent] == marginal_transforms.level[latent]
            values[:, latent] = np.where(np.isnan(values[:, latent]), np.nan, is_level)
            curves.append((_LATENT_GRID > 0).astype(float))
        else:
            knots = marginal_transforms.knots[latent]
            curves.append(
                transforms.decode_latents(support, knots, knot_values[latent], _LATENT_GRID)
            )
    grid_values = np.array(curves)

    observed_count = (~np.isnan(values)).sum(0).clip(1)
    mean = np.nansum(values, 0) / observed_count
    std = np.sqrt(np.nansum((values - mean) ** 2, 0) / observed_count)
    is_indicator = marginal_transforms.level >= 0
    std = np.where(is_indicator, np.maximum(std, _MIN_INDICATOR_STD), std).clip(1e-12)

    scaled_values = np.float32((values - grid_values[:, 0]) / std)
    return _match_step_moments(grid_values / std[:, None]), scaled_values


def _match_step_moments(grid_values: Float[np.ndarray, "latents grid"]) -> StepFunction:
    """Give each step the total, the mean and the variance of the increments in its grid range."""
    increments = np.diff(grid_values).reshape(len(grid_values), _STEP_COUNT, -1).clip(1e-12, 1e3)
    midpoints = ((_LATENT_GRID[1:] + _LATENT_GRID[:-1]) / 2).reshape(_STEP_COUNT, -1)
    total = increments.sum(-1)
    location = np.vecdot(increments, midpoints) / total
    variance = np.vecdot(increments, (midpoints - location[..., None]) ** 2) / total
    return StepFunction(*np.float32([total, location, variance]))


def compute_mean(
    step_function: StepFunction, mixture: GaussianMixture, latent_index: Int[Any, " cells"]
) -> Float[Array, " cells"]:
    """Return the mean value of each cell, whose latent has the distribution `mixture`."""

    def gather_cells(field: Any) -> Float[Array, "steps 1 cells"]:
        return field[latent_index].T[:, None]

    increment, location, variance = map(gather_cells, step_function)
    z_scores = (mixture.mean - location) * jax.lax.rsqrt(mixture.variance + variance)
    squared_scores = jnp.minimum(z_scores**2, _MAX_SQUARED_SCORE)
    probabilities = jax.nn.sigmoid(z_scores * (_CDF_LINEAR + _CDF_CUBIC * squared_scores))
    return (increment * probabilities * jnp.exp(mixture.log_weight)).sum((0, 1))
