"""The bias of imputations in tables that have rules, or missing values in a covariate."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import hlvae_jax as hl
from draws_suite import trials
from draws_suite.trials import VISIT_COUNT

_FIRST_VISITS = slice(None, None, VISIT_COUNT)
_LAST_VISITS = slice(VISIT_COUNT - 1, None, VISIT_COUNT)
_EM_STEP_COUNT = 60


def simulate_constrained_study(
    rng: np.random.Generator, cause: str, subject_count: int = 300
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table with each kind of rule, and the same table with missing values.

    Subjects drop out at random if `cause` is "chance", and more often after a high total if it is
    "total". Other cells are missing at random.
    """
    row_count = VISIT_COUNT * subject_count
    subject, visit = np.divmod(np.arange(row_count), VISIT_COUNT)
    intercept = rng.normal(size=subject_count)[subject]
    complete = pd.DataFrame({"id": subject, "time": visit})
    complete["height"] = (170 + 5 * intercept + rng.normal(0, 7, subject_count)[subject]).round(1)
    increments = rng.gamma(1, 20 * np.exp(0.3 * intercept)) * (rng.random(row_count) < 0.7)
    complete["dose"] = pd.Series(increments).groupby(subject).cumsum().round(1)
    has_onset = rng.random(row_count) < special.expit(0.5 * intercept - 2)
    complete["ill"] = pd.Series(has_onset).groupby(subject).cummax().astype(float)
    items = rng.binomial(10, special.expit(intercept), (3, row_count)).astype(float)
    complete["a"], complete["b"], complete["c"] = items
    complete["total"] = complete["a"] + complete["b"] + complete["c"]
    complete["smokes"] = (intercept + rng.normal(size=row_count) > 0.5).astype(float)
    complete["cigarettes"] = complete["smokes"] * rng.poisson(8 * np.exp(0.3 * intercept))

    total_effect = (complete["total"] - 15) / 8 if cause == "total" else 0.0
    dropout_events = pd.Series(rng.random(row_count) < special.expit(total_effect - 2))
    earlier_event_counts = dropout_events.groupby(subject).cumsum() - dropout_events
    dropout_mask = (earlier_event_counts > 0).to_numpy()
    missing_masks = {
        name: dropout_mask | (rng.random(row_count) < 0.15) for name in complete.columns[2:]
    }
    missing_masks["total"] = dropout_mask
    missing_masks["height"] |= subject % 8 == 0
    masked = {name: complete[name].mask(mask) for name, mask in missing_masks.items()}
    return complete, complete.assign(**masked)


def clip_to_rules(draw: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """Return the unconstrained `draw` of `frame` after the conventional post hoc correction."""
    draw = draw.copy()
    subject = frame["id"]
    for name in ("dose", "ill"):
        running_max = draw[name].groupby(subject).cummax()
        next_observed = frame[name].groupby(subject).bfill()
        draw[name] = frame[name].fillna(running_max.clip(upper=next_observed))
    draw["total"] = frame["total"].fillna(draw["a"] + draw["b"] + draw["c"])
    draw["cigarettes"] = frame["cigarettes"].fillna(draw["cigarettes"] * draw["smokes"])
    return draw


def measure_rule_bias(
    cause: str, method: str, seed: int, draw_count: int = 20, **settings: Any
) -> list[dict]:
    """Compare each column's mean and standard deviation at the last visit with complete data's.

    If `method` is "clipped", the model has no rules, and its draws are corrected afterwards.
    """
    complete, frame = simulate_constrained_study(np.random.default_rng(seed), cause)
    rules = "free()" if method == "clipped" else None
    model = hl.HLVAE("id", "time", rules=rules, seed=seed, progress=False, **settings).fit(frame)
    draws = list(model.predict(frame).sample(draw_count, seed))
    if method == "clipped":
        draws = [clip_to_rules(draw, frame) for draw in draws]
    records = []
    for name in ("height", "dose", "ill", "a", "total", "smokes", "cigarettes"):
        truth = complete[name][_LAST_VISITS]
        columns = [draw[name][_LAST_VISITS] for draw in draws]
        pooled = hl.pool([(column.mean(), column.sem() ** 2) for column in columns])
        std_ratio = np.mean([column.std() for column in columns]) / truth.std()
        bias = trials.compute_bias(pooled, truth.mean())
        records.append(
            {"cause": cause, "method": method, "column": name, "spread": std_ratio, "bias": bias}
        )
    return records


def simulate_missing_covariate(
    rng: np.random.Generator, kind: str, cause: str, subject_count: int = 300
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a complete trial with a baseline covariate x, and the same with missing values.

    x is numeric if `kind` is "number", and else binary. About 20% of it is missing, depending on
    the first outcome if `cause` is "outcome", and else on the arm.
    """
    complete, frame = trials.simulate_trial(rng, subject_count, "steady")
    x = rng.normal(size=subject_count)
    if kind != "number":
        x = (x > 0.3).astype(float)
    effect = (x / x.std()).repeat(VISIT_COUNT) * (0.4 + 0.05 * complete["time"])
    complete = complete.assign(x=x.repeat(VISIT_COUNT), y=complete["y"] + effect)
    frame = frame.assign(x=x.repeat(VISIT_COUNT), y=frame["y"] + effect)
    if cause == "outcome":
        first_y = complete["y"][_FIRST_VISITS].to_numpy()
        predictor = (first_y - first_y.mean()) / first_y.std()
    else:
        predictor = np.where(complete["arm"][_FIRST_VISITS] == "b", 1.0, -1.0)
    missing_mask = rng.random(subject_count) < special.expit(1.2 * predictor - 1.75)
    frame["x"] = frame["x"].mask(missing_mask.repeat(VISIT_COUNT))
    return complete, frame


def measure_missing_covariate_bias(
    kind: str, cause: str, seed: int, draw_count: int = 40, **settings: Any
) -> list[dict]:
    """Measure the bias of the coefficient of a baseline covariate that has missing values."""
    complete, frame = simulate_missing_covariate(np.random.default_rng(seed), kind, cause)
    model = hl.HLVAE("id", "time", ["arm", "sex", "x"], seed=seed, progress=False, **settings)
    draws = model.fit(frame).predict(frame).sample(draw_count, seed)
    pooled = hl.pool([_estimate_slope(draw) for draw in draws])
    complete_slope, _ = _estimate_slope(complete)
    record = {"kind": kind, "cause": cause, "bias": trials.compute_bias(pooled, complete_slope)}
    if kind == "number":
        # This reference also shares the sampling noise that the missing values cause.
        values = np.c_[frame["x"][_FIRST_VISITS], frame["y"].to_numpy().reshape(-1, VISIT_COUNT)]
        exact_slope = _estimate_slope_by_em(values, trials.build_design_matrix(complete, "steady"))
        record["beside exact"] = trials.compute_bias(pooled, exact_slope)
    return [record]


def _estimate_slope(frame: pd.DataFrame) -> tuple[float, float]:
    """Return the coefficient of x in a regression of the last y, and its variance."""
    design_matrix = np.c_[trials.build_design_matrix(frame, "steady"), frame["x"][_FIRST_VISITS]]
    return trials.estimate_effect(
        frame["y"].to_numpy().reshape(-1, VISIT_COUNT), design_matrix, "steady"
    )


def _estimate_slope_by_em(values: np.ndarray, design_matrix: np.ndarray) -> float:
    """Return the maximum-likelihood slope of the last column of `values` on the first.

    The model is a multivariate normal regression on `design_matrix`, with unstructured covariance.
    """
    missing_mask = np.isnan(values)
    pair_mask = ~missing_mask[:, :, None] & ~missing_mask[:, None, :]
    identity = np.eye(values.shape[1])
    completed = np.where(missing_mask, np.nanmean(values, 0), values)
    conditional_covariance_sum = np.zeros_like(identity)
    for _ in range(_EM_STEP_COUNT):
        mean = design_matrix @ np.linalg.lstsq(design_matrix, completed)[0]
        scatter = (completed - mean).T @ (completed - mean)
        covariance = (scatter + conditional_covariance_sum) / len(values)
        precisions = pair_mask * np.linalg.inv(np.where(pair_mask, covariance, identity))
        gains = covariance @ precisions
        completed = mean + np.matvec(gains, np.nan_to_num(values - mean))
        conditional_covariance_sum = (covariance - gains @ covariance).sum(0)
    return covariance[0, -1] / covariance[0, 0]
