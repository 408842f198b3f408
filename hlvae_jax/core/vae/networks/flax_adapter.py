"""One interface to any Flax network, Linen or NNX, in training mode or in evaluation mode.

Variables have Linen's form: a dict of "params" and of other collections, such as "batch_stats".
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.devices import is_prng_key

Network = Any  # a Linen or NNX module

# The conventional mode flags of `__call__` that are true in training, and in evaluation.
_TRAINING_FLAGS = "train", "training", "is_training"
_EVALUATION_FLAGS = "deterministic", "use_running_average"


@jax.tree_util.register_static
class _StaticFlag(IntEnum):
    """A boolean that is a pytree without leaves, so that no transform traces it."""

    FALSE = 0
    TRUE = 1


class _NnxAdapter:
    """A hashable, functional wrapper of an NNX module. The module itself is never mutated."""

    def __init__(self, module: Any) -> None:
        self._graph, params, self._rng_state, other_state = _split_nnx_module(module)
        self._initial_states = {"params": params, "state": other_state}

    def get_initial_variables(self) -> PyTree:
        """Return the module's non-empty collections, each as a dict from path to array."""
        collections = {name: _index_by_path(state) for name, state in self._initial_states.items()}
        return {name: arrays for name, arrays in collections.items() if arrays}

    def apply(
        self, variables: PyTree, inputs: Array, key: PRNGKeyArray | None
    ) -> tuple[PyTree, PyTree]:
        """Return the outputs and the updated collections. A `key` selects training mode."""
        from flax import nnx

        states = []
        for name, initial_state in self._initial_states.items():
            leaves = [variables[name][path] for path in _index_by_path(initial_state)]
            states.append(jax.tree.unflatten(jax.tree.structure(initial_state), leaves))
        module = nnx.merge(self._graph, *states, self._build_rng_state(key), copy=True)
        if key is None:
            module.eval()
        else:
            module.train()
        outputs = module(inputs)
        *_, other_state = _split_nnx_module(module)
        statistics = _index_by_path(other_state)
        return outputs, {"state": statistics} if statistics else {}

    def _build_rng_state(self, key: PRNGKeyArray | None) -> PyTree:
        """Return the module's RNG state, with each of its keys derived from `key` if given."""
        leaves, structure = jax.tree.flatten(self._rng_state)
        if key is not None:
            leaves = [
                jax.random.fold_in(key, index) if is_prng_key(leaf) else leaf
                for index, leaf in enumerate(leaves)
            ]
        return jax.tree.unflatten(structure, leaves)


@dataclass(frozen=True, eq=False)
class TrainingNetwork:
    """A network in training mode for one step. `apply` writes its new statistics to `updates`."""

    network: Network
    key: PRNGKeyArray
    row_mask: Bool[Array, " rows"]  # false for padding rows
    updates: dict[str, PyTree] = field(default_factory=dict)


def is_network(value: Any) -> bool:
    """Return whether `value` is a Linen or an NNX module."""
    return isinstance(value, nn.Module) or _is_nnx_module(value)


def make_hashable(network: Network) -> Network:
    """Return a Linen module unchanged, and an NNX module in a hashable wrapper."""
    return _NnxAdapter(network) if _is_nnx_module(network) else network


def init(network: Network, key: PRNGKeyArray, inputs: Array) -> tuple[PyTree, PyTree]:
    """Return the outputs and the initial variables. An NNX module already has its variables."""
    if isinstance(network, _NnxAdapter):
        variables = network.get_initial_variables()
        outputs, _ = network.apply(variables, inputs, None)
        return outputs, variables
    args, kwargs = _build_arguments(network, inputs, training=False)
    return network.init_with_output(key, *args, **kwargs)


def apply(network: Network, variables: PyTree, inputs: Array) -> PyTree:
    """Return the outputs of `network`, in evaluation mode unless it is a `TrainingNetwork`."""
    if not isinstance(network, TrainingNetwork):
        outputs, _ = _run_network(network, variables, inputs, None)
        return outputs
    has_statistics = any(collection != "params" for collection in variables)
    if has_statistics:
        inputs = _replace_padding_rows(inputs, network.row_mask)
    outputs, updates = _run_network(network.network, variables, inputs, network.key)
    network.updates.update(updates)
    return outputs


def _replace_padding_rows(inputs: Array, row_mask: Array) -> Array:
    """Replace padding rows by copies of data rows, so that they do not bias batch statistics."""
    data_row_indices = jnp.argsort(~row_mask, stable=True)
    row_indices = jnp.arange(len(inputs))
    replacement_indices = data_row_indices[row_indices % jnp.maximum(row_mask.sum(), 1)]
    return inputs[jnp.where(row_mask, row_indices, replacement_indices)]


def _is_nnx_module(value: Any) -> bool:
    # NNX is slow to import, and is already imported if an NNX module exists.
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Module)


def _run_network(
    network: Network, variables: PyTree, inputs: Array, key: PRNGKeyArray | None
) -> tuple[PyTree, PyTree]:
    """Return the outputs and the updated collections. A `key` selects training mode."""
    if isinstance(network, _NnxAdapter):
        return network.apply(variables, inputs, key)
    args, kwargs = _build_arguments(network, inputs, training=key is not None)
    if key is None:
        return network.apply(variables, *args, **kwargs), {}
    mutable = [collection for collection in variables if collection != "params"]
    # Every RNG stream, such as "dropout", falls back on the stream "params".
    return network.apply(variables, *args, rngs={"params": key}, mutable=mutable, **kwargs)


def _build_arguments(network: Network, inputs: Array, *, training: bool) -> tuple[tuple, dict]:
    """Return the arguments of `network.__call__`: `inputs`, and the mode flags that it accepts."""
    method = type(network).__call__
    signature = inspect.signature(method)
    flags = dict.fromkeys(_TRAINING_FLAGS, training)
    flags |= dict.fromkeys(_EVALUATION_FLAGS, not training)
    flags = {name: flag for name, flag in flags.items() if name in signature.parameters}
    if not flags or not _is_lifted(method):
        return (inputs,), flags

    # A lifted transform counts positional arguments for `static_argnums` and `in_axes`, and may
    # trace any argument that these do not name.
    static_flags = {name: _StaticFlag(flag) for name, flag in flags.items()}
    call = signature.bind(network, inputs, **static_flags)
    call.apply_defaults()
    parameter_names = list(signature.parameters)
    last_flag_index = max(map(parameter_names.index, flags))
    for name in parameter_names[last_flag_index + 1 :]:  # omitted, so their defaults are not traced
        del call.arguments[name]
    return call.args[1:], call.kwargs


def _is_lifted(method: Callable) -> bool:
    """Return whether a transform such as `nn.remat` or `nn.jit` wraps `method`."""

    def is_transform(function: Any) -> bool:
        return getattr(function, "__globals__", None) is vars(nn.transforms)

    return is_transform(inspect.unwrap(method, stop=is_transform))


def _split_nnx_module(module: Any) -> Any:
    """Return the graph definition, the parameters, the RNG state and all other state."""
    from flax import nnx

    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def _index_by_path(state: PyTree) -> dict[str, Array]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
