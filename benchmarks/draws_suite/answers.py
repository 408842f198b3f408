"""Checks of reference-based imputation and bands against known answers."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import hlvae_jax as hl
from draws_suite import trials
from draws_suite.trials import VISIT_COUNT

STRATEGIES = "missing_at_random", "jump_to_reference", "copy_reference", "copy_increments"


def measure_jump_to_reference_bias(
    kind: str, seed: int, subject_count: int = 300, draw_count: int = 30, **settings: Any
) -> list[dict]:
    """Measure the bias where dropouts lose the treatment effect at once.

    High values of the outcome raise the dropout hazard.
    """
    rng = np.random.default_rng(seed)
    effect = np.array([0, 0.4, 0.6, 0.7, 0.8])
    null_trial, _ = trials.simulate_trial(rng, subject_count, "null")
    treated_mask = (null_trial["arm"] == "b").to_numpy()

    def sample_outcome(is_on_treatment: np.ndarray) -> np.ndarray:
        latent = null_trial["y"].to_numpy() + effect[null_trial["time"]] * is_on_treatment
        return trials.OUTCOME_SAMPLERS[kind](rng, latent).astype(float)

    y = sample_outcome(treated_mask).reshape(subject_count, -1)
    hazard = special.expit(-2.2 + 0.5 * (y[:, :-1] - y.mean()) / y.std())
    dropout_mask = trials.sample_dropout_mask(rng, hazard)
    y_after_dropout = sample_outcome(treated_mask & ~dropout_mask)
    complete = null_trial.assign(y=np.where(dropout_mask, y_after_dropout, y.ravel()))
    frame = complete.assign(y=complete["y"].mask(dropout_mask))

    prediction = trials.fit_and_predict(frame, seed, **settings)
    draws = prediction.sample(draw_count, seed, reference={"arm": "a"})
    design_matrix = trials.build_design_matrix(complete, "steady")
    pooled = trials.pool_effect(map(trials.to_wide_array, draws), design_matrix, "steady")
    complete_estimate, _ = trials.estimate_effect(
        trials.to_wide_array(complete), design_matrix, "steady"
    )
    return [{"kind": kind, "bias": trials.compute_bias(pooled, complete_estimate)}]


def analyze_real_trial(path: Path, seed: int, draw_count: int = 512) -> list[dict]:
    """Estimate drug minus placebo at visit 7 of rbmi's antidepressant trial, given the baseline."""
    visit_count = 4
    source = pd.read_csv(path)
    model = hl.HLVAE(
        "PATIENT", "VISIT", ["THERAPY", "BASVAL"], ["CHANGE"], seed=seed, progress=False
    )
    frame = model.fit(source).add_visits(source)
    row_terms = np.c_[np.ones(len(frame)), frame["BASVAL"], frame["THERAPY"] == "DRUG"]
    design_matrix = row_terms[::visit_count]
    last_visit = model.trajectories(frame, "CHANGE", "THERAPY").contrasts.iloc[-1]
    results = {"trajectories": (last_visit["contrast"], last_visit["standard_error"])}
    for strategy in STRATEGIES:
        draws = model.predict(frame).sample(
            draw_count, seed, reference={"THERAPY": "PLACEBO"}, strategy=strategy
        )
        imputations = (draw["CHANGE"].to_numpy().reshape(-1, visit_count) for draw in draws)
        pooled = trials.pool_effect(imputations, design_matrix, "steady")
        results[strategy] = pooled.estimate, pooled.standard_error
    return [
        {"assumed": assumption, "estimate": estimate, "SE": standard_error}
        for assumption, (estimate, standard_error) in results.items()
    ]


def measure_band_coverage(seed: int, subject_count: int = 200, **settings: Any) -> list[dict]:
    """Measure the fraction of each 90% band that contains the true curve.

    The covariate "age" has a quadratic effect, and "junk" has none.
    """
    rng = np.random.default_rng(seed)
    complete, frame = trials.simulate_trial(rng, subject_count, "steady")
    age = rng.uniform(-1.7, 1.7, subject_count).repeat(VISIT_COUNT)
    null_covariate = rng.normal(size=subject_count).repeat(VISIT_COUNT)
    age_effect = _compute_age_effect(age)
    frame = frame.assign(age=age, junk=null_covariate, y=frame["y"] + age_effect)
    threshold = 0.8
    is_ill = frame["y"] + rng.normal(size=len(frame)) > threshold
    frame["ill"] = is_ill.astype(float).where(frame["y"].notna())
    covariates = ["arm", "sex", "age", "junk"]
    model = hl.HLVAE("id", "time", covariates, seed=seed, progress=False, **settings)
    effects = model.fit(frame).effects(frame)

    # "ill" follows a probit model, whose variance is that of y plus 1.
    arm_effect = trials.EFFECTS["steady"]
    covariate_effect = (0.2 * (complete["sex"] == "m") + age_effect).to_numpy()[::VISIT_COUNT, None]
    latent_mean = 0.1 * trials.TIME + covariate_effect - threshold
    latent_std = np.sqrt(1.9 + 0.015 * trials.TIME**2)
    treated_probability = special.ndtr((latent_mean + arm_effect) / latent_std)
    control_probability = special.ndtr(latent_mean / latent_std)
    probability_contrast = (treated_probability - control_probability).mean(0)
    age_band = effects.curve("y", "age")
    age_curve = _compute_age_effect(age_band["age"]) - age_effect.mean()
    interaction = np.outer(arm_effect - arm_effect.mean(), [-0.5, 0.5]).ravel()

    bands_and_truths = {
        "contrast": (model.trajectories(frame, "y", "arm").contrasts, arm_effect),
        "contrast of chances": (
            model.trajectories(frame, "ill", "arm").contrasts,
            probability_contrast,
        ),
        "effect of sex": (effects.curve("y", "sex"), np.array([-0.1, 0.1])),
        "effect of age": (age_band, age_curve),
        "effect of time, by arm": (effects.curve("y", ["time", "arm"]), interaction),
        "no effect": (effects.curve("y", "junk"), 0),
    }
    records = []
    for name, (band, truth) in bands_and_truths.items():
        is_covered = (band["lower"] <= truth) & (truth <= band["upper"])
        records.append({"band": name, "covers": float(is_covered.mean())})
    return records


def _compute_age_effect(age: Any) -> Any:
    return 0.3 * age + 0.2 * age**2
