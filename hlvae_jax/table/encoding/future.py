"""The construction of the rows that a forecast predicts."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from hlvae_jax.table.encoding.panel import find_first_equal_rows
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.errors import InputError, Remedy
from hlvae_jax.table.schema.covariate import find_varying_subjects, reduce_by_subject
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.schema.subjects import encode_subjects


def build_time_table(history: Table, time_name: Any, times: Any) -> Table:
    """Return one time or several as a table, with the type of the column `history[time_name]`."""
    if hasattr(times, "columns"):
        raise TypeError("times is a list of times. Pass a frame of new rows as future=frame.")
    is_collection = isinstance(times, Iterable) and not isinstance(times, str)
    times = list(times) if is_collection else [times]
    if not times or not len(history):
        raise ValueError("Pass at least one time, and a frame with at least one row.")
    history.require_column(time_name)
    return history.build_table({time_name: history.build_time_column(time_name, times)})


def build_forecast_rows(schema: Schema, history: Table, times: Any) -> Table:
    """Return a row for each subject of `history`, in order of appearance, at each of `times`."""
    time_name = schema.time.name
    time_table = build_time_table(history, time_name, times)
    subject = encode_subjects(schema.id_columns, history)
    first_rows = np.sort(np.unique(subject, return_index=True)[1])
    subject_rows = first_rows.repeat(len(time_table))
    time_rows = np.tile(range(len(time_table)), len(first_rows))
    columns = {name: history.take_rows(name, subject_rows) for name in schema.id_columns}
    columns[time_name] = time_table.take_rows(time_name, time_rows)
    return history.build_table(columns)


def complete_from_history(
    schema: Schema, history: Table, future: Table
) -> tuple[Table, np.ndarray]:
    """Add the covariates and outcomes of `history` to `future`.

    A row of `future` matches one of `history` if their subject, time and covariates are equal. It
    then gets the observed outcomes. The outcomes of all other rows are missing, so that the targets
    of a back-test cannot leak into its forecast.

    Returns
    -------
    The extended table, and for each of its rows the index of the match in `history`, or −1.
    """
    if type(future) is not type(history):
        raise TypeError("frame and future must both be pandas frames, or both be polars frames.")
    future.read_column(schema.time.name)  # raises if the column is absent or unreadable
    subject = encode_subjects(schema.id_columns, history, future)
    history_subject, future_subject = np.split(subject, [len(history)])
    columns = {}
    for covariate in schema.covariates:
        name = covariate.name
        if name in future.column_names:
            continue
        values = covariate.read_values(history.read_column(name))
        if covariate.is_time_varying or (
            len(history) and find_varying_subjects(values, history_subject).any()
        ):
            problem = f"The covariate {name!r} varies in time, so its future is not known."
            raise InputError(problem, Remedy.FUTURE, column=name)
        observed_rows = np.flatnonzero(~np.isnan(values))
        source_rows = np.full(len(subject), -1)  # indexed by subject
        source_rows[history_subject[observed_rows]] = observed_rows
        columns[name] = history.take_rows(name, source_rows[future_subject])
    matching_rows = _find_matching_rows(schema, subject, history, future)
    for outcome in schema.outcomes:
        history.require_column(outcome.name)
        columns[outcome.name] = history.take_rows(outcome.name, matching_rows)
    return type(future)(future.assign_columns(columns)), matching_rows


def _find_matching_rows(
    schema: Schema, subject: np.ndarray, history: Table, future: Table
) -> np.ndarray:
    """Return for each row of `future` the index of its match in `history`, or −1.

    `subject` holds the subject indices of both tables, concatenated.
    """
    if not len(subject):
        return np.empty(0, int)
    key_columns = [subject]
    for covariate in schema.covariates:
        if covariate.name not in future.column_names:
            continue
        values = np.concatenate(
            [
                covariate.read_values(table.read_column(covariate.name))
                for table in (history, future)
            ]
        )
        if not covariate.is_time_varying:  # the subject's other rows determine its missing values
            subject_values = reduce_by_subject(values, subject, np.fmax)
            values = np.where(np.isnan(values), subject_values[subject], values)
        key_columns.append(values)
    first_equal_rows = find_first_equal_rows(np.column_stack(key_columns))[len(history) :]
    return np.where(first_equal_rows < len(history), first_equal_rows, -1)
