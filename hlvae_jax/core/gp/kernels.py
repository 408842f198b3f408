"""The built-in covariance functions, which combine with + and *.

Each is a `Factor`: a kernel of one covariate. `kernel_algebra` defines `Kernel`, `Factor`, their
sums and products, and what a new factor has to define.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.gp.kernel_algebra import (
    Constant,
    Factor,
    Kernel,
    Sum,
    Term,
    TermParams,
    as_floats,
)

__all__ = [
    "Binary",
    "Categorical",
    "Constant",
    "Counted",
    "Exponential",
    "Factor",
    "Kernel",
    "Linear",
    "Matern",
    "Matern32",
    "Matern52",
    "Periodic",
    "Radial",
    "RankOne",
    "SquaredExponential",
    "Stationary",
    "Sum",
    "Term",
    "TermParams",
    "Walk",
    "ZeroSum",
    "as_floats",
]


@dataclass(frozen=True)
class Stationary(Factor):
    """The base of kernels k(a, b) = f(|a − b|; ℓ). ℓ is learned, and is initially `lengthscale`."""

    lengthscale: float = 1.0

    def init_factor(self) -> PyTree:
        return {"log_lengthscale": np.log(self.lengthscale)}


@dataclass(frozen=True)
class SquaredExponential(Stationary):
    """k(a, b) = exp(−(a − b)² / 2ℓ²): infinitely differentiable functions.

    ℓ is learned, and is initially `lengthscale`.

    Examples
    --------
    >>> round(float(smooth.similarity(smooth.init_factor(), 0.0, 2.5)), 3)
    0.607
    """

    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        return jnp.exp(-0.5 * jnp.exp(-2 * params["log_lengthscale"]) * (a - b) ** 2)


@dataclass(frozen=True)
class Periodic(Stationary):
    """k(a, b) = exp(−2 sin²(π (a − b) / period) / ℓ²): functions with a fixed `period`.

    Examples
    --------
    >>> weekly = kernels.Periodic(0, period=7)
    >>> round(float(weekly.similarity(weekly.init_factor(), 1.0, 8.0)), 3)
    1.0
    """

    lengthscale: float = 0.7  # This resolves two days of a weekly cycle.
    period: float = 1.0

    def read(self, covariates: Array) -> tuple[Array, Array]:
        values, is_observed = super().read(covariates)
        return values % self.period, is_observed

    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        sine = jnp.sin(np.pi / self.period * (a - b))
        return jnp.exp(-2 * jnp.exp(-2 * params["log_lengthscale"]) * sine**2)


@dataclass(frozen=True)
class Radial(Factor):
    """k(a, b) = exp(−½ ‖(a − b) / ℓ‖²) on `width` columns starting at `column`.

    Each column has a learned ℓ (automatic relevance determination), and no value may be missing.
    """

    width: int = 1

    def init_factor(self) -> PyTree:
        return {"log_lengthscale": np.zeros(self.width)}

    def read(self, covariates: Array) -> tuple[Array, Array]:
        return covariates[..., self.column : self.column + self.width], jnp.ones((), bool)

    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        scaled_squares = jnp.exp(-2 * params["log_lengthscale"]) * (a - b) ** 2
        return jnp.exp(-0.5 * scaled_squares.sum(-1))


@dataclass(frozen=True)
class Matern(Stationary):
    """k(a, b) = p(r) e⁻ʳ with r = √(2ν) |a − b| / ℓ: a Matérn kernel of half-integer order ν.

    `polynomial` holds the coefficients of p, in increasing order. The function is the first
    component of a Markov process, whose state is the function and its derivatives with respect to
    r. `state_covariance` is the stationary covariance of that state.
    """

    polynomial: ClassVar[tuple[float, ...]]
    state_covariance: ClassVar[tuple[tuple[float, ...], ...]]

    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        r = self._scale_distance(params, abs(a - b))
        return jnp.exp(-r) * sum(
            coefficient * r**power for power, coefficient in enumerate(self.polynomial)
        )

    def compute_transition(
        self, params: PyTree, time_step: Float[Array, "*rows"]
    ) -> Float[Array, "*rows state state"]:
        """Return exp(F r), the transition matrix of the state over `time_step`.

        F is the companion matrix of (s + 1)ᵈ, for a state of dimension d. So N = F + I is
        nilpotent, and exp(F r) = e⁻ʳ Σ_{k<d} (N r)ᵏ / k!.
        """
        state_dim = len(self.polynomial)
        r = self._scale_distance(params, time_step)[..., None, None]
        nilpotent = np.eye(state_dim, k=1) + np.eye(state_dim)
        nilpotent[-1] -= [math.comb(state_dim, k) for k in range(state_dim)]
        coefficients = [
            np.linalg.matrix_power(nilpotent, k) / math.factorial(k) for k in range(state_dim)
        ]
        return jnp.exp(-r) * sum(
            r**k * coefficient.astype(r.dtype) for k, coefficient in enumerate(coefficients)
        )

    def _scale_distance(self, params: PyTree, distance: Array) -> Array:
        """Return r = √(2ν) `distance` / ℓ."""
        twice_order = 2 * len(self.polynomial) - 1
        return math.sqrt(twice_order) * jnp.exp(-params["log_lengthscale"]) * distance


@dataclass(frozen=True)
class Exponential(Matern):
    """k(a, b) = e⁻ʳ with r = |a − b| / ℓ: Matérn with ν = 1/2, for non-differentiable functions.

    Examples
    --------
    >>> factor = kernels.Exponential(0, lengthscale=2.0)
    >>> round(float(factor.similarity(factor.init_factor(), 0.0, 2.0)), 3)
    0.368
    """

    polynomial = (1,)
    state_covariance = ((1,),)


@dataclass(frozen=True)
class Counted(Exponential):
    """k(a, b) = exp(−|a − b| / ℓ) on a cumulative event count: a step function of time.

    The count must not decrease over time, because the state-space form sorts the rows by time.
    """


@dataclass(frozen=True)
class Walk(Exponential):
    """k(a, b) = exp(−|a − b| / ℓ) with a fixed ℓ: nearly a random walk on a standardized covariate.

    ℓ is several times the covariate's range. A learned ℓ would often be underestimated, and
    long-range forecasts would then be overconfident.

    Examples
    --------
    >>> round(float(kernels.Walk(0).similarity({}, 0.0, 1.0)), 3)
    0.939
    """

    lengthscale: float = 16.0

    def init_factor(self) -> PyTree:
        return {}

    def _scale_distance(self, params: PyTree, distance: Array) -> Array:
        return distance / self.lengthscale


@dataclass(frozen=True)
class Matern32(Matern):
    """k(a, b) = (1 + r) e⁻ʳ with r = √3 |a − b| / ℓ: once-differentiable functions.

    Examples
    --------
    >>> round(float(kernels.Matern32(0).similarity({"log_lengthscale": 0.0}, 0.0, 1.0)), 3)
    0.483
    """

    polynomial = (1, 1)
    state_covariance = ((1, 0), (0, 1))


@dataclass(frozen=True)
class Matern52(Matern):
    """k(a, b) = (1 + r + r² / 3) e⁻ʳ with r = √5 |a − b| / ℓ: twice-differentiable functions.

    Examples
    --------
    >>> round(float(kernels.Matern52(0).similarity({"log_lengthscale": 0.0}, 0.0, 1.0)), 3)
    0.524
    """

    polynomial = (1, 1, 1 / 3)
    state_covariance = ((1, 0, -1 / 3), (0, 1 / 3, 0), (-1 / 3, 0, 1))


@dataclass(frozen=True)
class Categorical(Factor):
    """k(a, b) = 1 if a = b, otherwise 0.

    Examples
    --------
    >>> kernels.Categorical(0).similarity({}, jnp.array([0.0, 1.0]), 1.0).tolist()
    [0.0, 1.0]
    """

    discrete: ClassVar[bool] = True

    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        return (a == b).astype(a.dtype)


@dataclass(frozen=True)
class ZeroSum(Categorical):
    """k(a, b) = 1 if a = b, otherwise −1 / (C − 1), for the levels 0 to C − 1.

    The levels' effects sum to zero, so the term is not confounded with a shared term, as in lgpr.

    Examples
    --------
    >>> kernels.ZeroSum(0, n_levels=3).similarity({}, jnp.array([0.0, 1.0]), 1.0).tolist()
    [-0.5, 1.0]
    """

    n_levels: int = 2

    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        return (self.n_levels * (a == b) - 1).astype(a.dtype) / max(self.n_levels - 1, 1)


@dataclass(frozen=True)
class RankOne(Factor):
    """k(a, b) = g(a) g(b): one random coefficient on the feature g."""

    @abstractmethod
    def feature(self, values: Array) -> Array:
        """Return g(values), elementwise."""

    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        return self.feature(a) * self.feature(b)

    def compute_loading(self, covariates: Array) -> Array:
        """Return g at each row of `covariates`, and 0 where the covariate is missing."""
        values, is_observed = self.read(covariates)
        return self.feature(values) * is_observed


@dataclass(frozen=True)
class Linear(RankOne):
    """k(a, b) = a b: a random slope.

    Examples
    --------
    >>> kernels.Linear(0).similarity({}, 2.0, 3.0)
    6.0
    """

    def feature(self, values: Array) -> Array:
        return values


@dataclass(frozen=True)
class Binary(RankOne):
    """k(a, b) = 1 if a = b = 1, otherwise 0: an effect of the rows whose indicator is 1.

    Examples
    --------
    >>> kernels.Binary(0).similarity({}, jnp.array([0.0, 1.0]), jnp.ones(2)).tolist()
    [0.0, 1.0]
    """

    discrete: ClassVar[bool] = True

    def feature(self, values: Array) -> Array:
        return (values == 1).astype(values.dtype)
