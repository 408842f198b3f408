"""Compare HL-VAE, with its default settings, with baseline methods on real cohorts.

The score is the mean over outcomes of the error divided by that of the column's mean, mode or
median level: 1 is no skill and 0 is perfect. All methods see the same masks. "undeclared" is
HL-VAE with only the subject, the time and the covariates named. "peers" runs the baseline
methods, and "blend" only the ensemble of baselines.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import product

import pandas as pd
from cohort_suite import runs
from cohort_suite.report import format_report
from cohort_suite.studies import COHORTS, REAL_COHORTS
from cohort_suite.tasks import MAIN_TASKS, TASKS, make_task
from timing import add_results_argument, load_or_compute

METHOD_GROUPS = {
    "peers": runs.run_baselines,
    "blend": runs.run_ensemble,
    "hlvae": runs.run_hlvae,
    "undeclared": partial(runs.run_hlvae, declare_kinds=False),
    "saits": runs.run_saits,
}


def run_group(group: str, cohort_name: str, task_name: str, seed: int) -> Iterator[dict]:
    cohort = COHORTS[cohort_name]()
    return METHOD_GROUPS[group](cohort, make_task(cohort, task_name, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", nargs="+", choices=COHORTS, default=list(REAL_COHORTS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=MAIN_TASKS)
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="the seeds of the masks"
    )
    parser.add_argument(
        "--methods", nargs="+", choices=METHOD_GROUPS, default=["peers", "hlvae", "undeclared"]
    )
    add_results_argument(parser)
    args = parser.parse_args()

    records = []
    cases = product(args.seeds, args.cohorts, args.tasks, args.methods)
    for seed, cohort_name, task_name, group in cases:
        run_name = f"{cohort_name}-{task_name}-{seed}-{group}"
        run_fn = partial(run_group, group, cohort_name, task_name, seed)
        labels = {"cohort": cohort_name, "task": task_name, "seed": seed}
        records += [labels | record for record in load_or_compute(args.results, run_name, run_fn)]
    print(format_report(pd.DataFrame(records)))


if __name__ == "__main__":
    main()
