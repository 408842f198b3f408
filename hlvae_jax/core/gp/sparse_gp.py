"""The inducing-point approximation of one latent's population terms.

Everything is whitened: u = L v with K_ss = L Lᵀ, so that p(v) = N(0, I).
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.gp.kernels import Kernel

_MAX_CLUSTERED_ROWS = 4096  # The centroids are only initial values, which training then changes.
_CLUSTERING_ITERATIONS = 8
_MISSING_LEVEL = -1
_LEVEL_MISMATCH_COST = 4.0  # This is the squared distance of two standard deviations.
_POINT_JITTER = 0.03  # In standard deviations of the covariate.


class InducingPosterior(NamedTuple):
    """q(v) = N(m, H), as its natural parameters: `precision` is H⁻¹ and `shift` is H⁻¹ m."""

    precision: Float[Array, "*latents m m"]
    shift: Float[Array, "*latents m"]


class Moments(NamedTuple):
    """The mean m and covariance H of q(v), and KL(q(v) ‖ p(v))."""

    mean: Float[Array, " m"]
    covariance: Float[Array, "m m"]
    kl: Float[Array, ""]
    root: Float[Array, "m m"]  # H = root rootᵀ


def standard_posterior(n_latent: int, n_inducing: int) -> InducingPosterior:
    """Return the initial posterior of every latent, q(v) = p(v) = N(0, I).

    Parameters
    ----------
    n_latent, n_inducing
        The numbers of latents and of inducing points.

    Returns
    -------
    An `InducingPosterior` with the latents on its first axis.

    Examples
    --------
    >>> core.sparse_gp.standard_posterior(2, 10).precision.shape
    (2, 10, 10)
    """
    identity = np.tile(np.eye(n_inducing), (n_latent, 1, 1))
    shift = np.zeros((n_latent, n_inducing))
    return InducingPosterior(*jax.device_put((identity, shift)))


def moments(posterior: InducingPosterior) -> Moments:
    """Convert natural parameters to m, H and KL = ½ (tr H + mᵀ m − M − log|H|).

    Parameters
    ----------
    posterior
        The natural parameters of one latent.

    Returns
    -------
    `Moments`: m, H, the KL divergence in nats, and a square root of H.

    Examples
    --------
    >>> q = core.sparse_gp.InducingPosterior(jnp.eye(2), jnp.ones(2))
    >>> float(jax.jit(core.sparse_gp.moments)(q).kl)
    1.0
    """
    inverse_factor = linalg.inverse_cholesky(posterior.precision)
    covariance = linalg.matmul(inverse_factor.T, inverse_factor)
    mean = linalg.matmul(inverse_factor.T, linalg.matmul(inverse_factor, posterior.shift))
    trace = (inverse_factor**2).sum()
    kl = (trace + (mean**2).sum() - len(mean) + linalg.log_determinant(inverse_factor)) / 2
    return Moments(mean, covariance, kl, inverse_factor.T)


def natural_gradient_step(
    posterior: InducingPosterior, target: InducingPosterior, step_size: Array | float
) -> InducingPosterior:
    """Take the step θ ← θ + γ (θ* − θ) on the natural parameters θ.

    Parameters
    ----------
    posterior, target
        The current q(v), and the optimal q(v) for a batch, which `kl_bound` returns.
    step_size
        γ. H stays positive definite if it is at most 1.

    Returns
    -------
    The new `InducingPosterior`.

    Examples
    --------
    >>> q = core.sparse_gp.standard_posterior(1, 2)
    >>> core.sparse_gp.natural_gradient_step(q, q._replace(shift=q.shift + 1), 0.5).shift.tolist()
    [[0.5, 0.5]]
    """
    return InducingPosterior(
        precision=posterior.precision + step_size * (target.precision - posterior.precision),
        shift=posterior.shift + step_size * (target.shift - posterior.shift),
    )


def project(
    kernel: Kernel,
    params: PyTree,
    inducing_points: Float[Array, "m q"],
    covariates: Float[Array, "*rows q"],
) -> Float[Array, "*rows m"]:
    """Return A = K_xs L⁻ᵀ, so that the population terms at `covariates` have mean A v.

    Parameters
    ----------
    kernel, params
        The population terms, and their parameters for one latent.
    inducing_points, covariates : (m, q) and (*rows, q)
        The inducing inputs s, and the inputs x.

    Returns
    -------
    A, shaped (*rows, m).

    Examples
    --------
    >>> project = jax.jit(core.sparse_gp.project, static_argnums=0)
    >>> project(smooth, smooth.init(), jnp.array([[0.0], [5.0]]), data.covariates).shape
    (300, 2)
    """
    gram = kernel.matrix(params, inducing_points, inducing_points)
    # The jitter acts as noise on u, so the bound remains valid.
    inverse_factor = linalg.inverse_cholesky(linalg.add_jitter(gram))
    row_count = covariates[..., :1].size
    rows = covariates.reshape(row_count, covariates.shape[-1])
    projection = linalg.matmul(kernel.matrix(params, rows, inducing_points), inverse_factor.T)
    return projection.reshape(*covariates.shape[:-1], len(inducing_points))


def place_inducing_points(
    kernel: Kernel, covariates: Float[np.ndarray, "rows q"], n_inducing: int
) -> Float[np.ndarray, "m q"]:
    """Return cluster centroids of the covariates that `kernel` reads; other columns are 0.

    A discrete column takes the most frequent level in its cluster. A continuous column takes the
    mean plus a little noise, so that no point equals a training row or another point.

    Parameters
    ----------
    kernel, covariates
        The population terms, and the training rows, shaped (rows, q).
    n_inducing
        The number of points, M.

    Returns
    -------
    The points, shaped (M, q).

    Examples
    --------
    >>> core.sparse_gp.place_inducing_points(smooth, data.covariates, 4).shape
    (4, 1)
    """
    rng = np.random.default_rng(0)
    kernel.check_columns(covariates.shape[1])
    columns = sorted({factor.column for factor in kernel.factors})
    is_discrete = np.isin(columns, [factor.column for factor in kernel.factors if factor.discrete])

    row_indices = rng.permutation(len(covariates))[:_MAX_CLUSTERED_ROWS]
    rows = covariates[row_indices][:, columns]
    observed_values = np.ma.masked_invalid(rows)
    fill_values = np.where(is_discrete, _MISSING_LEVEL, observed_values.mean(0).filled(0))
    rows = np.where(np.isnan(rows), fill_values, rows)
    stds = np.where(is_discrete, 0, observed_values.std(0).filled(0))

    centroids = _cluster_rows(rng, rows, is_discrete, stds, n_inducing)
    points = np.zeros((n_inducing, covariates.shape[1]))
    points[:, columns] = centroids + _POINT_JITTER * stds * rng.standard_normal(centroids.shape)
    return points


def _cluster_rows(
    rng: np.random.Generator,
    rows: np.ndarray,
    is_discrete: np.ndarray,
    stds: np.ndarray,
    cluster_count: int,
) -> np.ndarray:
    """Return the centroids of k-prototypes: k-means with the mode for each discrete column."""
    scales = np.where(stds > 0, stds, 1)

    def compute_squared_distances(centroid: np.ndarray) -> np.ndarray:
        differences = (rows - centroid) / scales
        mismatch_costs = _LEVEL_MISMATCH_COST * (differences != 0)
        return np.where(is_discrete, mismatch_costs, differences**2).sum(1)

    # Farthest-first initialization gives rare levels a centroid.
    centroids = np.empty((cluster_count, rows.shape[1]))
    min_distances = np.full(len(rows), np.inf)
    for centroid in centroids:
        row_index = min_distances.argmax() if min_distances.any() else rng.integers(len(rows))
        centroid[:] = rows[row_index]
        min_distances = np.minimum(min_distances, compute_squared_distances(centroid))

    for _ in range(_CLUSTERING_ITERATIONS):
        distances = [compute_squared_distances(centroid) for centroid in centroids]
        assignments = np.argmin(distances, axis=0)
        for cluster_index in np.unique(assignments):
            members = rows[assignments == cluster_index]
            centroids[cluster_index] = members.mean(0)
            for column in np.flatnonzero(is_discrete):
                levels, counts = np.unique(members[:, column], return_counts=True)
                centroids[cluster_index, column] = levels[counts.argmax()]
    return centroids
