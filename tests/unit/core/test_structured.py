"""The structured posterior, dense and state-space, against a dense reference."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods
from hlvae_jax.core.backend import random
from hlvae_jax.core.data import history, masks
from hlvae_jax.core.gp import basis, conditioning, state_space
from tests import oracles, studies
from tests.studies import ONSET, SICK, TIME

pytestmark = pytest.mark.usefixtures("float64")

MARKOV = (
    kernels.Constant()
    + kernels.Exponential(TIME)
    + kernels.Matern32(TIME) * kernels.Binary(SICK)
    + kernels.Matern52(TIME, 2.0)
    + kernels.Linear(ONSET)
)
SHORT_SERIES = (1, 5, 3)
LONG_SERIES = (1, 25, 3, 11)
CASES = {
    "dense": (MARKOV, SHORT_SERIES),
    "state space": (MARKOV, LONG_SERIES),
    "long squared exponential": (studies.PRIOR.subject, LONG_SERIES),
}
posterior_fn = jax.jit(core.structured_posterior, static_argnums=0)


def make_problem(kernel, visit_counts, seed=0):
    """Return shuffled rows, a third of them without a site, and two at the same time."""
    rng = np.random.default_rng(seed)
    prior = core.Prior(subject=kernel, noise=0.3)
    covariates, subject = studies.sample_covariates(rng, visit_counts)
    covariates[np.flatnonzero(subject == 1)[:2], TIME] = 2.5
    params = studies.perturb_params(rng, prior.init(1))
    row_count = len(covariates)
    root_precision = rng.lognormal(size=row_count) * (rng.random(row_count) < 0.67)
    evidence = core.Evidence(
        rng.normal(size=row_count),
        root_precision,
        rng.normal(size=row_count),
        rng.normal(size=(row_count, 3)) / 2,
    )
    latent = studies.describe_prior(prior, params, 0)
    covariance = oracles.compute_subject_covariance(latent, covariates, subject)
    covariance = covariance + latent["noise"] * np.eye(row_count)
    latent_params = jax.tree.map(lambda leaf: leaf[0], params)
    return (prior, latent_params, covariates, subject), evidence, covariance


def compute_reference_posterior(evidence, covariance):
    site_mean, root_precision, population_mean, root = evidence
    sites = site_mean, root_precision**2
    return oracles.compute_structured_posterior(covariance, *sites, population_mean, root @ root.T)


@given(st.sampled_from(list(CASES.values())), st.integers(0, 10**6))
def test_mean_variance_and_kl_match_reference(case, seed):
    arguments, evidence, covariance = make_problem(*case, seed)
    mean, posterior_covariance, kl = compute_reference_posterior(evidence, covariance)
    actual = posterior_fn(*arguments, evidence)
    np.testing.assert_allclose(actual.mean, mean, atol=1e-9)
    np.testing.assert_allclose(actual.variance, posterior_covariance.diagonal(), atol=1e-9)
    np.testing.assert_allclose(actual.kl, kl, rtol=1e-9)
    row = evidence.root_precision.argmax()
    is_other_row = np.arange(len(mean)) != row
    left_out_evidence = evidence._replace(root_precision=evidence.root_precision * is_other_row)
    mean, posterior_covariance, _ = compute_reference_posterior(left_out_evidence, covariance)
    np.testing.assert_allclose(actual.left_out_mean[row], mean[row], atol=1e-7)
    expected = posterior_covariance[row, row]
    np.testing.assert_allclose(actual.left_out_variance[row], expected, atol=1e-7)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_joint_draws_have_reference_covariance(case, monkeypatch):
    """Draws are linear in their noise, so unit noise vectors give a root of their covariance."""
    arguments, evidence, covariance = make_problem(*case)
    mean, posterior_covariance, _ = compute_reference_posterior(evidence, covariance)
    row_count, rank = evidence.population_root.shape
    unit_vectors = np.eye(2 * row_count + rank)
    monkeypatch.setattr(
        jax.random, "normal", lambda *_: unit_vectors[: 2 * row_count].reshape(2, row_count, -1)
    )
    evidence = evidence._replace(
        population_root=evidence.population_root @ unit_vectors[2 * row_count :]
    )
    draws = jax.jit(lambda: core.structured_draws(jax.random.key(0), *arguments, evidence))()
    root = draws - mean[:, None]
    np.testing.assert_allclose(root @ root.T, posterior_covariance, atol=1e-8)


def test_state_space_gradients_equal_the_dense_ones(monkeypatch):
    (prior, params, *rows), evidence, _ = make_problem(MARKOV, LONG_SERIES)

    def compute_loss(params, evidence):
        posterior = core.structured_posterior(prior, params, *rows, evidence)
        return posterior.kl + (posterior.mean * posterior.variance).sum()

    state_space_gradients = jax.jit(jax.grad(compute_loss, (0, 1)))(params, evidence)
    monkeypatch.setattr(state_space, "has_state_space_form", lambda kernel: False)
    # A new function object makes JAX trace the loss again.
    dense_gradient_fn = jax.grad(lambda *arguments: compute_loss(*arguments), (0, 1))
    dense_gradients = jax.jit(dense_gradient_fn)(params, evidence)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8),
        state_space_gradients,
        dense_gradients,
    )


def test_batched_dense_gradients_match_finite_differences_of_reference():
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(2, 3, 5, 5))
    precision = rng.lognormal(size=(3, 5)) * (rng.random(5) < 0.7)
    inputs = roots @ roots.mT, precision, rng.normal(size=(5, 2))
    weights = rng.normal(size=(5, 3))

    def compute_loss(*inputs):
        batched_fn = jax.vmap(
            jax.vmap(conditioning.condition_on_sites, (0, 0, None)), (0, None, None)
        )
        mean, variance, log_determinant = batched_fn(*inputs)
        return (mean * weights[:, :2]).sum() + (variance @ weights[:, 2] + log_determinant).sum()

    def compute_reference_loss(covariance, precision, residuals):
        factor = np.eye(5) + covariance * precision[:, None]
        posterior = np.linalg.solve(factor, covariance)
        mean = posterior * precision[:, None] @ residuals
        scalar_terms = np.linalg.diagonal(posterior) @ weights[:, 2] + np.linalg.slogdet(factor)[1]
        return (mean * weights[:, :2]).sum() + scalar_terms.sum()

    value, gradients = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2)))(*inputs)
    np.testing.assert_allclose(value, compute_reference_loss(*inputs), rtol=1e-10)
    for index, gradient in enumerate(gradients):
        direction = rng.normal(size=gradient.shape)
        if index == 0:  # The covariance must remain symmetric.
            direction = direction + direction.mT
        high = compute_reference_loss(
            *inputs[:index], inputs[index] + 1e-6 * direction, *inputs[index + 1 :]
        )
        low = compute_reference_loss(
            *inputs[:index], inputs[index] - 1e-6 * direction, *inputs[index + 1 :]
        )
        np.testing.assert_allclose((gradient * direction).sum(), (high - low) / 2e-6, rtol=1e-6)


def test_the_dense_posterior_has_second_derivatives():
    roots = jax.random.normal(jax.random.key(0), (2, 3, 3))

    def compute_loss(log_scale):
        covariance = jnp.exp(log_scale) * roots @ roots.mT
        outputs = jax.vmap(conditioning.condition_on_sites)(
            covariance, roots[:, 0] ** 2, roots[..., 1:]
        )
        return sum(output.sum() for output in outputs)

    gradient_fn = jax.jit(jax.grad(compute_loss))
    for hessian_fn in (jax.hessian(compute_loss), jax.grad(gradient_fn)):
        expected = (gradient_fn(1e-5) - gradient_fn(-1e-5)) / 2e-5
        np.testing.assert_allclose(jax.jit(hessian_fn)(0.0), expected, rtol=1e-6)


def test_user_factor_can_read_any_column_in_basis():
    class Product(kernels.Linear):
        def read(self, covariates):
            return covariates[..., 0] * covariates[..., 1], jnp.ones(covariates.shape[:-1], bool)

    kernel = kernels.Linear(1) + Product(0) + kernels.Linear(0)
    rows = np.array([[2.0, 3.0]])
    features = basis.compute_features(kernel, basis.compute_knots(kernel, rows, 5), rows)
    assert sorted(features[0].tolist()) == [2, 3, 6]


def test_memory_is_linear_in_series_length():
    def measure_temp_bytes(row_count):
        prior = core.Prior(subject=MARKOV)
        column = jnp.zeros(row_count)
        params = jax.tree.map(lambda leaf: leaf[0], prior.init(1))
        evidence = core.Evidence(column, column, column, column[:, None])
        lowered = posterior_fn.lower(
            prior, params, jnp.zeros((row_count, 4)), jnp.zeros(row_count, int), evidence
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes(3000) < 11 * measure_temp_bytes(300)


def test_the_basis_is_exact_at_its_knots_and_close_between_them():
    rng = np.random.default_rng(0)
    kernel = (
        studies.POPULATION_KERNEL
        + kernels.Constant()
        + kernels.Linear(ONSET) * kernels.Matern32(TIME)
    )
    params = studies.perturb_params(rng, kernel.init())
    covariates, _ = studies.sample_covariates(rng, [3] * 20)
    for rows, tolerance in ((np.round(covariates), 1e-7), (covariates, 0.06)):
        knots = basis.compute_knots(kernel, rows, 20)
        unwhiten_fn = jax.jit(basis.unwhiten_weights, static_argnums=0)
        weight_root = unwhiten_fn(kernel, params, knots, np.eye(basis.count_features(knots)))
        root = basis.compute_features(kernel, knots, rows) @ weight_root
        expected = oracles.compute_kernel_matrix(
            studies.describe_kernel(kernel, params), rows, rows
        )
        scale = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
        np.testing.assert_allclose(root @ root.T / scale, expected / scale, atol=tolerance)


def test_optimal_sites_give_exact_gp_posterior_in_linear_gaussian_model():
    slopes = np.array([1.5, -0.7, 0.4])
    noise = 0.25

    class OptimalSiteEncoder(nn.Module):
        def __call__(self, inputs):
            values, observed = jnp.split(inputs, 2, axis=-1)
            precision = (observed * slopes**2).sum(-1, keepdims=True) / noise + 1e-12
            mean = (values * slopes).sum(-1, keepdims=True) / noise / precision
            return mean, jnp.log(1 / precision - 1e-3)  # Inference adds a minimum of 1e-3.

    class LinearDecoder(nn.Module):
        def __call__(self, latents):
            return latents * slopes

    rng = np.random.default_rng(0)
    covariates, subject = studies.sample_covariates(rng, [40, 4, 2])
    values = np.where(
        rng.random((len(covariates), 3)) < 0.5, np.nan, rng.normal(size=(len(covariates), 3))
    )
    head = likelihoods.Gaussian(range(3), min_variance=0)
    prior = core.Prior(subject=MARKOV)
    inference = core.Structured(hide_cells=0, hide_futures=0)
    model = core.Model(
        core.Likelihood([head]), prior, OptimalSiteEncoder(), LinearDecoder(), inference
    )
    data = core.dataset(covariates, values, subject)
    state = core.init(jax.random.key(0), model, data)
    raw_variance = np.full(3, np.log(np.expm1(noise)))
    free_params = {"centre": np.zeros(3), "unit": np.ones(3), "spread": raw_variance}
    state.params["heads"] = [{"bias": np.zeros((1, 3)), "free": free_params}]

    covariance = oracles.compute_signal_covariance(
        studies.describe_prior(prior, prior.init(1), 0), covariates, subject
    )
    covariance += np.eye(len(covariates))
    rows, columns = np.nonzero(~np.isnan(values))
    loading = np.eye(len(covariates))[rows] * slopes[columns, None]
    marginal_covariance = loading @ covariance @ loading.T + noise * np.eye(len(rows))
    gain = covariance @ loading.T @ np.linalg.inv(marginal_covariance)
    latents = core.infer_latents(model, state, data)
    np.testing.assert_allclose(latents.mean[:, 0], gain @ values[rows, columns], atol=1e-8)
    expected = (covariance - gain @ loading @ covariance).diagonal()
    np.testing.assert_allclose(latents.variance[:, 0], expected, atol=1e-8)

    # At the exact posterior the ELBO is the log marginal likelihood.
    (batch,) = core.Batches(data, None)
    loss_fn = jax.vmap(
        lambda key: core.loss(state.params, state.buffers, key, batch, model=model)[0]
    )
    terms = jax.jit(loss_fn)(jax.random.split(jax.random.key(0), 2000))
    log_evidence = stats.multivariate_normal(cov=marginal_covariance).logpdf(values[rows, columns])
    assert -sum(terms.values()).mean() * len(covariates) == pytest.approx(log_evidence, abs=0.5)


def test_latent_variance_includes_uncertainty_of_population_weights():
    rng = np.random.default_rng(0)
    data, _ = studies.simulate_mixed_data(rng, [4, 2, 5])
    data = replace(data, covariates=np.round(data.covariates))
    data.values[data.subject == 1] = np.nan
    model = studies.make_mixed_model(core.Structured())
    state = core.init(jax.random.key(0), model, data)
    state.params["inference"]["weight_log_scale"] *= 0  # q(v) = p(v), so C = K_population
    actual = core.infer_latents(model, state, data)
    observed_mask = ~np.isnan(data.values)
    site_mean, site_variance = model.encode(state.params, data.values, observed_mask)
    latent = studies.describe_prior(model.prior, state.params["prior"], 1)
    subject_covariance = oracles.compute_subject_covariance(latent, data.covariates, data.subject)
    subject_covariance = subject_covariance + np.eye(len(data))
    population = oracles.compute_kernel_matrix(
        latent["population"], data.covariates, data.covariates
    )
    sites = site_mean[:, 1], observed_mask.any(1) / (site_variance[:, 1] + 1e-3)
    mean, posterior_covariance, _ = oracles.compute_structured_posterior(
        subject_covariance, *sites, np.zeros(len(data)), population
    )
    np.testing.assert_allclose(actual.mean[:, 1], mean, atol=1e-7)
    np.testing.assert_allclose(actual.variance[:, 1], posterior_covariance.diagonal(), atol=1e-7)


def test_neighbors_belong_to_same_subject():
    subject = np.array([[0, 0, 0, 0, 1, 1]])
    values = np.array([[3.0, 9, 9, 6, 9, 5]])[..., None]
    time = np.array([[0.0, 1, 2, 3, 0, 4]])
    slots, time_steps = history.find_neighbors(subject, time, values != 9)
    actual = np.where(np.isinf(time_steps), 0, history.gather_slots(values, slots))[:, 0, :, 0]
    assert actual.tolist() == [[0, 3, 3, 3, 0, 0], [6, 6, 6, 0, 5, 0]]
    assert (1 / time_steps[1, 0, :, 0]).tolist() == [1 / 3, 0.5, 1, 0, 0.25, 0]


def test_batch_mask_has_requested_rates_and_masks_contiguous_suffixes():
    subject = np.tile(np.repeat([0, 1], 5), (2000, 1))
    key = jax.random.key(0)
    assert masks.sample_batch_mask(key, subject, 3, 0.2, 0).mean() == pytest.approx(0.2, abs=0.01)
    suffix_masks = (
        np.asarray(masks.sample_batch_mask(key, subject, 1, 0, 0.3)).reshape(-1, 5).astype(int)
    )
    assert suffix_masks[:, -1].mean() == pytest.approx(0.3, abs=0.02)
    assert (np.diff(suffix_masks) >= 0).all()


@pytest.mark.parametrize("parameter", [0.05, 1.0, 29.0, 31.0, 1e6])
def test_samplers_match_scipy_in_float32(parameter):
    key = jax.random.key(0)
    parameters = jnp.full(40_000, parameter, jnp.float32)
    gammas = np.exp(np.asarray(random.sample_log_gamma(random.NoiseSource(key), parameters), float))
    counts = np.asarray(random.sample_poisson(random.NoiseSource(key), parameters))
    for draws, family in ((gammas, stats.gamma), (counts, stats.poisson)):
        quantiles = family(parameter).ppf([0.01, 0.2, 0.5, 0.8, 0.99])
        actual = (draws[:, None] <= quantiles).mean(0)
        expected = family(parameter).cdf(quantiles)
        np.testing.assert_allclose(actual, expected, atol=0.008)


def test_stratified_noise_gives_accurate_tail_quantiles():
    def draw_partition(partition_index):
        return random.sample_log_gamma(
            random.StratifiedNoiseSource(partition_index, 8), jnp.full((128, 1), 6.0)
        )

    draws = np.exp(np.sort(jax.jit(jax.vmap(draw_partition))(jnp.arange(8)).ravel()))
    np.testing.assert_allclose(stats.gamma(6).cdf(draws[[51, 972]]), [0.05, 0.95], atol=0.005)
