"""Array code that NumPy runs on the host, and that JAX traces.

Such code calls the functions of `xp = get_namespace(...)`, has fixed shapes, and modifies no array.
This module has the operations that the two libraries spell differently. On the host they compile
nothing, and skip the rows that a mask excludes.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from scipy import special

from hlvae_jax.core.backend.chunks import iterate_chunks

AnyArray = Any  # a NumPy or a JAX array
Namespace = Any  # `numpy` or `jax.numpy`


def get_namespace(*arrays: Any) -> Namespace:
    """Return `jax.numpy` if any of `arrays` is a JAX array or a tracer, and otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def get_special(xp: Namespace) -> Any:
    """Return the counterpart of `scipy.special` for the namespace `xp`."""
    return special if xp is np else jax.scipy.special


def get_result_dtype(xp: Namespace) -> Any:
    """Return float32 for NumPy, which halves the memory of a table, or else JAX's default float."""
    return np.float32 if xp is np else float


def map_first_axis(fn: Callable[..., AnyArray], *arrays: AnyArray) -> AnyArray:
    """Return `jax.vmap(fn)(*arrays)`, by a loop on the host."""
    if get_namespace(*arrays) is np:
        return np.stack(list(map(fn, *arrays, strict=True)))
    return jax.vmap(fn)(*arrays)


def scan_steps(
    step_fn: Callable[[PyTree, Any], tuple[PyTree, Any]], carry: PyTree, steps: AnyArray
) -> tuple[PyTree, Any]:
    """Return `jax.lax.scan(step_fn, carry, steps)`. A step's output is one array, or None."""
    if get_namespace(steps) is not np:
        return jax.lax.scan(step_fn, carry, steps)
    outputs = []
    for step in steps:
        carry, output = step_fn(carry, step)
        outputs.append(output)
    return carry, None if outputs[0] is None else np.stack(outputs)


def replace_rows(
    array: AnyArray, row_mask: AnyArray, rows_fn: Callable[[Any], AnyArray], chunk_size: int = 2048
) -> AnyArray:
    """Return `array`, with the results of `rows_fn(rows)` in the rows of `row_mask`.

    `rows` indexes axis 0. On the host it runs over chunks of the selected rows, and `array` is
    overwritten. In JAX it is all rows, so `rows_fn` needs a finite derivative in the others too.
    """
    if get_namespace(array, row_mask) is np:
        for rows in iterate_chunks(np.flatnonzero(row_mask), chunk_size):
            array[rows] = rows_fn(rows)
        return array
    return jnp.where(jnp.expand_dims(row_mask, range(1, array.ndim)), rows_fn(slice(None)), array)


def clear_entries(array: AnyArray, indices: AnyArray) -> AnyArray:
    """Return `array` with zeros at `indices` of its last axis. On the host it is overwritten."""
    if get_namespace(array, indices) is np:
        np.put_along_axis(array, indices, 0, -1)
        return array
    return jnp.put_along_axis(array, indices, 0, -1, inplace=False)


def reduce_segments(
    reduction: Literal["sum", "max"], array: AnyArray, segment_indices: AnyArray
) -> AnyArray:
    """Reduce the rows of each segment. `segment_indices` is sorted, and has no gaps from 0 on.

    Row i of the result belongs to segment i. In JAX, it is padded to the length of `array`.
    """
    if get_namespace(array, segment_indices) is np:
        first_rows = np.flatnonzero(np.diff(segment_indices, prepend=-1))
        return (np.add if reduction == "sum" else np.maximum).reduceat(array, first_rows)
    segment_fn = jax.ops.segment_sum if reduction == "sum" else jax.ops.segment_max
    return segment_fn(array, segment_indices, len(array), indices_are_sorted=True)


def compute_safe_sqrt(x: AnyArray) -> AnyArray:
    """Return √max(`x`, 0), whose derivative is 0 and not infinite where `x` ≤ 0."""
    xp = get_namespace(x)
    return xp.sqrt(xp.where(x > 0, x, 1)) * (x > 0)
