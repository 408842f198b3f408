"""Windows: the subsets of one subject's rows that are solved jointly.

A subject with up to 28 observed visits is solved exactly. A longer one is split into windows, so
that the cost is linear in its visits. Rows without an observed cell never affect which rows a
window is conditioned on.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from hlvae_jax.core.data.batch import PADDING, Batches
from hlvae_jax.core.data.dataset import Dataset

WINDOW_SLOT_COUNT = 32  # the cost of a window is the cube of this
_MAX_OBSERVED_VISITS = 28  # leaves four slots for rows to predict

# In prediction, a long subject's window has a segment of observed visits and a margin on each
# side. Its other observed visits are evenly spaced over the whole series.
_SEGMENT_VISITS = 16
_MARGIN_VISITS = 3

# In fitting, each run of a long subject's visits is conditioned on near and far earlier visits.
_NEAR_LAG_COUNT = 4
_FAR_LAG_COUNT = 4
_RUN_LENGTH = WINDOW_SLOT_COUNT - 2 * (_NEAR_LAG_COUNT + _FAR_LAG_COUNT)


class Windows(NamedTuple):
    """The entries of all windows. A row may be in several windows, but only one predicts it."""

    row_indices: Int[np.ndarray, " entries"]  # the row index
    window_indices: Int[np.ndarray, " entries"]  # the window index
    output_mask: Bool[np.ndarray, " entries"]  # whether this entry gives the row's prediction


class Factors(NamedTuple):
    """The entries of all factors of the likelihood."""

    row_indices: Int[np.ndarray, " entries"]  # the row index
    factor_indices: Int[np.ndarray, " entries"]  # the factor index
    sign: Int[np.ndarray, " entries"]  # the exponent of the entry's density, 1 or −1


def build_likelihood_factors(subject: Int[np.ndarray, " rows"]) -> Factors:
    """Factorize the likelihood of sorted rows. A short subject is one factor.

    A long subject has Vecchia's approximation: p(run | earlier) = p(run, earlier) / p(earlier) for
    each run of visits and a few earlier visits, near and far. Independent runs would count the
    subject's slow changes many times.
    """
    _, first_rows, subject_index, visit_counts = np.unique_all(subject)
    is_short = visit_counts <= _MAX_OBSERVED_VISITS
    short_rows = np.flatnonzero(is_short[subject_index])
    entries = [(short_rows, subject_index[short_rows], np.ones(len(short_rows), int))]

    for first_row, visit_count in zip(first_rows[~is_short], visit_counts[~is_short], strict=True):
        run_edges = [0, *range(_MAX_OBSERVED_VISITS, visit_count, _RUN_LENGTH), visit_count]
        for start, stop in pairwise(run_edges):
            earlier_visits = _select_earlier_visits(start)
            factor_rows = first_row + np.r_[earlier_visits, earlier_visits, start:stop]
            is_denominator = np.arange(len(factor_rows)) < len(earlier_visits)
            factor_label = np.full(len(factor_rows), len(first_rows) + len(entries))
            entries.append((factor_rows, factor_label, np.where(is_denominator, -1, 1)))

    row_indices, factor_labels, signs = map(np.concatenate, zip(*entries, strict=True))
    return Factors(row_indices, np.unique_inverse(factor_labels).inverse_indices, signs)


def _select_earlier_visits(run_start: int) -> np.ndarray:
    """Return the visits on which the run that begins at `run_start` is conditioned."""
    if run_start == 0:
        return np.empty(0, int)
    near_lags = np.arange(1, _NEAR_LAG_COUNT + 1)
    far_lags = np.geomspace(2 * _NEAR_LAG_COUNT, run_start, _FAR_LAG_COUNT).round()
    return run_start - np.r_[near_lags, far_lags].astype(int)


def build_prediction_windows(
    subject: Int[np.ndarray, " rows"], observed_mask: Bool[np.ndarray, " rows"]
) -> Windows:
    """Return the prediction windows of rows that are sorted by subject and time.

    `observed_mask` marks the rows that have an observed cell.
    """
    _, first_rows, subject_index, visit_counts = np.unique_all(subject)
    observed_counts = np.bincount(subject_index, observed_mask)
    is_short = (visit_counts <= WINDOW_SLOT_COUNT) & (observed_counts <= _MAX_OBSERVED_VISITS)
    short_rows = np.flatnonzero(is_short[subject_index])
    entries = [(short_rows, subject_index[short_rows], np.ones(len(short_rows), bool))]

    for first_row, visit_count in zip(first_rows[~is_short], visit_counts[~is_short], strict=True):
        subject_mask = observed_mask[first_row : first_row + visit_count]
        for input_visits, output_visits in _split_subject(subject_mask):
            visits = np.union1d(input_visits, output_visits)
            window_label = np.full(len(visits), len(first_rows) + len(entries))
            entries.append((first_row + visits, window_label, np.isin(visits, output_visits)))
    return Windows(*map(np.concatenate, zip(*entries, strict=True)))


def pack_windows(
    window: np.ndarray, slot_count: int, block_count: int
) -> Int[np.ndarray, "batches blocks slots"]:
    """Pack the indices of `window`'s entries into blocks, without splitting a window.

    An empty slot holds PADDING.
    """
    no_columns = np.empty((len(window), 0))
    (blocks,) = Batches(
        Dataset(no_columns, no_columns, window), None, slots=slot_count
    ).list_row_indices()
    blocks = np.pad(blocks, ((0, -len(blocks) % block_count), (0, 0)), constant_values=PADDING)
    return blocks.reshape(block_count, -1, slot_count).swapaxes(0, 1)


def _split_subject(observed_mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each window, the visits that it is conditioned on and those that it predicts."""
    observed_visits = np.flatnonzero(observed_mask)
    is_long = len(observed_visits) > _MAX_OBSERVED_VISITS
    segment_size = _SEGMENT_VISITS if is_long else _MAX_OBSERVED_VISITS
    edges = [0, *observed_visits[segment_size::segment_size], len(observed_mask)]

    for segment_index, (start, stop) in enumerate(pairwise(edges)):
        segment = np.arange(start, stop)
        empty_visits = segment[~observed_mask[segment]]
        input_visits = observed_visits
        if is_long:
            input_visits = _select_input_visits(observed_visits, segment_index)
        free_slots = WINDOW_SLOT_COUNT - len(input_visits)
        yield input_visits, np.r_[segment[observed_mask[segment]], empty_visits[:free_slots]]
        for offset in range(free_slots, len(empty_visits), free_slots):
            yield input_visits, empty_visits[offset : offset + free_slots]


def _select_input_visits(observed_visits: np.ndarray, segment_index: int) -> np.ndarray:
    """Return a segment's observed visits, its margins, and evenly spaced visits outside them."""
    near_count = _SEGMENT_VISITS + 2 * _MARGIN_VISITS
    start = segment_index * _SEGMENT_VISITS - _MARGIN_VISITS
    start = np.clip(start, 0, len(observed_visits) - near_count)
    near = slice(start, start + near_count)
    far_visits = np.delete(observed_visits, near)
    far_indices = np.linspace(0, len(far_visits) - 1, _MAX_OBSERVED_VISITS - near_count).astype(int)
    return np.r_[observed_visits[near], far_visits[far_indices]]
