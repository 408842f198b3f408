"""The standard errors of `trajectories` and `effects`, against least squares and across seeds.

The reference is ordinary least squares at each visit of the same data, with the variance pooled
over the arms and an unstructured covariance of the visits. That standard error has a relative
sampling error of 1 / √(2 (n − 2)), or 11% at n = 40, part of which a structured covariance avoids.
So the results also have the ratio to least squares with the true covariance.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from draws_suite import trials
from jaxtyping import Float

import hlvae_jax as hl
from hlvae_jax.table.results.effects import Effects
from hlvae_jax.table.results.trajectories import Trajectories

VISIT_COUNT = 6

_COVARIANCE = trials.build_covariance(np.arange(VISIT_COUNT))
_MAX_CHECKED_OUTCOMES = 3  # they are exchangeable, and each costs seconds
_IMPUTATION_COUNT = 1000


class Design(NamedTuple):
    """A complete two-arm trial with six visits, whose normal outcomes correlate by 0.36."""

    subject_count: int
    outcome_count: int
    has_baseline: bool = False  # a continuous covariate, which the analyses adjust for

    def __str__(self) -> str:
        suffix = "-baseline" if self.has_baseline else ""
        return f"{self.subject_count}x{self.outcome_count}{suffix}"


def simulate_trial(design: Design, seed: int) -> pd.DataFrame:
    """Return a trial of `design`, sorted by subject and time. Its outcomes are y0, y1 and so on."""
    rng = np.random.default_rng(seed)
    subject_count, outcome_count, has_baseline = design
    common_residual, *specific_residuals = rng.multivariate_normal(
        np.zeros(VISIT_COUNT), _COVARIANCE, (1 + outcome_count, subject_count)
    )
    subject, time = np.divmod(np.arange(VISIT_COUNT * subject_count), VISIT_COUNT)
    columns = {"id": subject, "time": time, "arm": np.where(subject % 2, "b", "a")}
    mean = time * (0.1 + 0.15 * (subject % 2))
    if has_baseline:
        columns["baseline"] = rng.normal(size=subject_count)[subject]
        mean = mean + 0.7 * columns["baseline"]
    for index, specific_residual in enumerate(specific_residuals):
        columns[f"y{index}"] = mean + (0.6 * common_residual + 0.8 * specific_residual).ravel()
    return pd.DataFrame(columns)


def compare_standard_errors(design: Design, seed: int, data_seed: int | None = None) -> list[dict]:
    """Return a record for each estimate of a fit with `seed`. `data_seed` is by default `seed`.

    "ratio" is its standard error over that of least squares, and "true ratio" over that with the
    true covariance. "distance" is from the least-squares estimate, in its standard errors.
    """
    frame = simulate_trial(design, seed if data_seed is None else data_seed)
    baselines = ["baseline"] if design.has_baseline else []
    model = hl.HLVAE("id", "time", ["arm", *baselines], seed=seed, progress=False).fit(frame)
    effects = model.effects(frame)

    subjects = frame[::VISIT_COUNT]
    centered_baselines = subjects[baselines] - subjects[baselines].mean()
    x = np.c_[np.ones(len(subjects)), subjects["arm"] == "b", centered_baselines]
    inverse_gram = np.linalg.inv(x.T @ x)
    records = []
    for index in range(min(design.outcome_count, _MAX_CHECKED_OUTCOMES)):
        outcome = f"y{index}"
        y = frame[outcome].to_numpy().reshape(-1, VISIT_COUNT)
        coefficients = inverse_gram @ x.T @ y
        residuals = y - x @ coefficients
        covariance = residuals.T @ residuals / (len(x) - x.shape[1])
        estimates = _collect_estimates(model.trajectories(frame, outcome, "arm"), effects, outcome)
        for kind, weights in _build_functionals().items():
            estimate, standard_error = estimates[kind]
            exact_error, true_error = (
                np.sqrt(np.einsum("kas,ab,st,kbt->k", weights, inverse_gram[:2, :2], c, weights))
                for c in (covariance, _COVARIANCE)
            )
            exact_estimate = (weights * coefficients[:2]).sum((1, 2))
            columns = {"design": str(design), "kind": kind, "outcome": outcome}
            columns |= {
                "index": np.arange(len(weights)),
                "ratio": standard_error / exact_error,
                "true ratio": standard_error / true_error,
                "distance": (estimate - exact_estimate) / exact_error,
            }
            records += pd.DataFrame(columns).to_dict("records")
    return records


def summarize_errors(records: pd.DataFrame) -> pd.DataFrame:
    """Return the mean and the extremes over all estimates of each design and kind."""
    groups = records.assign(distance=records["distance"].abs()).groupby(
        ["design", "kind"], sort=False
    )
    statistics = ["mean", "min", "max"]
    return groups.agg({"ratio": statistics, "true ratio": statistics, "distance": ["mean", "max"]})


def summarize_seeds(records: pd.DataFrame) -> pd.DataFrame:
    """Return each estimate's variation over fits of the same data, as its mean and its maximum.

    That of a standard error is relative to its mean, and that of an estimate is in standard errors.
    """
    groups = records.groupby(["design", "kind", "outcome", "index"], sort=False)
    mean_ratio = groups["ratio"].mean()
    variation = pd.DataFrame(
        {
            "error's range": groups["ratio"].agg(np.ptp) / mean_ratio,
            "error's std": groups["ratio"].std() / mean_ratio,
            "estimate's range": groups["distance"].agg(np.ptp),
            "estimate's std": groups["distance"].std(),
        }
    )
    return variation.groupby(["design", "kind"], sort=False).agg(["mean", "max"])


def analyze_real_trial(path: Path, seed: int) -> list[dict]:
    """Test drug against placebo at visit 7 of rbmi's antidepressant trial, given the baseline."""
    source = pd.read_csv(path)
    model = hl.HLVAE(
        "PATIENT", "VISIT", ["THERAPY", "BASVAL"], ["CHANGE"], seed=seed, progress=False
    )
    frame = model.fit(source).add_visits(source)
    contrast = model.trajectories(frame, "CHANGE", "THERAPY").contrasts.iloc[-1]

    is_last_visit = (frame["VISIT"] == frame["VISIT"].max()).to_numpy()
    x = np.c_[np.ones(len(frame)), frame["BASVAL"], frame["THERAPY"] == "DRUG"][is_last_visit]
    draws = model.predict(frame).sample(_IMPUTATION_COUNT, seed)
    imputations = (draw["CHANGE"].to_numpy()[is_last_visit, None] for draw in draws)
    pooled = trials.pool_effect(imputations, x, "steady", df_complete=len(x) - x.shape[1])
    results = {
        "trajectories": contrast[["contrast", "standard_error", "p_value"]],
        "pooled draws": (pooled.estimate, pooled.standard_error, pooled.p_value),
    }
    return [
        {"method": method, "estimate": float(estimate), "SE": float(error), "p-value": float(p)}
        for method, (estimate, error, p) in results.items()
    ]


def _collect_estimates(
    trajectories: Trajectories, effects: Effects, outcome: str
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the estimates and standard errors of each kind, in the order of their functionals."""
    means, contrasts = trajectories.means, trajectories.contrasts
    results = {
        "means": (means["mean"], means["standard_error"]),
        "contrasts": (contrasts["contrast"], contrasts["standard_error"]),
    }
    # A curve has only a band, whose width in standard errors is that of the trajectories' bands.
    band_width = ((means["upper"] - means["lower"]) / means["standard_error"]).mean()
    for kind, term in {"arm": "arm", "arm by time": ["time", "arm"]}.items():
        curve = effects.curve(outcome, term).sort_values("arm", kind="stable")
        results[kind] = curve["effect"], (curve["upper"] - curve["lower"]) / band_width
    return {kind: tuple(map(np.asarray, pair)) for kind, pair in results.items()}


def _build_functionals() -> dict[str, Float[np.ndarray, "estimates 2 visits"]]:
    """Return each estimate's weights on the intercept and the arm's coefficient at each visit."""
    each_visit = np.eye(VISIT_COUNT)
    visit_mean = np.full((1, VISIT_COUNT), 1 / VISIT_COUNT)
    centered_arms = [[0, -0.5], [0, 0.5]]
    factors = {
        "means": ([[1, 0], [1, 1]], each_visit),
        "contrasts": ([[0, 1]], each_visit),
        "arm": (centered_arms, visit_mean),
        "arm by time": (centered_arms, each_visit - visit_mean),
    }
    return {
        kind: np.einsum("ia,js->ijas", *pair).reshape(-1, 2, VISIT_COUNT)
        for kind, pair in factors.items()
    }
