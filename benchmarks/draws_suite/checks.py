"""Checks of bias and coverage. Each uses default settings and returns one repeat's records."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import hlvae_jax as hl
from draws_suite import trials

# Enough for the Monte Carlo error of exact imputation to be negligible.
_EXACT_DRAW_COUNT = 2000
_POPULATION_SUBJECT_COUNT = 1_000_000
_STRONG_DROPOUT = 2.0


class _Population(NamedTuple):
    """The true effect, and the asymptotic biases of `trials.impute_by_regression`.

    That method is a control variate. On one trial it shares most of another method's error, so
    their difference plus its bias estimates the other method's bias with little variance.
    """

    effect: float
    effect_bias: float
    dropout_bias_by_arm: dict[str, float]  # of the imputed values at the last visit


def measure_empty_row_effect(
    model: hl.HLVAE,
    frame: pd.DataFrame,
    time: float,
    draw_count: int = 64,
    max_row_count: int = 100,
) -> list[dict]:
    """Measure how other empty rows change the draws of a new visit at `time`.

    Each outcome's mean over draws and subjects is compared with `point` or `probabilities`, and
    with the mean when that visit is the only empty row.
    """
    last_time = frame[model.time].max()
    extra_times_by_case = {
        "none": [],
        "10 near": time - np.linspace(0.01, 0.1, 10),
        "10 far": np.linspace(0.05, last_time + 5, 10),
        f"{max_row_count}": np.linspace(0.05, last_time + 5, max_row_count),
    }
    single_row_means = {}
    records = []
    for case, extra_times in extra_times_by_case.items():
        forecast = model.forecast(frame, times=[time, *extra_times])
        target_mask = forecast.point[model.time] == time
        target_draws = [draw[target_mask] for draw in forecast.sample(draw_count)]
        point = forecast.point[target_mask]
        for name, outcome in model.schema.items():
            values = np.array([draw[name] for draw in target_draws])
            if outcome.levels is None:
                mean = values.mean()
                expected = point[name].mean()
                unit = np.sqrt(values.var(0).mean())
                scale = "deviations"
            else:
                mean = np.array([(values == level).mean() for level in outcome.levels])
                expected = forecast.probabilities(name)[target_mask].mean().to_numpy()
                unit = 1
                scale = "chances"
            if case == "none":
                single_row_means[name] = mean
            records.append(
                {
                    "case": case,
                    "scale": scale,
                    "outcome": name,
                    "from the summary": float(np.max(abs(mean - expected)) / unit),
                    "from alone": float(np.max(abs(mean - single_row_means[name])) / unit),
                }
            )
    return records


def measure_shrinkage(
    effect: str, subject_count: int, seed: int, draw_count: int = 256, **settings: Any
) -> list[dict]:
    """Compare the pooled estimate and its standard error with those of exact imputation."""
    rng = np.random.default_rng(seed)
    _, frame = trials.simulate_trial(rng, subject_count, effect)
    design_matrix = trials.build_design_matrix(frame, effect)
    values = trials.to_wide_array(frame)
    draws = trials.fit_and_predict(frame, seed, **settings).sample(draw_count, seed)
    pooled = trials.pool_effect(map(trials.to_wide_array, draws), design_matrix, effect)
    exact_imputations = (
        trials.sample_exact_imputation(rng, values, design_matrix) for _ in range(_EXACT_DRAW_COUNT)
    )
    exact = trials.pool_effect(exact_imputations, design_matrix, effect)
    shift = (pooled.estimate - exact.estimate) / exact.standard_error
    ratio = pooled.standard_error / exact.standard_error
    return [{"effect": effect, "subjects": subject_count, "shift": shift, "SE ratio": ratio}]


def measure_pooled_bias(
    kind: str, effect: str, method: str, seed: int, draw_count: int = 100, **settings: Any
) -> list[dict]:
    """Measure bias, coverage and rejection for the arms' contrast at the last visit.

    The trial has 200 subjects, and an outcome of `kind` that `method` imputes.
    """
    rng = np.random.default_rng(seed)
    _, frame = trials.simulate_trial(rng, 200, effect, kind)
    design_matrix = trials.build_design_matrix(frame, effect)
    values = trials.to_wide_array(frame)
    match method:
        case "hlvae":
            draws = trials.fit_and_predict(frame, seed, **settings).sample(draw_count, seed)
            imputations = map(trials.to_wide_array, draws)
        case "normal":
            imputations = (
                trials.sample_exact_imputation(rng, values, design_matrix)
                for _ in range(draw_count)
            )
        case "mice":
            imputations = trials.sample_mice_imputations(
                seed, values, design_matrix, kind, draw_count
            )
    degrees_of_freedom = len(design_matrix) - design_matrix.shape[1]
    pooled = trials.pool_effect(imputations, design_matrix, effect, df_complete=degrees_of_freedom)
    population = _simulate_population(kind, effect)
    regression_estimate, _ = trials.estimate_effect(
        trials.impute_by_regression(values, design_matrix), design_matrix, effect
    )
    record = {
        "kind": kind,
        "effect": effect,
        "method": method,
        "bias": trials.compute_bias(pooled, regression_estimate - population.effect_bias),
        "covers": float(pooled.lower < population.effect < pooled.upper),
        "rejects": float(pooled.p_value < 0.05),
    }
    return [record]


def measure_attrition_bias(kind: str, subject_count: int, seed: int, **settings: Any) -> list[dict]:
    """Measure bias and coverage for each arm's dropouts at the last visit, under strong dropout."""
    rng = np.random.default_rng(seed)
    complete, frame = trials.simulate_trial(rng, subject_count, "steady", kind, _STRONG_DROPOUT)
    prediction = trials.fit_and_predict(frame, seed, **settings)
    quantiles = trials.compute_quantiles(prediction, "y")
    regression_values = trials.impute_by_regression(
        trials.to_wide_array(frame), trials.build_design_matrix(frame, "steady")
    )
    differences = prediction.point["y"] - regression_values.ravel()
    population = _simulate_population(kind, "steady", _STRONG_DROPOUT)
    records = []
    for arm, row_mask in _find_last_visit_dropouts(frame).items():
        predictive_std = np.sqrt(quantiles[row_mask].var(1).mean())
        bias = (differences[row_mask].mean() + population.dropout_bias_by_arm[arm]) / predictive_std
        coverage = hl.core.metrics.coverage(complete["y"].to_numpy()[row_mask], quantiles[row_mask])
        records.append({"kind": kind, "arm": arm, "bias": bias, "covers": coverage})
    return records


@cache
def _simulate_population(kind: str, effect: str, dropout_strength: float = 1.0) -> _Population:
    complete, frame = trials.simulate_trial(
        np.random.default_rng(0), _POPULATION_SUBJECT_COUNT, effect, kind, dropout_strength
    )
    design_matrix = trials.build_design_matrix(frame, effect)
    true_values = trials.to_wide_array(complete)
    imputed_values = trials.impute_by_regression(trials.to_wide_array(frame), design_matrix)
    true_effect, _ = trials.estimate_effect(true_values, design_matrix, effect)
    imputed_effect, _ = trials.estimate_effect(imputed_values, design_matrix, effect)
    errors = (imputed_values - true_values).ravel()
    dropout_biases = {
        arm: errors[row_mask].mean() for arm, row_mask in _find_last_visit_dropouts(frame).items()
    }
    return _Population(true_effect, imputed_effect - true_effect, dropout_biases)


def _find_last_visit_dropouts(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return, for each arm, the mask of the rows at the last visit whose y is missing."""
    dropout_mask = frame["y"].isna() & (frame["time"] == trials.TIME[-1])
    return {arm: (dropout_mask & (frame["arm"] == arm)).to_numpy() for arm in ("a", "b")}
