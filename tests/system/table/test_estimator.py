"""The estimator in a new process, and in other units."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from tests.frames import OUTCOMES, compute_rmse, make_estimator, mask_at_random
from tests.shared_study import FRAME, MISSING_MASK, TRUTH


def test_a_saved_model_gives_identical_results_in_a_new_process(model, prediction, tmp_path):
    model.save(tmp_path / "model.hlvae")
    FRAME.to_pickle(tmp_path / "frame")
    script = (
        "import pandas, hlvae_jax;"
        "result = hlvae_jax.load('model.hlvae').predict(pandas.read_pickle('frame'));"
        "pandas.concat([result.point, *result.interval(), *result.sample(1)]).to_pickle('result')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)
    expected = pd.concat([prediction.point, *prediction.interval(), *prediction.sample(1)])
    assert_frame_equal(pd.read_pickle(tmp_path / "result"), expected, check_exact=True)


def test_fit_is_invariant_to_the_units_of_time_and_outcomes():
    truth = TRUTH.assign(glucose=1e12 + TRUTH["glucose"], crp=1e-8 * np.log(TRUTH["crp"]))
    frame = mask_at_random(truth)
    days = TRUTH["month"] * 30
    dates = pd.Timestamp("2023-11-14", tz="Europe/Helsinki") + pd.to_timedelta(days, "D")
    relative_errors = []
    for time in (1.7e9 + 86400 * days, dates):
        model = make_estimator(OUTCOMES | {"crp": "real"}).fit(frame.assign(month=time))
        imputed = model.impute(frame.assign(month=time))
        assert imputed["month"].equals(time)
        column_errors = []
        for name in ("glucose", "crp"):
            error = compute_rmse(imputed[name], truth[name], MISSING_MASK[name])
            column_errors.append(error / truth[name].std())
        relative_errors.append(column_errors)
    np.testing.assert_allclose(relative_errors, [relative_errors[0]] * 2, rtol=0.05)
    assert np.max(relative_errors) < 0.5
    forecast = model.forecast(imputed, times=[dates.max() + pd.Timedelta(days=30)]).point
    assert forecast["month"].dtype.tz == dates.dtype.tz
    with pytest.raises(ValueError, match="a number, but the model was fitted on zoned dates"):
        model.forecast(imputed, times=[365])
