"""`Head`, the interface of a likelihood, and what a new head has to define."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.random import NoiseSource
from hlvae_jax.core.likelihoods.support import COMMON_VALUES, Support, infer_support

HeadOutputs = Float[Array, "outputs *rows columns"]  # The decoder's outputs for one head.
OutcomeArray = Float[Array, "*rows columns"]  # One number for each cell of the outcome columns.


@dataclass(frozen=True)
class Head(ABC):
    """The likelihood p(y | h) of the outcome columns with the indices `columns`.

    A new head is a frozen dataclass that subclasses `Head` and defines three methods. Each returns
    an array shaped (*rows, columns), and must be traceable by JAX:

    - `log_prob(params, outputs, values)`: log p(y | h) of each cell.
    - `expectation(params, outputs)`: E[y | h].
    - `sample(key, params, outputs)`: one draw of each cell.

    `outputs` is the decoder's unconstrained h, the paper's h_wd(a_nd), shaped
    (n_outputs, *rows, columns). `params` holds the free parameters that `init` returned. `values`
    never contains a missing value: it is replaced by `placeholder`, and its result is masked.

    Override these members only where the default does not fit:

    - `n_outputs`, if a cell needs more than one decoder output.
    - `init`, to add free parameters or to initialize the outputs from the data.
    - `supports`, and its description `support`, if some finite values are invalid.
    - `placeholder`, if 0 is invalid. Without it, a valid value is found by a search.
    - `encode`, if the raw values are a poor input for the encoder.
    - `point`, if `expectation` returns level probabilities in place of a mean.
    - `get_support`, if the distribution has point masses or unordered levels.

    For level indices, subclass `Discrete`. For a distribution of TensorFlow Probability, use
    `TfpHead`.

    Examples
    --------
    >>> class Laplace(likelihoods.Head):
    ...     def log_prob(self, params, outputs, values):
    ...         return -abs(values - outputs[0]) - jnp.log(2)
    ...     def expectation(self, params, outputs):
    ...         return outputs[0]
    ...     def sample(self, key, params, outputs):
    ...         return outputs[0] + jax.random.laplace(key, outputs[0].shape)
    >>> core.Likelihood([Laplace([0, 1])]).n_outputs
    2
    """

    columns: Sequence[int]

    support: ClassVar[str] = "finite numbers"
    placeholder: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", tuple(map(int, self.columns)))

    # Every head defines these three methods.

    @abstractmethod
    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        """Return the log density or log probability of each of `values`."""

    @abstractmethod
    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        """Return the mean or the level probabilities, to be averaged over draws of the latents."""

    @abstractmethod
    def sample(self, key: PRNGKeyArray, params: PyTree, outputs: HeadOutputs) -> OutcomeArray:
        """Return one draw of each cell."""

    # A head may override these members.

    @property
    def n_outputs(self) -> int:
        """W, the number of decoder outputs for each column."""
        return 1

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        """Return initial outputs, (W, columns), and free parameters, given the training `values`.

        `values` is shaped (rows, columns), with missing values masked. A column may be all missing.
        """
        return np.zeros((self.n_outputs, len(self.columns))), {}

    def supports(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the finite `values`, shaped (rows, columns), that are in the support."""
        return np.ones(values.shape, bool)

    def get_support(self, index: int) -> Support:
        """Return the support of `columns[index]`. By default it is inferred from `supports`."""

        def is_supported(values: np.ndarray) -> np.ndarray:
            return self.supports(np.tile(values[:, None], len(self.columns)))[:, index]

        return infer_support(is_supported)

    def encode(
        self, params: PyTree, values: OutcomeArray
    ) -> Float[Array, "features *rows columns"]:
        """Return the encoder's input features for `values`."""
        return values[None]

    def point(self, expectation: Array) -> OutcomeArray:
        """Return the point prediction, given the averaged `expectation`."""
        return expectation

    # The library calls these members, and only the built-in heads need to override them.

    @property
    def encodes_logarithm(self) -> bool:
        """Whether `encode` takes a logarithm, which compresses the upper tail."""
        return False

    @property
    def can_vmap_columns(self) -> bool:
        """Whether the columns differ only along the last axis of `params` and of the constants."""
        return False

    @property
    def column_constants(self) -> dict[str, np.ndarray]:
        """Arrays with one entry per column, which are merged into `params` under `vmap`."""
        return {}

    def compute_expected_encoding(self, params: PyTree, outputs: HeadOutputs) -> Array:
        """Return an approximation of E[encode(y) | outputs]; by default, encode(E[y | outputs])."""
        return self.encode(params, self.expectation(params, outputs))

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        """Return one draw of each cell, as `sample` does, with random numbers from `noise`."""
        return self.sample(noise.generate_key(), params, outputs)

    def fill_missing(self, values: OutcomeArray, is_observed: Array) -> OutcomeArray:
        """Return `values` with a value from the support wherever `is_observed` is false."""
        if np.ptp(self._fill_values) == 0:
            # A scalar also broadcasts when `vmap` has removed the column axis.
            return jnp.where(is_observed, values, float(self._fill_values[0]))
        return jnp.where(is_observed, values, self._fill_values)

    @cached_property
    def _fill_values(self) -> np.ndarray:
        """For each column, `placeholder`, or else the first of `COMMON_VALUES` in its support."""
        candidates = np.r_[self.placeholder, COMMON_VALUES]
        is_supported = self.supports(np.tile(candidates[:, None], len(self.columns)))
        if not is_supported.any(0).all():
            raise ValueError(
                f"{type(self).__name__} does not support its placeholder, {self.placeholder}. "
                "Set the class's `placeholder` to a value in its support."
            )
        return candidates[is_supported.argmax(0)]


@dataclass(frozen=True)
class NoiseHead(Head):
    """The base of the built-in heads, which transform standard normal variates into draws.

    With stratified variates, few draws then give precise quantiles. Their columns can be mapped by
    `vmap` unless a subclass states otherwise.
    """

    @property
    def can_vmap_columns(self) -> bool:
        return True

    @abstractmethod
    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray: ...

    def sample(self, key: PRNGKeyArray, params: PyTree, outputs: HeadOutputs) -> OutcomeArray:
        return self.sample_from_noise(NoiseSource(key), params, outputs)


def import_tfp_distributions() -> Any:
    """Return TensorFlow Probability's distributions module. The import is slow, so it is lazy."""
    from tensorflow_probability.substrates import jax as tfp

    return tfp.distributions


def invert_softplus(x: np.ndarray) -> np.ndarray:
    """Return the y with softplus(y) = x, for x > 0."""
    return x + np.log(-np.expm1(-x))
