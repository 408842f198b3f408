"""The additive Gaussian-process prior of Eq. 2, split into the two parts that Eq. 6 uses."""

from dataclasses import dataclass, field
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.gp.kernels import Kernel, Sum, TermParams


class PriorParams(TypedDict):
    """The learned parameters of a `Prior`, for one latent or stacked for all latents."""

    population: list[TermParams]
    subject: list[TermParams]
    log_noise: Array


@dataclass(frozen=True)
class Prior:
    """The covariance Σ = K_population + [same subject] K_subject + σ_z² I, for each latent.

    Parameters
    ----------
    population
        The terms that do not involve the subject.
    subject
        The terms that the paper multiplies by ca(id): `Constant() + SquaredExponential(age)` is
        ca(id) + ca(id) × se(age). Leave it out for the temporal setting.
    noise, learn_noise
        σ_z², and whether training may change it.
    amplitude
        The initial variance of every term.

    Examples
    --------
    >>> prior = core.Prior(population=smooth, subject=kernels.Constant())
    >>> prior.init(n_latent=2)["log_noise"].shape
    (2,)
    """

    population: Kernel = field(default_factory=Sum)
    subject: Kernel = field(default_factory=Sum)
    noise: float = 1.0
    learn_noise: bool = False
    amplitude: float = 1.0

    def init(self, n_latent: int) -> PriorParams:
        """Return the initial parameters of `n_latent` latents, stacked on a leading axis."""
        params = {
            "population": self.population.init(self.amplitude),
            "subject": self.subject.init(self.amplitude),
            "log_noise": np.log(self.noise),
        }

        def repeat_for_latents(leaf: np.ndarray | float) -> np.ndarray:
            return np.full((n_latent, *np.shape(leaf)), leaf, float)

        return jax.tree.map(repeat_for_latents, params)

    def compute_noise_variance(self, params: PriorParams) -> Array:
        """Return σ_z², which has no gradient unless `learn_noise` is set."""
        variance = jnp.exp(params["log_noise"])
        return variance if self.learn_noise else jax.lax.stop_gradient(variance)

    def compute_subject_covariance(
        self,
        params: PriorParams,
        covariates: Float[Array, "*batch n q"],
        subject: Int[Array, "*batch n"],
    ) -> Float[Array, "*batch n n"]:
        """Return one latent's block-diagonal covariance, the paper's Σ̂: subject terms and noise."""
        is_same_subject = subject[..., :, None] == subject[..., None, :]
        gram = self.subject.matrix(params["subject"], covariates, covariates)
        block_diagonal = jnp.where(is_same_subject, gram, 0)
        return linalg.add_diagonal(block_diagonal, self.compute_noise_variance(params))

    def compute_covariance(
        self,
        params: PriorParams,
        covariates: Float[Array, "*batch n q"],
        subject: Int[Array, "*batch n"],
    ) -> Float[Array, "*batch n n"]:
        """Return one latent's covariance Σ: population terms, subject terms and noise."""
        population_gram = self.population.matrix(params["population"], covariates, covariates)
        return population_gram + self.compute_subject_covariance(params, covariates, subject)
