"""Delta adjustment: shifted draws, for a sensitivity analysis of missing at random."""

from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special

from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.imputation.task import ImputationTask
from hlvae_jax.table.rules.kinds.base import ColumnArrays
from hlvae_jax.table.schema.outcome import Outcome


def parse_delta(task: ImputationTask, name: Any, delta: Any) -> np.ndarray:
    """Return the shift of each missing cell of `name`, from one number or one for each row."""
    outcome = task.schema.get_modeled_outcome(name, include_derived=True)
    table = task.table
    if outcome.kind == "categorical" and len(outcome.levels or ()) > 2:
        raise ValueError(
            f"delta cannot shift {name!r}, whose levels have no order. Declare it ordinal, or "
            "leave it out."
        )
    delta_index = getattr(delta, "index", None)
    frame_index = getattr(table.frame, "index", None)
    are_both_indexed = hasattr(delta_index, "equals") and frame_index is not None
    if are_both_indexed and not table.frame.index.equals(delta_index):
        raise ValueError(
            f"The delta of {name!r} has another index than the prediction's rows. Build it from "
            "prediction.point, or pass an array in that order."
        )
    shifts = np.asarray(delta, float)
    if shifts.shape not in ((), (len(table),)):
        raise ValueError(
            f"The delta of {name!r} has shape {shifts.shape}. Pass one number, or one for each "
            f"of the {len(table)} rows."
        )
    rows = task.missing_rows[name]
    shifts = np.broadcast_to(shifts, len(table))[rows]
    invalid_indices = np.flatnonzero(~np.isfinite(shifts))
    if invalid_indices.size:
        index = invalid_indices[0]
        row = format_list([table.read_column(name).row_labels[int(rows[index])]])
        raise ValueError(
            f"The delta of {name!r} is {shifts[index]} in row {row}. Use 0 for no shift."
        )
    return shifts


def shift_draw(
    rng: np.random.Generator, task: ImputationTask, draw: ColumnArrays, shifts: ColumnArrays
) -> ColumnArrays:
    """Return `draw` with `shifts` applied. A column that a rule ties to a shifted one follows."""
    draw = dict(draw)
    if not shifts:
        return draw
    for name, column_shifts in shifts.items():
        outcome = task.columns[name]
        values = draw[name].copy()
        indices = task.locate_missing_cells(name)
        uncensored_mask = task.censoring_directions[name][task.missing_rows[name]] == 0
        shift_mask = ~np.isnan(values[indices]) & uncensored_mask
        indices = indices[shift_mask]
        delta = column_shifts[shift_mask]
        if outcome.levels is None:
            values[indices] = _shift_numbers(rng, outcome, values[indices], delta)
        else:
            probabilities = task.enforcer.compute_level_probabilities(name)[:, indices]
            values[indices] = _shift_levels(rng, probabilities, values[indices], delta)
        draw[name] = values
    return task.enforcer.enforce_rules(draw, rng=rng, shifted_names=shifts)


def _shift_numbers(
    rng: np.random.Generator, outcome: Outcome, values: np.ndarray, delta: np.ndarray
) -> np.ndarray:
    """Return `values + delta`, within bounds. For integers, `delta` is rounded stochastically."""
    if outcome.is_integer:
        delta = np.floor(delta + rng.random(len(delta)))
    return np.clip(values + delta, *outcome.bounds)


def _shift_levels(
    rng: np.random.Generator,
    probabilities: Float[np.ndarray, "levels cells"],
    levels: np.ndarray,
    delta: np.ndarray,
) -> np.ndarray:
    """Return levels whose log odds of exceeding each level are `delta` above those of `levels`.

    The randomized probability integral transform of each level is shifted on the logit scale.
    """
    cdf = probabilities.cumsum(0)
    cells = levels.astype(int), np.arange(len(levels))
    uniform_samples = cdf[cells] - probabilities[cells] * rng.random(len(levels))
    shifted_samples = special.expit(special.logit(uniform_samples.clip(0, 1)) + delta)
    return np.where(delta == 0, levels, (cdf[:-1] < shifted_samples).sum(0))
