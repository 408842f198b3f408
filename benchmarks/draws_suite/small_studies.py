"""The coverage of intervals in small studies, under the model that generated each study."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

import hlvae_jax as hl
from draws_suite import trials

KINDS = "normal", "positive", "count", "binary", "ordinal"

_LATENT_CORRELATION = 0.6  # between two outcomes at one visit
_MISSING_FRACTION = 0.2
_CHAIN_COUNT, _SWEEP_COUNT = 200, 30

# Maps the index of an outcome and its latents, of any shape, to samples of that outcome.
OutcomeFn = Callable[[int, np.ndarray], np.ndarray]


def measure_coverage(
    subject_count: int, seed: int, kinds: Sequence[str] = KINDS, **settings: Any
) -> list[dict]:
    """Measure the coverage of 90% intervals for imputations, and for a forecast of one visit.

    The study has one outcome of each of `kinds`. An interval is scored on the true distribution of
    its cell given the observed cells, which has less variance than a score on the one true value.
    """
    rng = np.random.default_rng(seed)
    correlation = np.where(np.eye(len(kinds)), 1, _LATENT_CORRELATION)
    covariance = np.kron(trials.build_covariance(trials.TIME), correlation)
    frame, mean = trials.build_covariates(subject_count, "steady")
    residuals = rng.multivariate_normal(np.zeros(len(covariance)), covariance, subject_count)

    def sample_outcome(kind_index: int, latents: np.ndarray) -> np.ndarray:
        return trials.OUTCOME_SAMPLERS[kinds[kind_index]](rng, latents)

    mean = mean.repeat(len(kinds), axis=1)
    latents = mean + residuals
    values = _sample_outcomes(sample_outcome, len(kinds), latents)
    forecast_mask = (frame["time"] == trials.TIME[-1]).to_numpy()
    gap_mask = rng.random((len(frame), len(kinds))) < _MISSING_FRACTION
    gap_mask[forecast_mask] = False
    values[(gap_mask | forecast_mask[:, None]).reshape(values.shape)] = np.nan
    frame = frame.join(pd.DataFrame(values.reshape(len(frame), -1), columns=list(kinds)))

    latent_draws = sample_true_posterior(
        rng, sample_outcome, len(kinds), mean, covariance, latents, values
    )
    truth = _sample_outcomes(sample_outcome, len(kinds), latent_draws)
    truth = truth.reshape(_CHAIN_COUNT, len(frame), len(kinds))
    prediction = trials.fit_and_predict(frame, seed, **settings)
    records = []
    for index, kind in enumerate(kinds):
        quantiles = trials.compute_quantiles(prediction, kind)
        for task, row_mask in {"gaps": gap_mask[:, index], "forecast": forecast_mask}.items():
            tiled_quantiles = np.tile(quantiles[row_mask], (_CHAIN_COUNT, 1))
            coverage = hl.core.metrics.coverage(truth[:, row_mask, index].ravel(), tiled_quantiles)
            records.append(
                {"subjects": subject_count, "outcome": kind, "task": task, "covers": coverage}
            )
    return records


def sample_true_posterior(
    rng: np.random.Generator,
    outcome_fn: OutcomeFn,
    outcome_count: int,
    mean: np.ndarray,
    covariance: np.ndarray,
    true_latents: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """Return draws (chains, subjects, cells) of N(`mean`, `covariance`) latents, given `values`.

    The cells are ordered by visit, and then by outcome. Each Metropolis step proposes one latent
    from its distribution given the others, and accepts it if its value is missing or if a sample
    of its outcome equals that value. `true_latents` is an exact draw, so the chains that start
    there need no warm-up.
    """
    precision = np.linalg.inv(covariance)
    residuals = np.tile(true_latents - mean, (_CHAIN_COUNT, 1, 1))
    for cell in np.tile(np.arange(len(covariance)), _SWEEP_COUNT):
        variance = 1 / precision[cell, cell]
        current = residuals[..., cell]
        proposal = rng.normal(current - variance * residuals @ precision[cell], np.sqrt(variance))
        outcomes = outcome_fn(cell % outcome_count, mean[:, cell] + proposal)
        accept_mask = np.isnan(values[:, cell]) | (outcomes == values[:, cell])
        residuals[..., cell] = np.where(accept_mask, proposal, current)
    return mean + residuals


def _sample_outcomes(outcome_fn: OutcomeFn, outcome_count: int, latents: np.ndarray) -> np.ndarray:
    """Return a value for each of `latents`, whose last axis is ordered by visit, then outcome."""
    columns = [
        outcome_fn(index, latents[..., index::outcome_count]) for index in range(outcome_count)
    ]
    return np.stack(columns, axis=-1, dtype=float).reshape(latents.shape)
