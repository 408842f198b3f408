"""Intercurrent events: the rows that follow each subject's event, and its imputation strategy."""

from enum import IntEnum
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from hlvae_jax.table.frames.adapters import Frame, Table, wrap_frame
from hlvae_jax.table.frames.column import format_list, normalize_label
from hlvae_jax.table.imputation.task import ImputationTask
from hlvae_jax.table.schema.covariate import reduce_by_subject
from hlvae_jax.table.schema.subjects import encode_subjects


class Strategy(IntEnum):
    """How a subject's outcomes are imputed after its event. Users pass the name in lower case."""

    MISSING_AT_RANDOM = 0
    JUMP_TO_REFERENCE = 1
    COPY_REFERENCE = 2
    COPY_INCREMENTS = 3


_STRATEGY_NAMES = [strategy.name.lower() for strategy in Strategy]
_SPELLINGS = dict(zip(_STRATEGY_NAMES, Strategy, strict=True)) | {
    "mar": Strategy.MISSING_AT_RANDOM,
    "jr": Strategy.JUMP_TO_REFERENCE,
    "j2r": Strategy.JUMP_TO_REFERENCE,
    "cr": Strategy.COPY_REFERENCE,
    "cir": Strategy.COPY_INCREMENTS,
}
_INVALID_STRATEGY = -1


def find_post_event_rows(
    task: ImputationTask, events: Frame | None, strategy: str | None
) -> tuple[Bool[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
    """Return for each row of the panel whether it follows an event, and its subject's `Strategy`.

    Without `events`, the event is dropout. A subject that `events` does not list has none.
    """
    default_strategy = _parse_strategy(strategy) if strategy else Strategy.JUMP_TO_REFERENCE
    if default_strategy == _INVALID_STRATEGY:
        raise ValueError(
            f"strategy must be one of {format_list(_STRATEGY_NAMES)}, not {strategy!r}."
        )
    data = task.panel.data
    time = data.covariates[:, 0]
    if events is None:
        observed_times = np.where(np.isnan(data.values).all(1), -np.inf, time)
        last_observed_time = reduce_by_subject(observed_times, data.subject, np.fmax)[data.subject]
        return time > last_observed_time, np.full(len(time), default_strategy)

    table = wrap_frame(events)
    codes = encode_subjects(task.schema.id_columns, *task.tables, table)
    frame_subjects, event_subjects = np.split(codes, [len(task.panel.sorted_indices)])
    time_column = table.read_column(task.schema.time.name).drop_missing_codes(())
    time_column.require_complete("time")
    _check_subjects(task, table, frame_subjects, event_subjects)

    subject_count = data.subject.max() + 1
    strategies = np.full(subject_count, Strategy.MISSING_AT_RANDOM)
    strategies[event_subjects] = _read_strategies(table, default_strategy)
    event_times = np.full(subject_count, np.inf, np.float32)
    event_times[event_subjects] = task.schema.time.read_values(time_column)
    return time >= event_times[data.subject], strategies[data.subject]


def _check_subjects(
    task: ImputationTask, events: Table, frame_subjects: np.ndarray, event_subjects: np.ndarray
) -> None:
    """Raise if `events` lists a subject twice, or one that the frame lacks."""
    unknown_mask = ~np.isin(event_subjects, frame_subjects)
    _, first_rows = np.unique(event_subjects, return_index=True)
    duplicate_mask = ~np.isin(np.arange(len(events)), first_rows)
    invalid_mask = unknown_mask | duplicate_mask
    if invalid_mask.any():
        row = invalid_mask.argmax()
        problem = "which the frame lacks" if unknown_mask[row] else "which has an event already"
        id_column = events.read_column(task.schema.subject or task.schema.time.name)
        raise id_column.build_error(row, problem, "List each subject's first event, once.")


def _read_strategies(events: Table, default_strategy: int) -> np.ndarray:
    """Return each event's strategy, from the column "strategy" where that has one."""
    strategies = np.full(len(events), default_strategy)
    for name in events.column_names:
        if normalize_label(name) != "strategy":
            continue
        column = events.read_column(name).drop_missing_codes(())
        strategies[column.row_indices] = [_parse_strategy(value) for value in column.values]
        if (strategies == _INVALID_STRATEGY).any():
            remedy = f"Choose from {format_list(_STRATEGY_NAMES)}."
            raise column.build_error(
                strategies[column.row_indices].argmin(), "which is no strategy", remedy
            )
    return strategies


def _parse_strategy(text: Any) -> int:
    key = normalize_label(text).replace(" ", "_").replace("-", "_").removesuffix("_in_reference")
    return _SPELLINGS.get(key, _INVALID_STRATEGY)
