"""Comparing predictions with actual values: log densities of true values, and the outlier table."""

from collections.abc import Callable

import numpy as np

from hlvae_jax.table.encoding.outliers import select_probable_errors
from hlvae_jax.table.frames.adapters import Frame, Table
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.imputation.task import ImputationTask
from hlvae_jax.table.rules.kinds.base import ColumnArrays
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.subjects import encode_subjects


def compute_log_probs(
    task: ImputationTask,
    truth: Table,
    log_density_fn: Callable[[np.ndarray], np.ndarray],
    log_jacobian_fn: Callable[[Outcome, np.ndarray], np.ndarray],
) -> ColumnArrays:
    """Return the columns of `Prediction.log_prob`, in the outcomes' units.

    `log_density_fn` takes values v in model units, and `log_jacobian_fn` gives log dy/dv.
    """
    _check_same_rows(task, truth)
    true_values = _read_true_values(task, truth)
    modeled_outcomes = task.schema.modelled
    model_values = np.full((len(task.predicted_rows), len(modeled_outcomes)), np.nan, np.float32)
    for column_index, outcome in enumerate(modeled_outcomes):
        name = outcome.name
        if name in true_values:
            encoded = outcome.to_model(true_values[name][task.missing_rows[name]])
            model_values[task.locate_missing_cells(name), column_index] = encoded
            model_values[~task.enforcer.is_modeled(name), column_index] = np.nan
    log_densities = task.level_shifts.compute_log_densities(log_density_fn, model_values)
    supported_mask = task.main.model.likelihood.supports(model_values)

    log_probs = {}
    for name, values in true_values.items():
        outcome = task.schema[name]
        rows = task.missing_rows[name]
        # This is the result for a constant outcome. For any other, the missing rows are replaced.
        log_probs[name] = values * 0 + np.where(values == outcome.constant, 0, -np.inf)
        if outcome.is_modeled:
            cells = task.locate_missing_cells(name), modeled_outcomes.index(outcome)
            scores = log_densities[cells] - log_jacobian_fn(outcome, model_values[cells])
            unsupported_scores = model_values[cells] - np.inf  # NaN stays NaN
            log_probs[name][rows] = np.where(supported_mask[cells], scores, unsupported_scores)
        elif outcome.likelihood != "constant":
            log_probs[name][rows] = np.nan
    return log_probs


def build_outlier_table(task: ImputationTask, get_means_fn: Callable[[], ColumnArrays]) -> Frame:
    """Return the frame of `model.outliers`. `get_means_fn` is called only if there is one."""
    schema = task.schema
    table = task.table
    errors = select_probable_errors(task.panel.outliers)
    rows = np.array([error.row for error in errors], int)
    names = [schema.modelled[error.column].name for error in errors]
    prediction_indices = task.predicted_rows.searchsorted(task.panel_rows[rows])
    actual_values = []
    expected_values = []
    for name, row, prediction_index in zip(names, rows, prediction_indices, strict=True):
        actual_values.append(task.observed_values[name][row])
        expected_values.append(get_means_fn()[name][prediction_index])

    key_names = [*schema.id_columns, schema.time.name]
    columns = {name: table.take_rows(name, rows) for name in key_names}
    fields = {
        "row": rows,
        "column": np.array(names, object),
        "value": np.array(actual_values),
        "expected": np.array(expected_values),
    }
    for name, values in fields.items():
        columns[f"{name}_" if name in key_names else name] = table.build_series(values)
    return table.build_table(columns).frame


def _read_true_values(task: ImputationTask, truth: Table) -> ColumnArrays:
    """Return each outcome of `truth`, with NaN except in uncensored cells that were missing."""
    true_values = {}
    for outcome in task.schema.outcomes:
        if outcome.name in truth.column_names:
            column = truth.read_column(outcome.name)
            values = outcome.read_values(column)
            values[~np.isnan(task.observed_values[outcome.name]) | task.terminated_mask] = np.nan
            values[outcome.parse_censoring_direction(column) != 0] = np.nan
            true_values[outcome.name] = values
    if not true_values:
        raise ValueError(f"truth has none of the outcomes, {format_list(list(task.schema))}.")
    return true_values


def _check_same_rows(task: ImputationTask, truth: Table) -> None:
    """Raise unless `truth` has the table's row count, and its times and subjects if it has any."""
    table = task.table
    remedy = "Pass the same rows in the same order."
    if len(truth) != len(table):
        raise ValueError(f"truth has {len(truth)} rows, not {len(table)}. {remedy}")
    time = task.schema.time
    id_columns = task.schema.id_columns
    key_pairs = []
    if time.name in truth.column_names:
        key_pairs.append(
            [
                time.read_values(truth.read_column(time.name)),
                time.read_values(table.read_column(time.name)),
            ]
        )
    if set(id_columns) <= set(truth.column_names):
        key_pairs.append(np.split(encode_subjects(id_columns, truth, table), 2))
    for actual_keys, expected_keys in key_pairs:
        mismatches = np.flatnonzero(actual_keys != expected_keys)
        if mismatches.size:
            raise ValueError(
                f"truth has another subject or time at position {mismatches[0]}. {remedy}"
            )
