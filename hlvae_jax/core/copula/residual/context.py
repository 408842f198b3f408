"""The residual network's inputs for a cell: the copula model's marginal, its column and its row.

All inputs are on the scale of the latents, so every kind of column has the same representation.
No input depends on the cell's value, so each observed cell is a training example. The arrays
are NumPy's or JAX's.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hlvae_jax.core.backend.namespaces import (
    AnyArray,
    clear_entries,
    compute_safe_sqrt,
    get_namespace,
    get_result_dtype,
    reduce_segments,
)
from hlvae_jax.core.copula.latent import design, transforms
from hlvae_jax.core.copula.model import Joint, Marginals, compute_mean_knot_values
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.training.steps import TrainState

_HALF_LINE_OFFSET = 0.6  # the distance from a half-line's bound to its typical value
_MAX_ABS_LATENT = 5.0  # standard deviations
_MAX_COVARIATE_EFFECTS = 32
_PROXIMITY_OFFSET = 0.25  # proximity = 1 / (this + the distance in time steps)
_MAX_PROXIMITY = 2


class CellInputs(NamedTuple):
    """The network's inputs for a set of cells."""

    latent_index: Int[AnyArray, "*cells"]
    # These start with each latent's residual from its interpolation, and its observed flag.
    row_features: Float[AnyArray, "*cells width"]
    cell_features: Float[AnyArray, "*cells features"]
    # Predictions from the cell's column, or NaN. The previous and the next value come first.
    baselines: Float[AnyArray, "*cells 6"]
    mean: Float[AnyArray, "*cells"]  # under the copula model
    std: Float[AnyArray, "*cells"]


class _Neighbor(NamedTuple):
    """An observed value of the same subject and latent. Both fields are 0 if there is none."""

    value: AnyArray
    proximity: AnyArray


def compute_latent_bounds(
    model: Joint, state: TrainState, values: AnyArray
) -> Float[AnyArray, "rows latents 2"]:
    """Return each latent's interval under the mean marginal transform, or NaN if it is free."""
    xp = get_namespace(values)
    marginal_transforms = transforms.MarginalTransforms(
        **state.buffers["joint"]["marginal_transforms"]
    )
    intervals = transforms.compute_interval_bounds(model.supports, marginal_transforms, values)
    latent_index = np.arange(len(marginal_transforms.level))[:, None]
    bounds = transforms.transform_bounds(
        marginal_transforms, compute_mean_knot_values(state), latent_index, intervals
    )
    return xp.where(xp.isnan(intervals), np.nan, bounds).astype(get_result_dtype(xp))


class Context:
    """The statistics of `data` from which the inputs of any cell are gathered.

    `data` is sorted by subject and time, `marginals` are the copula model's for its cells, and
    `time_step` is the typical time between visits.
    """

    def __init__(
        self, model: Joint, state: TrainState, data: Dataset, marginals: Marginals, time_step: float
    ) -> None:
        self._xp = xp = get_namespace(data.values)
        self._dtype = get_result_dtype(xp)
        self.mean = marginals.mean.mean(1)
        self.std = xp.sqrt(marginals.variance.mean(1) + marginals.mean.var(1))
        self._observed_mask = observed_mask = ~xp.isnan(data.values)[:, model.latent_column_indices]
        self._latents = latents = estimate_latents(model, state, data.values) * observed_mask
        self._time = (data.covariates[:, 0] / time_step).astype(self._dtype)
        self._subject_index = xp.append(0, (data.subject[1:] != data.subject[:-1]).cumsum())

        # Interpolate linearly in time between each cell's previous and next observed value.
        self._previous_rows, self._next_rows = self._find_neighbor_rows()
        previous = self._gather_neighbor(self._previous_rows, *np.indices(latents.shape))
        following = self._gather_neighbor(self._next_rows, *np.indices(latents.shape))
        total_proximity = previous.proximity + following.proximity
        next_weight = xp.where(
            following.proximity > 0, following.proximity / (total_proximity + 1e-9), 0
        )
        self._interpolated = previous.value + next_weight * (following.value - previous.value)
        self._has_neighbor = total_proximity > 0

        # Sum over each subject, so that a leave-one-out statistic is one subtraction.
        sum_fn = partial(reduce_segments, "sum", segment_indices=self._subject_index)
        self._counts = sum_fn(observed_mask.astype(float))
        self._sums = sum_fn(latents)
        self._square_sums = sum_fn(latents**2)
        has_change = observed_mask & (previous.proximity > 0)
        self._abs_changes = abs(latents - previous.value) * has_change
        self._abs_change_sums = sum_fn(self._abs_changes)

        observed_times = xp.where(observed_mask.any(1), self._time, -np.inf)
        last_time = reduce_segments("max", observed_times, self._subject_index)[self._subject_index]
        self.last_observed_time = last_time * time_step
        self.is_forecast = self._time > last_time
        self._row_features = self._build_row_features(state, data, previous, following)

    def gather_inputs(self, row: AnyArray, latent: AnyArray) -> CellInputs:
        """Return the inputs of the cells with the row indices `row` and latent indices `latent`."""
        return self.attach_row_features(row, self.gather_cell_inputs(row, latent))

    def attach_row_features(self, row: AnyArray, cell_inputs: CellInputs) -> CellInputs:
        """Complete the result of `gather_cell_inputs` with the features of the cells' rows."""
        # A cell's residual and observed flag would reveal its value.
        leaking_columns = cell_inputs.latent_index[..., None] + np.r_[0, self._latents.shape[1]]
        row_features = clear_entries(self._row_features[row], leaking_columns)
        return cell_inputs._replace(row_features=row_features)

    def gather_cell_inputs(self, row: AnyArray, latent: AnyArray) -> CellInputs:
        """Return the cells' inputs without `row_features`, which would repeat for a row's cells."""
        xp = self._xp
        cell = row, latent
        series = self._subject_index[row], latent
        std = self.std[cell]
        is_observed = self._observed_mask[cell]
        value = self._latents[cell]
        previous = self._gather_neighbor(self._previous_rows, *cell)
        following = self._gather_neighbor(self._next_rows, *cell)
        second_previous = self._gather_neighbor(self._previous_rows, *cell, second=True)
        second_following = self._gather_neighbor(self._next_rows, *cell, second=True)
        neighbors = previous, following, second_previous, second_following

        # The mean and the standard deviation of the subject's other values.
        count = self._counts[series] - is_observed
        series_mean = (self._sums[series] - value) / xp.maximum(count, 1)
        mean_square = (self._square_sums[series] - value**2) / xp.maximum(count, 1)
        series_std = compute_safe_sqrt(mean_square - series_mean**2)

        # The mean absolute change, without the changes into, out of or across this cell.
        next_row = self._next_rows[cell]
        is_interior = previous.proximity * following.proximity > 0
        excludes_next_change = xp.where(is_observed, next_row >= 0, is_interior)
        change_sum = self._abs_change_sums[series] - self._abs_changes[cell]
        change_sum -= self._abs_changes[next_row, latent] * excludes_next_change
        change_count = count - 1 - is_interior
        roughness = (change_sum.clip(0) / std + 1) / (change_count.clip(0) + 1)

        baselines = [xp.where(near.proximity > 0, near.value, np.nan) for near in neighbors]
        baselines.append(xp.where(count > 0, series_mean, np.nan))
        baselines.append(xp.where(self._has_neighbor[cell], self._interpolated[cell], np.nan))
        features = [
            *(near.proximity for near in neighbors),
            _is_repeat(previous, following),
            _is_repeat(previous, second_previous),
            _is_repeat(following, second_following),
            xp.log(std) + 0.5,
            xp.log(roughness),
            1 / (1 + count),
            xp.arcsinh(series_std / std),
            self.is_forecast[row],
        ]
        cell_features = xp.stack(features, axis=-1, dtype=self._dtype)
        return CellInputs(
            latent_index=latent.astype(np.int32),
            row_features=cell_features[..., :0],
            cell_features=cell_features,
            baselines=xp.stack(baselines, axis=-1, dtype=self._dtype),
            mean=self.mean[cell],
            std=std,
        )

    def _build_row_features(
        self, state: TrainState, data: Dataset, previous: _Neighbor, following: _Neighbor
    ) -> Float[AnyArray, "rows width"]:
        """Return the features that all cells of a row share, each scaled to about unit size."""
        xp = self._xp
        residual = (self._latents - self._interpolated) * self._observed_mask
        other_count = xp.maximum(self._counts[self._subject_index] - self._observed_mask, 1)
        series_mean = (self._sums[self._subject_index] - self._latents) / other_count
        is_interior = previous.proximity * following.proximity > 0
        fitted_design = state.buffers["joint"]["design"]
        main_effects = design.compute_main_effects(fitted_design, data.covariates)
        features = [
            xp.arcsinh(2 * residual),
            self._observed_mask,
            self._interpolated / 2,
            (series_mean - self._interpolated) / 2,
            xp.arcsinh(following.value - previous.value) * is_interior / 2,
            main_effects[:, 1 : 1 + _MAX_COVARIATE_EFFECTS] / 2,
            data.covariates[:, :1].clip(*fitted_design["visits"][np.r_[0, -1]]),
        ]
        return xp.hstack(features, dtype=self._dtype)

    def _find_neighbor_rows(self) -> tuple[AnyArray, AnyArray]:
        """Return the rows of each cell's previous and next observed value in its subject, or −1."""
        xp = self._xp
        row_count = len(self._latents)
        row = np.arange(row_count, dtype=np.int32)[:, None]
        previous_rows = xp.where(xp.roll(self._observed_mask, 1, 0), row - 1, -1)
        previous_rows = xp.maximum.accumulate(previous_rows)
        next_rows = xp.where(xp.roll(self._observed_mask, -1, 0), row + 1, row_count)
        next_rows = xp.minimum.accumulate(next_rows[::-1])[::-1]
        padded_subject = xp.append(self._subject_index, -1)

        def restrict_to_subject(rows: AnyArray) -> AnyArray:
            return xp.where(padded_subject[rows] == self._subject_index[:, None], rows, -1)

        return restrict_to_subject(previous_rows), restrict_to_subject(next_rows)

    def _gather_neighbor(
        self, neighbor_rows: AnyArray, row: AnyArray, latent: AnyArray, second: bool = False
    ) -> _Neighbor:
        """Return each cell's neighbor in `neighbor_rows` or, if `second`, the neighbor of that."""
        xp = self._xp
        neighbor_row = neighbor_rows[row, latent]
        if second:
            neighbor_row = xp.where(neighbor_row < 0, -1, neighbor_rows[neighbor_row, latent])
        exists = neighbor_row >= 0
        proximity = 1 / (_PROXIMITY_OFFSET + abs(self._time[neighbor_row] - self._time[row]))
        return _Neighbor(
            value=self._latents[neighbor_row, latent] * exists,
            proximity=xp.minimum(proximity, _MAX_PROXIMITY) * exists,
        )


def estimate_latents(model: Joint, state: TrainState, values: AnyArray) -> AnyArray:
    """Return the midpoint of each latent's interval, or a typical value of its half-line."""
    xp = get_namespace(values)
    lower, upper = xp.unstack(compute_latent_bounds(model, state, values), axis=-1)
    latents = xp.where(xp.isinf(lower), upper - 2 * _HALF_LINE_OFFSET, lower) / 2
    latents += xp.where(xp.isinf(upper), lower + 2 * _HALF_LINE_OFFSET, upper) / 2
    # An unordered column leaves the latents after that of its observed level unconstrained.
    latents = xp.nan_to_num(latents, nan=-_HALF_LINE_OFFSET)
    return latents.clip(-_MAX_ABS_LATENT, _MAX_ABS_LATENT)


def _is_repeat(first: _Neighbor, second: _Neighbor) -> AnyArray:
    return (first.value == second.value) & (first.proximity * second.proximity > 0)
