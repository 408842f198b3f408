"""Check the posterior of the default model against exact ones, with default settings.

errors: the standard errors and estimates of `trajectories` and `effects` in complete normal trials,
against least squares. large: the same for large trials, which run only if named. seeds: their
variation over fits of the same data. trial: that of the p-value of the real trial in --trial.
likelihood: the log likelihood and its gradient, against a dense float64 model. nuts: posterior
means and standard deviations in three small mixed tables, against NUTS on that model. calibration:
the ranks of simulation-based calibration.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from posterior_suite import calibration, errors, reference, tables
from posterior_suite.errors import Design
from timing import add_results_argument, load_or_compute

ERROR_DESIGNS = (
    Design(40, 1),
    Design(40, 20),
    Design(100, 5),
    Design(280, 1, has_baseline=True),
    Design(280, 5),
    Design(2000, 1),
)
LARGE_DESIGNS = Design(2000, 20), Design(20_000, 1), Design(100_000, 1), Design(100_000, 20)
SEED_DESIGNS = Design(40, 1), Design(280, 5), Design(2000, 1)


class Check(NamedTuple):
    """A benchmark. Each of its `cases` takes a seed and returns records."""

    cases: dict[str, Callable[[int], list[dict]]]
    summarize_fn: Callable[[pd.DataFrame], pd.DataFrame]
    repeat_count: int


def build_checks(trial_path: Path | None, results_directory: Path | None) -> dict[str, Check]:
    """Return the checks by name. The check "trial" has no case without `trial_path`."""

    def build_error_cases(designs: tuple[Design, ...], data_seed: int | None = None) -> dict:
        compare_fn = partial(errors.compare_standard_errors, data_seed=data_seed)
        return {str(design): partial(compare_fn, design) for design in designs}

    trial_cases = {"real": partial(errors.analyze_real_trial, trial_path)} if trial_path else {}
    likelihood_cases = {
        name: partial(reference.compare_likelihoods, shape)
        for name, shape in ({"continuous": tables.CONTINUOUS_SHAPE} | tables.SHAPES).items()
    }
    nuts_cases = {
        name: partial(reference.compare_posteriors, name, reference.NutsLength(), results_directory)
        for name in tables.SHAPES
    }
    return {
        "errors": Check(build_error_cases(ERROR_DESIGNS), errors.summarize_errors, 3),
        "large": Check(build_error_cases(LARGE_DESIGNS), errors.summarize_errors, 1),
        "seeds": Check(build_error_cases(SEED_DESIGNS, data_seed=0), errors.summarize_seeds, 4),
        "trial": Check(
            trial_cases, lambda records: records.groupby("method").agg(["mean", "min", "max"]), 4
        ),
        "likelihood": Check(
            likelihood_cases, lambda records: records.groupby("columns", sort=False).max(), 1
        ),
        "nuts": Check(nuts_cases, reference.summarize_posteriors, 3),
        "calibration": Check(
            {"scores": calibration.rank_prior_draw}, calibration.summarize_ranks, 60
        ),
    }


def main() -> None:
    repeat_counts = {name: check.repeat_count for name, check in build_checks(None, None).items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", choices=repeat_counts, help="by default all but large")
    parser.add_argument("--repeats", type=int, help=f"by default {repeat_counts}")
    parser.add_argument("--cases", nargs="+", help="such as 100000x1 or scores; by default all")
    parser.add_argument("--trial", type=Path, metavar="CSV", help="rbmi's antidepressant data")
    parser.add_argument(
        "--part", default="1/1", help="such as 2/8, to divide the runs among processes"
    )
    add_results_argument(parser)
    args = parser.parse_args()
    part_number, part_count = map(int, args.part.split("/"))
    checks = build_checks(args.trial, args.results)
    names = args.checks or [name for name in checks if name != "large"]
    case_names = [case for name in names for case in checks[name].cases]
    if unknown_cases := sorted(set(args.cases or ()) - set(case_names)):
        parser.error(f"--cases has {unknown_cases}, but the checks have only {case_names}")

    for name in names:
        check = checks[name]
        cases = [case for case in check.cases if case in (args.cases or case_names)]
        runs = list(product(cases, range(args.repeats or check.repeat_count)))
        start_index = (part_number - 1) * len(runs) // part_count
        stop_index = part_number * len(runs) // part_count
        records = []
        for case, seed in runs[start_index:stop_index]:
            run_fn = partial(check.cases[case], seed)
            records += load_or_compute(args.results, f"{name}-{case}-{seed}", run_fn)
        if records:
            summary = check.summarize_fn(pd.DataFrame(records))
            print(f"{name}\n{summary.round(4).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
