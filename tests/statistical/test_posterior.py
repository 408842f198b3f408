"""The posterior of the default model, against least squares, a dense model and its own prior.

These are quick versions of benchmarks/posterior.py. A tolerance is the benchmark's target plus a
multiple of the test's Monte Carlo error.
"""

import numpy as np
import pandas as pd
import pytest
from posterior_suite import calibration, errors, reference, tables
from posterior_suite.errors import Design
from scipy import stats

DESIGN = Design(280, 1, has_baseline=True)


def collect_records(run_fn, repeat_count):
    return pd.DataFrame(record for seed in range(repeat_count) for record in run_fn(seed))


@pytest.fixture(scope="module")
def estimates():
    """Return the estimates of two fits of the same data."""
    return collect_records(lambda seed: errors.compare_standard_errors(DESIGN, seed, 0), 2)


def assert_close_to_least_squares(records):
    """A least-squares standard error of 280 subjects has a sampling error of 4%."""
    summary = errors.summarize_errors(records)
    assert summary["ratio", "mean"].between(0.95, 1.05).all(), summary
    assert records["ratio"].between(0.85, 1.15).all(), summary
    assert (records["distance"].abs() < 0.15).all(), summary


def test_adjusted_standard_errors_match_least_squares(estimates):
    assert_close_to_least_squares(estimates)


def test_standard_errors_of_correlated_outcomes_match_least_squares():
    assert_close_to_least_squares(pd.DataFrame(errors.compare_standard_errors(Design(280, 5), 0)))


def test_standard_errors_and_estimates_do_not_depend_on_the_seed(estimates):
    summary = errors.summarize_seeds(estimates)
    assert summary["error's range", "max"].max() < 0.03, summary
    assert summary["estimate's range", "max"].max() < 0.1, summary


def test_log_likelihood_of_continuous_cells_equals_the_dense_one():
    """The library stores the cells in float32."""
    (record,) = reference.compare_likelihoods(tables.CONTINUOUS_SHAPE, 0)
    assert record["intervals"] == 0
    assert record["value error"] < 1e-4
    assert record["gradient error"] < 1e-5


def test_log_likelihood_of_intervals_is_close_to_the_dense_one():
    """The dense value and gradient have Monte Carlo errors of about 0.1 nats and 0.3%."""
    (record,) = reference.compare_likelihoods(tables.SHAPES["wide"], 0)
    assert record["intervals"] > 100
    assert record["value error"] < 0.4
    assert record["gradient error"] < 0.012


def test_posterior_moments_match_nuts():
    """Each of about 50 quantities may exceed its target by 3 standard errors of NUTS.

    Its mean is that of three fits, as one fit's correlations have a Monte Carlo error of 0.08.
    """
    length = reference.NutsLength(chain_count=2, warmup_count=200, draw_count=300)
    records = collect_records(
        lambda seed: reference.compare_posteriors("scores", length, None, seed), 3
    )
    summary = reference.summarize_posteriors(records)
    assert records["r_hat"].max() < 1.05, summary
    assert records["divergent_fraction"].max() < 0.01, summary
    means = records.groupby(["kind", "label"]).mean(numeric_only=True)
    assert (means["difference"].abs() < 0.15 + 3 * means["mean_error"]).all(), summary
    assert (abs(means["ratio"] - 1) < 0.1 + 3 * means["std_error"]).all(), summary
    assert np.sqrt((records["difference"] ** 2).mean()) < 0.15, summary
    assert records["ratio"].mean() == pytest.approx(1, abs=0.05), summary


def test_ranks_of_prior_draws_are_uniform():
    """So few fits detect only gross errors. Each comparison has a false positive rate of 0.1%."""
    fit_count = 5
    summary = calibration.summarize_ranks(collect_records(calibration.rank_prior_draw, fit_count))
    overall = summary.loc["all"]
    critical_value = stats.t.isf(0.0005, fit_count - 1)
    assert overall["uniformity", "p-value"] > 0.001, summary
    for name, expected in {"mean rank": 0.5, "50% coverage": 0.5, "90% coverage": 0.9}.items():
        tolerance = critical_value * overall[name, "sem"]
        assert overall[name, "mean"] == pytest.approx(expected, abs=tolerance), summary
