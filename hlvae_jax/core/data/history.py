"""Operations over the rows of each subject, which must be contiguous and in time order."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

_LAST_VISIT_QUANTILE_COUNT = 33


def find_subject_bounds(subject: Int[Array, "blocks slots"]) -> tuple[Array, Array]:
    """Return the first and the last slot of each row's subject."""
    slot = jnp.arange(subject.shape[1])
    is_boundary = subject[:, 1:] != subject[:, :-1]
    starts = jnp.where(jnp.pad(is_boundary, ((0, 0), (1, 0))), slot, 0)
    stops = jnp.where(jnp.pad(is_boundary, ((0, 0), (0, 1))), slot, slot[-1])
    return jax.lax.cummax(starts, axis=1), jax.lax.cummin(stops, axis=1, reverse=True)


def find_neighbors(
    subject: Int[Array, "blocks slots"],
    time: Float[Array, "blocks slots"],
    observed: Bool[Array, "blocks slots columns"],
) -> tuple[Int[Array, "2 blocks slots columns"], Float[Array, "2 blocks slots columns"]]:
    """Return the slots of each cell's previous and next observed value, and the times to them.

    Only the cell's subject and column are searched. Where there is no such value, the time
    distance is infinite and the slot is arbitrary.
    """
    slot = jnp.arange(subject.shape[1])[:, None]
    first_slot, last_slot = find_subject_bounds(subject)
    previous_candidates = jnp.where(jnp.roll(observed, 1, axis=1), slot - 1, -1)
    next_candidates = jnp.where(jnp.roll(observed, -1, axis=1), slot + 1, len(slot))
    previous_slot = jax.lax.cummax(previous_candidates, axis=1)
    next_slot = jax.lax.cummin(next_candidates, axis=1, reverse=True)
    neighbor_slots = jnp.stack([previous_slot, next_slot])

    time = jnp.nan_to_num(time)[..., None]
    is_same_subject = (first_slot[..., None] <= neighbor_slots) & (
        neighbor_slots <= last_slot[..., None]
    )
    time_distances = abs(gather_slots(time, neighbor_slots) - time)
    return neighbor_slots, jnp.where(is_same_subject, time_distances, jnp.inf)


def gather_slots(cells: Float[Array, "blocks slots columns"], slots: Int[Array, "n ..."]) -> Array:
    """Return `cells` at each of the stacked `slots`, such as those of `find_neighbors`."""
    return jnp.take_along_axis(cells[None], slots, axis=2, mode="clip")


def sum_other_rows(
    subject: Int[Array, "blocks slots"], cells: Float[Array, "blocks slots columns"]
) -> Float[Array, "blocks slots columns"]:
    """Return, for each row, the sum of `cells` over the other rows of its subject."""
    return _reduce_by_subject(jax.ops.segment_sum, subject, cells) - cells


def compute_subject_max(
    subject: Int[Array, "blocks slots"], cells: Float[Array, "blocks slots columns"]
) -> Float[Array, "blocks slots columns"]:
    """Return, for each row, the maximum of `cells` over all rows of its subject."""
    return _reduce_by_subject(jax.ops.segment_max, subject, cells)


def _reduce_by_subject(segment_fn: Callable, subject: Array, cells: Array) -> Array:
    def reduce_block(first_slot: Array, block_cells: Array) -> Array:
        return segment_fn(block_cells, first_slot, len(first_slot))[first_slot]

    first_slots, _ = find_subject_bounds(subject)
    return jax.vmap(reduce_block)(first_slots, cells)


def compute_last_visit_quantiles(subject: Int[np.ndarray, " rows"], time: np.ndarray) -> np.ndarray:
    """Return evenly spaced quantiles of the times of the subjects' last visits."""
    is_last_visit = np.diff(subject, append=-1) != 0
    probabilities = np.linspace(0, 1, _LAST_VISIT_QUANTILE_COUNT)
    return np.quantile(time[is_last_visit], probabilities).astype(np.float32)


def compute_retention_weight(
    last_visit_quantiles: Any, last_observed_time: Any, target_time: Any, time_step: Any
) -> Any:
    """Return P(in the study at `target_time` | attended the visit after `last_observed_time`)².

    A network learns a distant visit only from the subjects who remained that long. This weight
    scales its contribution, to limit attrition bias. Without the square, some bias remains.
    """

    def count_remaining(time: Any) -> Any:
        return (last_visit_quantiles >= time[..., None]).sum(-1)

    retained_count = count_remaining(target_time - time_step / 2)
    at_risk_count = count_remaining(last_observed_time + time_step / 2)
    return (retained_count / at_risk_count.clip(1)).clip(0, 1) ** 2


def subtract_subject_means(subject: Int[np.ndarray, " rows"], values: np.ndarray) -> np.ndarray:
    """Subtract each subject's mean from `values`. `subject` is numbered from 0, in any order."""
    subject_means = np.bincount(subject, values) / np.bincount(subject).clip(1)
    return values - subject_means[subject]


def estimate_time_step(
    subject: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]
) -> float:
    """Return the median positive time between a subject's visits, or 1 if there is none.

    The rows may be in any order.
    """
    order = np.lexsort((time, subject))
    is_same_subject = np.diff(subject[order]) == 0
    time_steps = np.diff(time[order])[is_same_subject]
    positive_steps = time_steps[time_steps > 0]
    return float(np.median(positive_steps)) if positive_steps.size else 1.0
