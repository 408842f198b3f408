"""Inference of a `Covariate` from its declaration and its training values."""

from dataclasses import replace
from typing import Any

import numpy as np

from hlvae_jax.table.frames import visit_labels
from hlvae_jax.table.frames.column import Column, to_label
from hlvae_jax.table.frames.errors import InputError, Remedy
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.covariate import Covariate, Role, find_varying_subjects
from hlvae_jax.table.schema.inference import column_kinds
from hlvae_jax.table.schema.inference.levels import infer_levels
from hlvae_jax.table.screening.missing_codes import check_missing_codes, check_scale_codes

_MIN_YEAR = 1900  # times above this may be calendar years


def infer_role(column: Column, kind: kinds.Kind | None) -> Role:
    """Return the role of a covariate when no formula specifies it."""
    if kind is not None:
        return "label" if isinstance(kind, kinds.Categorical) else "number"
    column = column.drop_missing_codes(())
    return "number" if column.is_temporal or column_kinds.is_numeric_column(column) else "label"


def infer_covariate(
    column: Column, kind: kinds.Kind | None, role: Role, subject: np.ndarray, *, is_time: bool
) -> Covariate:
    """Return the description of the training `column`, given its declared `kind`, if any."""
    missing_codes = list(map(to_label, kind.missing)) if kind else []
    valid_values = None if is_time else list(map(float, kind.valid if kind else ()))
    covariate = Covariate(column.name, role, missing=missing_codes, valid=valid_values)
    column = column.drop_missing_codes(missing_codes)
    if not len(column.row_indices):
        problem = f"The covariate {column.name!r} has no values."
        raise InputError(problem, Remedy.EXCLUDE_COLUMN, column=column.name)
    if role == "label":
        categorical = kinds.Categorical(getattr(kind, "levels", None), missing=missing_codes)
        levels = infer_levels(column, categorical, include_unused=False)
        covariate = replace(covariate, levels=levels)
    elif role == "number":
        covariate = _fit_numeric_covariate(covariate, column, subject, is_time=is_time)
    is_time_varying = find_varying_subjects(covariate.read_values(column), subject).any()
    return replace(covariate, is_time_varying=bool(is_time_varying))


def with_scaling[T: Any](
    description: T, shift: float, scale: float, sorted_values: np.ndarray
) -> T:
    """Return a covariate or an outcome with `shift`, `scale` and the range of `sorted_values`."""
    observed_range = sorted_values[[0, -1]].tolist()
    return replace(
        description, shift=float(shift), scale=float(scale), observed_range=observed_range
    )


def _fit_numeric_covariate(
    covariate: Covariate, column: Column, subject: np.ndarray, *, is_time: bool
) -> Covariate:
    """Return `covariate` with the unit, the mean and the standard deviation of `column`."""
    if is_time and not column.is_temporal and parse_number(to_label(column.values[0])) is None:
        covariate = _infer_visit_times(covariate, column)
    numbers, unit = covariate.parse_quantities(column)
    if is_time and unit == "number" and not covariate.visits and (numbers > _MIN_YEAR).all():
        _reject_year_month_numbers(column)
    if covariate.valid is not None and unit == "number":
        check_missing_codes(column, numbers, covariate.valid)
        check_scale_codes(column, numbers, subject, covariate.valid)
    numbers = np.sort(numbers)
    scale = numbers.std() if numbers[0] < numbers[-1] else 1.0
    return with_scaling(replace(covariate, unit=unit), numbers.mean(), scale, numbers)


def _infer_visit_times(time_covariate: Covariate, column: Column) -> Covariate:
    """Parse a time from each visit label. If that fails, space ordered labels evenly."""
    is_ordered = column.categories is not None and (column.is_ordered or column.is_enumerated)
    labels = list(map(to_label, column.categories or ())) if is_ordered else column.factorization[0]
    unit = visit_labels.find_shortest_unit(labels)
    times = np.array([visit_labels.parse_time(label, unit) for label in labels], float)
    if not np.isnan(times).any() and (not is_ordered or (np.diff(times) > 0).all()):
        # Two labels with the same time, such as "Baseline" and "Day 0", are one visit.
        visits = [[label, time] for label, time in zip(labels, times.tolist(), strict=True)]
        visits.sort(key=lambda visit: (visit[1], str(visit[0])))
        return replace(time_covariate, visits=visits, visit_unit=unit)
    if is_ordered:
        visits = [[label, float(index)] for index, label in enumerate(labels)]
        return replace(time_covariate, visits=visits)
    _, label_indices = column.factorization
    problem = "but time must be numbers, dates, durations or labels with an unambiguous order"
    raise column.build_error(np.isnan(times)[label_indices].argmax(), problem, Remedy.DATES)


def _reject_year_month_numbers(column: Column) -> None:
    """Raise at times such as 2020.10, because as a number October equals January, 2020.1."""
    texts = [str(label).strip() for label in column.factorization[0]]
    has_month_suffix = any(text.endswith((".11", ".12", ".01")) for text in texts)
    if has_month_suffix and column_kinds.is_year_month(texts):
        raise column.build_error(0, "which looks like a year and a month", Remedy.MONTHS)
