"""Random number generation that compiles quickly and vectorizes.

Each sampler transforms a fixed number of normal variates into a draw, so under `vmap` with one key
the variates are generated once. JAX's gamma and Poisson samplers instead loop until every element
is accepted, and its Poisson draws overflow at 2³¹.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special

from hlvae_jax.core.backend.fusion import subtract_max, sum_unrolled

_MAX_UNROLLED_DRAWS = 16
_GAMMA_PROPOSAL_COUNT = 5  # Each proposal is accepted with a probability above 0.95.
_MIN_GAMMA_STEP = -0.999  # A proposal needs t > −1, where log(1 + t) is finite.
_MAX_SERIES_GAMMA_STEP = 0.05  # Below this |t|, the closed-form acceptance test cancels.
_MIN_EXPANSION_MEAN = 30.0  # From this mean, the Cornish-Fisher expansion is accurate enough.
_MAX_INVERSION_COUNT = 72  # This is over 7 standard deviations above `_MIN_EXPANSION_MEAN`.
_MAX_INVERSION_QUANTILE = 1 - 2e-6  # With rounding, the probabilities may sum to just under 1.


class NoiseSource:
    """A source of PRNG keys and standard normal variates for one traced computation."""

    def __init__(self, key: PRNGKeyArray) -> None:
        self._root_key = key
        self._key_count = 0

    def generate_key(self) -> PRNGKeyArray:
        """Return a key that this source has not returned before."""
        self._key_count += 1
        return jax.random.fold_in(self._root_key, self._key_count)

    def sample_normal(self, template: Array, count: int = 1) -> Array:
        """Return standard normal variates of shape (count, *template.shape) and the same dtype."""
        return jax.random.normal(self.generate_key(), (count, *template.shape), template.dtype)


class StratifiedNoiseSource(NoiseSource):
    """Partition `partition_index` of a fixed Latin hypercube, for arrays shaped (draws, columns).

    The `partition_count` partitions together cover each stratum of the normal distribution once.
    Quantiles of 1,000 independent draws would miss their level by about one percentage point.
    """

    def __init__(self, partition_index: Array, partition_count: int) -> None:
        super().__init__(jax.random.key(partition_index))
        self._partition_index = partition_index
        self._partition_count = partition_count
        self._rng = np.random.default_rng(0)

    def sample_normal(self, template: Array, count: int = 1) -> Array:
        draw_count = len(template)
        stratum_count = draw_count * self._partition_count
        midpoints = special.ndtri((np.arange(stratum_count) + 0.5) / stratum_count)
        strata = np.tile(midpoints.reshape(draw_count, self._partition_count), (count, 1, 1))
        # Assign neighboring strata to different partitions, then shuffle within each partition.
        strata = self._rng.permuted(strata, axis=2)
        variates = jnp.asarray(self._rng.permuted(strata, axis=1), template.dtype)
        partition = variates[..., self._partition_index, None]
        return jnp.broadcast_to(partition, (count, *template.shape))


def create_numpy_rng(key: PRNGKeyArray, stream: int = 0) -> np.random.Generator:
    """Return a NumPy generator that is seeded by `key` and the index `stream`."""
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)), stream])


def generate_stratified_normal(
    draw_count: int, dimension: int
) -> Float[np.ndarray, "draws dimension"]:
    """Return a fixed, antithetic Latin hypercube sample of the standard normal distribution.

    Every column has the same quantiles, scaled to a variance of exactly 1. The second half of the
    rows is the negative of the first.
    """
    if draw_count % 2:
        raise ValueError(f"The number of draws must be even, not {draw_count}.")
    rng = np.random.default_rng(0)
    upper_quantiles = special.ndtri(0.5 + (np.arange(draw_count // 2) + 0.5) / draw_count)
    variance = (upper_quantiles**2).mean() if draw_count else 1
    first_half = rng.permuted(np.tile(upper_quantiles[:, None], dimension), axis=0)
    first_half *= rng.choice([-1, 1], first_half.shape) / np.sqrt(variance)
    return np.concatenate([first_half, -first_half]).astype(np.float32)


def generate_probe_vectors(
    dimension: int, max_probes: int
) -> Float[np.ndarray, "dimension probes"]:
    """Return a fixed matrix Z of probe vectors with E[Z Zᵀ] = I, as in Hutchinson's estimator.

    Z is the identity if `dimension` is at most `max_probes`, and has scaled random signs otherwise.
    """
    if dimension <= max_probes:
        return np.eye(dimension, dtype=np.float32)
    signs = np.random.default_rng(0).choice([-1, 1], (dimension, max_probes))
    return (signs / np.sqrt(max_probes)).astype(np.float32)


def compute_log_mean_exp(log_values: Float[Array, "draws *batch"]) -> Float[Array, "*batch"]:
    """Return log(mean(exp(log_values))) over axis 0, without overflow."""
    draw_count = len(log_values)
    if draw_count > _MAX_UNROLLED_DRAWS:
        return jax.nn.logsumexp(log_values, axis=0) - np.log(draw_count)
    shifted, maximum = subtract_max(log_values)
    return maximum + jnp.log(sum_unrolled(jnp.exp(shifted)) / draw_count)


def sample_log_gamma(noise: NoiseSource, shape: Array) -> Array:
    """Return the logarithm of a Gamma(shape, 1) draw, which cannot underflow.

    This is Marsaglia and Tsang's rejection sampler with a fixed number of proposals. With
    d = shape − 1/3, z normal and t = z / √(9d), the proposal d (1 + t)³ is accepted if
    log u < d (3 log(1 + t) − 3t + 3t²/2 − t³). A shape below 1 uses the identity
    Gamma(a) = Gamma(a + 1) u^(1/a).
    """
    variates = noise.sample_normal(shape, 2 * _GAMMA_PROPOSAL_COUNT + 1)
    log_uniforms = jax.scipy.special.log_ndtr(variates[_GAMMA_PROPOSAL_COUNT:])
    is_boosted = shape < 1
    d = shape + is_boosted - 1 / 3
    accepted_log_cube = jnp.zeros_like(shape)
    for z, log_uniform in zip(variates[:_GAMMA_PROPOSAL_COUNT], log_uniforms[1:], strict=True):
        t = z * jax.lax.rsqrt(9 * d)
        log_cube = 3 * jnp.log1p(jnp.maximum(t, _MIN_GAMMA_STEP))
        taylor_series = t**4 * (3 * t / 5 - 3 / 4)
        is_small = abs(t) < _MAX_SERIES_GAMMA_STEP
        bound = jnp.where(is_small, taylor_series, log_cube - t * (3 - t * (3 / 2 - t)))
        is_accepted = (t > _MIN_GAMMA_STEP) & (log_uniform < d * bound)
        accepted_log_cube = jnp.where(is_accepted, log_cube, accepted_log_cube)
    return jnp.log(d) + accepted_log_cube + jnp.where(is_boosted, log_uniforms[0] / shape, 0)


def sample_poisson(noise: NoiseSource, rate: Array) -> Array:
    """Return a Poisson(rate) draw as a float.

    Small rates use CDF inversion, and large rates a Cornish-Fisher expansion of the quantile.
    """
    (z,) = noise.sample_normal(rate)
    small_rate = jnp.minimum(rate, _MIN_EXPANSION_MEAN)

    def compute_next_probability(probability: Array, count: Array) -> Array:
        return probability * small_rate / count

    by_inversion = _invert_count_cdf(z, jnp.exp(-small_rate), compute_next_probability)
    std = jnp.sqrt(jnp.maximum(rate, _MIN_EXPANSION_MEAN))
    by_expansion = jnp.round(rate + std * z + (z**2 - 1) / 6 - z * (z**2 + 2) / (72 * std))
    return jnp.where(rate < _MIN_EXPANSION_MEAN, by_inversion, jnp.maximum(by_expansion, 0))


def sample_binomial(noise: NoiseSource, trials: Array, success_probability: Array) -> Array:
    """Return a Binomial(trials, success_probability) draw as a float.

    It counts the less probable outcome, whose probability is p: by CDF inversion if the mean count
    is small, and otherwise by a Cornish-Fisher expansion of the quantile.
    """
    (z,) = noise.sample_normal(success_probability)
    p = jnp.minimum(success_probability, 1 - success_probability)
    mean = trials * p
    small_p = jnp.minimum(p, _MIN_EXPANSION_MEAN / trials)

    def compute_next_probability(probability: Array, count: Array) -> Array:
        return probability * jnp.maximum(trials - count + 1, 0) / count * small_p / (1 - small_p)

    zero_probability = jnp.exp(trials * jnp.log1p(-small_p))
    by_inversion = _invert_count_cdf(z, zero_probability, compute_next_probability)
    by_expansion = jnp.round(mean + jnp.sqrt(mean * (1 - p)) * z + (1 - 2 * p) * (z**2 - 1) / 6)
    outcome_count = jnp.where(mean < _MIN_EXPANSION_MEAN, by_inversion, by_expansion)
    outcome_count = outcome_count.clip(0, trials)
    return jnp.where(success_probability < 0.5, outcome_count, trials - outcome_count)


def _invert_count_cdf(
    z: Array, zero_probability: Array, next_probability_fn: Callable[[Array, Array], Array]
) -> Array:
    """Return the Φ(z) quantile of a distribution on the non-negative integers.

    `zero_probability` is P(0), and `next_probability_fn(P(k − 1), k)` returns P(k).
    """

    def subtract_probability(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, probability, remaining_mass = carry
        count = count + (remaining_mass > probability)
        return count, next_probability_fn(probability, k), remaining_mass - probability

    initial_count = jnp.zeros_like(zero_probability)
    quantile_level = jax.scipy.special.ndtr(z) * _MAX_INVERSION_QUANTILE
    carry = initial_count, zero_probability, quantile_level
    count, _, _ = jax.lax.fori_loop(1, _MAX_INVERSION_COUNT, subtract_probability, carry, unroll=8)
    return count
