"""The prior of HI-VAE, under which rows are independent: a Gaussian, or a mixture of Gaussians."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import random
from hlvae_jax.core.data.batch import PADDING, Batch, Batches
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.vae.model import Latents, Model, Params
from hlvae_jax.core.vae.paper.factorized import Factorized


def mixture_kl(
    centres: Float[Array, "components latents"],
    noise: Float[Array, " latents"],
    mean: Float[Array, "*rows latents"],
    variance: Float[Array, "*rows latents"],
) -> Float[Array, "*rows"]:
    """Compute KL(q(z) q(s) ‖ p(z | s) p(s)) at the optimal q(s), for a Gaussian mixture prior.

    It equals −log mean_s exp(−KL(q(z) ‖ p(z | s))). The components s are equally likely, and
    p(z | s) = N(centres[s], diag noise).

    Parameters
    ----------
    centres, noise : (components, latents) and (latents,)
        The means of the components, and the variances that they share.
    mean, variance : (*rows, latents)
        The parameters of q(z).

    Returns
    -------
    The KL of each row, in nats.

    Examples
    --------
    >>> zeros, ones = jnp.zeros((1, 2)), jnp.ones((1, 2))
    >>> jax.jit(core.mixture_kl)(zeros, ones[0], ones, ones).tolist()
    [1.0]
    """
    variance_ratio = variance / noise
    squared_distances = ((mean[..., None, :] - centres) ** 2 / noise).sum(-1)
    log_mean_similarity = random.compute_log_mean_exp(jnp.moveaxis(-squared_distances / 2, -1, 0))
    variance_term = (variance_ratio - 1 - jnp.log(variance_ratio)).sum(-1) / 2
    return variance_term - log_mean_similarity


@dataclass(frozen=True)
class Independent(Factorized):
    """Inference in which each row's latents come from one of `n_components` Gaussians.

    Their means are learned and sum to 0, so one component gives N(0, σ_z² I). The prior must have
    no terms. A row without an observed cell gets the mean and the variance of the mixture.

    Examples
    --------
    >>> inference = core.Independent(n_components=5)
    """

    n_components: int = 1

    def __post_init__(self) -> None:
        if self.n_components < 1:
            raise ValueError(f"{self} needs at least one component.")

    def batches(self, model: Model, data: Dataset, rows: int, *, training: bool = True) -> Batches:
        if model.prior.population.terms or model.prior.subject.terms:
            raise ValueError(
                "Independent rows have no use for the prior's kernels. Pass core.Prior(), or "
                "choose another inference."
            )
        return Batches(data, rows, by_subject=False, round_shapes=not training)

    def init(
        self, key: PRNGKeyArray, model: Model, data: Dataset, n_latent: int
    ) -> tuple[PyTree, PyTree]:
        # The means start close together, so that every component is responsible for some rows.
        means = random.create_numpy_rng(key).normal(
            0, n_latent**-0.5, (self.n_components, n_latent)
        )
        return {"centres": means}, {}

    def _compute_kl(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, encoded: Latents
    ) -> tuple[Array, PyTree]:
        means, noise_variance = _compute_components(model, params)
        row_kl = mixture_kl(means, noise_variance, encoded.mean, encoded.variance)
        return batch.weight * jnp.where(batch.subject == PADDING, 0, row_kl).sum(), {}

    def _predict_latents(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, encoded: Latents
    ) -> tuple[Array, Array]:
        means, noise_variance = _compute_components(model, params)
        return jnp.zeros_like(noise_variance), noise_variance + means.var(0)

    def _sample_new_subjects(
        self, key: PRNGKeyArray, model: Model, params: Params, buffers: PyTree, batch: Batch
    ) -> Array:
        means, noise_variance = _compute_components(model, params)
        noise_source = random.NoiseSource(key)
        row_means = jax.random.choice(noise_source.generate_key(), means, batch.subject.shape)
        return row_means + jnp.sqrt(noise_variance) * noise_source.sample_normal(row_means)[0]


def _compute_components(model: Model, params: Params) -> tuple[Array, Array]:
    """Return the means of the components, centered to sum to 0, and their shared variance."""
    means = params["inference"]["centres"]
    return means - means.mean(0), model.prior.compute_noise_variance(params["prior"])
