"""Estimation of the covariate statistics that a schema saves for HL-VAE and for ICDKGP."""

import math

import numpy as np
from scipy import special

from hlvae_jax import core
from hlvae_jax.table.schema.covariate import Covariate
from hlvae_jax.table.schema.covariate_distribution import CovariateDistribution
from hlvae_jax.table.schema.input_encoder import (
    MAX_INPUTS,
    InputEncoder,
    compute_subject_means,
    expand_covariate,
)

# The minimum and the maximum are excluded, because each is the value of a single subject.
_QUANTILE_LEVELS = np.linspace(0.01, 0.99, 17)
_MAX_CORRELATION_ROWS = 20_000


def fit_covariate_distribution(
    covariates: list[Covariate], values: np.ndarray, subject: np.ndarray
) -> CovariateDistribution:
    """Fit a Gaussian copula to the encoded `values`, of shape (rows, covariates).

    `subject` is each row's subject index. The correlations use a subsample of the subjects.
    """
    subject_stride = math.ceil(len(values) / _MAX_CORRELATION_ROWS)
    sample_mask = subject % subject_stride == 0
    knot_probabilities, knot_values, scores = [], [], []
    for covariate, column in zip(covariates, values.T, strict=True):
        missing_mask = np.isnan(column)
        missing_fraction = missing_mask.mean()
        distinct_values, counts = np.unique(column[~missing_mask], return_counts=True)
        cdf = np.r_[0, counts.cumsum() / counts.sum()]
        if covariate.role == "number" and len(distinct_values) > len(_QUANTILE_LEVELS):
            probabilities = np.linspace(0, 1, len(_QUANTILE_LEVELS))
            quantiles = np.quantile(column[~missing_mask], _QUANTILE_LEVELS)
        else:  # a step function
            probabilities = cdf.repeat(2)[1:-1]
            quantiles = distinct_values.repeat(2)
        probabilities = missing_fraction + (1 - missing_fraction) * probabilities
        knot_probabilities.append(probabilities.tolist())
        knot_values.append(quantiles.tolist())

        subsample = column[sample_mask]
        midranks = np.interp(subsample, distinct_values, (cdf[:-1] + cdf[1:]) / 2)
        midranks = missing_fraction + (1 - missing_fraction) * midranks
        scores.append(special.ndtri(np.where(np.isnan(subsample), missing_fraction / 2, midranks)))

    unit_scores = np.array(scores) - np.mean(scores, axis=1, keepdims=True)
    unit_scores /= np.linalg.norm(unit_scores, axis=1, keepdims=True) + 1e-6
    correlation = unit_scores @ unit_scores.T
    np.fill_diagonal(correlation, 1)
    intraclass_correlations = [
        _compute_intraclass_correlation(column_scores, subject[sample_mask])
        for column_scores in unit_scores
    ]
    return CovariateDistribution(
        knot_probabilities, knot_values, correlation.tolist(), intraclass_correlations
    )


def fit_input_encoder(covariates: list[Covariate], data: core.Dataset) -> InputEncoder:
    """Estimate the means and within-subject variances of ICDKGP's inputs from training `data`."""
    incomplete_indices = np.flatnonzero(np.isnan(data.covariates).any(0)).tolist()
    widths = [len(covariate.levels) if covariate.levels else 1 for covariate in covariates]
    input_count = sum(widths) + len(incomplete_indices)
    if input_count > MAX_INPUTS:
        widest = covariates[int(np.argmax(widths))]
        raise ValueError(
            f"The numeric covariates, levels and missing indicators make {input_count:,} inputs, "
            f"and the limit is {MAX_INPUTS:,}. Leave some out; the widest is {widest.name!r}, "
            f"with {max(widths)}."
        )
    means, within_variances = [], []
    for covariate, values in zip(covariates, data.covariates.T, strict=True):
        observed_mask = ~np.isnan(values)
        inputs = expand_covariate(covariate, values)[observed_mask]
        subject = data.subject[observed_mask]
        subject_means, _ = compute_subject_means(inputs, subject, len(data))
        sum_of_squares = ((inputs - subject_means[subject]) ** 2).sum(0)
        degrees_of_freedom = len(subject) - len(np.unique(subject))
        variance = sum_of_squares / degrees_of_freedom if degrees_of_freedom else inputs.var(0)
        means.append(inputs.mean(0).tolist())
        within_variances.append(variance.tolist())
    return InputEncoder(means, within_variances, incomplete_indices)


def _compute_intraclass_correlation(scores: np.ndarray, subject: np.ndarray) -> float:
    """Return 1 − (within-subject variance of `scores`) / (their total variance)."""
    _, first_rows, subject_index, row_counts = np.unique_all(subject)
    differences = scores - scores[first_rows][subject_index]  # exactly 0 for a constant
    subject_means = np.bincount(subject_index, differences) / row_counts
    residuals = differences - subject_means[subject_index]
    within_variance = (residuals**2).sum() / max(len(scores) - len(row_counts), 1)
    return float(np.clip(1 - within_variance / max(scores.var(), 1e-30), 0, 1))
