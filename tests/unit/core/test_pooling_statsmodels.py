"""`hl.pool` of statsmodels' results. Two copies of one fit must give that fit's inference."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.miscmodels.ordinal_model import OrderedModel

import hlvae_jax as hl

CLUSTER_COUNT = 12
CLUSTER_SIZE = 20


def simulate_frame():
    rng = np.random.default_rng(0)
    cluster = np.arange(CLUSTER_COUNT).repeat(CLUSTER_SIZE)
    x, noise = rng.normal(size=(2, len(cluster)))
    y = x + 2 * rng.normal(size=CLUSTER_COUNT)[cluster] + 3 * noise
    frame = pd.DataFrame({"cluster": cluster, "arm": cluster % 2, "x": x, "y": y})
    frame["binary"] = (y > 0).astype(int)
    frame["level"] = np.digitize(y, [-1, 2])
    frame["count"] = rng.poisson(np.exp(y / 4))
    frame["duration"] = np.exp(y / 3)
    return frame


FRAME = simulate_frame()
CLUSTERS = FRAME["cluster"].to_numpy()
CLUSTERED = {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS}}
INDEPENDENT_FITS = {
    "ols": lambda: smf.ols("y ~ x + arm", FRAME).fit(),
    "glm": lambda: smf.glm("count ~ x + arm", FRAME, family=sm.families.Poisson()).fit(),
    "logit": lambda: smf.logit("binary ~ x + arm", FRAME).fit(disp=0),
    "ordered": lambda: OrderedModel(FRAME["level"], FRAME[["x", "arm"]]).fit(method="bfgs", disp=0),
    "negative_binomial": lambda: smf.negativebinomial("count ~ x + arm", FRAME).fit(disp=0),
    "quantile": lambda: smf.quantreg("y ~ x + arm", FRAME).fit(),
    "rlm": lambda: smf.rlm("y ~ x + arm", FRAME).fit(),
}
CLUSTERED_FITS = {
    "ols": lambda: smf.ols("y ~ x + arm", FRAME).fit(**CLUSTERED),
    "ols_refitted": lambda: INDEPENDENT_FITS["ols"]().get_robustcov_results(
        "cluster", groups=CLUSTERS
    ),
    "logit": lambda: smf.logit("binary ~ x + arm", FRAME).fit(disp=0, **CLUSTERED),
    "gee": lambda: smf.gee("y ~ x + arm", "cluster", FRAME).fit(),
    "phreg": lambda: smf.phreg("duration ~ x + arm", FRAME).fit(groups=CLUSTERS),
}


def adjust_df(df_complete):
    """Return Barnard and Rubin's degrees of freedom where no information is missing."""
    return df_complete * (df_complete + 1) / (df_complete + 3)


@pytest.mark.parametrize("name", INDEPENDENT_FITS)
def test_names_and_values_are_those_of_the_summary(name):
    fit = INDEPENDENT_FITS[name]()
    pooled = hl.pool([fit, fit])
    _, *rows = fit.summary().tables[1].data
    assert pooled.names == [row[0] for row in rows]
    expected = np.array([row[1:3] for row in rows], float)
    np.testing.assert_allclose(np.c_[pooled.estimate, pooled.standard_error], expected, atol=6e-4)
    np.testing.assert_allclose(pooled.df, adjust_df(fit.df_resid))


def test_multinomial_parameters_are_named_by_level_and_term():
    fit = smf.mnlogit("level ~ x + arm", FRAME).fit(disp=0)
    pooled = hl.pool([fit, fit])
    index = pooled.names.index(("2", "x"))
    assert pooled.estimate.iloc[index] == fit.params.loc["x", 1]
    assert pooled.standard_error.iloc[index] == pytest.approx(fit.bse.loc["x", 1])


@pytest.mark.parametrize("name", CLUSTERED_FITS)
def test_degrees_of_freedom_count_clusters(name):
    fit = CLUSTERED_FITS[name]()
    pooled = hl.pool([fit, fit])
    np.testing.assert_allclose(pooled.df, adjust_df(CLUSTER_COUNT - 1))
    np.testing.assert_allclose(pooled.standard_error, fit.bse)
    assert pooled.test("x", "arm").df2 <= CLUSTER_COUNT - 1


def test_cox_parameters_have_the_names_of_the_summary():
    fit = smf.phreg("duration ~ x + arm", FRAME, status=FRAME["binary"]).fit()
    pooled = hl.pool([fit, fit])
    assert pooled.estimate.to_dict() == pytest.approx(fit.summary().tables[1]["log HR"].to_dict())


def test_fits_on_arrays_have_no_names():
    fit = sm.OLS(FRAME["y"].to_numpy(), FRAME[["x", "arm"]].to_numpy()).fit()
    assert hl.pool([fit, fit]).names is None


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("re_formula", "within_names"), [("~1", ["x", "x:arm"]), ("~x", [])], ids=["level", "slope"]
)
def test_mixed_model_has_the_summarys_estimates_and_the_groups_df(re_formula, within_names):
    fit = smf.mixedlm("y ~ x * arm", FRAME, groups="cluster", re_formula=re_formula).fit()
    pooled = hl.pool([fit, fit])
    expected = fit.summary().tables[1]["Coef."].astype(float)
    assert pooled.estimate.to_dict() == pytest.approx(expected.to_dict(), abs=6e-4)
    df_complete = np.where(np.isin(pooled.names, within_names), fit.df_resid, CLUSTER_COUNT - 1)
    np.testing.assert_allclose(pooled.df, adjust_df(df_complete))


@pytest.mark.parametrize("unit", [1, 100])
def test_variance_component_has_the_standard_error_of_a_balanced_anova(unit):
    fit = smf.mixedlm("y ~ 1", FRAME.assign(y=unit * FRAME["y"]), groups="cluster").fit()
    between_mean_square = fit.scale + CLUSTER_SIZE * fit.cov_re.iloc[0, 0]
    between_term = between_mean_square**2 / (CLUSTER_COUNT - 1)
    within_term = fit.scale**2 / (len(FRAME) - CLUSTER_COUNT)
    expected = np.sqrt(2 * (between_term + within_term)) / CLUSTER_SIZE
    assert hl.pool([fit, fit]).standard_error["cluster Var"] == pytest.approx(expected, rel=0.05)
