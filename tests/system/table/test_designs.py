"""Fits with non-default inference methods, formulas and study designs."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import hlvae_jax as hl
from tests.frames import compute_rmse, make_estimator, mask_at_random, simulate_visits
from tests.paths import ROOT


@pytest.mark.parametrize("inference", ["minibatch", "exact"])
def test_vae_inference_fits_nearly_equal_times_and_round_trips_through_a_file(inference, tmp_path):
    truth = simulate_visits([4] * 30)
    truth["month"] = np.tile([0, 1e-9, 1, 1 + 1e-9], 30)
    frame = mask_at_random(truth)
    formula = "ca(id) + se(month) + ca(id)*se(month) + ca(arm)*se(month)"
    model = make_estimator(inference=inference, formula=formula).fit(frame)
    assert np.isfinite(model.history["training"]).all()
    missing_mask = frame["glucose"].isna()
    model_rmse = compute_rmse(model.impute(frame)["glucose"], truth["glucose"], missing_mask)
    mean_imputation_rmse = compute_rmse(frame["glucose"].mean(), truth["glucose"], missing_mask)
    assert model_rmse < mean_imputation_rmse
    forecast = model.forecast(frame, times=2)
    assert np.corrcoef(forecast.point["glucose"], truth["glucose"][3::4])[0, 1] > 0.7
    model.save(tmp_path / "model")
    assert hl.load(tmp_path / "model").forecast(frame, times=2).point.equals(forecast.point)


def test_single_series_with_a_time_varying_covariate_outperforms_interpolation():
    rng = np.random.default_rng(0)
    day = np.arange(700)
    dose = rng.normal(size=len(day))
    truth = pd.DataFrame({"day": day, "dose": dose, "y": np.sin(day / 15) + dose / 2})
    frame = mask_at_random(truth.assign(y=truth["y"] + rng.normal(0, 0.1, len(day))), ["y"])
    model = hl.HLVAE(None, "day", ["dose"], max_epochs=8).fit(frame)
    missing_mask = frame["y"].isna()
    interpolation_rmse = compute_rmse(frame["y"].interpolate().bfill(), truth["y"], missing_mask)
    model_rmse = compute_rmse(model.impute(frame)["y"], truth["y"], missing_mask)
    assert model_rmse < 0.3 * interpolation_rmse
    with pytest.raises(ValueError, match="'dose' varies in time"):
        model.forecast(frame[:1], times=[700])
    forecast = model.forecast(frame, future=pd.DataFrame({"day": 700, "dose": [-1.0, 1.0]})).point
    assert forecast["y"].diff()[1] == pytest.approx(1, abs=0.25)


def measure_peak_memory_gb():
    if sys.platform == "linux":
        # On Linux, ru_maxrss includes the memory of the parent process.
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def run_large_fit():
    """Fit 10,000 rows and print the metrics as JSON. It runs in a subprocess."""
    truth = simulate_visits([6] * 1500 + [1000]).drop(columns=["relapse", "crp"])
    for lag in (1, 2):
        lagged = truth["glucose"].shift(lag, fill_value=5)
        truth[f"copy{lag}"] = truth["glucose"] + lagged**2 / 10
    frame = mask_at_random(truth, truth.columns[3:])
    imputed = make_estimator(None, max_epochs=2).fit(frame).impute(frame)
    metrics = {
        "peak_memory_gb": measure_peak_memory_gb(),
        "missing_count": int(imputed.isna().sum().sum()),
        "rmse": compute_rmse(imputed["glucose"], truth["glucose"], frame["glucose"].isna()),
        "is_x64_enabled": jax.config.jax_enable_x64,
    }
    print(json.dumps(metrics))


def test_large_fit_with_one_long_subject_uses_bounded_memory_and_float32():
    script = "from tests.system.table.test_designs import run_large_fit; run_large_fit()"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, timeout=400)
    metrics = json.loads(output)
    assert metrics["peak_memory_gb"] < 4
    assert metrics["missing_count"] == 0
    assert metrics["is_x64_enabled"] is False
    assert metrics["rmse"] < 0.6


def test_order_of_replicates_does_not_leak_their_values():
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(1800) // 3, 3)
    y = rng.normal(size=200)[subject] + rng.normal(size=len(subject))
    frame = mask_at_random(pd.DataFrame({"id": subject, "month": visit, "y": y}), ["y"])
    with pytest.warns(UserWarning, match="repeat measurements"):
        model = make_estimator(["y"], (), max_epochs=6).fit(frame)
    imputed = model.impute(frame)["y"]
    errors = (imputed - y)[frame["y"].isna()]
    assert abs(errors.mean()) < 0.2
    assert errors.std() < 1.2
    reversed_sums = model.impute(frame[::-1]).groupby("id")["y"].sum()
    np.testing.assert_allclose(reversed_sums, imputed.groupby(subject).sum(), atol=1e-5)
    assert hl.evaluate(model, frame)["model"].item() > 0.95  # the noise std is 1
