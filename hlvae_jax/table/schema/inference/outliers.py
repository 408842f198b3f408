"""Detection of isolated outliers, such as 788.0 for 78.8, and of rare level shifts.

A Gaussian process would propagate one data-entry error to all of the subject's other visits. The
threshold is estimated from the column, so that a heavy-tailed column retains its extreme values.
All `values` here are observed, Box-Cox transformed, and sorted by subject and time.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from hlvae_jax.table.schema.inference.power_transform import (
    Observations,
    SubjectIndices,
    select_regressors,
)

# For normal noise, this puts the threshold 6 to 8 standard deviations from the trajectory.
_THRESHOLD_FACTOR = 2.0
_THRESHOLD_NOISE_STDS = 6.0
_MAX_OUTLIER_FRACTION = 0.01  # more frequent residuals are part of the column's distribution
_MIN_NONZERO_RESIDUALS = 20  # to estimate a tail
_MAX_REGRESSION_ROWS = 2000
_MIN_EXPLAINED_FRACTION = 0.4  # of a residual that the covariates are taken to explain

# A real value lies within about this many standard deviations of its column's median, on the
# column's Box-Cox scale. An arbitrary error has a Cauchy distribution of about the same width.
_PLAUSIBLE_RANGE = 8.0
_ERROR_SCALE = 10.0
_EXTREME_RANGE = 1.5 * _PLAUSIBLE_RANGE
# Half of all errors are a misplaced decimal point, mostly by one digit.
DECIMAL_FACTORS = np.array([0.01, 0.1, 10, 100])
_DECIMAL_WEIGHTS = np.array([0.05, 0.2, 0.2, 0.05])

DesignFn = Callable[[np.ndarray], np.ndarray]  # from indices to the regressors of those rows


class OutlierThreshold(NamedTuple):
    """The outlier thresholds of one column. `Outcome` saves the fields as a list, in this order.

    Attributes
    ----------
    max_residual
        The largest magnitude of a local residual that is not an outlier.
    median
        The median of the column.
    window_duration
        The time that three consecutive visits typically cover. Over a longer time, the thresholds
        grow in proportion.
    std
        The standard deviation of the inliers. If it is 0, every outlier counts as an error.
    max_step
        The largest change between two inliers that is not a level shift. 0 means no limit.
    """

    max_residual: float
    median: float
    window_duration: float
    std: float
    max_step: float

    def compute_local_residuals(
        self, values: Observations, subject: SubjectIndices, time: Observations
    ) -> tuple[Observations, Observations]:
        """Return each value's local residual, and the ratio of its magnitude to the threshold.

        A value whose ratio exceeds 1 is an outlier.
        """
        # An extreme value that no neighbor confirms would make that neighbor seem an outlier. So it
        # is compared with the median, and is excluded from the windows of the other values.
        residuals = values - self.median
        ratios = abs(residuals) / self.max_residual
        is_close = (abs(np.diff(values)) <= self.max_residual) & (np.diff(subject) == 0)
        is_confirmed = np.r_[False, is_close] | np.r_[is_close, False]
        extreme_distance = max(_EXTREME_RANGE * (self.std or np.inf), self.max_residual)
        is_extreme = abs(residuals) > extreme_distance
        window_mask = ~is_extreme | is_confirmed[: len(values)]
        local_residuals, durations = _compute_local_residuals(
            values[window_mask], subject[window_mask], time[window_mask], self.median
        )
        duration_factors = np.maximum(durations / self.window_duration, 1)
        residuals[window_mask] = local_residuals
        ratios[window_mask] = abs(local_residuals) / duration_factors / self.max_residual
        return residuals, ratios

    def find_change_points(
        self, values: Observations, subject: SubjectIndices, time: Observations
    ) -> np.ndarray:
        """Return a mask of the `values` that follow a level shift. They must have no outliers."""
        steps = _compute_steps(values, subject, time, self.window_duration)
        return abs(steps) > (self.max_step or np.inf)

    def compute_error_probability(
        self,
        values: Observations,
        local_residuals: Observations,
        z_scores: Observations,
        corrected_values: np.ndarray,
        jacobians: np.ndarray,
    ) -> Observations:
        """Return the posterior probability that each outlier is an error, from even prior odds.

        `z_scores` measures how unusual each value is in the population. `corrected_values` holds
        `values` after the untransformed value is multiplied by each of `DECIMAL_FACTORS`, and
        `jacobians` holds their derivatives with respect to `values`.
        """
        if not self.std:
            return np.ones(len(values))
        real_density = special.ndtr(_PLAUSIBLE_RANGE - z_scores) / (2 * _PLAUSIBLE_RANGE * self.std)

        cauchy_scale = _ERROR_SCALE * self.std
        cauchy_scores = (values - self.median) / cauchy_scale
        arbitrary_density = 1 / (np.pi * cauchy_scale * (1 + cauchy_scores**2))

        noise_std = self.max_residual / _THRESHOLD_NOISE_STDS
        residuals = (corrected_values - (values - local_residuals)) / noise_std
        normalizer = np.sqrt(2 * np.pi) * noise_std
        decimal_densities = jacobians * np.exp(-(residuals**2) / 2) / normalizer

        arbitrary_weight = 1 - _DECIMAL_WEIGHTS.sum()
        error_density = arbitrary_weight * arbitrary_density + _DECIMAL_WEIGHTS @ decimal_densities
        return error_density / (error_density + real_density)


def fit_outlier_threshold(
    values: Observations, subject: SubjectIndices, time: Observations, design_fn: DesignFn
) -> OutlierThreshold | None:
    """Return the column's outlier thresholds, or None if it has too few `values`."""
    median = float(np.median(values))
    residuals, durations = _compute_local_residuals(values, subject, time, median)
    window_duration = float(np.quantile(durations, 0.95)) or float(durations.max()) or 1.0
    residuals /= np.maximum(durations / window_duration, 1)
    max_residual = _estimate_threshold(residuals, values, design_fn)
    if not max_residual:
        return None
    inliers = np.flatnonzero(abs(residuals) <= max_residual)
    inlier_values = values[inliers]
    steps = _compute_steps(inlier_values, subject[inliers], time[inliers], window_duration)
    max_step = _estimate_threshold(steps, inlier_values, lambda rows: design_fn(inliers[rows]))
    return OutlierThreshold(
        max_residual, median, window_duration, float(inlier_values.std()), max_step
    )


def _estimate_threshold(
    residuals: Observations, values: Observations, design_fn: DesignFn
) -> float:
    """Return twice the largest regular magnitude of `residuals`, or 0 if there are too few.

    In ascending order, the largest magnitudes are regular up to the first jump by a factor of 2.
    Those that the covariates explain are regular too.
    """
    max_outliers = max(int(_MAX_OUTLIER_FRACTION * len(values)), 3)
    min_count = _MIN_NONZERO_RESIDUALS + max_outliers
    if np.count_nonzero(residuals) < min_count:
        # The column seldom changes within a subject, so its trimmed range sets the threshold.
        if len(values) <= min_count:
            return 0.0
        return _THRESHOLD_FACTOR * float(np.ptp(np.sort(values)[max_outliers:-max_outliers]))

    largest_indices = np.argsort(-abs(residuals), stable=True)[: max_outliers + 1]
    magnitudes = abs(residuals[largest_indices])
    follows_jump = np.r_[True, magnitudes[:-1] > _THRESHOLD_FACTOR * magnitudes[1:]]
    candidate_count = np.flatnonzero(follows_jump)[-1]
    max_regular = magnitudes[candidate_count]
    if candidate_count > 1:
        candidates = largest_indices[:candidate_count]
        subsample = np.arange(0, len(values), len(values) // _MAX_REGRESSION_ROWS + 1)
        rows = np.r_[candidates, np.setdiff1d(subsample, candidates)]
        predictions = _predict_leave_one_out(design_fn(rows), residuals[rows])[:candidate_count]
        is_explained = predictions / residuals[candidates] > _MIN_EXPLAINED_FRACTION
        max_regular = magnitudes[:candidate_count][is_explained].max(initial=max_regular)
    return _THRESHOLD_FACTOR * float(max_regular)


def _compute_steps(
    values: Observations, subject: SubjectIndices, time: Observations, window_duration: float
) -> Observations:
    """Return each change from the subject's previous value, per `window_duration` if longer."""
    changes = np.diff(values, prepend=values[:1])
    time_steps = np.diff(time, prepend=time[:1])
    is_same_subject = np.diff(subject, prepend=subject[:1]) == 0
    return np.where(is_same_subject, changes, 0) / np.maximum(time_steps / window_duration, 1)


def _compute_local_residuals(
    values: Observations, subject: SubjectIndices, time: Observations, median: float
) -> tuple[Observations, Observations]:
    """Return each value minus the median of a window of three visits, and the window's duration.

    Level shifts and trends leave no residual at interior visits. If a subject has fewer than three
    visits, the column's `median` completes the window.
    """
    first_indices = subject.searchsorted(subject)
    last_indices = subject.searchsorted(subject, "right") - 1
    window_starts = np.arange(-1, len(values) - 1)
    window_starts = np.minimum(window_starts, last_indices - 2)
    window_starts = np.maximum(window_starts, first_indices)
    windows = np.minimum(window_starts + np.arange(3)[:, None], last_indices)
    first, second, third = values[windows]
    third = np.where(last_indices - first_indices < 2, median, third)
    window_medians = third.clip(np.minimum(first, second), np.maximum(first, second))
    return values - window_medians, time[windows[2]] - time[window_starts]


def _predict_leave_one_out(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the ridge-regression prediction of each `target` from all the other rows."""
    design = select_regressors(design, target)
    gram = design.T @ design + 1e-3 * np.eye(design.shape[1])
    pseudoinverse = np.linalg.solve(gram, design.T)
    leverage = np.vecdot(design, pseudoinverse.T)
    return (design @ (pseudoinverse @ target) - leverage * target) / (1 - leverage)
