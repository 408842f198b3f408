"""The optimizer of the built-in models, its learning-rate schedule, and parameter averaging."""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from hlvae_jax.core.training.steps import Optimizer, TrainState

_MAX_GRADIENT_NORM = 1.0  # so that one outlier cannot inflate Adam's second moment and stall it
_SECOND_MOMENT_DECAY = 0.99


class AverageState(NamedTuple):
    """The state of `with_average`: the step count, and the averaged parameters as one vector."""

    step_count: Array
    flat_average: Array


def optimizer(
    learning_rate: optax.ScalarOrSchedule,
    *,
    speed: float = 3.0,
    weight_decay: float = 0.0,
    other_decay: float = 0.0,
) -> Optimizer:
    """Build AdamW with gradient clipping, and a higher learning rate outside the weight matrices.

    A weight matrix is a parameter with "kernel" in its name. Each other parameter, such as a length
    scale or a column's gain, acts alone and must move far from its initial value.

    Parameters
    ----------
    learning_rate
        A number or an optax schedule.
    speed
        The learning-rate multiplier of all parameters but the weight matrices.
    weight_decay, other_decay
        The decoupled weight decay of the weight matrices, and that of the other parameters.

    Returns
    -------
    An optax optimizer.

    Examples
    --------
    >>> optimizer = core.optimizers.optimizer(0.01, weight_decay=0.5)
    """

    def adjust_update(path: tuple, update: Array, param: Array) -> Array:
        if "kernel" in str(path[-1]):
            return update + weight_decay * param
        return speed * (update + other_decay * param)

    def adjust_updates(updates: PyTree, params: PyTree) -> PyTree:
        return jax.tree.map_with_path(adjust_update, updates, params)

    clipped_adam = optax.chain(
        optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.scale_by_adam(b2=_SECOND_MOMENT_DECAY)
    )
    return optax.chain(
        optax.flatten(clipped_adam),  # as one vector, hundreds of leaves compile to a few loops
        optax.stateless(adjust_updates),
        optax.scale_by_learning_rate(learning_rate),
    )


@cache  # returning the same object lets a second fit reuse the compiled step
def annealed(steps: int, peak: float = 3e-3, **options: float) -> Optimizer:
    """Build `optimizer` with linear warm-up over 5% of `steps`, then cosine decay to `peak` / 100.

    Parameters
    ----------
    steps, peak
        The number of training steps, and the maximum learning rate.
    **options
        The keyword arguments of `optimizer`.

    Returns
    -------
    An optax optimizer.

    Examples
    --------
    >>> optimizer = core.optimizers.annealed(2000, weight_decay=0.25)
    """
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=0,
        peak_value=peak,
        warmup_steps=steps // 20,
        decay_steps=steps,
        end_value=peak / 100,
    )
    return optimizer(schedule, **options)


def with_average(inner: Optimizer, memory: float) -> Optimizer:
    """Wrap `inner` so that it tracks a running average of the parameters, which `averaged` reads.

    At step t, average ← average + (params − average) / (1 + memory · t). Averaging replaces
    learning-rate decay when the number of steps is not known in advance.

    Parameters
    ----------
    inner
        Any optax optimizer.
    memory
        The averaging fraction: the average covers about this fraction of the steps so far.

    Returns
    -------
    An optax optimizer that takes the same steps as `inner`.

    Examples
    --------
    >>> optimizer = core.optimizers.with_average(core.optimizers.optimizer(0.01), memory=0.2)
    """

    # The average is one vector, so that it compiles to one loop.
    def init(params: PyTree) -> AverageState:
        flat_params, _ = ravel_pytree(params)
        return AverageState(jnp.zeros(()), jnp.copy(flat_params))

    def update(updates: PyTree, state: AverageState, params: PyTree) -> tuple[PyTree, AverageState]:
        flat_params, _ = ravel_pytree(params)
        increment = (flat_params - state.flat_average) / (1 + memory * state.step_count)
        return updates, AverageState(state.step_count + 1, state.flat_average + increment)

    return optax.chain(inner, optax.GradientTransformation(init, update))


def averaged(state: TrainState) -> TrainState:
    """Return `state` with its parameters replaced by their running average, for prediction.

    Parameters
    ----------
    state
        A state whose optimizer comes from `with_average`.

    Returns
    -------
    A state with the averaged parameters, and no optimizer.

    Examples
    --------
    >>> optimizer = core.optimizers.with_average(core.optimizers.optimizer(0.01), memory=0.2)
    >>> start = core.TrainState({"w": jnp.ones(2)}, {}, optimizer.init({"w": jnp.ones(2)}))
    >>> core.optimizers.averaged(start).params["w"].tolist()
    [1.0, 1.0]
    """
    leaves, structure = jax.tree.flatten(state.params)
    flat_average = state.opt_state[-1].flat_average
    if not isinstance(flat_average, jax.core.Tracer):
        flat_average = np.asarray(flat_average)  # splitting in NumPy avoids compilation
    split_indices = np.cumsum([leaf.size for leaf in leaves[:-1]])
    segments = np.split(flat_average, split_indices)
    averaged_leaves = [
        np.reshape(segment, np.shape(leaf)) for segment, leaf in zip(segments, leaves, strict=True)
    ]
    params = jax.tree.unflatten(structure, averaged_leaves)
    return TrainState(jax.device_put(params), state.buffers, ())
