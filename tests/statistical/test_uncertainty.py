"""Joint draws, delta adjustment and `evaluate`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal
from scipy import special

import hlvae_jax as hl
from tests.frames import make_estimator, mask_at_random, simulate_visits

OUTCOMES = {"glucose": "real", "insulin": "real", "falls": "count", "relapse": "categorical"}


def simulate_study():
    """Insulin shares glucose's noise, but not its subject level."""
    rng = np.random.default_rng(0)
    truth = simulate_visits([5] * 400).drop(columns="crp")
    shared_noise, insulin_noise = rng.normal(size=(2, len(truth)))
    return truth.assign(
        glucose=truth["glucose"] + shared_noise,
        insulin=shared_noise + insulin_noise / 2,
        falls=rng.poisson(2.0, 2000),
    )


TRUTH = simulate_study()
FRAME = mask_at_random(TRUTH, OUTCOMES)
MISSING_MASK = FRAME.isna()


@pytest.fixture(scope="module")
def model():
    return hl.HLVAE("id", "month", ["arm"], OUTCOMES).fit(FRAME)


@pytest.fixture(scope="module")
def prediction(model):
    return model.predict(FRAME)


def test_draws_of_missing_visits_preserve_column_and_serial_correlation(model):
    def compute_correlations(frame):
        later_rows = frame[frame["month"] > 4]
        glucose = later_rows["glucose"].to_numpy().reshape(-1, 3)
        return later_rows["glucose"].corr(later_rows["insulin"]), np.corrcoef(glucose.T)[0, 2]

    masked = TRUTH.assign(**{name: TRUTH[name].mask(TRUTH["month"] > 4) for name in OUTCOMES})
    actual = np.mean(
        [compute_correlations(frame) for frame in model.predict(masked).sample(6)], axis=0
    )
    np.testing.assert_allclose(actual, compute_correlations(TRUTH), atol=0.07)


def test_draws_agree_with_the_point_and_the_interval(prediction):
    draws = np.array([frame["glucose"][MISSING_MASK["glucose"]] for frame in prediction.sample(40)])
    point, lower, upper = (
        frame["glucose"][MISSING_MASK["glucose"]].to_numpy()
        for frame in (prediction.point, *prediction.interval(0.8))
    )
    assert ((lower < draws) & (draws < upper)).mean() == pytest.approx(0.8, abs=0.03)
    variance_of_mean = draws.var(0) / 40
    assert np.mean((draws.mean(0) - point) ** 2 / variance_of_mean) < 2


def test_quantiles_are_calibrated(prediction):
    levels = [0.1, 0.5, 0.75]
    missing_mask = MISSING_MASK["glucose"]
    fractions_below = [
        (TRUTH["glucose"] < quantile["glucose"])[missing_mask].mean()
        for quantile in prediction.quantiles(levels)
    ]
    np.testing.assert_allclose(fractions_below, levels, atol=0.06)
    with pytest.raises(ValueError, match="between 0 and 1"):
        prediction.quantiles([5, 95])


def test_delta_shifts_only_the_imputed_cells_of_the_selected_rows(prediction):
    shift = 2.0 * (FRAME["arm"] == "low")
    (unshifted,) = prediction.sample(1)
    (shifted,) = prediction.sample(1, delta={"glucose": shift})
    np.testing.assert_allclose(
        shifted["glucose"] - unshifted["glucose"], shift * MISSING_MASK["glucose"], 1e-9
    )
    assert_frame_equal(shifted.drop(columns="glucose"), unshifted.drop(columns="glucose"))
    assert_frame_equal(prediction.sample(1, delta=dict.fromkeys(OUTCOMES, 0))[0], unshifted)


def test_delta_preserves_integer_counts_and_shifts_levels_in_log_odds(prediction):
    unshifted = pd.concat(prediction.sample(10))
    shifted = pd.concat(prediction.sample(10, delta={"falls": 0.3, "relapse": 1.5}))
    change = (shifted["falls"] - unshifted["falls"])[np.tile(MISSING_MASK["falls"], 10)]
    assert set(change) == {0, 1}
    assert change.mean() == pytest.approx(0.3, abs=0.03)
    probability = prediction.probabilities("relapse")["yes"][MISSING_MASK["relapse"]]
    rate = (shifted["relapse"] == "yes")[np.tile(MISSING_MASK["relapse"], 10)].mean()
    assert rate == pytest.approx(special.expit(special.logit(probability) + 1.5).mean(), abs=0.03)
    (clipped,) = prediction.sample(1, delta={"falls": -100})
    assert clipped["falls"][MISSING_MASK["falls"]].eq(0).all()


@pytest.mark.parametrize(
    ("delta", "message"),
    [
        ({"arm": 1}, "'arm' is not among the outcomes"),
        ({"glucose": [1, 2]}, "one for each of the 2000 rows"),
        ({"glucose": np.nan}, r"'glucose' is nan in row \d+"),
        ({"glucose": TRUTH["month"][::-1]}, "another index"),
    ],
)
def test_an_invalid_delta_is_rejected(prediction, delta, message):
    with pytest.raises(ValueError, match=message):
        prediction.sample(1, delta=delta)


def test_evaluate_scores_a_new_fit_and_the_baselines(model):
    original_history = model.history
    report = hl.evaluate(model, FRAME).set_index("column")
    assert model.history is original_history
    assert list(report.index) == list(OUTCOMES)
    assert report["cells"].between(270, 370).all()
    baseline_error = report[["carry_forward", "interpolation"]].min(axis=1)
    assert (report["model"][:3] < 0.8 * baseline_error[:3]).all()
    assert report["model"]["relapse"] < baseline_error["relapse"] + 0.01  # three cells
    assert report.loc["falls", "average"] == pytest.approx(2**0.5, rel=0.12)
    assert report["coverage"][:3].between(0.85, 0.95).all()
    assert np.isnan(report.loc["relapse", "coverage"])


def test_evaluate_takes_polars_and_forecasts():
    frame = pl.DataFrame(TRUTH.to_dict("list"))
    report = hl.evaluate(make_estimator(OUTCOMES, max_epochs=2), frame, task="forecast", share=0.25)
    assert report["cells"].to_list() == [200] * 4
    assert report["carry_forward"].equals(report["interpolation"])
    with pytest.raises(ValueError, match="too small"):
        hl.evaluate(make_estimator(OUTCOMES), frame.unique("id"), task="forecast")
