"""A frame's missing cells, and the path from the models' outputs through the rules to the frame."""

from collections.abc import Collection, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import jax
import numpy as np

from hlvae_jax import core
from hlvae_jax.table.encoding import auxiliary, schedule
from hlvae_jax.table.encoding.outliers import warn_of_outliers
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import Frame, Table
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.imputation.enforcer import ConstraintEnforcer
from hlvae_jax.table.imputation.level_shifts import LevelShifts
from hlvae_jax.table.imputation.model_predictions import ModelPredictions
from hlvae_jax.table.imputation.writing import write_column
from hlvae_jax.table.rules import enforce
from hlvae_jax.table.rules.kinds.base import ColumnArrays
from hlvae_jax.table.rules.kinds.monotone import IncrementDistribution, Monotone
from hlvae_jax.table.schema.schema import Schema

_PILOT_DRAW_COUNT = (
    64  # draws that calibrate the monotone rules: one for each of the copula model's
)
_MAIN_STREAM, _PILOT_STREAM = 0, 1


class ImputationTask:
    """The missing cells of the last of `tables`, given the observed cells of all of them.

    *Predictions* map each column name to a value for each of `predicted_rows`, in the column's
    units or as a level index. *Cells* map it to a value for each of the column's `missing_rows`.
    With `mask_outliers`, outliers count as missing. `duplicate_rows` is passed to `read_panel`.

    Attributes
    ----------
    observed_values, censoring_directions, missing_masks
        For each column, an array over the rows of `table`. A censored cell counts as missing.
    missing_rows
        For each column, the indices of the rows of `table` to impute.
    panel_rows
        For each row of `table`, its index in the sorted panel.
    predicted_rows
        The sorted indices of the panel's rows that the models predict.
    terminated_mask
        The rows of `table` that follow a terminal event, and so stay missing.
    """

    def __init__(
        self,
        schema: Schema,
        model: core.Predictor,
        state: core.TrainState,
        tables: Sequence[Table],
        *,
        mask_outliers: bool = False,
        duplicate_rows: np.ndarray | None = None,
    ) -> None:
        self.schema = schema
        self.tables = tables
        self.table = tables[-1]
        self.columns = {
            column.name: column for column in (*schema.outcomes, *schema.imputed_covariates)
        }
        self.observed_values: ColumnArrays = {}
        self.censoring_directions: ColumnArrays = {}
        self.missing_masks: ColumnArrays = {}
        for outcome in schema.outcomes:
            cells = self.table.read_column(outcome.name)
            values = outcome.read_values(cells)
            directions = outcome.parse_censoring_direction(cells)
            self.observed_values[outcome.name] = values
            self.censoring_directions[outcome.name] = directions
            self.missing_masks[outcome.name] = np.isnan(values) | (directions != 0)

        panel = read_panel(
            schema,
            *tables,
            parsed_outcomes=self.observed_values,
            allow_censoring=model.supports_censoring,
            duplicate_rows=duplicate_rows,
        )
        self.panel = panel
        self.panel_rows = panel.sorted_indices[len(panel.sorted_indices) - len(self.table) :]
        if mask_outliers:
            for outlier in panel.outliers:
                self.missing_masks[schema.modelled[outlier.column].name][outlier.row] = True
        else:  # any table after the first holds rows to forecast
            warn_of_outliers(schema, tables[0], panel.outliers)

        self.missing_rows = {x: np.flatnonzero(mask) for x, mask in self.missing_masks.items()}
        self._add_missing_covariates()
        self.terminated_mask = schedule.compute_terminated_mask(
            schema, tables, panel.data.subject[panel.sorted_indices]
        )
        target_mask = self._find_target_rows()
        self._missing_covariate_mask = self._find_incomplete_rows(target_mask)
        self.predicted_rows = np.flatnonzero(target_mask | self._missing_covariate_mask)
        self.main = ModelPredictions(model, state, panel.data, self.predicted_rows)
        self.level_shifts = LevelShifts(schema, panel, self.main)
        self.enforcer = ConstraintEnforcer(
            panel.rules,
            panel.rule_cells,
            self.columns,
            self.predicted_rows,
            self._compute_probabilities,
        )

    @cached_property
    def auxiliary(self) -> ModelPredictions | None:
        """The auxiliary model's predictions for the rows that lack a covariate, if any do."""
        if not self._missing_covariate_mask.any():
            return None
        params, buffers = self.main.state[:2]
        state = core.TrainState(params["auxiliary"], buffers["auxiliary"], ())
        prior = self.main.model.prior
        model, data = auxiliary.build_model(self.schema, prior, self.panel, state.buffers["digest"])
        return ModelPredictions(model, state, data, np.flatnonzero(self._missing_covariate_mask))

    def replace_main(self, main: ModelPredictions) -> ImputationTask:
        """Return a copy of this task whose main model is `main`."""
        task = copy(self)
        vars(task).pop("_monotone_steps", None)
        task.main = main
        task.enforcer = replace(self.enforcer, probabilities_fn=task._compute_probabilities)
        return task

    def locate_missing_cells(self, name: Any) -> np.ndarray:
        """Return the index in `predicted_rows` of each missing cell of the column `name`."""
        return self.predicted_rows.searchsorted(self.panel_rows[self.missing_rows[name]])

    def decode_outputs(self, main: np.ndarray | None, auxiliary: np.ndarray | None) -> ColumnArrays:
        """Return predictions, from the outputs of the `main` and the `auxiliary` model."""
        covariates = np.full(
            (len(self.predicted_rows), len(self.schema.sampled_covariates)), np.nan
        )
        if auxiliary is not None:
            covariates[self._auxiliary_mask] = auxiliary
        pairs = list(zip(self.schema.sampled_covariates, covariates.T, strict=True))
        if main is not None:
            pairs += zip(self.schema.modelled, main.T, strict=True)
        return {column.name: column.from_model(values) for column, values in pairs}

    def compute_quantile_cells(self, probabilities: Sequence[float]) -> list[ColumnArrays]:
        """Return the ordered columns' cells for each of `probabilities`, within the rules."""
        ordered_names = {x.name for x in self.columns.values() if x.kind != "categorical"}

        def compute_ordered(levels: Sequence[float], names: Collection[Any]) -> list[ColumnArrays]:
            return self._compute_model_quantiles(levels, ordered_names.intersection(names))

        quantiles = self.enforcer.compute_quantiles(probabilities, compute_ordered)
        return [self.select_cells(predictions, ordered_names) for predictions in quantiles]

    def iterate_draws(self, seed: int, rng: np.random.Generator) -> Iterator[ColumnArrays]:
        """Yield an infinite sequence of joint draws that satisfy the rules, as predictions."""
        shift_rng = np.random.default_rng([seed % 2**32, 2])
        for draw in self._iterate_model_draws(seed, _MAIN_STREAM):
            self.level_shifts.adjust_draw(shift_rng, draw)
            self.check_finite(draw)
            yield self.enforcer.adjust_draw(rng, draw, self._monotone_steps)

    def impute_covariates(self, draw: ColumnArrays) -> core.Dataset:
        """Return the main model's data, with its missing covariates taken from `draw`."""
        return auxiliary.insert_covariate_draw(
            self.schema, self.main.data, self.predicted_rows, draw
        )

    def check_finite(self, predictions: ColumnArrays) -> None:
        """Raise unless `predictions` is finite in each missing cell of a modeled outcome."""
        for outcome in self.schema.modelled:
            name = outcome.name
            values = predictions[name][self.locate_missing_cells(name)]
            invalid_rows = self.missing_rows[name][~np.isfinite(values)]
            if invalid_rows.size:
                row = format_list([self.table.read_column(name).row_labels[invalid_rows[0]]])
                raise FloatingPointError(
                    f"The prediction for column {name!r} in row {row} is not finite. Look for "
                    "values or times far outside the training range among that subject's rows."
                )

    def select_cells(
        self, predictions: ColumnArrays, names: Collection[Any] | None = None
    ) -> ColumnArrays:
        """Return the cells of the columns `names`, by default all. NaN means it stays missing."""
        cells = {}
        for name, rows in self.missing_rows.items():
            if names is not None and name not in names:
                continue
            if self.columns[name].likelihood == "constant":
                values = np.full(len(rows), self.columns[name].constant)
            elif name in predictions:
                values = predictions[name][self.locate_missing_cells(name)]
            else:
                continue
            if name in self.censoring_directions:  # float32 may round to the wrong side of a limit
                directions = self.censoring_directions[name][rows]
                limits = self.observed_values[name][rows]
                values = np.where(directions * values < directions * limits, limits, values)
            cells[name] = np.where(self.terminated_mask[rows], np.nan, values)
        return cells

    def write_cells(self, cells: ColumnArrays, *, as_floats: bool) -> Frame:
        """Return the frame, in its original long or wide layout, with `cells` imputed."""
        wide = self.table.wide_source
        table = wide.table if wide else self.table
        stride = wide.time_count if wide else 1
        new_columns = {}
        for name, values in cells.items():
            column = self.columns[name]
            rows = self.missing_rows[name]
            is_numeric_outcome = column.levels is None and name in self.censoring_directions
            targets = wide.iterate_wide_columns(name, rows) if wide else [(name, 0, True)]
            for heading, time_index, target_mask in targets:
                imputed_mask = ~np.isnan(values) & target_mask
                if imputed_mask.any() or (as_floats and is_numeric_outcome):
                    new_columns[heading] = write_column(
                        table,
                        replace(column, name=heading),
                        self.observed_values[name][time_index::stride],
                        rows[imputed_mask] // stride,
                        values[imputed_mask],
                        as_floats=as_floats,
                    )
        return table.assign_columns(new_columns)

    def find_unmodeled_covariates(self) -> list[Any]:
        """Return the covariates that have cells to impute, but no auxiliary model or constant."""
        names = []
        for column in self.schema.imputed_covariates:
            if column.likelihood == "rule" and column.name in self.missing_rows:
                missing_mask = auxiliary.compute_missing_mask(self.panel, column.name)[
                    self.panel_rows
                ]
                if (missing_mask & ~self.terminated_mask).any():
                    names.append(column.name)
        return names

    def _add_missing_covariates(self) -> None:
        """Add the covariates that can be imputed to `observed_values` and `missing_rows`."""
        covariates = {covariate.name: covariate for covariate in reversed(self.schema.covariates)}
        for column in self.schema.imputed_covariates:
            if self.panel.rule_cells and column.name in self.panel.rule_cells.values:
                values = covariates[column.name].parse_numbers(self.table.read_column(column.name))
                self.observed_values[column.name] = values
                self.missing_rows[column.name] = np.flatnonzero(np.isnan(values))

    def _find_target_rows(self) -> np.ndarray:
        """Return the mask of the panel's rows that have a cell to predict, or anchor such a row."""
        target_mask = np.zeros(len(self.panel.data), bool)
        for name, rows in self.missing_rows.items():
            if self.columns[name].likelihood not in ("none", "constant"):
                target_mask[self.panel_rows[rows]] = True
        if self.panel.rule_cells is not None:
            target_mask[self.panel.rule_cells.anchor_rows[target_mask]] = True
        return target_mask

    def _find_incomplete_rows(self, target_mask: np.ndarray) -> np.ndarray:
        """Return the mask of the rows that lack a covariate, in the subjects of `target_mask`."""
        incomplete_mask = np.zeros(len(target_mask), bool)
        if not len(target_mask):
            return incomplete_mask
        for column in self.schema.sampled_covariates:
            incomplete_mask |= auxiliary.compute_missing_mask(self.panel, column.name)
        subject = self.panel.data.subject
        return incomplete_mask & np.isin(subject, subject[target_mask])

    @property
    def _auxiliary_mask(self) -> np.ndarray:
        """The mask of the `predicted_rows` that the auxiliary model predicts too."""
        return self._missing_covariate_mask[self.predicted_rows]

    def _compute_model_quantiles(
        self, probabilities: Sequence[float], names: Collection[Any]
    ) -> list[ColumnArrays]:
        """Return predictions before the rules, which are NaN except in the columns `names`."""
        columns = [*self.schema.modelled, *self.schema.sampled_covariates]
        output_mask = np.zeros((len(self.predicted_rows), len(columns)), bool)
        for index, column in enumerate(columns):
            if column.name in names:
                output_mask[self.locate_missing_cells(column.name), index] = True
                output_mask[:, index] = self.enforcer.compute_unknown_mask(
                    column.name, output_mask[:, index]
                )
        outcome_count = len(self.schema.modelled)
        main_outputs = self.main.quantiles(probabilities, output_mask[:, :outcome_count])
        auxiliary_outputs: Any = [None] * len(probabilities)
        if self.auxiliary:
            covariate_mask = output_mask[self._auxiliary_mask, outcome_count:]
            auxiliary_outputs = self.auxiliary.quantiles(probabilities, covariate_mask)
        quantiles = list(map(self.decode_outputs, main_outputs, auxiliary_outputs, strict=True))
        self.level_shifts.adjust_quantiles(probabilities, quantiles)
        return quantiles

    def _iterate_model_draws(self, seed: int, stream: int) -> Iterator[ColumnArrays]:
        """Yield the models' joint draws as predictions, before the rules and the level shifts."""
        main_key, auxiliary_key = jax.random.split(jax.random.key(seed), (2, 2))[stream]
        if not self.auxiliary:
            for main_draw in self.main.iterate_draws(main_key):
                yield self.decode_outputs(main_draw, None)
            return

        # A subject that lacks a covariate is conditioned again on each draw of that covariate.
        subject = self.panel.data.subject
        incomplete_subjects = subject[self._missing_covariate_mask]
        incomplete_mask = np.isin(subject[self.predicted_rows], incomplete_subjects)
        complete = replace(self.main, row_indices=self.predicted_rows[~incomplete_mask])
        incomplete = replace(self.main, row_indices=self.predicted_rows[incomplete_mask])
        draws = zip(
            complete.iterate_draws(main_key),
            self.auxiliary.iterate_draws(auxiliary_key),
            strict=True,
        )
        for draw_index, (complete_draw, auxiliary_draw) in enumerate(draws):
            covariates = self.enforcer.enforce_rules(self.decode_outputs(None, auxiliary_draw))
            data = self.impute_covariates(covariates)
            main_draw = np.empty((len(incomplete_mask), complete_draw.shape[1]), np.float32)
            main_draw[~incomplete_mask] = complete_draw
            main_draw[incomplete_mask] = incomplete.sample_given_data(main_key, draw_index, data)
            yield self.decode_outputs(main_draw, auxiliary_draw)

    @cached_property
    def _monotone_steps(self) -> dict[Any, IncrementDistribution]:
        """The increments of each monotone column, estimated from pilot draws."""
        rules = enforce.select_rules(self.enforcer.numeric_monotone_rules, Monotone)
        if not rules:
            return {}
        pilot_draws = islice(self._iterate_model_draws(0, _PILOT_STREAM), _PILOT_DRAW_COUNT)
        names = [rule.column for rule in rules]
        return self.enforcer.estimate_increments(
            [{name: draw[name] for name in names} for draw in pilot_draws]
        )

    def _compute_probabilities(self, name: Any) -> np.ndarray | None:
        """Return a column's level probabilities before the rules, if a model gives any."""
        names = [column.name for column in (*self.schema.modelled, *self.schema.sampled_covariates)]
        level_count = len(self.columns[name].levels or ())
        if name not in names or not level_count:
            return None
        is_outcome = name in self.censoring_directions
        if is_outcome:
            return self.main.compute_level_probabilities(names.index(name), level_count)
        probabilities = np.full((level_count, len(self.predicted_rows)), 1 / level_count)
        if self.auxiliary:
            column_index = names.index(name) - len(self.schema.modelled)
            probabilities[:, self._auxiliary_mask] = self.auxiliary.compute_level_probabilities(
                column_index, level_count
            )
        return probabilities
