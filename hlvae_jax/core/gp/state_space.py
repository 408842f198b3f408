"""`smoothing` in time linear in the visits, by a Kalman filter and a Bryson-Frazier smoother.

The latent is z = hᵀx + noise, where the state x concatenates the states of all subject terms. A
term may have any rank-one factors and one Matérn factor, on the same time covariate in every term.
A `Counted` factor reads a different covariate, which must not decrease over time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from hlvae_jax.core.backend.fusion import sum_unrolled
from hlvae_jax.core.gp.kernels import Counted, Kernel, Matern, RankOne, Term, TermParams, as_floats
from hlvae_jax.core.gp.prior import Prior, PriorParams

ColumnVectors = Float[Array, "slots k"]


class StateSpaceModel(NamedTuple):
    """A linear Gaussian state-space model of a block's rows, sorted by subject and time."""

    sort_order: Int[Array, " slots"]
    transitions: Float[Array, "slots d d"]  # Into each row; 0 for a subject's first row.
    emissions: Float[Array, "slots d"]  # h
    stationary_covariance: Float[Array, "d d"]
    noise_variance: Float[Array, ""]


class _FilterCovariances(NamedTuple):
    """Each row's second moments, with P its predicted state covariance and λ its precision."""

    cross_covariance: Float[Array, "slots d"]  # P h
    predicted_variance: Float[Array, " slots"]  # hᵀ P h
    innovation_precision: Float[Array, " slots"]  # 1 / (hᵀ P h + 1 / λ)


def has_state_space_form(kernel: Kernel) -> bool:
    """Return whether `kernel` has a state-space form."""
    time_columns = set()
    for term in kernel.terms:
        dynamic_factors = [factor for factor in term if not isinstance(factor, RankOne)]
        if len(dynamic_factors) > 1:
            return False
        for factor in dynamic_factors:
            if not isinstance(factor, Matern):
                return False
            if not isinstance(factor, Counted):
                time_columns.add(factor.column)
    return bool(kernel.terms) and len(time_columns) <= 1


def build_model(
    prior: Prior, params: PriorParams, covariates: Array, subject: Array
) -> StateSpaceModel:
    """Return the state-space form of `prior.subject`, which must have one, at a block's rows."""
    covariates = as_floats(covariates)
    matern_factors = [factor for factor in prior.subject.factors if isinstance(factor, Matern)]
    if matern_factors:
        # An event count orders the rows only if no factor reads the time covariate.
        time_factor = min(matern_factors, key=lambda factor: isinstance(factor, Counted))
        time, _ = time_factor.read(covariates)
    else:
        time = jnp.zeros(len(subject), covariates.dtype)
    sort_order = jnp.lexsort((time, subject))
    covariates = jnp.asarray(covariates)[sort_order]
    subject = jnp.asarray(subject)[sort_order]
    has_previous_visit = jnp.diff(subject, prepend=subject[:1] - 1) == 0

    term_models = [
        _build_term_model(term, term_params, covariates, has_previous_visit)
        for term, term_params in zip(prior.subject.terms, params["subject"], strict=True)
    ]
    transitions, emissions, covariances = zip(*term_models, strict=True)
    block_transitions = jax.vmap(jax.scipy.linalg.block_diag)(*transitions)
    return StateSpaceModel(
        sort_order=sort_order,
        transitions=block_transitions * has_previous_visit[:, None, None],
        noise_variance=prior.compute_noise_variance(params),
        emissions=jnp.hstack(emissions),
        stationary_covariance=jax.scipy.linalg.block_diag(*covariances),
    )


def _build_term_model(
    term: Term, params: TermParams, covariates: Array, has_previous_visit: Array
) -> tuple[Array, Array, Array]:
    """Return one term's transitions, emissions and stationary covariance, for sorted rows.

    Without a Matérn factor, the state is one coefficient that is constant over time.
    """
    row_count = len(covariates)
    dtype = covariates.dtype
    loading = jnp.exp(params["log_amplitude"] / 2) * jnp.ones(row_count, dtype)
    transitions = jnp.ones(row_count, dtype)[:, None, None]
    covariance = jnp.ones((1, 1), dtype)
    for factor, factor_params in zip(term, params["factors"], strict=True):
        if isinstance(factor, RankOne):
            loading *= factor.compute_loading(covariates)
        elif isinstance(factor, Matern):
            values, is_observed = factor.read(covariates)
            time_steps = jnp.where(has_previous_visit, abs(jnp.diff(values, prepend=values[:1])), 0)
            loading = loading * is_observed
            transitions = factor.compute_transition(factor_params, time_steps)
            covariance = jnp.array(factor.state_covariance, dtype)
    # Only the first component of the state, the function's value, is emitted.
    emissions = jnp.pad(loading[:, None], ((0, 0), (0, len(covariance) - 1)))
    return transitions, emissions, covariance


def smooth_residuals(
    model: StateSpaceModel, sqrt_precision: Array, residuals: ColumnVectors
) -> tuple[ColumnVectors, Array, Array]:
    """Return the results of `SubjectProcess.smooth_residuals`, in the original order of rows."""
    precision = jnp.asarray(sqrt_precision**2)[model.sort_order]
    residuals = jnp.asarray(residuals)[model.sort_order]
    # A row's posterior mean is a weighted average of hᵀx and its site; this is the weight of hᵀx.
    state_weight = 1 / (1 + precision * model.noise_variance)
    covariances = _filter_covariances(model, precision * state_weight)

    def filter_row(state: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        transition, emission, gain, residual = row
        state = _multiply_small(transition, state)
        innovation = residual - _multiply_small(emission, state)
        return state + gain[:, None] * innovation, innovation

    def smooth_row(carry: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        """Add one row to the score and the information matrix of the later rows' likelihood."""
        score, information = carry
        transition, emission, cross_covariance, innovation_precision, innovation = row
        identity = jnp.eye(len(emission), dtype=cross_covariance.dtype)
        # This is (I − gain hᵀ)ᵀ.
        update = identity - innovation_precision * emission[:, None] * cross_covariance
        score = _multiply_small(update, score)
        score += innovation_precision * emission[:, None] * innovation
        information = _transform_covariance(update, information)
        information += innovation_precision * emission[:, None] * emission

        previous_score = _multiply_small(transition.T, score)
        previous_information = _transform_covariance(transition.T, information)
        mean_shift = _multiply_small(cross_covariance, score)
        variance_reduction = _multiply_small(cross_covariance, information) * cross_covariance
        return (previous_score, previous_information), (mean_shift, variance_reduction.sum())

    cross_covariance, predicted_variance, innovation_precision = covariances
    zero_state = jnp.zeros((len(model.stationary_covariance), residuals.shape[1]), residuals.dtype)
    gains = cross_covariance * innovation_precision[:, None]
    _, innovations = jax.lax.scan(
        filter_row, zero_state, (model.transitions, model.emissions, gains, residuals)
    )
    _, (mean_shift, variance_reduction) = jax.lax.scan(
        smooth_row,
        (zero_state, jnp.zeros_like(model.stationary_covariance)),
        (model.transitions, model.emissions, cross_covariance, innovation_precision, innovations),
        reverse=True,
    )

    smoothed = residuals + state_weight[:, None] * (mean_shift - innovations)
    state_variance = state_weight**2 * (predicted_variance - variance_reduction)
    variance = state_variance + state_weight * model.noise_variance
    log_determinant = jnp.log1p(precision * (model.noise_variance + predicted_variance)).sum()
    inverse_order = jnp.argsort(model.sort_order)
    return smoothed[inverse_order], variance[inverse_order], log_determinant


def unwhiten_noise(model: StateSpaceModel, white_noise: ColumnVectors) -> ColumnVectors:
    """Return draws from the prior, by sampling each row conditional on the rows before it.

    `white_noise` holds the standardized innovations, in sorted order.
    """
    precision = jnp.full(len(white_noise), 1 / model.noise_variance)
    cross_covariance, _, innovation_precision = _filter_covariances(model, precision)

    def sample_row(state: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        transition, emission, cross_covariance, inverse_std, noise = row
        state = _multiply_small(transition, state)
        updated_state = state + inverse_std * cross_covariance[:, None] * noise
        return updated_state, _multiply_small(emission, state) + noise / inverse_std

    state_shape = len(model.stationary_covariance), white_noise.shape[1]
    zero_state = jnp.zeros(state_shape, white_noise.dtype)
    inverse_stds = jnp.sqrt(innovation_precision)
    rows = model.transitions, model.emissions, cross_covariance, inverse_stds, white_noise
    _, draws = jax.lax.scan(sample_row, zero_state, rows)
    return draws[jnp.argsort(model.sort_order)]


def _filter_covariances(model: StateSpaceModel, precision: Array) -> _FilterCovariances:
    """Run the Kalman filter's covariance recursion, for observations of hᵀx with `precision`.

    The carry is the covariance that earlier rows explain: the stationary covariance minus P.
    """

    def filter_row(explained: Array, row: tuple[Array, ...]) -> tuple[Array, _FilterCovariances]:
        transition, emission, precision = row
        explained = _transform_covariance(transition, explained)
        cross_covariance = _multiply_small(emission, model.stationary_covariance - explained)
        variance = jnp.maximum((cross_covariance * emission).sum(), 0)
        innovation_precision = precision / (1 + precision * variance)
        explained += innovation_precision * cross_covariance[:, None] * cross_covariance
        return explained, _FilterCovariances(cross_covariance, variance, innovation_precision)

    rows = model.transitions, model.emissions, precision
    _, covariances = jax.lax.scan(filter_row, jnp.zeros_like(model.stationary_covariance), rows)
    return covariances


def _transform_covariance(transform: Array, covariance: Array) -> Array:
    """Return transform @ covariance @ transformᵀ."""
    return _multiply_small(_multiply_small(transform, covariance), transform.T)


def _multiply_small(a: Array, b: Array) -> Array:
    """Return a @ b for a small inner dimension, by elementwise operations that fuse in `vmap`."""
    return sum_unrolled(a[..., index, None] * row for index, row in enumerate(b))
