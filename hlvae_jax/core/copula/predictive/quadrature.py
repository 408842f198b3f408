"""A column's mean over a population of normal latents, under each of many parameter draws.

In knot coordinates, a column's value is an increasing function that all draws share. It is written
as a sum of smooth steps, y(z) = y₀ + Σ_j Δ_j Φ((z − c_j) / √v_j). Step j has the total Δ_j, the
mean c_j and the variance v_j of the increments of y in a short range, so it is exact for one jump.
Then for z ~ N(m, s²),

    E y = y₀ + Σ_j Δ_j Φ((m − c_j) / √(s² + v_j)).

That is smooth in the parameters, so the quadrature adds no noise to a standard error.
"""

import heapq
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from hlvae_jax.core.backend.chunks import iterate_chunks
from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.likelihoods import Support
from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.core.marginals.piecewise_linear import extend_knots, interpolate_with_extrapolation
from hlvae_jax.core.predictive.anova import LatentDraws, SummaryDraws

_MAX_NORMAL_SCORE = 5.5  # beyond it, y is taken to be constant
_MAX_STEP_WIDTH = 0.75  # in standard deviations of a latent
_MAX_STEPS = 64  # besides those that begin at a knot
_GRID_POINTS = 8192  # at which y is evaluated
_JUMP_MARGIN = 1e-9  # y may jump at a knot, so the grid has a point on each side of it
_MAX_EVALUATIONS = 2**20  # of Φ, over all draws and rows; with more, the rows are clustered
_CLUSTER_EVALUATIONS = 2**18  # over all draws and clusters
_CLUSTER_COUNT_RANGE = 4, 32
_RELATIVE_STEP = 1e-6  # of a finite difference
_MIN_CLUSTER_SCATTER = 1e-6  # in variances of a latent; a cluster with less is not split
_CHUNK_EVALUATIONS = 2**15  # so that the temporary arrays stay in the CPU cache


class _Steps(NamedTuple):
    """The steps of y, in knot coordinates."""

    initial_value: float
    increments: Float[np.ndarray, " steps"]
    locations: Float[np.ndarray, " steps"]
    variances: Float[np.ndarray, " steps"]


class _Linearization(NamedTuple):
    """A weighted sum over rows, and its derivatives by their moments and by the knot values."""

    value: Float[np.ndarray, " summaries"]
    by_moments: Float[np.ndarray, "2 rows latents summaries"]  # the mean, and the variance
    by_knots: Float[np.ndarray, "knots summaries"]


class Quadrature:
    """The means of one column. `marginal_transforms` has only that column."""

    def __init__(
        self,
        support: Support,
        marginal_transforms: transforms.MarginalTransforms,
        log_slopes: Float[np.ndarray, "draws latents knots-1"],
    ) -> None:
        self._support = support
        self._transforms = marginal_transforms
        self._knots = marginal_transforms.knots[0]
        knot_values = transforms.compute_knot_values(marginal_transforms, log_slopes.astype(float))
        self._knot_values = extend_knots(knot_values[:, 0], transforms.count_segments(self._knots))
        self._central_knot_values = self._knot_values.mean(0)

    @property
    def is_linear(self) -> bool:
        """Whether y is one linear function of z in all draws, so that E y depends only on E z."""
        scale = self._support.scale
        is_unbounded = self._support._replace(scale=BoxCox()) == Support()
        return is_unbounded and scale.exact and scale.power == 1 and scale.marginal is None

    def decode_mean(self, mean: Float[np.ndarray, "draws 1"]) -> SummaryDraws:
        """Return y at `mean`, which is its mean if `is_linear`."""
        knot_values = self._central_knot_values
        return transforms.decode_latents(self._support, self._knots, knot_values, mean)

    def average_draws(
        self, mean: LatentDraws, std: LatentDraws, weights: np.ndarray
    ) -> SummaryDraws:
        """Return each draw's summaries, averaged over the rows with `weights` that sum to 1.

        If that takes too many evaluations, similar rows are merged into normals with their moments.
        The error of that is expanded to first order around the draws' average, and subtracted.
        """
        steps = self._fit_steps(mean, std)
        mean, variance = mean.astype(float), std.astype(float) ** 2
        evaluations_per_row = len(mean) * self._count_evaluations(steps, mean)
        if evaluations_per_row * len(weights) <= _MAX_EVALUATIONS:
            return self._sum_rows(steps, self._knot_values, mean, variance, weights)

        row_moments = mean.mean(0), variance.mean(0)
        exact = self._linearize(steps, *row_moments, weights)
        cluster_count = np.clip(_CLUSTER_EVALUATIONS // evaluations_per_row, *_CLUSTER_COUNT_RANGE)
        row_clusters = _cluster_rows(*row_moments, weights, cluster_count)
        cluster_weights = np.bincount(row_clusters, weights)
        shares = weights / cluster_weights[row_clusters]  # of each row in its cluster
        merge_matrix = np.eye(len(cluster_weights))[:, row_clusters] * shares

        def merge_rows(mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            cluster_mean = merge_matrix @ mean
            return cluster_mean, merge_matrix @ (mean**2 + variance) - cluster_mean**2

        cluster_moments = merge_rows(*row_moments)
        merged = self._linearize(steps, *cluster_moments, cluster_weights)
        # By the chain rule, these are the derivatives of `merged` by the rows' moments.
        by_mean, by_variance = merged.by_moments[:, row_clusters] * shares[:, None, None]
        by_mean += 2 * (row_moments[0] - cluster_moments[0][row_clusters])[..., None] * by_variance
        error = (
            merged.value
            - exact.value
            + np.tensordot(mean - row_moments[0], by_mean - exact.by_moments[0])
            + np.tensordot(variance - row_moments[1], by_variance - exact.by_moments[1])
            + (self._knot_values - self._central_knot_values) @ (merged.by_knots - exact.by_knots)
        )
        merged_draws = merge_rows(mean, variance)
        return self._sum_rows(steps, self._knot_values, *merged_draws, cluster_weights) - error

    def average_rows(
        self, mean: Float[np.ndarray, "rows latents"], std: np.ndarray, weights: np.ndarray
    ) -> Float[np.ndarray, " summaries"]:
        """Return the weighted sum of all rows' summaries, under the draws' average transform."""
        inputs = self._central_knot_values[None], mean[None], std[None] ** 2
        return self._sum_rows(self._fit_steps(mean, std), *inputs, weights)[0]

    def _sum_rows(
        self,
        steps: _Steps | None,
        knot_values: np.ndarray,
        mean: LatentDraws,
        variance: LatentDraws,
        weights: np.ndarray,
    ) -> SummaryDraws:
        """Return the weighted sum of `_integrate` over the rows."""
        chunk_size = _CHUNK_EVALUATIONS // (len(knot_values) * self._count_evaluations(steps, mean))
        sums = [
            weights[rows] @ self._integrate(steps, knot_values, mean[:, rows], variance[:, rows])
            for rows in iterate_chunks(np.arange(len(weights)), chunk_size)
        ]
        return np.sum(sums, axis=0)

    def _linearize(
        self, steps: _Steps | None, mean: np.ndarray, variance: np.ndarray, weights: np.ndarray
    ) -> _Linearization:
        """Differentiate the weighted sum of the rows' summaries, by finite differences."""
        row_count, latent_count = mean.shape
        step_sizes = _RELATIVE_STEP * np.hstack([np.sqrt(variance), variance])
        directions = np.eye(1 + 2 * latent_count)[:, None, 1:]
        points = np.split(np.hstack([mean, variance]) + directions * step_sizes, 2, axis=-1)
        summaries = self._integrate(steps, self._central_knot_values[None], *points)
        by_moments = (summaries[1:] - summaries[0]) * (weights / step_sizes.T)[..., None]
        by_moments = by_moments.reshape(2, latent_count, row_count, -1).swapaxes(1, 2)

        value = weights @ summaries[0]
        knot_values = self._central_knot_values + _RELATIVE_STEP * np.eye(transforms.KNOT_COUNT)
        shifted = self._sum_rows(steps, knot_values, mean[None], variance[None], weights)
        by_knots = np.broadcast_to(shifted - value, (len(knot_values), len(value))) / _RELATIVE_STEP
        return _Linearization(value, by_moments, by_knots)

    @staticmethod
    def _count_evaluations(steps: _Steps | None, mean: np.ndarray) -> int:
        return mean.shape[-1] if steps is None else max(len(steps.increments), 1)

    def _integrate(
        self,
        steps: _Steps | None,
        knot_values: np.ndarray,
        mean: LatentDraws,
        variance: LatentDraws,
    ) -> Float[np.ndarray, "draws rows summaries"]:
        """Return the summaries of each normal."""
        if steps is None:
            negative_probabilities = special.ndtr(-mean / np.sqrt(variance))
            return transforms.compute_level_probabilities(self._transforms, negative_probabilities)
        segments = steps.locations.astype(int).clip(0, transforms.KNOT_COUNT - 2)
        slopes = np.diff(knot_values)[:, None, segments]
        locations = knot_values[:, None, segments] + slopes * (steps.locations - segments)
        scores = (mean - locations) / np.sqrt(variance + slopes**2 * steps.variances)
        return steps.initial_value + special.ndtr(scores) @ steps.increments[:, None]

    def _fit_steps(self, mean: np.ndarray, std: np.ndarray) -> _Steps | None:
        """Return the steps over the range of these normals, or None for unordered levels."""
        if self._support.unordered:
            return None
        low = float((mean - _MAX_NORMAL_SCORE * std).min())
        high = float((mean + _MAX_NORMAL_SCORE * std).max())
        step_count = min(int((high - low) / (_MAX_STEP_WIDTH * std.min())) + 1, _MAX_STEPS)
        knot_indices = np.arange(transforms.KNOT_COUNT, dtype=float)

        def build_grid(point_count: int) -> np.ndarray:
            latents = np.linspace(low, high, point_count)
            return interpolate_with_extrapolation(latents, self._central_knot_values, knot_indices)

        grid = build_grid(_GRID_POINTS)
        knots = knot_indices[: transforms.count_segments(self._knots) + 1]
        knots = knots[(knots > grid[0]) & (knots < grid[-1])]
        grid = np.sort(np.r_[grid, knots - _JUMP_MARGIN, knots + _JUMP_MARGIN])
        values = transforms.decode_latents(self._support, self._knots, knot_indices, grid)

        # No step spans a knot, so each draw's transform is linear within it.
        midpoints = (grid[1:] + grid[:-1]) / 2
        step_indices = np.sort(np.r_[build_grid(step_count + 1), knots]).searchsorted(midpoints)
        totals, first_moments, second_moments = (
            np.bincount(step_indices, np.diff(values) * midpoints**power) for power in range(3)
        )
        step_mask = totals > 0
        totals = totals[step_mask]
        locations = first_moments[step_mask] / totals
        variances = (second_moments[step_mask] / totals - locations**2).clip(0)
        return _Steps(values[0], totals, locations, variances)


def _cluster_rows(
    mean: Float[np.ndarray, "rows latents"],
    variance: np.ndarray,
    weights: np.ndarray,
    max_count: int,
) -> Int[np.ndarray, " rows"]:
    """Return each row's index among at most `max_count` clusters of similar normals.

    Each step splits the cluster with the most weighted scatter along a coordinate, at its mean.
    """
    points = np.hstack([mean / np.sqrt(weights @ variance), np.log(variance) / 2])

    def build_entry(rows: np.ndarray) -> tuple[float, int, np.ndarray, np.ndarray]:
        """Return the heap key, a tie-breaker, `rows`, and the mask of one half of them."""
        offsets = points[rows] - weights[rows] @ points[rows] / weights[rows].sum()
        scatter = weights[rows] @ offsets**2
        return -scatter.max(), rows[0], rows, offsets[:, scatter.argmax()] > 0

    heap = [build_entry(np.arange(len(points)))]
    while len(heap) < max_count and -heap[0][0] > _MIN_CLUSTER_SCATTER:
        _, _, rows, is_above = heapq.heappop(heap)
        heapq.heappush(heap, build_entry(rows[is_above]))
        heapq.heappush(heap, build_entry(rows[~is_above]))
    row_clusters = np.empty(len(points), int)
    for cluster, (_, _, rows, _) in enumerate(heap):
        row_clusters[rows] = cluster
    return row_clusters
