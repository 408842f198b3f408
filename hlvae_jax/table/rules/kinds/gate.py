"""The rule that a column has one value, or is skipped, at some levels of another column."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hlvae_jax.table.rules.kinds.base import (
    MIN_SUBJECT_COUNT,
    MIN_TRIAL_COUNT,
    CandidateImputation,
    ColumnArrays,
    Rule,
    RuleColumns,
)

# With more pairs of a condition column and a gated column, detection requires more subjects.
_REFERENCE_PAIR_COUNT = 500
# The rows of one time bin are assumed to have the same measurements scheduled.
_TIME_BIN_COUNT = 32
_MIN_PROBABILITY = 1e-4  # of an event that the training data never showed
_VIOLATION_LOG_LIKELIHOOD = -100


@dataclass(frozen=True, repr=False)
class Gate(Rule):
    """`column` equals `value` in the rows where the column `label` has one of `levels`.

    Those rows are *gated*. The model is fitted to the other rows of `column` only, which makes it
    a two-part model.

    Attributes
    ----------
    label, levels
        The name of the condition column, and its encoded levels. If `label` is None, every row
        in which `column` is missing is gated.
    value
        The value in the gated rows. None makes this a *skip rule*: the gated cells stay missing.
    leak
        The probability that `column` equals `value`, or is skipped, in a row that is not gated.
    hides
        Whether the gated cells are excluded from the model's input. It is False if the other
        cells do not vary.
    """

    condition_column: Any = None
    levels: Sequence[float] = ()
    value: float | None = None
    leak: float = 1.0
    hides: bool = True

    @property
    def columns(self) -> list[Any]:
        return (
            [self.column] if self.condition_column is None else [self.column, self.condition_column]
        )

    def is_gated(self, values: ColumnArrays) -> np.ndarray:
        """Return True in the rows of `values` that meet the condition."""
        if self.condition_column is None:
            return np.isnan(values[self.column])
        return np.isin(values[self.condition_column], self.levels)

    def find_violations(self, columns: RuleColumns) -> np.ndarray:
        return np.where(self.is_gated(columns.values), self._has_other_value(columns), np.nan)

    def propagate_constraints(self, columns: RuleColumns) -> None:
        gated_mask = self.is_gated(columns.values)
        if self.value is None:
            columns.skipped_masks[self.column] = gated_mask | columns.skipped_masks.get(
                self.column, False
            )
        else:
            columns.set_missing_values(self.column, np.where(gated_mask, self.value, np.nan))

    def enforce(self, candidate: CandidateImputation) -> None:
        row_mask = self.is_gated(candidate.values) & candidate.adjustable_masks[self.column]
        candidate.values[self.column][row_mask] = self.value  # NumPy stores None as NaN
        candidate.adjustable_masks[self.column] &= ~row_mask

    def compute_exclusion_mask(self, fixed: RuleColumns) -> np.ndarray:
        """Return True in the rows where `column` is excluded from the model's input.

        These are the rows that are gated or may be, which carry no information on the others.
        """
        if self.condition_column is None or not self.hides:
            return np.zeros(fixed.row_count, bool)
        is_condition_missing = np.isnan(fixed.values[self.condition_column])
        is_possibly_gated = is_condition_missing & (fixed.values[self.column] == self.value)
        return self.is_gated(fixed.values) | is_possibly_gated

    def compute_log_likelihood(self, fixed: RuleColumns, levels: np.ndarray) -> np.ndarray:
        """Return log p(cell of `column` | condition column = level), shaped (levels, rows)."""
        if_gated = _VIOLATION_LOG_LIKELIHOOD * self._has_other_value(fixed)
        if_ungated = np.log(max(self.leak, _MIN_PROBABILITY)) * self._has_gated_value(fixed)
        is_gated_level = np.isin(levels, self.levels)
        return np.where(is_gated_level[:, None], if_gated, if_ungated)

    def estimate_parameters(self, columns: RuleColumns) -> Gate:
        """Return the rule with `leak` and `hides` estimated from the training `columns`."""
        if self.condition_column is None:
            return self
        has_gated_value = self._has_gated_value(columns)
        has_other_value = self._has_other_value(columns)
        is_informative = has_gated_value | has_other_value
        is_condition_missing = np.isnan(columns.values[self.condition_column])
        is_ungated = ~self.is_gated(columns.values) & ~is_condition_missing

        sample_mask = is_informative & is_ungated
        leak = has_gated_value[sample_mask].mean() if sample_mask.any() else 1.0
        unknown_mask = is_informative & is_condition_missing
        if self.value is None and unknown_mask.any():
            # The two columns are often missing together, so the leak of a skip rule is estimated
            # in the rows where the condition column is missing.
            ungated_fraction = is_ungated[is_informative & ~unknown_mask].mean()
            observed_fraction = has_other_value[unknown_mask].mean()
            leak = 1 - observed_fraction / max(ungated_fraction, _MIN_PROBABILITY)

        values = columns.values[self.column]
        ungated_values = np.unique(values[is_ungated & ~np.isnan(values)])
        return replace(self, leak=float(max(leak, 0)), hides=len(ungated_values) > 1)

    def _has_other_value(self, columns: RuleColumns) -> np.ndarray:
        """Return True where `column` is fixed and differs from `value`."""
        values = columns.values[self.column]
        return ~np.isnan(values) & (values != self.value)

    def _has_gated_value(self, columns: RuleColumns) -> np.ndarray:
        """Return True where `column` equals `value`; for a skip rule, is missing before dropout."""
        values = columns.values[self.column]
        if self.value is not None:
            return values == self.value
        _, next_attended_rows = columns.find_neighbors(columns.attended_mask)
        return np.isnan(values) & (next_attended_rows >= 0)


def resample_levels(
    rng: np.random.Generator,
    level_indices: np.ndarray,
    old_probabilities: np.ndarray,
    new_probabilities: np.ndarray,
) -> np.ndarray:
    """Convert `level_indices`, drawn from `old_probabilities`, to draws from `new_probabilities`.

    The probabilities have the shape (levels, cells). This is a maximal coupling, so it changes as
    few draws as possible: a draw is retained with the probability min(1, new / old), and is
    otherwise resampled in proportion to max(new − old, 0).
    """
    cell_count = len(level_indices)
    index = level_indices.astype(int), np.arange(cell_count)
    is_retained = rng.random(cell_count) * old_probabilities[index] < new_probabilities[index]
    weights = (new_probabilities - old_probabilities).clip(0) + 1e-9 * new_probabilities
    cumulative_weights = weights.cumsum(0)
    thresholds = rng.random(cell_count) * cumulative_weights[-1]
    resampled_indices = (cumulative_weights < thresholds).sum(0)
    return np.where(is_retained, level_indices, resampled_indices)


def compute_mixture_quantile(
    quantile_grid: np.ndarray, gated_value: float, gate_probability: np.ndarray, probability: float
) -> np.ndarray:
    """Return the `probability` quantile of each cell's two-part distribution.

    A cell equals `gated_value` with `gate_probability`, shaped (cells,). Otherwise it has the
    evenly spaced quantiles in `quantile_grid`, shaped (grid points, cells).
    """
    grid_size = len(quantile_grid)
    ungated_probability = (1 - gate_probability).clip(1e-9)
    mass_below = ungated_probability * (quantile_grid < gated_value).mean(0)
    ungated_mass = np.where(probability <= mass_below, probability, probability - gate_probability)
    ranks = (ungated_mass / ungated_probability * grid_size).clip(0, grid_size - 1)
    ungated_quantiles = quantile_grid[ranks.astype(int), np.arange(len(gate_probability))]
    is_in_point_mass = (probability > mass_below) & (probability <= mass_below + gate_probability)
    return np.where(is_in_point_mass, gated_value, ungated_quantiles)


def detect_gates(
    columns: RuleColumns, names: Sequence[Any], condition_names: Collection[Any], rows: np.ndarray
) -> Iterator[Gate]:
    """Yield the gates of the columns `names` whose condition is on one of `condition_names`.

    The subsample `rows` is screened for levels at which a column has no variance. Each candidate
    is then checked on all rows.
    """
    values = np.column_stack([columns.values[name][rows] for name in names])
    observed_mask = ~np.isnan(values)
    medians = [columns.domains[name].median for name in names]
    values = np.where(observed_mask, values - medians, 0)
    powers = np.hstack([observed_mask, values, values**2])

    # This corrects for multiple testing: more pairs of columns give more false positives.
    pair_count = len(names) * len(condition_names)
    correction = max(np.log(pair_count + 1) / np.log(_REFERENCE_PAIR_COUNT), 1)
    min_subject_count = MIN_SUBJECT_COUNT * correction

    for condition_name in condition_names:
        condition_values = columns.values[condition_name][rows]
        levels = np.unique(condition_values[~np.isnan(condition_values)])
        indicators = (condition_values == levels[:, None]).astype(float)  # (levels, rows)
        counts, sums, square_sums = np.split(indicators @ powers, 3, axis=1)
        is_constant = square_sums * counts - sums**2 <= 1e-12 * square_sums * counts
        is_constant &= (indicators.sum(1) >= MIN_SUBJECT_COUNT)[:, None]
        for index in np.flatnonzero(is_constant.any(0)).tolist():
            if names[index] != condition_name:
                candidate_levels = levels[is_constant[:, index]]
                yield from _verify_gates(
                    columns, names[index], condition_name, candidate_levels, min_subject_count
                )


def _verify_gates(
    columns: RuleColumns,
    name: Any,
    condition_name: Any,
    levels: np.ndarray,
    min_subject_count: float,
) -> Iterator[Gate]:
    """Yield a gate for each value of the column `name` that some of `levels` determine.

    A level is accepted if, at the rates of the other levels, enough of its rows and subjects would
    be expected to have a different value.
    """
    values = columns.values[name]
    condition_values = columns.values[condition_name]
    observed_mask = ~np.isnan(values)

    for value, candidate_levels in _group_levels_by_value(values, condition_values, levels).items():
        if value is None:
            # A column that no subject has at some time is unscheduled there, not skipped. So the
            # rates of a skip rule are stratified by time.
            is_testable = columns.attended_mask
            strata = _assign_time_bins(columns.time)
        else:
            is_testable = observed_mask
            strata = np.zeros(len(values), int)
        is_control = is_testable & ~np.isin(condition_values, candidate_levels)
        is_control &= ~np.isnan(condition_values)
        is_different = is_control & observed_mask & (values != value)
        row_rates = np.bincount(strata, is_different) / np.bincount(strata, is_control).clip(1)
        control_subject_count = max(columns.count_subjects(is_control), 1)
        subject_rate = columns.count_subjects(is_different) / control_subject_count

        accepted_levels = []
        row_count = 0
        for level in candidate_levels:
            level_mask = is_testable & (condition_values == level)
            expected_row_count = row_rates[strata[level_mask]].sum()
            expected_subject_count = subject_rate * columns.count_subjects(level_mask)
            if (
                expected_row_count >= MIN_TRIAL_COUNT
                and expected_subject_count >= min_subject_count
            ):
                accepted_levels.append(level)
                row_count += level_mask.sum()
        if accepted_levels:
            reason = f"held in {row_count:,} rows"
            yield Gate(name, condition_name, accepted_levels, value, reason=reason)


def _group_levels_by_value(
    values: np.ndarray, condition_values: np.ndarray, levels: np.ndarray
) -> dict[float | None, list[float]]:
    """Group `levels` by their only observed value, or under None if they have no observed value.

    Levels with several distinct `values` are omitted.
    """
    observed_mask = ~np.isnan(values)
    levels_by_value: dict[float | None, list[float]] = {}
    for level in levels.tolist():
        distinct_values = np.unique(values[(condition_values == level) & observed_mask]).tolist()
        if len(distinct_values) <= 1:
            value = distinct_values[0] if distinct_values else None
            levels_by_value.setdefault(value, []).append(level)
    return levels_by_value


def _assign_time_bins(times: np.ndarray) -> np.ndarray:
    """Return the bin index of each of `times`: a bin for each distinct time, or quantile bins."""
    edges = np.unique(times)
    if len(edges) > _TIME_BIN_COUNT:
        edges = np.quantile(times, np.arange(_TIME_BIN_COUNT) / _TIME_BIN_COUNT)
    return edges.searchsorted(times, "right")
