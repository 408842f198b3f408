"""Applies a table's rules to point predictions, quantiles, level probabilities and draws."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlvae_jax.table.rules import enforce
from hlvae_jax.table.rules.kinds.base import ColumnArrays, Rule, RuleColumns
from hlvae_jax.table.rules.kinds.gate import Gate, compute_mixture_quantile, resample_levels
from hlvae_jax.table.rules.kinds.identity import Identity
from hlvae_jax.table.rules.kinds.monotone import IncrementDistribution, Monotone
from hlvae_jax.table.schema.outcome import Outcome

# The quantiles at these probabilities represent the ungated part of a two-part distribution.
_PROBABILITY_GRID = (np.arange(128) + 0.5) / 128

# Maps probabilities and column names to the models' quantiles, with one `Values` per probability.
QuantileFn = Callable[[Sequence[float], Collection[Any]], list[ColumnArrays]]


@dataclass(frozen=True, eq=False)
class ConstraintEnforcer:
    """Adjusts the models' predictions for some rows of a table, so that its rules hold.

    Predictions have one value for each of `row_indices`, and hold a level as its index from 0.
    The rules' arrays cover all rows, and add the column's `first_level` to that index.

    Attributes
    ----------
    rules, fixed
        The rules, and the cells that they determine. `fixed` is None if no rule applies.
    specs
        The description of each outcome and imputed covariate, by name.
    row_indices
        The predicted rows, as ascending indices into `fixed`.
    probabilities_fn
        Returns the models' level probabilities of a column, with the shape (levels, predicted
        rows), or None if no model predicts it.
    """

    rules: Sequence[Rule]
    fixed: RuleColumns | None
    specs: Mapping[Any, Outcome]
    row_indices: np.ndarray
    probabilities_fn: Callable[[Any], np.ndarray | None]

    def compute_unknown_mask(self, name: Any, default: np.ndarray) -> np.ndarray:
        """Return True in the predicted rows where the column `name` is not observed or derived.

        If the rules do not track the column, return `default`.
        """
        if self.fixed is None or name not in self.fixed.values:
            return default
        return np.isnan(self.fixed.values[name][self.row_indices])

    def is_modeled(self, name: Any) -> np.ndarray:
        """Return True in the predicted rows where `name` has the model's own distribution."""
        unknown_mask = self.compute_unknown_mask(name, np.ones(len(self.row_indices), bool))
        if self.fixed and enforce.is_constant(self.rules, name):
            return unknown_mask & (self.fixed.anchor_rows[self.row_indices] == self.row_indices)
        return unknown_mask

    def has_skip_rule(self, name: Any) -> bool:
        """Return whether a skip rule can leave cells of the column `name` missing."""
        return any(gate.column == name and gate.value is None for gate in self._gates)

    def enforce_rules(
        self,
        predictions: ColumnArrays,
        *,
        rng: np.random.Generator | None = None,
        round_numeric: bool = True,
        shifted_names: Collection[Any] = (),
        is_marginal: bool = False,
    ) -> ColumnArrays:
        """Apply the array function `enforce_rules` to `predictions`, with the same options."""
        if self.fixed is None:
            return predictions
        values = enforce.enforce_rules(
            self.rules,
            self.fixed,
            self._scatter_predictions(predictions),
            rng=rng,
            round_numeric=round_numeric,
            shifted_names=shifted_names,
            is_marginal=is_marginal,
        )
        return predictions | {
            name: column[self.row_indices] - self._get_level_offset(name)
            for name, column in values.items()
            if name in self.specs
        }

    def adjust_point_predictions(
        self, predictions: ColumnArrays, *, round_numeric: bool
    ) -> ColumnArrays:
        """Return the point `predictions`, adjusted so that the rules hold.

        An imputed condition column of a gate takes its posterior median if it is ordinal, and else
        its mode. A numeric gated column takes the mean of its two-part distribution.
        """
        predictions = dict(predictions)
        for gate in self._gates:
            gate_probability = self._compute_gate_probability(gate)
            if gate_probability is None:
                continue
            probabilities = self.compute_level_probabilities(gate.condition_column)
            if self.specs[gate.condition_column].kind == "ordinal":
                level_indices = (probabilities.cumsum(0) < 0.5).sum(0)
            else:
                level_indices = probabilities.argmax(0)
            predictions[gate.condition_column] = level_indices.astype(float)

            name = gate.column
            if gate.value is not None and name in predictions and not self.specs[name].levels:
                ungated_mean = predictions[name]
                predictions[name] = ungated_mean + gate_probability * (gate.value - ungated_mean)
        return self.enforce_rules(predictions, round_numeric=round_numeric)

    def compute_quantiles(
        self, probabilities: Sequence[float], quantile_fn: QuantileFn
    ) -> list[ColumnArrays]:
        """Return each cell's marginal quantiles at `probabilities`, within its bounds.

        A derived outcome may decrease as its source increases. So it is computed from the source's
        quantiles at both p and 1 − p, and takes the smaller result if p < 0.5, else the larger.
        """
        derived_names = self._list_unknown_derived_columns()
        all_probabilities = list(probabilities)
        if derived_names:
            all_probabilities += [1 - probability for probability in probabilities]
        quantiles = quantile_fn(all_probabilities, self.specs)
        self._mix_gated_quantiles(quantiles, all_probabilities, quantile_fn)
        quantiles = [
            self.enforce_rules(quantile, round_numeric=False, is_marginal=True)
            for quantile in quantiles
        ]

        count = len(probabilities)
        for name in derived_names:
            for index, probability in enumerate(probabilities):
                select_fn = np.minimum if probability < 0.5 else np.maximum
                complement = quantiles[count + index][name]
                quantiles[index][name] = select_fn(quantiles[index][name], complement)
        return quantiles[:count]

    def compute_level_probabilities(self, name: Any) -> np.ndarray:
        """Return the level probabilities of the column `name`, shaped (levels, predicted rows).

        The models' probabilities are multiplied by the likelihood of the columns that `name`
        gates. The mass outside a cell's bounds then moves to the nearest bound.
        """
        level_count = len(self.specs[name].levels or ())
        probabilities = self.probabilities_fn(name)
        if probabilities is None:
            probabilities = np.full((level_count, len(self.row_indices)), 1 / level_count)
        if self.fixed is None or name not in self.fixed.values:
            return probabilities

        if enforce.is_constant(self.rules, name):
            anchor_indices = self.row_indices.searchsorted(self.fixed.anchor_rows[self.row_indices])
            probabilities = probabilities[:, anchor_indices]
        levels = np.arange(level_count) + self._get_level_offset(name)
        weights = probabilities + 1e-12
        likelihood = enforce.compute_level_likelihood(self.rules, self.fixed, name, levels)
        if likelihood is not None:
            weights = weights * likelihood[:, self.row_indices]

        low, high = self.fixed.compute_bounds(name)
        cdf = weights.cumsum(0) / weights.sum(0)
        cdf = np.where(levels[:, None] >= high[self.row_indices], 1, cdf)
        cdf = np.where(levels[:, None] < low[self.row_indices], 0, cdf)
        return np.diff(cdf, axis=0, prepend=0)

    def adjust_draw(
        self,
        rng: np.random.Generator,
        draw: ColumnArrays,
        increments: Mapping[Any, IncrementDistribution],
    ) -> ColumnArrays:
        """Return the models' joint `draw`, adjusted so that the rules hold. It modifies `draw`.

        Imputed condition columns are resampled from their posterior, and monotone numeric columns
        are rebuilt with `increments`, which is the result of `estimate_increments`.
        """
        if self.fixed is None:
            return draw
        # The columns consume random numbers in turn, so their order must not depend on hashes.
        for name in dict.fromkeys(gate.condition_column for gate in self._gates):
            if not self._is_imputed_condition(name):
                continue
            model_probabilities = self.probabilities_fn(name)
            assert model_probabilities is not None
            unknown_mask = self.compute_unknown_mask(name, np.ones(len(self.row_indices), bool))
            draw[name][unknown_mask] = resample_levels(
                rng,
                draw[name][unknown_mask],
                model_probabilities[:, unknown_mask],
                self.compute_level_probabilities(name)[:, unknown_mask],
            )
        for rule in self.numeric_monotone_rules:
            path = self._build_path(rule.column, draw)
            path = rule.sample_path(rng, self.fixed, path, increments[rule.column])
            draw[rule.column] = path[self.row_indices]
        return self.enforce_rules(draw, rng=rng)

    @property
    def numeric_monotone_rules(self) -> list[Monotone]:
        """The `Monotone` rules of the modeled numeric columns that have unknown cells.

        Their draws are built from increments. The draws of ordinal columns are only sorted.
        """
        rules = []
        for rule in enforce.select_rules(self.rules, Monotone):
            spec = self.specs[rule.column]
            if spec.is_modeled and not spec.levels and self._has_unknown_cells(rule.column):
                rules.append(rule)
        return rules

    def estimate_increments(
        self, pilot_draws: Sequence[ColumnArrays]
    ) -> dict[Any, IncrementDistribution]:
        """Estimate from `pilot_draws` the increments of each of the `numeric_monotone_rules`."""
        assert self.fixed is not None
        increments = {}
        for rule in self.numeric_monotone_rules:
            paths = [self._build_path(rule.column, draw) for draw in pilot_draws]
            increments[rule.column] = rule.estimate_increments(self.fixed, paths)
        return increments

    @property
    def _gates(self) -> list[Gate]:
        return enforce.select_rules(self.rules, Gate)

    def _has_unknown_cells(self, name: Any) -> bool:
        return bool(self.compute_unknown_mask(name, np.ones(len(self.row_indices), bool)).any())

    def _is_imputed_condition(self, name: Any) -> bool:
        """Return whether the condition column `name` has levels, a model and unknown cells."""
        spec = self.specs.get(name)
        return bool(spec and spec.levels and spec.is_modeled and self._has_unknown_cells(name))

    def _list_unknown_derived_columns(self) -> list[Any]:
        """Return the outcomes that only an identity predicts and that have unknown cells."""
        identities = enforce.select_rules(self.rules, Identity)
        identity_names = {name for rule in identities for name in rule.columns}
        return [
            name
            for name, spec in self.specs.items()
            if name in identity_names
            and spec.likelihood == "rule"
            and self._has_unknown_cells(name)
        ]

    def _compute_gate_probability(self, gate: Gate) -> np.ndarray | None:
        """Return the probability that each predicted row is gated, if the condition is imputed."""
        if not self._is_imputed_condition(gate.condition_column):
            return None
        probabilities = self.compute_level_probabilities(gate.condition_column)
        levels = np.arange(len(probabilities)) + self._get_level_offset(gate.condition_column)
        return probabilities[np.isin(levels, gate.levels)].sum(0)

    def _mix_gated_quantiles(
        self, quantiles: list[ColumnArrays], probabilities: Sequence[float], quantile_fn: QuantileFn
    ) -> None:
        """Replace the `quantiles` of gated columns by those of their two-part distributions."""
        for gate in self._gates:
            name = gate.column
            gate_probability = self._compute_gate_probability(gate)
            if gate.value is None or gate_probability is None or name not in quantiles[0]:
                continue
            quantile_grid = np.array(
                [quantile[name] for quantile in quantile_fn(list(_PROBABILITY_GRID), [name])]
            )
            gated_value = gate.value - self._get_level_offset(name)
            for probability, quantile in zip(probabilities, quantiles, strict=True):
                quantile[name] = compute_mixture_quantile(
                    quantile_grid, gated_value, gate_probability, probability
                )

    def _build_path(self, name: Any, draw: ColumnArrays) -> np.ndarray:
        """Return all rows of the column `name`: its fixed values, and elsewhere those of `draw`."""
        assert self.fixed is not None
        fixed_values = self.fixed.values[name]
        drawn_values = self._scatter_predictions({name: draw[name]})[name]
        return np.where(np.isnan(fixed_values), drawn_values, fixed_values)

    def _scatter_predictions(self, predictions: ColumnArrays) -> ColumnArrays:
        """Convert `predictions` to the rules' arrays, with NaN in the rows that have none."""
        assert self.fixed is not None
        arrays = {}
        for name in predictions.keys() & self.fixed.values.keys():
            arrays[name] = np.full(self.fixed.row_count, np.nan)
            arrays[name][self.row_indices] = predictions[name] + self._get_level_offset(name)
        return arrays

    def _get_level_offset(self, name: Any) -> float:
        return self.specs[name].first_level or 0
