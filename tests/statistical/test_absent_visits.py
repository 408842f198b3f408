"""Dropouts who have no rows are added and drawn without bias."""

import warnings

import numpy as np
import pandas as pd
import pytest

import hlvae_jax as hl
from hlvae_jax import cli
from tests.unit.table.test_visits import COMPLETE_FRAME, DROPOUT_FRAME


def test_absent_visits_are_reported_added_and_imputed_without_bias(tmp_path, capsys):
    input_path, model_path = tmp_path / "in.csv", tmp_path / "model"
    DROPOUT_FRAME.to_csv(input_path, index=False)
    hl.HLVAE("id", "visit", ["arm"]).fit(DROPOUT_FRAME).save(model_path)
    model = hl.load(model_path)
    true_mean = COMPLETE_FRAME["score"][4::5].mean()
    with pytest.warns(UserWarning, match=rf"no row for {1500 - len(DROPOUT_FRAME)} .*add_visits"):
        model.predict(DROPOUT_FRAME).sample(1)
    assert DROPOUT_FRAME["score"][DROPOUT_FRAME["visit"] == "Week 12"].mean() < true_mean - 1.5

    options = "--model", model_path, "--add-visits", "--draws=5", "-o", tmp_path / "out.csv"
    assert cli.main(list(map(str, ["impute", input_path, *options]))) == 0
    assert "warning" not in capsys.readouterr().err
    draws = pd.read_csv(tmp_path / "out.csv").query("`.imp` > 0 and visit == 'Week 12'")
    assert (len(draws), draws["score"].mean()) == (1500, pytest.approx(true_mean, abs=0.3))

    with warnings.catch_warnings(action="error"):
        forecast = model.forecast(DROPOUT_FRAME, times=["Week 12", "Week 16"])
        lower, upper = (bound["score"].to_numpy() for bound in forecast.interval())
        draw = forecast.sample(1)[0]["score"].to_numpy()
    observed = DROPOUT_FRAME["score"].reindex(COMPLETE_FRAME.index[4::5]).to_numpy()
    observed_mask = ~np.isnan(observed)
    for values in (lower, upper, draw):
        np.testing.assert_array_equal(values[::2][observed_mask], observed[observed_mask])
    # Each subject has two rows, and Week 16 is never observed.
    missing_mask = np.column_stack([~observed_mask, np.ones_like(observed_mask)]).ravel()
    assert (upper > lower)[missing_mask].all()
    # The observation counts once, as it does in a frame that has these rows.
    completed = model.predict(model.add_visits(DROPOUT_FRAME, times=["Week 12", "Week 16"])).point
    expected = completed["score"][completed["visit"] == "Week 16"]
    np.testing.assert_allclose(forecast.point["score"][1::2], expected, atol=1e-3)
