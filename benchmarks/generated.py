"""Synthetic tables of several shapes, for timing. They were not used for tuning."""

from collections.abc import Callable

import numpy as np
import pandas as pd

VisitCountsFn = Callable[[np.random.Generator], np.ndarray]

# Each subject's number of visits, and the number of outcomes.
SHAPES: dict[str, tuple[VisitCountsFn, int]] = {
    "small": (lambda rng: rng.integers(2, 9, 200), 12),
    "medium": (lambda rng: rng.integers(2, 9, 4_000), 20),
    "large": (lambda rng: rng.integers(2, 9, 20_000), 20),
    "million": (lambda rng: rng.integers(2, 9, 200_000), 20),
    "wide": (lambda rng: rng.integers(2, 7, 300), 1_000),
    "levels": (lambda rng: rng.integers(2, 9, 2_000), 5),
    "long": (lambda rng: np.array([5_000]), 6),
    "ragged": (lambda rng: np.r_[600, (1 + 3 * rng.pareto(1.2, 999)).clip(1, 600)].astype(int), 12),
}
KINDS = "real", "positive", "count", "categorical", "ordinal"
_MISSING_FRACTION = 0.2
# The number of levels of the last two outcomes of the shape "levels".
_LARGE_LEVEL_COUNT = 500


def generate_table(shape: str, seed: int) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return a frame with "id", "time", "age", "arm" and outcomes, and the outcomes' kinds.

    The outcomes depend on three latent factors, and 20% of their values are missing.
    """
    rng = np.random.default_rng(seed)
    visit_counts_fn, outcome_count = SHAPES[shape]
    visit_counts = visit_counts_fn(rng)
    subject_count = len(visit_counts)
    subject = np.repeat(np.arange(subject_count), visit_counts)
    row_count = len(subject)
    visit_indices = np.arange(row_count) - subject.searchsorted(subject)
    time = visit_indices + rng.random(row_count) / 3
    age = rng.normal(50, 10, subject_count)
    arm = np.arange(subject_count) % 2
    intercepts, phases = rng.normal(size=(2, subject_count, 3))[:, subject]
    factors = intercepts + np.sin(time[:, None] / [2, 5, 11] + phases) + arm[subject, None] / 2

    columns = {"id": subject, "time": time, "age": age[subject], "arm": arm[subject] > 0}
    kinds = {f"y{index}": KINDS[index % len(KINDS)] for index in range(outcome_count)}
    for index, (name, kind) in enumerate(kinds.items()):
        loadings = np.random.default_rng(index).normal(0, 0.5, 3)
        latent = factors @ loadings + rng.normal(0, 0.5, row_count)
        if kind == "real":
            values = latent
        elif kind == "positive":
            values = np.exp(latent / 2)
        elif kind == "count":
            values = rng.poisson(3 * np.exp(latent / 2))
        elif shape == "levels":
            ranks = np.argsort(np.argsort(latent))
            values = ranks * _LARGE_LEVEL_COUNT // row_count
            kinds[name] = "categorical"
        else:
            values = np.digitize(latent, [0] if kind == "categorical" else [-0.7, 0, 0.7])
        columns[name] = np.where(rng.random(row_count) < _MISSING_FRACTION, np.nan, values)
    return pd.DataFrame(columns), kinds
