import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import hlvae_jax as hl


def test_rubins_rules_match_closed_form():
    # W = 2, B = 1, T = 10/3, λ = 0.4, ν = 12.5, and ν_obs = 0.6 × 17 × 18 / 20 = 9.18.
    large_sample = hl.pool([1, 2, 3], [1, 2, 3], None)
    small_sample = hl.pool([1, 2, 3], [1, 2, 3], 17)
    assert (
        large_sample.estimate,
        large_sample.standard_error**2,
        large_sample.df,
    ) == pytest.approx((2, 10 / 3, 12.5))
    assert small_sample.df == pytest.approx(12.5 * 9.18 / (12.5 + 9.18))
    ratio = 0.4 / 0.6
    assert large_sample.missing_information == pytest.approx((ratio + 2 / 15.5) / (ratio + 1))
    distribution = stats.t(small_sample.df, 2, np.sqrt(10 / 3))
    assert (small_sample.lower, small_sample.upper) == pytest.approx(distribution.interval(0.95))
    assert small_sample.p_value == pytest.approx(2 * distribution.cdf(0))


def test_identical_estimates_give_complete_data_inference():
    pooled = hl.pool([5.0] * 4, [4.0] * 4, level=0.9)
    assert (pooled.df, pooled.missing_information) == (np.inf, 0)
    assert (pooled.lower, pooled.upper) == pytest.approx(stats.norm(5, 2).interval(0.9))
    assert hl.pool([5.0] * 4, [4.0] * 4, np.inf).upper == hl.pool([5.0] * 4, [4.0] * 4).upper


@given(st.integers(0, 10**6), st.integers(2, 30), st.floats(1, 1e4))
def test_parameters_pool_independently_with_df_below_complete_df(seed, imputation_count, df):
    rng = np.random.default_rng(seed)
    estimates = rng.normal(size=(imputation_count, 3))
    variances = rng.lognormal(size=(imputation_count, 3))
    pooled = hl.pool(estimates, variances, df)
    expected = hl.pool(estimates[:, 1], variances[:, 1], df)
    np.testing.assert_allclose(np.array(pooled)[:, 1], expected)
    assert (pooled.df < df).all()
    assert ((pooled.missing_information > 0) & (pooled.missing_information < 1)).all()


def test_pooled_estimates_and_wald_test_match_mice():
    """The values are those of `pool` and `D1` in mice 3.19, for the same regressions."""
    row = np.arange(60)
    fits = []
    for m in range(1, 8):
        y = np.cos(row) + 0.3 * (row % 3) + np.sin(7 * row) + (row % 4 == 0) * np.sin(row * m + m)
        frame = pd.DataFrame({"x": np.cos(row), "g": np.array(list("abc"))[row % 3], "y": y})
        fits.append(smf.ols("y ~ x + g", frame).fit())
    pooled = hl.pool(fits)
    expected = 0.6195512920, 0.2802716113, 46.282292036, 0.0554866415, 1.183615943, 0.0320491851
    assert [field["g[T.c]"] for field in pooled] == pytest.approx([*expected, 0.1259133479], 1e-8)
    assert pooled.test("g") == pytest.approx(
        (2.42071584, 2, 48.47969305, 0.09952640426, 0.11070172)
    )
    estimates = [fit.params.to_numpy() for fit in fits]
    covariances = [fit.cov_params().to_numpy() for fit in fits]
    pooled_arrays = hl.pool(estimates, covariances)
    assert pooled_arrays.test(1, 2)[2:4] == pytest.approx((585.7782625, 0.0897464269))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [1.0]), "at least 2"),
        (([1, 2], [1, np.nan]), "Imputation 1 has the estimate 2.0 with variance nan"),
        (([1, 2], [-1, 1]), "Imputation 0"),
        ((np.ones((5, 2)), np.ones((5, 3, 3))), "covariance matrix"),
        (([1, 2], [1, 1], 0), "df_complete"),
        (([pd.Series({"a": 1, "b": 2}), pd.Series({"b": 2, "a": 1})],) * 2, "different parameters"),
        ([pd.DataFrame(np.ones((2, 2)), columns=list(x)) for x in ("ab", "ba")], "different"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        hl.pool(*arguments)
