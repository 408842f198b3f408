"""Compare ICDKGP with a mixed model, boosting, GPBoost and a sparse GP.

The studies are simulated or real. "excess" is the squared error divided by that of the
Bayes-optimal prediction, minus 1. "seconds" covers fitting and the point prediction.
A method's first run also compiles.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from icdkgp_suite import planted
from icdkgp_suite.methods import ABLATIONS, MAIN_METHODS
from icdkgp_suite.problems import COHORTS, PLANTED, PROBLEMS, SPLITS, split_cohort
from sklearn.metrics import adjusted_rand_score
from timing import load_or_compute, measure_reference_matmul_seconds, measure_seconds

import hlvae_jax as hl
from hlvae_jax import datasets

METHODS = MAIN_METHODS | ABLATIONS


def evaluate_method(method: str, problem: str, split_name: str, seed: int) -> Iterator[dict]:
    """Run `method` on one split of `problem`, and yield one record of its scores."""
    cohort = PROBLEMS[problem](seed)
    (outcome,) = cohort.outcomes
    task = split_cohort(cohort, split_name, seed)
    start_time = perf_counter()
    result = METHODS[method](cohort, task, seed)
    scores = {"seconds": perf_counter() - start_time}

    held_out_mask = task.held_out_mask[outcome].to_numpy()
    truth = cohort.frame[outcome].to_numpy()
    truth_variance = truth[held_out_mask].var()
    mse = np.mean((result.mean - truth)[held_out_mask] ** 2)
    scores["r2"] = 1 - mse / truth_variance
    scores["rmse"] = np.sqrt(mse)
    if problem in PLANTED:
        study = planted.simulate_study(problem, seed)
        optimal_mse = np.mean(
            (study.predict_optimal_mean(~held_out_mask) - truth)[held_out_mask] ** 2
        )
        scores["best_r2"] = 1 - optimal_mse / truth_variance
        scores["excess"] = mse / optimal_mse - 1
        if result.clusters_fn and study.cluster_indices.any():
            scores["rand_index"] = adjusted_rand_score(study.cluster_indices, result.clusters_fn())
    if result.score_fn:
        log_density, covered_mask = result.score_fn()
        scores["log_density"] = np.asarray(log_density)[held_out_mask].mean()
        scores["coverage"] = np.asarray(covered_mask)[held_out_mask].mean()
    if result.details_fn:
        scores |= result.details_fn()
    yield {name: float(value) for name, value in scores.items()}


def format_report(records: pd.DataFrame) -> str:
    """Tabulate the mean scores over the seeds, the median time and the standard deviation of R²."""
    groups = records.groupby(["split", "problem", "method"], sort=False)
    table = groups.mean().drop(columns="seed").assign(seconds=groups["seconds"].median())
    table.insert(table.columns.get_loc("r2") + 1, "r2_std", groups["r2"].std())
    table = table.sort_index(level=[0, 1], sort_remaining=False)
    return table.to_string(float_format="%.4g", na_rep="")


def time_fits(row_counts: list[int]) -> None:
    """Print the time of a first fit of each size, which compiles, and of a second on other data."""
    matmul_seconds = measure_reference_matmul_seconds()
    print(f"reference matmul: {matmul_seconds:.3f} s")
    print(f"{'rows':>7}{'first (s)':>12}{'matmuls':>9}{'second (s)':>12}{'matmuls':>9}")
    for row_count in row_counts:
        line = f"{row_count:7}"
        for seed in (0, 1):
            study = datasets.correlated_study(smooth=False, n_subjects=row_count // 20, seed=seed)
            model = hl.ICDKGP("id", "visit", outcome="y")
            fit_seconds = measure_seconds(partial(model.fit, pd.DataFrame(study.columns)))
            line += f"{fit_seconds:12.1f}{fit_seconds / matmul_seconds:9.0f}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=[*PLANTED, *COHORTS])
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=SPLITS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(MAIN_METHODS))
    parser.add_argument("--ablations", action="store_true", help="also run all ablations")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--time", nargs="+", type=int, metavar="ROWS", help="only time these fits")
    parser.add_argument("--results", type=Path, metavar="DIR", help="cache each run here")
    args = parser.parse_args()
    if args.time:
        time_fits(args.time)
        return

    methods = [*args.methods, *ABLATIONS] if args.ablations else args.methods
    records = []
    for case in product(methods, args.problems, args.splits, range(args.repeats)):
        run_name = "-".join(map(str, case))
        (scores,) = load_or_compute(args.results, run_name, partial(evaluate_method, *case))
        labels = dict(zip(("method", "problem", "split", "seed"), case, strict=True))
        records.append(labels | scores)
    print(format_report(pd.DataFrame(records)))


if __name__ == "__main__":
    main()
