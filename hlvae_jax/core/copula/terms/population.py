"""The population terms: the latents' mean Φ(x) w, and their log scale Ψ(x) v."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hlvae_jax.core.copula.latent.terms import (
    DataSummary,
    Features,
    MeanTerm,
    Parameter,
    PopulationTerms,
)


@dataclass(frozen=True)
class LinearMean(MeanTerm):
    """The mean Φ(x) w. The warm-up replaces these prior variances with a `WeightPrior`'s."""

    def init(self, summary: DataSummary) -> dict[str, Parameter]:
        shape = len(summary.cell_counts), summary.feature_count
        return {"weights": Parameter(np.zeros(shape), 0, 1)}

    def compute_population_terms(self, params: PyTree, features: Features) -> PopulationTerms:
        mean = features.mean @ params["weights"].T
        return PopulationTerms(mean, 0 * mean)


@dataclass(frozen=True)
class LogScale(MeanTerm):
    """The log scale Ψ(x) v.

    Attributes
    ----------
    weight_std
        The prior standard deviation of each weight but the intercept. At 0.15, two groups' standard
        deviations may differ by a factor of about 2.
    intercept_std
        That of the intercept.
    binary_std
        That of all weights of a binary column or a level, whose data identify only the ratio of
        the mean to the scale.
    decrease_std
        That of a negative intercept, divided by the square root of the latent's number of cells.
        The weights of the mean could fit few cells exactly.
    """

    weight_std: float = 0.15
    intercept_std: float = 2.0
    binary_std: float = 0.02
    decrease_std: float = 0.15

    def init(self, summary: DataSummary) -> dict[str, Parameter]:
        std = np.full((len(summary.cell_counts), summary.scale_feature_count), self.weight_std)
        std[:, 0] = self.intercept_std
        std[np.ptp(summary.marginal_transforms.knots, axis=1) == 0] = self.binary_std
        return {"scales": Parameter(np.zeros(std.shape), 0, std)}

    def compute_log_penalty(self, params: PyTree, summary: DataSummary) -> Array:
        decrease = jnp.minimum(params["scales"][:, 0], 0)
        variance = self.decrease_std**2 * jnp.maximum(summary.cell_counts, 1)
        return -(decrease**2 / variance).sum() / 2

    def compute_population_terms(self, params: PyTree, features: Features) -> PopulationTerms:
        log_scale = features.scale @ params["scales"].T
        return PopulationTerms(0 * log_scale, log_scale)
