import numpy as np
import pytest
from scipy import stats

from hlvae_jax.core import metrics

TRUTH = np.array([[0, 1, 5], [4, 3, np.nan], [2, 1, 5]])
PREDICTION = np.array([[3, 1, 0], [0, 1, 0], [9, 1, 0]])
SCORE_MASK = np.array([[1, 1, 0], [1, 1, 1], [0, 1, 0]])


def test_metrics_match_formulas_of_appendix_a():
    arguments = TRUTH, PREDICTION, SCORE_MASK
    first_rmse = np.sqrt(25 / 2)
    second_rmse = np.sqrt(4 / 3)
    assert metrics.rmse(*arguments) == pytest.approx((first_rmse + second_rmse) / 2)
    assert metrics.pooled_rmse(*arguments) == pytest.approx(np.sqrt(29 / 5))
    assert metrics.normalised_rmse(*arguments) == pytest.approx(
        (first_rmse / 4 + second_rmse / 2) / 2
    )
    assert metrics.accuracy_error(*arguments) == pytest.approx((1 + 1 / 3) / 2)
    displacement = metrics.displacement_error(*arguments, levels=[5, 4, 6])
    assert displacement == pytest.approx((3.5 / 5 + 2 / 3 / 4) / 2)


def test_by_kind_reports_error_and_mean_nll_per_kind():
    log_density = -np.where(np.isnan(TRUTH), np.nan, PREDICTION)
    kinds = ["count", "ordinal", "real"]
    actual = metrics.by_kind(kinds, TRUTH, PREDICTION, SCORE_MASK, log_density, levels=[0, 4, 0])
    expected_errors = {"count_error": np.sqrt(25 / 2) / 4, "ordinal_error": 2 / 3 / 4}
    assert actual == pytest.approx(expected_errors | {"count_nll": 1.5, "ordinal_nll": 1})
    single_kind = metrics.by_kind(
        ["real"] * 3, TRUTH, PREDICTION, SCORE_MASK, log_density, normalise=False
    )
    assert single_kind == {
        "real_error": metrics.rmse(TRUTH, PREDICTION, SCORE_MASK),
        "real_nll": 1.25,
    }
    with pytest.raises(ValueError, match="need `levels`"):
        metrics.by_kind(kinds, TRUTH, PREDICTION)


def test_an_impossible_value_makes_the_nll_infinite():
    assert metrics.negative_log_likelihood([[-1.0, -np.inf], [-2.0, -1.0]]) == np.inf


def test_nan_prediction_or_empty_mask_is_rejected():
    with pytest.raises(ValueError, match="row 0, column 0 is nan"):
        metrics.rmse(TRUTH, PREDICTION * np.nan)
    with pytest.raises(ValueError, match="nothing to score"):
        metrics.rmse(TRUTH, PREDICTION, SCORE_MASK * 0)


def test_crps_matches_the_closed_form_of_a_normal():
    truth = np.array([-1.0, 0.3, 2.0])
    grid = (np.arange(2000) + 0.5) / 2000
    expected = truth * (2 * stats.norm.cdf(truth) - 1) + 2 * stats.norm.pdf(truth) - np.pi**-0.5
    assert metrics.crps(truth, stats.norm.ppf(grid)) == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.parametrize("distribution", [stats.norm(), stats.poisson(0.2), stats.poisson(4)])
def test_true_distribution_has_nominal_coverage_even_with_point_masses(distribution):
    truth = distribution.ppf((np.arange(5000) + 0.5) / 5000)
    quantiles = distribution.ppf((np.arange(200) + 0.5) / 200)
    assert metrics.coverage(truth, quantiles, 0.9) == pytest.approx(0.9, abs=0.005)
    assert metrics.coverage(truth + 50, quantiles, 0.9) == 0
