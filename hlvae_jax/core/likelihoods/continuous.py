"""Heads for real, positive and bounded columns."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy import special

from hlvae_jax.core.backend import random
from hlvae_jax.core.backend.fusion import map_stacked, materialize_result
from hlvae_jax.core.backend.random import NoiseSource
from hlvae_jax.core.likelihoods import scales
from hlvae_jax.core.likelihoods.base import (
    HeadOutputs,
    NoiseHead,
    OutcomeArray,
    import_tfp_distributions,
    invert_softplus,
)
from hlvae_jax.core.likelihoods.stirling import compute_deviance, compute_log_factorial_remainder
from hlvae_jax.core.likelihoods.support import Support
from hlvae_jax.core.marginals.box_cox import BoxCox

_LOG_TWO_PI = float(np.log(2 * np.pi))
_INITIAL_NOISE_FRACTION = 1 / 4  # Of a column's variance; the latents explain the remainder.
_MAX_Z_SCORE = 1e18  # The square of a larger value could overflow in float32.
_MAX_LOG_EXCESS_DEGREES_OF_FREEDOM = 5  # Beyond this, Student's t is practically normal.
_MIN_BETA_MEAN = 1e-15  # Φ underflows, and a Beta distribution with a shape of 0 has no density.


@dataclass(frozen=True)
class Gaussian(NoiseHead):
    """y ~ N(h₁, softplus(h₂) + `min_variance`), where y is standardized by column.

    Parameters
    ----------
    variance
        "network" makes h₂ a decoder output; "free" makes it one parameter per column.
    unit_interval
        Whether the data are in [0, 1]. If so, y is not standardized, and its mean is sigmoid(h₁).
    min_variance
        The lower bound of the variance, which keeps the density of a constant column finite.

    Examples
    --------
    >>> likelihoods.Gaussian([0, 1], variance="network").n_outputs
    2
    """

    variance: Literal["free", "network"] = "free"
    unit_interval: bool = False
    min_variance: float = 3e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.variance not in ("free", "network"):
            raise ValueError(f"variance must be 'free' or 'network', not {self.variance!r}.")

    @property
    def n_outputs(self) -> int:
        return 2 if self.variance == "network" else 1

    def get_support(self, index: int) -> Support:
        # A subclass, such as StudentT, is not normal, so the copula model learns its transform.
        return Support(scale=BoxCox(exact=type(self) is Gaussian))

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        params = scales.fit_scaler(values)
        mean_output = np.zeros(len(self.columns))
        if self.unit_interval:
            mean_output = special.logit(params["centre"].clip(0.01, 0.99))
            params = scales.fit_scaler(values * 0)  # The location is 0 and the scale is 1.
        variance = values.var(0).filled(1) / params["unit"] ** 2
        raw_variance = invert_softplus(variance * _INITIAL_NOISE_FRACTION + self.min_variance)
        if self.variance == "network":
            return np.stack([mean_output, raw_variance]), params
        return mean_output[None], params | {"spread": raw_variance}

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        return scales.standardize_values(params, values)[None]

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        mean, scale = self._compute_mean_and_scale(params, outputs)
        return import_tfp_distributions().Normal(mean, scale).log_prob(values)

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        mean, _ = self._compute_mean_and_scale(params, outputs)
        return mean

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        mean, scale = self._compute_mean_and_scale(params, outputs)
        return mean + scale * noise.sample_normal(mean)[0]

    def _compute_mean_and_scale(self, params: PyTree, outputs: HeadOutputs) -> tuple[Array, Array]:
        """Return the mean and the standard deviation of y, in the units of the data."""
        column_location, column_scale = scales.get_location_and_scale(params)
        standardized_mean = jax.nn.sigmoid(outputs[0]) if self.unit_interval else outputs[0]
        raw_variance = outputs[1] if self.variance == "network" else params["spread"]
        mean = column_location + column_scale * standardized_mean
        std = column_scale * jnp.sqrt(jax.nn.softplus(raw_variance) + self.min_variance)
        return mean, std


@dataclass(frozen=True)
class StudentT(Gaussian):
    """y = μ + σ t_ν: Student's t distribution, with the location μ and scale σ of `Gaussian`.

    The degrees of freedom, ν > 2, are one free parameter per column.

    Examples
    --------
    >>> "log_freedom" in likelihoods.StudentT([0]).init(np.ma.array([[1.0], [2.0]]))[1]
    True
    """

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        outputs, params = super().init(values)
        return outputs, params | {"log_freedom": np.ones(len(self.columns))}

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        location, scale = self._compute_mean_and_scale(params, outputs)
        half_df = self._compute_degrees_of_freedom(params) / 2
        z_score = ((values - location) / scale).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        log_kernel = jnp.log1p(z_score**2 / (2 * half_df))
        return _compute_t_log_normalizer(half_df) - jnp.log(scale) - (half_df + 0.5) * log_kernel

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        # t_ν = z √((ν / 2) / g), where z is standard normal and g ~ Gamma(ν / 2, 1).
        location, scale = self._compute_mean_and_scale(params, outputs)
        half_df = jnp.broadcast_to(self._compute_degrees_of_freedom(params) / 2, location.shape)
        scale *= jnp.sqrt(half_df) * jnp.exp(-random.sample_log_gamma(noise, half_df) / 2)
        return location + scale * noise.sample_normal(location)[0]

    def _compute_degrees_of_freedom(self, params: PyTree) -> Array:
        return 2 + jnp.exp(jnp.minimum(params["log_freedom"], _MAX_LOG_EXCESS_DEGREES_OF_FREEDOM))


@dataclass(frozen=True)
class _PositiveHead(NoiseHead):
    """The base of the heads for y > 0. The encoder's input is the standardized log y."""

    support: ClassVar[str] = "numbers above 0"
    placeholder: ClassVar[float] = 1.0

    encodes_logarithm = True

    def supports(self, values: np.ndarray) -> np.ndarray:
        return values > 0

    def get_support(self, index: int) -> Support:
        return Support(0.0)

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        return scales.standardize_values(params, jnp.log(values))[None]


@dataclass(frozen=True)
class LogNormal(_PositiveHead, Gaussian):
    """log y ~ N(μ, σ²), with μ and σ as in `Gaussian`. The mean of y is exp(μ + σ² / 2).

    Examples
    --------
    >>> likelihoods.LogNormal([0]).supports(np.array([0.0, 1.5])).tolist()
    [False, True]
    """

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        return super().init(np.ma.log(values))

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        return super().log_prob(params, outputs, jnp.log(values)) - jnp.log(values)

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        mean, scale = self._compute_mean_and_scale(params, outputs)
        return jnp.exp(mean + scale**2 / 2)

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        return jnp.exp(super().sample_from_noise(noise, params, outputs))


@dataclass(frozen=True)
class Gamma(_PositiveHead):
    """y ~ Gamma(shape α, rate α / μ), with mean μ and variance μ² / α.

    log μ is linear in h₁ except in the upper tail, and α ∝ exp(−h₂); see
    `scales.compute_mean_and_shape`.

    Examples
    --------
    >>> likelihoods.Gamma([0]).supports(np.array([0.0, 1.5])).tolist()
    [False, True]
    """

    n_outputs = 2

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        return scales.init_mean_and_shape(values, np.ma.log(values))

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        mean, shape = scales.compute_mean_and_shape(params, outputs)
        deviance = shape * compute_deviance(jnp.ones_like(mean), values / mean)
        return jnp.log(shape) - jnp.log(values) - deviance - compute_log_factorial_remainder(shape)

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        mean, _ = scales.compute_mean_and_shape(params, outputs)
        return mean

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        mean, shape = scales.compute_mean_and_shape(params, outputs)
        values = mean / shape * jnp.exp(random.sample_log_gamma(noise, shape))
        return jnp.maximum(values, jnp.finfo(values.dtype).tiny)


@dataclass(frozen=True)
class Beta(NoiseHead):
    """y ~ Beta(μν, (1 − μ)ν), with mean μ = Φ(h) and a free concentration ν > 0 per column.

    Examples
    --------
    >>> likelihoods.Beta([0]).expectation({}, jnp.zeros((1, 1))).tolist()
    [0.5]
    """

    support: ClassVar[str] = "numbers strictly between 0 and 1"
    placeholder: ClassVar[float] = 0.5

    def supports(self, values: np.ndarray) -> np.ndarray:
        return (values > 0) & (values < 1)

    def get_support(self, index: int) -> Support:
        return Support(0.0, 1.0)

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        params = scales.fit_scaler(values)
        mean = values.mean(0).filled(0.5)
        # This is about twice the moment estimate, because the latents explain part of the variance.
        concentration = (2 * mean * (1 - mean) / params["unit"] ** 2).clip(2, 1e3)
        return special.ndtri(mean)[None], params | {"log_concentration": np.log(concentration)}

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        return scales.standardize_values(params, values)[None]

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        values = _clip_to_open_interval(values)
        concentration = jnp.exp(params["log_concentration"])
        shapes = jnp.unstack(self._compute_shapes(params, outputs))
        scaled_values = [concentration * values, concentration * (1 - values)]
        alpha_term, beta_term = map_stacked(_compute_gamma_log_density, shapes, scaled_values)
        return alpha_term + beta_term + _compute_beta_log_normalizer(concentration)

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        return self._compute_mean_and_complement(outputs)[0]

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        # y = a / (a + b), where a ~ Gamma(α, 1) and b ~ Gamma(β, 1).
        alpha, beta = self._compute_shapes(params, outputs)
        log_odds = random.sample_log_gamma(noise, alpha) - random.sample_log_gamma(noise, beta)
        return _clip_to_open_interval(jax.nn.sigmoid(log_odds))

    @materialize_result
    def _compute_mean_and_complement(self, outputs: HeadOutputs) -> Array:
        """Return μ = Φ(h) and 1 − μ = Φ(−h), stacked on axis 0."""
        return jax.lax.erfc(jnp.stack([-outputs[0], outputs[0]]) * 0.5**0.5) / 2

    def _compute_shapes(self, params: PyTree, outputs: HeadOutputs) -> Array:
        """Return α = μν and β = (1 − μ)ν, stacked on axis 0."""
        means = self._compute_mean_and_complement(outputs) + _MIN_BETA_MEAN
        return means * jnp.exp(params["log_concentration"])


@materialize_result
def _compute_t_log_normalizer(half_df: Array) -> Array:
    """Return log Γ((ν + 1) / 2) − log Γ(ν / 2) − log √(νπ), where `half_df` is ν / 2."""
    denominator, numerator = map_stacked(compute_log_factorial_remainder, [half_df, half_df + 0.5])
    log_ratio = numerator - denominator + (half_df - 0.5) * jnp.log1p(0.5 / half_df)
    return log_ratio - (1 + _LOG_TWO_PI) / 2


def _compute_gamma_log_density(shape: Array, x: Array) -> Array:
    """Return the log density of Gamma(shape, 1) at `x`."""
    log_ratio = jnp.log(shape) - jnp.log(x)
    return log_ratio - compute_log_factorial_remainder(shape) - compute_deviance(shape, x)


@materialize_result
def _compute_beta_log_normalizer(concentration: Array) -> Array:
    """Return log Beta(y; α, β) − log Gamma(νy; α) − log Gamma(ν(1 − y); β), where ν = α + β."""
    return compute_log_factorial_remainder(concentration) + jnp.log(concentration)


def _clip_to_open_interval(values: Array) -> Array:
    """Clip `values` to (0, 1), because a value inside it can round to a bound in float32."""
    limits = jnp.finfo(values.dtype)
    return jnp.clip(values, limits.tiny, 1 - limits.epsneg)
