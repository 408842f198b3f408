"""Heads for counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy import special

from hlvae_jax.core.backend import random
from hlvae_jax.core.backend.fusion import map_stacked, sum_unrolled
from hlvae_jax.core.backend.random import NoiseSource
from hlvae_jax.core.likelihoods import scales
from hlvae_jax.core.likelihoods.base import HeadOutputs, NoiseHead, OutcomeArray, invert_softplus
from hlvae_jax.core.likelihoods.stirling import compute_deviance, compute_log_factorial_remainder
from hlvae_jax.core.likelihoods.support import Support

_INITIAL_MEAN_OFFSET = 1e-3  # This keeps the initial mean of an all-zero column positive.
_MIN_RATE = 1e-12  # softplus underflows to 0, whose logarithm is infinite.
_INITIAL_LOG_CONCENTRATION = 2
# Within these bounds, the beta-binomial log probability is finite and accurate in float32.
_LOG_CONCENTRATION_BOUNDS = -4, 7
_MAX_LOGIT = 15


@dataclass(frozen=True)
class _CountHead(NoiseHead):
    """The base of the heads for counts. The encoder's input is the standardized log(1 + y)."""

    support: ClassVar[str] = "integers from 0"

    encodes_logarithm = True

    def supports(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values == np.round(values))

    def get_support(self, index: int) -> Support:
        return Support.from_integers(0, np.inf)

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        return scales.standardize_values(params, jnp.log1p(values))[None]


@dataclass(frozen=True)
class Poisson(_CountHead):
    """y ~ Poisson(softplus(h)).

    Examples
    --------
    >>> likelihoods.Poisson([0]).supports(np.array([2.0, 2.5])).tolist()
    [True, False]
    """

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        outputs = invert_softplus(values.mean(0).filled(1) + _INITIAL_MEAN_OFFSET)[None]
        return outputs, scales.fit_scaler(np.ma.log(values + 1))

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        rate = self.expectation(params, outputs)
        count = jnp.maximum(values, 1.0)  # The saddle-point form needs a positive count.
        is_positive = values > 0
        positive_log_prob = -compute_deviance(count, rate) - compute_log_factorial_remainder(count)
        return jnp.where(is_positive, positive_log_prob, -rate)

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        return jax.nn.softplus(outputs[0]) + _MIN_RATE

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        return random.sample_poisson(noise, self.expectation(params, outputs))


@dataclass(frozen=True)
class NegativeBinomial(_CountHead):
    """y ~ Poisson(λ) with λ ~ Gamma(shape r, rate r / μ): mean μ and variance μ + μ² / r.

    log μ is linear in h₁ except in the upper tail, and r ∝ exp(−h₂); see
    `scales.compute_mean_and_shape`.

    Examples
    --------
    >>> likelihoods.NegativeBinomial([0]).n_outputs
    2
    """

    n_outputs = 2

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        return scales.init_mean_and_shape(values + _INITIAL_MEAN_OFFSET, np.ma.log(values + 1))

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        # P(y) = r / (r + y) × Binomial(r; r + y, r / (r + μ)), in saddle-point form for y > 0.
        mean, shape = scales.compute_mean_and_shape(params, outputs)
        count = jnp.maximum(values, 1.0)
        trials = count + shape
        ratio = trials / (mean + shape)
        trials_term, shape_term = map_stacked(compute_log_factorial_remainder, [trials, shape])
        deviances = map_stacked(compute_deviance, [shape, count], [ratio * shape, ratio * mean])
        deviance = sum_unrolled(deviances)
        log_binomial = trials_term - shape_term - compute_log_factorial_remainder(count) - deviance
        zero_log_prob = -shape * jnp.log1p(mean / shape)
        return jnp.where(values > 0, log_binomial - jnp.log1p(count / shape), zero_log_prob)

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        mean, _ = scales.compute_mean_and_shape(params, outputs)
        return mean

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        mean, shape = scales.compute_mean_and_shape(params, outputs)
        rate = mean / shape * jnp.exp(random.sample_log_gamma(noise, shape))
        return random.sample_poisson(noise, rate)


@dataclass(frozen=True)
class BetaBinomial(NoiseHead):
    """y ~ Binomial(`trials`, p) with p ~ Beta(μν, (1 − μ)ν), μ = sigmoid(h₁) and ν = exp(h₂).

    `trials` is the maximum score, for all columns or for each.

    Examples
    --------
    >>> likelihoods.BetaBinomial([0], trials=30).expectation({}, jnp.zeros((2, 1))).tolist()
    [15.0]
    """

    trials: Sequence[int]

    support: ClassVar[str] = "integers from 0 to the number of trials"

    def __post_init__(self) -> None:
        super().__post_init__()
        trials = np.broadcast_to(self.trials, len(self.columns))
        object.__setattr__(self, "trials", tuple(trials.tolist()))

    n_outputs = 2

    @property
    def column_constants(self) -> dict[str, np.ndarray]:
        return {"trials": np.array(self.trials, float)}

    def supports(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values <= self.trials) & (values == np.round(values))

    def get_support(self, index: int) -> Support:
        return Support.from_integers(0, self.trials[index])

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        # The pseudo-counts keep the logit of a constant column finite.
        probability = (values.mean(0).filled(0) + 0.01) / np.add(self.trials, 0.02)
        log_concentration = np.full_like(probability, _INITIAL_LOG_CONCENTRATION)
        return np.stack([special.logit(probability), log_concentration]), scales.fit_scaler(values)

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        return scales.standardize_values(params, values)[None]

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        alpha, beta = self._compute_shapes(outputs)
        trials = self._get_trials(params)
        values = jnp.minimum(values, trials)
        # P(y) is a ratio of products of gamma functions, with these arguments.
        numerator = trials + 1, values + alpha, trials - values + beta, alpha + beta
        denominator = values + 1, trials - values + 1, trials + alpha + beta, alpha, beta
        terms = map_stacked(_compute_log_gamma_plus_x, numerator + denominator)
        # The denominator's arguments sum to 1 more than the numerator's, which leaves a constant.
        log_numerator = sum(terms[: len(numerator)])
        log_denominator = sum(terms[len(numerator) :], -jnp.ones_like(values))
        return log_numerator - log_denominator

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        return self._get_trials(params) * jax.nn.sigmoid(outputs[0])

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        alpha, beta = self._compute_shapes(outputs)
        log_odds = random.sample_log_gamma(noise, alpha) - random.sample_log_gamma(noise, beta)
        return random.sample_binomial(noise, self._get_trials(params), jax.nn.sigmoid(log_odds))

    def _get_trials(self, params: PyTree) -> Array:
        """Return the numbers of trials, which are in `params` when `vmap` maps the columns."""
        return (self.column_constants | params)["trials"]

    def _compute_shapes(self, outputs: HeadOutputs) -> tuple[Array, Array]:
        """Return α = μν and β = (1 − μ)ν."""
        concentration = jnp.exp(jnp.clip(outputs[1], *_LOG_CONCENTRATION_BOUNDS))
        logit = jnp.clip(outputs[0], -_MAX_LOGIT, _MAX_LOGIT)
        return concentration * jax.nn.sigmoid(logit), concentration * jax.nn.sigmoid(-logit)


def _compute_log_gamma_plus_x(x: Array) -> Array:
    """Return log Γ(x) + x."""
    return compute_log_factorial_remainder(x) + (x - 1) * jnp.log(x)
