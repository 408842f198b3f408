"""The distribution of the training covariates, from which synthetic rows are sampled.

It is saved with the model, and contains no training row.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class CovariateDistribution:
    """A Gaussian copula of the covariates.

    Attributes
    ----------
    probabilities, values
        The knots of each covariate's piecewise linear quantile function. The probability mass
        below the first knot is that of a missing value.
    correlation
        The correlation matrix of the covariates' normal scores.
    intraclass_correlations
        For each covariate, the correlation of its normal scores between two rows of one subject.
    """

    probabilities: list[list[float]]
    values: list[list[float]]
    correlation: list[list[float]]
    intraclass_correlations: list[float]

    def sample_rows(self, row_count: int) -> np.ndarray:
        """Return `row_count` independent rows, with a fixed seed. Each column is stratified."""
        scores = self._sample_scores(np.random.default_rng(0), row_count)
        return self._convert_scores(scores)

    def sample_subjects(self, subject_count: int, visit_count: int) -> np.ndarray:
        """Return `visit_count` consecutive rows for each subject, with a fixed seed."""
        rng = np.random.default_rng(0)
        subject_scores = self._sample_scores(rng, subject_count).repeat(visit_count, axis=0)
        row_scores = self._sample_scores(rng, subject_count * visit_count)
        weights = np.array(self.intraclass_correlations)
        scores = weights**0.5 * subject_scores + (1 - weights) ** 0.5 * row_scores
        return self._convert_scores(scores)

    def _sample_scores(self, rng: np.random.Generator, row_count: int) -> np.ndarray:
        mean = np.zeros(len(self.values))
        return rng.multivariate_normal(mean, self.correlation, row_count, method="eigh")

    def _convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the covariates' quantiles at the ranks of `scores`. Equal scores stay equal."""
        columns = []
        for column_scores, probabilities, values in zip(
            scores.T, self.probabilities, self.values, strict=True
        ):
            ranks = np.sort(column_scores).searchsorted(column_scores)
            uniform_scores = (ranks + 0.5) / len(scores)
            columns.append(np.interp(uniform_scores, probabilities, values, left=np.nan))
        return np.column_stack(columns).astype(np.float32)
