"""The `Rule` base class, and the containers of column arrays that rules read and update."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

# Detection requires this many trials without a violation. A rule that is violated in 10% of its
# trials passes with a probability of about 1%.
MIN_TRIAL_COUNT = 40
# The trials must come from this many subjects, because the rows of one subject are correlated.
MIN_SUBJECT_COUNT = 12
# Statistics of more rows than this are estimated from an evenly spaced subsample.
MAX_SAMPLE_SIZE = 20_000

_MAX_DECIMALS = 6

# A (rows,) array for each column name. NaN marks a missing value.
ColumnArrays = dict[Any, np.ndarray]


class Domain(NamedTuple):
    """The location, scale, resolution and bounds of a column.

    The levels of a categorical or ordinal column are encoded as consecutive integers. Model files
    store the fields by position.
    """

    median: float
    std: float
    step: float = 0.0  # the values are multiples of this; 0 if they are not rounded
    low: float | None = None
    high: float | None = None
    has_levels: bool = False

    @classmethod
    def from_values(cls, values: np.ndarray, **fields: Any) -> Domain:
        """Estimate `median`, `std` and `step` from the training `values`. `fields` has the rest."""
        observed_values = values[~np.isnan(values)]
        stride = len(observed_values) // MAX_SAMPLE_SIZE + 1
        subsample = np.sort(observed_values[::stride])
        median = float(subsample[len(subsample) // 2])
        std = float(subsample.std()) or 1.0
        return cls(median, std, _estimate_rounding_step(subsample), **fields)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and the upper bound, which are infinite where the column has none."""
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        return low, high

    def round_values(self, values: np.ndarray, offset: Any = 0.5) -> np.ndarray:
        """Return floor(`values` / step + `offset`) · step.

        The default `offset` rounds to the nearest step. Uniform samples on [0, 1) give unbiased
        stochastic rounding.
        """
        if not self.step:
            return values
        return np.floor(values / self.step + offset) / round(1 / self.step)


def _estimate_rounding_step(values: np.ndarray) -> float:
    """Return the largest power of 10, at most 1, of which all `values` are multiples, or 0."""
    for decimals in range(_MAX_DECIMALS + 1):
        rounded_values = values.round(decimals)
        is_equal_in_float64 = abs(rounded_values - values) <= 1e-12 * abs(values)
        is_equal_in_float32 = rounded_values.astype(np.float32) == values
        if (is_equal_in_float64 | is_equal_in_float32).all():
            return 10.0**-decimals
    return 0.0


@dataclass(eq=False)
class RuleColumns:
    """The columns that rules refer to, in their original units, sorted by subject and time.

    A cell is *fixed* if it is observed or if rules determine it from observed cells. Every array
    has the shape (rows,).

    Attributes
    ----------
    subject, time
        The subject index and the encoded time of each row.
    attended
        True in the rows in which at least one outcome is observed.
    values
        The fixed values of each column, and NaN elsewhere.
    domains
        The `Domain` of each column.
    lower_bounds, upper_bounds
        The bounds that rules imply for the missing cells of a column, if there are any.
    skipped
        True in the cells that a skip rule keeps missing.
    """

    subject: np.ndarray
    time: np.ndarray
    attended_mask: np.ndarray
    values: ColumnArrays
    domains: Mapping[Any, Domain]
    lower_bounds: ColumnArrays = field(default_factory=dict)
    upper_bounds: ColumnArrays = field(default_factory=dict)
    skipped_masks: ColumnArrays = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return len(self.subject)

    @cached_property
    def anchor_rows(self) -> np.ndarray:
        """For each row, the index of its subject's anchor row.

        The anchor is the subject's first attended row, or its first row if it attended none.
        """
        first_rows = self.subject.searchsorted(self.subject)
        attended_rows = np.flatnonzero(self.attended_mask)
        # The appended 0 is a sentinel for the subjects after the last attended row.
        next_attended_rows = np.r_[attended_rows, 0][attended_rows.searchsorted(first_rows)]
        is_same_subject = self.subject[next_attended_rows] == self.subject
        return np.where(is_same_subject, next_attended_rows, first_rows)

    @property
    def anchor_mask(self) -> np.ndarray:
        """True in the anchor row of each subject."""
        return self.anchor_rows == np.arange(self.row_count)

    def find_neighbors(self, row_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return for each row the previous and the next row of its subject that is in `row_mask`.

        A row in `row_mask` is its own neighbor. The index is −1 where there is no neighbor.
        """
        row_count = len(row_mask)
        rows = np.arange(row_count)
        previous_rows = np.maximum.accumulate(np.where(row_mask, rows, -1))
        next_rows = np.minimum.accumulate(np.where(row_mask, rows, row_count)[::-1])[::-1]
        next_rows[next_rows == row_count] = -1
        return (
            np.where(self.subject[previous_rows] == self.subject, previous_rows, -1),
            np.where(self.subject[next_rows] == self.subject, next_rows, -1),
        )

    def find_consecutive_pairs(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the earlier and later rows of each subject's consecutive non-NaN `values`."""
        rows = np.flatnonzero(~np.isnan(values))
        is_same_subject = np.diff(self.subject[rows]) == 0
        return rows[:-1][is_same_subject], rows[1:][is_same_subject]

    def count_subjects(self, rows: np.ndarray) -> int:
        """Return the number of distinct subjects in `rows`, which is a mask or an index array.

        A table with one subject counts as `MIN_SUBJECT_COUNT`, because its rules need not
        generalize to other subjects.
        """
        if not self.subject.any():
            return MIN_SUBJECT_COUNT
        return len(np.unique(self.subject[rows]))

    def compute_bounds(self, name: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bound of each cell of `name`. Both equal a fixed value."""
        values = self.values[name]
        domain_low, domain_high = self.domains[name].bounds
        missing_mask = np.isnan(values)
        return (
            np.where(missing_mask, self.lower_bounds.get(name, domain_low), values),
            np.where(missing_mask, self.upper_bounds.get(name, domain_high), values),
        )

    def tighten_bounds(self, name: Any, low: np.ndarray, high: np.ndarray) -> None:
        """Set the bounds of the column `name` to `low` and `high`, clipped to its current bounds.

        A cell whose bounds are then equal becomes fixed.
        """
        current_low, current_high = self.compute_bounds(name)
        low = low.clip(current_low, current_high)
        high = high.clip(current_low, current_high)
        self.lower_bounds[name] = low
        self.upper_bounds[name] = high
        self.set_missing_values(name, np.where(low >= high, high, np.nan))

    def set_missing_values(self, name: Any, new_values: Any) -> None:
        """Copy `new_values` into the missing cells of `name`, except skipped ones."""
        target_mask = np.isnan(self.values[name]) & ~self.skipped_masks.get(name, np.False_)
        self.values[name] = np.where(target_mask, new_values, self.values[name])


class Priority(IntEnum):
    """The rank of a column in a relation. Enforcement adjusts the lowest-ranked columns first."""

    DERIVED = -1  # no model predicts the column
    DEFAULT = 0
    SHIFTED = 1  # the user shifted its predictions, and enforcement must not undo the shift
    TRAJECTORY = 2  # a `Constant` or `Monotone` rule links it to the subject's other rows


@dataclass(eq=False)
class CandidateImputation:
    """Known values and predictions, which each rule adjusts in place until it holds.

    Attributes
    ----------
    fixed
        The fixed values, and the bounds of the other cells.
    values
        The fixed values and the predictions. A cell with neither is NaN, and rules ignore it.
    adjustable_masks
        True in the cells that a rule may still change.
    rng
        The generator for the stochastic rounding of draws, or None for point predictions.
    round_numeric
        Whether numeric columns are rounded to their steps. Levels are always rounded.
    priorities
        The `Priority` of each column that does not have the default.
    """

    fixed: RuleColumns
    values: ColumnArrays
    adjustable_masks: ColumnArrays
    rng: np.random.Generator | None
    round_numeric: bool
    priorities: Mapping[Any, Priority]

    def get_priority(self, name: Any) -> Priority:
        return self.priorities.get(name, Priority.DEFAULT)

    def is_rounded(self, name: Any) -> bool:
        return self.round_numeric or self.fixed.domains[name].has_levels

    def round_values(
        self, name: Any, values: np.ndarray, *, stochastic: bool = False
    ) -> np.ndarray:
        """Round `values` to the step of the column `name`, if that column is to be rounded."""
        offset = self.rng.random(len(values)) if stochastic and self.rng else 0.5
        if not self.is_rounded(name):
            return values
        return self.fixed.domains[name].round_values(values, offset)


@dataclass(frozen=True)
class Rule:
    """A deterministic constraint on the cells of a table.

    Model files store a rule by its class name and its fields, which must be JSON values.

    Attributes
    ----------
    column
        The name of the constrained column, which is the left side of an equation.
    text
        The rule in the syntax of the `rules` argument. It is empty for an internal rule.
    reason
        "declared", or the evidence from which the rule was detected.
    """

    column: Any
    _: KW_ONLY
    text: str = ""
    reason: str = "declared"

    def __repr__(self) -> str:
        return repr(self.text)

    @property
    def columns(self) -> list[Any]:
        """The names of all columns that the rule reads, starting with `column`."""
        return [self.column]

    def find_violations(self, columns: RuleColumns) -> np.ndarray:
        """Return for each row 1 if it violates the rule, 0 if not, and NaN if it is untestable."""
        raise NotImplementedError

    def propagate_constraints(self, columns: RuleColumns) -> None:
        """Update `columns` in place with the values and bounds that its fixed cells imply."""
        raise NotImplementedError

    def enforce(self, candidate: CandidateImputation) -> None:
        """Change the adjustable cells of `candidate` in place, minimally, so the rule holds."""
        raise NotImplementedError
