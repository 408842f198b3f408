"""Evaluation of a function on fixed-size chunks of rows, on the host or inside compiled code."""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, PyTree

from hlvae_jax.core.backend.devices import fetch_results, is_cpu_platform

_CHECKPOINT_NAME = "saved_for_gradient"


def iterate_chunks(
    rows: np.ndarray, chunk_size: int, *, pad_last_chunk: bool = False
) -> Iterator[np.ndarray]:
    """Yield consecutive chunks of `rows`, each with at most `chunk_size` rows.

    With `pad_last_chunk`, the last row is repeated until the last chunk has that size too.
    """
    chunk_size = max(chunk_size, 1)
    for start in range(0, len(rows), chunk_size):
        stop = start + chunk_size
        if not pad_last_chunk:
            stop = min(stop, len(rows))
        yield rows.take(np.arange(start, stop), axis=0, mode="clip")


def map_row_chunks(chunk_fn: Callable[..., PyTree], chunk_size: int, *arrays: PyTree) -> PyTree:
    """Return `chunk_fn(*arrays)` as NumPy arrays, computed `chunk_size` rows at a time.

    All chunks have the same shape, so `chunk_fn` compiles once. The rows are axis 0 of `arrays`
    and axis -2 of the outputs.
    """
    row_count = len(jax.tree.leaves(arrays)[0])

    def evaluate_chunk(row_indices: np.ndarray) -> PyTree:
        return chunk_fn(*jax.tree.map(itemgetter(row_indices), arrays))

    def concatenate_chunks(*chunks: np.ndarray) -> np.ndarray:
        return np.concatenate(chunks, axis=-2)[..., :row_count, :]

    index_chunks = iterate_chunks(np.arange(row_count), chunk_size, pad_last_chunk=True)
    chunk_outputs = fetch_results(evaluate_chunk(row_indices) for row_indices in index_chunks)
    return jax.tree.map(concatenate_chunks, *chunk_outputs)


def map_in_chunks(
    chunk_fn: Callable[[PyTree], PyTree], arrays: PyTree, max_chunk_size: int, axis: int
) -> PyTree:
    """Return `chunk_fn(arrays)`, for a function that treats the indices along `axis` independently.

    On a CPU, large intermediate arrays miss the cache, which costs more than recomputing them for
    the gradient. So `chunk_fn` runs on at most `max_chunk_size` indices at a time, under
    `jax.checkpoint`. On an accelerator it runs once.
    """
    length = jax.tree.leaves(arrays)[0].shape[axis]
    chunk_count = math.ceil(length / max(max_chunk_size, 1))
    if not is_cpu_platform() or chunk_count == 1:
        return chunk_fn(arrays)

    def split_into_chunks(array: jax.Array) -> jax.Array:
        """Pad `axis` to a multiple of `chunk_count`, and stack the chunks on a new first axis."""
        split_axis = axis % array.ndim
        chunk_size = math.ceil(length / chunk_count)
        pad_widths = [(0, 0)] * array.ndim
        pad_widths[split_axis] = (0, chunk_count * chunk_size - length)
        padded = jnp.pad(array, pad_widths, mode="edge")
        shape = (*array.shape[:split_axis], chunk_count, chunk_size, *array.shape[split_axis + 1 :])
        return jnp.moveaxis(padded.reshape(shape), split_axis, 0)

    def merge_chunks(chunks: jax.Array) -> jax.Array:
        merge_axis = axis % (chunks.ndim - 1)
        padded = jax.lax.collapse(jnp.moveaxis(chunks, 0, merge_axis), merge_axis, merge_axis + 2)
        return jax.lax.slice_in_dim(padded, 0, length, axis=merge_axis)

    policy = jax.checkpoint_policies.save_only_these_names(_CHECKPOINT_NAME)
    checkpointed_fn = jax.checkpoint(chunk_fn, prevent_cse=False, policy=policy)
    chunk_outputs = jax.lax.map(checkpointed_fn, jax.tree.map(split_into_chunks, arrays))
    return jax.tree.map(merge_chunks, chunk_outputs)


def save_for_gradient(array: Array) -> Array:
    """Mark a small `array` inside `map_in_chunks` as saved for the gradient, not recomputed."""
    return checkpoint_name(array, _CHECKPOINT_NAME)


def sum_in_chunks(
    term_fn: Callable[[PyTree], tuple[Array, PyTree]], arrays: PyTree, max_chunk_size: int
) -> tuple[Array, PyTree]:
    """Map `term_fn` over axis 0 of `arrays`, and return its summed values and stacked auxiliaries.

    `term_fn` returns a scalar and auxiliary outputs, and must not close over any array. Only the
    sum is differentiable. Each chunk computes its gradient while its intermediate arrays are in the
    cache, so nothing is saved or computed twice.
    """

    @jax.custom_jvp
    def sum_terms(arrays: PyTree) -> tuple[Array, PyTree]:
        values, auxiliary = map_in_chunks(jax.vmap(term_fn), arrays, max_chunk_size, axis=0)
        return values.sum(), auxiliary

    def compute_jvp(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[PyTree, PyTree]:
        leaves, treedef = jax.tree.flatten(primals[0])
        leaf_tangents = jax.tree.leaves(tangents[0])
        perturbed_indices = [
            index
            for index, tangent in enumerate(leaf_tangents)
            if not isinstance(tangent, SymbolicZero)
        ]

        def compute_value_and_grad(term_leaves: list[Array]) -> PyTree:
            def evaluate_term(perturbed_leaves: dict[int, Array]) -> tuple[Array, PyTree]:
                merged_leaves = dict(enumerate(term_leaves)) | perturbed_leaves
                return term_fn(jax.tree.unflatten(treedef, merged_leaves.values()))

            perturbed_leaves = {index: term_leaves[index] for index in perturbed_indices}
            return jax.value_and_grad(evaluate_term, has_aux=True)(perturbed_leaves)

        (values, auxiliary), grads = map_in_chunks(
            jax.vmap(compute_value_and_grad), leaves, max_chunk_size, axis=0
        )
        sum_tangent = sum(
            (grads[index] * leaf_tangents[index]).sum() for index in perturbed_indices
        )
        return (values.sum(), auxiliary), (sum_tangent, jax.tree.map(zero_from_primal, auxiliary))

    sum_terms.defjvp(compute_jvp, symbolic_zeros=True)
    return sum_terms(arrays)
