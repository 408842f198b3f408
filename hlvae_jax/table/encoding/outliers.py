"""The detection and masking of outliers: cells that are far from their subject's other values.

The models do not condition on masked cells. `imputation/level_shifts.py` accounts for the
probability that an outlier is real.
"""

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hlvae_jax import core
from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.errors import InputWarning, Remedy
from hlvae_jax.table.schema.inference.outliers import DECIMAL_FACTORS, OutlierThreshold
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

_FAR_FROM_ZERO_STDS = 4.0  # a column whose median is this far above 0 does not fall to 0
# Illness changes even a tightly regulated value, such as a temperature, by 10 to 20%.
_MIN_RELATIVE_STD = 0.03
_FINITE_DIFFERENCE_STEP = 1e-6  # relative to the value
_MIN_INCREMENT = 1e-300  # prevents division by 0
_MIN_RATIO = 1e-30  # prevents division by 0, and the logarithm of 0


class Outlier(NamedTuple):
    """A cell whose local residual is `threshold_ratio` times its column's outlier threshold."""

    threshold_ratio: float
    row: int
    column: int  # the index among the modeled outcomes
    value: float  # in model units
    error_probability: float


@dataclass(frozen=True)
class OutlierScale:
    """The Box-Cox scale of an outcome's outlier threshold. Its inputs are in model units."""

    outcome: Outcome

    @property
    def _box_cox(self) -> BoxCox:
        return self.outcome.box_cox._replace(linear_tail_start=np.inf)

    def is_in_domain(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` that are neither missing nor at a lower point mass."""
        has_origin = self.outcome.power < 1 or self.outcome.has_zero_state
        return values > (self._box_cox.origin if has_origin else -np.inf)

    def forward(self, values: np.ndarray) -> np.ndarray:
        """Transform `values` to this scale."""
        return self._box_cox.forward(values.astype(float))

    def inverse(self, transformed: np.ndarray) -> np.ndarray:
        """Invert `forward`."""
        return self._box_cox.inverse(transformed)

    def add_offset(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Add `offsets`, which are on this scale, to the `values` that it contains."""
        shifted = self.inverse(self.forward(values) + offsets)
        return np.where(self.is_in_domain(values), shifted, values)

    def remove_offset(self, values: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
        """Invert `add_offset`, and return the log Jacobian too. It is −inf outside the support."""
        unshifted = self.add_offset(values, -offsets)
        log_jacobian = self._box_cox.compute_log_jacobian(
            values
        ) - self._box_cox.compute_log_jacobian(unshifted)
        if self.outcome.is_integer:
            rounded = self.outcome.to_model(self.outcome.from_model(unshifted).round())
        else:
            rounded = unshifted
        is_possible = self.is_in_domain(unshifted) | ~self.is_in_domain(values)
        upper_bound = self.outcome.to_model(np.array(self.outcome.bounds[1]))
        is_possible &= unshifted <= upper_bound
        return np.where(is_possible, rounded, values), np.where(is_possible, log_jacobian, -np.inf)


def separate_outliers(schema: Schema, data: core.Dataset) -> tuple[core.Dataset, list[Outlier]]:
    """Return sorted `data` with its outliers masked, and those outliers, most extreme first."""
    values = data.values.copy()
    outliers = []
    for column_index, outcome in enumerate(schema.modelled):
        if outcome.outlier_threshold is None:
            continue
        scale = OutlierScale(outcome)
        threshold = OutlierThreshold(*outcome.outlier_threshold)
        rows = _find_screened_rows(scale, data, column_index)
        column_values = values[rows, column_index]
        local_residuals, threshold_ratios = threshold.compute_local_residuals(
            scale.forward(column_values), data.subject[rows], data.covariates[rows, 0]
        )
        valid_values = outcome.to_model(np.array(outcome.valid)).astype(np.float32)
        is_outlier = (threshold_ratios > 1) & ~np.isin(column_values, valid_values)
        outlier_rows = rows[is_outlier]
        outlier_values = column_values[is_outlier]
        error_probabilities = _compute_error_probabilities(
            scale, threshold, outlier_values, local_residuals[is_outlier]
        )
        for ratio, row, value, error_probability in zip(
            threshold_ratios[is_outlier],
            outlier_rows,
            outlier_values,
            error_probabilities,
            strict=True,
        ):
            outliers.append(Outlier(ratio, row, column_index, value, error_probability))
        values[outlier_rows, column_index] = np.nan
    return replace(data, values=values), sorted(outliers, reverse=True)


def find_change_points(outcome: Outcome, data: core.Dataset, column_index: int) -> np.ndarray:
    """Return the rows of sorted `data`, whose outliers are masked, that follow a level shift."""
    if outcome.outlier_threshold is None:
        return np.empty(0, int)
    scale = OutlierScale(outcome)
    threshold = OutlierThreshold(*outcome.outlier_threshold)
    rows = _find_screened_rows(scale, data, column_index)
    transformed = scale.forward(data.values[rows, column_index])
    time = data.covariates[rows, 0]
    return rows[threshold.find_change_points(transformed, data.subject[rows], time)]


def select_probable_errors(outliers: list[Outlier]) -> list[Outlier]:
    """Return the `outliers` that are more likely recording errors than real values."""
    return [outlier for outlier in outliers if outlier.error_probability > 0.5]


def warn_of_outliers(schema: Schema, table: Table, outliers: list[Outlier]) -> None:
    """Warn of the most extreme probable error. The rows of `outliers` are indices into `table`."""
    errors = select_probable_errors(outliers)
    if not errors:
        return
    column = table.read_column(schema.modelled[errors[0].column].name)
    cell_error = column.build_error(
        column.row_indices.searchsorted(errors[0].row),
        f"far from its subject's other values. Such cells ({len(errors):,} in all) stay in the "
        "table, but the model treats them as probable errors",
        Remedy.OUTLIERS,
    )
    warnings.warn(InputWarning(**vars(cell_error)), stacklevel=4)


def _find_screened_rows(scale: OutlierScale, data: core.Dataset, column_index: int) -> np.ndarray:
    """Return the indices of the rows whose value is uncensored and within `scale`."""
    is_censored = np.False_ if data.censored is None else data.censored[:, column_index] != 0
    return np.flatnonzero(scale.is_in_domain(data.values[:, column_index]) & ~is_censored)


def _compute_error_probabilities(
    scale: OutlierScale,
    threshold: OutlierThreshold,
    values: np.ndarray,
    local_residuals: np.ndarray,
) -> np.ndarray:
    """Return the probability that each of the outliers `values` is a recording error."""

    def transform_raw_values(raw_values: np.ndarray) -> np.ndarray:
        return scale.forward(scale.outcome.to_model(raw_values))

    # Row 0 is the recorded value, and each further row has its decimal point moved.
    candidates = np.r_[1, DECIMAL_FACTORS][:, None] * scale.outcome.from_model(values)
    transformed = transform_raw_values(candidates)
    perturbed = transform_raw_values(candidates * (1 + _FINITE_DIFFERENCE_STEP))
    increments = abs(perturbed - transformed)
    jacobians = increments[1:] / increments[0].clip(_MIN_INCREMENT)
    z_scores = _compute_z_scores(scale, threshold, values)
    return threshold.compute_error_probability(
        transformed[0], local_residuals, z_scores, transformed[1:], jacobians
    )


def _compute_z_scores(
    scale: OutlierScale, threshold: OutlierThreshold, values: np.ndarray
) -> np.ndarray:
    """Return the distance of `values` from the column's median, in standard deviations."""
    outcome = scale.outcome
    std = threshold.std or np.inf
    z_scores = abs(scale.forward(values) - threshold.median) / std
    median = outcome.from_model(scale.inverse(np.array(threshold.median)))
    if median <= 0:
        return z_scores
    ratios = outcome.from_model(values) / median
    if outcome.high is None and outcome.power == 1 and outcome.link is None:
        is_far_from_zero = median > _FAR_FROM_ZERO_STDS * std * outcome.scale
        if is_far_from_zero:
            z_scores = z_scores / np.cbrt(ratios.clip(_MIN_RATIO, 1))
    max_z_scores = abs(np.log(ratios.clip(_MIN_RATIO))) / _MIN_RELATIVE_STD
    return np.minimum(z_scores, max_z_scores)
