"""Common types of column and of series, fitted with no declarations.

Each case returns the metrics of one repeat.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal

import hlvae_jax as hl

_WIDTH_METRICS = "width at 1", "width at 10", "width at 100", "width at a third"
_MISSING_FRACTION = 0.25
# The width of the central 90% interval of a standard normal distribution.
_STANDARD_NORMAL_WIDTH = 3.29


def generate_visits(
    seed: int, subject_count: int, visit_count: int
) -> tuple[pd.DataFrame, np.ndarray, np.random.Generator]:
    """Return a frame of ids and times, each row's random intercept, and the generator."""
    rng = np.random.default_rng(seed)
    subject, time = np.divmod(np.arange(subject_count * visit_count), visit_count)
    intercept = rng.normal(size=subject_count)[subject]
    return pd.DataFrame({"id": subject, "time": time}), intercept, rng


def fit_model(frame: pd.DataFrame, seed: int) -> hl.HLVAE:
    subject = "id" if frame["id"].nunique() > 1 else None
    return hl.HLVAE(subject, "time", outcomes=["y"], seed=seed, progress=False).fit(frame)


def add_masked_outcome(
    rng: np.random.Generator, frame: pd.DataFrame, truth: Any
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `frame` with `truth`, masked at random, as its column "y", and the missing mask."""
    missing_mask = rng.random(len(frame)) < _MISSING_FRACTION
    return frame.assign(y=pd.Series(truth).mask(missing_mask)), missing_mask


def compute_coverage(prediction: hl.Prediction, truth: Any, row_mask: Any = slice(None)) -> float:
    """Return the fraction of the rows in `row_mask` whose 90% interval contains `truth`."""
    lower, upper = prediction.interval(0.9)
    is_covered = (lower["y"].to_numpy() <= truth) & (truth <= upper["y"].to_numpy())
    return float(is_covered[row_mask].mean())


def evaluate_integer_weights(seed: int, mean: float = 80, noise_std: float = 1.5) -> dict:
    """Impute rounded weights. "width" is that of 90% intervals over `noise_std`, ideally near 4."""
    frame, intercept, rng = generate_visits(seed, 120, 5)
    truth = (mean * np.exp(0.2 * intercept) + rng.normal(0, noise_std, len(frame))).round()
    frame, missing_mask = add_masked_outcome(rng, frame, truth)
    prediction = fit_model(frame, seed).predict(frame)
    lower, upper = prediction.interval(0.9)
    width = (upper["y"] - lower["y"])[missing_mask].median() / noise_std
    return {"width": width, "covers": compute_coverage(prediction, truth, missing_mask)}


def evaluate_bounded_score(seed: int, upper_bound: int = 30) -> dict:
    """Impute and forecast a test score that has a point mass at `upper_bound`."""
    frame, intercept, rng = generate_visits(seed, 120, 5)
    probability = 1 / (1 + np.exp(-2.8 - 1.2 * intercept + 0.1 * frame["time"]))
    truth = rng.binomial(upper_bound, probability)
    frame, missing_mask = add_masked_outcome(rng, frame, truth)
    model = fit_model(frame, seed)
    prediction = model.predict(frame)
    forecast = model.forecast(frame, times=[8, 40])
    values = pd.concat([*prediction.sample(10), *forecast.sample(10), prediction.filled])["y"]
    fraction_at_bound = np.mean(
        [(draw["y"][missing_mask] == upper_bound).mean() for draw in prediction.sample(20)]
    )
    return {
        "largest / top": values.max() / upper_bound,
        "whole": float((values % 1 == 0).mean()),
        "excess at top": fraction_at_bound - (truth[missing_mask] == upper_bound).mean(),
    }


def evaluate_trend(
    seed: int, growth_rate: float = 0, slope: float = 2, relative_noise: float = 0
) -> dict:
    """Forecast ten steps beyond ten visits of a linear trend.

    With `growth_rate`, the trend is exponential. With `relative_noise`, the residuals are
    proportional to the linear trend.
    """
    frame, intercept, rng = generate_visits(seed, 100, 20)
    time = frame["time"]
    residual = 1.5 * intercept + rng.normal(size=len(frame))
    if growth_rate:
        truth = 10 * np.exp(growth_rate * time + residual / 10)
    elif relative_noise:
        truth = (10 + slope * time) * np.exp(relative_noise * residual)
    else:
        truth = 10 + slope * time + residual
    history = frame.assign(y=truth)[time < 10]
    target = truth[time == 19].to_numpy()
    forecast = fit_model(history, seed).forecast(history, times=[19])
    return {
        "point / truth": forecast.point["y"].mean() / target.mean(),
        "covers": compute_coverage(forecast, target),
    }


def evaluate_linear_series(seed: int, slope: float = 0.1, step_count: int = 3000) -> dict:
    """Impute one line with unit noise. "bias" is the larger of those at its start and its end."""
    frame, _, rng = generate_visits(seed, 1, step_count)
    mean = 100 + slope * frame["time"]
    truth = mean + rng.normal(size=step_count)
    frame, missing_mask = add_masked_outcome(rng, frame, truth)
    prediction = fit_model(frame, seed).predict(frame)
    errors = (prediction.point["y"] - mean)[missing_mask]
    return {
        "error / interpolation": _compute_relative_rmse(prediction, frame, truth, missing_mask),
        "bias": max(abs(errors.iloc[:30].mean()), abs(errors.iloc[-30:].mean())),
        "covers": compute_coverage(prediction, truth, missing_mask),
    }


def evaluate_random_walk(
    seed: int, subject_count: int = 1, step_count: int = 3000, step_std: float = 1
) -> dict:
    """Impute and forecast random walks. Widths of 90% intervals are relative to the true ones."""
    frame, _, rng = generate_visits(seed, subject_count, step_count)
    truth = rng.normal(0, step_std, (subject_count, step_count)).cumsum(1).ravel()
    frame, missing_mask = add_masked_outcome(rng, frame, truth)
    is_last_step = frame["time"] == step_count - 1
    frame["y"] = frame["y"].mask(is_last_step, truth)
    model = fit_model(frame, seed)
    horizons = np.array([1, 10, 100, step_count // 3])
    widths = _measure_relative_widths(model, frame, horizons, step_std * horizons**0.5)
    error = _compute_relative_rmse(model.predict(frame), frame, truth, missing_mask & ~is_last_step)
    return widths | {"error / interpolation": error}


def evaluate_mean_reversion(seed: int, time_constant: float = 20, step_count: int = 3000) -> dict:
    """Forecast an AR(1) series, whose intervals must not widen like those of a random walk."""
    frame, _, rng = generate_visits(seed, 1, step_count)
    correlation = np.exp(-1 / time_constant)
    frame["y"] = signal.lfilter([1], [1, -correlation], rng.normal(size=step_count))
    horizons = np.array([1, 10, 100, step_count // 3])
    true_std = np.sqrt((1 - correlation ** (2 * horizons)) / (1 - correlation**2))
    return _measure_relative_widths(fit_model(frame, seed), frame, horizons, true_std)


def evaluate_white_noise(seed: int, subject_count: int = 20, step_count: int = 100) -> dict:
    """Forecast long series of unit noise around each subject's constant mean."""
    frame, intercept, rng = generate_visits(seed, subject_count, step_count)
    frame, _ = add_masked_outcome(rng, frame, 2 * intercept + rng.normal(size=len(frame)))
    horizons = np.array([1, 10, 100, step_count // 3 + 1])
    return _measure_relative_widths(fit_model(frame, seed), frame, horizons, true_std=1.0)


def evaluate_cycle(seed: int, period: float = 7, day_count: int = 400, horizon: int = 100) -> dict:
    """Forecast a periodic daily series with unit noise. "error" is the RMSE."""
    frame, _, rng = generate_visits(seed, 1, day_count + horizon)
    angle = 2 * np.pi * frame["time"] / period + rng.uniform(0, 7)
    truth = 50 + 4 * np.sin(angle) + 1.5 * np.sin(2 * angle) + rng.normal(size=len(frame))
    frame, _ = add_masked_outcome(rng, frame, truth)
    history = frame[:day_count]
    target = truth[day_count:].to_numpy()
    forecast = fit_model(history, seed).forecast(history, times=frame["time"][day_count:])
    error = np.sqrt(np.mean((forecast.point["y"].to_numpy() - target) ** 2))
    return {"error": error, "covers": compute_coverage(forecast, target)}


def evaluate_outlier(seed: int, outlier: float = 788.0, row_index: int = 1) -> dict:
    """Impute the third visit of a subject near 78 who has the value `outlier` at `row_index`."""
    frame, intercept, rng = generate_visits(seed, 120, 5)
    truth = (80 + 12 * intercept + rng.normal(0, 1.5, len(frame))).round(1)
    frame, _ = add_masked_outcome(rng, frame, truth)
    frame.loc[:4, "y"] = [78.1, 78.8, np.nan, 77.4, 78.3]
    frame.loc[row_index, "y"] = outlier
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        model = fit_model(frame, seed)
        fit_messages = [str(warning.message) for warning in caught_warnings]
        imputed_value = model.predict(frame).point["y"][2]
        outliers = model.outliers(frame)
    has_warning = any(f"{outlier} in row {row_index}" in message for message in fit_messages)
    is_only_outlier = outliers["row"].tolist() == [row_index]
    return {
        "fill": imputed_value,
        "expected": outliers["expected"].mean(),
        "named alone": float(has_warning and is_only_outlier),
    }


def evaluate_censoring(seed: int, limit: float = 0.5, sign: str = "<") -> dict:
    """Impute a log-normal assay that is censored at `limit`.

    The biases are on the log scale, where the standard deviation is 1.
    """
    frame, intercept, rng = generate_visits(seed, 120, 5)
    truth = np.exp(0.8 * intercept + 0.6 * rng.normal(size=len(frame)))
    is_beyond_limit = truth < limit if sign == "<" else truth > limit
    reported = np.where(is_beyond_limit, f"{sign}{limit}", truth.round(3))
    frame, missing_mask = add_masked_outcome(rng, frame, reported)
    prediction = fit_model(frame, seed).predict(frame)
    log_draws = np.log([draw["y"].astype(float) for draw in prediction.sample(20)])
    log_errors = log_draws - np.log(truth)
    censored_mask = is_beyond_limit & ~missing_mask
    direction = -1 if sign == "<" else 1
    is_consistent = direction * log_draws[:, censored_mask] > direction * np.log(limit)
    return {
        "within": float(is_consistent.mean()),
        "bias": log_errors[:, censored_mask].mean(),
        "bias in gaps": log_errors[:, missing_mask].mean(),
        "covers": compute_coverage(prediction, truth, censored_mask),
    }


def evaluate_skewed_icdkgp(seed: int, log_scale: float = 1) -> dict:
    """Impute a log-normal outcome with ICDKGP, and score the rows with a high mean separately."""
    frame, intercept, rng = generate_visits(seed, 150, 6)
    frame["x"] = rng.normal(size=len(frame))
    log_mean = log_scale * (0.6 * frame["x"] + 0.6 * intercept)
    truth = np.exp(log_mean + 0.3 * log_scale * rng.normal(size=len(frame)))
    frame, missing_mask = add_masked_outcome(rng, frame, truth)
    model = hl.ICDKGP("id", "time", ["x"], "y", seed=seed, progress=False)
    prediction = model.fit(frame).predict(frame)
    high_mean_mask = missing_mask & (log_mean > np.quantile(log_mean, 0.7))
    return {
        "point / truth": prediction.point["y"][missing_mask].mean() / truth[missing_mask].mean(),
        "covers": compute_coverage(prediction, truth, missing_mask),
        "covers the high": compute_coverage(prediction, truth, high_mean_mask),
    }


def _compute_relative_rmse(
    prediction: hl.Prediction, frame: pd.DataFrame, truth: Any, row_mask: Any
) -> float:
    """Return the RMSE of `prediction` in `row_mask`, relative to that of linear interpolation."""
    by_subject = frame.groupby("id")["y"]
    interpolated = by_subject.transform(lambda y: y.interpolate(limit_direction="both"))
    model_mse = np.mean((prediction.point["y"] - truth)[row_mask] ** 2)
    interpolation_mse = np.mean((interpolated - truth)[row_mask] ** 2)
    return float(np.sqrt(model_mse / interpolation_mse))


def _measure_relative_widths(
    model: hl.HLVAE, frame: pd.DataFrame, horizons: np.ndarray, true_std: np.ndarray | float
) -> dict:
    """Return the mean width of 90% intervals at `horizons`, relative to that of N(0, true_std²)."""
    times = frame["time"].max() + horizons
    lower, upper = model.forecast(frame, times=np.unique(times)).interval(0.9)
    widths = (upper["y"] - lower["y"]).groupby(lower["time"]).mean()[times].to_numpy()
    return dict(zip(_WIDTH_METRICS, widths / _STANDARD_NORMAL_WIDTH / true_std, strict=True))


CASES: dict[str, Callable[[int], dict]] = {
    "whole kilograms": evaluate_integer_weights,
    "whole grams": partial(evaluate_integer_weights, mean=3400, noise_std=40),
    "score to 30": evaluate_bounded_score,
    "score to 100": partial(evaluate_bounded_score, upper_bound=100),
    "straight trend": evaluate_trend,
    "gentle trend": partial(evaluate_trend, slope=0.7),
    "proportional noise": partial(evaluate_trend, relative_noise=0.05),
    "exponential growth": partial(evaluate_trend, growth_rate=0.2),
    "one series": evaluate_linear_series,
    "falling series": partial(evaluate_linear_series, slope=-0.05, step_count=1200),
    "one walk": evaluate_random_walk,
    "four walks": partial(evaluate_random_walk, subject_count=4, step_count=750, step_std=0.01),
    "reverting series": evaluate_mean_reversion,
    "steady series": evaluate_white_noise,
    "weekly cycle": evaluate_cycle,
    "yearly cycle": partial(evaluate_cycle, period=365.25, day_count=1100, horizon=365),
    "cycle of 11.3": partial(evaluate_cycle, period=11.3),
    "typo": evaluate_outlier,
    "typo at the end": partial(evaluate_outlier, outlier=7.83, row_index=4),
    "below a limit": evaluate_censoring,
    "above a limit": partial(evaluate_censoring, limit=2, sign=">"),
    "skewed ICDKGP": evaluate_skewed_icdkgp,
    "very skewed ICDKGP": partial(evaluate_skewed_icdkgp, log_scale=1.6),
}


def run_case(case: str, seed: int) -> list[dict]:
    """Return one record for each metric of `case`."""
    metrics = CASES[case](seed)
    return [
        {"case": case, "measure": name, "value": float(value)} for name, value in metrics.items()
    ]
