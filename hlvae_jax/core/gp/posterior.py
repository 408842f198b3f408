"""The structured posterior: for each subject and latent, the prior times Gaussian sites.

A site has a mean μ and a precision λ; with λ = 0 it has no effect. The population terms enter as
their mean m and a square root R of their covariance, C = R Rᵀ. With J the gain of `smoothing`,

    mean = m + J (μ − m)        covariance = K − J K + (I − J) C (I − J)ᵀ.

These functions take one latent and one block of rows; use `jax.vmap` for several.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hlvae_jax.core.gp.prior import Prior, PriorParams
from hlvae_jax.core.gp.smoothing import SubjectProcess

_MIN_VARIANCE = 1e-8  # Rounding can make a posterior variance negative.
_MIN_VARIANCE_RATIO = 1e-4  # The cavity divides by this ratio, which is near 0 for a precise site.


class Evidence(NamedTuple):
    """The Gaussian sites and the population terms of one latent at the rows of a block.

    Examples
    --------
    >>> sites = jnp.ones(2), jnp.array([1.0, 0.0])  # the second row has no site
    >>> evidence = core.Evidence(*sites, jnp.zeros(2), jnp.zeros((2, 1)))
    """

    site_mean: Float[Array, " slots"]
    root_precision: Float[Array, " slots"]  # √λ, whose gradient exists at 0
    population_mean: Float[Array, " slots"]
    population_root: Float[Array, "slots rank"]


class Marginals(NamedTuple):
    """Each row's posterior and cavity moments, and E_q(f) KL(q(z | f) ‖ p(z | f))."""

    mean: Float[Array, " slots"]
    variance: Float[Array, " slots"]
    left_out_mean: Float[Array, " slots"]  # The cavity is the posterior without the row's site.
    left_out_variance: Float[Array, " slots"]
    kl: Float[Array, ""]


def structured_posterior(
    prior: Prior,
    params: PriorParams,
    covariates: Float[Array, "slots q"],
    subject: Int[Array, " slots"],
    evidence: Evidence,
) -> Marginals:
    """Return one latent's posterior in one block: the prior times each row's Gaussian site.

    With K the subject terms plus noise, S = diag(√λ), B = I + S K S and J = K S B⁻¹ S,

        mean = m + J (μ − m)        covariance = K − J K + (I − J) C (I − J)ᵀ.

    Parameters
    ----------
    prior, params
        The prior, and its parameters for this latent alone.
    covariates, subject : (slots, q) and (slots,)
        The covariates and the subject ID of each row of the block.
    evidence
        The sites (μ, √λ) and the population terms (m, √C). A row with λ = 0 adds nothing to the KL.

    Returns
    -------
    `Marginals`: each row's mean and variance, the same without its site, and the KL in nats.

    Examples
    --------
    >>> prior = core.Prior(subject=kernels.Constant())
    >>> params = jax.tree.map(lambda x: x[0], prior.init(1))
    >>> sites = jnp.ones(2), jnp.array([1.0, 0.0])  # the second row has no site
    >>> evidence = core.Evidence(*sites, jnp.zeros(2), jnp.zeros((2, 1)))
    >>> condition = jax.jit(core.structured_posterior, static_argnums=0)
    >>> marginals = condition(prior, params, jnp.zeros((2, 1)), jnp.zeros(2, int), evidence)
    >>> [round(x, 3) for x in marginals.mean.tolist()]
    [0.667, 0.333]
    """
    site_mean, sqrt_precision, population_mean, population_root = evidence
    precision = sqrt_precision**2

    # Apply J and I − J to the columns [μ − m | R].
    targets = jnp.column_stack([site_mean - population_mean, population_root])
    process = SubjectProcess(prior, params, covariates, subject)
    smoothed, subject_variance, log_determinant = process.smooth_residuals(sqrt_precision, targets)
    subject_variance = jnp.maximum(subject_variance, _MIN_VARIANCE)
    errors = targets - smoothed

    # tr B⁻¹ − n = −Σ λ variance, and aᵀ K a + tr(G K G C) = Σ λ errors · smoothed,
    # where G = S B⁻¹ S and a = G (μ − m).
    kl_by_row = precision * ((errors * smoothed).sum(1) - subject_variance)
    kl = (log_determinant + kl_by_row.sum()) / 2

    # 1 − J_ii is the ratio of a row's variance with its site to its variance without it.
    variance_ratio = jnp.maximum(1 - precision * subject_variance, _MIN_VARIANCE_RATIO)
    population_variance = (errors[:, 1:] ** 2).sum(1)
    cavity_mean = site_mean - errors[:, 0] / variance_ratio
    cavity_variance = subject_variance / variance_ratio + population_variance / variance_ratio**2

    mean = population_mean + smoothed[:, 0]
    variance = subject_variance + population_variance
    return Marginals(mean, variance, cavity_mean, cavity_variance, kl)


def structured_draws(
    key: PRNGKeyArray,
    prior: Prior,
    params: PriorParams,
    covariates: Float[Array, "slots q"],
    subject: Int[Array, " slots"],
    evidence: Evidence,
) -> Float[Array, "slots rank"]:
    """Return joint draws from `structured_posterior`, by Matheron's rule.

    A draw z from the prior becomes z + J (μ + ε − z), where ε is noise of the sites' variance.

    Parameters
    ----------
    key
        The PRNG key.
    prior, params, covariates, subject
        As for `structured_posterior`.
    evidence
        Each column of its `population_root` must here be a draw from N(0, C).

    Returns
    -------
    One draw for each of those columns, shaped (slots, draws).

    Examples
    --------
    >>> prior = core.Prior(subject=kernels.Constant())
    >>> params = jax.tree.map(lambda x: x[0], prior.init(1))
    >>> evidence = core.Evidence(jnp.ones(2), jnp.ones(2), jnp.zeros(2), jnp.zeros((2, 5)))
    >>> draw = jax.jit(core.structured_draws, static_argnums=1)
    >>> draw(key, prior, params, jnp.zeros((2, 1)), jnp.zeros(2, int), evidence).shape
    (2, 5)
    """
    site_mean, sqrt_precision, population_mean, population_draws = evidence
    prior_noise, site_noise = jax.random.normal(key, (2, *population_draws.shape), site_mean.dtype)
    process = SubjectProcess(prior, params, covariates, subject)
    prior_draws = population_mean[:, None] + population_draws + process.unwhiten_noise(prior_noise)
    # The gain ignores a row without a site, so its noise only has to be finite.
    safe_sqrt_precision = jnp.where(sqrt_precision, sqrt_precision, 1)
    perturbed_sites = site_mean[:, None] + site_noise / safe_sqrt_precision[:, None]
    correction, _, _ = process.smooth_residuals(sqrt_precision, perturbed_sites - prior_draws)
    return prior_draws + correction
