"""The arrangement of a dataset into batches of a few fixed shapes.

Subjects are packed into blocks of equal length: a block holds one long subject or several short
ones, and never part of one. Much longer subjects get longer blocks in batches of their own, so
they do not pad the rest.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from hlvae_jax.core.backend.compilation import is_tracing
from hlvae_jax.core.backend.devices import fetch_results
from hlvae_jax.core.data.dataset import Dataset

PADDING = -(2**31)  # the subject or row index of an empty slot; real data may have the id -1
MAX_SHORT_SUBJECT_LENGTH = 32  # subjects up to this length share one shape
_MAX_LENGTH_RATIO = 8  # a longer subject shares a shape with those up to this many times shorter
_MIN_DEVICE_CELLS = 2**19  # smaller datasets are padded to this size on a device
_MIN_ROUNDED_SLOTS = 8


def round_up_to_power_of_2(size: int) -> int:
    """Return the smallest power of 2 that is at least `size`."""
    return 1 << (size - 1).bit_length()


class Batch(NamedTuple):
    """Blocks of rows. The contents of padding rows and of unobserved cells are ignored.

    `censored` is as in `Dataset`. Only `as_batch` sets it, and only the copula model reads it.

    Examples
    --------
    >>> batch.values.shape
    (20, 6, 2)
    """

    covariates: Float[Array, "blocks slots q"]
    values: Float[Array, "blocks slots columns"]
    observed: Bool[Array, "blocks slots columns"]
    subject: Int[Array, "blocks slots"]  # PADDING where there is no row
    weight: Float[Array, ""]  # P / P̂: scales a sum over the batch up to the full dataset
    n_rows: Float[Array, ""]  # N
    censored: Int[Array, "blocks slots columns"] | None = None


class Rows(NamedTuple):
    """A dataset from which to gather batches, on the host or on a device."""

    covariates: Float[Array | np.ndarray, "rows q"]
    values: Float[Array | np.ndarray, "rows columns"]
    subject: Int[Array | np.ndarray, " rows"]
    weight: np.float32
    n_rows: np.float32

    def pad_rows(self) -> Rows:
        """Pad to a row count that similar datasets share, so that they share compiled code."""
        row_count = len(self.subject)
        column_count = self.covariates.shape[1] + self.values.shape[1]
        padded_count = max(round_up_to_power_of_2(row_count), _MIN_DEVICE_CELLS // column_count)
        row_padding = 0, padded_count - row_count
        return self._replace(
            covariates=np.pad(self.covariates, (row_padding, (0, 0))),
            values=np.pad(self.values, (row_padding, (0, 0))),
            subject=np.pad(self.subject, row_padding),
        )

    def gather(self, rows: Int[Array | np.ndarray, "blocks slots"]) -> Batch:
        """Return the batch of the row indices `rows`, in which PADDING marks an empty slot."""
        xp = rows.__array_namespace__()
        row_mask = rows != PADDING
        rows = xp.maximum(rows, 0)
        values = self.values[rows]
        observed = ~xp.isnan(values) & row_mask[..., None]
        subject = xp.where(row_mask, self.subject[rows], PADDING)
        fields: tuple = self.covariates[rows], values, observed, subject, self.weight, self.n_rows
        return Batch(*fields)


def check_batch(batch: Batch) -> None:
    """Raise unless the shapes of the fields of `batch` agree."""
    hint = "A Batch holds (blocks, slots, ...) arrays; `Batches` builds them from a Dataset."
    chex.assert_rank([batch.covariates, batch.values], 3, custom_message=hint)
    chex.assert_equal_shape([batch.values, batch.observed], custom_message=hint)
    if batch.censored is not None:
        chex.assert_equal_shape([batch.values, batch.censored], custom_message=hint)
    chex.assert_shape(batch.subject, batch.values.shape[:2], custom_message=hint)
    chex.assert_equal_shape_prefix([batch.covariates, batch.values], 2, custom_message=hint)


def check_traceable(data: Dataset | Batch) -> None:
    """Raise unless `data` is a valid `Batch`, or a `Dataset` outside of any transformation."""
    if isinstance(data, Batch):
        check_batch(data)
    elif is_tracing():
        raise TypeError(
            "A Dataset is read on the host. Under jit, vmap or grad, pass core.as_batch(data)."
        )


def check_subjects_unsplit(subject: Int[Array, "blocks slots"]) -> Array:
    """Return 1 if every subject lies in one block. Otherwise raise or, under `jit`, return NaN."""
    xp = jnp if isinstance(subject, jax.core.Tracer) else np
    order = xp.argsort(subject.ravel(), stable=True)
    ids = subject.ravel()[order]
    blocks = order // subject.shape[1]
    is_split = (ids[1:] == ids[:-1]) & (blocks[1:] != blocks[:-1]) & (ids[1:] != PADDING)
    if xp is np and is_split.any():
        index = is_split.argmax()
        raise ValueError(
            f"Subject {ids[index]} has rows in blocks {blocks[index]} and {blocks[index + 1]}. "
            "Keep each subject in one block, as `Batches` does."
        )
    return jnp.where(is_split.any(), jnp.nan, 1)


class _Bucket(NamedTuple):
    """The blocks of one length, and how they are divided into batches."""

    blocks: Int[np.ndarray, "blocks slots"]
    batch_count: int
    blocks_per_batch: int


class Batches:
    """A dataset split into batches that together hold every row once.

    Parameters
    ----------
    data
        The rows to split.
    rows
        About how many rows a batch has; a longer subject gets a batch to itself. None gives
        one batch with everything.
    by_subject
        False treats rows as independent, which suits a prior without subject terms.
    round_shapes
        Pad to shapes that do not depend on the number of subjects, so that new data seldom
        need a new compilation.
    time_column
        The covariate by which a subject's rows are sorted.
    slots
        The minimum length of a block.

    Examples
    --------
    >>> [batch.subject.shape for batch in core.Batches(data, rows=150)]
    [(25, 6), (25, 6)]
    """

    def __init__(
        self,
        data: Dataset,
        rows: int | None,
        *,
        by_subject: bool = True,
        round_shapes: bool = False,
        time_column: int | None = None,
        slots: int = 1,
    ) -> None:
        if rows is not None and rows < 1:
            raise ValueError(f"A batch needs at least 1 row, not {rows}.")
        self.data = data
        units = data.subject if by_subject else np.arange(len(data))
        if by_subject and time_column is not None:
            order = data.argsort_rows(time_column)
        else:
            order = np.argsort(units, kind="stable")
        packed_blocks = _pack_units(
            units,
            order,
            single_shape=rows is None,
            round_slots=round_shapes and by_subject,
            min_slots=slots,
        )
        self._buckets = [
            _build_bucket(blocks, rows, round_shapes=round_shapes) for blocks in packed_blocks
        ]
        self.rows = Rows(
            data.covariates, data.values, data.subject, np.float32(len(self)), np.float32(len(data))
        )

    def __len__(self) -> int:
        return sum(bucket.batch_count for bucket in self._buckets)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.gather, self.list_row_indices())

    def shuffled(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Return the batches of one epoch, in random order."""
        return map(self.gather, self.list_row_indices(rng))

    def list_row_indices(self, rng: np.random.Generator | None = None) -> list[np.ndarray]:
        """Return each batch's (blocks, slots) row indices, with PADDING in empty slots.

        With an `rng`, the blocks and the batches are shuffled.
        """
        batches = []
        for blocks, batch_count, blocks_per_batch in self._buckets:
            order = np.arange(len(blocks)) if rng is None else rng.permutation(len(blocks))
            empty_count = batch_count * blocks_per_batch - len(blocks)
            empty_blocks = np.full((empty_count, blocks.shape[1]), PADDING, np.int32)
            padded_blocks = np.concatenate([blocks[order], empty_blocks])
            batches += [padded_blocks[start::batch_count] for start in range(batch_count)]
        if rng is None:
            return batches
        return [batches[index] for index in rng.permutation(len(batches))]

    def gather(self, rows: Int[np.ndarray, "blocks slots"]) -> Batch:
        """Return the batch of the row indices `rows`."""
        return self.rows.gather(rows)

    def map_batches(self, function: Callable[[np.ndarray, Batch], PyTree]) -> PyTree:
        """Call `function(row_indices, batch)` on every batch, and return the results by row.

        Each (blocks, slots, width) leaf of the outputs becomes one (rows, width) array.
        """

        def allocate_result(output: np.ndarray) -> np.ndarray:
            return np.empty((len(self.data), output.shape[-1]), output.dtype)

        results = None
        calls = (
            (indices, function(indices, self.gather(indices)))
            for indices in self.list_row_indices()
        )
        for row_indices, outputs in fetch_results(calls):
            if results is None:
                results = jax.tree.map(allocate_result, outputs)
            row_mask = row_indices != PADDING
            leaf_pairs = zip(jax.tree.leaves(results), jax.tree.leaves(outputs), strict=True)
            for result, output in leaf_pairs:
                result[row_indices[row_mask]] = output[row_mask]
        return results


def as_batch(data: Dataset, time_column: int = 0) -> Batch:
    """Return all of `data` as one `Batch`, on which the prediction functions are pure.

    Parameters
    ----------
    data
        Block p of the result holds the pth of its subjects.
    time_column
        The covariate by which a subject's rows are sorted: the model's `time_column`.

    Returns
    -------
    A batch whose arrays are shaped (subjects, visits, ...). A shorter subject is followed by
    slots whose subject is `PADDING`, and whose values are NaN.

    Examples
    --------
    >>> core.as_batch(data).values.shape
    (50, 6, 2)
    """
    visit_counts = np.unique_counts(data.subject).counts
    slot_count = visit_counts.max()
    row_indices = np.full((len(visit_counts), slot_count), PADDING, np.int32)
    row_indices[np.arange(slot_count) < visit_counts[:, None]] = data.argsort_rows(time_column)
    rows = Rows(data.covariates, data.values, data.subject, np.float32(1), np.float32(len(data)))
    batch: Any = rows.gather(row_indices)
    if data.censored is not None:
        batch = batch._replace(censored=data.censored[row_indices.clip(0)] * batch.observed)
    return batch._replace(values=np.where(batch.observed, batch.values, np.nan))


@dataclass(frozen=True)
class RowIndexBatches:
    """A `BatchSource` of the row indices of `batches`, for data that reside on the device."""

    batches: Batches

    def __len__(self) -> int:
        return len(self.batches)

    def shuffled(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Return the row indices of one epoch's batches, in random order."""
        return iter(self.batches.list_row_indices(rng))


def _build_bucket(blocks: np.ndarray, batch_rows: int | None, *, round_shapes: bool) -> _Bucket:
    """Divide `blocks` evenly into batches of at most `batch_rows` slots, or of one block."""
    block_count, slot_count = blocks.shape
    max_size = block_count if batch_rows is None else max(batch_rows // slot_count, 1)
    batch_count = -(-block_count // max_size)
    if round_shapes:
        return _Bucket(blocks, batch_count, max_size)
    size = -(-block_count // batch_count)
    granularity = max(
        round_up_to_power_of_2(size) // 4, 1
    )  # so that similar data share compiled code
    rounded_size = size + -size % granularity
    return _Bucket(blocks, batch_count, min(rounded_size, max_size))


def _pack_units(
    units: np.ndarray, order: np.ndarray, *, single_shape: bool, round_slots: bool, min_slots: int
) -> Iterator[np.ndarray]:
    """Yield the (blocks, slots) row indices of each bucket of units, from the longest down.

    A unit is a set of rows that must be in one block. `order` sorts the rows by unit.
    """
    _, starts, lengths = np.unique(units[order], return_index=True, return_counts=True)
    is_pending = np.ones(len(lengths), bool)
    while is_pending.any():
        slot_count = max(int(lengths[is_pending].max()), min_slots)
        if round_slots:
            slot_count = max(_MIN_ROUNDED_SLOTS, round_up_to_power_of_2(slot_count))
        length_threshold = max(slot_count // _MAX_LENGTH_RATIO, MAX_SHORT_SUBJECT_LENGTH)
        if single_shape or slot_count <= MAX_SHORT_SUBJECT_LENGTH:
            length_threshold = 0
        selected = np.flatnonzero(is_pending & (lengths > length_threshold))
        is_pending[selected] = False

        sizes = lengths[selected]
        offsets = _pack_best_fit(sizes, slot_count)
        index_in_unit = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        destinations = np.repeat(offsets, sizes) + index_in_unit
        sources = np.repeat(starts[selected], sizes) + index_in_unit
        blocks = np.full((offsets.max() // slot_count + 1, slot_count), PADDING, np.int32)
        blocks.flat[destinations] = order[sources]
        yield blocks


def _pack_best_fit(lengths: np.ndarray, slot_count: int) -> np.ndarray:
    """Return each unit's offset in the flattened blocks, by best-fit decreasing bin packing."""
    offsets = np.empty(len(lengths), int)
    free_offsets: dict[int, list[int]] = {}  # by the number of free slots
    block_count = 0
    for unit in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[unit])
        capacity = min((size for size in free_offsets if size >= length), default=slot_count)
        if capacity == slot_count:
            start = block_count * slot_count
            block_count += 1
        else:
            start = free_offsets[capacity].pop()
            if not free_offsets[capacity]:
                del free_offsets[capacity]
        offsets[unit] = start
        if capacity > length:
            free_offsets.setdefault(capacity - length, []).append(start + length)
    return offsets
