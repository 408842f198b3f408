"""The `Kernel` and `Factor` interfaces, and sums and products of kernels.

A kernel is immutable and hashable, so it can be static under `jit`; its learned parameters are a
separate pytree. Every kernel is a sum of terms. A term is an amplitude times a product of factors,
each of which reads one covariate. A term is 0 wherever one of its covariates is missing (NaN).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypedDict

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.fusion import map_row_pairs, materialize_result

type Term = tuple[Factor, ...]


class TermParams(TypedDict):
    """The learned parameters of one term. A kernel's parameters are a list of these."""

    log_amplitude: Any
    factors: list[PyTree]


def as_floats(array: Array) -> Array:
    """Cast an integer `array` to floats, because parameters are cast to the covariates' dtype."""
    return array if jnp.issubdtype(array.dtype, jnp.floating) else jnp.asarray(array, float)


class Kernel(ABC):
    """k(a, b) = Σ_terms amplitude × Π_factors similarity(a, b).

    Examples
    --------
    >>> kernel = kernels.Constant() + kernels.Linear(0) * kernels.Linear(0)
    >>> x = jnp.array([[1.0], [2.0]])
    >>> kernel.matrix(kernel.init(), x, x).tolist()
    [[2.0, 5.0], [5.0, 17.0]]
    """

    @property
    @abstractmethod
    def terms(self) -> tuple[Term, ...]:
        """The additive terms, with products of sums expanded."""

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The factors of all terms, in order."""
        return tuple(factor for term in self.terms for factor in term)

    def __add__(self, other: Kernel) -> Kernel:
        return Sum(self.terms + other.terms)

    def __mul__(self, other: Kernel) -> Kernel:
        return Sum(tuple(left + right for left in self.terms for right in other.terms))

    def init(self, amplitude: float = 1.0) -> list[TermParams]:
        """Return each term's initial parameters: log `amplitude`, and those of its factors."""
        params: list[TermParams] = []
        for term in self.terms:
            factor_params = [factor.init_factor() for factor in term]
            params.append({"log_amplitude": np.log(amplitude), "factors": factor_params})
        return params

    def matrix(
        self, params: list[TermParams], a: Float[Array, "*batch n q"], b: Float[Array, "*batch m q"]
    ) -> Float[Array, "*batch n m"]:
        """Return the covariance of every row of `a` with every row of `b`."""
        return map_row_pairs(partial(self._compute_covariance, params), a, b)

    def diagonal(
        self, params: list[TermParams], a: Float[Array, "*rows q"]
    ) -> Float[Array, "*rows"]:
        """Return the variance at every row of `a`."""
        return self._compute_covariance(params, a, a)

    def _compute_covariance(self, params: list[TermParams], a: Array, b: Array) -> Array:
        """Return k(a, b) for rows `a` and `b`, which broadcast against each other."""
        self.check_columns(a.shape[-1])
        a = as_floats(a)
        b = as_floats(b)
        covariance = jnp.zeros(jnp.broadcast_shapes(a.shape, b.shape)[:-1], a.dtype)
        factor_inputs = iter(self._read_factor_inputs(a, b))
        for term, term_params in zip(self.terms, params, strict=True):
            product = jnp.exp(term_params["log_amplitude"]).astype(a.dtype)
            for factor, factor_params in zip(term, term_params["factors"], strict=True):
                (a_values, a_is_observed), (b_values, b_is_observed) = next(factor_inputs)
                similarity = factor.similarity(factor_params, a_values, b_values)
                product *= similarity * a_is_observed * b_is_observed
            covariance += product
        return covariance

    @materialize_result
    def _read_factor_inputs(self, a: Array, b: Array) -> list[PyTree]:
        return [(factor.read(a), factor.read(b)) for factor in self.factors]

    def check_columns(self, n_covariates: int) -> None:
        """Raise `ValueError` if a factor's column is not in `range(n_covariates)`."""
        for factor in self.factors:
            if not 0 <= factor.column < n_covariates:
                raise ValueError(
                    f"{factor} reads covariate column {factor.column}, but there are "
                    f"{n_covariates} covariates. Columns are numbered from 0."
                )


@dataclass(frozen=True)
class Sum(Kernel):
    """A sum of products of factors, as + and * return it. With no terms, k(a, b) = 0."""

    products: tuple[Term, ...] = ()

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.products


@dataclass(frozen=True)
class Constant(Kernel):
    """k(a, b) = 1. As a subject term it is a random intercept, the paper's ca(id).

    Examples
    --------
    >>> kernels.Constant().diagonal(kernels.Constant().init(), jnp.zeros((2, 1))).tolist()
    [1.0, 1.0]
    """

    @property
    def terms(self) -> tuple[Term, ...]:
        return ((),)


@dataclass(frozen=True)
class Factor(Kernel):
    """A kernel of the covariate with index `column`.

    To add a kernel, subclass this as a frozen dataclass and define `similarity`. Override
    `init_factor` if it has learned parameters, and set `discrete` if the covariate is categorical.
    Sums, products, amplitudes and the masking of missing covariates are inherited.

    Examples
    --------
    >>> class Cosine(kernels.Factor):
    ...     def similarity(self, params, a, b):
    ...         return jnp.cos(a - b)
    >>> len((Cosine(0) * smooth + Cosine(0)).terms)
    2
    """

    column: int
    discrete: ClassVar[bool] = False

    @property
    def terms(self) -> tuple[Term, ...]:
        return ((self,),)

    def init_factor(self) -> PyTree:
        """Return the initial values of the factor's unconstrained parameters."""
        return {}

    @abstractmethod
    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        """Return k(a, b) elementwise. `a` and `b` broadcast, and contain no missing values."""

    def read(self, covariates: Array) -> tuple[Array, Array]:
        """Return the factor's column of `covariates` with 0 for NaN, and its observed mask."""
        values = as_floats(covariates)[..., self.column]
        is_observed = ~jnp.isnan(values)
        return jnp.where(is_observed, values, 0), is_observed
