"""The rule that a column is constant within a subject, or linear in time, as age is."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hlvae_jax.table.rules.kinds.base import MIN_TRIAL_COUNT, CandidateImputation, Rule, RuleColumns

_DRIFT_TOLERANCE = 1e-4  # in standard deviations of the column, for a rule with a slope
_DECIMALS = 8  # removes the floating-point error of slope · elapsed time


@dataclass(frozen=True, repr=False)
class Constant(Rule):
    """`column` − `slope` · `time_covariate` has one value for each subject.

    The model receives that value once, in the subject's anchor row. A copy in every row would
    count as many noiseless measurements.
    """

    time_covariate: Any = None
    slope: float = 0.0

    @property
    def columns(self) -> list[Any]:
        return [self.column, self.time_covariate] if self.slope else [self.column]

    def find_violations(self, columns: RuleColumns) -> np.ndarray:
        values = columns.values[self.column]
        earlier_rows, later_rows = columns.find_consecutive_pairs(values)
        expected = self._extrapolate_values(columns, values, earlier_rows, later_rows)
        tolerance = _DRIFT_TOLERANCE * columns.domains[self.column].std if self.slope else 0
        violations = np.full(columns.row_count, np.nan)
        violations[later_rows] = abs(values[later_rows] - expected) > tolerance
        return violations

    def propagate_constraints(self, columns: RuleColumns) -> None:
        """Carry each fixed value forward, and a subject's first fixed value backward."""
        values = columns.values[self.column]
        previous_rows, next_rows = columns.find_neighbors(~np.isnan(values))
        source_rows = np.where(previous_rows < 0, next_rows, previous_rows)
        extrapolated = self._extrapolate_values(
            columns, values, source_rows, np.arange(len(values))
        )
        columns.set_missing_values(self.column, np.where(source_rows < 0, np.nan, extrapolated))

    def enforce(self, candidate: CandidateImputation) -> None:
        """Extrapolate the value in each subject's anchor row to its adjustable cells."""
        values = candidate.values[self.column]
        rounded_values = candidate.round_values(self.column, values)
        rows = np.flatnonzero(candidate.adjustable_masks[self.column])
        anchor_rows = candidate.fixed.anchor_rows[rows]
        values[rows] = self._extrapolate_values(candidate.fixed, rounded_values, anchor_rows, rows)

    def reconcile_values(self, columns: RuleColumns, observed_values: np.ndarray) -> None:
        """Give each subject one value in `columns`, where other rules derived several.

        Derived values differ between rows by rounding error. `observed_values` take precedence,
        and a subject without any takes its first derived value.
        """
        derived_values = columns.values[self.column]
        columns.values[self.column] = observed_values
        self.propagate_constraints(columns)

        _, later_rows = columns.find_consecutive_pairs(derived_values)
        first_values = derived_values.copy()
        first_values[later_rows] = np.nan
        columns.set_missing_values(self.column, first_values)
        self.propagate_constraints(columns)

    def _extrapolate_values(
        self,
        columns: RuleColumns,
        values: np.ndarray,
        source_rows: np.ndarray,
        target_rows: np.ndarray,
    ) -> np.ndarray:
        """Return the values in `target_rows` that `values[source_rows]` imply."""
        if not self.slope:
            return values[source_rows]
        times = columns.values[self.time_covariate]
        elapsed_times = times[target_rows] - times[source_rows]
        return (values[source_rows] + self.slope * elapsed_times).round(_DECIMALS)


def detect_constant(columns: RuleColumns, name: Any, time_name: Any = None) -> Constant | None:
    """Return the `Constant` rule that the column `name` satisfies, if the evidence suffices.

    With `time_name`, the slope is estimated from the first pair of consecutive values. Each pair
    is a trial, weighted by the probability that two random values of the column differ.
    """
    values = columns.values[name]
    earlier_rows, later_rows = columns.find_consecutive_pairs(values)
    pair_count = len(later_rows)
    has_several_subjects = columns.subject.any()
    if pair_count < MIN_TRIAL_COUNT or not has_several_subjects:
        return None

    rule = Constant(name)
    if time_name is not None:
        times = columns.values[time_name]
        elapsed_time = times[later_rows[0]] - times[earlier_rows[0]]
        if elapsed_time:
            slope = (values[later_rows[0]] - values[earlier_rows[0]]) / elapsed_time
            rule = Constant(name, time_name, float(f"{slope:.10g}"))
    if np.nansum(rule.find_violations(columns)):
        return None

    frequencies = np.unique_counts(values[later_rows]).counts / pair_count
    mismatch_probability = 1 - frequencies @ frequencies
    if pair_count * mismatch_probability < MIN_TRIAL_COUNT:
        return None
    reason = f"held in {pair_count:,} pairs of visits"
    return Constant(name, time_name if rule.slope else None, rule.slope, reason=reason)
