"""Summary features of each subject's outcomes, from which its missing covariates are predicted.

As an additional outcome of the copula model, a covariate would lose much of its relation to the
other outcomes' slopes. So each outcome is converted to normal scores, which are averaged within a
few periods of time. A multivariate regression on the covariates imputes the unobserved periods.

The rows of `data` are sorted. Its covariates are time, and then a design matrix of the observed
covariates.
"""

from typing import Any, TypedDict

import numpy as np
from jaxtyping import Float
from scipy import special

from hlvae_jax.core.data.dataset import Dataset

_KNOT_PROBABILITIES = np.linspace(0, 1, 17)
_MAX_SCORES = 20  # each gives the subject's level as a feature
_MAX_TRAJECTORY_SCORES = 4  # the first ones also give its trajectory
_MAX_LEVELS = 8
_SUBSAMPLE_ROWS = 20_000
_MAX_PERIODS = 5
_MAX_ABS_COVARIATE = 6  # in standard deviations
_EM_ITERATIONS = 20


class OutcomeScore(TypedDict):
    """The normal score of a column, or of a level's indicator, and a model of its period means.

    A subject with the design vector x has period means ~ N(x `slopes`, `covariance`).
    """

    column: Any
    level: Any  # −1 for a numeric or ordinal column
    knots: np.ndarray
    knot_values: np.ndarray  # the normal scores at the knots
    edges: np.ndarray  # the times between the periods
    slopes: Float[np.ndarray, "design periods"]
    covariance: Float[np.ndarray, "periods periods"]


def select_scores(
    data: Dataset, unordered_level_counts: list[int], targets: Float[np.ndarray, "rows k"]
) -> list[OutcomeScore]:
    """Fit the scores whose subject levels correlate most with a column of `targets`, best first.

    `unordered_level_counts` is each column's number of unordered levels, or 0. `targets` is NaN
    where it is missing.
    """
    subject_stride = len(data) // _SUBSAMPLE_ROWS + 1
    subsample_mask = data.subject % subject_stride == 0
    data = data[subsample_mask]
    targets = targets[subsample_mask]
    observed_mask = ~np.isnan(targets)
    target_means = np.nansum(targets, 0) / observed_mask.sum(0).clip(1)
    targets = np.where(observed_mask, targets - target_means, 0)

    candidates = list[tuple[float, int, OutcomeScore]]()
    for column, level_count in enumerate(unordered_level_counts):
        levels = range(1, min(level_count, _MAX_LEVELS)) if level_count else [-1]
        for level in levels:
            score = _initialize_score(data, column, level)
            if score is None:
                continue
            subject_levels = _compute_score_features(score, data)[0]
            squared_norms = (subject_levels**2 @ observed_mask) * (targets**2).sum(0)
            squared_correlations = (subject_levels @ targets) ** 2 / (squared_norms + 1e-12)
            candidates.append((-squared_correlations.max(), len(candidates), score))
    return [_fit_score(score, data) for _, _, score in sorted(candidates)[:_MAX_SCORES]]


def compute_features(
    scores: list[OutcomeScore], data: Dataset
) -> Float[np.ndarray, "rows features"]:
    """Return all features of the first few `scores`, and the subject's level of each later one."""
    columns = []
    for index, score in enumerate(scores):
        score_features = _compute_score_features(score, data)
        columns += score_features if index < _MAX_TRAJECTORY_SCORES else score_features[:1]
    return np.reshape(columns, (-1, len(data))).T.astype(np.float32)


def _initialize_score(data: Dataset, column: int, level: int) -> OutcomeScore | None:
    """Return a score with zero slopes and unit covariance, or None if its values are constant."""
    values = _extract_values(data, column, level)
    observed_mask = ~np.isnan(values)
    values = np.sort(values[observed_mask])
    if not len(values) or values[0] == values[-1]:
        return None
    knots = np.unique(np.quantile(values, _KNOT_PROBABILITIES, method="nearest"))
    midranks = (values.searchsorted(knots) + values.searchsorted(knots, "right")) / 2
    times = np.unique(data.covariates[observed_mask, 0])
    start_probabilities = np.arange(_MAX_PERIODS) / _MAX_PERIODS
    period_starts = np.unique(np.quantile(times, start_probabilities, method="higher"))
    return OutcomeScore(
        column=np.int32(column),
        level=np.int32(level),
        knots=knots,
        knot_values=special.ndtri(midranks / len(values)),
        edges=period_starts[1:],
        slopes=np.zeros((data.covariates.shape[1], len(period_starts))),
        covariance=np.eye(len(period_starts)),
    )


def _fit_score(score: OutcomeScore, data: Dataset) -> OutcomeScore:
    """Fit the slopes and covariance of `score` in place by EM, with priors worth one subject."""
    period_means, _, _ = _compute_period_means(score, data)
    subject_count, period_count = period_means.shape
    design = _build_design_matrix(data)
    gram = design.T @ design + np.eye(design.shape[1])
    for _ in range(_EM_ITERATIONS):
        predicted = design @ score["slopes"]
        residuals, conditional_covariance = _impute_residuals(score, period_means - predicted)
        score["slopes"] = np.linalg.solve(gram, design.T @ (residuals + predicted))
        scatter = residuals.T @ residuals + conditional_covariance + np.eye(period_count)
        score["covariance"] = scatter / (subject_count + 1)
    return score


def _extract_values(data: Dataset, column: Any, level: Any) -> np.ndarray:
    """Return the values of `column`, or the indicator of `level` ≥ 0. Missing values are NaN."""
    values = data.values[:, int(column)].astype(float)
    if level < 0:
        return values
    return np.where(np.isnan(values), np.nan, values == level)


def _build_design_matrix(data: Dataset) -> Float[np.ndarray, "subjects design"]:
    """Return an intercept, and the covariates except time from each subject's first row."""
    _, first_rows = np.unique(data.subject, return_index=True)
    covariates = data.covariates[first_rows, 1:].clip(-_MAX_ABS_COVARIATE, _MAX_ABS_COVARIATE)
    return np.c_[np.ones(len(first_rows)), covariates]


def _compute_period_means(
    score: OutcomeScore, data: Dataset
) -> tuple[np.ndarray, np.ndarray, tuple]:
    """Return the mean scores (subjects, periods), each row's score, and its index into the means.

    A mean is NaN if the subject has no observed value in that period.
    """
    values = _extract_values(data, score["column"], score["level"])
    row_scores = np.interp(values, score["knots"], score["knot_values"])
    _, subject_indices = np.unique(data.subject, return_inverse=True)
    period_indices = score["edges"].searchsorted(data.covariates[:, 0], "right")
    indices = subject_indices, period_indices
    totals, counts = np.zeros((2, subject_indices.max() + 1, len(score["edges"]) + 1))
    np.add.at(totals, indices, np.nan_to_num(row_scores))
    np.add.at(counts, indices, ~np.isnan(row_scores))
    return totals / np.where(counts, counts, np.nan), row_scores, indices


def _impute_residuals(
    score: OutcomeScore, residuals: Float[np.ndarray, "subjects periods"]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the conditional means of `residuals`, and the sum of their conditional covariances.

    With S the score's covariance and o a subject's observed periods, they are S_·o S_oo⁻¹ r_o and
    S − S_·o S_oo⁻¹ S_o·. A regression on these means is valid for subjects who dropped out too,
    unlike one on raw summaries.
    """
    covariance = score["covariance"]
    period_count = len(covariance)
    missing_mask = np.isnan(residuals)
    # The matrices are computed once for each pattern of missing periods.
    pattern_codes = missing_mask @ 2 ** np.arange(period_count)
    _, first_subjects, pattern_indices, pattern_counts = np.unique_all(pattern_codes)
    observed_mask = ~missing_mask[first_subjects]
    pair_mask = observed_mask[:, :, None] & observed_mask[:, None, :]
    precisions = pair_mask * np.linalg.inv(np.where(pair_mask, covariance, np.eye(period_count)))
    gains = covariance @ precisions
    total_covariance = np.tensordot(pattern_counts, covariance - gains @ covariance, 1)
    return np.matvec(gains[pattern_indices], np.nan_to_num(residuals)), total_covariance


def _compute_score_features(score: OutcomeScore, data: Dataset) -> list[np.ndarray]:
    """Return periods + 1 features, each with one value per row.

    The first are the orthonormal polynomial contrasts of the subject's imputed residuals: its
    level, its slope, and so on. The last is the row's residual minus the subject's mean residual.
    """
    period_means, row_scores, indices = _compute_period_means(score, data)
    subject_indices, _ = indices
    predicted = _build_design_matrix(data) @ score["slopes"]
    residuals, _ = _impute_residuals(score, period_means - predicted)
    polynomials, _ = np.linalg.qr(np.vander(np.arange(period_means.shape[1]), increasing=True))
    contrasts = residuals @ polynomials
    row_residuals = row_scores - predicted[indices] - residuals.mean(1)[subject_indices]
    return [*contrasts[subject_indices].T, np.nan_to_num(row_residuals)]
