"""The predictive distribution of the latents (section 4.1), exact and sparse.

The conditioning rows, which `known` marks, have an encoded mean and variance. Every row is
predicted as a new visit at its covariates, given the conditioning rows. A subject without any is a
new subject.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.data.batch import PADDING
from hlvae_jax.core.gp import sparse_gp
from hlvae_jax.core.gp.prior import Prior, PriorParams
from hlvae_jax.core.gp.sparse_gp import InducingPosterior
from hlvae_jax.core.vae.paper.kl import check_rows

# The mean and the covariance of one latent's population terms, within each block.
PopulationMoments = tuple[Float[Array, "blocks slots"], Float[Array, "blocks slots slots"]]


def exact_predictive(
    prior: Prior,
    params: PriorParams,
    covariates: Float[Array, "rows q"],
    subject: Int[Array, " rows"],
    known: Bool[Array, " rows"],
    mean: Float[Array, "rows latents"],
    variance: Float[Array, "rows latents"],
) -> tuple[Float[Array, "rows latents"], Float[Array, "rows latents"]]:
    """Predict the latents of a new visit at each row, given the `known` rows (section 4.1).

    μ* = K Σ⁻¹ μ and σ*² = k** − K Σ⁻¹ Kᵀ + K Σ⁻¹ W Σ⁻¹ Kᵀ + σ_z², where W = diag σ².
    It costs O(N³).

    Parameters
    ----------
    prior, params, covariates, subject
        As for `exact_kl`.
    known : (rows,)
        The mask of the rows to condition on, which have an encoding.
    mean, variance : (rows, latents)
        The encoder's μ and σ². Their values in other rows are ignored.

    Returns
    -------
    μ* and σ*², each of shape (rows, latents).

    Examples
    --------
    >>> prior, ones = core.Prior(subject=kernels.Constant()), jnp.ones((2, 1))
    >>> rows = ones, jnp.zeros(2, int), jnp.array([True, False]), ones, ones
    >>> predict = jax.jit(core.exact_predictive, static_argnums=0)
    >>> round(float(predict(prior, prior.init(1), *rows)[0][1, 0]), 3)
    0.5
    """
    mean = mean * check_rows(prior, params, subject, covariates, mean, variance)

    def predict_latent(arguments: tuple[PyTree, Array, Array]) -> tuple[Array, Array]:
        params, mean, variance = arguments
        covariance = prior.compute_covariance(params, covariates, subject)
        gain, predictive_variance = _compute_gain_and_variance(
            covariance, prior.compute_noise_variance(params), known, variance
        )
        return _multiply_vector(gain, jnp.where(known, mean, 0)), predictive_variance

    means, variances = jax.lax.map(predict_latent, (params, mean.T, variance.T))
    return means.T, variances.T


def sparse_predictive(
    prior: Prior,
    params: PriorParams,
    inducing_points: Float[Array, "latents m q"],
    posterior: InducingPosterior,
    covariates: Float[Array, "blocks slots q"],
    subject: Int[Array, "blocks slots"],
    known: Bool[Array, "blocks slots"],
    mean: Float[Array, "blocks slots latents"],
    variance: Float[Array, "blocks slots latents"],
) -> tuple[Float[Array, "blocks slots latents"], Float[Array, "blocks slots latents"]]:
    """Predict as `exact_predictive` does, with the population terms f taken from q(u).

    z* = f* + G (z − f) + noise, where G regresses on the subject's `known` rows. The cost is linear
    in the number of subjects.

    Parameters
    ----------
    prior, params, inducing_points, posterior, covariates, subject
        As for `kl_bound`.
    known, mean, variance
        As for `exact_predictive`, but in blocks.

    Returns
    -------
    The mean and the variance, each of shape (blocks, slots, latents).

    Examples
    --------
    >>> prior, ones = core.Prior(subject=kernels.Constant()), jnp.ones((1, 2, 1))
    >>> inducing = jnp.zeros((1, 3, 1)), core.sparse_gp.standard_posterior(1, 3)
    >>> rows = ones, jnp.zeros((1, 2), int), jnp.array([[True, False]]), ones, ones
    >>> predict = jax.jit(core.sparse_predictive, static_argnums=0)
    >>> round(float(predict(prior, prior.init(1), *inducing, *rows)[0][0, 1, 0]), 3)
    0.5
    """
    mean = mean * check_rows(prior, params, subject, covariates, mean, variance)

    def predict_latent(
        params: PyTree, points: Array, posterior: InducingPosterior, mean: Array, variance: Array
    ) -> tuple[Array, Array]:
        population = compute_sparse_population(prior, params, points, posterior, covariates)
        return _predict_from_population(
            prior, params, population, covariates, subject, known, mean, variance
        )

    predict_fn = jax.vmap(predict_latent, in_axes=(0, 0, 0, -1, -1), out_axes=-1)
    return predict_fn(params, inducing_points, posterior, mean, variance)


def predict_from_training_rows(
    prior: Prior,
    params: PriorParams,
    training_rows: dict[str, Array],
    covariates: Float[Array, "blocks slots q"],
    subject: Int[Array, "blocks slots"],
    conditioning_mask: Bool[Array, "blocks slots"],
    mean: Float[Array, "blocks slots latents"],
    variance: Float[Array, "blocks slots latents"],
) -> tuple[Float[Array, "blocks slots latents"], Float[Array, "blocks slots latents"]]:
    """Predict as `sparse_predictive` does, with f conditioned exactly on the training encodings.

    `training_rows` holds "covariates", "subject", "mean" and "variance", as `exact_kl` takes them.
    """
    mean = mean * check_rows(prior, params, subject, covariates, mean, variance)

    def predict_latent(arguments: tuple[PyTree, ...]) -> tuple[Array, Array]:
        params, training_mean, training_variance, mean, variance = arguments
        population = compute_exact_population(
            training_rows, prior, params, training_mean, training_variance, covariates
        )
        return _predict_from_population(
            prior, params, population, covariates, subject, conditioning_mask, mean, variance
        )

    encodings = training_rows["mean"], training_rows["variance"], mean, variance
    encodings_by_latent = [jnp.moveaxis(array, -1, 0) for array in encodings]
    means, variances = jax.lax.map(predict_latent, (params, *encodings_by_latent))
    return jnp.moveaxis(means, 0, -1), jnp.moveaxis(variances, 0, -1)


def compute_sparse_population(
    prior: Prior,
    params: PriorParams,
    inducing_points: Float[Array, "m q"],
    posterior: InducingPosterior,
    covariates: Float[Array, "blocks slots q"],
) -> PopulationMoments:
    """Return the moments of one latent's population terms under q(u): A m and K + A (H − I) Aᵀ."""
    kernel = prior.population
    kernel_params = params["population"]
    inducing = sparse_gp.moments(posterior)
    projection = sparse_gp.project(kernel, kernel_params, inducing_points, covariates)
    left_factor = linalg.matmul(projection, inducing.covariance) - projection
    covariance_update = linalg.matmul(left_factor, projection.mT)
    mean = linalg.matmul(projection, inducing.mean)
    return mean, kernel.matrix(kernel_params, covariates, covariates) + covariance_update


def compute_exact_population(
    training_rows: dict[str, Array],
    prior: Prior,
    params: PriorParams,
    training_mean: Float[Array, " rows"],
    training_variance: Float[Array, " rows"],
    covariates: Float[Array, "blocks slots q"],
) -> PopulationMoments:
    """Return the moments of one latent's population terms, given its training encodings.

    With K* the covariance between the blocks and `training_rows`, and G = K* Σ⁻¹, they are G μ and
    K + G (G diag σ² − K*)ᵀ.
    """
    kernel = prior.population
    kernel_params = params["population"]
    training_covariates = training_rows["covariates"]
    row_mask = training_rows["subject"] != PADDING
    training_covariance = prior.compute_covariance(
        params, training_covariates, training_rows["subject"]
    )
    inverse_root = linalg.inverse_cholesky(linalg.restrict(training_covariance, row_mask))
    cross_covariance = kernel.matrix(kernel_params, covariates, training_covariates) * row_mask
    gain = linalg.matmul(linalg.matmul(cross_covariance, inverse_root.T), inverse_root)
    covariance_update = linalg.matmul(gain, (gain * training_variance - cross_covariance).mT)
    mean = linalg.matmul(gain, training_mean)
    return mean, kernel.matrix(kernel_params, covariates, covariates) + covariance_update


def sample_new_subjects(
    key: PRNGKeyArray,
    population_fn: Callable[..., PopulationMoments],
    prior: Prior,
    params: PriorParams,
    population_arguments: Sequence[PyTree],
    covariates: Float[Array, "blocks slots q"],
    subject: Int[Array, "blocks slots"],
) -> Float[Array, "blocks slots latents"]:
    """Draw the latents of each block jointly, for subjects without any observation.

    `population_fn(prior, params, *population_arguments, covariates)` returns the population moments
    of one latent. `params` and `population_arguments` have the latents on their first axis.
    """

    def sample_latent(arguments: PyTree) -> Array:
        key, params, population_arguments = arguments
        mean, covariance = population_fn(prior, params, *population_arguments, covariates)
        root = linalg.cholesky(
            covariance + prior.compute_subject_covariance(params, covariates, subject)
        )
        noise = jax.random.normal(key, mean.shape, mean.dtype)
        return mean + _multiply_vector(root, noise)

    latent_keys = jax.random.split(key, len(params["log_noise"]))
    draws = jax.lax.map(sample_latent, (latent_keys, params, population_arguments))
    return jnp.moveaxis(draws, 0, -1)


def _predict_from_population(
    prior: Prior,
    params: PriorParams,
    population: PopulationMoments,
    covariates: Array,
    subject: Array,
    conditioning_mask: Array,
    mean: Array,
    variance: Array,
) -> tuple[Array, Array]:
    """Return one latent's predictive mean and variance, from z* = (I − G) f + G z + noise."""
    population_mean, population_covariance = population
    subject_covariance = prior.compute_subject_covariance(params, covariates, subject)
    gain, predictive_variance = _compute_gain_and_variance(
        subject_covariance, prior.compute_noise_variance(params), conditioning_mask, variance
    )
    contrast = jnp.eye(conditioning_mask.shape[-1], dtype=gain.dtype) - gain
    population_variance = (linalg.matmul(contrast, population_covariance) * contrast).sum(-1)
    predictive_variance += jnp.maximum(population_variance, 0)
    residual = jnp.where(conditioning_mask, mean - population_mean, 0)
    return population_mean + _multiply_vector(gain, residual), predictive_variance


def _compute_gain_and_variance(
    covariance: Array, noise_variance: Array, conditioning_mask: Array, encoder_variance: Array
) -> tuple[Array, Array]:
    """Return the gain K Σ⁻¹ from the conditioning rows to new visits, and the variance of these.

    `covariance` is Σ = K + σ_z² I, where σ_z² is `noise_variance`.
    """
    inverse_root = linalg.inverse_cholesky(linalg.restrict(covariance, conditioning_mask))
    noise_free_covariance = linalg.add_diagonal(covariance, -noise_variance)
    cross_covariance = jnp.where(conditioning_mask[..., None, :], noise_free_covariance, 0)
    whitened_cross = linalg.matmul(cross_covariance, inverse_root.mT)
    gain = linalg.matmul(whitened_cross, inverse_root)
    conditional_variance = linalg.diagonal(covariance) - (whitened_cross**2).sum(-1)
    conditional_variance = jnp.maximum(conditional_variance, noise_variance)  # against rounding
    propagated_variance = _multiply_vector(
        gain**2, jnp.where(conditioning_mask, encoder_variance, 0)
    )
    return gain, conditional_variance + propagated_variance


def _multiply_vector(matrix: Array, vector: Array) -> Array:
    return linalg.matmul(matrix, vector[..., None])[..., 0]
