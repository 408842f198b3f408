"""The subject process: a level, a slope, serial correlation, and a level that jumps.

Given the number of jumps before each visit, it is a Gaussian process with the kernel of
`build_prior`. Jumps arrive at a constant rate. The Kalman filter updates the state under "no jump"
and under "one jump" since the last observed visit, and merges the two Gaussians by their moments.
It is exact without jumps, and its cost is linear in the visits. If `buffers["on"]["jumps"]` is 0,
the jump count grows linearly in time, and that level drifts like the serial term.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from hlvae_jax.core.backend.fusion import prevent_fusion, sum_unrolled
from hlvae_jax.core.data import history
from hlvae_jax.core.gp import kernels
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.icdkgp.common.config import Form

_MAX_JUMP_RATE = 0.25  # per typical time step; more frequent jumps are serial correlation
_JUMP_PATH_COUNT = 32


class Visits(NamedTuple):
    """Blocks of rows, with each subject's rows in time order."""

    subject: Int[Array, "blocks slots"]
    time: Float[Array, "blocks slots"]
    observed: Bool[Array, "blocks slots"]
    noise_variance: Float[Array, "blocks slots"]  # without `Form.noise_floor`


class Innovations(NamedTuple):
    """Each observed row given the earlier rows of its subject. The scalars are 0 in other rows."""

    log_density: Float[Array, "blocks slots"]
    precision: Float[Array, "blocks slots"]
    error: Float[Array, "blocks slots"]  # of the predictive mean
    columns: Float[Array, "blocks slots k"]  # weighted by the posterior probability of a jump


class _FilterInput(NamedTuple):
    """One slot of all blocks. The first axis of three fields runs over the jump counts, 0 and 1."""

    transition: Array  # (counts, terms, blocks): the diagonal of the transition matrix
    process_variance: Array  # (counts, terms, blocks)
    loading: Array  # (terms, blocks): the observation vector
    log_prior: Array  # (counts, blocks)
    noise_variance: Array  # (blocks,)
    observed: Array  # (blocks,)
    values: Array  # (k, blocks)


def build_prior(form: Form) -> Prior:
    """Return the prior on two covariates: time, and the number of jumps so far."""
    kernel: kernels.Kernel = kernels.Sum()
    if form.courses:
        kernel = kernels.Constant() + kernels.Linear(0) + kernels.Exponential(0)
    if form.jumps:
        kernel += kernels.Counted(1)
    return Prior(subject=kernel, noise=form.noise_floor)


def center_time(params: PyTree, time: Array) -> Array:
    """Return `time` relative to the origin, at which the level and the slope are uncorrelated."""
    return time - params["subject_process"].get("origin", 0)


def compute_jump_rate(params: PyTree, buffers: PyTree) -> Float[Array, ""]:
    """Return the expected number of jumps per unit of time."""
    return (
        _MAX_JUMP_RATE
        * jax.nn.sigmoid(params["subject_process"]["rate"])
        / buffers["typical_time_step"]
    )


def compute_innovations(
    form: Form,
    params: PyTree,
    buffers: PyTree,
    visits: Visits,
    columns: Float[Array, "blocks slots k"],
    log_odds_offset: Array | float = 0.0,
) -> Innovations:
    """Filter the residuals in the first of `columns`, and the other columns with the same gains.

    `log_odds_offset` is added to the prior log odds of a jump before each row.
    """
    noise_variance = visits.noise_variance + form.noise_floor
    columns = jnp.where(visits.observed[..., None], columns, 0)
    if not form.courses:
        residuals = columns[..., 0]
        log_density = visits.observed * _compute_normal_log_density(residuals, noise_variance)
        return Innovations(log_density, visits.observed / noise_variance, residuals, columns)

    dynamics = _build_dynamics(form, params, buffers, visits, log_odds_offset)
    inputs = _FilterInput(*dynamics, noise_variance, visits.observed, jnp.moveaxis(columns, -1, 0))
    # Slots go first for the scan, and blocks last so that its small operations vectorize.
    inputs = jax.tree.map(lambda field: jnp.moveaxis(field, -1, 0), inputs)
    term_count = len(params["subject_process"]["terms"])
    block_count, _, column_count = columns.shape
    initial_state = (
        jnp.zeros((term_count, column_count, block_count), visits.time.dtype),
        jnp.zeros((term_count, term_count, block_count), visits.time.dtype),
    )
    _, (log_density, precision, error, columns) = jax.lax.scan(
        _filter_slot, initial_state, prevent_fusion(inputs)
    )
    return Innovations(
        log_density=log_density.T * visits.observed,
        precision=precision.T * visits.observed,
        error=error.T * visits.observed,
        columns=columns.transpose(2, 0, 1),
    )


def _build_dynamics(
    form: Form, params: PyTree, buffers: PyTree, visits: Visits, log_odds_offset: Array | float
) -> tuple[Array, Array, Array, Array]:
    """Return the first four fields of `_FilterInput` for all slots.

    Each term is an Ornstein-Uhlenbeck state. The level and the slope do not decay, the serial term
    decays with time, and the last term with the jump count.
    """
    _, time_distances = history.find_neighbors(
        visits.subject, visits.time, visits.observed[..., None]
    )
    time_step = time_distances[0, ..., 0]
    has_previous = jnp.isfinite(time_step)
    time_step = jnp.where(has_previous, time_step, 0)

    terms = params["subject_process"]["terms"]
    variances = jnp.exp(jnp.stack([term["log_amplitude"] for term in terms]))
    decay_rates = [jnp.exp(-term["factors"][0]["log_lengthscale"]) for term in terms[2:]]
    ones = jnp.ones_like(time_step)
    zeros = jnp.zeros_like(time_step)
    smooth_decays = [zeros, zeros, decay_rates[0] * time_step]
    loading = [ones, center_time(params, visits.time), ones]
    decays = [smooth_decays]
    log_prior = zeros[None]
    if form.jumps:
        expected_count = compute_jump_rate(params, buffers) * time_step
        counts = [jnp.where(buffers["on"]["jumps"], count, expected_count) for count in (0, 1)]
        decays = [[*smooth_decays, count * decay_rates[1]] for count in counts]
        loading.append(ones)
        log_odds = jnp.log(jnp.expm1(expected_count.clip(1e-12, 20))) + log_odds_offset
        log_prior = jax.nn.log_sigmoid(jnp.stack([-log_odds, log_odds]))

    decay = jnp.array(decays)
    transition = jnp.exp(-decay) * has_previous
    variance_fraction = jnp.where(has_previous, -jnp.expm1(-2 * decay), 1)
    return transition, variances[:, None, None] * variance_fraction, jnp.stack(loading), log_prior


def _filter_slot(state: tuple[Array, Array], slot: _FilterInput) -> tuple[PyTree, PyTree]:
    """Advance the filter's (mean, covariance). Intermediate values have an axis of jump counts."""
    previous_mean, previous_covariance = state
    transition, process_variance, loading, log_prior, noise_variance, observed, values = slot

    # Predict the state and the observation.
    mean = transition[:, :, None] * previous_mean
    covariance = transition[:, :, None] * transition[:, None] * previous_covariance
    covariance += process_variance[:, :, None] * np.eye(len(loading), dtype=np.float32)[..., None]
    cross_covariance = sum_unrolled(covariance * loading, 2)
    variance = jnp.maximum(sum_unrolled(cross_covariance * loading, 1), 0) + noise_variance
    innovation = values - sum_unrolled(mean * loading[:, None], 1)
    error = sum_unrolled(jnp.exp(log_prior) * innovation[:, 0], 0)

    # Weigh the jump counts by Bayes' rule.
    log_joint = log_prior + _compute_normal_log_density(innovation[:, 0], variance)
    log_density = reduce(jnp.logaddexp, log_joint)
    probability = jnp.exp(log_joint - log_density)

    # Update under each count, and merge the results by their first two moments.
    gain = cross_covariance / variance[:, None]
    mean += gain[:, :, None] * innovation[:, None]
    merged_mean = sum_unrolled(probability[:, None, None] * mean, 0)
    mean_offset = mean[:, :, 0] - merged_mean[:, 0]
    between_covariance = mean_offset[:, :, None] * mean_offset[:, None]
    covariance += between_covariance - gain[:, :, None] * cross_covariance[:, None]
    merged_covariance = sum_unrolled(probability[:, None, None] * covariance, 0)
    precision = sum_unrolled(probability / variance, 0)
    merged_innovation = sum_unrolled((probability / variance)[:, None] * innovation, 0) / precision

    next_state = (
        jnp.where(observed, merged_mean, previous_mean),
        jnp.where(observed, merged_covariance, previous_covariance),
    )
    return next_state, (log_density, precision, error, merged_innovation)


def compute_expected_jumps(
    form: Form,
    params: PyTree,
    buffers: PyTree,
    visits: Visits,
    residuals: Float[Array, "blocks slots"],
) -> Float[Array, "blocks slots"]:
    """Return the expected number of jumps from the subject's first observed row to each row."""

    def compute_log_evidence(log_odds_offset: Array) -> Array:
        columns = residuals[..., None]
        innovations = compute_innovations(form, params, buffers, visits, columns, log_odds_offset)
        return innovations.log_density.sum()

    rate = compute_jump_rate(params, buffers)
    neighbor_slots, time_distances = history.find_neighbors(
        visits.subject, visits.time, visits.observed[..., None]
    )
    time_since, time_until = time_distances[..., 0]
    has_previous = jnp.isfinite(time_since)
    has_next = jnp.isfinite(time_until)

    # The derivative by an event's log odds is its posterior probability minus its prior one.
    prior_probability = -jnp.expm1(-rate * time_since)
    probability = jax.grad(compute_log_evidence)(jnp.zeros_like(residuals)) + prior_probability
    probability = jnp.nan_to_num(probability).clip(0, 1)
    probability = jnp.where(visits.observed & has_previous, probability, 0)
    first_slot, _ = history.find_subject_bounds(visits.subject)
    count = probability.cumsum(1)
    count -= jnp.take_along_axis(count, first_slot, axis=1)

    # Interpolate between observed rows, and extrapolate at the prior rate.
    next_probability = history.gather_slots(probability[..., None], neighbor_slots)[1, ..., 0]
    interpolated = next_probability * time_since / jnp.maximum(time_since + time_until, 1e-12)
    prior_count = rate * (visits.time - jnp.take_along_axis(visits.time, first_slot, axis=1))
    extra_count = jnp.select(
        [visits.observed, has_previous & has_next, has_previous, has_next],
        [0, interpolated, rate * time_since, -rate * time_until],
        prior_count,
    )
    return jnp.where(buffers["on"]["jumps"], count + extra_count, prior_count)


def build_path_offsets(has_jumps: bool) -> Float[np.ndarray, " paths"]:
    """Return evenly spaced offsets for `round_jump_counts`, one for each path of jump times.

    The fraction of the paths that jump in a time interval then matches its probability.
    """
    path_count = _JUMP_PATH_COUNT if has_jumps else 1
    return (np.arange(path_count, dtype=np.float32) + 0.5) / path_count


def round_jump_counts(buffers: PyTree, expected_counts: Array, offset: Array | np.ndarray) -> Array:
    """Return integer counts whose mean over an `offset` uniform on [0, 1) is `expected_counts`."""
    return jnp.where(buffers["on"]["jumps"], jnp.floor(expected_counts + offset), expected_counts)


def _compute_normal_log_density(residual: Array, variance: Array) -> Array:
    return -(jnp.log(2 * np.pi * variance) + residual**2 / variance) / 2
