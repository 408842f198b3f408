"""Conditioning on a subject's observed rows. A row's predictive distribution is a mixture.

A component is one stored embedding, or one path of jump times. Given a component, the model is
Gaussian. No subject is looked up by its id, so the cost is linear in the rows.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.chunks import map_in_chunks
from hlvae_jax.core.data import history
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.gp.posterior import Evidence, structured_posterior
from hlvae_jax.core.icdkgp.common import subject_process
from hlvae_jax.core.icdkgp.common.config import Form

CHUNK_ROWS = 2**12  # rows × components that are conditioned at once

solve_blocks = jax.vmap(structured_posterior, (None, None, 0, 0, 0))


class MixtureComponents(NamedTuple):
    """Each row's Gaussian under each component, before calibration, and its cluster scores."""

    mean: Float[Array, "*rows components"]
    variance: Float[Array, "*rows components"]
    log_weight: Float[Array, "*rows components"]
    scores: Float[Array, "*rows clusters"]
    upper_bound: Float[Array, "*rows 1"]  # for `link_functions.compute_linked_mean`

    def take(self, rows: np.ndarray) -> MixtureComponents:
        """Return the selected `rows`."""
        return MixtureComponents(*(array[rows] for array in self))


class Observations(NamedTuple):
    """A batch's outcomes as Gaussian sites, under one embedding."""

    evidence: Evidence
    visits: subject_process.Visits  # whose noise includes the sparse GP's residual variance


def infer_jump_counts(
    form: Form, params: PyTree, buffers: PyTree, observations: Observations
) -> Float[Array, "blocks slots"]:
    """Return the expected number of jumps before each row, or zeros without `form.jumps`."""
    evidence, visits = observations
    residuals = evidence.site_mean - evidence.population_mean
    if not form.jumps:
        return jnp.zeros_like(residuals)
    return subject_process.compute_expected_jumps(form, params, buffers, visits, residuals)


def build_posterior_arguments(
    form: Form, params: PyTree, observations: Observations, jump_counts: Array
) -> tuple:
    """Return the arguments of `structured_posterior` for the subject process."""
    evidence, visits = observations
    prior = subject_process.build_prior(form)
    prior_params = {
        "subject": params["subject_process"]["terms"],
        "log_noise": np.log(prior.noise).astype(jump_counts.dtype),
    }
    covariates = jnp.dstack([subject_process.center_time(params, visits.time), jump_counts])
    return prior, prior_params, covariates, visits.subject, evidence


def compute_outcome_moments(
    form: Form, params: PyTree, observations: Observations, jump_counts: Array
) -> tuple[Array, Array]:
    """Return the predictive mean and variance of each row's outcome, given `jump_counts`."""
    evidence, visits = observations
    if not form.courses:
        variance = (evidence.population_root**2).sum(-1) + form.noise_floor
        return evidence.population_mean, variance + visits.noise_variance
    marginals = solve_blocks(*build_posterior_arguments(form, params, observations, jump_counts))
    return marginals.mean, marginals.variance + visits.noise_variance


def mix_over_jump_paths(
    form: Form, params: PyTree, buffers: PyTree, observations: Observations, expected_counts: Array
) -> tuple[Array, Array, Array]:
    """Return the means, the variances and the log weights of the paths of jump times."""
    offsets = buffers.get("paths", subject_process.build_path_offsets(form.jumps))[:, None, None]
    jump_counts = subject_process.round_jump_counts(buffers, expected_counts, offsets)
    moments_fn = jax.vmap(partial(compute_outcome_moments, form, params, observations))
    chunk_size = CHUNK_ROWS // expected_counts.size
    mean, variance = map_in_chunks(moments_fn, jump_counts, chunk_size, axis=0)
    mean = jnp.moveaxis(mean, 0, -1)
    return mean, jnp.moveaxis(variance, 0, -1), jnp.full_like(mean, -np.log(len(offsets)))


def compute_upper_bound(buffers: PyTree, batch: Batch) -> Float[Array, "blocks slots 1"]:
    """Return the maximum outcome in training or in the row's subject.

    After the last training time, the bound rises along the training data's upper envelope, so that
    growth is not truncated.
    """
    envelope = buffers.get(
        "upper_envelope", np.zeros((2, 2), np.float32)
    )  # absent in file format 1
    (first_time, first_value), (last_time, max_value) = envelope
    observed_values = jnp.where(batch.observed, batch.values, max_value)
    subject_max = history.compute_subject_max(batch.subject, observed_values)
    excess_time = jnp.maximum(batch.covariates[..., :1] - last_time, 0)
    relative_excess = excess_time / (last_time - first_time + 1e-6)
    return jnp.maximum(subject_max, max_value) + (max_value - first_value) * relative_excess
