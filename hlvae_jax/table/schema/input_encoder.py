"""The encoding of covariates as ICDKGP's inputs: one-hot levels, mean imputation and indicators."""

from dataclasses import dataclass, replace

import numpy as np

from hlvae_jax import core
from hlvae_jax.table.schema.covariate import Covariate

MAX_INPUTS = 2_000  # the cost of a training step is quadratic in the input count

_MAX_ABS_INPUT = 6.0  # in standard deviations, so that one outlier cannot dominate a slope


@dataclass(frozen=True)
class InputEncoder:
    """The training statistics that encode the covariates, of which time is the first.

    A missing value is imputed with the mean of its subject's other rows, or else with the
    training mean.

    Attributes
    ----------
    means
        For each covariate, the mean of its one numeric input, or of each level's indicator.
    within_subject_variances
        The within-subject variances of the same inputs.
    incomplete_covariate_indices
        The indices of the covariates that had missing values, and so have a missing indicator.
    """

    means: list[list[float]]
    within_subject_variances: list[list[float]]
    incomplete_covariate_indices: list[int]

    @property
    def input_count(self) -> int:
        """The number of inputs, including the missing indicators."""
        return sum(map(len, self.means)) + len(self.incomplete_covariate_indices)

    def encode_dataset(self, covariates: list[Covariate], data: core.Dataset) -> core.Dataset:
        """Return `data` with encoded covariates.

        Their columns are the inputs, the missing indicators, and each input's imputation variance.
        """
        missing_masks = np.isnan(data.covariates)
        input_blocks, variance_blocks = [], []
        for index, covariate in enumerate(covariates):
            inputs = expand_covariate(covariate, data.covariates[:, index])
            missing_mask = missing_masks[:, index]
            training_mean = np.array(self.means[index])
            variance = np.zeros_like(inputs)
            is_categorical = covariate.levels is not None
            if missing_mask.any():
                subject_means, row_counts = compute_subject_means(
                    inputs[~missing_mask], data.subject[~missing_mask], len(data)
                )
                subjects = data.subject[missing_mask]
                counts = row_counts[subjects]
                subject_variance = self.within_subject_variances[index] * (1 + 1 / counts.clip(1))
                total_variance = training_mean * (1 - training_mean) if is_categorical else 1
                inputs[missing_mask] = np.where(counts, subject_means[subjects], training_mean)
                variance[missing_mask] = np.where(counts, subject_variance, total_variance)
            input_blocks.append(inputs - training_mean if is_categorical else inputs)
            variance_blocks.append(variance)
        # Time is not clipped, because the subject process needs the exact time steps.
        input_blocks[0] = data.covariates[:, :1]
        blocks = [
            *input_blocks,
            missing_masks[:, self.incomplete_covariate_indices],
            *variance_blocks,
        ]
        return replace(data, covariates=np.concatenate(blocks, axis=1, dtype=np.float32))


def expand_covariate(covariate: Covariate, values: np.ndarray) -> np.ndarray:
    """Return `values` as one clipped column, or as one indicator column for each level."""
    if covariate.levels is None:
        return values[:, None].clip(-_MAX_ABS_INPUT, _MAX_ABS_INPUT).astype(float)
    return (values[:, None] == np.arange(len(covariate.levels))).astype(float)


def compute_subject_means(
    inputs: np.ndarray, subject: np.ndarray, subject_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each subject's column means of `inputs` (0 if it has no row), and its row count."""
    row_counts = np.bincount(subject, minlength=subject_count)[:, None]
    totals = np.column_stack([np.bincount(subject, column, subject_count) for column in inputs.T])
    return totals / row_counts.clip(1), row_counts
