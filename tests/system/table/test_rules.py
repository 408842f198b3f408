"""A fitted model enforces the table's rules in every result."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hlvae_jax as hl
from tests.unit.table.test_rules import COMPLETE_FRAME, DECLARED_RULES, FRAME

IS_ALIVE = (FRAME["id"] != 3) | (FRAME["month"] <= 6)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("rules") / "model"
    hl.HLVAE("id", "month", ["entry", "age"], rules=DECLARED_RULES).fit(FRAME).save(path)
    return hl.load(path)


def assert_rules_hold(imputed):
    by_subject = imputed.assign(ill=imputed["ill"] == "yes").groupby("id")
    assert (by_subject[["height", "entry"]].nunique() == 1).all(axis=None)
    assert by_subject["dose"].is_monotonic_increasing.all()
    assert by_subject["ill"].is_monotonic_increasing.all()
    np.testing.assert_allclose(imputed["total"], imputed["a"] + imputed["b"], atol=1e-6)
    np.testing.assert_allclose(imputed["left"], 2.5 - imputed["a"])
    np.testing.assert_allclose(
        imputed["bmi"], imputed["weight (kg)"] / (imputed["height"] / 100) ** 2, atol=0.1
    )
    assert (imputed["packs"][imputed["smoker"] == "no"] == 0).all()
    assert imputed["since"].isna().equals(imputed["smoker"] == "no")
    assert imputed.drop(columns="since").notna().all(axis=None)


def test_imputations_draws_and_forecasts_satisfy_every_rule(model, monkeypatch):
    monkeypatch.setattr("hlvae_jax.table.imputation.task._PILOT_DRAW_COUNT", 6)
    prediction = model.predict(FRAME)
    history = FRAME[FRAME["id"].between(4, 15)]
    future = (
        history[history["month"] == 0]
        .filter(["id", "age"])
        .merge(pd.Series([15, 18], name="month"), "cross")
    )
    forecast = model.forecast(history, future=future.assign(age=np.nan))
    for imputed in (
        prediction.filled,
        prediction.point,
        *prediction.sample(2),
        *prediction.sample(1, delta={"left": 1, "dose": -9}),
    ):
        assert_rules_hold(imputed[IS_ALIVE])
        assert imputed[~IS_ALIVE][list(model.schema)].isna().all(axis=None)
        pd.testing.assert_frame_equal(imputed.mask(FRAME.isna()), FRAME)
        np.testing.assert_allclose(
            imputed["age"][IS_ALIVE], COMPLETE_FRAME["age"][IS_ALIVE], atol=1e-6
        )
    for imputed in (forecast.filled, *forecast.sample(1)):
        assert_rules_hold(imputed)
        last_observed_dose = imputed["id"].map(history.groupby("id")["dose"].max()).fillna(0)
        assert (imputed["dose"] >= last_observed_dose).all()
    polars_result = model.impute(pl.from_pandas(history))
    assert_rules_hold(pd.DataFrame(polars_result.to_dict(as_series=False)))


def test_intervals_and_probabilities_are_conditioned_on_rules(model):
    prediction = model.predict(FRAME)
    lower, upper = prediction.interval(0.9)
    for name in ("entry", "height", "dose", "a", "left", "total", "packs", "bmi"):
        is_covered = COMPLETE_FRAME[name].between(lower[name] - 0.11, upper[name] + 0.11)
        assert is_covered[FRAME[name].isna() & IS_ALIVE].mean() > 0.8, name
    is_determined = FRAME["b"].isna() & FRAME["a"].notna() & FRAME["total"].notna()
    assert lower["b"][is_determined].equals(upper["b"][is_determined])
    held_out_entry = COMPLETE_FRAME["entry"].where(FRAME["entry"].isna())
    assert prediction.point["entry"].corr(held_out_entry) > 0.85
    smoker_probability = prediction.probabilities("smoker")["yes"][FRAME["smoker"].isna()]
    assert smoker_probability[FRAME["packs"] > 0].min() > 0.999
    assert smoker_probability[FRAME["packs"] == 0].max() < 0.1


def test_observed_cells_that_violate_a_rule_are_preserved(model):
    violating_frame = FRAME[:5].assign(
        height=[170, 171, None, 172, 173], dose=[9, 5, None, 2, 1], a=1, b=1, total=7
    )
    imputed = model.impute(violating_frame)
    assert imputed["height"].tolist() == [170, 171, 171, 172, 173]
    assert imputed["total"].tolist() == [7] * 5
    assert 2 <= imputed["dose"][2] <= 5


@pytest.mark.parametrize("rules", [None, "free()"], ids=["as a rule", "as a singular likelihood"])
def test_outcome_whose_baseline_is_a_covariate_is_imputed_accurately(rules):
    frame = FRAME.filter(["id", "month"]).assign(y=FRAME["weight (kg)"])
    frame["base"] = frame["y"].to_numpy()[5 * frame["id"]]
    fitted = hl.HLVAE("id", "month", ["base"], rules=rules).fit(frame)
    imputed = fitted.impute(frame.assign(base=frame["base"].mask(frame["id"] == 1)))
    errors = imputed["y"] - COMPLETE_FRAME["weight (kg)"]
    assert errors[frame["y"].isna() & IS_ALIVE].abs().max() < 30
    if not rules:
        assert "y = base if month == 0" in repr(fitted.schema)
        np.testing.assert_allclose(imputed["y"][::5], imputed["base"][::5])
        baseline_mean = fitted.trajectories(imputed, "y").means["mean"][0]
        assert baseline_mean == pytest.approx(imputed["base"].mean(), abs=1e-3)
