"""Predictions as a mixture over whether a subject's level has changed more than the model allows.

In the changed component, a missing cell's distribution is centred on a nearby observed cell, its
anchor, and has twice the variance, as the anchor's noise is added. There are two kinds of anchor.

An outlier is a recording error, a real value confined to its visit, or part of a lasting change.
The model is conditioned without it. A lasting change starts and ends at uniform times between the
outlier and the adjacent observed cells, and has no end where there is no such cell.

After a change point, which later cells confirm, the model averages unrelated levels. So each
missing cell near a change point is anchored at the nearest observed cell.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from hlvae_jax.core.backend.chunks import iterate_chunks
from hlvae_jax.table.encoding.outliers import OutlierScale, find_change_points
from hlvae_jax.table.encoding.panel import Panel
from hlvae_jax.table.imputation.model_predictions import ModelPredictions
from hlvae_jax.table.rules.kinds.base import ColumnArrays
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

_LASTING_PROBABILITY = 0.5  # of a real change, for each adjacent observed cell that lacks it
# The weight of the changed component decays as the model observes more cells at the new level.
_CHANGE_POINT_WEIGHT, _CONFIRMING_CELLS, _HALF_LIFE_CELLS = 0.75, 2, 3
_MIN_WEIGHT = 1e-4
_MAX_QUANTILE_VALUES = 2**24  # in one call of the model

# A cell's predictive distribution is represented by its quantiles at these normal scores.
_GRID_SCORES = np.linspace(-3.6, 3.6, 241)
_GRID_WEIGHTS = special.softmax(-(_GRID_SCORES**2) / 2)
# The offset's distribution is the three-point Gauss–Hermite approximation of a normal.
_OFFSET_SCORES, _OFFSET_WEIGHTS = np.sqrt(3) * np.arange(-1, 2), np.array([1, 4, 1]) / 6


class _ShiftedCell(NamedTuple):
    """A missing cell that a level shift may affect; or, with arrays, all such cells of a column."""

    weights: Any  # the probability that the cell is shifted
    change_rows: Any  # the sorted row that identifies the change
    anchors: Any  # in model units


@dataclass(frozen=True, eq=False)
class _ShiftedColumn:
    """The mixture for `cells`, at `indices` among the predicted rows, in the outcome's units."""

    outcome: Outcome
    column_index: int
    indices: Int[np.ndarray, " cells"]
    cells: _ShiftedCell
    predictions: ModelPredictions

    def shift_values(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return `values`, in the outcome's units, with `offsets` added on its Box-Cox scale."""
        shifted = OutlierScale(self.outcome).add_offset(self.outcome.to_model(values), offsets)
        return self.outcome.from_model(shifted)

    @cached_property
    def offsets(self) -> Float[np.ndarray, "3 cells"]:
        """The quadrature nodes of the offset: anchor − predictive mean + node × predictive std."""
        scale = OutlierScale(self.outcome)
        # A point mass at zero has no level, and is not shifted.
        weights = _GRID_WEIGHTS[:, None] * scale.is_in_domain(self._grid)
        weights[-1] += 1e-12
        predicted = scale.forward(self._grid)
        mean = np.average(predicted, 0, weights)
        std = np.sqrt(np.average((predicted - mean) ** 2, 0, weights))
        offsets = scale.forward(self.cells.anchors) - mean + _OFFSET_SCORES[:, None] * std
        return offsets * scale.is_in_domain(self._grid[-1])

    @cached_property
    def components(self) -> Float[np.ndarray, "4 grid cells"]:
        """The quantiles without a change, and then with each offset."""
        grid = self.outcome.from_model(self._grid)
        return np.stack([grid, *self.shift_values(grid, self.offsets[:, None])])

    @property
    def component_weights(self) -> Float[np.ndarray, "4 cells"]:
        return np.vstack([1 - self.cells.weights, np.outer(_OFFSET_WEIGHTS, self.cells.weights)])

    @cached_property
    def _grid(self) -> Float[np.ndarray, "grid cells"]:
        """The model's quantiles of each cell at `_GRID_SCORES`, in model units."""
        column_count = self.predictions.data.values.shape[1]
        chunk_size = _MAX_QUANTILE_VALUES // (len(_GRID_SCORES) * column_count)
        chunks = []
        for rows in iterate_chunks(self.predictions.row_indices[self.indices], chunk_size):
            output_mask = np.zeros((len(rows), column_count), bool)
            output_mask[:, self.column_index] = True
            predictions = replace(self.predictions, row_indices=rows)
            quantiles = predictions.quantiles(special.ndtr(_GRID_SCORES).tolist(), output_mask)
            chunks.append(quantiles[..., self.column_index].astype(float))
        return np.hstack(chunks)


class LevelShifts:
    """The mixture of the main model's predictions with the possible level shifts in `panel`.

    Each `adjust_*` method modifies its argument in place, and only in the affected cells.
    """

    def __init__(self, schema: Schema, panel: Panel, predictions: ModelPredictions) -> None:
        self._columns = []
        for column_index, outcome in enumerate(schema.modelled):
            cells = _find_shifted_cells(outcome, column_index, panel)
            rows = np.intersect1d(list(cells), predictions.row_indices) if cells else []
            if len(rows):
                predicted_cells = [cells[row] for row in rows]
                fields = _ShiftedCell(*map(np.array, zip(*predicted_cells, strict=True)))
                indices = predictions.row_indices.searchsorted(rows)
                self._columns.append(
                    _ShiftedColumn(outcome, column_index, indices, fields, predictions)
                )

    def adjust_means(self, means: ColumnArrays) -> None:
        """Replace the model's `means` with the mixture's."""
        for column in self._columns:
            values = means[column.outcome.name]
            indices = column.indices
            component_means = _GRID_WEIGHTS @ column.components
            component_means[0] = values[indices]
            values[indices] = (column.component_weights * component_means).sum(0)

    def adjust_quantiles(
        self, probabilities: Sequence[float], quantiles: list[ColumnArrays]
    ) -> None:
        """Replace the model's `quantiles`, one for each of `probabilities`, with the mixture's."""
        for column in self._columns:
            weights = column.component_weights[:, None] * _GRID_WEIGHTS[:, None]
            weights = weights.reshape(-1, len(column.indices))
            support = column.components.reshape(weights.shape)
            mixed = np.quantile(support, probabilities, 0, method="inverted_cdf", weights=weights)
            for by_column, values in zip(quantiles, mixed, strict=True):
                by_column[column.outcome.name][column.indices] = values

    def adjust_draw(self, rng: np.random.Generator, draw: ColumnArrays) -> None:
        """Draw whether each change is real and lasting, and shift the cells that it affects."""
        for column in self._columns:
            cells = column.cells
            values = draw[column.outcome.name]
            change_rows, change_index = np.unique(cells.change_rows, return_inverse=True)
            # One uniform sample for all the cells of a change makes it an interval of time.
            is_shifted = rng.random(len(change_rows))[change_index] < cells.weights
            choice = rng.choice(len(_OFFSET_WEIGHTS), len(change_rows), p=_OFFSET_WEIGHTS)
            offsets = np.choose(choice[change_index], column.offsets)
            indices = column.indices[is_shifted]
            values[indices] = column.shift_values(values[indices], offsets[is_shifted])

    def compute_log_densities(
        self, log_density_fn: Callable[[np.ndarray], np.ndarray], values: np.ndarray
    ) -> np.ndarray:
        """Return the mixture's log densities of `values`, in model units, from the model's."""
        log_densities = log_density_fn(values)
        if not self._columns:
            return log_densities
        unshifted = np.stack([values] * len(_OFFSET_WEIGHTS))
        log_jacobians = np.zeros_like(unshifted)
        for column in self._columns:
            cells = np.s_[..., column.indices, column.column_index]
            unshifted[cells], log_jacobians[cells] = OutlierScale(column.outcome).remove_offset(
                values[cells], column.offsets
            )
        shifted = np.stack([log_density_fn(component) for component in unshifted]) + log_jacobians
        components = np.concatenate([log_densities[None], shifted])
        for column in self._columns:
            cells = np.s_[..., column.indices, column.column_index]
            weights = column.component_weights
            log_densities[cells] = special.logsumexp(components[cells], axis=0, b=weights)
        return log_densities


def _find_shifted_cells(outcome: Outcome, column: int, panel: Panel) -> dict[int, _ShiftedCell]:
    """Return the affected cells of `column` by sorted row, each with its most probable shift."""
    data = panel.data
    outliers = {
        int(panel.sorted_indices[outlier.row]): outlier
        for outlier in panel.outliers
        if outlier.column == column
    }
    change_rows = find_change_points(outcome, data, column)
    cells: dict[int, _ShiftedCell] = {}
    for change_row in [*change_rows, *outliers]:
        subject = data.subject[change_row]
        start, stop = data.subject.searchsorted([subject, subject + 1])
        rows = np.arange(start, stop)
        times = data.covariates[rows, 0]
        values = data.values[rows, column]
        is_missing = np.isnan(values)
        if outlier := outliers.get(change_row):
            persistence = _compute_persistence_probability(
                times - data.covariates[change_row, 0], ~is_missing
            )
            weights = (1 - outlier.error_probability) * persistence
            anchors = np.full(len(rows), outlier.value)
        else:
            has_level = OutlierScale(outcome).is_in_domain(values)
            midpoints = (times[has_level][1:] + times[has_level][:-1]) / 2
            anchors = values[has_level][midpoints.searchsorted(times)]
            earlier_counts = has_level.cumsum() - has_level
            cells_between = abs(earlier_counts - earlier_counts[change_row - rows[0]])
            half_lives = (cells_between - _CONFIRMING_CELLS).clip(0) / _HALF_LIFE_CELLS
            weights = _CHANGE_POINT_WEIGHT * 0.5**half_lives
        for index in np.flatnonzero(is_missing & (weights > _MIN_WEIGHT)):
            row = rows[index]
            if row not in outliers:
                cell = _ShiftedCell(weights[index], change_row, anchors[index])
                cells[row] = max(cells.get(row, cell), cell)
    return cells


def _compute_persistence_probability(time_lags: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    """Return the probability that a real change at lag 0 holds at each of a subject's rows."""
    observed_lags = time_lags[is_observed]
    time_before = -observed_lags[observed_lags <= 0].max(initial=-np.inf)
    time_after = observed_lags[observed_lags >= 0].min(initial=np.inf)
    lasting_probability = _LASTING_PROBABILITY ** np.isfinite([time_before, time_after]).sum()
    if not min(time_before, time_after):  # a repeat measurement at the same time contradicts it
        return np.zeros(len(time_lags))
    relative_lags = np.where(time_lags < 0, -time_lags / time_before, time_lags / time_after)
    return lasting_probability * (1 - relative_lags).clip(0)
