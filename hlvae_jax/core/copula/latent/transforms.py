"""The marginal transforms: each column as a monotone function of Gaussian latents.

A numeric or ordinal column has one latent z = g(y). On the column's Box-Cox scale, g is linear on
each *segment* between two knots, and its end segments are extrapolated. An exact value determines
z. A count, a level, a censored value or a value on a bound restricts z to an interval.

A column of R unordered levels has R − 1 latents. The first latent above 0 selects its level, and
the remaining level is selected if there is none.

Interval bounds are in *knot coordinates*, which do not depend on the learned slopes: i + t is the
point at the fraction t of the segment from knot i to knot i + 1.

`fit_transforms` runs on the host. The functions that evaluate transforms take NumPy or JAX arrays.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from hlvae_jax.core.backend.namespaces import AnyArray, Namespace, get_namespace, get_result_dtype
from hlvae_jax.core.likelihoods import Head, Likelihood, Support
from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.core.marginals.normal_scores import compute_normal_scores
from hlvae_jax.core.marginals.piecewise_linear import extend_knots, interpolate_with_extrapolation

# The knots are dense in the tails, on which a mean depends most.
_KNOT_PROBABILITIES = special.ndtr(np.linspace(-3.2, 3.2, 17))
KNOT_COUNT = len(_KNOT_PROBABILITIES) + 1  # one knot may lie above the data
_MIN_END_WIDTH = 0.05  # as a fraction of the range, unless the segment has `_MIN_END_CELLS`
_MIN_END_CELLS = 6
_MIN_SCORE_INCREMENT = 1e-3  # between the normal scores of two knots
_KNOT_PSEUDO_COUNT = 0.1  # makes the ranks of the knots strictly increasing
_TAIL_WIDTH = 1 / 8  # of the segment above the data, as a fraction of their range
_EPSILON = 1e-30

LatentIndex = Any  # of one column's latents: a slice, or an array of indices


class MarginalTransforms(NamedTuple):
    """The part of each latent's transform g that the training data fix; its slopes are sampled."""

    knots: Float[np.ndarray, "latents knots"]  # padded by repeating the last one
    knot_masses: Float[np.ndarray, "latents knots"]  # the probability mass around each knot
    level: Int[np.ndarray, " latents"]  # the unordered level that the latent selects, or −1
    widths: Float[np.ndarray, "latents knots-1"]  # of the segments, on the Box-Cox scale
    learned: Bool[np.ndarray, "latents knots-1"]  # whether the segment's slope is sampled
    tail: Bool[np.ndarray, "latents knots-1"]  # the segment above the data, if the power is below 1
    # They are added to the learned log slopes. A saved state may lack this field.
    fixed_log_slopes: Float[np.ndarray, "latents knots-1"] | np.float32 = np.float32(0)

    def select_latents(self, latents: LatentIndex) -> MarginalTransforms:
        """Return the fields of the selected `latents`."""
        return jax.tree.map(lambda field: field[latents] if field.ndim else field, self)


def get_supports(likelihood: Likelihood, scales: Sequence[BoxCox] = ()) -> list[Support]:
    """Return the support of each column, in column order, with its Box-Cox scale from `scales`.

    Without `scales`, a Gaussian head has a fixed linear transform, and the others a learned one.
    """
    support_by_column = {
        column: _get_valid_support(head, index)
        for head in likelihood.heads
        for index, column in enumerate(head.columns)
    }
    for column, scale in enumerate(scales):
        support_by_column[column] = support_by_column[column]._replace(scale=scale)
    return [support_by_column[column] for column in sorted(support_by_column)]


def compute_latent_slices(column_supports: list[Support]) -> list[slice]:
    """Return, for each column, the slice of the latent axis that holds its latents."""
    latent_counts = [max(support.unordered - 1, 1) for support in column_supports]
    offsets = np.cumsum([0, *latent_counts]).tolist()
    return [slice(start, stop) for start, stop in pairwise(offsets)]


def map_columns(
    xp: Namespace,
    column_fn: Callable[[Support, Any, LatentIndex], AnyArray],
    column_supports: list[Support],
    columns: Iterable[int] | None = None,
) -> list[AnyArray]:
    """Return `column_fn(support, column, latents)` for each of `columns`, by default all.

    In JAX, columns of equal support share one `vmap`, so that their code is compiled once.
    """
    latent_slices = compute_latent_slices(column_supports)
    columns = list(range(len(column_supports)) if columns is None else columns)
    if xp is np:
        return [column_fn(column_supports[index], index, latent_slices[index]) for index in columns]

    groups = dict[Support, list[int]]()
    for column in columns:
        support = column_supports[column]
        if support.scale.power == 1:  # the identity, whatever its other fields are
            support = support._replace(scale=BoxCox())
        groups.setdefault(support, []).append(column)
    results = dict[int, AnyArray]()
    for support, group in groups.items():
        latents = jnp.array([np.r_[latent_slices[column]] for column in group])
        stacked = jax.vmap(partial(column_fn, support))(jnp.array(group), latents)
        results |= zip(group, jnp.unstack(stacked), strict=True)
    return [results[column] for column in columns]


def fit_transforms(
    column_supports: list[Support], values: Float[np.ndarray, "rows columns"]
) -> MarginalTransforms:
    """Return the transforms for the training `values`, with knots at each column's quantiles."""
    latents = list[tuple]()
    for support, column_values in zip(column_supports, values.T, strict=True):
        sorted_values = np.sort(column_values[~np.isnan(column_values)].astype(float))
        if support.unordered:
            latents += _build_level_transforms(support, sorted_values)
        else:
            latents.append(_build_monotone_transform(support, sorted_values))
    fields = zip(*latents, strict=True)
    dtypes = np.float32, np.float32, np.int32, np.float32, bool, bool, np.float32
    return MarginalTransforms(*map(np.array, fields, dtypes, strict=True))


def compute_knot_values(marginal_transforms: MarginalTransforms, log_slopes: Any) -> Any:
    """Return g at the knots, of shape (..., latents, knots), with mean 0 and variance 1.

    g is the cumulative sum of exp(`log_slopes`) × the segment widths, standardized under the knots'
    probability masses. `log_slopes` is a NumPy or JAX array of shape (..., latents, knots − 1).
    """
    xp = log_slopes.__array_namespace__()
    masses, widths = marginal_transforms.knot_masses, marginal_transforms.widths
    log_slopes = log_slopes * marginal_transforms.learned + marginal_transforms.fixed_log_slopes

    # One extreme value makes the last segment flat, and extrapolating that would give an extreme
    # exponential tail. So the tail has the slope before it, or the mean slope if that is larger.
    weights = xp.minimum(masses[:, 1:], masses[:, :-1]) + _EPSILON
    mean_log_slope = (log_slopes * weights).sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    tail_log_slopes = xp.maximum(xp.roll(log_slopes, 1, -1), mean_log_slope)
    log_slopes = xp.where(marginal_transforms.tail, tail_log_slopes, log_slopes)

    increments = xp.exp(log_slopes) * widths / (widths.sum(1, keepdims=True) + _EPSILON)
    knot_values = xp.cumulative_sum(increments, axis=-1, include_initial=True)
    knot_values = knot_values - (knot_values * masses).sum(-1, keepdims=True)
    variance = (knot_values**2 * masses).sum(-1, keepdims=True)
    return knot_values / xp.sqrt(xp.where(variance > 0, variance, 1))


def compute_interval_bounds(
    column_supports: list[Support],
    marginal_transforms: MarginalTransforms,
    values: Float[AnyArray, "rows columns"],
    censoring_direction: Int[AnyArray, "rows columns"] | None = None,
) -> Float[AnyArray, "rows latents 2"]:
    """Return the lower and upper bound that `values` imply for each latent, in knot coordinates.

    The bounds are equal for an exact value, and NaN for an unobserved latent. A negative
    `censoring_direction` makes the lower bound −∞, and a positive one makes the upper bound +∞.
    """
    xp = get_namespace(values)

    def compute_column_bounds(support: Support, column: Any, latents: LatentIndex) -> AnyArray:
        is_missing = xp.isnan(values[:, column, None])
        column_values = xp.where(is_missing, 0, values[:, column, None])
        if support.unordered:
            is_selected = column_values == marginal_transforms.level[latents]
            is_free = is_selected.cumsum(1) > is_selected  # the latents after the selected one
            lower = xp.where(is_selected, 0, -np.inf)
            upper = xp.where(is_selected, np.inf, 0)
        else:
            knots = marginal_transforms.knots[latents][0].astype(float)
            lower, upper = _compute_uncensored_bounds(support, knots, column_values)
            if censoring_direction is not None:
                lower = xp.where(censoring_direction[:, column, None] < 0, -np.inf, lower)
                upper = xp.where(censoring_direction[:, column, None] > 0, np.inf, upper)
            is_free = xp.isinf(lower) & xp.isinf(upper)
        bounds = [xp.where(is_missing | is_free, np.nan, bound) for bound in (lower, upper)]
        return xp.stack(bounds, axis=-1, dtype=get_result_dtype(xp))

    return xp.concatenate(map_columns(xp, compute_column_bounds, column_supports), axis=1)


def transform_bounds(
    marginal_transforms: MarginalTransforms,
    knot_values: AnyArray,
    latent_indices: Any,
    bounds: AnyArray,
) -> AnyArray:
    """Return z at `bounds`, which are in knot coordinates. An infinite bound stays infinite.

    `knot_values` has the shape (..., latents, knots). `latent_indices` gives the latent of each
    bound, and broadcasts against `bounds`.
    """
    xp = get_namespace(knot_values, bounds)
    finite_bounds = xp.where(xp.isfinite(bounds), bounds, 0).astype(float)
    last_segment = (count_segments(marginal_transforms.knots) - 1).clip(0)
    segment = xp.floor(finite_bounds).clip(0, last_segment[latent_indices]).astype(int)
    left = knot_values[..., latent_indices, segment]
    right = knot_values[..., latent_indices, segment + 1]
    return xp.where(xp.isinf(bounds), bounds, left + (right - left) * (finite_bounds - segment))


def count_segments(knots: Float[AnyArray, "*latents knots"]) -> Int[AnyArray, "*latents"]:
    """Return the number of segments of the padded `knots`, which is the index of the last knot."""
    return (knots < knots[..., -1:]).sum(-1)


def get_level_order(marginal_transforms: MarginalTransforms, latents: LatentIndex) -> AnyArray:
    """Return an unordered column's levels in the order of its latents, then the remaining level."""
    latent_levels = marginal_transforms.level[latents]
    remaining_level = sum(range(len(latent_levels) + 1)) - latent_levels.sum()
    return get_namespace(latent_levels).append(latent_levels, remaining_level)


def compute_level_probabilities(
    marginal_transforms: MarginalTransforms, negative_probabilities: AnyArray
) -> AnyArray:
    """Return the probabilities (..., levels) of an unordered column, in the order of its levels.

    `negative_probabilities` (..., levels − 1) holds p_j = P(z_j < 0), and latent j selects its
    level with the probability (1 − p_j) Π_{i<j} p_i. `marginal_transforms` has only this column.
    """
    xp = get_namespace(negative_probabilities)
    probabilities = -xp.diff(negative_probabilities.cumprod(-1), prepend=1, append=0)
    return probabilities[..., xp.argsort(get_level_order(marginal_transforms, slice(None)))]


def decode_columns(
    column_supports: list[Support],
    marginal_transforms: MarginalTransforms,
    knot_values: Float[AnyArray, "latents knots"],
    z: Float[AnyArray, "rows latents"],
) -> Float[AnyArray, "rows columns"]:
    """Return the values of all columns whose latents are `z`."""
    xp = get_namespace(z)

    def decode_column(support: Support, _: Any, latents: LatentIndex) -> AnyArray:
        if support.unordered:
            # The first positive latent selects its level. If there is none, it is the last.
            is_selected = xp.hstack([z[:, latents] > 0, xp.ones((len(z), 1), bool)])
            return get_level_order(marginal_transforms, latents)[is_selected.argmax(1)]
        knots = marginal_transforms.knots[latents][0]
        return decode_latents(support, knots, knot_values[latents][0], z[:, latents][:, 0])

    columns = map_columns(xp, decode_column, column_supports)
    return xp.stack(columns, axis=1, dtype=get_result_dtype(xp))


def decode_latents(
    support: Support, knots: AnyArray, knot_values: AnyArray, z: AnyArray
) -> AnyArray:
    """Return y = g⁻¹(`z`) for a column with one latent, rounded and clipped to `support`.

    g maps `knots` to `knot_values`. A `z` beyond the end knots gives the point mass at that bound,
    if there is one.
    """
    xp = get_namespace(knots, knot_values, z)
    knots = knots.astype(float)
    segment_count = count_segments(knots)
    extended = extend_knots(xp.stack([knot_values, support.scale.forward(knots)]), segment_count)
    y = support.scale.inverse(interpolate_with_extrapolation(z, *extended))

    # A bound without a point mass is never drawn: y stops halfway between it and the end knot.
    # On a log scale y cannot reach the lower bound, so a minimal margin suffices there.
    margin = 0.5 if support.scale.power else 1e-9
    lower = (1 - margin) * support.low + margin * knots[0]
    upper = (support.high + knots[-1]) / 2
    values = xp.round(y) if support.is_integer else y.clip(*get_interior_range(support, knots))
    if support.low in support.atoms:
        values = xp.where(y < knots[0], support.low, values)
    else:
        values = xp.maximum(values, lower)
    if support.high in support.atoms:
        return xp.where(z > knot_values[segment_count], support.high, values.clip(max=support.high))
    return xp.minimum(values, upper)


def get_interior_range(support: Support, knots: AnyArray) -> tuple[Any, Any]:
    """Return the training values next to a continuous column's point masses, or ∓∞ without one.

    Each takes the entire end segment of g as its interval, so that repeats of that value do not
    lie at the threshold of the point mass.
    """
    atoms = () if support.is_integer else support.atoms
    min_interior = knots[1] if support.low in atoms else -np.inf
    max_interior = knots[count_segments(knots) - 1] if support.high in atoms else np.inf
    return min_interior, max_interior


def _get_valid_support(head: Head, index: int) -> Support:
    """Return the support of `head.columns[index]`, or raise if no monotone transform gives it."""
    support = head.get_support(index)
    description = f"The {type(head).__name__} head of column {head.columns[index]}"
    if interior_atoms := sorted(set(support.atoms) - {support.low, support.high}):
        raise ValueError(
            f"{description} has a point mass at {interior_atoms[0]:g}, but the copula model has "
            "point masses only at the bounds of a support. Use the VAE: core.Recipe(vae_only=True)."
        )
    if support.is_integer and support.low < 0:
        raise ValueError(
            f"{description} has integers down to {support.low:g}, but those of the copula model "
            "are at least 0. Shift the column, or use the VAE: core.Recipe(vae_only=True)."
        )
    return support


def _build_level_transforms(support: Support, values: np.ndarray) -> list[tuple]:
    """Return the transform fields of an unordered column's latents, most frequent level first.

    All knots are 0, which is the threshold, and no segment has a width.
    """
    counts = np.bincount(values.astype(int), minlength=support.unordered)
    latent_levels = np.argsort(-counts, kind="stable")[:-1]
    knots = np.zeros(KNOT_COUNT)
    masses = np.eye(1, KNOT_COUNT)[0]
    zeros = np.zeros(KNOT_COUNT - 1)
    return [(knots, masses, level, zeros, zeros, zeros, zeros) for level in latent_levels]


def _build_monotone_transform(support: Support, sorted_values: np.ndarray) -> tuple:
    """Return the transform fields of the latent of a numeric or ordinal column."""
    knots = _compute_knots(support, sorted_values)
    knot_count = len(knots)
    pseudo_counts = _KNOT_PSEUDO_COUNT * np.arange(1, knot_count + 1)
    total_count = len(sorted_values) + _KNOT_PSEUDO_COUNT * knot_count + _KNOT_PSEUDO_COUNT
    cdf = (_compute_midranks(sorted_values, knots) + pseudo_counts) / total_count
    masses = np.diff(np.r_[0, (cdf[1:] + cdf[:-1]) / 2, 1])
    masses = np.pad(masses, (0, KNOT_COUNT - knot_count))

    tail_mask = np.zeros(KNOT_COUNT - 1, bool)
    if support.scale.power < 1 and support.high == np.inf:
        tail_mask[knot_count - 1] = True
        knots = np.r_[knots, np.float32(knots[-1] + np.ptp(knots) * _TAIL_WIDTH)]
    knots = np.pad(knots, (0, KNOT_COUNT - len(knots)), "edge")
    widths = np.diff(support.scale.forward(knots.astype(float)))
    learned_mask = np.full(KNOT_COUNT - 1, not (support.scale.exact or support.scale.marginal))
    fixed_log_slopes = _compute_fixed_log_slopes(support, sorted_values, knots, widths)
    return knots, masses, -1, widths, learned_mask, tail_mask, fixed_log_slopes


def _compute_fixed_log_slopes(
    support: Support, sorted_values: np.ndarray, knots: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    """Return the log slopes that give a declared marginal's normal scores, or else zeros."""
    if support.scale.marginal is None:
        return np.zeros(len(widths))
    scores = compute_normal_scores(
        support.scale.marginal, sorted_values, knots.astype(float), support.atoms, support.high
    )
    increments = np.diff(scores).clip(_MIN_SCORE_INCREMENT)
    slopes = np.divide(increments, widths / widths.sum(), np.ones(len(widths)), where=widths > 0)
    return np.log(slopes)


def _compute_uncensored_bounds(
    support: Support, knots: AnyArray, values: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Return the bounds of one column's `values` in knot coordinates. An integer y is y ± ½."""
    xp = get_namespace(values)
    segment_count = count_segments(knots)
    scaled_knots = extend_knots(support.scale.forward(knots), segment_count)
    knot_indices = xp.arange(len(knots), dtype=float)

    def locate_values(y: AnyArray) -> AnyArray:
        return interpolate_with_extrapolation(support.scale.forward(y), scaled_knots, knot_indices)

    min_interior, max_interior = get_interior_range(support, knots)
    interior_values = values.astype(float).clip(min_interior, max_interior)
    if support.is_integer:
        lower, upper = locate_values(interior_values - 0.5), locate_values(interior_values + 0.5)
    else:
        lower = upper = locate_values(interior_values)
    lower = xp.where(values <= min_interior, 0, lower)
    upper = xp.where(values >= max_interior, segment_count, upper)
    if support.low in support.atoms:
        lower = xp.where(values <= support.low, -np.inf, lower)
        upper = xp.where(values <= support.low, 0, upper)
    if support.high in support.atoms:
        lower = xp.where(values >= support.high, segment_count, lower)
        upper = xp.where(values >= support.high, np.inf, upper)
    return lower, upper


def _compute_midranks(sorted_values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the number of `sorted_values` below each of `points`, with ties counted as half."""
    return (sorted_values.searchsorted(points) + sorted_values.searchsorted(points, "right")) / 2


def _compute_knots(support: Support, sorted_values: np.ndarray) -> np.ndarray:
    """Return at least two distinct knots, at quantiles of the values strictly inside `support`.

    The knots of an integer column lie halfway between two integers. A point mass at a bound of a
    continuous column has its threshold halfway between the bound and the nearest value.
    """
    if support.is_integer and support.high < len(_KNOT_PROBABILITIES):
        return np.arange(support.high) + 0.5
    interior = sorted_values[(sorted_values > support.low) & (sorted_values < support.high)]
    ranks = _KNOT_PROBABILITIES * len(interior)
    knots = interior[ranks.astype(int)] if len(interior) else interior
    if support.is_integer:
        offsets = np.where(ranks < _compute_midranks(interior, knots), -0.5, 0.5)
        knots = np.r_[support.low + 0.5, (knots + offsets)[1:]]
        if np.isfinite(support.high):
            knots[-1] = support.high - 0.5
        else:
            knots[-1] = max(knots[-1], support.low + 1.5)
    elif len(interior):
        knots[[0, -1]] = interior[[0, -1]]
        # The end segments are extrapolated, so a few nearly tied extreme values must not form one.
        scaled = support.scale.forward(knots)
        for end_index, cell_counts in ((0, ranks), (-1, len(interior) - ranks)):
            is_near = abs(scaled - scaled[end_index]) < _MIN_END_WIDTH * np.ptp(scaled)
            knots[is_near & (cell_counts < _MIN_END_CELLS)] = knots[end_index]
        if support.low in support.atoms:
            knots[:2] = (support.low + interior[0]) / 2, interior[0]
        if support.high in support.atoms:
            knots[-2:] = interior[-1], (support.high + interior[-1]) / 2
    knots = np.unique(knots.astype(np.float32))
    if len(knots) > 1:
        return knots
    # A constant or empty column gets one short segment inside its support.
    first_knot = knots[0] if len(knots) else 0.5
    width = min(max(abs(first_knot), 1e-3) / 10, (support.high - first_knot) / 2)
    return np.array([first_knot, first_knot + width])
