"""Reference-based draws against the dense distribution of Carpenter, Roger and Kenward."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hlvae_jax as hl

SUBJECT_COUNT, VISIT_COUNT, DRAW_COUNT = 1600, 4, 16
EVENT_VISIT = 2
VISITS = np.arange(VISIT_COUNT)
PRE, POST = slice(EVENT_VISIT), slice(EVENT_VISIT, None)
DRUG_MASK = np.arange(SUBJECT_COUNT) % 2 == 1
DROPOUT_MASK = np.arange(SUBJECT_COUNT) % 8 == 1  # a quarter of the drug arm
STRATEGIES = "jump_to_reference", "copy_reference", "copy_increments"
MAX_Z = 4  # Monte Carlo standard errors


def simulate_values():
    """The drug arm has a higher mean than placebo, and twice its standard deviation."""
    correlation = 0.4 + 0.4 * 0.5 ** abs(VISITS[:, None] - VISITS) + 0.2 * np.eye(VISIT_COUNT)
    rng = np.random.default_rng(0)
    residuals = rng.multivariate_normal(np.zeros(VISIT_COUNT), correlation, SUBJECT_COUNT)
    values = np.where(DRUG_MASK[:, None], 1 + 0.5 * VISITS + 2 * residuals, residuals)
    values[DROPOUT_MASK, POST] = np.nan
    return values


def build_frame(values):
    subject, visit = np.indices(values.shape).reshape(2, -1)
    arm = np.where(DRUG_MASK[subject], "drug", "placebo")
    return pd.DataFrame({"id": subject, "visit": visit, "arm": arm, "y": values.ravel()})


def compute_dense_conditional(values, strategy):
    """Return the dropouts' post-event means, slopes on history and covariance, from arm moments."""
    reference_mean = values[~DRUG_MASK].mean(axis=0)
    covariance = np.cov(values[~DRUG_MASK].T)
    mean = reference_mean.copy()
    if strategy != "copy_reference":
        mean[PRE] = values[DRUG_MASK, PRE].mean(axis=0)
    if strategy == "copy_increments":
        mean[POST] += (mean - reference_mean)[EVENT_VISIT - 1]
    slopes = np.linalg.solve(covariance[PRE, PRE], covariance[PRE, POST])
    conditional_mean = mean[POST] + (values[DROPOUT_MASK, PRE] - mean[PRE]) @ slopes
    conditional_covariance = covariance[POST, POST] - covariance[POST, PRE] @ slopes
    return conditional_mean, slopes, conditional_covariance


def draw_dropouts(prediction, strategy):
    """Return the dropouts' draws, shaped (draws, dropouts, visits)."""
    frames = prediction.sample(DRAW_COUNT, reference={"arm": "placebo"}, strategy=strategy)
    draws = np.reshape([frame["y"] for frame in frames], (DRAW_COUNT, SUBJECT_COUNT, VISIT_COUNT))
    return draws[:, DROPOUT_MASK].astype(float)


VALUES = simulate_values()
# The model and the dense reference estimate the same regression from the placebo arm. Their
# difference is at most the sampling error of that estimate, plus the error of the draws.
ERROR_FACTOR = np.sqrt(1 / (~DRUG_MASK).sum() + 1 / (DRAW_COUNT * DROPOUT_MASK.sum()))


@pytest.fixture(scope="module")
def model():
    return hl.HLVAE("id", "visit", ["arm"]).fit(build_frame(VALUES))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_post_event_draws_have_the_dense_slope_mean_and_variance(model, strategy):
    draws = draw_dropouts(model.predict(build_frame(VALUES)), strategy)[..., POST]
    expected_mean, expected_slopes, expected_covariance = compute_dense_conditional(
        VALUES, strategy
    )
    expected_variance = expected_covariance.diagonal()
    tolerance = MAX_Z * ERROR_FACTOR * np.sqrt(expected_variance.max())

    history = np.c_[VALUES[DROPOUT_MASK, PRE], np.ones(DROPOUT_MASK.sum())]
    slopes = np.linalg.lstsq(history, draws.mean(axis=0))[0][:-1]
    np.testing.assert_allclose(slopes.sum(axis=0), expected_slopes.sum(axis=0), atol=tolerance)
    np.testing.assert_allclose(draws.mean(axis=(0, 1)), expected_mean.mean(axis=0), atol=tolerance)
    variance = draws.var(axis=0, ddof=1).mean(axis=0)
    np.testing.assert_allclose(variance, expected_variance, rtol=MAX_Z * np.sqrt(2) * ERROR_FACTOR)


def test_pre_event_imputations_have_the_variance_of_the_assigned_arm(model):
    values = VALUES.copy()
    values[DROPOUT_MASK, 0] = np.nan
    draws = draw_dropouts(model.predict(build_frame(values)), "jump_to_reference")
    (first_variance, covariance), (_, second_variance) = np.cov(VALUES[DRUG_MASK, PRE].T)
    expected_variance = first_variance - covariance**2 / second_variance
    variance = draws[..., 0].var(axis=0, ddof=1).mean()
    assert variance == pytest.approx(expected_variance, rel=MAX_Z * np.sqrt(2) * ERROR_FACTOR)

    # The post-event draws regress on the imputed value as they would on an observed one.
    _, expected_slopes, _ = compute_dense_conditional(VALUES, "jump_to_reference")
    residuals = (draws - draws.mean(axis=0)).reshape(-1, VISIT_COUNT)
    regression = stats.linregress(residuals[:, 0], residuals[:, -1])
    assert regression.slope == pytest.approx(expected_slopes[0, -1], abs=MAX_Z * ERROR_FACTOR)
