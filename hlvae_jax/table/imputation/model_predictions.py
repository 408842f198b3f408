"""One `core` model's predictions for selected rows, in model units and in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from hlvae_jax import core
from hlvae_jax.core.copula.predictive.reference import ReferenceTerms
from hlvae_jax.core.data.dataset import slice_by_subject
from hlvae_jax.core.predictive.prediction import AnyModel


@dataclass(eq=False)
class ModelPredictions:
    """Every result has one row for each of `row_indices`, which are sorted rows of `data`."""

    model: AnyModel
    state: core.TrainState
    data: core.Dataset
    row_indices: Int[np.ndarray, " rows"]
    # For reference-based draws. A function of the covariates, as a draw may impute some of them.
    reference_terms_fn: Callable[[np.ndarray], ReferenceTerms] | None = None
    # The posterior is cached only if one chunk holds all rows, which bounds the memory.
    _cached_chunk: tuple[slice, core.Posterior] | None = field(default=None, init=False)

    def compute_summary(
        self, summary_fn: Callable, *row_arrays: np.ndarray
    ) -> Float[np.ndarray, "rows columns"]:
        """Return `summary_fn(model, state, latents, *row_arrays)`, such as `core.predict`."""
        summaries = np.empty((len(self.row_indices), self.model.likelihood.n_columns), np.float32)
        for chunk, posterior in self._iterate_posteriors():
            chunk_arrays = [array[chunk] for array in row_arrays]
            summaries[chunk] = summary_fn(self.model, self.state, posterior.latents, *chunk_arrays)
        return summaries

    def quantiles(
        self, probabilities: Sequence[float], output_mask: Bool[np.ndarray, "rows columns"]
    ) -> Float[np.ndarray, "probabilities rows columns"]:
        """Return the quantiles of the cells in `output_mask`, and NaN for the other cells."""
        quantiles = np.empty((len(probabilities), *output_mask.shape), np.float32)
        for chunk, posterior in self._iterate_posteriors():
            quantiles[:, chunk] = posterior.quantiles(probabilities, output_mask[chunk])
        return quantiles

    def compute_level_probabilities(
        self, column_index: int, level_count: int
    ) -> Float[np.ndarray, "levels rows"]:
        """Return one column's level probabilities. They are undefined for an observed cell."""
        if not len(self.row_indices):
            return np.empty((level_count, 0))
        heads = self.model.likelihood.heads
        head_index = next(i for i, head in enumerate(heads) if column_index in head.columns)
        head_column = heads[head_index].columns.index(column_index)
        probabilities = self._expectations[head_index][:level_count, :, head_column]
        return probabilities / probabilities.sum(0, dtype=float).clip(1e-30)

    def iterate_draws(self, key: PRNGKeyArray) -> Iterator[Float[np.ndarray, "rows columns"]]:
        """Return an infinite iterator of joint draws."""
        if not len(self.row_indices):
            return repeat(np.empty((0, self.model.likelihood.n_columns)))
        draws = self._condition_for_sampling(self.data).samples(key)
        return map(itemgetter(self._output_indices), draws)

    def sample_given_data(
        self, key: PRNGKeyArray, draw_index: int, data: core.Dataset
    ) -> Float[np.ndarray, "rows columns"]:
        """Return a draw given other `data`, with the parameters of a draw of `iterate_draws`."""
        draw = self._condition_for_sampling(data).sample_cells(key, draw_index, stream=1)
        return draw[self._output_indices]

    def _condition_for_sampling(self, data: core.Dataset) -> Any:
        options = {}
        if self.reference_terms_fn is not None:
            terms = self.reference_terms_fn(data.covariates)
            options["reference"] = terms.select_rows(self._input_rows)
        return self.model.condition(self.state, data[self._input_rows], check=False, **options)

    @cached_property
    def _input_rows(self) -> np.ndarray:
        """The rows of `data` on which the predicted rows depend."""
        units = self.model.label_independent_units(self.data.subject)
        return np.flatnonzero(np.isin(units, units[self.row_indices]))

    @cached_property
    def _output_indices(self) -> np.ndarray:
        """The index of each predicted row in `_input_rows`."""
        return self._input_rows.searchsorted(self.row_indices)

    @cached_property
    def _expectations(self) -> list[np.ndarray]:
        by_chunk = [posterior.expectations() for _, posterior in self._iterate_posteriors()]
        return [np.concatenate(chunks, axis=-2) for chunks in zip(*by_chunk, strict=True)]

    def _iterate_posteriors(self) -> Iterator[tuple[slice, core.Posterior]]:
        """Yield slices of the predicted rows, each with the marginal posterior of its rows."""
        if not len(self.row_indices):
            return
        if self._cached_chunk is not None:
            yield self._cached_chunk
            return
        units = self.model.label_independent_units(self.data.subject)[self._input_rows]
        for input_slice in slice_by_subject(units, len(self.model.likelihood.input_columns)):
            chunk = slice(*self._output_indices.searchsorted([input_slice.start, input_slice.stop]))
            row_indices = self._output_indices[chunk] - input_slice.start
            data = self.data[self._input_rows[input_slice]]
            # The schema checked the values, and allows a zero or a bound that training never had.
            posterior = self.model.condition(self.state, data, check=False).take(row_indices)
            if len(row_indices) == len(self.row_indices):
                self._cached_chunk = chunk, posterior
            yield chunk, posterior
