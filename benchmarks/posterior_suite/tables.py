"""Small simulated trials of mixed type, with missing cells and dropout, and their copula models."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from draws_suite import trials
from scipy import special

import hlvae_jax as hl
from hlvae_jax import core

_MISSING_FRACTION = 0.1

_SAMPLERS: dict[str, Callable[[np.random.Generator, np.ndarray], np.ndarray]] = {
    **trials.OUTCOME_SAMPLERS,
    "skewed": lambda rng, latent: rng.gamma(6, np.exp(0.5 * latent)),
}
_DECLARED_KINDS = {
    "normal": "real",
    "skewed": "positive",
    "binary": "categorical",
    "ordinal": "ordinal",
    "count": "count",
}


class TableShape(NamedTuple):
    """The size of a table. Each of `columns` is both the name and the kind of an outcome."""

    subject_count: int
    visit_count: int
    columns: tuple[str, ...]


SHAPES = {
    "scores": TableShape(30, 3, ("normal", "binary", "ordinal")),
    "counts": TableShape(20, 4, ("skewed", "count")),
    "wide": TableShape(40, 3, ("normal", "skewed", "binary", "count")),
}
CONTINUOUS_SHAPE = TableShape(20, 4, ("normal", "skewed"))


def simulate_table(shape: TableShape, seed: int = 0) -> pd.DataFrame:
    """Return a two-arm trial with a row for every visit, sorted by subject and time.

    The outcomes' latents correlate by 0.5. High values of the first outcome raise the dropout
    hazard, and a tenth of the cells after the first visit are missing completely at random.
    """
    rng = np.random.default_rng(seed)
    subject_count, visit_count, columns = shape
    time = np.arange(visit_count)
    arm = np.arange(subject_count) % 2
    common_residual, *specific_residuals = rng.multivariate_normal(
        np.zeros(visit_count), trials.build_covariance(time), (1 + len(columns), subject_count)
    )
    mean = time * (0.1 + 0.2 * arm[:, None])
    latents = [mean + (common_residual + residual) / np.sqrt(2) for residual in specific_residuals]
    values = [_SAMPLERS[name](rng, latent) for name, latent in zip(columns, latents, strict=True)]
    z_score = (values[0] - values[0].mean()) / values[0].std()
    dropout_mask = trials.sample_dropout_mask(rng, special.expit(-2.2 + 0.7 * z_score[:, :-1]))

    subject, visit = np.divmod(np.arange(subject_count * visit_count), visit_count)
    frame = pd.DataFrame({"id": subject, "time": visit, "arm": np.where(arm[subject], "b", "a")})
    for name, column_values in zip(columns, values, strict=True):
        missing_mask = (rng.random(len(frame)) < _MISSING_FRACTION) & (visit > 0)
        frame[name] = np.where(dropout_mask | missing_mask, np.nan, column_values.ravel())
    return frame


def build_estimator(shape: TableShape, seed: int = 0) -> hl.HLVAE:
    """Return an estimator with default settings for the table of `shape`."""
    outcomes = {name: _DECLARED_KINDS[name] for name in shape.columns}
    return hl.HLVAE("id", "time", ["arm"], outcomes, seed=seed, progress=False)


def build_copula_model(shape: TableShape) -> tuple[core.Joint, core.Dataset]:
    """Return the model that `build_estimator` fits to `simulate_table`, and the encoded table."""
    vae, _, data, _, schema = build_estimator(shape).to_core(simulate_table(shape))
    return core.Joint(vae.likelihood, vae.prior, schema.box_cox_transforms), data
