"""Control of which operations XLA fuses into one loop on a CPU. None of it changes a value."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce, wraps
from itertools import chain

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from hlvae_jax.core.backend.devices import is_cpu_platform

_MAX_FLATTENED_ROWS = 32  # An axis this short vectorizes only if it is merged with another.


def prevent_fusion(arrays: PyTree) -> PyTree:
    """Return `arrays` behind an optimization barrier, so a CPU computes and stores them once.

    XLA otherwise duplicates a computation that it estimates to be cheap into every loop that reads
    its result. That multiplies the code to compile, and strided reads in the duplicate prevent
    those loops from vectorizing.
    """
    return jax.lax.optimization_barrier(arrays) if is_cpu_platform() else arrays


def materialize_result[**Arguments, Result](
    fn: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `fn` to put a fusion barrier on its result, so that its body needs no tuning."""

    @wraps(fn)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return prevent_fusion(fn(*args, **kwargs))

    return wrapper


def map_stacked(
    elementwise_fn: Callable[..., Array], *arguments: Sequence[Array]
) -> Sequence[Array]:
    """Return `map(elementwise_fn, *arguments)` from one call on stacked arrays, compiled once."""
    operands = jnp.broadcast_arrays(*chain.from_iterable(arguments))
    stacked_arguments = jnp.split(prevent_fusion(jnp.stack(operands)), len(arguments))
    return jnp.unstack(prevent_fusion(elementwise_fn(*stacked_arguments)))


def sum_unrolled(terms: Array | Iterable[Array], axis: int = 0) -> Array:
    """Sum a few `terms` by additions, which fuse. XLA's CPU reductions are much slower.

    `terms` is an iterable of arrays, or one array whose `axis` is summed.
    """
    if isinstance(terms, jax.Array):
        terms = jnp.unstack(terms, axis=axis)
    return reduce(jnp.add, terms)


def subtract_max(terms: Array) -> tuple[Array, Array]:
    """Return `terms - maximum` and `maximum`, taken over a short axis 0, for a stable softmax."""
    maximum = jax.lax.stop_gradient(reduce(jnp.maximum, jnp.unstack(terms)))
    return terms - maximum, maximum


def map_row_pairs(pair_fn: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Apply `pair_fn` to each pair of a row of `a`, (..., n, q), and a row of `b`, (..., m, q).

    `pair_fn` broadcasts its arguments and reduces their last axis. The result is (..., n, m).
    """
    a = a[..., :, None, :]
    b = b[..., None, :, :]
    if b.shape[-2] > _MAX_FLATTENED_ROWS:
        return pair_fn(a, b)
    a, b = jnp.broadcast_arrays(a, b)
    flat_result = pair_fn(jax.lax.collapse(a, -3, -1), jax.lax.collapse(b, -3, -1))
    return prevent_fusion(flat_result).reshape(a.shape[:-1])
