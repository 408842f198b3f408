"""The prediction code of the format 1 ensemble, against NumPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hlvae_jax import core
from hlvae_jax.core import likelihoods
from hlvae_jax.core.gp import basis
from hlvae_jax.core.likelihoods import mixture
from hlvae_jax.legacy.refinement import context, features, residuals
from tests import studies

SEEDS = st.integers(0, 10**6)


def sort_rows(data):
    return data[np.lexsort((data.covariates[:, 0], data.subject))]


@pytest.fixture(scope="module")
def study():
    data = sort_rows(studies.simulate_mixed_data(np.random.default_rng(0), [5, 1, 3, 6] * 10)[0])
    model = studies.make_mixed_model(core.Structured())
    state = core.init(jax.random.key(0), model, data)
    kernel = context._build_main_effects_kernel(model)
    constants = {
        "centre": np.nanmean(data.values, axis=0),
        "unit": np.nanstd(data.values, axis=0),
        "typical_time_step": 0.7,
        "knots": basis.compute_knots(kernel, data.covariates, 6, check_error=False),
    }
    constants = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), constants)
    buffers = {"hlvae": state.buffers, "context": constants}
    refined_state = core.TrainState({"hlvae": state.params}, buffers, ())
    return (
        data,
        refined_state,
        lambda rows: core.infer_latents(core.Refined(model), refined_state, rows),
    )


def test_row_context_is_independent_of_that_rows_values(study):
    data, _, context_fn = study
    values = data.values.copy()
    values[2] = values[20]
    before = context_fn(data)
    after = context_fn(replace(data, values=values))
    for name in set(context.Context._fields) - {"values"}:
        np.testing.assert_allclose(getattr(after, name)[2], getattr(before, name)[2], atol=2e-5)
    assert abs(after.latent_mean[1] - before.latent_mean[1]).max() > 1e-3


def test_context_summarizes_other_visits_of_subject(study):
    data, state, context_fn = study
    contexts = context_fn(data)
    observed_mask = ~np.isnan(data.values)
    constants = state.buffers["context"]
    heads = state.params["hlvae"]["heads"]
    encoded = np.asarray(
        features.encode_values(studies.LIKELIHOOD, heads, constants, data.values, observed_mask)
    )
    time = data.covariates[:, 0] / constants["typical_time_step"]
    for row in range(15):
        for feature, column in enumerate(features.compute_column_indices(studies.LIKELIHOOD)):
            context_rows = np.flatnonzero(
                (data.subject == data.subject[row]) & observed_mask[:, column]
            )
            previous_row = context_rows[context_rows < row][-1:]
            next_row = context_rows[context_rows > row][:1]
            context_rows = context_rows[context_rows != row]
            expected = [
                encoded[rows, feature].sum() / max(len(rows), 1)
                for rows in (previous_row, next_row, context_rows)
            ]
            expected += [
                (2 / (1 + abs(time[rows] - time[row]))).sum() for rows in (previous_row, next_row)
            ]
            actual = [
                contexts.previous_features[row, feature],
                contexts.next_features[row, feature],
                contexts.average_features[row, feature],
                contexts.previous_proximity[row, column],
                contexts.next_proximity[row, column],
            ]
            np.testing.assert_allclose(actual, expected, atol=1e-5)


@given(SEEDS)
def test_predicted_residual_is_gaussian_conditional_mean(seed):
    rng = np.random.default_rng(seed)
    loadings = rng.uniform(-0.5, 0.5, (7, 3))
    standardized = rng.normal(size=(7, 5))
    observed_masks = rng.random((7, 5)) < 0.6
    predictions = np.asarray(
        jax.jit(residuals.predict_missing_residuals)(loadings, standardized, observed_masks * 1.0)
    )
    covariance = loadings @ loadings.T
    np.fill_diagonal(covariance, 1.03)
    for actual, values, observed_mask in zip(
        predictions.T, standardized.T, observed_masks.T, strict=True
    ):
        weights = np.linalg.solve(
            covariance[observed_mask][:, observed_mask], values[observed_mask]
        )
        expected = covariance[~observed_mask][:, observed_mask] @ weights
        np.testing.assert_allclose(actual[~observed_mask], expected, atol=1e-3)


def test_weighted_mixture_has_correct_mean_density_and_draws():
    likelihood = core.Likelihood([likelihoods.Poisson([0])])
    rates = np.array([2.0, 20.0])
    weights = np.array([0.7, 0.3])
    row_count = 20_000
    outputs = np.broadcast_to(np.log(np.expm1(rates))[:, None, None], (2, row_count, 1))
    log_weights = np.broadcast_to(np.log(weights)[:, None, None], (2, row_count, 1))
    poisson_mixture = mixture.Mixture([{"free": {}}], [outputs[None]], [log_weights])
    counts = np.arange(row_count)[:, None] % 40.0
    expected = stats.poisson.pmf(counts, rates) @ weights
    (actual,) = mixture.compute_log_probs(likelihood, poisson_mixture, counts, counts >= 0)
    np.testing.assert_allclose(np.exp(actual[:, 0]), expected, rtol=1e-4)
    np.testing.assert_allclose(
        mixture.compute_expectations(likelihood, poisson_mixture)[0], 7.4, rtol=1e-5
    )
    outputs = mixture.select_components(
        likelihood, poisson_mixture, np.random.default_rng(0).random((1, row_count, 1))
    )
    draws = np.asarray(
        likelihood.sample(jax.random.key(0), poisson_mixture.head_params, outputs)[0], int
    )
    np.testing.assert_allclose(np.bincount(draws[:, 0])[:30] / row_count, expected[:30], atol=0.01)
