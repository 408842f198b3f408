"""The ELBO of both models. q(w) takes natural-gradient steps, and the optimizer does the rest."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import linalg, random
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.gp import sparse_gp
from hlvae_jax.core.gp.sparse_gp import InducingPosterior, Moments
from hlvae_jax.core.icdkgp.common.config import Form
from hlvae_jax.core.icdkgp.common.model import BaseModel
from hlvae_jax.core.icdkgp.common.population import PopulationTerms, compute_residuals
from hlvae_jax.core.icdkgp.common.subject_process import Visits, compute_innovations

_PROBE_COUNT = 2  # of the covariance of q(w) in each step; the steps average their noise
_MIN_NATURAL_STEP = 0.1  # averages over about ten batches
_DAMPING_EPSILONS = 100  # relative to the diagonal of the Gram matrix


def compute_optimal_posterior(
    form: Form,
    params: PyTree,
    buffers: PyTree,
    batch: Batch,
    terms: PopulationTerms,
    visits: Visits,
) -> InducingPosterior:
    """Return the optimal q(w) for `batch`, under the jumps that the current weights imply."""
    weights = buffers["weights"]
    columns = jnp.dstack([compute_residuals(batch, terms, weights), terms.features])
    innovations = compute_innovations(form, params, buffers, visits, columns)
    whitened = innovations.columns * jnp.sqrt(innovations.precision)[..., None]
    whitened = jax.lax.collapse(whitened, 0, 2)
    products = batch.weight * linalg.matmul(whitened[:, 1:].T, whitened)
    # With collinear features, the rounding errors would exceed the prior's I. Damping towards the
    # current weights prevents that, and does not move the fixed point.
    gram = products[:, 1:]
    damping = _DAMPING_EPSILONS * jnp.finfo(gram.dtype).eps * linalg.diagonal(gram)
    gram = linalg.add_diagonal(gram, damping)
    precision = linalg.add_diagonal(gram, jnp.ones((), gram.dtype))
    return InducingPosterior(precision, products[:, 0] + linalg.matmul(gram, weights))


def compute_expected_misfit(
    form: Form,
    params: PyTree,
    buffers: PyTree,
    batch: Batch,
    terms: PopulationTerms,
    visits: Visits,
    moments: Moments,
) -> Float[Array, ""]:
    """Return −E_q log p(y | f) under the `moments` of q(w), scaled up to the full dataset."""
    signal_root = linalg.matmul(terms.features, moments.root)
    columns = jnp.dstack([compute_residuals(batch, terms, moments.mean), signal_root])
    innovations = compute_innovations(form, params, buffers, visits, columns)
    variance = (innovations.columns[..., 1:] ** 2).sum(-1) + terms.residual_variance
    return batch.weight * (innovations.precision * variance / 2 - innovations.log_density).sum()


def compute_loss(
    params: PyTree, buffers: PyTree, key: PRNGKeyArray | None, batch: Batch, *, model: BaseModel
) -> tuple[dict[str, Array], PyTree]:
    """Return the loss terms per row and the updated buffers, as `icdkgp.loss` documents."""
    form = model.form
    params = {
        name: jax.tree.map(partial(_gate_gradient, buffers["learning"][name]), group)
        for name, group in params.items()
    }
    noise = None if key is None else random.NoiseSource(key)
    terms, visits = model.evaluate_batch(
        params, buffers, batch, noise.generate_key() if noise else None
    )

    # The moving average spans a few batches, or only this one if it holds all the data.
    constants = jax.lax.stop_gradient((params, buffers, batch, terms, visits))
    optimum = compute_optimal_posterior(form, *constants)
    step_size = jnp.maximum(1 / batch.weight, _MIN_NATURAL_STEP)
    posterior = sparse_gp.natural_gradient_step(
        InducingPosterior(**buffers["q"]), optimum, step_size
    )
    moments = sparse_gp.moments(posterior)
    if noise and form.courses:  # each column of the root costs a pass of the filter
        probes = noise.sample_normal(moments.mean, _PROBE_COUNT).T
        moments = moments._replace(root=linalg.matmul(moments.root, probes) / _PROBE_COUNT**0.5)

    misfit = compute_expected_misfit(form, params, buffers, batch, terms, visits, moments)
    prior, cluster_penalty = model.compute_penalties(params, buffers, batch, terms)
    if form.linear:  # the normal prior on each slope's log variance factor
        prior += (buffers["factor_precisions"] * params["linear"]["log_factors"] ** 2).sum() / 2
    losses = {"misfit": misfit, "kl": moments.kl, "prior": prior, "clusters": cluster_penalty}
    next_buffers = buffers | {"q": posterior._asdict(), "weights": moments.mean}
    return {name: total / batch.n_rows for name, total in losses.items()}, next_buffers


def _gate_gradient(is_trainable: Array, value: Array) -> Array:
    return jnp.where(is_trainable, value, jax.lax.stop_gradient(value))
