"""The correction's inputs for a row with a missing outcome, from its subject's observed rows."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from hlvae_jax.core.data import history
from hlvae_jax.core.data.batch import Batch

RowValues = Float[Array, "blocks slots"]

_MAX_ABS_FEATURE = 8


def compute_features(
    batch: Batch,
    inputs: Array,
    population_mean: RowValues,
    robust_mean: RowValues,
    mean: RowValues,
    std: RowValues,
    time_step: Array,
) -> Float[Array, "blocks slots features"]:
    """Return the features of each row. Their constant factors give them about unit scale.

    `mean` and `std` are the mixed model's predictive moments, and `robust_mean` is its mean with
    outliers downweighted. `time_step` is the typical time between visits.
    """
    observed = batch.observed
    residuals = jnp.where(observed, batch.values - population_mean[..., None], 0)
    subject_effect = (mean - population_mean)[..., None]
    scale = std[..., None]

    # The two previous and the two next observed values: their surprise and their proximity.
    time = batch.covariates[..., 0] / time_step
    features = []
    for slot, distance in zip(*history.find_neighbors(batch.subject, time, observed), strict=True):
        second_slot = _gather_slots(slot, slot)
        second_distance = distance + _gather_slots(distance, slot)
        for neighbor_slot, neighbor_distance in (slot, distance), (second_slot, second_distance):
            z_score = (_gather_slots(residuals, neighbor_slot) - subject_effect) / scale
            features.append(jnp.where(jnp.isfinite(neighbor_distance), jnp.arcsinh(z_score), 0))
            features.append(4 / (2 + neighbor_distance))

    # Summaries of the subject's other observed rows.
    summands = jnp.dstack([observed, residuals, observed * inputs])
    sums = history.sum_other_rows(batch.subject, summands)
    count = sums[..., :1]
    divisor = count.clip(1)
    mean_residual = sums[..., 1:2] / divisor
    abs_errors = observed * abs(residuals - mean_residual)
    roughness = history.sum_other_rows(batch.subject, abs_errors) / divisor
    input_changes = jnp.where(count > 0, inputs - sums[..., 2:] / divisor, 0)
    features += [
        jnp.arcsinh((mean_residual - subject_effect) / scale),
        jnp.arcsinh(roughness / scale),
        8 * (robust_mean - mean)[..., None] / scale,
        2 / (1 + count),
        subject_effect,
        mean[..., None],
        jnp.log(scale) + 1,
        inputs,
        input_changes,
    ]
    return jnp.dstack(features).clip(-_MAX_ABS_FEATURE, _MAX_ABS_FEATURE)


def _gather_slots(cells: Array, slots: Array) -> Array:
    return history.gather_slots(cells, slots[None])[0]
