"""Predictions after an outlier: a level shift widens the intervals, and a typo does not."""

import numpy as np
import pandas as pd
import pytest

from tests.shared_study import TRUTH

pytestmark = pytest.mark.filterwarnings("ignore:.*probable errors")

BASELINE = {"crp": [1.0, 1.1, 0.9, 1.0, 1.05, 1.0], "glucose": [5.5, 5.7, 5.9, 6.0, 5.9, 5.8]}


def build_history(name, later_values):
    values = BASELINE[name][: 6 - len(later_values)] + later_values
    return TRUTH[:6].assign(**BASELINE | {name: values})


def summarize_forecast(model, history, name):
    forecast = model.forecast(history, times=[15.5])
    lower, upper = forecast.interval(0.9)
    return lower[name][0], forecast.point[name][0], upper[name][0]


def test_interval_covers_both_levels_after_a_plausible_last_value(model):
    history = build_history("crp", [25.0])
    lower, _, upper = summarize_forecast(model, history, "crp")
    assert lower < 1 < 25 < upper < 50
    assert model.outliers(history).empty


def test_forecast_follows_a_level_shift_confirmed_by_a_second_visit(model):
    lower, point, upper = summarize_forecast(model, build_history("crp", [25.0, 26.0]), "crp")
    assert lower < 25 < upper
    assert 15 < point < 40


@pytest.mark.parametrize("typo", [58.0, 580.0, -5.8])
def test_implausible_last_value_does_not_affect_the_forecast(model, typo):
    history = build_history("glucose", [typo])
    expected = summarize_forecast(model, build_history("glucose", [np.nan]), "glucose")
    assert summarize_forecast(model, history, "glucose") == pytest.approx(expected, abs=0.05)
    assert model.outliers(history)["value"].tolist() == [typo]


def test_mixture_density_mean_quantiles_and_draws_agree(model):
    grid = np.geomspace(0.2, 200, 400)
    history = build_history("crp", [25.0])
    copies = pd.concat(history.assign(id=subject_id) for subject_id in range(len(grid)))
    forecast = model.forecast(copies, times=[18, 21])
    point = forecast.point
    log_density = forecast.log_prob(point.assign(crp=grid.repeat(2)))["crp"]
    density = np.exp(log_density[::2].to_numpy())
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=0.01)
    assert np.trapezoid(grid * density, grid) == pytest.approx(point["crp"][0], rel=0.02)
    bin_mass = density * np.gradient(grid)
    cumulative = np.cumsum(bin_mass) - bin_mass / 2
    quantiles = [frame["crp"][0] for frame in forecast.quantiles([0.05, 0.4, 0.95])]
    np.testing.assert_allclose(
        np.interp(quantiles, grid, cumulative), [0.05, 0.4, 0.95], atol=0.015
    )

    is_shifted = np.reshape([frame["crp"] > 5 for frame in forecast.sample(5)], (-1, 2))
    expected = 1 - np.interp(5, grid, cumulative)
    # 2,000 draws have a standard error of 0.01.
    assert is_shifted[:, 0].mean() == pytest.approx(expected, abs=0.035)
    assert (is_shifted[:, 0] == is_shifted[:, 1]).mean() > 0.995


def test_level_shift_probability_decreases_before_the_first_shifted_value(model):
    history = build_history("crp", [np.nan, np.nan, 25.0])
    history.loc[1, "crp"] = np.nan
    unchanged = model.predict(history.assign(crp=history["crp"].mask(history["crp"] > 9))).point
    excess = (model.predict(history).point["crp"] - unchanged["crp"]).to_numpy()
    assert excess[1] == pytest.approx(0, abs=1e-5)
    assert excess[4] / excess[3] == pytest.approx(2, rel=0.1)


def test_change_point_does_not_affect_distant_cells(model, monkeypatch):
    crp = np.r_[np.tile([1.0, 1.1], 2), np.tile([25.0, 27.0], 20)]
    crp[[6, 42]] = np.nan
    history = TRUTH.loc[np.zeros(44, int)].assign(month=np.arange(44) / 3, crp=crp)
    with_change_point = model.predict(history).point["crp"].to_numpy()
    monkeypatch.setattr("hlvae_jax.table.imputation.level_shifts._CHANGE_POINT_WEIGHT", 0)
    without_change_point = model.predict(history).point["crp"].to_numpy()
    assert with_change_point[42] == pytest.approx(without_change_point[42], rel=1e-3)
    assert abs(with_change_point[6] - 26) < abs(without_change_point[6] - 26)
