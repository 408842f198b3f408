"""A study's visit schedule, its terminal events, and the insertion of rows for absent visits."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hlvae_jax.table.encoding.future import build_time_table
from hlvae_jax.table.encoding.rows import encode_times, require_times
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.column import format_list, normalize_label
from hlvae_jax.table.frames.errors import InputWarning, Remedy
from hlvae_jax.table.rules.parse import Statement, Terminal, quote_name
from hlvae_jax.table.schema.covariate import find_varying_subjects, reduce_by_subject
from hlvae_jax.table.schema.levels import match_levels
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.schema.subjects import encode_subjects

# The minimum attendance of a scheduled visit. Fewer subjects can have equal times by coincidence.
_MIN_SUBJECT_FRACTION = 0.1
_MIN_SUBJECT_COUNT = 3
_MIN_SCHEDULED_FRACTION = 0.9  # of the rows; the others are unscheduled visits
_MAX_ADDED_CELLS = 10**9  # 8 GB in float64
_EVENT_INDICATOR_VALUES = {"0", "1", "2", "true", "false"}  # a column of only these is not a time


def detect_schedule(schema: Schema, table: Table) -> list[float] | None:
    """Return the encoded times of the scheduled visits, or None if `table` has no schedule.

    A time is scheduled if many subjects have it. A schedule has at least two such times, and they
    cover nearly all rows.
    """
    subject, time = _encode_visits(schema, table)
    unique_times, time_indices = np.unique(time, return_inverse=True)
    visit_ids = np.unique(subject * len(unique_times) + time_indices)
    subject_counts = np.bincount(visit_ids % len(unique_times))
    min_count = max(_MIN_SUBJECT_FRACTION * (subject.max() + 1), _MIN_SUBJECT_COUNT)
    scheduled_mask = subject_counts >= min_count
    if scheduled_mask.sum() > 1 and scheduled_mask[time_indices].mean() >= _MIN_SCHEDULED_FRACTION:
        return unique_times[scheduled_mask].tolist()
    return None


def compute_terminated_mask(
    schema: Schema, tables: Sequence[Table], subject: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows of the last table that follow a terminal event in the first.

    `subject` holds the subject indices of all the `tables`, concatenated.
    """
    first_table, last_table = tables[0], tables[-1]
    terminal_times = _compute_terminal_times(schema, first_table, subject[: len(first_table)])
    new_subject_count = subject.max(initial=-1) + 1 - len(terminal_times)
    terminal_times = np.pad(terminal_times, (0, new_subject_count), constant_values=np.inf)
    last_table_subject = subject[len(subject) - len(last_table) :]
    return encode_times(schema, last_table) > terminal_times[last_table_subject]


def with_terminal_event(schema: Schema, table: Table, statements: Sequence[Statement]) -> Schema:
    """Return `schema` with the terminal event of `statements`, if any, validated on `table`."""
    terminal_statements = [statement for statement in statements if statement.keyword == "terminal"]
    if not terminal_statements:
        return schema
    if len(terminal_statements) > 1:
        raise ValueError('Name one terminal event, as in terminal(status in ("dead", "moved")).')
    text, _, time_name, _, indicator_name, levels = terminal_statements[0]
    terminal = Terminal(indicator_name if levels else time_name, levels, text)
    if terminal.column in [*schema, *(covariate.name for covariate in schema.covariates)]:
        raise ValueError(
            f"The rule {text!r} reads {terminal.column!r} as it was recorded, so that column is "
            "neither imputed nor modelled. Remove it from the outcomes and the covariates."
        )
    labels, _ = table.read_column(terminal.column).factorization
    if not levels and set(map(normalize_label, labels)) <= _EVENT_INDICATOR_VALUES:
        example_value = max(map(str, labels), default=1)
        raise ValueError(
            f"The rule {text!r} takes a time, but the column holds {format_list(labels)}. Name the "
            f"value that marks the event, as in terminal({quote_name(time_name)} == "
            f"{example_value})."
        )
    if levels and (match_levels(labels, levels) < 0).all():
        raise ValueError(
            f"The rule {text!r} matches no row: {terminal.column!r} holds {format_list(labels)}. "
            "Correct it."
        )
    schema = replace(schema, terminal=terminal)
    subject, _ = _encode_visits(schema, table)
    _compute_terminal_times(schema, table, subject)  # raises if the event column is invalid
    return schema


def find_absent_visits(schema: Schema, table: Table) -> np.ndarray:
    """Return a mask, shaped (subjects, scheduled times), of the possible visits without a row."""
    if schema.schedule is None or not len(table):
        return np.zeros((0, 0), bool)
    return _compute_absent_mask(schema, table, np.array(schema.schedule))


def warn_of_absent_visits(schema: Schema, table: Table) -> None:
    """Warn if scheduled visits have no row in `table`, because draws impute only existing rows."""
    absent_mask = find_absent_visits(schema, table)
    if absent_mask.any():
        subject_count = absent_mask.any(1).sum()
        problem = (
            f"{subject_count:,} subjects have no row for {absent_mask.sum():,} scheduled visits "
            f"in column {schema.time.name!r}. Those are not drawn, so an analysis of these draws "
            "excludes the dropouts."
        )
        warnings.warn(InputWarning(problem, Remedy.ADD_VISITS), stacklevel=4)


def add_absent_visits(
    schema: Schema, table: Table, times: Any
) -> tuple[Table, dict[Any, np.ndarray]]:
    """Add a row to `table` for each absent visit at `times`, or at the scheduled times if None.

    Returns
    -------
    The extended table, sorted by the subjects' order of appearance and by time; and for each
    column, the row of `table` that each cell is copied from, or −1.
    """
    time_name = schema.time.name
    subject, time = _encode_visits(schema, table)
    time_table, visit_times = _parse_visit_times(schema, table, times)
    visit_times, time_table_rows = np.unique(visit_times, return_index=True)
    if (subject.max() + 1) * len(visit_times) * len(table.column_names) > _MAX_ADDED_CELLS:
        raise ValueError(f"{len(visit_times):,} times for each subject are too many. List fewer.")
    added_subject, added_visit = np.nonzero(_compute_absent_mask(schema, table, visit_times))

    # For each added row, find an existing row with its time, or −1, and one with its subject.
    unique_times, first_time_rows, time_indices, _ = np.unique_all(time)
    match_indices = unique_times.searchsorted(visit_times).clip(max=len(unique_times) - 1)
    has_match = unique_times[match_indices] == visit_times
    same_time_rows = np.where(has_match, first_time_rows[match_indices], -1)[added_visit]
    first_subject_rows = np.unique(subject, return_index=True)[1]

    extended_time = np.r_[time, visit_times[added_visit]]
    extended_subject = np.r_[subject, added_subject]
    order = np.lexsort((extended_time, first_subject_rows[extended_subject]))
    existing_rows = np.arange(len(table))
    source_rows = {}
    for name in table.column_names:
        if name in schema.id_columns:
            copied_rows = first_subject_rows[added_subject]
        elif name in schema:  # an outcome
            copied_rows = np.full(len(added_subject), -1)
        else:
            subject_rows, is_function_of_time = _find_source_rows(
                schema, table, name, subject, time_indices
            )
            if is_function_of_time or name == time_name:
                copied_rows = same_time_rows
            else:
                copied_rows = subject_rows[added_subject]
        source_rows[name] = np.r_[existing_rows, copied_rows][order]
    columns = {name: table.take_rows(name, rows) for name, rows in source_rows.items()}

    is_new_time = same_time_rows < 0
    if is_new_time.any():
        all_times = table.concatenate_series([table.frame[time_name], time_table.frame[time_name]])
        new_time_rows = len(table) + time_table_rows[added_visit]
        time_rows = np.r_[existing_rows, np.where(is_new_time, new_time_rows, same_time_rows)]
        columns[time_name] = table.build_table({time_name: all_times}).take_rows(
            time_name, time_rows[order]
        )
    return table.build_table(columns), source_rows


def _encode_visits(schema: Schema, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's subject index and encoded time."""
    require_times(schema, table)
    subject = encode_subjects(schema.id_columns, table).astype(np.int64)
    return subject, encode_times(schema, table)


def _parse_visit_times(schema: Schema, table: Table, times: Any) -> tuple[Table, np.ndarray]:
    """Return `times`, or the scheduled times if it is None, as a table and as encoded values."""
    time_name = schema.time.name
    if times is not None:
        time_table = build_time_table(table, time_name, times)
        return time_table, encode_times(schema, time_table)
    if schema.schedule is None:
        raise ValueError(
            f"The subjects had no common times in column {time_name!r} when the model was fitted, "
            "so it has no schedule. List the times at which each subject is to have a row."
        )
    scheduled_times = np.array(schema.schedule)
    return build_time_table(
        table, time_name, schema.time.decode_times(scheduled_times)
    ), scheduled_times


def _compute_absent_mask(schema: Schema, table: Table, visit_times: np.ndarray) -> np.ndarray:
    """Return a mask, shaped (subjects, times), of the absent visits at the sorted `visit_times`.

    A visit after the subject's terminal event is not absent.
    """
    subject, time = _encode_visits(schema, table)
    absent_mask = visit_times <= _compute_terminal_times(schema, table, subject)[:, None]
    is_visit = np.isin(time, visit_times)
    absent_mask[subject[is_visit], visit_times.searchsorted(time[is_visit])] = False
    return absent_mask


def _compute_terminal_times(schema: Schema, table: Table, subject: np.ndarray) -> np.ndarray:
    """Return the encoded time of each subject's terminal event, or infinity if it has none.

    The time is never earlier than the subject's last observed outcome.
    """
    if schema.terminal is None or not len(table):
        return np.full(subject.max(initial=-1) + 1, np.inf)
    time = encode_times(schema, table)
    event_column = table.read_column(schema.terminal.column)
    if schema.terminal.levels is None:
        event_times = schema.time.read_values(event_column)
    else:
        labels, label_indices = event_column.factorization
        level_indices = match_levels(labels, schema.terminal.levels)[label_indices]
        is_event = event_column.scatter_to_rows(level_indices) >= 0
        event_times = np.where(is_event, time, np.nan)
    attended_mask = np.any(
        [
            ~np.isnan(outcome.read_values(table.read_column(outcome.name)))
            for outcome in schema.outcomes
        ],
        axis=0,
    )
    last_observed_times = reduce_by_subject(
        np.where(attended_mask, time, -np.inf), subject, np.fmax
    )
    first_event_times = reduce_by_subject(event_times, subject, np.fmin)
    return np.nan_to_num(np.maximum(first_event_times, last_observed_times), nan=np.inf)


def _find_source_rows(
    schema: Schema, table: Table, name: Any, subject: np.ndarray, time_indices: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Determine where an added visit copies the column `name` from.

    Returns
    -------
    For each subject, a row with its value if the column is constant within subjects, or −1; and
    whether the column is instead a function of time.
    """
    values, is_constant_covariate = _encode_column(schema, table, name)
    missing_mask = np.isnan(values)
    is_complete = not missing_mask.any()
    can_be_constant = is_complete if is_constant_covariate is None else is_constant_covariate
    if can_be_constant and not find_varying_subjects(values, subject).any():
        observed_rows = np.where(missing_mask, np.nan, np.arange(len(table)))
        first_observed_rows = reduce_by_subject(observed_rows, subject, np.fmin)
        return np.nan_to_num(first_observed_rows, nan=-1).astype(int), False
    has_repeated_times = time_indices.max() + 1 < len(table)
    is_function_of_time = (
        is_complete and has_repeated_times and not find_varying_subjects(values, time_indices).any()
    )
    return np.full(subject.max() + 1, -1), is_function_of_time


def _encode_column(schema: Schema, table: Table, name: Any) -> tuple[np.ndarray, bool | None]:
    """Return the column `name` as numbers, and whether it was constant within training subjects.

    The second result is None if the column is not a covariate.
    """
    for covariate in schema.covariates:
        if covariate.name == name:
            return covariate.read_values(table.read_column(name)), not covariate.is_time_varying
    try:
        column = table.read_column(name)
        _, label_indices = column.factorization
        return column.scatter_to_rows(label_indices), None
    except ValueError, TypeError:  # a column that the model does not read can have any type
        return np.full(len(table), np.nan), None
