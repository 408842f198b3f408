"""A column of either frame library as NumPy arrays, and the conversion of its values."""

import datetime as dt
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from hlvae_jax.table.frames.errors import InputError, Remedy
from hlvae_jax.table.frames.numerals import parse_number, split_censoring_code

Label = str | int | float | bool

_MAX_MESSAGE_ITEMS = 8


@dataclass(frozen=True, eq=False)
class Column:
    """The observed values of one column, and the rows that hold them."""

    name: Any
    values: np.ndarray
    row_indices: np.ndarray  # the row index of each of `values`
    row_labels: Sequence[Any]  # the user's label for each row of the frame
    categories: list[Any] | None = None  # of a categorical dtype
    is_ordered: bool = False  # whether the dtype declares `categories` to be ordered
    is_enumerated: bool = False  # whether the user listed `categories`, possibly in their order
    has_time_zone: bool = False  # if true, `values` are in UTC

    def __post_init__(self) -> None:
        if self.values.ndim > 1:
            problem = f"Column {self.name!r} holds several values per cell."
            raise InputError(problem, Remedy.EXCLUDE_COLUMN, column=self.name)

    def __len__(self) -> int:
        return len(self.row_labels)

    @property
    def is_numeric(self) -> bool:
        """Whether the dtype is an integer or a float, and is not categorical."""
        return self.values.dtype.kind in "iuf" and self.categories is None

    @property
    def is_temporal(self) -> bool:
        """Whether the values are dates, durations or ISO 8601 strings, judged by the first."""
        if self.values.dtype != object or not len(self.values):
            return self.values.dtype.kind in "mM"
        first_value = self.values[0]
        if isinstance(first_value, dt.timedelta):
            return True
        return _parse_iso_date(to_label(first_value)) is not None

    @cached_property
    def factorization(self) -> tuple[list[Label], np.ndarray]:
        """The distinct labels, and for each of `values` the index of its label."""
        if self.values.dtype.kind in "biuf":
            labels, label_indices = np.unique(self.values, return_inverse=True)
            if labels.dtype == np.float32:  # through text, to give 0.1 and not 0.10000000149
                labels = labels.astype(str).astype(float)
            return labels.tolist(), label_indices
        index_by_value: dict[Any, int] = {}
        try:
            indices = [
                index_by_value.setdefault(value, len(index_by_value)) for value in self.values
            ]
        except TypeError:  # an unhashable value, such as a list
            raise self.build_error(
                0, "but a cell must hold one value", Remedy.EXCLUDE_COLUMN
            ) from None
        return list(map(to_label, index_by_value)), np.array(indices, int)

    def drop_missing_codes(self, codes: Iterable[Any]) -> Column:
        """Return the column without its blank strings and the missing-value `codes`."""
        if self.values.dtype.kind in "mM":
            return self
        code_keys = {"", *map(normalize_label, codes)}
        if self.is_numeric:
            numbers = [number for number in map(parse_number, code_keys) if number is not None]
            # In the column's float precision, so that a float32 value equals its code.
            numeric_codes = np.array(numbers, np.result_type(self.values, 0.5))
            missing_mask = np.isin(self.values, numeric_codes)
        else:
            labels, label_indices = self.factorization
            is_code = np.array([normalize_label(label) in code_keys for label in labels], bool)
            missing_mask = is_code[label_indices]
        if not missing_mask.any():
            return self
        return replace(
            self, values=self.values[~missing_mask], row_indices=self.row_indices[~missing_mask]
        )

    def split_censoring(self) -> tuple[Column, np.ndarray]:
        """Return the column with 0.5 in place of a value such as "<0.5", and the censoring codes.

        A value's censoring code is -2 for <, -1 for ≤, 1 for ≥, 2 for >, and otherwise 0.
        """
        if self.values.dtype.kind not in "OU":
            return self, np.zeros(len(self.values), np.int8)
        labels, label_indices = self.factorization
        label_codes = np.zeros(len(labels), np.int8)
        label_limits = np.full(len(labels), np.nan)
        for label_index, label in enumerate(labels):
            code, limit_text = split_censoring_code(label)
            limit = parse_number(limit_text) if code else None
            if limit is not None:
                label_codes[label_index] = code
                label_limits[label_index] = limit
        censoring_codes = label_codes[label_indices]
        if not censoring_codes.any():
            return self, censoring_codes
        limits = label_limits[label_indices].astype(object)
        values = np.where(censoring_codes, limits, self.values)
        return replace(self, values=values), censoring_codes

    def to_numbers(self) -> np.ndarray:
        """Return the values as float64. Raise InputError if one is not a finite number."""
        if self.values.dtype.kind in "biuf":
            numbers = self.values.astype(float)
        else:
            labels, label_indices = self.factorization
            numbers = np.array(list(map(parse_number, labels)), float)[label_indices]
        invalid_indices = np.flatnonzero(~np.isfinite(numbers))
        if invalid_indices.size:
            problem = (
                "which is not a finite number "
                f"({len(invalid_indices)} of {len(numbers)} values are not)"
            )
            raise self.build_error(invalid_indices[0], problem, Remedy.RECODE)
        return numbers

    def to_quantities(self) -> tuple[np.ndarray, str]:
        """Return the values as float64, and their unit.

        The unit is "number"; "duration", in seconds; or "date" or "zoned date", in seconds since
        the Unix epoch.
        """
        values = self.values
        if values.dtype == object and len(values):
            if isinstance(values[0], dt.timedelta):
                values = values.astype("timedelta64[us]")
            elif self.is_temporal:
                values = self._parse_iso_dates()
        one_second = np.timedelta64(1, "s")
        if values.dtype.kind == "M":
            seconds = (values - np.datetime64(0, "s")) / one_second
            return seconds, "zoned date" if self.has_time_zone else "date"
        if values.dtype.kind == "m":
            return values / one_second, "duration"
        return self.to_numbers(), "number"

    def _parse_iso_dates(self) -> np.ndarray:
        labels, label_indices = self.factorization
        dates = np.array(list(map(_parse_iso_date, labels)), "datetime64[us]")[label_indices]
        invalid_indices = np.flatnonzero(np.isnat(dates))
        if invalid_indices.size:
            problem = "which is not an ISO date"
            raise self.build_error(invalid_indices[0], problem, "Write it as 2024-01-31.")
        return dates

    def scatter_to_rows(self, values: np.ndarray) -> np.ndarray:
        """Return one float per row of the frame: `values` in the observed rows, NaN elsewhere."""
        row_values = np.full(len(self), np.nan)
        row_values[self.row_indices] = values
        return row_values

    def get_subject_indices(self, subject: np.ndarray) -> np.ndarray:
        """Return the subject index of each value, given that of each row in `subject`.

        If the frame is a single series, each row counts as a separate subject.
        """
        return subject[self.row_indices].astype(np.int64) if subject.any() else self.row_indices

    def require_complete(self, role: str) -> None:
        """Raise ValueError if a value is missing. The message calls the column by its `role`."""
        missing_indices = np.setdiff1d(np.arange(len(self)), self.row_indices, assume_unique=True)
        if missing_indices.size:
            # One more than the message shows, so that the list ends in an ellipsis.
            row_labels = [self.row_labels[row] for row in missing_indices[: _MAX_MESSAGE_ITEMS + 1]]
            raise ValueError(
                f"The {role} column {self.name!r} is empty in {len(missing_indices)} of "
                f"{len(self)} rows: {format_list(row_labels)}. Complete or drop these rows."
            )

    def build_error(
        self, position: int | np.integer, problem: str, remedy: str, **fields: Any
    ) -> InputError:
        """Return an error about `values[position]` that names the column, the row and the value."""
        value = to_label(self.values[position])
        row_label = to_label(self.row_labels[self.row_indices[position]])
        problem = f"Column {self.name!r} holds {value!r} in row {row_label!r}, {problem}."
        return InputError(problem, remedy, column=self.name, row=row_label, value=value, **fields)


def to_label(value: Any) -> Label:
    """Return `value` as a str, int, float or bool, which JSON can serialize."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if isinstance(value, Decimal):
        is_integer = value.is_finite() and value == int(value)
        return int(value) if is_integer else float(value)
    return value if type(value) in (str, int, float, bool) else str(value)


def normalize_label(value: Any) -> str:
    """Return a key for comparing `value` regardless of case, spacing and Unicode width.

    The forms of one integer, such as 7, 7.0 and "07", have the same key. Codes such as "250.1" and
    "250.10" do not.
    """
    folded_text = unicodedata.normalize("NFKC", str(to_label(value))).casefold()
    text = " ".join(folded_text.split())
    integer_match = re.fullmatch(r"([+-]?\d{1,30})(\.0*)?", text)
    return str(int(integer_match[1])) if integer_match else text


def format_list(values: Sequence[Any], max_count: int = _MAX_MESSAGE_ITEMS) -> str:
    """Return the first `max_count` of `values` for a message, with "..." if there are more."""
    text = ", ".join(repr(to_label(value)) for value in values[:max_count])
    return f"{text}, ..." if len(values) > max_count else text


def _parse_iso_date(label: Label) -> dt.datetime | None:
    """Return the date in `label`, in UTC if it has a time zone, or None if it is not a date."""
    if not isinstance(label, str) or parse_number(label) is not None:
        return None
    try:
        date = dt.datetime.fromisoformat(label.strip())
    except ValueError:
        return None
    return date.astimezone(dt.UTC).replace(tzinfo=None) if date.tzinfo else date
