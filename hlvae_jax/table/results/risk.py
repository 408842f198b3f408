"""The probability that a subject has crossed a threshold by each time, from joint draws."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hlvae_jax.table.frames.column import format_list, to_label
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.imputation.task import ImputationTask
from hlvae_jax.table.rules.kinds.base import ColumnArrays
from hlvae_jax.table.schema.levels import match_levels
from hlvae_jax.table.schema.outcome import Outcome

EventFn = Callable[[np.ndarray], np.ndarray]  # whether each value of the outcome is an event


def parse_event(outcome: Outcome, *, below: Any, above: Any, level: Any) -> EventFn:
    """Return the event that the one argument which is not None defines."""
    arguments = [value for value in (below, above, level) if value is not None]
    if len(arguments) != 1:
        raise ValueError("Pass one of below=, above= and level=.")
    (value,) = arguments
    is_level_list = isinstance(level, list | tuple | set)
    labels = list(map(to_label, value if is_level_list else [value]))
    thresholds = _encode_labels(outcome, labels, is_level=level is not None)
    if np.isnan(thresholds).any():
        valid_values = format_list(outcome.levels, 20) if outcome.levels else "numbers"
        raise ValueError(f"{outcome.name!r} holds {valid_values}, not {value!r}.")

    if below is not None:
        return lambda values: values < thresholds[0]
    if above is not None:
        return lambda values: values > thresholds[0]
    if outcome.kind == "categorical" or is_level_list:
        return lambda values: np.isin(values, thresholds)
    return lambda values: values >= thresholds[0]  # a higher level has reached it too


def _encode_labels(outcome: Outcome, labels: list[Any], *, is_level: bool) -> np.ndarray:
    """Return `labels` as numbers or level indices, with NaN for an invalid label."""
    numbers = np.array(list(map(parse_number, labels)), float)
    if not outcome.levels:
        if is_level and not outcome.is_integer:
            raise ValueError(f"{outcome.name!r} holds measurements. Pass below= or above=.")
        return numbers
    if not is_level and outcome.first_level is not None:
        return numbers - outcome.first_level
    if not is_level and outcome.kind == "categorical":
        raise ValueError(f"The levels of {outcome.name!r} have no order. Pass level=.")
    level_indices = match_levels(labels, outcome.levels)
    return np.where(level_indices < 0, np.nan, level_indices)


def estimate_risks(
    task: ImputationTask,
    name: Any,
    event_fn: EventFn,
    draws: Iterable[ColumnArrays],
    *,
    history: bool,
) -> np.ndarray:
    """Return for each row of the last table the fraction of `draws` with an event up to that row.

    With `history`, the observed values of the first table count too.
    """
    subject = task.panel.data.subject
    observed_event_mask = np.zeros(len(subject), bool)
    if history:
        history_table = task.tables[0]
        history_rows = task.panel.sorted_indices[: len(history_table)]
        history_values = task.schema[name].read_values(history_table.read_column(name))
        observed_event_mask[history_rows] = event_fn(history_values)

    first_rows = subject.searchsorted(subject)
    has_had_event = []
    for draw in draws:
        values = task.observed_values[name].copy()
        values[task.missing_rows[name]] = task.select_cells(draw)[name]
        event_mask = observed_event_mask.copy()
        event_mask[task.panel_rows[event_fn(values)]] = True
        event_counts = event_mask.cumsum()
        counts_before_subject = (event_counts - event_mask)[first_rows]
        has_had_event.append((event_counts > counts_before_subject)[task.panel_rows])
    return np.where(task.terminated_mask, np.nan, np.mean(has_had_event, axis=0))
