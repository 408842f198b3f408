"""Hold-out evaluation on the user's table: mask some values, refit, and score the predictions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hlvae_jax import core
from hlvae_jax.core import metrics
from hlvae_jax.core.predictive.pooling import check_probability
from hlvae_jax.table.encoding.panel import sort_rows
from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.frames.adapters import Frame
from hlvae_jax.table.reports import baselines
from hlvae_jax.table.schema.outcome import Outcome

_QUANTILE_LEVELS = (np.arange(200) + 0.5) / 200
_MAX_SCORED_ROWS = 20_000  # more rows would not change the metrics
# The name and the function of each kind's metric.
_METRICS = {
    "categorical": ("error rate", lambda errors: np.mean(errors != 0)),
    "ordinal": ("levels off", lambda errors: np.mean(abs(errors))),
}
_NUMERIC_METRIC = "rmse", lambda errors: np.sqrt(np.mean(errors**2))


def evaluate(
    model: Estimator,
    frame: Frame,
    *,
    task: str = "impute",
    share: float = 0.2,
    level: float | Sequence[float] = 0.9,
    seed: int = 0,
) -> Frame:
    """Return each outcome's error and coverage on held-out values, and those of baseline methods.

    A new model with the settings of `model` is fitted; `model` itself is not modified.

    Parameters
    ----------
    model, frame
        An estimator, which need not be fitted, and its table.
    task, share
        "impute" holds out the fraction `share` of the observed values. "forecast" holds out the
        later half of the visits of that fraction of the subjects.
    level
        The nominal level of the intervals. A list gives the columns "coverage 0.9" and so on.
    seed
        The seed that selects the held-out values.

    Returns
    -------
    A row for each modeled outcome: its metric, the error of the "model", the errors of
    "carry_forward", "interpolation" and the "average", and the "coverage". The last column,
    "model_type", names the model: the Gaussian-copula mixed model, the VAE or ICDKGP.

    Examples
    --------
    >>> hl.evaluate(model, frame)["column"].tolist()
    ['scan_1', 'lab_1', 'grade_1']
    """
    if task not in ("impute", "forecast"):
        raise ValueError(f"task must be 'impute' or 'forecast', not {task!r}.")
    check_probability("share", share)
    coverage_levels = _parse_coverage_levels(level)
    table = model._to_long_table(frame)
    rng = np.random.default_rng(seed)
    schema, panel = model._prepare_data(table)
    data = panel.data
    held_out_mask = _sample_held_out_mask(rng, data, task, share)
    if not held_out_mask.any():
        raise ValueError(
            f"The table is too small to hold out share={share} for the task {task!r}. "
            "Pass more visits for each subject, or raise share."
        )
    censored = None if data.censored is None else data.censored * ~held_out_mask
    input_data = replace(
        data, values=np.where(held_out_mask, np.nan, data.values), censored=censored
    )
    held_out_mask &= (
        data.censoring_direction == 0
    )  # a censored value has no true value to score against

    # Replicates are sorted again by the input values, so that their order leaks no held-out value.
    time = input_data.covariates[:, 0]
    order, _ = sort_rows(input_data.subject, time, input_data.covariates, input_data.values)
    data = data[order]
    input_data = input_data[order]
    held_out_mask = held_out_mask[order]
    fitted, stages = model._train_model(
        replace(schema, imputed_covariates=[]), replace(panel, data=input_data)
    )
    if any(stage.interrupted for stage in stages.values()):
        raise KeyboardInterrupt

    rows = rng.permutation(np.flatnonzero(held_out_mask.any(1)))[:_MAX_SCORED_ROWS]
    target_mask = held_out_mask[rows]
    subject_rows = np.flatnonzero(np.isin(input_data.subject, input_data.subject[rows]))
    latents = core.infer_latents(fitted.model, fitted.state, input_data[subject_rows], check=False)
    latents = latents.take(subject_rows.searchsorted(rows))
    points = model._prediction_class._predict_points(schema, fitted.model, fitted.state, latents)
    quantiles = core.quantiles(
        fitted.model, fitted.state, latents, list(_QUANTILE_LEVELS), target_mask
    )

    records = []
    for index, outcome in enumerate(schema.modelled):
        row_mask = target_mask[:, index]
        target_rows = rows[row_mask]
        predictions = {"model": points[row_mask, index]}
        for method, imputed_values in baselines.impute_with_baselines(
            input_data, index, outcome.kind
        ).items():
            predictions[method] = imputed_values[target_rows]
        targets = data.values[target_rows, index]
        target_quantiles = quantiles[:, row_mask, index].T
        record = _score_outcome(outcome, targets, predictions, target_quantiles, coverage_levels)
        records.append(record | {"model_type": schema.model_type})
    columns = {
        name: table.build_series([record[name] for record in records]) for name in records[0]
    }
    return table.build_table(columns).frame


def _parse_coverage_levels(level: float | Sequence[float]) -> dict[str, float]:
    """Validate `level`, and return a dict from each coverage column's name to its level."""
    is_sequence = isinstance(level, Sequence | np.ndarray)
    levels = {}
    for probability in np.ravel(level).tolist():
        check_probability("level", probability)
        levels[f"coverage {probability:g}" if is_sequence else "coverage"] = probability
    return levels


def _sample_held_out_mask(
    rng: np.random.Generator, data: core.Dataset, task: str, fraction: float
) -> np.ndarray:
    """Return a mask of the observed values of sorted `data` that `task` holds out."""
    observed_mask = ~np.isnan(data.values)
    if task == "impute":
        held_out_mask = observed_mask & (rng.random(observed_mask.shape) < fraction)
    else:
        is_visit = observed_mask.any(1)
        _, first_rows, subject, _ = np.unique_all(data.subject)
        visit_counts = np.bincount(subject, is_visit)
        earlier_visit_counts = is_visit.cumsum() - is_visit
        visit_indices = earlier_visit_counts - earlier_visit_counts[first_rows][subject]
        is_later_half = visit_indices >= visit_counts[subject] / 2
        eligible_subjects = np.flatnonzero(visit_counts > 1)
        selected_count = int(np.ceil(fraction * len(eligible_subjects)))
        selected_subjects = rng.permutation(eligible_subjects)[:selected_count]
        row_mask = is_later_half & np.isin(subject, selected_subjects)
        held_out_mask = observed_mask & row_mask[:, None]
    has_training_values = (observed_mask & ~held_out_mask).any(0)
    return held_out_mask & has_training_values


def _score_outcome(
    outcome: Outcome,
    targets: np.ndarray,
    predictions: dict[str, np.ndarray],
    quantiles: np.ndarray,
    coverage_levels: dict[str, float],
) -> dict[str, Any]:
    """Return the outcome's row of the result. The arrays are in model units."""
    metric_name, metric_fn = _METRICS.get(outcome.kind, _NUMERIC_METRIC)
    record = {
        "column": str(outcome.name),
        "kind": outcome.kind,
        "cells": len(targets),
        "metric": metric_name,
        **dict.fromkeys([*predictions, *coverage_levels], np.nan),
    }
    if not len(targets):
        return record
    targets = outcome.from_model(targets)
    quantiles = outcome.from_model(quantiles)
    if outcome.is_integer:
        targets = np.round(targets)
        quantiles = np.round(quantiles)
    for method, values in predictions.items():
        record[method] = float(metric_fn(outcome.from_model(values) - targets))
    if outcome.kind != "categorical":
        for name, level in coverage_levels.items():
            record[name] = metrics.coverage(targets, quantiles, level)
    return record
