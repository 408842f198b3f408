"""The predictive distributions of the baseline methods, and the scores of distributions.

A distribution is a matrix with one row per visit. It holds the quantiles at `QUANTILE_LEVELS` of a
numeric outcome, or the probability of each level of a discrete one.
"""

import numpy as np
from quantile_forest import ExtraTreesQuantileRegressor
from scipy import special

from cohort_suite.baselines import OutcomeArrays, Panel
from cohort_suite.learners import select_forest_settings
from cohort_suite.studies import DISCRETE_KINDS, Cohort, Kind
from cohort_suite.tasks import Task, encode_column
from hlvae_jax.core.predictive.metrics import coverage, crps

QUANTILE_LEVELS = (np.arange(100) + 0.5) / 100


def predict_mixed_quantiles(panel: Panel) -> OutcomeArrays:
    """Return the mixed model's Gaussian quantiles, clipped to the range of the observed values."""
    distributions = {}
    for name, values in panel.outcomes.items():
        if panel.kinds[name] in DISCRETE_KINDS:
            continue
        model, _ = panel.mixed_models[name]
        std = model.compute_predictive_std(~panel.missing_masks[name])
        quantiles = panel.predict("mixed")[name] + std[:, None] * special.ndtri(QUANTILE_LEVELS)
        distributions[name] = quantiles.clip(np.nanmin(values), np.nanmax(values))
    return distributions


def predict_forest_quantiles(panel: Panel) -> OutcomeArrays:
    """Return the quantiles of a quantile regression forest (Meinshausen) on `panel.examples`."""
    distributions = predict_mixed_quantiles(panel)
    for name, quantiles in distributions.items():
        examples = panel.examples[name]
        if not examples.test_mask.any():
            continue
        train_features, test_features = examples.standardize_features()
        settings = select_forest_settings(len(train_features))
        forest = ExtraTreesQuantileRegressor(max_samples_leaf=None, **settings)
        forest.fit(train_features, examples.train_targets[:, 0])
        quantiles[examples.test_mask] = forest.predict(test_features, QUANTILE_LEVELS.tolist())
    return distributions


def predict_class_probabilities(panel: Panel, method: str) -> OutcomeArrays:
    """Return the probabilities that `method` predicts for the discrete outcomes."""
    return {
        name: probabilities
        for name, probabilities in panel.predict(method).items()
        if panel.kinds[name] in DISCRETE_KINDS
    }


def score_distributions(cohort: Cohort, task: Task, distributions: OutcomeArrays) -> dict:
    """Return the scores of `distributions` on the held-out cells, averaged over the outcomes.

    "crps" and "brier" are relative to the empirical distribution of the observed values.
    "coverage" is that of central 90% intervals, and "outside" counts quantiles beyond the support.
    """
    scores: dict[str, list[float]] = {"crps": [], "coverage": [], "outside": [], "brier": []}
    for name, distribution in distributions.items():
        held_out_mask = task.held_out_mask[name].to_numpy()
        if not held_out_mask.any():
            continue
        kind = cohort.outcomes[name]
        column = cohort.frame[name]
        truth = encode_column(column, column)[held_out_mask]
        input_values = encode_column(task.frame[name], column)
        observed_values = input_values[~np.isnan(input_values)]
        predicted = distribution[held_out_mask]
        if kind in DISCRETE_KINDS:
            frequencies = (observed_values[:, None] == np.arange(predicted.shape[1])).mean(0)
            naive_score = compute_brier_score(frequencies, truth)
            scores["brier"].append(compute_brier_score(predicted, truth) / naive_score)
        else:
            naive_score = crps(truth, np.quantile(observed_values, QUANTILE_LEVELS))
            scores["crps"].append(crps(truth, predicted) / naive_score)
            scores["coverage"].append(coverage(truth, predicted))
            scores["outside"].append(_count_outside_support(predicted, kind))
    record: dict = {name: float(np.mean(values)) for name, values in scores.items() if values}
    if scores["coverage"]:
        record["by column"] = scores["coverage"]
    return record


def compute_brier_score(probabilities: np.ndarray, true_levels: np.ndarray) -> float:
    one_hot = true_levels[:, None] == np.arange(probabilities.shape[-1])
    return float(((probabilities - one_hot) ** 2).sum(1).mean())


def _count_outside_support(quantiles: np.ndarray, kind: Kind) -> int:
    lower_bound = -np.inf if kind == "real" else 0
    upper_bound = 1 if kind == "bounded" else np.inf
    return int(((quantiles < lower_bound) | (quantiles > upper_bound)).sum())
