"""Imputed covariates keep their regression coefficients."""

import numpy as np
import pandas as pd
import pytest
from draws_suite import rules as simulated

import hlvae_jax as hl


def test_the_coefficient_of_an_imputed_covariate_is_not_attenuated():
    (metrics,) = simulated.measure_missing_covariate_bias("number", "outcome", 0, 20)
    assert abs(metrics["beside exact"]) < 0.5  # one study shows only a gross bias


def test_a_covariate_whose_first_missing_value_follows_the_fit_is_imputed():
    """`dose` is fixed and explains 80% of a subject's mean; `load` drifts within subjects."""
    rng = np.random.default_rng(0)
    subject, time = np.divmod(np.arange(3000), 5)
    dose = rng.normal(size=600)[subject]
    load = rng.normal(size=600)[subject]
    load = 0.9 * load + np.sqrt(0.19) * rng.normal(size=3000)
    y = 2 * dose + np.sqrt(0.8) * rng.normal(size=600)[subject] + rng.normal(size=3000)
    truth = pd.DataFrame({"id": subject, "time": time, "dose": dose, "load": load, "y": y})
    model = hl.HLVAE("id", "time", ["dose", "load"]).fit(truth[subject < 300])
    truth = truth[subject >= 300]
    frame = truth.assign(dose=np.nan, load=truth["load"].mask(truth["time"] == 2))
    prediction = model.predict(frame)
    lower, upper = prediction.interval(0.9)
    # The exact conditional standard deviations. 300 errors estimate them within 4%.
    for name, exact_std in {"dose": np.sqrt(0.2), "load": np.sqrt(0.19 + 0.045)}.items():
        is_missing = frame[name].isna()
        errors = (prediction.point[name] - truth[name])[is_missing]
        assert np.sqrt(np.mean(errors**2)) == pytest.approx(exact_std, rel=0.15)
        coverage = truth[name].between(lower[name], upper[name])[is_missing].mean()
        assert coverage == pytest.approx(0.9, abs=0.06)
    (draw,) = prediction.sample(1)
    assert draw.notna().all(axis=None)
    assert (draw.groupby("id")["dose"].nunique() == 1).all()
    assert not model.schema.sampled_covariates
