"""Increasing piecewise linear functions whose end segments are extrapolated, in NumPy or JAX."""

from hlvae_jax.core.backend.namespaces import AnyArray, get_namespace

_MIN_WIDTH = 1e-30


def extend_knots(knots: AnyArray, segment_count: AnyArray) -> AnyArray:
    """Replace the padding after `segment_count` segments with repeats of the last segment's width.

    The knots are the last axis. A function whose knots and values are both extended is unchanged.
    Without any segment the width is 1, which gives the function the slope 1.
    """
    xp = get_namespace(knots, segment_count)
    last_knot = knots[..., segment_count, None]
    width = xp.where(segment_count > 0, last_knot - knots[..., segment_count - 1, None], 1)
    steps_past_end = xp.arange(knots.shape[-1]) - segment_count
    return xp.where(steps_past_end > 0, last_knot + steps_past_end * width, knots)


def interpolate_with_extrapolation(x: AnyArray, knots: AnyArray, knot_values: AnyArray) -> AnyArray:
    """Return `np.interp(x, knots, knot_values)`, with the end segments extrapolated linearly."""
    xp = get_namespace(x, knots, knot_values)
    slopes = xp.diff(knot_values) / xp.maximum(xp.diff(knots), _MIN_WIDTH)
    below, above = compute_excess(x, knots[0], knots[-1])
    return xp.interp(x, knots, knot_values) + slopes[0] * below + slopes[-1] * above


def compute_excess(x: AnyArray, low: AnyArray, high: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return min(`x` − `low`, 0) and max(`x` − `high`, 0), with the derivative 0 at the bounds.

    That of `jnp.maximum` is ½ at a tie, and data often lie exactly on an end knot.
    """
    xp = get_namespace(x, low, high)
    return xp.where(x < low, x - low, 0), xp.where(x > high, x - high, 0)
