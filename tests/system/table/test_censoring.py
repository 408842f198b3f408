"""Censored values in a reloaded model and in the command-line interface."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hlvae_jax as hl
from hlvae_jax import cli
from tests.unit.table.test_columns import add_noise, simulate_study


def test_reloaded_model_respects_censoring_bounds(tmp_path):
    frame = simulate_study(lambda rng, level, time: rng.poisson(np.exp(2 + level / 2)))
    is_left_censored = frame["y"] < 5
    is_right_censored = frame["y"] >= 15
    is_uncensored = ~is_left_censored & ~is_right_censored
    frame["y"] = frame["y"].astype(str).mask(is_left_censored, "< 5").mask(is_right_censored, "≥15")
    hl.HLVAE("id", "time").fit(frame).save(tmp_path / "model")
    prediction = hl.load(tmp_path / "model").predict(pl.from_pandas(frame))
    for result in (
        *prediction.sample(3, delta={"y": 9}),
        prediction.filled,
        *prediction.interval(),
    ):
        y = np.asarray(result["y"], float)
        assert y[is_left_censored].max() <= 4
        assert y[is_right_censored].min() >= 15
        np.testing.assert_array_equal(y[is_uncensored], frame["y"][is_uncensored].astype(float))
    for model in (hl.ICDKGP("id", "time", outcome="y"), hl.HLVAE("id", "time", inference="exact")):
        with pytest.raises(ValueError, match=r"'y' holds .* in row \d+, which is censored"):
            model.fit(frame)


def test_cli_imputes_censored_values_and_reports_an_outlier(tmp_path, capsys):
    frame = simulate_study(lambda rng, level, time: np.exp(add_noise(rng, level)).round(1))
    frame["kg"] = simulate_study(
        lambda rng, level, time: (80 + 4 * add_noise(rng, level)).round(1)
    )["y"]
    frame.loc[6, "kg"] = 812.0
    is_left_censored = frame["y"] < 0.5
    frame["y"] = frame["y"].astype(str).str.replace(".", ",").mask(is_left_censored, "<0,5")
    input_path = tmp_path / "in.csv"
    frame.to_csv(input_path, index=False, sep=";", decimal=",")
    command = f"impute {input_path} --subject id --time time --draws 2 -o {tmp_path}/out.csv"
    assert cli.main(command.split()) == 0
    assert capsys.readouterr().err.count("'kg' holds 812.0 in row 8") == 1
    result = pd.read_csv(tmp_path / "out.csv", sep=";", decimal=",")
    original, *draws = result["y"].to_numpy().reshape(3, -1)
    np.testing.assert_array_equal(np.isnan(original), is_left_censored)
    for draw in draws:
        assert 0 < draw[is_left_censored].min() < draw[is_left_censored].max() < 0.5
    assert (result["kg"] == 812).sum() == 3
