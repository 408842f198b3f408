"""Checks for training columns that cannot be modeled, or whose meaning is ambiguous."""

import numpy as np

from hlvae_jax.table.frames.column import Column
from hlvae_jax.table.frames.errors import Remedy
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.covariate import Covariate, find_varying_subjects
from hlvae_jax.table.schema.inference import column_kinds
from hlvae_jax.table.schema.inference.levels import reject_free_text
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.screening import passthrough
from hlvae_jax.table.screening.missing_codes import TIME_CODES
from hlvae_jax.table.screening.times import check_distant_times

_MAX_CODE_LEVELS = 12  # a column with more levels seldom holds category codes


def classify_passthrough(
    column: Column, kind: kinds.Kind | None, subject: np.ndarray
) -> str | None:
    """Return the key of `PASSTHROUGH` that describes `column`, or None if it can be modeled.

    A declared `kind` rules out free text and record numbers, but not a tick box.
    """
    column = column.drop_missing_codes(kind.missing if kind else ())
    if not len(column.row_indices) or column.is_temporal:
        return None
    is_undeclared = kind is None and not column.is_ordered
    if is_undeclared and column_kinds.is_numeric_column(column):
        is_parsable = column.is_numeric or None not in map(parse_number, column.factorization[0])
        if is_parsable and passthrough.is_record_number(column, subject):
            return "record number"
    elif is_undeclared and (
        passthrough.is_identifying_text(column, subject) or passthrough.has_remarks(column, subject)
    ):
        return "free text"
    return "tick box" if passthrough.is_checkbox(column, subject) else None


def check_covariate(
    covariate: Covariate,
    column: Column,
    kind: kinds.Kind | None,
    subject: np.ndarray,
    *,
    is_imputed: bool,
) -> None:
    """Raise if the levels identify people, or if the blanks of a tick box would be imputed."""
    content_type = classify_passthrough(column, kind, subject)
    observed = column.drop_missing_codes(covariate.missing)
    # A covariate is expected to have categories, so a long, rare label alone is not rejected.
    if content_type == "free text" and covariate.levels:
        reject_free_text(observed, subject)
    if content_type != "tick box" or not is_imputed or covariate.role == "flag":
        return
    subject_count = subject.max() + 1
    is_in_all_subjects = len(np.unique(subject[observed.row_indices])) == subject_count
    if subject_count == 1 or not is_in_all_subjects:
        problem = (
            f"and is blank in {len(column) - len(observed.row_indices):,} rows, like a tick box"
        )
        raise observed.build_error(0, problem, Remedy.REPLACE_BLANKS)


def reject_outlying_times(
    time_covariate: Covariate, column: Column, kind: kinds.Kind | None
) -> None:
    """Raise at a time far from the others, unless `kind` declares it as valid."""
    times = time_covariate.parse_numbers(column)
    valid_values = np.array(kind.valid if kind else (), object)
    valid_count = len(valid_values)
    valid_column = Column(column.name, valid_values, np.arange(valid_count), range(valid_count))
    valid_times = time_covariate.parse_numbers(valid_column)
    code_mask = np.isin(times, TIME_CODES)
    regular_times = times if code_mask.all() else times[~code_mask]
    # Each tail is tested outward from the quartiles, which errors in the other tail do not move.
    quartiles = np.quantile(regular_times, [0.25, 0.75], method="nearest")
    accepted_times = np.r_[quartiles, valid_times]
    accepted_range = accepted_times.min(), accepted_times.max()
    check_distant_times(column, times, accepted_range, is_date=time_covariate.is_date)


def reject_ambiguous_padding(
    description: Covariate | Outcome, column: Column, subject: np.ndarray
) -> None:
    """Raise if zero-padded levels may be measurements, such as a blood pressure of 097.

    They are accepted as category codes if they meet two of three criteria: there are few levels,
    the numbering starts at 0 or 1, and the value is constant within subjects.
    """
    texts = [str(level).strip() for level in description.levels or ()]
    is_padded_integer = column_kinds.is_padded(texts) and "".join(texts).isdecimal()
    if column.categories is not None or not is_padded_integer:
        return
    criteria = [
        len(texts) <= _MAX_CODE_LEVELS,
        min(map(int, texts)) <= 1,
        not find_varying_subjects(description.read_values(column), subject).any(),
    ]
    if criteria.count(True) < 2:
        first_padded_index = next(
            index for index, value in enumerate(column.values) if str(value).strip().startswith("0")
        )
        problem = "which may be a measurement or a code"
        raise column.build_error(first_padded_index, problem, Remedy.DECLARE_KIND)
