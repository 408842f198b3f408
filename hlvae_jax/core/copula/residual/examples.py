"""The residual network's training examples: the cells of masked copies of the subjects."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from hlvae_jax.core.copula.latent import design
from hlvae_jax.core.copula.latent.posterior import Intervals
from hlvae_jax.core.copula.model import Joint, LatentPosterior
from hlvae_jax.core.copula.residual import attrition
from hlvae_jax.core.copula.residual.context import (
    CellInputs,
    Context,
    compute_latent_bounds,
    estimate_latents,
)
from hlvae_jax.core.copula.residual.step_function import fit_step_function
from hlvae_jax.core.data import history, masks
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.training import cross_fitting
from hlvae_jax.core.training.steps import TrainState

_MIN_OBSERVED_CELLS = 2**15  # a smaller table is copied
_MAX_COPIES = 2
_MAX_OBSERVED_CELLS = 2**20  # a larger table is subsampled
_MAX_TOTAL_CELLS = 2**23
_TRUNCATED_RATIO_RANGE = 0.5, 2  # truncated copies per complete copy; a small table has more
_MIN_TRUNCATED_PER_ROW = 0.01
_CELLS_PER_FOLD = 2**15  # enough for validation, so a large table holds out a smaller fraction
_MAX_HISTORY_VISITS = 22  # before a cutoff
_MAX_FORECAST_VISITS = 6  # from a cutoff on
_MASK_RATE_RANGE = -0.4, 0.4  # of a copy's fraction of held-out cells; negative means none
# An unordered value leaks into its cavity, through its other latents and its neighbors' sites. So
# it is a target only where it is held out, which this extra rate makes more frequent.
_UNORDERED_MASK_RATE = 0.3
_POSTERIOR_DRAW_COUNT = 6


class Cells(NamedTuple):
    """The inputs and the targets of a set of cells."""

    inputs: CellInputs
    intervals: Intervals  # in which the true latents lie
    value: Float[np.ndarray, " cells"]  # on the scale of the `StepFunction`
    weight: Float[np.ndarray, " cells"]  # in the training loss; see `attrition`


class _MaskedCopies(NamedTuple):
    copies: masks.SubjectCopies
    held_out_mask: Bool[np.ndarray, "rows columns"]
    target_mask: Bool[np.ndarray, "rows columns"]
    visits_past_cutoff: Int[np.ndarray, " rows"]  # negative before the cutoff


class TrainingCells:
    """All target cells of masked copies of `data`, which is sorted by subject and time."""

    def __init__(
        self, rng: np.random.Generator, model: Joint, state: TrainState, data: Dataset
    ) -> None:
        self.time_step = history.estimate_time_step(data.subject, data.covariates[:, 0])
        copies, held_out_mask, target_mask, visits_past_cutoff = _sample_copies(rng, model, data)
        copied_data = data[copies.row_indices]
        input_data = copies.apply_mask(copied_data, held_out_mask)
        marginals = LatentPosterior(model, state, input_data).compute_marginals(
            leave_one_out=True, max_draws=_POSTERIOR_DRAW_COUNT
        )
        self._context = Context(model, state, input_data, marginals, self.time_step)

        bounds = compute_latent_bounds(model, state, copied_data.values)
        target_mask = target_mask & (copied_data.censoring_direction == 0)
        target_mask = target_mask[:, model.latent_column_indices] & ~np.isnan(bounds[..., 0])
        self._row_index, latent_index = np.nonzero(target_mask)
        intervals = _to_intervals(bounds[target_mask])
        self.step_function, values = fit_step_function(model, state, copied_data.values)
        inputs = self._context.gather_cell_inputs(self._row_index, latent_index)
        log_ratios = _estimate_log_retention_ratios(model, state, data)[copies.row_indices]
        row_weights = attrition.compute_example_weights(
            log_ratios, self._context.is_forecast, copies.visit_index
        )
        self._cells = Cells(inputs, intervals, values[target_mask], row_weights[self._row_index])
        self._posterior_std = marginals.mean.std(1)[target_mask]

        fold_count = max(cross_fitting.DEFAULT_FOLD_COUNT, len(latent_index) // _CELLS_PER_FOLD)
        row_folds = cross_fitting.assign_folds(data.subject, fold_count)
        self.fold = row_folds[copies.row_indices[self._row_index]]
        self.latent_index = inputs.latent_index
        self.is_forecast = self._context.is_forecast[self._row_index]
        self.is_past_next_visit = visits_past_cutoff[self._row_index] > 0

    def gather_cells(self, indices: np.ndarray, noise: np.ndarray) -> Cells:
        """Return the cells at `indices`, with perturbed means of the copula model.

        Each mean moves by `noise` times its standard deviation over the posterior draws.
        """
        cells = jax.tree.map(lambda field: field[indices], self._cells)
        perturbed_mean = cells.inputs.mean + noise * self._posterior_std[indices]
        inputs = cells.inputs._replace(mean=perturbed_mean)
        inputs = self._context.attach_row_features(self._row_index[indices], inputs)
        return cells._replace(inputs=inputs)


def _estimate_log_retention_ratios(model: Joint, state: TrainState, data: Dataset) -> np.ndarray:
    """Return the log retention ratio of each row of `data`. A missing latent counts as 0."""
    observed_mask = ~np.isnan(data.values)[:, model.latent_column_indices]
    latents = estimate_latents(model, state, data.values) * observed_mask
    effects = design.compute_main_effects(state.buffers["joint"]["design"], data.covariates)
    return attrition.estimate_log_retention_ratios(
        data.subject, data.covariates[:, 0], effects, latents
    )


def _to_intervals(bounds: Float[np.ndarray, "cells 2"]) -> Intervals:
    """Describe each interval by its midpoint and width, and each half-line by its finite bound."""
    lower, upper = bounds.T
    direction = np.isinf(upper).astype(np.float32) - np.isinf(lower)
    finite_lower = np.where(direction < 0, upper, lower)
    finite_upper = np.where(direction > 0, lower, upper)
    midpoint = (finite_lower + finite_upper) / 2
    return Intervals(midpoint, finite_upper - finite_lower, direction, np.isfinite(direction))


def _sample_copies(rng: np.random.Generator, model: Joint, data: Dataset) -> _MaskedCopies:
    """Sample complete copies of subjects for imputation, and truncated ones for forecasting."""
    _, first_rows, subject_index, visit_counts = np.unique_all(data.subject)
    stop_rows = first_rows + visit_counts
    observed_cell_count = (~np.isnan(data.values)).sum(0)[model.latent_column_indices].sum()
    copies_per_subject = min(
        max(1, _MIN_OBSERVED_CELLS / observed_cell_count),
        _MAX_COPIES,
        _MAX_OBSERVED_CELLS / observed_cell_count,
        _MAX_TOTAL_CELLS / (len(data) * len(model.latent_column_indices)),
    )
    complete_subjects = masks.sample_subjects(rng, len(first_rows), copies_per_subject)

    # Cutoffs are uniform over the rows, so that subjects near dropout have no extra weight.
    truncated_ratio = 2 * _MIN_OBSERVED_CELLS / (copies_per_subject * observed_cell_count)
    truncated_count = max(
        np.clip(truncated_ratio, *_TRUNCATED_RATIO_RANGE) * len(complete_subjects),
        _MIN_TRUNCATED_PER_ROW * copies_per_subject * len(data),
    )
    truncation_rows = rng.integers(len(data), size=int(truncated_count) + 1)
    truncated_subjects = subject_index[truncation_rows]
    history_rows = np.maximum(first_rows[truncated_subjects], truncation_rows - _MAX_HISTORY_VISITS)

    start_rows = np.r_[first_rows[complete_subjects], history_rows]
    cutoff_rows = np.r_[stop_rows[complete_subjects], truncation_rows]
    subject_stop_rows = stop_rows[np.r_[complete_subjects, truncated_subjects]]
    lengths = np.minimum(cutoff_rows + _MAX_FORECAST_VISITS, subject_stop_rows) - start_rows
    copies = masks.SubjectCopies.from_ranges(start_rows, lengths)
    cutoff = (cutoff_rows - start_rows)[copies.copy_index]

    is_unordered = np.array([support.unordered > 0 for support in model.supports])
    mask_rate = rng.uniform(*_MASK_RATE_RANGE, len(start_rows))[copies.copy_index, None]
    uniform_samples = rng.random((len(cutoff), len(is_unordered)), np.float32)
    is_skipped_visit = rng.random(mask_rate.shape) < mask_rate / 3
    cell_probability = mask_rate.clip(0) + _UNORDERED_MASK_RATE * is_unordered
    cell_probability[is_skipped_visit[:, 0]] = 1
    held_out_mask = masks.generate_mask(
        copies.visit_index, cutoff, cell_probability, uniform_samples
    )

    visits_past_cutoff = copies.visit_index - cutoff
    is_complete = copies.copy_index < len(complete_subjects)
    target_mask = np.where(
        is_complete[:, None], held_out_mask | ~is_unordered, visits_past_cutoff[:, None] >= 0
    )
    return _MaskedCopies(copies, held_out_mask, target_mask, visits_past_cutoff)
