"""One gradient step of any model, and `Stepper`, which runs many steps in one compiled call."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import groupby, islice
from operator import itemgetter
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import devices
from hlvae_jax.core.backend.compilation import jit_with_fast_compile

# The limits of a stack: the batches that are transferred to the device together.
_MAX_STACK_LENGTH = 64
_MAX_STACK_BYTES = 2**24
_TARGET_CALL_SECONDS = 2.5  # Ctrl-C and the progress bar must wait for a compiled call to return


@struct.dataclass
class StaticValue:
    """A wrapper that makes `value` part of a pytree's structure, and so static under `jit`."""

    value: Any = struct.field(pytree_node=False)


class TrainState(NamedTuple):
    """The state of training. The optimizer updates `params`, and the loss function `buffers`.

    Examples
    --------
    >>> sorted(state.buffers)
    ['precision', 'shift']
    """

    params: PyTree
    buffers: PyTree
    opt_state: optax.OptState
    optimizer: StaticValue | None = None  # the optimizer that created `opt_state`


class StepInfo(NamedTuple):
    """The `loss` of a step (lower is better), and the named `terms` that sum to it.

    Examples
    --------
    >>> core.StepInfo._fields
    ('loss', 'terms')
    """

    loss: Float[Array, ""]
    terms: dict[str, Float[Array, ""]]


class Store(Protocol):
    """A pytree of data that is resident on the device, such as `batch.Rows`."""

    def gather(self, rows: PyTree) -> PyTree:
        """Return the batch with the row indices `rows`."""


type Optimizer = optax.GradientTransformation
LossFn = Callable[[PyTree, PyTree, PRNGKeyArray, PyTree], tuple[dict[str, Array], PyTree]]
StepFn = Callable[[PRNGKeyArray, TrainState, PyTree], tuple[TrainState, StepInfo]]


def step(
    key: PRNGKeyArray, state: TrainState, batch: PyTree, *, loss_fn: LossFn, optimizer: Optimizer
) -> tuple[TrainState, StepInfo]:
    """Take one gradient step on `loss_fn(params, buffers, key, batch) -> (terms, new_buffers)`."""

    def compute_total_loss(params: PyTree) -> tuple[Array, PyTree]:
        terms, buffers = loss_fn(params, state.buffers, key, batch)
        return jnp.stack(list(terms.values())).sum(), (terms, buffers)

    value_and_grad_fn = jax.value_and_grad(compute_total_loss, has_aux=True)
    (loss, (terms, buffers)), grads = value_and_grad_fn(state.params)
    new_state = apply_gradients(state._replace(buffers=buffers), grads, optimizer)
    return new_state, StepInfo(loss, terms)


@lru_cache
def bind_cached(function: Callable, **settings: Hashable) -> Callable:
    """Return `partial(function, **settings)`, cached so that equal arguments do not recompile."""
    return partial(function, **settings)


@jit_with_fast_compile(static_argnums=0)
def init_optimizer_state(optimizer: Optimizer, params: PyTree) -> optax.OptState:
    """Return `optimizer.init(params)`, which is compiled once for each optimizer."""
    return optimizer.init(params)


def apply_gradients(state: TrainState, grads: PyTree, optimizer: Optimizer) -> TrainState:
    """Return `state` after one update of `optimizer` with `grads`."""
    updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    return state._replace(params=params, opt_state=opt_state)


class Stepper:
    """A holder of the state on the devices, which advances it by many steps per compiled call.

    A call allocates its temporary buffers once, which on a CPU saves a sixth of the time of a step
    on images. The grouping of steps into calls does not change the result.

    Parameters
    ----------
    key, state
        The PRNG key of the steps, and the initial state, which is copied.
    step_fn
        A pure function of a key, a state and a batch. Passing the same object again reuses its
        compiled code.
    store
        If given, each batch holds row indices, which are gathered from it.
    done
        The number of steps completed so far. Each step's key is derived from its index.

    Examples
    --------
    >>> stepper = core.Stepper(key, state, core.step_fn(model))
    >>> sum(len(info.loss) for info in stepper.advance([batch] * 5))
    5
    """

    def __init__(
        self,
        key: PRNGKeyArray,
        state: TrainState,
        step_fn: StepFn,
        store: Store | None = None,
        done: int = 0,
    ) -> None:
        self.done = done
        self._step_fn = step_fn
        self._mesh = devices.build_mesh()
        self._steps_per_call = 1
        state_copy = devices.copy_to_local_device(state)  # each call donates the state
        self._key, self._state, self._store = devices.replicate_arrays(
            (key, state_copy, store), self._mesh
        )

    def state(self) -> TrainState:
        """Return a copy of the current state."""
        return devices.copy_to_local_device(self._state, self._mesh)

    def advance(self, batches: Iterable[PyTree]) -> Iterator[StepInfo]:
        """Take one step on each of `batches`, and yield a NumPy `StepInfo` per compiled call."""
        for batch_count, stack in _stack_batches(batches):
            stack = devices.replicate_arrays(stack, self._mesh)
            first_step = self.done
            while self.done < first_step + batch_count:
                start_index = self.done - first_step
                stop_index = min(start_index + self._steps_per_call, batch_count)
                yield self._run_steps(stack, first_step, start_index, stop_index)

    def _run_steps(
        self, stack: PyTree, first_step: int, start_index: int, stop_index: int
    ) -> StepInfo:
        """Make one call of `_take_steps`, and size the next call from its duration."""
        start_time = perf_counter()
        step_range = np.array([first_step, start_index, stop_index], np.int32)
        self._state, infos = _take_steps(
            self._step_fn,
            self._mesh,
            self._key,
            self._state,
            self._store,
            stack,
            devices.replicate_arrays(step_range, self._mesh),
        )
        infos = jax.device_get(infos)
        self.done = first_step + stop_index

        steps_per_second = (stop_index - start_index) / (perf_counter() - start_time)
        steps_per_call = devices.broadcast_scalar(
            _TARGET_CALL_SECONDS * steps_per_second, self._mesh
        )
        self._steps_per_call = max(int(steps_per_call), 1)
        return jax.tree.map(itemgetter(slice(start_index, stop_index)), infos)


def lower_step_to_text(
    step_fn: StepFn, key: PRNGKeyArray, state: TrainState, store: Store | None, batch: PyTree
) -> str:
    """Return the StableHLO text of `step_fn`, which identifies its model and its optimizer."""
    jitted_fn = jax.jit(_gather_and_step, static_argnums=0)
    return jitted_fn.lower(step_fn, key, state, store, batch).as_text()


def _gather_and_step(
    step_fn: StepFn, key: PRNGKeyArray, state: TrainState, store: Store | None, batch: PyTree
) -> tuple[TrainState, StepInfo]:
    if store is not None:
        batch = store.gather(batch)
    return step_fn(key, state, batch)


def _stack_batches(batches: Iterable[PyTree]) -> Iterator[tuple[int, PyTree]]:
    """Yield `(batch_count, stack)` for consecutive batches of equal shape.

    Each stack is zero-padded to a length that depends only on the size of a batch, so that each
    batch shape compiles once.
    """
    for _, equal_shape_batches in groupby(batches, _get_leaf_shapes):
        for first_batch in equal_shape_batches:
            batch_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(first_batch))
            stack_length = int(np.clip(_MAX_STACK_BYTES // batch_bytes, 1, _MAX_STACK_LENGTH))
            group = [first_batch, *islice(equal_shape_batches, stack_length - 1)]  # noqa: B031
            yield len(group), jax.tree.map(partial(_stack_and_pad, stack_length), *group)


def _get_leaf_shapes(batch: PyTree) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(batch)]


def _stack_and_pad(length: int, *leaves: np.ndarray) -> np.ndarray:
    padded = np.zeros((length, *leaves[0].shape), leaves[0].dtype)
    np.stack(leaves, out=padded[: len(leaves)])
    return padded


@jit_with_fast_compile(static_argnames=("step_fn", "mesh"), donate_argnames="state")
def _take_steps(
    step_fn: StepFn,
    mesh: Mesh | None,
    key: PRNGKeyArray,
    state: TrainState,
    store: Store | None,
    stack: PyTree,
    step_range: Array,
) -> tuple[TrainState, StepInfo]:
    """Take one step on each batch of `stack[start_index:stop_index]`.

    `step_range` is `(first_step, start_index, stop_index)`, where `first_step` is the global step
    index of `stack[0]`. The result's `StepInfo` has the length of `stack`, with 0 at other indices.
    """
    first_step, start_index, stop_index = step_range

    @jax.jit  # so that `eval_shape` and the loop share one trace
    def take_step(index: Array, state: TrainState) -> tuple[TrainState, StepInfo]:
        batch = jax.tree.map(itemgetter(index), stack)
        batch = devices.constrain_sharding(batch, mesh, shard=True)
        step_key = jax.random.fold_in(key, first_step + index)
        new_state, info = _gather_and_step(step_fn, step_key, state, store, batch)
        # The carry of a loop must keep its dtypes, which mixed precision would promote.
        new_state = jax.tree.map(_match_dtype, new_state, state)
        return devices.constrain_sharding((new_state, info), mesh, shard=False)

    def record_step(
        index: Array, carry: tuple[TrainState, StepInfo]
    ) -> tuple[TrainState, StepInfo]:
        state, infos = carry
        state, info = take_step(index, state)
        return state, jax.tree.map(lambda series, value: series.at[index].set(value), infos, info)

    stack_length = len(jax.tree.leaves(stack)[0])
    _, abstract_info = take_step.eval_shape(start_index, state)
    initial_infos = jax.tree.map(lambda leaf: jnp.zeros(stack_length, leaf.dtype), abstract_info)
    final_carry = jax.lax.fori_loop(start_index, stop_index, record_step, (state, initial_infos))
    return devices.constrain_sharding(final_carry, mesh, shard=False)


def _match_dtype(array: Array, template: Array) -> Array:
    return array if array.dtype == template.dtype else array.astype(template.dtype)
