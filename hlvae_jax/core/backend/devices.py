"""Device placement and data parallelism.

With several devices, the model is replicated and the subjects of each batch are sharded.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from itertools import chain, pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

_MESH_AXIS = "subjects"
_MAX_DATA_MEMORY_FRACTION = 1 / 8  # Padding can double the memory that the data occupy.
_MAX_CPU_DATA_BYTES = 2**27  # The host has the data already, so a large copy gains nothing.


def get_platform() -> str:
    """Return the platform of the default device, which `jax.default_device` may override."""
    device = jax.config.jax_default_device or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def is_cpu_platform() -> bool:
    """Return whether to use the CPU code paths. The accelerator paths give the same values."""
    return get_platform() == "cpu"


def select_network_dtype(inputs: Array) -> jnp.dtype:
    """Return the networks' compute dtype: bfloat16 on an accelerator, unless `inputs` are float64.

    Otherwise it is the dtype of `inputs`, promoted to at least float32.
    """
    promoted_dtype = jnp.promote_types(inputs.dtype, jnp.float32)
    if is_cpu_platform() or promoted_dtype == jnp.float64:
        return promoted_dtype
    return jnp.dtype(jnp.bfloat16)


def use_full_precision[**Arguments, Result](
    fn: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `fn` to multiply matrices in full float32, which accelerators round by default."""

    @wraps(fn)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return fn(*args, **kwargs)

    return wrapper


def get_max_data_bytes() -> float:
    """Return the size of the data that may stay on the device throughout training."""
    memory_stats = jax.device_put(0).device.memory_stats() or {}
    device_bytes = memory_stats.get("bytes_limit")
    return _MAX_DATA_MEMORY_FRACTION * device_bytes if device_bytes else _MAX_CPU_DATA_BYTES


def has_device_capacity(arrays: PyTree) -> bool:
    """Return whether `arrays` are small enough to stay on the device throughout training."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(arrays)) <= get_max_data_bytes()


def build_mesh() -> Mesh | None:
    """Return a mesh of all processes' devices; None for one device or in `jax.default_device`."""
    if jax.device_count() == 1 or jax.config.jax_default_device is not None:
        return None
    return Mesh(jax.devices(), _MESH_AXIS)


def use_local_device() -> AbstractContextManager:
    """Return a context in which `build_mesh` is None, and the default device is unchanged.

    Work in another thread, or in one process alone, cannot take part in a mesh's collectives.
    """
    return jax.default_device(jax.local_devices()[0]) if build_mesh() else nullcontext()


def replicate_arrays(arrays: PyTree, mesh: Mesh | None) -> PyTree:
    """Copy `arrays` to every device of `mesh`. All processes must pass the same values."""
    return _distribute_arrays(arrays, mesh, PartitionSpec())


def shard_arrays(arrays: PyTree, mesh: Mesh | None) -> PyTree:
    """Divide axis 0 of `arrays` among the devices of `mesh`. All processes pass the same values."""
    return _distribute_arrays(arrays, mesh, PartitionSpec(_MESH_AXIS))


def _distribute_arrays(arrays: PyTree, mesh: Mesh | None, spec: PartitionSpec) -> PyTree:
    if mesh is None:
        return jax.device_put(arrays)

    def distribute_leaf(leaf: Array) -> Array:
        if is_prng_key(leaf):
            key_data = distribute_leaf(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(leaf))
        host_array = np.array(leaf, jnp.result_type(leaf))
        sharding = NamedSharding(mesh, spec)
        return jax.make_array_from_callback(host_array.shape, sharding, host_array.__getitem__)

    return jax.tree.map(distribute_leaf, arrays)


def is_prng_key(leaf: Array) -> bool:
    """Return whether `leaf` is an array of PRNG keys, which has no NumPy dtype."""
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def copy_to_local_device(arrays: PyTree, mesh: Mesh | None = None) -> PyTree:
    """Copy `arrays` to this process's default device. The copy stays valid if they are donated."""
    if mesh is not None:
        arrays = jax.device_get(arrays)
    return jax.device_put(arrays, may_alias=False)


def fetch_results(results: Iterable[PyTree]) -> Iterator[PyTree]:
    """Yield each of `results` on the host.

    The next result is dispatched before the transfer blocks, so the device is never idle.
    """
    with_successors = pairwise(chain(results, [None]))
    return (jax.device_get(result) for result, _ in with_successors)


def constrain_sharding(arrays: PyTree, mesh: Mesh | None, *, shard: bool) -> PyTree:
    """Under `jit`, shard axis 0 of `arrays` over `mesh` if `shard`, or else replicate them."""
    if mesh is None:
        return arrays

    def constrain_leaf(leaf: Array) -> Array:
        spec = PartitionSpec(_MESH_AXIS) if shard and jnp.ndim(leaf) else PartitionSpec()
        return jax.lax.with_sharding_constraint(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(constrain_leaf, arrays)


def is_multiprocess(mesh: Mesh | None) -> bool:
    """Return whether `mesh` includes devices of other processes."""
    return mesh is not None and jax.process_count() > 1


def broadcast_scalar(value: float, mesh: Mesh | None) -> float:
    """Return the `value` of process 0, so that all processes take the same branch."""
    if not is_multiprocess(mesh):
        return value
    return float(multihost_utils.broadcast_one_to_all(np.float32(value)))


def check_equal_across_processes(text: str, mesh: Mesh | None, message: str) -> None:
    """Raise `ValueError(message)` in every process unless all pass the same `text`.

    `text` must have the same length in all processes.
    """
    if not is_multiprocess(mesh):
        return
    bytes_by_process = multihost_utils.process_allgather(np.frombuffer(text.encode(), np.uint8))
    if (bytes_by_process != bytes_by_process[0]).any():
        raise ValueError(message)
