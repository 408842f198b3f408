"""The inverse-probability weights of the residual network's forecast examples."""

import numpy as np
import pytest
from scipy import special

from hlvae_jax.core.copula.residual import attrition

VISIT_COUNT = 4


def simulate_observed_rows(hazard_fn, subject_count=20_000):
    """Return the subject, time, effects and latents of the rows before dropout."""
    rng = np.random.default_rng(0)
    subject, time = np.indices((subject_count, VISIT_COUNT))
    arm = 2.0 * (subject % 2) - 1
    latent = 0.8 * rng.normal(size=(subject_count, 1)) + 0.6 * rng.normal(size=time.shape)
    drops_out = rng.random(time.shape) < hazard_fn(latent, arm)
    observed_mask = drops_out.cumsum(1) == drops_out
    effects = np.stack([np.ones_like(arm), arm], axis=-1)
    return [array[observed_mask] for array in (subject, time, effects, latent[..., None])]


@pytest.mark.parametrize(
    "hazard_fn",
    [
        lambda latent, arm: special.expit(-2 + arm * latent),
        lambda latent, arm: np.where((arm > 0) & (latent > 0.3), 0.4, 0.05),
    ],
    ids=["logistic", "threshold"],
)
def test_weights_restore_the_mean_of_the_last_visit(hazard_fn):
    subject, time, effects, latents = simulate_observed_rows(hazard_fn)
    log_ratios = attrition.estimate_log_retention_ratios(subject, time, effects, latents)
    weights = attrition.compute_example_weights(log_ratios, np.ones(len(time), bool), time)
    row_mask = (time == VISIT_COUNT - 1) & (effects[:, 1] > 0)
    assert latents[row_mask].mean() < -0.2
    assert abs(np.average(latents[row_mask, 0], weights=weights[row_mask])) < 0.05


@pytest.mark.parametrize(("hazard", "tolerance"), [(0, 0), (0.15, 0.01)])
def test_dropout_that_is_independent_of_the_latents_gives_ratios_of_one(hazard, tolerance):
    rows = simulate_observed_rows(lambda latent, arm: hazard)
    assert attrition.estimate_log_retention_ratios(*rows).std() <= tolerance


def test_only_earlier_forecast_rows_of_the_same_subject_enter_a_weight():
    ratios = np.array([1.1, 1.2, 1.3, 1.4, 1.5, 1.6])
    is_forecast = np.array([False, True, True, True, True, True])
    visit_index = np.array([0, 1, 2, 3, 0, 1])
    weights = attrition.compute_example_weights(np.log(ratios), is_forecast, visit_index)
    np.testing.assert_allclose(weights, [1, 1, 1.2, 1.2 * 1.3, 1, 1.5], rtol=1e-6)


def test_separable_dropout_gives_finite_weights():
    subject, time, effects, latents = simulate_observed_rows(lambda latent, arm: latent > 0.5, 2000)
    log_ratios = attrition.estimate_log_retention_ratios(subject, time, effects, latents)
    assert np.isfinite(log_ratios).all()
    assert abs(log_ratios[(time < VISIT_COUNT - 1) & (latents[:, 0] < 0)]).max() < 1
