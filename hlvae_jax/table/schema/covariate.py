"""The description of the time column or a covariate, and its encoding as numbers."""

from dataclasses import dataclass, field
from datetime import UTC
from typing import Any, Literal

import numpy as np

from hlvae_jax.table.frames import visit_labels
from hlvae_jax.table.frames.column import Column, Label, format_list, normalize_label
from hlvae_jax.table.schema.levels import encode_levels, match_levels
from hlvae_jax.table.screening.missing_codes import check_missing_codes

Role = Literal["number", "label", "flag"]  # numeric, categorical or binary

_SECONDS_PER_DAY = 86_400
_BINARY_VALUES = {"0": 0, "false": 0, "no": 0, "n": 0, "1": 1, "true": 1, "yes": 1, "y": 1}
# In standard deviations. Every kernel is flat long before this, and float32 could overflow.
_MAX_ABS_ENCODED_VALUE = 1e4


@dataclass(frozen=True)
class Covariate:
    """A column that the prior reads, as a standardized number, a level index, or 0 and 1.

    Attributes
    ----------
    unit
        "number", "date", "zoned date" or "duration". The last three are measured in seconds.
    shift, scale
        A numeric covariate is encoded as (value − shift) / scale.
    is_time_varying
        Whether the covariate varied within any training subject.
    missing, valid
        The missing-value codes, and the values that resemble such codes but are real. If
        `valid` is None, the column is not screened for undeclared codes.
    visits
        For a time column of visit labels, the pairs [label, time].
    visit_unit
        The unit of those times in days, or 0 for a count. None if new labels cannot be parsed.
    """

    name: Any
    role: Role
    levels: list[Label] | None = None
    unit: str = "number"
    shift: float = 0.0
    scale: float = 1.0
    observed_range: list[float] = field(default_factory=list)
    is_time_varying: bool = False
    missing: list[Label] = field(default_factory=list)
    valid: list[float] | None = None
    visits: list[list] | None = None
    visit_unit: float | None = None

    @property
    def encoded_time_unit(self) -> float:
        """The encoded length of one unit of the column, or of one day for dates and durations."""
        return (1 if self.unit == "number" else _SECONDS_PER_DAY) / self.scale

    @property
    def is_date(self) -> bool:
        """Whether the unscaled values are seconds since 1970."""
        return self.unit in ("date", "zoned date")

    def read_values(self, column: Column) -> np.ndarray:
        """Validate `column`, and return each row's encoded value, or NaN where it is missing."""
        column = column.drop_missing_codes(self.missing)
        if not len(column.row_indices):
            return column.scatter_to_rows(np.empty(0))
        if self.levels is not None:
            return column.scatter_to_rows(encode_levels(column, self.levels))
        if self.role == "flag":
            return column.scatter_to_rows(_encode_binary(column))
        numbers, unit = self.parse_quantities(column)
        if unit != self.unit:
            problem = f"a {unit}, but the model was fitted on {self.unit}s"
            raise column.build_error(0, problem, f"Give {self.unit}s.")
        if self.valid is not None and unit == "number":
            check_missing_codes(column, numbers, self.valid, self.observed_range)
        standardized = (numbers - self.shift) / self.scale
        return column.scatter_to_rows(
            standardized.clip(-_MAX_ABS_ENCODED_VALUE, _MAX_ABS_ENCODED_VALUE)
        )

    def parse_numbers(self, column: Column) -> np.ndarray:
        """Return each row's value as `encode_column` does, but without standardization."""
        if self.role != "number":
            return self.read_values(column)
        column = column.drop_missing_codes(self.missing)
        if not len(column.row_indices):
            return column.scatter_to_rows(np.empty(0))
        numbers, _ = self.parse_quantities(column)
        return column.scatter_to_rows(numbers)

    def parse_quantities(self, column: Column) -> tuple[np.ndarray, str]:
        """Return the observed values of a numeric `column` as unscaled numbers, and their unit."""
        if self.visits:
            return self._parse_visit_times(column), "number"
        return column.to_quantities()

    def decode_values(self, values: np.ndarray) -> Any:
        """Return the labels, numbers, dates or durations whose encoding is `values`."""
        if self.role != "number":
            levels = self.levels or ("no", "yes")
            return [levels[int(value)] for value in values]
        numbers = self.shift + self.scale * values.astype(float)
        if self.unit == "number":  # rounding removes the error of float32
            return numbers.round(5 - int(np.log10(self.scale)))
        durations = np.round(numbers * 1000).astype("timedelta64[ms]")
        return durations if self.unit == "duration" else np.datetime64(0, "ms") + durations

    def decode_times(self, encoded_times: np.ndarray) -> list:
        """Return `encoded_times` as cells of the time column, with its time zone or labels."""
        times = self.decode_values(encoded_times)
        if self.unit == "zoned date":
            return [time.replace(tzinfo=UTC) for time in times.tolist()]
        if self.visits is None:
            return list(times)
        labels, visit_times = zip(*self.visits, strict=True)
        return [labels[abs(np.subtract(visit_times, time)).argmin()] for time in times]

    def _parse_visit_times(self, column: Column) -> np.ndarray:
        """Return the time of each observed visit label in `column`."""
        labels, label_indices = column.factorization
        training_labels, training_times = zip(*self.visits or (), strict=True)
        # An unmatched label has the index −1, which selects the NaN.
        label_times = np.array([*training_times, np.nan])[match_levels(labels, training_labels)]
        if self.visit_unit is not None:
            for index in np.flatnonzero(np.isnan(label_times)):
                time = visit_labels.parse_time(labels[index], self.visit_unit)
                label_times[index] = np.nan if time is None else time
        times = label_times[label_indices]
        invalid_mask = np.isnan(times)
        if invalid_mask.any():
            problem = f"which is not like the known visits, {format_list(training_labels, 12)}"
            remedy = "Use one of those, or fit again with it."
            raise column.build_error(invalid_mask.argmax(), problem, remedy)
        return times


def reduce_by_subject(values: np.ndarray, subject: np.ndarray, reduce_fn: np.ufunc) -> np.ndarray:
    """Reduce each subject's `values` with `np.fmin` or `np.fmax`. A subject with none gets NaN."""
    result = np.full(subject.max(initial=-1) + 1, np.nan)
    reduce_fn.at(result, subject, values)
    return result


def find_varying_subjects(values: np.ndarray, subject: np.ndarray) -> np.ndarray:
    """Return a mask of the subjects that have at least two different `values`."""
    return reduce_by_subject(values, subject, np.fmin) < reduce_by_subject(values, subject, np.fmax)


def _encode_binary(column: Column) -> np.ndarray:
    labels, label_indices = column.factorization
    label_values = np.array([_BINARY_VALUES.get(normalize_label(label), -1) for label in labels])
    values = label_values[label_indices]
    if (values < 0).any():
        raise column.build_error(values.argmin(), "but bi() takes 0/1 or yes/no", "Use ca().")
    return values
