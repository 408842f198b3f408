"""The interface of every fitted model: `Predictor.condition` returns a `Posterior`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.likelihoods import Likelihood
from hlvae_jax.core.training.steps import TrainState

Values = Float[Any, "*rows columns"]  # NumPy from a `Dataset`, and JAX from a `Batch`
RowLatents = Any  # a NamedTuple of arrays whose leading axes are the rows, with `take(rows)`


class Predictor(ABC):
    """A hashable model description, such as `Model`, `Joint` or `icdkgp.Model`.

    Attributes
    ----------
    supports_censoring
        Whether `condition` reads `Dataset.censored`.
    supports_reference_draws
        Whether `condition` takes `reference`, for reference-based imputation.
    pooling_warning
        The warning to give before draws are used for multiple imputation, if there is one.

    Examples
    --------
    >>> model.condition(state, data).mean().shape
    (300, 2)
    """

    supports_censoring: ClassVar[bool] = False
    supports_reference_draws: ClassVar[bool] = False
    pooling_warning: ClassVar[str | None] = None

    if TYPE_CHECKING:  # at run time, a property would become the default of a dataclass field

        @property
        def likelihood(self) -> Likelihood:
            """The heads of the columns."""

    @abstractmethod
    def label_independent_units(self, subject: np.ndarray) -> np.ndarray:
        """Return a label for each row. Rows with different labels are conditionally independent."""

    @abstractmethod
    def condition(
        self, state: TrainState, data: Dataset | Batch, *, check: bool = True
    ) -> Posterior:
        """Return the posterior predictive distribution, given the observed cells of `data`.

        With `check`, a model that evaluates its heads first tests that each value of a `Dataset`
        lies in the support of its head.
        """

    @abstractmethod
    def restore_posterior(self, state: TrainState, latents: RowLatents) -> Posterior:
        """Return the posterior whose `latents` these are. It has no data, so it cannot `sample`."""

    def check_convergence(self, state: TrainState) -> None:  # noqa: B027 (most have no sampler)
        """Raise `ConvergenceError` if `state` is from a sampler that did not converge."""

    def unwrap_ensemble(self, state: TrainState) -> tuple[Predictor, TrainState]:
        """Return the model and the state without the ensemble of format version 1."""
        return self, state


class Posterior(ABC):
    """The posterior predictive distribution of each cell of some rows.

    The marginal summaries need only `latents`, which are inferred at their first use. A model that
    integrates over its latents by Monte Carlo uses `n_draws` fixed, stratified draws.

    Examples
    --------
    >>> posterior = model.condition(state, data)
    >>> posterior.take(np.arange(6)).quantiles([0.05, 0.95]).shape
    (2, 6, 2)
    >>> posterior.sample(key).shape
    (300, 2)
    """

    def __init__(
        self,
        model: Any,
        state: TrainState,
        data: Dataset | Batch | None = None,
        latents: RowLatents = None,
    ) -> None:
        self.model = model
        self.state = state
        self._data = data
        self._latents = latents

    @property
    def latents(self) -> RowLatents:
        """The parameters of each row's marginal posterior."""
        if self._latents is None:
            self._latents = self._infer_latents()
        return self._latents

    @property
    def data(self) -> Any:
        """The `Dataset` or `Batch` that the model was conditioned on."""
        if self._data is None:
            raise ValueError(
                "This posterior holds only the marginals of its rows, so it has no joint draws. "
                "Call sample on the result of model.condition(state, data)."
            )
        return self._data

    def take(self, row_indices: Int[np.ndarray, " rows"]) -> Self:
        """Return the marginal posterior of the rows at `row_indices`."""
        return type(self)(self.model, self.state, latents=self.latents.take(row_indices))

    @abstractmethod
    def expectations(self, *, n_draws: int = 64) -> list[np.ndarray]:
        """Return each head's means (rows, columns), or probabilities (levels, rows, columns)."""

    @abstractmethod
    def mean(self, *, n_draws: int = 64) -> Values:
        """Return each cell's mean. For levels, return the mode, or if ordered, the median."""

    @abstractmethod
    def quantiles(
        self,
        probabilities: Sequence[float] | np.ndarray,
        output_mask: Bool[np.ndarray, "rows columns"] | None = None,
        *,
        n_draws: int = 1024,
    ) -> Float[Any, "probabilities *rows columns"]:
        """Return the quantiles of the cells in `output_mask`, and NaN for the other cells."""

    @abstractmethod
    def log_prob(self, values: Values, *, n_draws: int = 256) -> Values:
        """Return the marginal log density of each of `values`, and 0 where it is NaN."""

    @abstractmethod
    def samples(self, key: PRNGKeyArray) -> Iterator[Values]:
        """Return an infinite iterator of `data.values`, each completed by one joint draw."""

    def sample(self, key: PRNGKeyArray) -> Values:
        """Return `data.values`, with one joint draw in the missing cells."""
        return next(self.samples(key))

    @abstractmethod
    def _infer_latents(self) -> RowLatents:
        """Return the `latents` of `data`."""
