"""How rows are arranged into the blocks that are solved jointly.

This is all that differs between conditioning on a `Dataset` and on a `Batch`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree

from hlvae_jax.core.backend.devices import is_cpu_platform
from hlvae_jax.core.backend.namespaces import AnyArray
from hlvae_jax.core.backend.threads import map_in_threads
from hlvae_jax.core.copula.latent import batched
from hlvae_jax.core.copula.predictive.base import CopulaBase
from hlvae_jax.core.data import windows
from hlvae_jax.core.data.batch import PADDING, Batch, Batches
from hlvae_jax.core.data.dataset import Dataset

_CPU_BATCH_CELLS = 2**11  # small, so that predicting one new subject has a low latency
_ACCELERATOR_BATCH_CELLS = 2**17
_SLOT_MULTIPLE = 4  # slot counts are rounded up to it, so that fewer shapes are compiled

# A function of the covariates (blocks, slots, q) and the subjects (blocks, slots).
SubjectsFn = Callable[[AnyArray, AnyArray], Float[AnyArray, "blocks slots width"]]


class Layout(ABC):
    """The rows of some data, and their indices in batches of blocks.

    Attributes
    ----------
    rows
        The data as flat rows, in an order that the layout chooses. NaN is missing.
    row_indices
        The row in each slot of each batch. That of an empty slot is arbitrary.
    """

    rows: Dataset
    row_indices: Int[np.ndarray, "batches blocks slots"]

    @abstractmethod
    def gather_blocks(self, bounds: Float[AnyArray, "rows latents 2"]) -> list[batched.Block]:
        """Return the blocks of each batch, given the interval bounds of `rows`."""

    @abstractmethod
    def map_batches(self, batch_fn: Callable[..., PyTree], *arguments: Any) -> Iterable[PyTree]:
        """Return `map(batch_fn, *arguments)`, for arguments with one item for each batch."""

    @abstractmethod
    def collect_rows(self, results: Iterable[PyTree]) -> Float[AnyArray, "outputs rows latents"]:
        """Return the outputs of all batches by row. Each has the shape (blocks, slots, latents)."""

    @abstractmethod
    def map_subjects(self, subjects_fn: SubjectsFn) -> Float[AnyArray, "rows width"]:
        """Return the results of `subjects_fn` by row. Its blocks hold complete subjects."""

    @abstractmethod
    def restore_rows(self, array: AnyArray) -> AnyArray:
        """Return `array`, whose axis 0 is `rows`, in the row order or the shape of the data."""


class WindowLayout(Layout):
    """A `Dataset` on the host, in batches of one shape. Long subjects are split into windows."""

    def __init__(self, model: CopulaBase, data: Dataset, training_slot_count: int) -> None:
        order = data.argsort_rows()
        self.rows = replace(data[order], subject=model.label_independent_units(data.subject[order]))
        self._inverse_order = np.argsort(order)
        self._latent_count = len(model.latent_column_indices)
        self._batch_cells = _CPU_BATCH_CELLS if is_cpu_platform() else _ACCELERATOR_BATCH_CELLS
        self._windows = windows.build_prediction_windows(
            self.rows.subject, ~np.isnan(self.rows.values).all(1)
        )
        self._entries = self._pack_windows(training_slot_count)
        self.row_indices = self._windows.row_indices[self._entries.clip(0)]

    def gather_blocks(self, bounds: AnyArray) -> list[batched.Block]:
        row_indices, window_indices, _ = self._windows
        window_arrays = self.rows.covariates[row_indices], window_indices, bounds[row_indices]
        return [batched.gather_block(*window_arrays, entries) for entries in self._entries]

    def map_batches(self, batch_fn: Callable[..., PyTree], *arguments: Any) -> Iterable[PyTree]:
        return map_in_threads(lambda *items: jax.device_get(batch_fn(*items)), *arguments)

    def collect_rows(self, results: Iterable[PyTree]) -> AnyArray:
        """Take each row from the window that predicts it."""
        collected: Any = None
        for entries, rows, outputs in zip(self._entries, self.row_indices, results, strict=True):
            if collected is None:
                collected = np.empty((len(outputs), len(self.rows), self._latent_count), np.float32)
            output_mask = (entries != PADDING) & self._windows.output_mask[entries.clip(0)]
            collected[:, rows[output_mask]] = [output[output_mask] for output in outputs]
        return collected

    def map_subjects(self, subjects_fn: SubjectsFn) -> AnyArray:
        return self._subject_batches.map_batches(
            lambda _, batch: subjects_fn(batch.covariates, batch.subject)
        )

    def restore_rows(self, array: AnyArray) -> AnyArray:
        return array[self._inverse_order]

    def _pack_windows(self, slot_count: int) -> np.ndarray:
        """Return the window entries of each batch, in blocks of `slot_count` slots if they fit."""
        max_window_rows = int(np.bincount(self._windows.window_indices).max())
        if max_window_rows > slot_count:
            slot_count = min(
                max_window_rows + -max_window_rows % _SLOT_MULTIPLE, windows.WINDOW_SLOT_COUNT
            )
        block_count = max(self._batch_cells // (slot_count * max(self._latent_count, 4)), 1)
        return windows.pack_windows(self._windows.window_indices, slot_count, block_count)

    @cached_property
    def _subject_batches(self) -> Batches:
        """Batches of complete subjects, without their values."""
        data = replace(self.rows, values=self.rows.values[:, :0])
        batch_rows = max(4 * self._batch_cells // self._latent_count, 32)
        return Batches(data, batch_rows, round_shapes=True)


class BatchLayout(Layout):
    """A `Batch` of JAX arrays. Each block is solved whole, at a cost that is cubic in its slots."""

    def __init__(self, batch: Batch) -> None:
        self._shape = batch.subject.shape
        self.rows = flatten_batch(batch)
        self.row_indices = np.arange(len(self.rows)).reshape(1, *self._shape)

    def gather_blocks(self, bounds: AnyArray) -> list[batched.Block]:
        fields = self.rows.covariates, self.rows.subject, bounds
        return [batched.Block(*map(self.restore_rows, fields))]

    def map_batches(self, batch_fn: Callable[..., PyTree], *arguments: Any) -> Iterable[PyTree]:
        return map(batch_fn, *arguments, strict=True)

    def collect_rows(self, results: Iterable[PyTree]) -> AnyArray:
        (outputs,) = results
        return jax.lax.collapse(jnp.stack(outputs), 1, 3)

    def map_subjects(self, subjects_fn: SubjectsFn) -> AnyArray:
        fields = self.rows.covariates, self.rows.subject
        return jax.lax.collapse(subjects_fn(*map(self.restore_rows, fields)), 0, 2)

    def restore_rows(self, array: AnyArray) -> AnyArray:
        return array.reshape(*self._shape, *array.shape[1:])


def flatten_batch(batch: Batch) -> Dataset:
    """Return the slots of `batch` as rows of JAX arrays, without the contents that it ignores."""
    row_mask = (batch.subject != PADDING)[..., None]
    observed_mask = batch.observed & row_mask
    fields = (
        jnp.where(row_mask, batch.covariates, 0),
        jnp.where(observed_mask, batch.values, jnp.nan),
        batch.subject,
        None if batch.censored is None else batch.censored * observed_mask,
    )
    return Dataset(*jax.tree.map(lambda field: jax.lax.collapse(field, 0, 2), fields))
