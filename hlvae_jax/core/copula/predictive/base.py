"""The fields of the copula model, and the layout of its latents."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int

from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.copula.latent.terms import CovarianceTerm, Terms
from hlvae_jax.core.copula.terms.marginal import TransformSlopes
from hlvae_jax.core.copula.terms.population import LinearMean, LogScale
from hlvae_jax.core.copula.terms.processes import SubjectProcesses
from hlvae_jax.core.copula.terms.weight_prior import WeightPrior
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.likelihoods import Likelihood
from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.core.predictive.additive_model import AdditiveModel

_SHRUNK_SCALE_WEIGHT_STD = 0.02


@dataclass(frozen=True)
class CopulaBase(AdditiveModel):
    """What the modules of this package read of `Joint`, which documents the fields."""

    likelihood: Likelihood
    prior: Prior
    scales: tuple[BoxCox, ...] = ()
    wide_priors: bool = True
    extra_terms: tuple[CovarianceTerm, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "prior", replace(self.prior, learn_noise=True))
        for term in self.extra_terms:
            if not isinstance(term, CovarianceTerm):
                raise TypeError(
                    f"extra_terms holds {term!r}, which is not a CovarianceTerm. Add a term of the "
                    "mean to the prior's population kernel."
                )

    @cached_property
    def processes(self) -> SubjectProcesses:
        """The covariance term of the prior's subject terms."""
        return SubjectProcesses(self.prior)

    @cached_property
    def weight_prior(self) -> WeightPrior:
        """The prior of the mean's weights."""
        return WeightPrior()

    @cached_property
    def terms(self) -> Terms:
        """All terms of the model, with their priors."""
        log_scale = LogScale() if self.wide_priors else LogScale(_SHRUNK_SCALE_WEIGHT_STD)
        return LinearMean(), log_scale, TransformSlopes(), self.processes, *self.extra_terms

    @cached_property
    def supports(self) -> list[transforms.Support]:
        """The support of each outcome column."""
        return transforms.get_supports(self.likelihood, self.scales)

    @cached_property
    def spans(self) -> list[slice]:
        """The slice of the latents that belongs to each outcome column."""
        return transforms.compute_latent_slices(self.supports)

    @cached_property
    def latent_column_indices(self) -> Int[np.ndarray, " latents"]:
        """The index of the outcome column that each latent belongs to."""
        latent_counts = [latent_slice.stop - latent_slice.start for latent_slice in self.spans]
        return np.arange(len(latent_counts), dtype=np.int32).repeat(latent_counts)
