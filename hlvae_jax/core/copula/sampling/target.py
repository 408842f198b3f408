"""The posterior that the sampler targets: the minibatches on the devices, and passes over them."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from hlvae_jax.core.backend import devices
from hlvae_jax.core.backend.threads import map_in_threads
from hlvae_jax.core.copula.latent import batched
from hlvae_jax.core.copula.latent.posterior import Sites
from hlvae_jax.core.copula.log_density import Minibatch
from hlvae_jax.core.copula.minibatches import Minibatches
from hlvae_jax.core.copula.sampling import langevin
from hlvae_jax.core.copula.sampling.position import Evaluation, Position, evaluate_gradients
from hlvae_jax.core.copula.sampling.settings import Settings
from hlvae_jax.core.training.loop import DivergenceError


class Target:
    """The log posterior of `batches`, with its data on the devices of `mesh`.

    Minibatches stay on the devices as far as they fit, and the others are streamed. The EP sites
    and the control variates are those of the warm-up, from which every chain starts.

    `on_evaluation_fn` runs before each evaluation of a minibatch, and may raise an exception.
    """

    def __init__(
        self,
        batches: Minibatches,
        settings: Settings,
        mesh: Mesh | None,
        on_evaluation_fn: Callable[[], None],
    ) -> None:
        self.batches = batches
        self.settings = settings
        self.mesh = mesh
        self._on_evaluation_fn = on_evaluation_fn
        self.dtype = jax.dtypes.canonicalize_dtype(float)
        self.constants = self.replicate_arrays(batches.constants)

        batch_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(batches[0]))
        cache_size = int(devices.get_max_data_bytes() // batch_bytes)
        self.get_batch = lru_cache(cache_size)(partial(_load_batch, batches, mesh, self.dtype))
        self.sites: dict[int, Sites] = {}
        self.control_variates: list[langevin.ControlVariate] = []

    def __len__(self) -> int:
        return len(self.batches)

    def replicate_arrays(self, arrays: PyTree) -> PyTree:
        """Return `arrays` on every device, in the sampler's precision."""
        return devices.replicate_arrays(_convert_floats(arrays, self.dtype), self.mesh)

    def set_weight_variances(self, variances: np.ndarray) -> None:
        """Replace the prior variances of the mean's weights."""
        self.constants = self.replicate_arrays(
            self.batches.constants.with_weight_variances(variances)
        )

    def get_host_batch(self, batch_index: int) -> Minibatch:
        """Return a minibatch on the host. With several processes, none has all of its shards."""
        if devices.is_multiprocess(self.mesh):
            return self.batches[batch_index]
        return jax.tree.map(np.asarray, self.get_batch(batch_index))

    def get_sites(self, batch_index: int) -> Sites:
        """Return the warm-up's sites of a minibatch, as those of one chain."""
        if batch_index not in self.sites:
            bounds = self.get_host_batch(batch_index).block.interval_bounds
            self.sites[batch_index] = self.replicate_arrays(batched.initialize_sites(bounds[None]))
        return self.sites[batch_index]

    def evaluate_batch(
        self, position: Position, batch_index: int, sites: Sites | None = None
    ) -> Evaluation:
        """Return the gradients on one minibatch, by default at the warm-up's sites."""
        self._on_evaluation_fn()
        inputs = position, self.get_batch(batch_index), sites or self.get_sites(batch_index)
        return evaluate_gradients(self.batches.model.terms, self.mesh, self.constants, *inputs)

    def sweep_batch(self, position: Position, batch_index: int) -> Evaluation:
        """Return `evaluate_batch`'s result, and keep the sites of its EP sweep."""
        evaluation = self.evaluate_batch(position, batch_index)
        self.sites[batch_index] = evaluation.sweep.sites
        return evaluation

    def map_tasks[Result](
        self, task_fn: Callable[[Any], Result], arguments: Sequence
    ) -> Iterator[Result]:
        """Map `task_fn` in threads; or with a mesh in order, which its collectives need."""
        return map(task_fn, arguments) if self.mesh else map_in_threads(task_fn, arguments)

    def set_anchor(self, gradients: list[Position]) -> None:
        """Set the control variates from each minibatch's likelihood gradient at one position."""
        mean = jax.tree.map(lambda *leaves: sum(leaves, np.zeros(1)) / len(self), *gradients)
        scale = self.replicate_arrays(float(len(self)))
        self.control_variates = [
            langevin.ControlVariate(
                self.replicate_arrays(jax.tree.map(lambda x, y: (x - y)[0], gradient, mean)), scale
            )
            for gradient in gradients
        ]

    def step_chains(
        self,
        keys: PRNGKeyArray,
        state: langevin.State,
        metric: langevin.Metric,
        sites: dict[int, Sites],
        batch_index: int,
    ) -> tuple[langevin.State, langevin.Info]:
        """Take a Langevin step on one minibatch, and update the chains' `sites` in place."""
        self._on_evaluation_fn()
        if batch_index not in sites:
            sites[batch_index] = self.repeat_chain(self.get_sites(batch_index), len(keys))
        state, info = langevin.step(
            keys,
            state,
            self.get_batch(batch_index),
            sites[batch_index],
            self.control_variates[batch_index],
            model=self.batches.model,
            constants=self.constants,
            metric=metric,
            dynamics=self.settings.dynamics,
            mesh=self.mesh,
        )
        sites[batch_index] = info.sites
        return state, info

    def repeat_chain(self, arrays: PyTree, chain_count: int) -> PyTree:
        """Return the `arrays` of one chain as those of `chain_count` chains."""
        if chain_count == 1:
            return arrays
        return self.replicate_arrays(
            jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf), chain_count, 0), arrays)
        )


def shuffle_batches(rng: np.random.Generator, batch_count: int) -> Iterator[int]:
    """Yield batch indices without end, as shuffled passes."""
    while True:
        yield from rng.permutation(batch_count).tolist()


def fetch_finite(arrays: PyTree) -> PyTree:
    """Return `arrays` on the host, or raise `DivergenceError` if an entry is not finite."""
    arrays = jax.tree.map(np.asarray, arrays)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(arrays)):
        raise DivergenceError(
            "The gradient of the copula model's log likelihood is not finite. Check for values "
            "or covariates that differ from the others by many orders of magnitude."
        )
    return arrays


def _load_batch(batches: Minibatches, mesh: Mesh | None, dtype: Any, batch_index: int) -> Minibatch:
    return devices.shard_arrays(_convert_floats(batches[batch_index], dtype), mesh)


def _convert_floats(arrays: PyTree, dtype: Any) -> PyTree:
    def convert_leaf(leaf: Any) -> Any:
        if devices.is_prng_key(leaf):
            return leaf
        return np.asarray(leaf, dtype if np.asarray(leaf).dtype.kind == "f" else None)

    return jax.tree.map(convert_leaf, arrays)
