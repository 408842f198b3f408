"""The generator of held-out masks, which imitate the missing values of later predictions.

Every mask follows one rule, `generate_mask`: a subject loses all visits from a cutoff on, as in a
forecast, and each earlier cell with some probability, as in an imputation. A model chooses only
the cutoffs and the probabilities. The rule applies to NumPy arrays and to traced JAX arrays.

A model that prepares its examples on the host masks copies of the subjects (`SubjectCopies`), so
that one subject gives several examples. One that masks in each step calls `sample_batch_mask`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hlvae_jax.core.data import history
from hlvae_jax.core.data.dataset import Dataset

_BATCH_FIRST_VISIT_WEIGHT = 0.5  # see `compute_cutoff`
_SUBJECT_SAMPLE_COUNT = 3  # whether to truncate, the cutoff, and the probability of a cell


def generate_mask(
    visit_index: Int[Any, "*rows"],
    cutoff: Any,
    cell_probability: Any,
    uniform_samples: Float[Any, "*rows columns"],
) -> Bool[Any, "*rows columns"]:
    """Return the held-out mask: `visit_index >= cutoff`, or `uniform_samples < cell_probability`.

    `cutoff` has the shape of `visit_index`, and is infinite where a subject is not truncated.
    `cell_probability` broadcasts against `uniform_samples`, which has one sample for each cell.
    """
    is_forecast = visit_index >= cutoff
    return is_forecast[..., None] | (uniform_samples < cell_probability)


def compute_cutoff(
    is_truncated: Any, uniform_samples: Any, visit_count: Any, first_visit_weight: float
) -> Any:
    """Return the index of the first held-out visit, or infinity where not `is_truncated`.

    All of the `visit_count` indices are equally probable, except that index 0 has the relative
    weight `first_visit_weight`. That cutoff leaves no visit, which is the case of a new subject.
    """
    xp = uniform_samples.__array_namespace__()
    lower_bound = 1 - first_visit_weight
    cutoff = xp.floor(lower_bound + uniform_samples * (visit_count - lower_bound))
    return xp.where(is_truncated, cutoff, xp.inf)


def sample_batch_mask(
    key: PRNGKeyArray,
    subject: Int[Array, "blocks slots"],
    column_count: int,
    cell_fraction: float,
    truncated_fraction: float,
) -> Bool[Array, "blocks slots columns"]:
    """Sample a held-out mask for the rows of a batch. The function is pure.

    Each subject has a probability of losing a cell that is uniform with the mean `cell_fraction`,
    and is truncated with the probability `truncated_fraction`.
    """
    first_slot, last_slot = history.find_subject_bounds(subject)
    samples = jax.random.uniform(key, (*subject.shape, _SUBJECT_SAMPLE_COUNT + column_count))
    row_samples = samples[..., :_SUBJECT_SAMPLE_COUNT]
    cell_samples = samples[..., _SUBJECT_SAMPLE_COUNT:]

    # All rows of a subject use the samples of its first row.
    subject_samples = jnp.take_along_axis(row_samples, first_slot[..., None], axis=1)
    truncation_samples, cutoff_samples, rate_samples = jnp.moveaxis(subject_samples, -1, 0)
    cutoff = compute_cutoff(
        truncation_samples < truncated_fraction,
        cutoff_samples,
        last_slot - first_slot + 1,
        _BATCH_FIRST_VISIT_WEIGHT,
    )
    visit_index = jnp.arange(subject.shape[1]) - first_slot
    cell_probability = 2 * cell_fraction * rate_samples[..., None]
    return generate_mask(visit_index, cutoff, cell_probability, cell_samples)


def sample_subjects(
    rng: np.random.Generator, subject_count: int, copies_per_subject: float
) -> Int[np.ndarray, " copies"]:
    """Return the indices of the subjects to copy. Their numbers of copies differ by at most 1."""
    copy_count = int(np.ceil(copies_per_subject * subject_count))
    return np.resize(rng.permutation(subject_count), copy_count)


class SubjectCopies(NamedTuple):
    """Copies of consecutive visits of subjects. Each field has one entry for each copied row."""

    row_indices: Int[np.ndarray, " rows"]  # in the source data
    copy_index: Int[np.ndarray, " rows"]  # sorted
    visit_index: Int[np.ndarray, " rows"]  # within the copy

    @classmethod
    def from_ranges(
        cls, start_rows: Int[np.ndarray, " copies"], lengths: Int[np.ndarray, " copies"]
    ) -> SubjectCopies:
        """Return one copy of the rows `start : start + length` for each start row and length."""
        copy_index = np.repeat(np.arange(len(start_rows), dtype=np.int32), lengths)
        visit_index = np.arange(len(copy_index)) - copy_index.searchsorted(copy_index)
        return cls(start_rows[copy_index] + visit_index, copy_index, visit_index)

    def apply_mask(
        self, copied_data: Dataset, held_out_mask: Bool[np.ndarray, "rows columns"]
    ) -> Dataset:
        """Return a dataset whose subjects are the copies, and whose held-out cells are missing.

        `copied_data` is the source data at `row_indices`.
        """
        values = np.where(held_out_mask, np.nan, copied_data.values)
        censored = copied_data.censored
        if censored is not None:
            censored = np.where(held_out_mask, 0, censored)
        return Dataset(copied_data.covariates, values, self.copy_index, censored)
