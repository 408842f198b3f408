"""Heads for columns that hold level indices 0, 1, ..., R − 1."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from scipy import special

from hlvae_jax.core.backend.fusion import materialize_result, subtract_max, sum_unrolled
from hlvae_jax.core.backend.random import NoiseSource
from hlvae_jax.core.likelihoods.base import HeadOutputs, NoiseHead, OutcomeArray, invert_softplus
from hlvae_jax.core.likelihoods.support import Support

_NEGATIVE_INFINITY = -1e30  # Unlike −inf, this gives finite gradients.
_MAX_UNROLLED_LEVELS = 12
_PSEUDO_COUNT = 0.5
_INITIAL_ORDINAL_OUTPUT = 8.0  # Here the softplus link is nearly linear.
_MIN_INITIAL_INCREMENT = 0.01


@dataclass(frozen=True)
class Discrete(NoiseHead):
    """The base of the heads for level indices. A subclass defines `log_probabilities`.

    Parameters
    ----------
    levels
        The number of levels R, for all columns or for each. Arrays are padded to the largest R.

    Examples
    --------
    >>> likelihoods.Categorical([0, 1], levels=[2, 5]).max_levels
    5
    """

    levels: int | Sequence[int]

    support: ClassVar[str] = "level indices from 0 to levels − 1"

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = np.asarray(self.levels)
        if levels.shape not in ((), (len(self.columns),)) or (levels < 2).any():
            raise ValueError(
                f"levels must be one number of at least 2, or one for each of the "
                f"{len(self.columns)} columns, not {self.levels}."
            )
        object.__setattr__(self, "levels", tuple(np.resize(levels, len(self.columns)).tolist()))

    @property
    def max_levels(self) -> int:
        """The largest number of levels, to which arrays are padded."""
        return int(np.max(self.levels))

    @property
    def can_vmap_columns(self) -> bool:
        """The built-in heads read unequal level counts from `params`, but a subclass may not."""
        return isinstance(self, Categorical | Ordinal) or bool(np.ptp(self.levels) == 0)

    @property
    def column_constants(self) -> dict[str, np.ndarray]:
        return {"levels": np.asarray(self.levels)}

    @abstractmethod
    def log_probabilities(
        self, params: PyTree, outputs: HeadOutputs
    ) -> Float[Array, "levels *rows columns"]:
        """Return the log probability of every level, with the levels on axis 0."""

    def supports(self, values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values < np.asarray(self.levels)) & (values == np.round(values))

    def get_support(self, index: int) -> Support:
        return Support(unordered=int(self.column_constants["levels"][index]))

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        one_hot = self._build_level_indices(outputs.ndim) == values
        return jnp.where(one_hot, self.log_probabilities(params, outputs), 0).sum(0)

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        return jnp.exp(self.log_probabilities(params, outputs))

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        uniform_samples = jax.scipy.special.ndtr(noise.sample_normal(outputs[0]))
        cdf = self.expectation(params, outputs).cumsum(0)
        level = (cdf < uniform_samples).sum(0)
        return jnp.minimum(level, self._get_level_counts(params) - 1).astype(outputs.dtype)

    def _build_level_indices(self, ndim: int) -> np.ndarray:
        """Return 0, 1, ..., `max_levels` − 1 along axis 0 of an array with `ndim` axes."""
        return np.arange(self.max_levels).reshape(-1, *[1] * (ndim - 1))

    def _get_level_counts(self, params: PyTree) -> Array | np.ndarray:
        """Return each column's R, which is in `params` when `vmap` maps the columns."""
        if np.ptp(self.levels) == 0:
            return np.array([self.max_levels])
        return (self.column_constants | params)["levels"]

    def _mask_padded_levels(self, params: PyTree, log_values: Array) -> Array:
        """Replace `log_values` by a large negative number at levels that a column does not have."""
        is_valid_level = self._build_level_indices(log_values.ndim) < self._get_level_counts(params)
        return jnp.where(is_valid_level, log_values, _NEGATIVE_INFINITY)

    def _estimate_frequencies(self, values: np.ma.MaskedArray) -> np.ndarray:
        """Return the smoothed relative frequency of each level, shaped (levels, columns)."""
        levels = values.filled(-1)
        counts = np.stack([(levels == level).sum(0) for level in range(self.max_levels)])
        smoothed_counts = counts + _PSEUDO_COUNT
        return smoothed_counts / smoothed_counts.sum(0)


@dataclass(frozen=True)
class Categorical(Discrete):
    """P(y = r) = softmax(0, h₁, …)_r: a multinomial logit. The point prediction is the mode.

    The encoder's input is a one-hot vector.

    Examples
    --------
    >>> likelihoods.Categorical([0], levels=2).expectation({}, jnp.zeros((1, 1))).tolist()
    [[0.5], [0.5]]
    """

    @property
    def n_outputs(self) -> int:
        return self.max_levels - 1

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        logits = np.log(self._estimate_frequencies(values))
        return logits[1:] - logits[0], {}

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        return (values == self._build_level_indices(values.ndim + 1)).astype(values.dtype)

    def compute_expected_encoding(self, params: PyTree, outputs: HeadOutputs) -> Array:
        return self.expectation(params, outputs)

    def log_probabilities(self, params: PyTree, outputs: HeadOutputs) -> Array:
        return jax.nn.log_softmax(self._compute_logits(params, outputs), 0)

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        if self.max_levels > _MAX_UNROLLED_LEVELS:
            return super().log_prob(params, outputs, values)
        logits = self._compute_shifted_logits(params, outputs)
        observed_logit = sum_unrolled(
            jnp.where(values == level, logit, 0) for level, logit in enumerate(jnp.unstack(logits))
        )
        return observed_logit - jnp.log(sum_unrolled(jnp.exp(logits)))

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        if self.max_levels > _MAX_UNROLLED_LEVELS:
            return super().expectation(params, outputs)
        weights = jnp.exp(self._compute_shifted_logits(params, outputs))
        return weights / sum_unrolled(weights)

    @materialize_result
    def _compute_shifted_logits(self, params: PyTree, outputs: HeadOutputs) -> Array:
        """Return the logits minus their maximum, so that their exponentials cannot overflow."""
        shifted_logits, _ = subtract_max(self._compute_logits(params, outputs))
        return shifted_logits

    def _compute_logits(self, params: PyTree, outputs: HeadOutputs) -> Array:
        logits = jnp.concatenate([jnp.zeros_like(outputs[:1]), outputs])
        return self._mask_padded_levels(params, logits)

    def point(self, expectation: Array) -> OutcomeArray:
        return expectation.argmax(0).astype(expectation.dtype)


@dataclass(frozen=True)
class Ordinal(Discrete):
    """P(y ≤ r) = sigmoid(θ_r − softplus(h)): a cumulative logit model.

    The thresholds θ are cumulative sums of softplus-transformed increments, so they increase. The
    encoder's input is the thermometer code [y ≥ r], and the point prediction is the median level.

    Examples
    --------
    >>> likelihoods.Ordinal([0], levels=3).encode({}, jnp.array([1.0])).tolist()
    [[1.0], [1.0], [0.0]]
    """

    def get_support(self, index: int) -> Support:
        return Support.from_integers(0, self.column_constants["levels"][index] - 1)

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        cdf = self._estimate_frequencies(values).cumsum(0)[:-1]
        thresholds = special.logit(cdf) + _INITIAL_ORDINAL_OUTPUT
        increments = np.diff(thresholds, axis=0, prepend=0).clip(_MIN_INITIAL_INCREMENT)
        outputs = np.full((1, len(self.columns)), _INITIAL_ORDINAL_OUTPUT)
        return outputs, {"steps": invert_softplus(increments)}

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        return (values >= self._build_level_indices(values.ndim + 1)).astype(values.dtype)

    def compute_expected_encoding(self, params: PyTree, outputs: HeadOutputs) -> Array:
        """Return P(y ≥ r) for each level r."""
        location = jax.nn.softplus(outputs[0])
        lower_thresholds, _, _ = self._compute_thresholds(params, outputs.ndim)
        return jax.nn.sigmoid(location - lower_thresholds)

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        # P(y = r) = P(y ≥ r) P(y ≤ r) (1 − e^(a − b)), by the identity in `log_prob`.
        _, upper_thresholds, width_factors = self._compute_thresholds(params, outputs.ndim)
        cdf = jax.nn.sigmoid(upper_thresholds - jax.nn.softplus(outputs[0]))
        return self.compute_expected_encoding(params, outputs) * cdf * width_factors

    @materialize_result
    def _compute_thresholds(self, params: PyTree, ndim: int) -> tuple[Array, Array, Array]:
        """Return each level's lower threshold a, its upper threshold b, and 1 − e^(a − b)."""
        increments = jax.nn.softplus(params["steps"])
        levels = np.arange(self.max_levels + 1)[:, None]
        is_below_level = levels > np.arange(len(increments))
        cumulative_sums = jnp.where(is_below_level[..., None], increments, 0).sum(1)
        # The first level is unbounded below, and each column's last level is unbounded above.
        thresholds = jnp.where(
            levels < self._get_level_counts(params),
            cumulative_sums.at[0].set(_NEGATIVE_INFINITY),
            -_NEGATIVE_INFINITY,
        )
        thresholds = jnp.expand_dims(thresholds, range(1, ndim - 1))
        lower = thresholds[:-1]
        upper = thresholds[1:]
        return lower, upper, -jnp.expm1(lower - upper)

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        increments = jax.nn.softplus(params["steps"])
        location = jax.nn.softplus(outputs[0])
        level_offsets = values[..., None, :] - self._build_level_indices(2)[:-1]
        is_lower_increment = level_offsets > 0
        is_level_increment = level_offsets == 0
        lower_threshold = jnp.where(is_lower_increment, increments, 0).sum(-2)
        width = jnp.where(is_level_increment, increments, 0).sum(-2)
        has_lower = values > 0
        has_upper = values < self._get_level_counts(params) - 1
        # σ(b) − σ(a) = σ(b) σ(−a) (1 − e^(a − b)), whose logarithm stays finite in the tails.
        return (
            jnp.where(has_upper, jax.nn.log_sigmoid(lower_threshold + width - location), 0)
            + jnp.where(has_lower, jax.nn.log_sigmoid(location - lower_threshold), 0)
            + jnp.where(has_lower & has_upper, jnp.log(-jnp.expm1(-width - 1e-12)), 0)
        )

    def log_probabilities(self, params: PyTree, outputs: HeadOutputs) -> Array:
        levels = jnp.asarray(self._build_level_indices(outputs.ndim), outputs.dtype)
        return self._mask_padded_levels(params, self.log_prob(params, outputs, levels))

    def point(self, expectation: Array) -> OutcomeArray:
        return (expectation.cumsum(0) < 0.5).sum(0).astype(expectation.dtype)
