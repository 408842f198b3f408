"""Prediction by the models whose predictive distribution is a stack of mixtures.

Given a `Batch`, or inside a transformation, every method is a pure function. Given a `Dataset`, it
processes chunks of rows on the host, in bounded memory, and keeps the row order. Summaries use
fixed draws that all rows share, so a row's result is deterministic and independent of its index.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import random
from hlvae_jax.core.backend.chunks import iterate_chunks, map_row_chunks
from hlvae_jax.core.backend.compilation import is_tracing, jit_with_fast_compile
from hlvae_jax.core.data.batch import Batch, Batches, check_traceable
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.likelihoods import mixture
from hlvae_jax.core.predictive.predictor import Posterior, Predictor, RowLatents, Values
from hlvae_jax.core.training.steps import TrainState

_MAX_CHUNK_ROWS = 256
_MAX_CHUNK_ENTRIES = 2**20  # of the draws of one chunk, which should fit in the CPU cache
# A mixture that needs no draws costs about as much as this many draws, and needs this many rows in
# a chunk to amortize reading its parameters.
_CLOSED_FORM_DRAW_COUNT = 64
_CLOSED_FORM_MIN_ROWS = 32
# The limits of one call that draws from the cells' marginals.
_MAX_SAMPLED_CELLS = 256
_MAX_SAMPLED_ROWS = 16


class MixturePosterior(Posterior):
    """The posterior of a `MixturePredictor`."""

    model: MixturePredictor

    def expectations(self, *, n_draws: int = 64) -> list[np.ndarray]:
        expectations, _ = self._map_rows(_compute_means, n_draws)
        return expectations

    def mean(self, *, n_draws: int = 64) -> Values:
        _, points = self._map_rows(_compute_means, n_draws)
        return points

    def log_prob(self, values: Values, *, n_draws: int = 256) -> Values:
        expected_shape = (*self._row_shape, self.model.likelihood.n_columns)
        chex.assert_shape(values, expected_shape, custom_message="Pass one value for each cell.")
        return self._map_rows(_compute_log_prob, n_draws, values)

    def quantiles(
        self,
        probabilities: Sequence[float] | np.ndarray,
        output_mask: Bool[np.ndarray, "rows columns"] | None = None,
        *,
        n_draws: int = 1024,
    ) -> Float[Any, "probabilities *rows columns"]:
        """Return order statistics of about `n_draws` stratified draws of each cell."""
        if not self._is_pure:
            return self._compute_quantiles_on_host(probabilities, output_mask, n_draws)
        quantiles = self._map_rows(partial(_compute_quantiles, probabilities), n_draws)
        return quantiles if output_mask is None else jnp.where(output_mask, quantiles, jnp.nan)

    def samples(self, key: PRNGKeyArray) -> Iterator[Values]:
        data = self.data
        arrays = self.state[:2]

        def sample_batch(draw_key: PRNGKeyArray, row_indices: np.ndarray, batch: Batch) -> Array:
            return self.model.sample_batch(draw_key, row_indices[0, 0], arrays, batch)

        for draw_index in itertools.count():
            draw_key = jax.random.fold_in(key, draw_index)
            if isinstance(data, Batch):
                draw = self.model.sample_batch(draw_key, 0, arrays, data)
                yield jnp.where(data.observed, data.values, draw)
            else:
                draw = self.model.batches(data).map_batches(partial(sample_batch, draw_key))
                yield np.where(np.isnan(data.values), draw, data.values)

    def _infer_latents(self) -> RowLatents:
        infer_fn = partial(self.model.infer_batch, self.state.params, self.state.buffers)
        if isinstance(self.data, Batch):
            return infer_fn(self.data)
        return self.model.batches(self.data).map_batches(lambda _, batch: infer_fn(batch))

    @property
    def _row_shape(self) -> tuple[int, ...]:
        return self.latents[0].shape[:-1]

    @property
    def _is_pure(self) -> bool:
        """Whether the call is traced, or the rows are those of a `Batch`."""
        return is_tracing() or len(self._row_shape) != 1

    def _compute_chunk_size(self, draw_count: int) -> int:
        min_rows = 1
        if not self.model.needs_draws:
            draw_count = _CLOSED_FORM_DRAW_COUNT
            min_rows = _CLOSED_FORM_MIN_ROWS
        width = max(self.model.likelihood.n_outputs, self.latents[0].shape[1])
        return int(np.clip(_MAX_CHUNK_ENTRIES // (draw_count * width), min_rows, _MAX_CHUNK_ROWS))

    def _map_rows(self, summary_fn: Callable, draw_count: int, *row_arrays: PyTree) -> PyTree:
        """Return `summary_fn(model, draw_count, params, buffers, latents, *row_arrays)`."""
        rows_fn = partial(summary_fn, self.model, draw_count, self.state.params, self.state.buffers)
        inputs = self.latents, *row_arrays
        if not self._is_pure:
            return map_row_chunks(rows_fn, self._compute_chunk_size(draw_count), *inputs)

        def flatten_rows(array: Array) -> Array:
            return array.reshape(math.prod(self._row_shape), array.shape[-1])

        def unflatten_rows(array: Array) -> Array:
            return array.reshape(*array.shape[:-2], *self._row_shape, array.shape[-1])

        outputs = rows_fn(*jax.tree.map(flatten_rows, inputs))
        return jax.tree.map(unflatten_rows, outputs)

    def _compute_quantiles_on_host(
        self, probabilities: Any, output_mask: np.ndarray | None, draw_count: int
    ) -> Float[np.ndarray, "probabilities rows columns"]:
        (row_count,) = self._row_shape
        column_count = self.model.likelihood.n_columns
        if output_mask is None:
            output_mask = np.ones((row_count, column_count), bool)
        quantiles = np.empty((row_count, column_count, len(probabilities)), self.latents[0].dtype)
        rows_per_call = int(np.clip(_MAX_SAMPLED_CELLS // column_count, 1, _MAX_SAMPLED_ROWS))
        chunk_size = self._compute_chunk_size(draw_count)
        for row_indices in iterate_chunks(np.arange(row_count), chunk_size, pad_last_chunk=True):
            chunk_latents = self.latents.take(row_indices)
            stack = _build_mixtures(self.model, draw_count, *self.state[:2], chunk_latents)
            # Columns are drawn independently, so each can sort its own output rows to the front.
            chunk_mask = output_mask[row_indices]
            order = np.argsort(~chunk_mask, axis=0, kind="stable")
            max_output_rows = chunk_mask.sum(0).max()
            for cell_rows in iterate_chunks(
                order[:max_output_rows], rows_per_call, pad_last_chunk=True
            ):
                draws = np.asarray(_sample_marginals(self.model, draw_count, stack, cell_rows))
                ranks = np.multiply(probabilities, draws.shape[-1]).astype(int)
                order_statistics = np.sort(draws).take(ranks, axis=-1, mode="clip")
                quantiles[row_indices[cell_rows], np.arange(column_count)] = order_statistics
        return np.where(output_mask, np.moveaxis(quantiles, -1, 0), np.nan)


class MixturePredictor(Predictor):
    """A `Predictor` that is defined by pure functions of one batch.

    A subclass provides `likelihood`, `needs_draws` and the abstract methods.

    Examples
    --------
    >>> model.batches(data).data is data
    True
    """

    needs_draws: ClassVar[bool]  # whether the mixtures integrate over latents by Monte Carlo
    posterior_class: ClassVar[type[MixturePosterior]] = MixturePosterior

    @abstractmethod
    def batches(self, data: Dataset) -> Batches:
        """Return `data`, split into batches for prediction."""

    @abstractmethod
    def infer_batch(self, params: PyTree, buffers: PyTree, batch: Batch) -> RowLatents:
        """Return each row's latents, given the observed cells of `batch`."""

    @abstractmethod
    def build_mixtures(
        self, params: PyTree, buffers: PyTree, latents: RowLatents, n_draws: int, /
    ) -> mixture.Mixture:
        """Return the cells' distribution, as a stack of equally probable mixtures."""

    @abstractmethod
    def sample_batch(
        self, key: PRNGKeyArray, batch_index: Any, arrays: PyTree, batch: Batch, /
    ) -> Array:
        """Return a joint draw of every cell. `arrays` is the pair (params, buffers).

        The batches of one draw have the same `key`, and distinct values of `batch_index`.
        """

    def condition(
        self, state: TrainState, data: Dataset | Batch, *, check: bool = True
    ) -> MixturePosterior:
        """Return the posterior predictive distribution, given the observed cells of `data`."""
        check_traceable(data)
        if check and isinstance(data, Dataset):
            self.likelihood.check_values(data.values)
        return self.posterior_class(self, state, data)

    def restore_posterior(self, state: TrainState, latents: RowLatents) -> MixturePosterior:
        """Return the posterior whose `latents` these are."""
        return self.posterior_class(self, state, latents=latents)


_jit = jit_with_fast_compile(static_argnames=("model", "draw_count"))


@_jit
def _compute_means(
    model: MixturePredictor, draw_count: int, params: PyTree, buffers: PyTree, latents: RowLatents
) -> tuple[list[Array], Array]:
    """Return each head's expectations, and the point predictions that follow from them."""
    stack = model.build_mixtures(params, buffers, latents, draw_count)
    member_expectations = jax.vmap(partial(mixture.compute_expectations, model.likelihood))(stack)
    expectations = [by_member.mean(0) for by_member in member_expectations]
    return expectations, model.likelihood.point(expectations)


@_jit
def _compute_log_prob(
    model: MixturePredictor,
    draw_count: int,
    params: PyTree,
    buffers: PyTree,
    latents: RowLatents,
    values: Array,
) -> Array:
    scored_mask = ~jnp.isnan(values)
    log_prob_fn = partial(
        mixture.compute_log_probs, model.likelihood, values=values, target_mask=scored_mask
    )
    stack = model.build_mixtures(params, buffers, latents, draw_count)
    member_log_probs = model.likelihood.join_columns(jax.vmap(log_prob_fn)(stack))
    return random.compute_log_mean_exp(member_log_probs)


def _compute_quantiles(
    probabilities: Any,
    model: MixturePredictor,
    draw_count: int,
    params: PyTree,
    buffers: PyTree,
    latents: RowLatents,
) -> Float[Array, "probabilities rows columns"]:
    cell_rows = np.tile(np.arange(len(latents[0]))[:, None], model.likelihood.n_columns)
    stack = _build_mixtures(model, draw_count, params, buffers, latents)
    draws = jnp.sort(_sample_marginals(model, draw_count, stack, cell_rows))
    ranks = (jnp.asarray(probabilities) * draws.shape[-1]).astype(int)
    return jnp.moveaxis(draws.take(ranks, axis=-1, mode="clip"), -1, 0)


@_jit
def _build_mixtures(
    model: MixturePredictor, draw_count: int, params: PyTree, buffers: PyTree, latents: RowLatents
) -> mixture.Mixture:
    return model.build_mixtures(params, buffers, latents, draw_count)


@_jit
def _sample_marginals(
    model: MixturePredictor,
    draw_count: int,
    stack: mixture.Mixture,
    cell_rows: Int[Array, "rows columns"],
) -> Float[Array, "rows columns draws"]:
    """Return stratified draws of the cell in row `cell_rows[i, j]` of each column j."""
    likelihood = model.likelihood

    def gather_cells(head_arrays: list[Array]) -> list[Array]:
        pairs = zip(head_arrays, likelihood.split_columns(cell_rows), strict=True)
        return [array[..., rows, np.arange(rows.shape[1])] for array, rows in pairs]

    log_weights = stack.log_weights and gather_cells(stack.log_weights)
    stack = mixture.Mixture(stack.head_params, gather_cells(stack.outputs), log_weights)
    member_count = len(stack.outputs[0])
    draws_per_member = math.ceil(draw_count / member_count)
    stratum_count = draws_per_member * member_count
    strata = (np.arange(stratum_count) + 0.5).reshape(draws_per_member, -1).T / stratum_count

    def sample_member(member_index: Array, member: mixture.Mixture, member_strata: Any) -> Array:
        shape = draws_per_member, 1, likelihood.n_columns
        uniform_samples = jnp.broadcast_to(member_strata[:, None, None], shape)
        noise = random.StratifiedNoiseSource(member_index, member_count)
        sample_row_fn = partial(likelihood.sample_from_noise, noise, member.head_params)
        outputs = mixture.select_components(likelihood, member, uniform_samples)
        return jax.vmap(sample_row_fn, in_axes=2)(outputs)

    draws = jax.vmap(sample_member)(jnp.arange(member_count), stack, strata)
    return jax.lax.collapse(draws.transpose(1, 3, 0, 2), 2)
