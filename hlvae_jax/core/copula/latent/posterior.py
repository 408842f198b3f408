"""The posterior of the standardized latents in one block of rows, joint over latents and visits.

Given the shared factors of a `Covariance`, the latents are independent, so the cost is linear in
their number. An observed interval enters as a Gaussian site, which expectation propagation (EP)
finds.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc
from jaxtyping import Array, Bool, Float

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.backend.fusion import prevent_fusion
from hlvae_jax.core.copula.latent.covariance import Covariance

DEFAULT_DAMPING = 0.5  # all sites are updated in parallel, and correlated ones would overshoot

_MAX_SITE_VARIANCE = 100.0  # a cavity is computed by subtracting it, which loses precision
_MIN_POSTERIOR_VARIANCE = 1e-8
_MIN_PRECISION = 1e-6
# These three are in standard deviations of the cavity.
_MAX_NARROW_HALF_WIDTH = 0.05  # below it, the density is taken to be constant on the interval
_MAX_ABS_BOUND = 12  # beyond it, φ / Φ has no significant digits in float32
_HALF_LINE_WIDTH = 30  # of the finite interval that replaces a half-line

PerLatent = Float[Array, "latents slots"]


class Intervals(NamedTuple):
    """The interval in which each latent was observed. An exact value has `width` 0."""

    anchor: PerLatent  # the midpoint, or the finite bound of a half-line
    width: PerLatent  # 0 for a half-line
    censoring_direction: PerLatent  # 1: above the anchor; −1: below it; 0: centered on it
    observed_mask: Bool[Array, "latents slots"]  # whether the latent was observed at all


class Sites(NamedTuple):
    """The Gaussians N(anchor + `offset`, `variance`) with which EP replaces the intervals."""

    offset: PerLatent
    variance: PerLatent


class Solution(NamedTuple):
    """The result of `condition_on_sites`.

    m are the site means, and G is the inverse of their covariance (prior plus site variances).
    """

    weights: PerLatent  # α = G m
    precision: Float[Array, "latents slots slots"]  # G_ll, the diagonal blocks of G
    specific_precision: Float[Array, "latents slots slots"]  # D_l, the same given the factors
    specific_root: Float[Array, "latents slots slots"]  # R_l; D_l = R_lᵀ R_l has larger errors
    factor_mean: Float[Array, "extended slots"]  # f̄, of the posterior
    factor_covariance: Float[Array, "extended slots extended slots"]  # V, of the posterior
    factor_prior_precision: Float[Array, "factors slots slots"]  # C_k⁻¹
    shared_covariance: Float[Array, "latents slots slots"]  # A_l V A_lᵀ, that of Σ_k A_lk f_k
    log_determinant: Float[Array, " slots"]  # its sum over a window is that window's log |G⁻¹|


def condition_on_sites(
    prior: Covariance,
    site_means: PerLatent,
    site_variances: PerLatent,
    observed_mask: Bool[Array, "latents slots"],
) -> Solution:
    """Condition `prior` on the sites by Woodbury's identity, with the factors as the low-rank part.

    With m = `site_means`, and D_l = (K_l + diag `site_variances`_l)⁻¹ on the slots in
    `observed_mask` and 0 elsewhere,

        P = C⁻¹ + Tᵀ (Σ_l A_lᵀ D_l A_l) T        the factors' posterior precision
        f̄ = T P⁻¹ Tᵀ Σ_l A_lᵀ D_l m_l            V = T P⁻¹ Tᵀ
        α_l = D_l (m_l − A_l f̄)                  G_ll = D_l − D_l A_l V A_lᵀ D_l,

    where T is `prior.extend_factors`. The factorizations cost
    O(latents × slots³ + (factors × slots)³).
    """
    loadings = prior.loadings
    latent_count = len(loadings)
    slot_count = site_means.shape[1]
    factor_count = len(prior.shared)
    extend_fn, fold_fn = prior.extend_factors, prior.fold_factors

    # One batched factorization gives D_l and C_k⁻¹.
    site_covariance = linalg.add_diagonal(prior.specific, site_variances)
    site_covariance = linalg.restrict(site_covariance, observed_mask)
    roots = _compute_inverse_cholesky(jnp.concatenate([site_covariance, prior.shared]))
    inverses = linalg.matmul(roots.mT, roots)
    specific_precision, factor_prior_precision = jnp.split(inverses, [latent_count])
    pair_mask = observed_mask[:, :, None] & observed_mask[:, None, :]
    specific_precision = specific_precision * pair_mask
    specific_root = roots[:latent_count] * pair_mask

    # P has the shape (factors, slots, factors, slots), and P⁻¹ = rootᵀ root.
    loading_products = loadings[:, :, None] * loadings[:, None, :]
    extended_precision = _contract_axes("lks,lij->kisj", loading_products, specific_precision)
    factor_precision = fold_fn(fold_fn(extended_precision), axis=2)
    identity = jnp.eye(factor_count, dtype=specific_precision.dtype)
    factor_precision += identity[:, None, :, None] * factor_prior_precision[:, :, None, :]
    flat_size = factor_count * slot_count
    # P is symmetric, and its transpose has the column-major layout that LAPACK needs.
    flat_precision = prevent_fusion(factor_precision.reshape(flat_size, flat_size)).T
    root = _compute_inverse_cholesky(flat_precision)

    # f̄ is computed without V, so that the compiler can omit V from a draw.
    weighted_means = _apply_precision(specific_root, site_means)
    information = fold_fn(_contract_axes("lk,li->ki", loadings, weighted_means)).ravel()
    flat_mean = _apply_precision(root, information)
    factor_mean = extend_fn(flat_mean.reshape(factor_count, slot_count))
    factor_covariance = linalg.matmul(root.T, root).reshape(factor_precision.shape)
    factor_covariance = extend_fn(extend_fn(factor_covariance), axis=2)

    weights = _apply_precision(specific_root, site_means - linalg.matmul(loadings, factor_mean))
    shared_covariance = _contract_axes("lks,kisj->lij", loading_products, factor_covariance)
    weighted_covariance = linalg.matmul(specific_precision, shared_covariance)
    precision = specific_precision - linalg.matmul(weighted_covariance, specific_precision)

    # |G⁻¹| = |P| Π_k |C_k| Π_l |D_l⁻¹|, and the Cholesky factors keep the windows apart.
    root_diagonals = linalg.diagonal(roots), linalg.diagonal(root).reshape(factor_count, slot_count)
    log_determinant = -2 * jnp.log(jnp.concatenate(root_diagonals)).sum(0)
    return Solution(
        weights,
        precision,
        specific_precision,
        specific_root,
        factor_mean,
        factor_covariance,
        factor_prior_precision,
        shared_covariance,
        log_determinant,
    )


def compute_moments(prior: Covariance, solution: Solution) -> tuple[PerLatent, PerLatent]:
    """Return the posterior mean and variance of every latent, observed or not.

    With B_l = I − K_l D_l, the mean is K_l α_l + A_l f̄, and the variance is the diagonal of
    K_l − K_l D_l K_l + B_l A_l V A_lᵀ B_lᵀ.
    """
    specific_mean = _apply_matrix(prior.specific, solution.weights)
    mean = specific_mean + linalg.matmul(prior.loadings, solution.factor_mean)

    explained_root = linalg.matmul(prior.specific, solution.specific_root.mT)
    identity = jnp.eye(mean.shape[1], dtype=mean.dtype)
    residual_map = identity - linalg.matmul(explained_root, solution.specific_root)  # B_l
    mapped_covariance = linalg.matmul(residual_map, solution.shared_covariance)
    shared_variance = (mapped_covariance * residual_map).sum(-1)
    specific_variance = linalg.diagonal(prior.specific) - (explained_root**2).sum(-1)
    return mean, jnp.maximum(specific_variance + shared_variance, _MIN_POSTERIOR_VARIANCE)


def compute_cavities(
    prior: Covariance,
    solution: Solution,
    site_means: PerLatent,
    site_variances: PerLatent,
    observed_mask: Bool[Array, "latents slots"],
) -> tuple[PerLatent, PerLatent]:
    """Return the mean and variance of each observed latent, given all sites except its own.

    By the leave-one-out identities, they are site_means − α / diag G, and
    1 / diag G − site_variances. The variance is at least that of the noise.
    """
    precision = jnp.maximum(linalg.diagonal(solution.precision), _MIN_PRECISION)
    predictive_variance = 1 / jnp.where(observed_mask, precision, 1)
    mean = site_means - solution.weights * predictive_variance
    variance = jnp.maximum(predictive_variance - site_variances, prior.noise_variance[:, None])
    return mean, variance


def compute_log_probability(
    intervals: Intervals, mean: PerLatent, variance: PerLatent
) -> PerLatent:
    """Return each interval's log probability under N(mean, variance), or a point's log density."""
    log_probability, _, _ = _compute_tilted_moments(intervals, mean, variance)
    return log_probability


def update_sites(
    intervals: Intervals,
    sites: Sites,
    cavity_mean: PerLatent,
    cavity_variance: PerLatent,
    damping: Array | float = DEFAULT_DAMPING,
) -> Sites:
    """Return `sites` after one parallel EP update. `damping` is 1 for a full update, 0 for none.

    The full update is the site whose product with the cavity has the mean and variance of the
    cavity truncated to its interval. A site's gain is cavity_variance / (cavity_variance +
    site variance). An exact or unobserved value gets the offset 0 and the variance 0.
    """
    _, mean_shift, variance_ratio = _compute_tilted_moments(intervals, cavity_mean, cavity_variance)
    min_gain = cavity_variance / (cavity_variance + _MAX_SITE_VARIANCE)
    gain = jnp.clip(1 - variance_ratio, min_gain, 1)
    new_offset = cavity_mean - intervals.anchor + jnp.sqrt(cavity_variance) * mean_shift / gain

    # The old and the new site are averaged by their gains, which are finite even for exact sites.
    old_weight = (1 - damping) * cavity_variance / (cavity_variance + sites.variance)
    new_weight = damping * gain
    damped_gain = old_weight + new_weight
    offset = (old_weight * sites.offset + new_weight * new_offset) / damped_gain
    variance = jnp.maximum(cavity_variance * (1 / damped_gain - 1), 0)

    is_interval = intervals.observed_mask & (
        (intervals.width > 0) | (intervals.censoring_direction != 0)
    )
    return Sites(jnp.where(is_interval, offset, 0), jnp.where(is_interval, variance, 0))


@jax.custom_vjp
def compute_site_log_density(
    prior: Covariance,
    site_means: PerLatent,
    solution: Solution,
    window_sign: Float[Array, " slots"],
) -> Array:
    """Return Σ_windows `window_sign` × log N(`site_means`; 0, G⁻¹), without the constant in 2π.

    `solution` must be that of `prior` and `site_means`. The gradient with respect to those two is
    computed from it, at a fraction of the cost of differentiating `condition_on_sites`.
    """
    quadratic_terms = (site_means * solution.weights).sum(0)
    return -(window_sign * (quadratic_terms + solution.log_determinant)).sum() / 2


def _compute_site_log_density_forward(*arguments: Any) -> tuple[Array, tuple]:
    return compute_site_log_density(*arguments), arguments


def _compute_site_log_density_backward(arguments: tuple, cotangent: Array) -> tuple:
    prior, _, solution, window_sign = arguments
    window_weights = cotangent * window_sign
    prior_gradient = _compute_covariance_gradient(prior, solution, window_weights)
    return prevent_fusion(prior_gradient), -window_weights * solution.weights, None, None


compute_site_log_density.defvjp(
    _compute_site_log_density_forward, _compute_site_log_density_backward
)


def _compute_covariance_gradient(
    prior: Covariance, solution: Solution, window_sign: Float[Array, " slots"]
) -> Covariance:
    """Return the gradient of the sites' log density with respect to `prior`.

    By Fisher's identity, the derivatives are

        K_l:   (α_l α_lᵀ − G_ll) / 2
        C_k:   (C_k⁻¹ (f̄_k f̄_kᵀ + V_kk) C_k⁻¹ − C_k⁻¹) / 2
        A_lk:  α_lᵀ f̄_k − Σ_s tr(D_l V_ks) A_ls.

    Each window's contribution is multiplied by its `window_sign`. Vecchia's approximation uses −1
    to divide by the likelihood of the visits on which a window is conditioned.
    """
    prior_precision = solution.factor_prior_precision
    factor_count = len(prior_precision)
    row_sign = window_sign[:, None]

    diagonal_blocks = _contract_axes("kikj->kij", solution.factor_covariance)[:factor_count]
    covariance_term = linalg.matmul(prior_precision, diagonal_blocks)
    covariance_term = linalg.matmul(covariance_term, prior_precision)
    signed_precision = row_sign * solution.specific_precision
    traces = _contract_axes("lij,kisj->lks", signed_precision, solution.factor_covariance)
    traces = prevent_fusion(traces)

    specific_gradient = _compute_outer_product(solution.weights) - solution.precision
    factor_weights = _apply_matrix(prior_precision, solution.factor_mean[:factor_count])
    shared_gradient = _compute_outer_product(factor_weights) - prior_precision + covariance_term
    mean_term = _contract_axes("li,ki->lk", window_sign * solution.weights, solution.factor_mean)
    return Covariance(
        specific=row_sign * specific_gradient / 2,
        shared=row_sign * shared_gradient / 2,
        loadings=mean_term - _apply_matrix(traces, prior.loadings),
        noise_variance=jnp.zeros_like(prior.noise_variance),
        multipliers=jnp.zeros_like(prior.multipliers),
        sources=prior.sources,
    )


def _compute_tilted_moments(
    intervals: Intervals, mean: PerLatent, variance: PerLatent
) -> tuple[PerLatent, PerLatent, PerLatent]:
    """Return the log mass, mean and variance of N(mean, variance) truncated to `intervals`.

    The moments are those of (r − mean) / √variance. For standardized bounds a and b, they are
    Z = Φ(b) − Φ(a), μ = (φ(a) − φ(b)) / Z, and 1 + (a φ(a) − b φ(b)) / Z − μ².
    """
    std = jnp.sqrt(variance)
    anchor = (intervals.anchor - mean) / std
    half_width = intervals.width / std / 2
    is_bounded = intervals.censoring_direction == 0
    # Reflect each interval into the lower tail, where Φ has full relative precision.
    sign = jnp.where(is_bounded, jnp.where(anchor > 0, -1.0, 1.0), -intervals.censoring_direction)
    is_narrow = is_bounded & (half_width < _MAX_NARROW_HALF_WIDTH)
    safe_half_width = jnp.where(is_narrow, 1, half_width)
    upper = jnp.clip(sign * anchor + safe_half_width, -_MAX_ABS_BOUND, _MAX_ABS_BOUND)
    lower = upper - jnp.where(is_bounded, 2 * safe_half_width, _HALF_LINE_WIDTH)

    cdf_values = prevent_fusion(erfc(jnp.stack([lower, upper]) * -math.sqrt(0.5)) / 2)
    lower_cdf, upper_cdf = jnp.unstack(cdf_values)
    log_mass = jnp.log(upper_cdf - lower_cdf)
    lower_density = jnp.exp(_compute_normal_log_density(lower) - log_mass)
    upper_density = jnp.exp(_compute_normal_log_density(upper) - log_mass)
    tilted_mean = lower_density - upper_density
    tilted_variance = 1 + lower * lower_density - upper * upper_density - tilted_mean**2
    # Where `upper` was clipped from below, the log mass and the mean are extrapolated linearly.
    excess = jnp.minimum(sign * anchor + safe_half_width + _MAX_ABS_BOUND, 0)

    # On a narrow interval the distribution is uniform.
    log_density = _compute_normal_log_density(anchor) - jnp.log(std)
    narrow_log_mass = log_density + jnp.log(jnp.where(half_width > 0, intervals.width, 1))
    return (
        jnp.where(is_narrow, narrow_log_mass, log_mass + _MAX_ABS_BOUND * excess),
        jnp.where(is_narrow, anchor, sign * (tilted_mean + excess)),
        jnp.where(is_narrow, half_width**2 / 3, jnp.clip(tilted_variance, 0, 1)),
    )


def _compute_normal_log_density(x: Array) -> Array:
    return -(x**2 + math.log(2 * math.pi)) / 2


def _compute_inverse_cholesky(matrix: Array) -> Array:
    """Return R with Rᵀ R = `matrix`⁻¹. `matrix` may be empty: a single latent has no factors."""
    return linalg.inverse_cholesky(matrix) if matrix.size else matrix


def _apply_matrix(matrices: Array, vectors: Array) -> Array:
    return (matrices * vectors[..., None, :]).sum(-1)


def _apply_precision(roots: Array, vectors: Array) -> Array:
    """Return `roots`ᵀ `roots` `vectors`, without forming the product of the matrices."""
    return _apply_matrix(roots.mT, _apply_matrix(roots, vectors))


def _compute_outer_product(vectors: Array) -> Array:
    return vectors[..., :, None] * vectors[..., None, :]


def _contract_axes(subscripts: str, *arrays: Array) -> Array:
    return jnp.einsum(subscripts, *arrays, precision="highest")
