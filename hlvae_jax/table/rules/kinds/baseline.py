"""The rule that an outcome at one time equals a covariate, as a trial's baseline value does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlvae_jax.table.rules.kinds.base import MIN_TRIAL_COUNT, CandidateImputation, Rule, RuleColumns

_TOLERANCE = 1e-5  # in standard deviations
_MAX_CANDIDATE_TIMES = 2  # such as a screening visit and a randomization visit
_MAX_SCREENING_ROWS = 500


@dataclass(frozen=True, repr=False)
class Baseline(Rule):
    """`column` equals the covariate `source` in the rows where `time_covariate` equals `time`.

    The model receives that value as the covariate only, so that it does not count twice.
    """

    source: Any = None
    time_covariate: Any = None
    time: float = 0.0

    @property
    def columns(self) -> list[Any]:
        return [self.column, self.source, self.time_covariate]

    def compute_exclusion_mask(self, fixed: RuleColumns) -> np.ndarray:
        """Return True in the rows at `time`, where `column` is excluded from the model's input."""
        return fixed.values[self.time_covariate] == self.time

    def find_violations(self, columns: RuleColumns) -> np.ndarray:
        error = abs(columns.values[self.column] - columns.values[self.source])
        is_violated = error > _TOLERANCE * columns.domains[self.column].std
        is_testable = self.compute_exclusion_mask(columns) & ~np.isnan(error)
        return np.where(is_testable, is_violated, np.nan)

    def propagate_constraints(self, columns: RuleColumns) -> None:
        """Copy fixed values between `column` and `source`, in both directions."""
        is_baseline = self.compute_exclusion_mask(columns)
        for target, source in ((self.column, self.source), (self.source, self.column)):
            source_values = np.where(is_baseline, columns.values[source], np.nan)
            columns.set_missing_values(target, source_values)

    def enforce(self, candidate: CandidateImputation) -> None:
        source_values = candidate.values[self.source]
        is_baseline = self.compute_exclusion_mask(candidate.fixed)
        row_mask = is_baseline & candidate.adjustable_masks[self.column] & ~np.isnan(source_values)
        candidate.values[self.column][row_mask] = source_values[row_mask]
        candidate.adjustable_masks[self.column] &= ~row_mask


def detect_baselines(
    columns: RuleColumns,
    outcome_names: Sequence[Any],
    covariate_names: Sequence[Any],
    time_name: Any,
) -> Iterator[Baseline]:
    """Yield a rule for each outcome that equals a covariate at an early time that many rows share.

    Candidates are screened on the first rows at that time, and then checked on all rows. A row is
    a trial, weighted by the probability that two random values of the covariate differ.
    """
    if not outcome_names:
        return
    times, row_counts = np.unique_counts(columns.values[time_name])
    common_times = times[row_counts >= MIN_TRIAL_COUNT / 2]
    for time in common_times[:_MAX_CANDIDATE_TIMES].tolist():
        rows = np.flatnonzero(columns.values[time_name] == time)[:_MAX_SCREENING_ROWS]
        outcome_values = np.array([columns.values[name][rows] for name in outcome_names])
        for source in covariate_names:
            source_values = columns.values[source][rows]
            errors = abs(outcome_values - source_values)  # (outcomes, rows)
            is_equal = ~(errors > _TOLERANCE * columns.domains[source].std).any(1)

            observed_values = source_values[~np.isnan(source_values)]
            frequencies = np.unique_counts(observed_values).counts / len(rows)
            trial_counts = (~np.isnan(errors)).sum(1) * (1 - frequencies @ frequencies)
            for index in np.flatnonzero(is_equal & (trial_counts >= MIN_TRIAL_COUNT / 2)).tolist():
                name = outcome_names[index]
                violations = Baseline(name, source, time_name, time).find_violations(columns)
                if not np.nansum(violations):
                    reason = f"held in {(violations == 0).sum():,} rows"
                    yield Baseline(name, source, time_name, time, reason=reason)
