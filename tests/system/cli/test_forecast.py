"""The forecast subcommand, with a stored model."""

import numpy as np
import pandas as pd
from pandas.testing import assert_frame_equal

import hlvae_jax as hl
from tests.cli_support import MODEL_PATH, VISIT_DATES, VISITS, run_command


def test_a_forecast_has_points_and_intervals():
    command = "forecast", "in.csv", "--model", MODEL_PATH
    assert run_command(*command, "--times", "2023-01-01", "-o", "a.csv") == 0
    actual = pd.read_csv("a.csv")
    frame = VISITS.assign(date=VISIT_DATES)
    expected = hl.load(MODEL_PATH).forecast(frame, times=["2023-01-01"]).point
    np.testing.assert_allclose(actual["glucose"], expected["glucose"], rtol=1e-5)
    assert (actual["glucose_lower"] < actual["glucose_upper"]).all()
    assert "smoker_lower" not in actual
    actual[["id", "date"]].to_csv("rows.csv", index=False)
    assert run_command(*command, "--future", "rows.csv", "-o", "b.csv") == 0
    assert_frame_equal(pd.read_csv("b.csv"), actual.drop(columns=["sex", "age"]))
