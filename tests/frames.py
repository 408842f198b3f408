"""Frames that several test files share."""

import numpy as np
import pandas as pd

import hlvae_jax as hl

OUTCOMES = {"glucose": "real", "relapse": "categorical", "crp": "positive"}


def simulate_visits(visit_counts, seed=0):
    """Return complete data with a random intercept per subject. The relapse rate is near 0.15."""
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(len(visit_counts)), visit_counts)
    month = 3.0 * np.concatenate([np.arange(count) for count in visit_counts])
    subject_effect = rng.normal(size=len(visit_counts))[subject]
    noise = rng.normal(size=(3, len(subject)))
    return pd.DataFrame(
        {
            "id": [f"site{seed}-p{number}" for number in subject],
            "month": month,
            "arm": np.array(["placebo", "low"])[subject % 2],
            "glucose": 5.5 + subject_effect + np.sin(month / 9) / 2 + 0.3 * noise[0],
            "relapse": np.where(subject_effect + 0.5 * noise[1] > 1.16, "yes", "no"),
            "crp": np.exp(subject_effect / 2 + 0.2 * noise[2]),
        }
    )


def mask_at_random(frame, columns=OUTCOMES, missing_fraction=0.2):
    rng = np.random.default_rng(1)
    masked_columns = {}
    for name in columns:
        missing_mask = rng.random(len(frame)) < missing_fraction
        masked_columns[name] = frame[name].mask(missing_mask)
    return frame.assign(**masked_columns)


def make_estimator(outcomes=OUTCOMES, covariates=("arm",), **options):
    return hl.HLVAE("id", "month", covariates, outcomes, **{"max_epochs": 4} | options)


def compute_rmse(predicted, truth, rows):
    errors = (predicted - truth)[rows]
    return np.sqrt((errors**2).mean())


def make_trial(seed=0):
    """Return a clean trial of 80 subjects and 6 visits, with a fifth of its outcomes missing."""
    rng = np.random.default_rng(seed)
    subject, visit = np.divmod(np.arange(480), 6)
    subject_effect = rng.normal(size=80)[subject]
    complete = pd.DataFrame(
        {
            "id": subject,
            "visit": visit,
            "age": rng.integers(40, 80, 80)[subject],
            "arm": np.where(subject % 2, "drug", "placebo"),
            "weight": (75 + 9 * subject_effect + rng.normal(0, 1, 480)).round(1),
            "crp": np.exp(1 + 0.4 * subject_effect + rng.normal(0, 0.2, 480)).round(2),
            "pain": (3 + subject_effect + rng.normal(0, 0.6, 480)).round().clip(1, 5),
        }
    )
    return mask_at_random(complete, ["weight", "crp", "pain"])
