"""Inference from the variation within subjects: Box-Cox powers, outlier thresholds, time terms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from hlvae_jax import core
from hlvae_jax.core.data.batch import MAX_SHORT_SUBJECT_LENGTH
from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.table.schema import formula, kinds
from hlvae_jax.table.schema.inference import outliers, periods, power_transform
from hlvae_jax.table.schema.inference.outliers import DesignFn
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

_MAX_SAMPLE_SIZE = 4000  # more observations would not change the selected power
_SAMPLE_BLOCK_SIZE = 200
_MAX_INDICATOR_LEVELS = 12  # of one covariate
_MAX_TIE_FRACTION = 0.1  # a more frequent value is not a sample from a continuous density
_MAX_IGNORED_CENSORED_FRACTION = 0.01  # so little censoring does not distort the distribution
_MAX_PERIOD_COLUMNS = 16  # an important period appears in several columns
_DECLARED_POWERS = {"gaussian": 1.0, "student_t": 1.0, "lognormal": 0.0, "gamma": 0.0}


def fit_outcome_transforms(
    schema: Schema, data: core.Dataset, declared_kinds: Mapping[Any, kinds.Kind | None]
) -> Schema:
    """Return `schema` with each numeric outcome's Box-Cox transform and outlier threshold.

    `data` must be sorted by subject and time.
    """
    time = data.covariates[:, 0].astype(float)
    censoring_directions = data.censoring_direction
    design_fn = partial(build_design_matrix, schema, data.covariates)
    fitted_outcomes = {}
    for index, outcome in enumerate(schema.modelled):
        if outcome.levels is not None or outcome.likelihood == "custom":
            continue
        declared_likelihood = getattr(declared_kinds.get(outcome.name), "likelihood", None)
        values = data.values[:, index].astype(float)
        column = _ColumnSample(values, data.subject, time, np.arange(len(data)))
        fitted_outcomes[outcome.name] = _fit_outcome_transform(
            outcome, column, censoring_directions[:, index], design_fn, declared_likelihood
        )
    outcomes = [fitted_outcomes.get(outcome.name, outcome) for outcome in schema.outcomes]
    return replace(schema, outcomes=outcomes)


def add_time_terms(schema: Schema, data: core.Dataset) -> Schema:
    """Return `schema` with a periodic term for each period, and a random walk for long series.

    `data` must be sorted by subject and time.
    """
    time_name = schema.time.name
    terms = schema.terms
    observed_subjects = data.subject[~np.isnan(data.values).all(1)]
    series_lengths = np.bincount(observed_subjects)[observed_subjects]
    if np.median(series_lengths) > MAX_SHORT_SUBJECT_LENGTH:
        # The walk replaces the smooth trend of a single series, whose forecasts are overconfident.
        terms = [term for term in terms if term != [formula.Factor("se", time_name)]]
        subject_factors = [] if schema.subject is None else [formula.Factor("ca", schema.subject)]
        terms.append([*subject_factors, formula.Factor("walk", time_name)])

    columns = [
        _transform_values(outcome, data.values[:, index].astype(float))
        for index, outcome in enumerate(schema.modelled)
        if outcome.kind != "categorical" or len(outcome.levels or ()) == 2
    ]
    if columns:
        column_stride = math.ceil(len(columns) / _MAX_PERIOD_COLUMNS)
        values = np.column_stack(columns[::column_stride])
        time = data.covariates[:, 0].astype(float)
        detected_periods = periods.find_periods(
            time, data.subject, values, schema.time.encoded_time_unit
        )
        terms += [[formula.Factor("per", time_name, period)] for period in detected_periods]
    return replace(schema, formula=formula.format_formula(terms))


def build_design_matrix(
    schema: Schema, covariates: np.ndarray, rows: np.ndarray | slice
) -> np.ndarray:
    """Return the design matrix of `covariates[rows]`, with 0 for missing values.

    Its columns are time², each numeric covariate (time first), and indicators of the first levels
    of each categorical covariate.
    """
    covariates = covariates[rows]
    blocks = [covariates[:, :1] ** 2]
    for covariate, column in zip(schema.covariates, covariates.T[..., None], strict=True):
        if covariate.levels:
            blocks.append(column == np.arange(min(len(covariate.levels), _MAX_INDICATOR_LEVELS)))
        else:
            blocks.append(column)
    return np.nan_to_num(np.hstack(blocks, dtype=float))


@dataclass(frozen=True)
class _ColumnSample:
    """Values of one column, sorted by subject and time, and their `rows` in the dataset."""

    values: np.ndarray
    subject: np.ndarray
    time: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, mask: np.ndarray) -> _ColumnSample:
        return _ColumnSample(
            self.values[mask], self.subject[mask], self.time[mask], self.rows[mask]
        )


def _fit_outcome_transform(
    outcome: Outcome,
    column: _ColumnSample,
    censoring_direction: np.ndarray,
    design_fn: DesignFn,
    declared_likelihood: str | None,
) -> Outcome:
    """Return a numeric `outcome` with its Box-Cox transform and outlier threshold."""
    origin = outcome.box_cox.origin
    sample = column[~np.isnan(column.values) & (censoring_direction == 0)]
    above_origin_mask = sample.values > origin
    is_above_origin = bool(above_origin_mask.all())
    is_inferred_real = outcome.is_kind_inferred and outcome.kind == "real" and not outcome.link
    is_power_free = outcome.has_zero_state or (is_inferred_real and is_above_origin)
    max_tie_count = np.unique_counts(sample.values).counts.max(initial=0)
    has_few_ties = bool(max_tie_count < _MAX_TIE_FRACTION * len(sample) + 1)
    is_continuous = has_few_ties and (is_above_origin or not is_power_free)
    if is_power_free:
        sample = sample[above_origin_mask]

    if declared_likelihood in _DECLARED_POWERS:
        power = _DECLARED_POWERS[declared_likelihood]
        outcome = replace(outcome, power=power, exact=declared_likelihood == "gaussian")
    if declared_likelihood not in (None, "gaussian"):
        outcome = replace(outcome, marginal=declared_likelihood)
    if len(np.unique(sample.values)) < 3:
        return outcome

    if declared_likelihood not in _DECLARED_POWERS and outcome.high is None:
        # Outliers on either scale are excluded, because a single one would determine the power.
        transforms = [BoxCox(), BoxCox(0, origin)] if is_power_free else [BoxCox()]
        masks = [_find_inliers(sample, transform, design_fn)[1] for transform in transforms]
        inliers = sample[np.all(masks, axis=0)]
        transform, noise_std = _select_power(inliers, design_fn, origin if is_power_free else None)

        limit_mask = (censoring_direction != 0) & (column.values > origin)
        if is_power_free and limit_mask.sum() > _MAX_IGNORED_CENSORED_FRACTION * len(sample):
            row_stride = len(sample) // _MAX_SAMPLE_SIZE + 1
            rows = np.r_[inliers.rows, column.rows[limit_mask]][::row_stride]
            transform = power_transform.select_censored_transform(
                column.values[rows], censoring_direction[rows], origin
            )
        outcome = replace(outcome, power=transform.power, exact=transform.exact and is_continuous)

        is_underdispersed = is_continuous and 1 < noise_std**2 < inliers.values.min() / 2
        is_inferred_count = outcome.likelihood == "negative_binomial" and not declared_likelihood
        if is_inferred_count and is_underdispersed:
            outcome, sample = _convert_count_to_gaussian(outcome, sample, inliers.values)

    threshold, inlier_mask = _find_inliers(sample, outcome.box_cox, design_fn)
    outcome = replace(outcome, outlier_threshold=list(threshold) if threshold else None)
    sample = sample[inlier_mask]
    if outcome.power == 1 or declared_likelihood == "lognormal":
        return outcome
    if (censoring_direction > 0).any() or power_transform.is_growing(sample.values, sample.time):
        return outcome
    # Within the range of the data, a learned marginal transform predicts better than a fixed power.
    return replace(outcome, exact=False, linear_tail_start=float(sample.values.max()))


def _find_inliers(
    sample: _ColumnSample, transform: BoxCox, design_fn: DesignFn
) -> tuple[outliers.OutlierThreshold | None, np.ndarray]:
    """Return the outlier threshold of `sample` after `transform`, and a mask of the inliers."""
    values = transform.forward(sample.values)
    threshold = outliers.fit_outlier_threshold(
        values, sample.subject, sample.time, lambda indices: design_fn(sample.rows[indices])
    )
    if threshold is None:
        return None, np.ones(len(sample), bool)
    _, threshold_ratios = threshold.compute_local_residuals(values, sample.subject, sample.time)
    return threshold, threshold_ratios <= 1


def _select_power(
    sample: _ColumnSample, design_fn: DesignFn, origin: float | None
) -> tuple[BoxCox, float]:
    """Return the Box-Cox transform of `sample`, and its residual standard deviation.

    A large sample is thinned in evenly spaced blocks, because the first subjects may be atypical.
    """
    block_indices = np.arange(len(sample)) // _SAMPLE_BLOCK_SIZE
    block_stride = math.ceil(len(sample) / _MAX_SAMPLE_SIZE)
    sample = sample[block_indices % block_stride == 0]
    values, subject, time = sample.values, sample.subject, sample.time
    transform, noise_std = power_transform.select_transform(
        values, subject, design_fn(sample.rows), origin
    )
    has_trend = len(np.unique(time)) > 2 and power_transform.is_growing(values, time)
    if origin is not None and has_trend:
        transform = power_transform.linearize_trend(transform, values, subject, time)
    return transform, noise_std


def _convert_count_to_gaussian(
    outcome: Outcome, sample: _ColumnSample, inlier_values: np.ndarray
) -> tuple[Outcome, _ColumnSample]:
    """Return `outcome` with a Gaussian likelihood, and `sample` in its new model units.

    A column with much less than Poisson variance is a rounded measurement, not a count.
    """
    shift = float(inlier_values.mean())
    scale = float(inlier_values.std())
    reason = f"{outcome.reason}; underdispersed for a count"
    outcome = replace(
        outcome, likelihood="gaussian", reason=reason, shift=outcome.shift + shift, scale=scale
    )
    return outcome, replace(sample, values=(sample.values - shift) / scale)


def _transform_values(outcome: Outcome, values: np.ndarray) -> np.ndarray:
    """Return the Box-Cox transform of `values`, with zeros raised to half the next value."""
    if outcome.power == 1:
        return values
    origin = outcome.box_cox.origin
    min_value = (origin + values[values > origin].min()) / 2
    return outcome.box_cox.forward(np.maximum(values, min_value))
