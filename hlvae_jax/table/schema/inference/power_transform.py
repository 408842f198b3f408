"""Selection of the Box-Cox power on which a column's visit-to-visit residuals are most normal."""

import numpy as np
import scipy  # its submodules load on first use
from jaxtyping import Float, Int

from hlvae_jax.core.data import history
from hlvae_jax.core.marginals.box_cox import BoxCox

# The log-likelihood penalty of each candidate power. 1 and 0 are preferred, because they
# extrapolate as users expect: as a linear trend, and as exponential growth.
_POWER_PENALTIES = {1.0: 0.0, 0.0: 1.5, 0.25: 3.5, 0.5: 3.5, 0.75: 3.5}
_KNOT_QUANTILES = 0.05, 0.3, 0.7, 0.95  # of the hinge functions in the score test
_SCORE_TEST_THRESHOLD = 13.3  # the 1% critical value of χ² with 4 degrees of freedom
# More regressors would overfit.
_MIN_OBSERVATIONS_PER_REGRESSOR = 12
_MAX_REGRESSORS = 32
# If the logarithms vary less than this about the trend, the noise is nearly normal on every power.
_MAX_LOG_RESIDUAL_STD = 0.3
_MIN_CURVATURE_Z_SCORE = 4.0
_EPSILON = 1e-30

# One entry for each observed value of a column, sorted by subject and time.
Observations = Float[np.ndarray, " observations"]
SubjectIndices = Int[np.ndarray, " observations"]


def select_transform(
    values: Observations,
    subject: SubjectIndices,
    design: Float[np.ndarray, "observations regressors"],
    origin: float | None,
) -> tuple[BoxCox, float]:
    """Return the transform with the best penalized profile likelihood, and the residual std.

    Each value is regressed on `design`, on its subject's previous value and on the mean of its
    earlier ones. `exact` is set unless a score test finds that an additional piecewise linear
    transform would fit better. If `origin` is None, the power is 1. The standard deviation is in
    the units of `values`.
    """
    ranks = values.argsort().argsort()
    regression = _Autoregression(subject, select_regressors(design, ranks))

    def compute_objective(transform: BoxCox) -> float:
        _, log_std = regression.standardize_residuals(transform.forward(values)[:, None])
        log_likelihood = (transform.compute_log_jacobian(values) - log_std).sum()
        return log_likelihood - _POWER_PENALTIES[transform.power]

    powers = [1.0] if origin is None else _POWER_PENALTIES
    best = max((BoxCox(power, origin or 0.0) for power in powers), key=compute_objective)

    # The first hinge, at the minimum, is the transformed value itself.
    transformed = best.forward(values)
    knots = np.r_[transformed.min(), np.quantile(transformed, _KNOT_QUANTILES)]
    hinges = np.maximum(transformed[:, None] - knots, 0)
    residuals, log_std = regression.standardize_residuals(hinges)
    scores = (transformed[:, None] >= knots) - residuals[:, :1] * residuals
    is_exact = compute_score_statistic(scores) < _SCORE_TEST_THRESHOLD
    residual_std = np.exp(np.median(log_std - best.compute_log_jacobian(values)))
    return best._replace(exact=bool(is_exact)), float(residual_std)


def select_censored_transform(
    values: Observations, censoring_direction: Int[np.ndarray, " observations"], origin: float
) -> BoxCox:
    """Return the transform with the best penalized likelihood as one censored normal sample.

    `censoring_direction` is −1 where `values` holds an upper limit, 1 for a lower limit, and 0
    otherwise. Without the limits, the sample would seem to lack a tail.
    """

    def compute_objective(transform: BoxCox) -> float:
        transformed = transform.forward(values)
        z_scores = (transformed - transformed.mean()) / transformed.std()
        uncensored = z_scores[censoring_direction == 0]
        upper_limits = z_scores[censoring_direction == -1]
        lower_limits = z_scores[censoring_direction == 1]
        sample = scipy.stats.CensoredData(uncensored, left=upper_limits, right=lower_limits)
        normal = scipy.stats.norm(*scipy.stats.norm.fit(sample))
        log_slopes = transform.compute_log_jacobian(values[censoring_direction == 0])
        log_density = normal.logpdf(uncensored) + log_slopes - np.log(transformed.std())
        log_probability = normal.logcdf(upper_limits).sum() + normal.logsf(lower_limits).sum()
        return log_density.sum() + log_probability - _POWER_PENALTIES[transform.power]

    return max((BoxCox(power, origin) for power in _POWER_PENALTIES), key=compute_objective)


def is_growing(values: Observations, time: Observations) -> bool:
    """Return whether the largest `values` occur late, so that later visits may exceed them."""
    peak_times = time[values >= np.quantile(values, 0.95)]
    sorted_times = np.sort(time)
    first_ranks = sorted_times.searchsorted(peak_times)
    last_ranks = sorted_times.searchsorted(peak_times, "right")
    midranks = (first_ranks + last_ranks) / 2
    return bool(midranks.mean() > 0.75 * len(time))


def linearize_trend(
    transform: BoxCox, values: Observations, subject: SubjectIndices, time: Observations
) -> BoxCox:
    """Return the identity or the logarithm, if it linearizes a trend that `transform` curves.

    Otherwise return `transform`. A forecast extrapolates the trend, so its linearity matters more
    than the normality of the noise, whose variance may depend on time.
    """
    polynomials = np.c_[
        history.subtract_subject_means(subject, time),
        history.subtract_subject_means(subject, time**2),
    ]
    basis, _ = np.linalg.qr(polynomials)

    def measure_curvature(candidate: BoxCox) -> tuple[float, float]:
        """Return the quadratic coefficient relative to the slope, and as a z-score."""
        centered = history.subtract_subject_means(subject, candidate.forward(values))
        slope, curvature = centered @ basis
        residual_std = (centered - basis @ [slope, curvature]).std()
        return abs(curvature / (slope + _EPSILON)), abs(curvature) / (residual_std + _EPSILON)

    log_values = BoxCox(0, transform.origin).forward(values)
    log_trend = np.polynomial.Polynomial.fit(time, log_values, 2)(time)
    has_small_noise = (log_values - log_trend).std() < _MAX_LOG_RESIDUAL_STD
    candidates = [BoxCox(power, transform.origin, exact=True) for power in (1.0, 0.0)]
    alternative = min(candidates, key=measure_curvature)
    relative_curvature, z_score = measure_curvature(transform)
    if not (has_small_noise and z_score > _MIN_CURVATURE_Z_SCORE):
        return transform
    alternative_curvature, _ = measure_curvature(alternative)
    return alternative if alternative_curvature < relative_curvature / 3 else transform


def select_regressors(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return an intercept, and the columns of `design` that correlate most with `target`."""
    centered = design - design.mean(0)
    correlations = abs(target @ centered) / (np.linalg.norm(centered, axis=0) + _EPSILON)
    regressor_count = min(len(target) // _MIN_OBSERVATIONS_PER_REGRESSOR, _MAX_REGRESSORS)
    column_indices = np.argsort(-correlations, stable=True)[:regressor_count]
    return np.c_[np.ones(len(target)), design[:, column_indices]]


def compute_score_statistic(scores: Float[np.ndarray, "units parameters"]) -> float:
    """Return the score statistic 1ᵀS(SᵀS)⁻¹Sᵀ1, for the `scores` S of independent units."""
    coefficients = np.linalg.lstsq(scores, np.ones(len(scores)))[0]
    return (scores @ coefficients).sum()


class _Autoregression:
    """A regression on `design`, the subject's previous value, and the mean of its earlier ones.

    First visits and follow-up visits are separate regressions, if both have enough observations.
    """

    def __init__(self, subject: np.ndarray, design: np.ndarray) -> None:
        self._first_indices = subject.searchsorted(subject)
        self._earlier_counts = np.arange(len(subject)) - self._first_indices
        is_follow_up = self._earlier_counts > 0
        previous_design = np.roll(design[:, 1:], 1, 0) * is_follow_up[:, None]
        lagged_design = np.c_[design, previous_design]
        if min(is_follow_up.sum(), (~is_follow_up).sum()) < _MIN_OBSERVATIONS_PER_REGRESSOR:
            groups = [(np.ones_like(is_follow_up), np.c_[lagged_design, is_follow_up])]
        else:
            groups = [(~is_follow_up, design), (is_follow_up, lagged_design)]

        # Each group's row mask, and an orthonormal basis of its regressors.
        self._groups = []
        for row_mask, group_design in groups:
            regressor_count = max(row_mask.sum() // 4, 1)
            regressors = group_design[row_mask][:, :regressor_count]
            eigenvalues, eigenvectors = np.linalg.eigh(regressors.T @ regressors)
            rank_mask = eigenvalues > 1e-9 * eigenvalues[-1]
            whitening = eigenvectors[:, rank_mask] / np.sqrt(eigenvalues[rank_mask])
            self._groups.append((row_mask, regressors @ whitening))

    def standardize_residuals(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardized residuals of `columns`, and each row's log standard deviation.

        The lag coefficients and the standard deviation are fitted to the first column.
        """
        columns = columns - columns.mean(0)
        prefix_sums = columns.cumsum(0) - columns
        earlier_sums = prefix_sums - prefix_sums[self._first_indices]
        earlier_means = earlier_sums / self._earlier_counts.clip(1)[:, None]
        previous_values = np.roll(columns, 1, 0) * (self._earlier_counts > 0)[:, None]
        # A column that is constant within subjects, or an exact trend, leaves only rounding error.
        min_std = 1e-4 * columns[:, 0].std()

        standardized = np.empty_like(columns)
        log_std = np.empty(len(columns))
        for row_mask, basis in self._groups:
            residuals = _residualize_columns(columns[row_mask], basis)
            previous_lag = _residualize_columns(previous_values[row_mask], basis)
            mean_lag = _residualize_columns(earlier_means[row_mask], basis)
            lags = np.stack([previous_lag, mean_lag], -1)
            residuals -= lags @ np.linalg.lstsq(lags[:, 0], residuals[:, 0])[0]
            std = max(np.sqrt((residuals[:, 0] ** 2).mean()), min_std, _EPSILON)
            standardized[row_mask] = residuals / std
            log_std[row_mask] = np.log(std)
        return standardized, log_std


def _residualize_columns(columns: np.ndarray, orthonormal_basis: np.ndarray) -> np.ndarray:
    return columns - orthonormal_basis @ (orthonormal_basis.T @ columns)
