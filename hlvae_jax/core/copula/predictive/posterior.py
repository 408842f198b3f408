"""The `Posterior` of the copula model.

One implementation runs in two ways. Given a `Dataset`, NumPy runs it on the host, in float64 and
with no compilation by column or by size. Given a `Batch`, each method is one pure, jitted function.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.compilation import is_tracing, jit_with_fast_compile
from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.backend.namespaces import AnyArray, get_namespace
from hlvae_jax.core.copula.predictive.conditioning import (
    LatentPosterior,
    Marginals,
    find_missing_cells,
)
from hlvae_jax.core.copula.predictive.reference import ReferenceTerms
from hlvae_jax.core.copula.predictive.summaries import Summarizer
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.predictive.predictor import Posterior, Values
from hlvae_jax.core.training.steps import TrainState


class CopulaPosterior(Posterior):
    """Summaries of the missing and censored cells. They need no draws, and ignore `n_draws`.

    With `reference`, the joint draws are reference-based.
    """

    def __init__(
        self,
        model: Any,
        state: TrainState,
        data: Dataset | Batch | None = None,
        latents: Marginals | None = None,
        reference: ReferenceTerms | None = None,
    ) -> None:
        super().__init__(model, state, data, latents)
        self._reference = reference

    def expectations(self, *, n_draws: int = 64) -> list[np.ndarray]:
        return self._summarize(Summarizer.compute_expectations)

    def mean(self, *, n_draws: int = 64) -> Values:
        return self._summarize(Summarizer.compute_points)

    def quantiles(
        self,
        probabilities: Sequence[float] | np.ndarray,
        output_mask: Bool[np.ndarray, "rows columns"] | None = None,
        *,
        n_draws: int = 1024,
    ) -> Float[Any, "probabilities *rows columns"]:
        xp = get_namespace(*jax.tree.leaves(probabilities))
        return self._summarize(
            Summarizer.compute_quantiles,
            output_mask,
            probabilities=xp.asarray(probabilities, float),
        )

    def log_prob(self, values: Values, *, n_draws: int = 256) -> Values:
        expected_shape = self.latents.values.shape
        chex.assert_shape(values, expected_shape, custom_message="Pass one value for each cell.")
        return self._summarize(Summarizer.compute_log_probs, values)

    def samples(self, key: PRNGKeyArray) -> Iterator[Values]:
        data = self.data
        for draw_index in itertools.count():
            draw = self.sample_cells(key, draw_index)
            missing_mask = find_missing_cells(data.values, data.censored)
            if isinstance(data, Batch):
                missing_mask |= ~data.observed
            yield get_namespace(draw).where(missing_mask, draw, data.values)

    def sample_cells(self, key: PRNGKeyArray, draw_index: int, stream: int = 0) -> Values:
        """Return a joint draw of every cell, with the parameters of that index in `samples(key)`.

        Each `stream` has independent noise. That of `samples` is 0.
        """
        if isinstance(self.data, Batch):
            return _sample_batch(self.model, self.state[:2], self.data, key, draw_index, stream)
        return self._latent_posterior.sample(key, draw_index, stream)

    @cached_property
    def _host_state(self) -> TrainState:
        return copy_to_host(self.state)

    @cached_property
    def _latent_posterior(self) -> LatentPosterior:
        return LatentPosterior(self.model, self._host_state, self.data, self._reference)

    def _infer_latents(self) -> Marginals:
        if isinstance(self.data, Batch):
            return _infer_batch(self.model, self.state[:2], self.data)
        return self.model.infer_marginals(self._host_state, self.data)

    def _summarize(self, method: Callable, *cell_arrays: AnyArray, **options: AnyArray) -> PyTree:
        """Call a `method` of `Summarizer`. `cell_arrays` have the shape of the values."""
        inputs = self.latents, cell_arrays, options
        if is_tracing() or self.latents.values.ndim > 2:
            return _summarize_batch(self.model, method, self.state[:2], *inputs)
        marginals, cell_arrays, options = jax.tree.map(np.asarray, inputs)
        return method(Summarizer(self.model, self._host_state, marginals), *cell_arrays, **options)


def copy_to_host(state: TrainState) -> TrainState:
    """Return the parameters and buffers of `state` as NumPy arrays, which those of a fit are."""
    params, buffers = jax.tree.map(np.asarray, state[:2])
    return TrainState(params, buffers, ())


def _cast_floats(arrays: PyTree) -> PyTree:
    """Give all floats JAX's default dtype, which is float64 if that is enabled."""

    def cast_leaf(leaf: Array) -> Array:
        return jnp.asarray(leaf, float if jnp.issubdtype(leaf.dtype, jnp.floating) else None)

    return jax.tree.map(cast_leaf, arrays)


def _build_state(arrays: PyTree) -> TrainState:
    params, buffers = _cast_floats(arrays)
    return TrainState(params, buffers, ())


@jit_with_fast_compile(static_argnums=0)
@use_full_precision
def _infer_batch(model: Any, arrays: PyTree, batch: Batch) -> Marginals:
    return model.infer_marginals(_build_state(arrays), _cast_floats(batch))


@jit_with_fast_compile(static_argnums=0)
@use_full_precision
def _sample_batch(
    model: Any, arrays: PyTree, batch: Batch, key: PRNGKeyArray, draw_index: Array, stream: Array
) -> Array:
    state = _build_state(arrays)
    return LatentPosterior(model, state, _cast_floats(batch)).sample(key, draw_index, stream)


@jit_with_fast_compile(static_argnums=(0, 1))
@use_full_precision
def _summarize_batch(
    model: Any,
    method: Callable,
    arrays: PyTree,
    marginals: Marginals,
    cell_arrays: PyTree,
    options: PyTree,
) -> PyTree:
    row_shape = marginals.values.shape[:-1]

    def flatten_rows(array: Array) -> Array:
        return jax.lax.collapse(array, 0, len(row_shape))

    def unflatten_rows(array: Array) -> Array:
        return array.reshape(*array.shape[:-2], *row_shape, array.shape[-1])

    marginals, cell_arrays = jax.tree.map(flatten_rows, _cast_floats((marginals, cell_arrays)))
    summarizer = Summarizer(model, _build_state(arrays), marginals)
    return jax.tree.map(unflatten_rows, method(summarizer, *cell_arrays, **options))
