"""Report which rules `fit` infers, and how long that takes.

cohorts: the rules of the real cohorts. false: the spurious rules of simulated tables that have
none. speed: the fraction of a fit that inferring rules takes, on a long table and on a wide one.
"""

import argparse
from time import perf_counter
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy import special

import hlvae_jax as hl
from hlvae_jax.table.estimators import hlvae

CHECKS = ["cohorts", "false", "speed"]
_TABLE_COUNT = 200


def simulate_unconstrained_table(
    rng: np.random.Generator, subject_count: int, visit_count: int, outcome_count: int
) -> pd.DataFrame:
    """Return a table with missing values and no rules.

    Its outcomes are of every kind, and are persistent, correlated, trending, sparse or rounded.
    """
    row_count = subject_count * visit_count
    subject, time = np.divmod(np.arange(row_count), visit_count)

    def sample_intercept_and_noise() -> np.ndarray:
        return np.array([rng.normal(size=subject_count)[subject], rng.normal(size=row_count)])

    age = rng.normal(50, 10, subject_count).round()[subject]
    site = rng.choice(list("abcde"), subject_count, p=[0.4, 0.3, 0.15, 0.1, 0.05])[subject]
    columns = {"id": subject, "time": time, "age": age, "site": site}
    common = sample_intercept_and_noise()
    dropout_mask = time > rng.geometric(0.1, subject_count)[subject]
    for index in range(outcome_count):
        between_fraction = rng.uniform(0.2, 0.95)
        common_fraction = rng.uniform(0, 0.9)
        specific = sample_intercept_and_noise()
        intercept, noise = (
            np.sqrt(common_fraction) * common + np.sqrt(1 - common_fraction) * specific
        )
        latent = np.sqrt(between_fraction) * intercept + np.sqrt(1 - between_fraction) * noise
        trend = rng.normal(0, 0.7) * time / visit_count
        site_effect = rng.normal(0, 0.5) * (site == "e")
        latent += trend + site_effect
        candidates = [
            (80 + 12 * latent).round(rng.integers(3)),
            np.exp(latent).round(2),
            rng.poisson(np.exp(latent - rng.uniform(-2, 2))),
            (latent > rng.uniform(0, 1.5)).astype(int),
            np.digitize(latent, [-1, 0, 0.6, 1.6]),
            rng.binomial(30, special.expit(latent + 1.5)),
            np.maximum(latent - 0.5, 0).round(1),
        ]
        values = candidates[rng.integers(len(candidates))]
        missing_mask = dropout_mask | (rng.random(row_count) < rng.uniform(0, 0.3))
        columns[f"y{index}"] = np.where(missing_mask, np.nan, values)
    return pd.DataFrame(columns)


def format_inferred_rules(model: hl.HLVAE, frame: pd.DataFrame) -> list[str]:
    """Return the text and the reason of each rule that `model` infers from `frame`."""
    rules = model.to_core(frame).schema.rules
    return [f"{rule.text}  ({rule.reason})" for rule in rules if rule.text]


def find_spurious_rules(seed: int) -> list[str]:
    """Return the rules that are inferred from a table of random size that has none."""
    rng = np.random.default_rng(seed)
    subject_count = rng.choice([15, 40, 100, 400])
    visit_count = rng.integers(2, 10)
    outcome_count = rng.integers(2, 16)
    frame = simulate_unconstrained_table(rng, subject_count, visit_count, outcome_count)
    return format_inferred_rules(hl.HLVAE("id", "time", ["age", "site"]), frame)


def report_inference_time(subject_count: int, outcome_count: int) -> str:
    """Return a line with the fraction of a fit's time that is spent on inferring rules."""
    frame = simulate_unconstrained_table(np.random.default_rng(0), subject_count, 5, outcome_count)
    infer_fn = hlvae.resolve_rules
    inference_seconds = []

    def time_inference(*arguments: object) -> object:
        start_time = perf_counter()
        schema = infer_fn(*arguments)
        inference_seconds.append(perf_counter() - start_time)
        return schema

    with patch.object(hlvae, infer_fn.__name__, time_inference):
        start_time = perf_counter()
        hl.HLVAE("id", "time", ["age", "site"], progress=False).fit(frame)
    fraction = inference_seconds[0] / (perf_counter() - start_time)
    return f"{len(frame):,} rows, {outcome_count:,} outcomes: {fraction:.1%} of the fit"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", choices=CHECKS)
    checks = parser.parse_args().checks or CHECKS
    if "cohorts" in checks:
        from cohort_suite.studies import REAL_COHORTS  # needs the bench extra

        for name, load_fn in REAL_COHORTS.items():
            cohort = load_fn()
            model = hl.HLVAE(cohort.subject, cohort.time, cohort.covariates)
            print(name, *format_inferred_rules(model, cohort.frame), sep="\n  ")
    if "false" in checks:
        lines = [
            f"table {seed}: {rule}"
            for seed in range(_TABLE_COUNT)
            for rule in find_spurious_rules(seed)
        ]
        print(f"{len(lines)} rules in {_TABLE_COUNT} tables that have none", *lines, sep="\n  ")
    if "speed" in checks:
        print(report_inference_time(200_000, 20))
        print(report_inference_time(400, 1000))


if __name__ == "__main__":
    main()
