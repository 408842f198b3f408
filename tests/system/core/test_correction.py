"""A trained residual network, and the summaries of the mixtures that it predicts."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods
from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.copula.model import LatentPosterior, compute_mean_knot_values
from hlvae_jax.core.copula.residual import network, step_function
from hlvae_jax.core.copula.residual.context import Context

SUBJECT, VISIT = np.divmod(np.arange(1200), 4)


@pytest.fixture(scope="module")
def study():
    """The second column is nonlinear in the first, and the third is skewed."""
    rng = np.random.default_rng(0)
    first = rng.normal(size=1200)
    intercept = rng.normal(size=300)[SUBJECT]
    skewed = np.exp((intercept + rng.normal(size=1200)) / 3)
    truth = np.column_stack([first, 2 * abs(first) - 1.6 + rng.normal(0, 0.2, 1200), skewed])
    missing_mask = rng.random(truth.shape) < [0, 0.2, 0.2]
    data = core.dataset(VISIT[:, None] - 1.5, np.where(missing_mask, np.nan, truth), SUBJECT)
    heads = [likelihoods.Gaussian([0, 1], variance="network"), likelihoods.Gamma([2])]
    vae = core.RECIPE.model(core.Likelihood(heads), core.Prior(subject=kernels.Constant()))
    model, state, _ = core.Recipe(max_epochs=10).fit(jax.random.key(0), vae, data)
    return model, state, data, truth


def test_the_network_learns_a_nonlinearity_and_adds_no_error_elsewhere(study):
    model, state, data, truth = study

    def compute_rmse(model):
        prediction = core.predict(model, state, core.infer_latents(model, state, data))
        squared_errors = (prediction - truth)[:, 1:] ** 2
        return np.sqrt(np.mean(squared_errors, 0, where=np.isnan(data.values[:, 1:])))

    copula = core.Joint(model.likelihood, model.prior)
    nonlinear_ratio, skewed_ratio = compute_rmse(model) / compute_rmse(copula)
    assert nonlinear_ratio < 0.5
    assert skewed_ratio < 1.02


def test_no_input_depends_on_the_target_cell(study):
    """The network's inputs for a cell are the same whether the cell is observed or missing."""
    model, state, data, _ = study

    def compute_inputs(data, row, column):
        marginals = LatentPosterior(model, state, data).compute_marginals(leave_one_out=True)
        context = Context(model, state, data, marginals, 1.0)
        return context.gather_inputs(np.array([row]), np.array([column]))

    data = data[:12]
    for row, column in np.argwhere(~np.isnan(data.values[:, 1:]))[:8] + np.array([0, 1]):
        masked_data = data[np.arange(12)]
        masked_data.values[row, column] = np.nan
        observed_inputs = compute_inputs(data, row, column)
        masked_inputs = compute_inputs(masked_data, row, column)
        for actual, expected in zip(observed_inputs, masked_inputs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3)


def test_quantiles_and_means_are_those_of_the_density(study):
    model, state, data, _ = study
    latents = core.infer_latents(model, state, data)
    latents = latents.take(np.flatnonzero(np.isnan(data.values[:, 1:]).all(1))[:3])
    assert latents.weight[:, -1, 1].all()
    grid = np.linspace([-8, -8, 1e-3], 12, 8000)
    means = core.predict(model, state, latents)
    quantiles = core.quantiles(model, state, latents, [0.02, 0.5, 0.9])
    for row in range(3):
        repeated_latents = latents.take(np.full(len(grid), row))
        densities = np.exp(core.log_predictive(model, state, repeated_latents, grid))
        for column in (1, 2):
            grid_values = grid[:, column]
            density = densities[:, column]
            cdf = integrate.cumulative_trapezoid(density, grid_values, initial=0)
            cdf += 1 - cdf[-1]
            actual = np.interp(quantiles[:, row, column], grid_values, cdf)
            np.testing.assert_allclose(actual, [0.02, 0.5, 0.9], atol=2e-3)
            expected_mean = np.trapezoid(grid_values * density, grid_values)
            assert means[row, column] == pytest.approx(expected_mean, abs=0.01)


def test_the_step_function_gives_the_column_mean(study):
    model, state, data, _ = study
    steps, scaled = step_function.fit_step_function(model, state, data.values)
    observed_mask = ~np.isnan(data.values[:, 2])
    regression = stats.linregress(scaled[observed_mask, 2], data.values[observed_mask, 2])
    knots = state.buffers["joint"]["marginal_transforms"]["knots"][2]
    knot_values = compute_mean_knot_values(state)[2]
    z = stats.norm(1.0, 0.5).ppf((np.arange(4000) + 0.5) / 4000)
    normals = network.GaussianMixture(*np.array([1.0, 0.25, 0])[:, None, None])
    scaled_mean = step_function.compute_mean(steps, normals, np.array([2]))[0]
    actual = regression.intercept + regression.slope * scaled_mean
    expected = transforms.decode_latents(model.supports[2], knots, knot_values, z).mean()
    assert actual == pytest.approx(expected, rel=0.01)


def test_a_trajectory_is_the_latent_without_its_noise():
    """With one column and a random intercept, the trajectory is the subject's shrunken mean."""
    rng = np.random.default_rng(0)
    y = (rng.normal(size=300)[SUBJECT] + rng.normal(size=1200)) / np.sqrt(2)
    data = core.dataset(VISIT[:, None] - 1.5, y[:, None], SUBJECT)
    likelihood = core.Likelihood([likelihoods.Gaussian([0])])
    model = core.Joint(likelihood, core.Prior(subject=kernels.Constant()))
    state = core.fit_joint(jax.random.key(0), model, data, most_steps=400)
    mean, variance = LatentPosterior(model, state, data).compute_signal_moments()[..., 0]
    np.testing.assert_allclose(mean, 0.8 * y.reshape(-1, 4).mean(1)[SUBJECT], atol=0.2)
    assert variance.mean() == pytest.approx(0.1, rel=0.2)
