"""The second stage of a reference-based draw, against dense float64 conditioning."""

import jax
import numpy as np
import pytest

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods
from hlvae_jax.core.copula.latent import design, transforms
from hlvae_jax.core.copula.predictive.reference import PostEventSampler, ReferenceTerms
from tests import oracles
from tests.unit.core.test_copula import initialize_params

SUBJECT_COUNT = 20_000
TIME = np.array([-1, -0.2, 0.4, 1], np.float32)


@pytest.mark.parametrize("has_post_event_observation", [False, True])
def test_redrawn_latents_have_the_dense_conditional_moments(has_post_event_observation):
    rng = np.random.default_rng(0)
    subject_kernel = kernels.Constant() + kernels.Linear(0) + kernels.Exponential(0)
    prior = core.Prior(kernels.Linear(0), subject_kernel)
    model = core.Joint(core.Likelihood([likelihoods.Gaussian([0, 1])]), prior)
    fitted = transforms.fit_transforms(model.supports, rng.normal(size=(50, 2)))
    covariates = np.tile(TIME, SUBJECT_COUNT)[:, None]
    constants, _ = design.fit_design(prior.population, covariates, SUBJECT_COUNT, 2)
    _, scale_features = design.compute_features(prior.population, constants, TIME[:, None])
    params = initialize_params(model, fitted, 1, scale_features.shape[1])
    params = jax.tree.map(lambda leaf: np.float32(leaf + rng.normal(0, 0.3, leaf.shape)), params)
    params["min_noise_variance"] = np.float32(0.01)
    mean, latents = rng.normal(size=(2, len(TIME), 2)).astype(np.float32)
    post_event_mask = TIME > 0
    observed_mask = np.zeros((len(TIME), 2), bool)
    observed_mask[-1, 0] = has_post_event_observation

    def repeat_subject(array):
        return np.concatenate([array] * SUBJECT_COUNT)

    offset_covariates = np.stack([covariates, covariates], axis=1)
    terms = ReferenceTerms(covariates, repeat_subject(post_event_mask), offset_covariates)
    buffers = {"marginal_transforms": fitted._asdict(), "design": constants}
    subject = np.arange(SUBJECT_COUNT, dtype=np.int32).repeat(len(TIME))
    sampler = PostEventSampler(model, buffers, terms, subject, repeat_subject(observed_mask))
    draws = sampler.redraw_latents(rng, params, repeat_subject(mean), repeat_subject(latents))

    fixed_mask = observed_mask | ~post_event_mask[:, None]
    identity_knots = np.array([[0.0, 1.0]] * 2)
    _, expected_mean, expected_covariance = oracles.compute_copula_posterior(
        jax.tree.map(np.float64, params),
        TIME.astype(float),
        np.zeros(len(TIME)),
        identity_knots,
        identity_knots,
        mean,
        scale_features @ params["scales"].T,
        np.where(fixed_mask, latents, np.nan),
        params["min_noise_variance"],
    )
    free_mask = ~fixed_mask.ravel()
    residuals = (draws.reshape(SUBJECT_COUNT, -1) - expected_mean)[:, free_mask]
    cholesky = np.linalg.cholesky(expected_covariance[free_mask][:, free_mask])
    whitened = np.linalg.solve(cholesky, residuals.T)
    tolerance = 4 / np.sqrt(SUBJECT_COUNT)
    np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=tolerance)
    np.testing.assert_allclose(np.cov(whitened), np.eye(len(whitened)), atol=np.sqrt(2) * tolerance)
