"""Runs of a group of methods on one task. Each yields a record of scores and time per method."""

from collections.abc import Iterator
from time import perf_counter

import jax
import numpy as np

import hlvae_jax as hl
from cohort_suite.baselines import Panel, impute_with_each_method
from cohort_suite.distributions import (
    QUANTILE_LEVELS,
    predict_class_probabilities,
    predict_forest_quantiles,
    predict_mixed_quantiles,
    score_distributions,
)
from cohort_suite.studies import DISCRETE_KINDS, Cohort
from cohort_suite.tasks import Task, score_imputations


def run_baselines(cohort: Cohort, task: Task) -> Iterator[dict]:
    """Run every baseline method except SAITS."""
    panel = Panel(cohort, task)
    method_seconds = {}
    for method, imputed_frame, seconds in impute_with_each_method(panel):
        method_seconds[method] = seconds
        distributions = {}
        if method == "mixed":
            distributions = predict_mixed_quantiles(panel)
        elif method in ("forest", "boosting"):
            distributions = predict_class_probabilities(panel, method)
        scores = score_imputations(cohort, task, imputed_frame)
        scores |= score_distributions(cohort, task, distributions)
        yield {"method": method, "seconds": seconds} | scores

    start_time = perf_counter()
    distributions = predict_forest_quantiles(panel)
    seconds = perf_counter() - start_time + method_seconds["mixed"]
    scores = score_distributions(cohort, task, distributions)
    yield {"method": "quantile_forest", "seconds": seconds} | scores


def run_ensemble(cohort: Cohort, task: Task) -> Iterator[dict]:
    """Run only the ensemble of baselines, which is enough for a comparison of times."""
    start_time = perf_counter()
    imputed_frame = Panel(cohort, task).impute_frame("blend")
    seconds = perf_counter() - start_time
    yield {"method": "blend", "seconds": seconds} | score_imputations(cohort, task, imputed_frame)


def run_hlvae(cohort: Cohort, task: Task, *, declare_kinds: bool = True) -> Iterator[dict]:
    """Run HL-VAE. The time covers `fit` and the point prediction, including compilation."""
    jax.clear_caches()
    start_time = perf_counter()
    outcomes = cohort.outcomes if declare_kinds else None
    model = hl.HLVAE(cohort.subject, cohort.time, cohort.covariates, outcomes)
    prediction = model.fit(task.frame[task.training_mask]).predict(task.frame)
    imputed_frame = prediction.point
    seconds = perf_counter() - start_time

    quantile_frames = prediction.quantiles(QUANTILE_LEVELS)
    distributions = {}
    for name, kind in cohort.outcomes.items():
        if kind in DISCRETE_KINDS:
            levels = cohort.frame[name].cat.categories
            distributions[name] = prediction.probabilities(name)[levels].to_numpy()
        else:
            distributions[name] = np.column_stack([frame[name] for frame in quantile_frames])
    scores = score_imputations(cohort, task, imputed_frame)
    scores |= score_distributions(cohort, task, distributions)
    yield {"method": "hlvae" if declare_kinds else "undeclared", "seconds": seconds} | scores


def run_saits(cohort: Cohort, task: Task) -> Iterator[dict]:
    """Run the neural baseline."""
    from cohort_suite.saits import predict_saits  # needs PyPOTS and PyTorch

    start_time = perf_counter()
    panel = Panel(cohort, task)
    panel.prediction_cache["saits"] = predict_saits(panel)
    seconds = perf_counter() - start_time
    scores = score_imputations(cohort, task, panel.impute_frame("saits"))
    yield {"method": "saits", "seconds": seconds} | scores
