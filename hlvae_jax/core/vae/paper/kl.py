"""KL(q(Z | Y) ‖ p(Z | X)) for a posterior that factorizes over rows: exact, and the bound of Eq. 6.

`kl_bound` is Eq. 6 summed over the latents, and `_compute_latent_bound` evaluates it term by term
for one latent. Rows whose subject is `PADDING` are ignored.

    Symbol  Meaning                                                Name in the code
    μ, σ²   the encoder's outputs                                  mean, variance
    K       K⁽ᴬ⁾, the kernel of the population terms               prior.population
    Σ̂_p     subject p's terms plus noise, K⁽ᴿ⁾ + σ_z² I            subject_covariance
    S       the M inducing points                                  inducing_points
    m, H    the mean and the covariance of q(u)                    inducing.mean, .covariance
    A       K_XS K_SS⁻¹, which maps u to the rows                  projection
    P / P̂   the subjects in the data over those in the batch       weight

The code whitens u, as `sparse_gp` describes. The formulas then hold with K_SS = I and K_SX = Aᵀ.
"""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.backend.chunks import sum_in_chunks
from hlvae_jax.core.data.batch import PADDING, check_subjects_unsplit
from hlvae_jax.core.gp import sparse_gp
from hlvae_jax.core.gp.prior import Prior, PriorParams
from hlvae_jax.core.gp.sparse_gp import InducingPosterior

_MAX_CHUNK_ENTRIES = 2**18  # kernel matrix entries, over all latents that are processed together


class _Rows(NamedTuple):
    """The rows of a batch for one latent, or for all with the latents on a new first axis."""

    mean: Array
    variance: Array
    covariates: Array
    subject: Array


def kl_bound(
    prior: Prior,
    params: PriorParams,
    inducing_points: Float[Array, "latents m q"],
    posterior: InducingPosterior,
    covariates: Float[Array, "blocks slots q"],
    subject: Int[Array, "blocks slots"],
    mean: Float[Array, "blocks slots latents"],
    variance: Float[Array, "blocks slots latents"],
    weight: Array | float = 1.0,
) -> tuple[Float[Array, ""], InducingPosterior]:
    """Compute Eq. 6, an upper bound on `exact_kl`, from a batch of complete subjects.

    For each latent, with p ranging over the P̂ subjects of the batch,

        bound = ½ (P / P̂) Σ_p (Υ_p − n_p) + KL(N(m, H) ‖ N(0, K_SS)).

    The subjects' row counts n_p estimate the paper's constant N without bias. With K the kernel of
    the population terms, A = K_XS K_SS⁻¹, and Σ̂ the covariance of subject p's terms plus noise,

        Υ_p = (μ − A m)ᵀ Σ̂⁻¹ (μ − A m) + Σ_i (Σ̂⁻¹)_ii σ²_i + log|Σ̂| − Σ_i log σ²_i
              + tr(Σ̂⁻¹ (K_XX − A K_SX)) + tr(H Aᵀ Σ̂⁻¹ A).

    Parameters
    ----------
    prior, params
        The prior, and its parameters from `prior.init(n_latent)`.
    inducing_points, posterior
        S, of shape (latents, M, q), and the whitened q(u) = N(m, H). See `sparse_gp`.
    covariates, subject : (blocks, slots, q) and (blocks, slots)
        As in a `Batch`. No subject may span two blocks.
    mean, variance : (blocks, slots, latents)
        The encoder's μ and σ².
    weight
        P / P̂, the number of subjects in the data over the number in the batch.

    Returns
    -------
    The bound, summed over the latents, and the q(u) that minimizes it. The latter is the target of
    a natural-gradient step, and has no gradient.

    Examples
    --------
    >>> prior, ones = core.Prior(), jnp.ones((1, 4, 1))
    >>> inducing = jnp.zeros((1, 3, 1)), core.sparse_gp.standard_posterior(1, 3)
    >>> bound = jax.jit(core.kl_bound, static_argnums=0)
    >>> float(bound(prior, prior.init(1), *inducing, ones, jnp.zeros((1, 4), int), ones, ones)[0])
    2.0
    """
    chex.assert_rank(subject, 2)
    chex.assert_shape(inducing_points, (*posterior.shift.shape, covariates.shape[-1]))
    mean = mean * check_rows(prior, params, subject, covariates, mean, variance)
    rows = _stack_rows_by_latent(covariates, subject, mean, variance)
    latent_count, inducing_count, _ = inducing_points.shape
    weights = _repeat_for_latents(weight, latent_count)
    entries_per_latent = inducing_count * (inducing_count + subject.size)
    return sum_in_chunks(
        lambda arguments: _compute_latent_bound(prior, *arguments),
        (params, inducing_points, posterior, rows, weights),
        _MAX_CHUNK_ENTRIES // entries_per_latent,
    )


def _compute_latent_bound(
    prior: Prior,
    params: PriorParams,
    inducing_points: Float[Array, "m q"],
    posterior: InducingPosterior,
    rows: _Rows,
    weight: Float[Array, ""],
) -> tuple[Float[Array, ""], InducingPosterior]:
    """Return Eq. 6 for one latent, and the q(u) that minimizes it.

    Σ̂ is block diagonal over subjects, so each sum over the blocks is a sum over p.
    """
    mean, variance, covariates, subject = rows
    row_mask = subject != PADDING
    kernel = prior.population
    kernel_params = params["population"]
    inducing = sparse_gp.moments(posterior)  # m, H and KL(N(m, H) ‖ N(0, K_SS))

    # A, then R with Rᵀ R = Σ̂⁻¹, then Aᵀ Σ̂⁻¹ A and K_XX.
    projection = sparse_gp.project(kernel, kernel_params, inducing_points, covariates)
    projection *= row_mask[..., None]
    subject_covariance = prior.compute_subject_covariance(params, covariates, subject)
    inverse_root = linalg.inverse_cholesky(linalg.restrict(subject_covariance, row_mask))
    whitened_projection = linalg.matmul(inverse_root, projection).reshape(-1, len(inducing_points))
    gram = linalg.matmul(whitened_projection.T, whitened_projection)
    population_covariance = kernel.matrix(kernel_params, covariates, covariates)
    population_covariance *= row_mask[..., None]

    # The second line of Υ_p, regrouped as tr(Σ̂⁻¹ K_XX) + tr((H − I) Aᵀ Σ̂⁻¹ A).
    identity = jnp.eye(len(inducing_points), dtype=gram.dtype)
    subject_precision = linalg.matmul(inverse_root.mT, inverse_root)
    population_trace = (subject_precision * population_covariance).sum()
    inducing_trace = ((inducing.covariance - identity) * gram).sum()
    trace_terms = population_trace + inducing_trace

    # The first line of Υ_p, minus n_p and halved, is KL(N(μ − A m, diag σ²) ‖ N(0, Σ̂)).
    residual = mean - linalg.matmul(projection, inducing.mean)
    residual_kl = _compute_gaussian_kl(inverse_root, residual, variance)

    # Eq. 6: (P / P̂) · ½ Σ_p (Υ_p − n_p) + KL(N(m, H) ‖ N(0, K_SS)).
    bound = weight * (residual_kl + trace_terms / 2) + inducing.kl

    # The minimizer has H⁻¹ = I + (P / P̂) Aᵀ Σ̂⁻¹ A and H⁻¹ m = (P / P̂) Aᵀ Σ̂⁻¹ μ.
    whitened_mean = linalg.matmul(inverse_root, mean[..., None]).ravel()
    shift = linalg.matmul(whitened_mean, whitened_projection)
    return bound, InducingPosterior(identity + weight * gram, weight * shift)


def _compute_gaussian_kl(inverse_root: Array, mean: Array, variance: Array) -> Array:
    """Return KL(N(μ, diag σ²) ‖ N(0, Σ)) summed over blocks, given `inverse_cholesky(Σ)`.

    KL = ½ (μᵀ Σ⁻¹ μ + Σ_i ((Σ⁻¹)_ii σ²_i − log σ²_i − 1) + log|Σ|).
    """
    mahalanobis_term = (linalg.matmul(inverse_root, mean[..., None]) ** 2).sum()
    precision_diagonal = (inverse_root**2).sum(-2)
    variance_term = (precision_diagonal * variance - jnp.log(variance) - 1).sum()
    return (mahalanobis_term + variance_term + linalg.log_determinant(inverse_root).sum()) / 2


def exact_kl(
    prior: Prior,
    params: PriorParams,
    covariates: Float[Array, "rows q"],
    subject: Int[Array, " rows"],
    mean: Float[Array, "rows latents"],
    variance: Float[Array, "rows latents"],
) -> Float[Array, ""]:
    """Compute the KL divergence of a factorized posterior from the Gaussian-process prior.

    It is KL(N(μ, diag σ²) ‖ N(0, Σ)), summed over the latents, and costs O(N³) time and O(N²)
    memory. `kl_bound` (Eq. 6) bounds it in linear time.

    Parameters
    ----------
    prior, params
        The prior, and its parameters from `prior.init(n_latent)`.
    covariates, subject : (rows, q) and (rows,)
        Rows whose subject is `PADDING` are ignored.
    mean, variance : (rows, latents)
        The encoder's μ and σ².

    Returns
    -------
    A scalar, in nats.

    Examples
    --------
    >>> prior, ones = core.Prior(), jnp.ones((4, 1))  # white noise, so each row costs μ² / 2
    >>> kl = jax.jit(core.exact_kl, static_argnums=0)
    >>> float(kl(prior, prior.init(1), ones, jnp.zeros(4, int), ones, ones))
    2.0
    """
    chex.assert_rank(subject, 1)
    mean = mean * check_rows(prior, params, subject, covariates, mean, variance)
    rows = _stack_rows_by_latent(covariates, subject, mean, variance)

    def compute_latent_kl(arguments: tuple[PriorParams, _Rows]) -> tuple[Array, None]:
        params, rows = arguments
        covariance = prior.compute_covariance(params, rows.covariates, rows.subject)
        covariance = linalg.restrict(covariance, rows.subject != PADDING)
        inverse_root = linalg.inverse_cholesky(covariance)
        return _compute_gaussian_kl(inverse_root, rows.mean, rows.variance), None

    kl, _ = sum_in_chunks(
        compute_latent_kl, (params, rows), _MAX_CHUNK_ENTRIES // len(subject) ** 2
    )
    return kl


def check_rows(
    prior: Prior,
    params: PriorParams,
    subject: Array,
    covariates: Array,
    mean: Array,
    variance: Array,
) -> Array | float:
    """Raise if the shapes disagree or a subject spans two blocks, and otherwise return 1.

    Under `jit`, a subject that spans two blocks gives NaN instead of an error. The caller
    multiplies by the result, so that the NaN propagates.
    """
    chex.assert_shape(
        covariates, (*subject.shape, None), custom_message="Expected one covariate vector per row."
    )
    chex.assert_shape(
        (mean, variance),
        (*subject.shape, len(params["log_noise"])),
        custom_message="Expected one mean and variance per row and latent.",
    )
    return check_subjects_unsplit(subject) if subject.ndim == 2 and prior.subject.terms else 1.0


def _stack_rows_by_latent(covariates: Array, subject: Array, mean: Array, variance: Array) -> _Rows:
    """Return the rows with the latents on the first axis, and with padding rows set to N(0, 1).

    `linalg.restrict` gives a padding row the same distribution under the prior, so its KL is 0. The
    shared arrays are repeated because `sum_in_chunks` allows no closure over an array.
    """
    row_mask = (subject != PADDING)[..., None]
    covariates = jnp.where(row_mask, covariates, 0.0)
    mean = jnp.where(row_mask, mean, 0.0)
    variance = jnp.where(row_mask, variance, 1.0)
    latent_count = mean.shape[-1]
    return _Rows(
        mean=jnp.moveaxis(mean, -1, 0),
        variance=jnp.moveaxis(variance, -1, 0),
        covariates=_repeat_for_latents(covariates, latent_count),
        subject=_repeat_for_latents(subject, latent_count),
    )


def _repeat_for_latents(array: Array | float, latent_count: int) -> Array:
    return jnp.broadcast_to(array, (latent_count, *jnp.shape(array)))
