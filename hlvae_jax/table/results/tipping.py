"""Tipping points: one analysis, pooled at each point of a grid of shifts of the arms' dropouts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from hlvae_jax.core.predictive.pooling import pool
from hlvae_jax.table.frames.adapters import Frame
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.imputation.task import ImputationTask
from hlvae_jax.table.results.delta import parse_delta, shift_draw
from hlvae_jax.table.results.groups import Groups
from hlvae_jax.table.rules.kinds.base import ColumnArrays

_POOLED_FIELDS = "estimate", "standard_error", "lower", "upper", "p_value"


def compute_tipping_points(
    task: ImputationTask,
    draws: Sequence[ColumnArrays],
    post_event_mask: np.ndarray,
    analysis_fn: Callable[[Frame], Any],
    outcome: Any,
    by: Any,
    shifts: Mapping[Any, Any],
    parameter: Any,
    level: float,
) -> Frame:
    """Return the frame of `Prediction.tipping_points`. `post_event_mask` has the rows to shift."""
    covariates = task.panel.data.covariates
    groups = Groups.from_covariate(task.schema, by, covariates)
    if not isinstance(shifts, Mapping) or not shifts or by is None:
        raise ValueError(
            "tipping_points needs a covariate `by` and the `shifts` of some of its groups, but got "
            f'by={by!r} and shifts={shifts!r}. An example is shifts={{"drug": [0, 1, 2]}}.'
        )
    group_indices = [groups.find_index(label) for label in shifts]

    shift_masks = []  # each shaped (groups, rows); a subject's group may differ between draws
    for draw in draws:
        imputed_covariates = task.impute_covariates(draw).covariates
        draw_covariates = np.where(np.isnan(covariates), imputed_covariates, covariates)
        memberships = np.array([groups.is_member(draw_covariates, i) for i in group_indices])
        shift_masks.append((memberships & post_event_mask)[:, task.panel_rows])

    records = []
    for point in product(*(np.ravel(values).tolist() for values in shifts.values())):
        rng = np.random.default_rng(0)  # the same at each point, so that the results are smooth
        results = []
        for draw, shift_mask in zip(draws, shift_masks, strict=True):
            delta = parse_delta(task, outcome, np.array(point, float) @ shift_mask)
            cells = task.select_cells(shift_draw(rng, task, draw, {outcome: delta}))
            results.append(analysis_fn(task.write_cells(cells, as_floats=False)))
        records.append([*point, *_pool_parameter(results, parameter, level)])

    names = [*(f"shift of {label}" for label in shifts), *_POOLED_FIELDS]
    columns = zip(names, np.array(records, float).T, strict=True)
    return task.table.build_table(
        {name: task.table.build_series(values) for name, values in columns}
    ).frame


def _pool_parameter(results: list[Any], parameter: Any, level: float) -> list[float]:
    """Return the `_POOLED_FIELDS` of `parameter`, which may be None if there is only one."""
    pooled = pool(results, level=level)
    names = pooled.names or list(range(np.size(pooled.estimate)))
    if parameter not in names and (parameter is not None or len(names) > 1):
        raise ValueError(f"Pass parameter=, one of the analysis's: {format_list(names, 20)}.")
    index = 0 if parameter is None else names.index(parameter)
    return [np.ravel(getattr(pooled, field))[index] for field in _POOLED_FIELDS]
