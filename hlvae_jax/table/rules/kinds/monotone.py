"""The rule that a column is non-decreasing, or non-increasing, within a subject."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from hlvae_jax.table.rules.kinds.base import (
    MIN_SUBJECT_COUNT,
    MIN_TRIAL_COUNT,
    CandidateImputation,
    Rule,
    RuleColumns,
)

# Without this bound, a mean near 0 with a large variance would give extreme increments.
_MIN_GAMMA_SHAPE = 0.05


class IncrementDistribution(NamedTuple):
    """The model's distribution of each unknown increment of a monotone column.

    An increment is `sign` times the change from a row in `earlier_rows` to that in `later_rows`.
    """

    earlier_rows: np.ndarray  # (increments,)
    later_rows: np.ndarray  # (increments,)
    mean: np.ndarray  # (increments,), positive
    draws: np.ndarray  # (pilot draws, increments)


@dataclass(frozen=True, repr=False)
class Monotone(Rule):
    """`sign` · `column` is non-decreasing in time within each subject."""

    sign: int = 1

    def find_violations(self, columns: RuleColumns) -> np.ndarray:
        signed_values = self.sign * columns.values[self.column]
        earlier_rows, later_rows = columns.find_consecutive_pairs(signed_values)
        has_decreased = signed_values[later_rows] < signed_values[earlier_rows]
        is_strictly_later = columns.time[later_rows] > columns.time[earlier_rows]
        violations = np.full(columns.row_count, np.nan)
        violations[later_rows] = has_decreased & is_strictly_later
        return violations

    def propagate_constraints(self, columns: RuleColumns) -> None:
        """Bound each missing cell by its subject's previous and next fixed values."""
        values = columns.values[self.column]
        previous_rows, next_rows = columns.find_neighbors(~np.isnan(values))
        previous_values = np.where(previous_rows < 0, -self.sign * np.inf, values[previous_rows])
        next_values = np.where(next_rows < 0, self.sign * np.inf, values[next_rows])
        low = np.minimum(previous_values, next_values)
        high = np.maximum(previous_values, next_values)
        columns.tighten_bounds(self.column, low, high)

        # New data may exceed a bound that was inferred in training. The rule takes precedence.
        updated_values = columns.values[self.column]
        is_above_bound = low > columns.upper_bounds[self.column]
        is_below_bound = high < columns.lower_bounds[self.column]
        is_newly_fixed = np.isnan(values) & ~np.isnan(updated_values)
        conflict_mask = (is_above_bound | is_below_bound) & is_newly_fixed
        updated_values[conflict_mask] = updated_values.clip(low, high)[conflict_mask]

    def enforce(self, candidate: CandidateImputation) -> None:
        values = candidate.values[self.column]
        rounded_values = candidate.round_values(self.column, values)
        values[:] = self._sort_predictions(candidate.fixed, rounded_values)

    def estimate_increments(
        self, fixed: RuleColumns, paths: Sequence[np.ndarray]
    ) -> IncrementDistribution:
        """Estimate the distribution of the unknown increments from the pilot draws `paths`.

        A path has the shape (rows,), and holds the fixed values as well as the drawn ones.
        Increments whose mean is not positive are omitted, so they are always 0.
        """
        earlier_rows, later_rows = fixed.find_consecutive_pairs(paths[0])
        missing_mask = np.isnan(fixed.values[self.column])
        mean_path = self.sign * self._sort_predictions(fixed, np.mean(paths, axis=0))
        is_unknown = missing_mask[earlier_rows] | missing_mask[later_rows]
        is_selected = is_unknown & (mean_path[later_rows] > mean_path[earlier_rows])
        earlier_rows = earlier_rows[is_selected]
        later_rows = later_rows[is_selected]

        mean = mean_path[later_rows] - mean_path[earlier_rows]
        draws = [self.sign * (path[later_rows] - path[earlier_rows]) for path in paths]
        return IncrementDistribution(earlier_rows, later_rows, mean, np.array(draws, np.float32))

    def sample_path(
        self,
        rng: np.random.Generator,
        fixed: RuleColumns,
        path: np.ndarray,
        increments: IncrementDistribution,
    ) -> np.ndarray:
        """Return a monotone version of the drawn `path`, which has gamma-distributed increments.

        `path` has the shape (rows,), is sorted by subject and time, and holds the values of `fixed`
        (observed, or implied by rules) and the drawn ones. The gamma distributions match the means
        and variances of `increments`, and each increment keeps its rank. Clipping the path, or
        rejecting the paths that decrease, would add a positive bias to every increment.
        """
        signed_path = self.sign * path
        cumulative_sum = _sample_gamma_increments(rng, signed_path, increments).cumsum()

        # A run of predictions is measured from the previous fixed row, else from the next fixed
        # row, else from the subject's first prediction.
        fixed_mask = ~np.isnan(fixed.values[self.column])
        rows = np.flatnonzero(~fixed_mask & ~np.isnan(signed_path))
        previous_rows, next_rows = fixed.find_neighbors(fixed_mask)
        previous_rows = previous_rows[rows]
        next_rows = next_rows[rows]
        subject_start_rows = fixed.subject.searchsorted(fixed.subject[rows])
        first_predicted_rows = rows[rows.searchsorted(subject_start_rows)]
        fallback_rows = np.where(next_rows >= 0, next_rows, first_predicted_rows)
        origin_rows = np.where(previous_rows >= 0, previous_rows, fallback_rows)

        # Between two fixed values, the increments are scaled to sum to their difference.
        is_interior = (previous_rows >= 0) & (next_rows >= 0)
        sampled_total = (cumulative_sum[next_rows] - cumulative_sum[previous_rows])[is_interior]
        fixed_total = (signed_path[next_rows] - signed_path[previous_rows])[is_interior]
        scale = np.ones(len(rows))
        scale[is_interior] = fixed_total / sampled_total.clip(1e-300)
        change = (cumulative_sum[rows] - cumulative_sum[origin_rows]) * scale

        domain = fixed.domains[self.column]
        if domain.step == 1:  # a run shares one rounding offset, which preserves its order
            change = domain.round_values(change, rng.random(len(path))[origin_rows])
        signed_path[rows] = signed_path[origin_rows] + change
        return self.sign * signed_path

    def _sort_predictions(self, fixed: RuleColumns, values: np.ndarray) -> np.ndarray:
        """Return `values` with each run of predictions sorted, and clipped to its bounds."""
        fixed_mask = ~np.isnan(fixed.values[self.column])
        rows = np.flatnonzero(~fixed_mask & ~np.isnan(values))
        run_indices = fixed_mask.cumsum()[rows]
        order = np.lexsort((self.sign * values[rows], run_indices, fixed.subject[rows]))
        sorted_values = values.copy()
        sorted_values[rows] = values[rows[order]]
        return sorted_values.clip(*fixed.compute_bounds(self.column))


def _sample_gamma_increments(
    rng: np.random.Generator, signed_path: np.ndarray, increments: IncrementDistribution
) -> np.ndarray:
    """Return the non-negative increment that ends at each row, with the shape (rows,).

    Each increment of `signed_path` is ranked among the pilot draws, with random tie-breaking, and
    replaced by that quantile of the gamma distribution with the same mean and variance.
    """
    earlier_rows, later_rows, mean, pilot_draws = increments
    drawn = (signed_path[later_rows] - signed_path[earlier_rows]).astype(np.float32)
    smaller_count = (pilot_draws < drawn).sum(0)
    tie_count = (pilot_draws == drawn).sum(0)
    rank = smaller_count + (tie_count + 1) * rng.random(len(drawn))
    probability = rank / (len(pilot_draws) + 1)

    variance = pilot_draws.var(0, ddof=1) + 1e-6 * mean**2
    shape = (mean**2 / variance).clip(_MIN_GAMMA_SHAPE)
    row_increments = np.zeros(len(signed_path))
    row_increments[later_rows] = mean * (special.gammaincinv(shape, probability) / shape + 1e-6)
    return row_increments


def detect_monotone(columns: RuleColumns, name: Any) -> Monotone | None:
    """Return the `Monotone` rule that the column `name` satisfies, if the evidence suffices.

    The column must often have changed in one direction. Even more often, a change in the other
    direction must have been possible, because the earlier value was not the column's extreme.
    """
    values = columns.values[name]
    earlier_rows, later_rows = columns.find_consecutive_pairs(values)
    differences = values[later_rows] - values[earlier_rows]
    for sign in (1, -1):
        has_changed = sign * differences > 0
        if has_changed.sum() < MIN_TRIAL_COUNT / 2 or np.nansum(
            Monotone(name, sign).find_violations(columns)
        ):
            continue
        trial_count = (sign * values[earlier_rows] > np.nanmin(sign * values)).sum()
        subject_count = columns.count_subjects(later_rows[has_changed])
        if trial_count >= 1.5 * MIN_TRIAL_COUNT and subject_count >= MIN_SUBJECT_COUNT:
            return Monotone(name, sign, reason=f"held in {len(later_rows):,} pairs of visits")
    return None
