"""The interface of the copula model's terms, which own its parameters and their priors.

The log density and the sampler know only this interface, so a new term changes neither.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from hlvae_jax.core.backend.namespaces import AnyArray
from hlvae_jax.core.copula.latent.covariance import Covariance, sum_covariances
from hlvae_jax.core.copula.latent.transforms import MarginalTransforms

PerRow = Float[Array, "*blocks slots latents"]


class DataSummary(NamedTuple):
    """What the initial values and the priors know about the training data."""

    marginal_transforms: MarginalTransforms
    # The observed cells of each latent that differ from its most frequent value.
    cell_counts: Int[np.ndarray, " latents"]
    feature_count: int
    scale_feature_count: int
    factor_count: int


class Parameter(NamedTuple):
    """An array of parameters: its initial value, and the moments of its normal prior.

    The leading axis is the latent, or the process, that an entry belongs to. The sampler learns the
    correlations among entries that have the same leading index. `mean` and `std` broadcast.
    """

    value: np.ndarray
    mean: Any
    std: Any


class Features(NamedTuple):
    """The inputs of the mean terms."""

    covariates: Float[AnyArray, "*rows q"]
    mean: Float[AnyArray, "*rows features"]  # Φ(x)
    scale: Float[AnyArray, "*rows scales"]  # Ψ(x)


class PopulationTerms(NamedTuple):
    """The mean and the log scale of each row's latents."""

    mean: PerRow
    log_scale: PerRow


class Term(ABC):
    """A hashable part of the model. Its methods get all of the model's parameters."""

    @abstractmethod
    def init(self, summary: DataSummary) -> dict[str, PyTree[Parameter]]:
        """Return this term's entries of the model's parameters."""

    def compute_log_penalty(self, params: PyTree, summary: DataSummary) -> Array | float:
        """Return the part of the log prior that is not in the parameters' normal priors."""
        return 0.0


class MeanTerm(Term):
    """A term of the latents' mean or log scale."""

    @abstractmethod
    def compute_population_terms(self, params: PyTree, features: Features) -> PopulationTerms:
        """Return what this term adds to each row's mean and log scale."""


class CovarianceTerm(Term):
    """A Gaussian term of the standardized latents, which is independent between subjects."""

    @abstractmethod
    def compute_covariance(
        self, params: PyTree, covariates: Float[Array, "slots q"], subject: Int[Array, " slots"]
    ) -> Covariance:
        """Return this term's covariance in one block."""

    @abstractmethod
    def count_processes(self, params: PyTree) -> int:
        """Return the number of standard normal variates for each slot that `sample` needs."""

    @abstractmethod
    def sample(
        self,
        params: PyTree,
        covariates: Float[Array, "slots q"],
        subject: Int[Array, " slots"],
        white_noise: Float[Array, "processes slots 1"],
    ) -> Float[Array, "slots latents"]:
        """Return a draw of this term. The block holds whole subjects, of any length."""


Terms = tuple[Term, ...]


def compute_population_terms(terms: Terms, params: PyTree, features: Features) -> PopulationTerms:
    """Return the sum of the mean terms among `terms`."""
    summands = [
        term.compute_population_terms(params, features)
        for term in terms
        if isinstance(term, MeanTerm)
    ]
    return jax.tree.map(lambda *leaves: sum(leaves[1:], leaves[0]), *summands)


def compute_covariance(
    terms: Terms, params: PyTree, covariates: Float[Array, "slots q"], subject: Int[Array, " slots"]
) -> Covariance:
    """Return the sum of the covariance terms among `terms`, in one block."""
    return sum_covariances(
        [term.compute_covariance(params, covariates, subject) for term in _select_random(terms)]
    )


def count_processes(terms: Terms, params: PyTree) -> int:
    """Return the length of the leading axis of `sample_covariance_terms`'s noise."""
    return sum(term.count_processes(params) for term in _select_random(terms))


def sample_covariance_terms(
    terms: Terms,
    params: PyTree,
    covariates: Float[Array, "slots q"],
    subject: Int[Array, " slots"],
    white_noise: Float[Array, "processes slots 1"],
) -> Float[Array, "slots latents"]:
    """Return a draw of the standardized latents from their prior."""
    random_terms = _select_random(terms)
    offsets = np.cumsum([term.count_processes(params) for term in random_terms])
    pairs = zip(random_terms, jnp.split(white_noise, offsets[:-1]), strict=True)
    return reduce(
        jnp.add, [term.sample(params, covariates, subject, noise) for term, noise in pairs]
    )


def _select_random(terms: Terms) -> Sequence[CovarianceTerm]:
    return [term for term in terms if isinstance(term, CovarianceTerm)]
