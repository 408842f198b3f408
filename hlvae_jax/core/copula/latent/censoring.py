"""The distribution of a censored cell's latent: a normal that is truncated to a half-line.

Each function takes the `mean` and `std` of the normal before truncation, and `bounds` of shape
(2, ...): the lower and the upper bound, exactly one of which is infinite. All arguments broadcast.
"""

from hlvae_jax.core.backend.namespaces import AnyArray, get_namespace, get_special


def compute_truncated_quantile(
    mean: AnyArray, std: AnyArray, bounds: AnyArray, normal_score: AnyArray
) -> AnyArray:
    """Return the quantile of the truncated normal at the probability Φ(`normal_score`).

    For the half-line z ≤ b, it is mean + std Φ⁻¹(Φ((b − mean) / std) Φ(normal_score)).
    """
    special = get_special(get_namespace(mean))
    sign, upper_bound = _reflect_to_lower_tail(mean, std, bounds)
    log_probability = special.log_ndtr(upper_bound) + special.log_ndtr(sign * normal_score)
    return mean + sign * std * special.ndtri_exp(log_probability)


def compute_truncated_cdf(mean: AnyArray, std: AnyArray, bounds: AnyArray, z: AnyArray) -> AnyArray:
    """Return the cumulative distribution function of the truncated normal at `z`.

    For the half-line z ≤ b, it is Φ((min(z, b) − mean) / std) / Φ((b − mean) / std).
    """
    xp = get_namespace(mean)
    special = get_special(xp)
    sign, upper_bound = _reflect_to_lower_tail(mean, std, bounds)
    normal_score = xp.minimum(sign * (z - mean) / std, upper_bound)
    reflected_cdf = xp.exp(special.log_ndtr(normal_score) - special.log_ndtr(upper_bound))
    return xp.where(sign < 0, 1.0, 0.0) + sign * reflected_cdf


def _reflect_to_lower_tail(
    mean: AnyArray, std: AnyArray, bounds: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the sign s and the bound b with which the half-line is s (z − mean) / std ≤ b.

    Φ has full relative precision only in its lower tail.
    """
    xp = get_namespace(mean)
    lower, upper = bounds
    is_right_censored = xp.isinf(upper)
    sign = xp.where(is_right_censored, -1, 1)
    finite_bound = xp.where(is_right_censored, lower, upper)
    return sign, sign * (finite_bound - mean) / std
