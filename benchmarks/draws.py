"""Check the bias and the coverage of draws and intervals, with default settings.

rows: the effect of other empty rows on a row's draws. shrinkage: pooled estimates against exact
imputation, in its standard errors. kinds: bias, coverage and rejection rates for each kind of
outcome. mice: the same for R's mice, which must be installed. lean: attrition bias in the
predictions for dropouts. small: coverage with few subjects. trial: the real trial in --trial.
columns: common columns and series that need the right scale, bounds or trajectory. rules: bias in a
table that has rules. covariate: the coefficient of a baseline covariate with missing values. jump:
bias where dropouts jump to the reference. bands: the coverage of the bands of contrasts and
effects. risks: the calibration of the risks of crossing a threshold, in pbcseq.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd
from draws_suite import answers, checks, columns, risks, rules, small_studies
from timing import add_results_argument, load_or_compute

import hlvae_jax as hl

# For each case's name, the function that takes a seed and returns records.
Cases = dict[str, Callable[[int], list[dict]]]
REPEAT_COUNTS = {
    "rows": 1,
    "shrinkage": 6,
    "kinds": 40,
    "mice": 40,
    "lean": 10,
    "small": 60,
    "trial": 3,
    "columns": 3,
    "rules": 20,
    "covariate": 20,
    "jump": 40,
    "bands": 100,
    "risks": 2,
}
# For each cohort, a time in the middle of the study and one near its end.
_NEW_VISIT_TIMES = {"pbcseq": (3.3, 10.1), "help": (1.3, 2.1)}


def measure_empty_rows_in_cohort(cohort_name: str, seed: int) -> list[dict]:
    """Measure the effect of empty rows on new visits of 100 subjects of a real cohort."""
    from cohort_suite.studies import COHORTS  # needs the bench extra

    cohort = COHORTS[cohort_name]()
    model = hl.HLVAE(cohort.subject, cohort.time, cohort.covariates, cohort.outcomes, seed=seed)
    model = model.fit(cohort.frame)
    subjects = cohort.frame[cohort.subject]
    sampled_subjects = subjects.drop_duplicates().sample(100, random_state=seed)
    subsample = cohort.frame[subjects.isin(sampled_subjects)]
    return [
        {"cohort": f"{cohort_name} at {time:g}"} | record
        for time in _NEW_VISIT_TIMES[cohort_name]
        for record in checks.measure_empty_row_effect(model, subsample, time)
    ]


def build_case_grid(check_fn: Callable[..., list[dict]], *axes: list) -> Cases:
    """Return a case for each combination of `axes`, the leading arguments of `check_fn`."""
    return {
        "-".join(map(str, arguments)): partial(check_fn, *arguments) for arguments in product(*axes)
    }


def build_cases(trial_path: Path | None) -> dict[str, Cases]:
    """Return the cases of each check. The check "trial" has none without `trial_path`."""
    effects = ["steady", "late", "fading", "subgroup", "regression"]
    kinds = ["normal", "binary", "ordinal", "count", "overdispersed"]
    return {
        "rows": build_case_grid(measure_empty_rows_in_cohort, list(_NEW_VISIT_TIMES)),
        "shrinkage": build_case_grid(checks.measure_shrinkage, effects, [100, 400]),
        "kinds": build_case_grid(
            checks.measure_pooled_bias, kinds, ["steady", "null"], ["hlvae", "normal"]
        ),
        "mice": build_case_grid(
            checks.measure_pooled_bias, ["binary"], ["steady", "null"], ["mice"]
        ),
        "lean": build_case_grid(checks.measure_attrition_bias, ["normal", "count"], [1000]),
        "small": build_case_grid(small_studies.measure_coverage, [10, 20, 50]),
        "columns": build_case_grid(columns.run_case, list(columns.CASES)),
        "rules": build_case_grid(rules.measure_rule_bias, ["chance", "total"], ["kept", "clipped"]),
        "covariate": build_case_grid(
            rules.measure_missing_covariate_bias, ["number", "label"], ["outcome", "arm"]
        ),
        "jump": build_case_grid(
            answers.measure_jump_to_reference_bias, ["normal", "binary", "count"]
        ),
        "bands": {"all": answers.measure_band_coverage},
        "risks": {"pbcseq": risks.measure_risk_calibration},
        "trial": {"real": partial(answers.analyze_real_trial, trial_path)} if trial_path else {},
    }


def summarize_records(check: str, records: pd.DataFrame) -> pd.DataFrame:
    """Aggregate the `records` of `check` over repeats."""
    if check == "rows":  # the worst outcome and case
        return records.groupby(["cohort", "scale"]).max(numeric_only=True)
    if check == "columns":
        return records.groupby(["case", "measure"], sort=False)["value"].agg(["min", "max"])
    label_columns = list(records.select_dtypes(exclude=float))
    dispersion = "std" if check in ("shrinkage", "trial") else "sem"
    return records.groupby(label_columns, sort=False).agg(["mean", dispersion])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", choices=REPEAT_COUNTS, help="by default all")
    parser.add_argument("--repeats", type=int, help=f"by default {REPEAT_COUNTS}")
    parser.add_argument("--trial", type=Path, metavar="CSV", help="rbmi's antidepressant data")
    parser.add_argument(
        "--part", default="1/1", help="such as 2/8, to divide the runs among processes"
    )
    add_results_argument(parser)
    args = parser.parse_args()
    part_number, part_count = map(int, args.part.split("/"))
    cases = build_cases(args.trial)
    for check in args.checks or REPEAT_COUNTS:
        seeds = range(args.repeats or REPEAT_COUNTS[check])
        runs = list(product(cases[check].items(), seeds))
        start_index = (part_number - 1) * len(runs) // part_count
        stop_index = part_number * len(runs) // part_count
        records = []
        for (case, run_fn), seed in runs[start_index:stop_index]:
            records += load_or_compute(
                args.results, f"{check}-{case}-{seed}", partial(run_fn, seed)
            )
        if records:
            summary = summarize_records(check, pd.DataFrame(records))
            print(f"{check}\n{summary.round(3).to_string()}\n")


if __name__ == "__main__":
    main()
