"""Summaries of the cells of all columns, from `Marginals` of NumPy or JAX arrays."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from hlvae_jax.core.backend.namespaces import (
    AnyArray,
    get_namespace,
    get_result_dtype,
    replace_rows,
)
from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.copula.predictive.base import CopulaBase
from hlvae_jax.core.copula.predictive.cells import CellDistribution, Components
from hlvae_jax.core.copula.predictive.conditioning import Marginals
from hlvae_jax.core.likelihoods import Discrete, Head, Support
from hlvae_jax.core.training.steps import TrainState

# A function of the distribution of some cells, and of their (rows, column) index.
SummaryFn = Callable[[CellDistribution, tuple], AnyArray]


class Summarizer:
    """`marginals` has one axis of rows, which is axis −2 of each result."""

    def __init__(self, model: CopulaBase, state: TrainState, marginals: Marginals) -> None:
        buffers = state.buffers["joint"]
        self._xp = xp = get_namespace(marginals.mean)
        self._model = model
        self._marginals = marginals
        self._transforms = transforms.MarginalTransforms(**buffers["marginal_transforms"])

        # The components after those of the parameter draws have the draws' mean transform.
        log_slopes = state.params["joint"]["log_slopes"][buffers["used"]].astype(float)
        further_count = marginals.mean.shape[1] - len(log_slopes)
        further_log_slopes = log_slopes.mean(0, keepdims=True).repeat(further_count, 0)
        self._knot_values = transforms.compute_knot_values(
            self._transforms, xp.concatenate([log_slopes, further_log_slopes])
        )

    def compute_expectations(self) -> list[AnyArray]:
        """Return each head's means or level probabilities, with 0 for an observed cell."""
        return list(map(self._compute_head_expectations, self._model.likelihood.heads))

    def compute_points(self) -> Float[AnyArray, "rows columns"]:
        """Return each missing cell's mean, mode or median level."""
        heads = self._model.likelihood.heads
        points = [head.point(self._compute_head_expectations(head)) for head in heads]
        column_indices = [column for head in heads for column in head.columns]
        return self._xp.hstack(points)[:, np.argsort(column_indices)]

    def compute_quantiles(
        self, output_mask: Bool[AnyArray, "rows columns"] | None, probabilities: AnyArray
    ) -> Float[AnyArray, "probabilities rows columns"]:
        """Return the quantiles within `output_mask`, by default of the missing cells, or NaN."""
        if output_mask is None:
            output_mask = self._marginals.missing
        fill = np.full(len(probabilities), np.nan)
        return self._map_cells(lambda cells, _: cells.quantiles(probabilities), output_mask, fill)

    def compute_log_probs(self, values: AnyArray) -> Float[AnyArray, "rows columns"]:
        """Return the log density of each of `values`, and 0 where it is NaN."""
        scored_mask = ~self._xp.isnan(values)
        return self._map_cells(lambda cells, index: cells.log_prob(values[index]), scored_mask, 0)

    def _compute_head_expectations(self, head: Head) -> AnyArray:
        missing_mask = self._marginals.missing
        if not isinstance(head, Discrete):
            return self._map_cells(lambda cells, _: cells.mean(), missing_mask, 0, head.columns)

        def compute_probabilities(cells: CellDistribution, _: tuple) -> AnyArray:
            probabilities = cells.compute_level_probabilities()
            padding = head.max_levels - probabilities.shape[1]
            return self._xp.pad(probabilities, ((0, 0), (0, padding)))

        fill = np.zeros(head.max_levels)
        return self._map_cells(compute_probabilities, missing_mask, fill, head.columns)

    def _map_cells(
        self, summary_fn: SummaryFn, mask: AnyArray, fill: Any, columns: Iterable[int] | None = None
    ) -> Float[AnyArray, "*summary rows columns"]:
        """Return the summary of each cell of `columns` within `mask`, and `fill` for the others."""
        xp = self._xp

        def summarize_column(support: Support, column: Any, latents: Any) -> AnyArray:
            def summarize_rows(rows: Any) -> AnyArray:
                cells = self._select_cells(support, rows, column, latents, mask[rows, column])
                return summary_fn(cells, (rows, column))

            output = xp.full((len(mask), *np.shape(fill)), fill, get_result_dtype(xp))
            return replace_rows(output, mask[:, column], summarize_rows).T

        by_column = transforms.map_columns(xp, summarize_column, self._model.supports, columns)
        return xp.stack(by_column, axis=-1)

    def _select_cells(
        self, support: Support, rows: Any, column: Any, latents: Any, row_mask: AnyArray
    ) -> CellDistribution:
        xp, marginals = self._xp, self._marginals
        mean, variance, weight = (
            field[rows, :, latents].swapaxes(0, 1).astype(float) for field in marginals[:3]
        )
        # An observed latent has nearly no variance, so its unused derivatives would overflow.
        std = xp.sqrt(xp.where(row_mask[:, None], variance, 1))
        components = Components(mean, std, weight, self._knot_values[:, latents][:, 0])
        directions = None if marginals.censored is None else marginals.censored[rows, column]
        if xp is np:  # shapes may depend on the data, so skip what no cell needs
            component_mask = weight.any((1, 2))
            components = Components(*(field[component_mask] for field in components))
            directions = directions if np.any(directions) else None
        column_transforms = self._transforms.select_latents(latents)
        limits = marginals.values[rows, column]
        return CellDistribution(support, column_transforms, components, limits, directions)
