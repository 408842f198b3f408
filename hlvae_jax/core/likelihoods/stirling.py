"""Terms of log densities that stay accurate in float32 (Loader's saddle-point form).

The textbook formulas subtract terms of size y log y, which cancel completely once y is in the
millions. The derivatives are custom rules, because the automatic ones are slow to compile.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hlvae_jax.core.backend.fusion import prevent_fusion

_MIN_STIRLING_ARGUMENT = 8  # From this argument, Stirling's series is accurate to about 1e-11.
_MAX_SERIES_RATIO = 0.1  # Below this |x − mean| / (x + mean), the closed forms cancel.


@jax.custom_jvp
def compute_deviance(x: Array, mean: Array) -> Array:
    """Return x log(x / mean) + mean − x, half of the Poisson unit deviance.

    Near x = mean it uses the series in v = (x − mean) / (x + mean).
    """
    v = (x - mean) / (x + mean)
    higher_terms = sum(v ** (2 * k) / (2 * k + 1) for k in range(1, 6))
    series = v * (x - mean + 2 * x * higher_terms)
    is_near_mean = abs(v) < _MAX_SERIES_RATIO
    closed_form = x * (jnp.log(x) - jnp.log(mean)) + mean - x
    return jnp.where(is_near_mean, series, closed_form)


@compute_deviance.defjvp
def _compute_deviance_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    x, mean = primals
    x_tangent, mean_tangent = tangents
    v = (x - mean) / (x + mean)
    # This is the series of log(x / mean) = 2 artanh(v).
    series = 2 * v * sum(v ** (2 * k) / (2 * k + 1) for k in range(7))
    log_ratio = jnp.where(abs(v) < _MAX_SERIES_RATIO, series, jnp.log(x) - jnp.log(mean))
    return compute_deviance(x, mean), log_ratio * x_tangent + (mean - x) / mean * mean_tangent


@jax.custom_jvp
def compute_log_factorial_remainder(x: Array) -> Array:
    """Return log x! − (x log x − x), for x > 0, by Stirling's series.

    An x below 8 is first shifted by 8, with (x + 8)! = x! Π_{k=1..8} (x + k). XLA's log gamma is
    several times slower to compile and to differentiate.
    """
    shift = _MIN_STIRLING_ARGUMENT
    small_x = jnp.minimum(x, shift)
    large_x = jnp.where(x < shift, small_x + shift, x)
    inverse_square = (1 / large_x) ** 2
    series = (
        1 / 12 - inverse_square * (1 / 360 - inverse_square * (1 / 1260 - inverse_square / 1680))
    ) / large_x
    # The eight factors are multiplied in pairs: (x + k)(x + 9 − k) = x (x + 9) + k (9 − k).
    rising_factorial = math.prod(small_x * (small_x + 9) + k * (9 - k) for k in range(1, 5))
    shift_correction = (
        (small_x + shift) * jnp.log(large_x)
        - small_x * jnp.log(small_x)
        - shift
        - jnp.log(rising_factorial)
    )
    remainder = (jnp.log(large_x) + math.log(2 * math.pi)) / 2 + series
    return remainder + jnp.where(x < shift, shift_correction, 0)


@compute_log_factorial_remainder.defjvp
def _compute_log_factorial_remainder_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    unit_tangents = (jnp.ones_like(*primals),)
    value, derivative = jax.jvp(compute_log_factorial_remainder.fun, primals, unit_tangents)
    return value, prevent_fusion(derivative) * tangents[0]
