"""The sampler of the copula model, against known posteriors."""

from dataclasses import dataclass
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods
from hlvae_jax.core.copula import diagnostics, minibatches
from hlvae_jax.core.copula.latent.covariance import Covariance
from hlvae_jax.core.copula.latent.terms import CovarianceTerm, Parameter
from hlvae_jax.core.copula.sampling.fit import Sampler
from hlvae_jax.core.copula.sampling.settings import Settings
from tests.unit.core.test_copula import PRIOR


def test_draws_of_independent_rows_have_the_exact_posterior_predictive():
    """With flat priors, the missing values' mean has the variance s² (1 / n + 1 / m)."""
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(size=80), np.full(400, np.nan)][:, None]
    model = core.Joint(core.Likelihood([likelihoods.Gaussian([0])]), core.Prior())
    data = core.dataset(np.zeros((480, 1)), values)
    key = jax.random.key(0)
    state = core.fit_joint(key, model, data)
    draws = np.array(list(islice(core.samples(model, state, data, key), 128)))
    means = draws[:, 80:].mean(1)
    observed_std = values[:80].std(ddof=1)
    assert means.mean() == pytest.approx(values[:80].mean(), abs=0.02)
    assert means.std() == pytest.approx(observed_std * np.sqrt(1 / 80 + 1 / 400), rel=0.25)
    stds = draws[:, 80:].std(1)
    assert stds.std() == pytest.approx(observed_std * np.sqrt(1 / 160 + 1 / 800), rel=0.3)


def test_time_invariant_labels_are_drawn_constant_and_at_their_rates():
    """Many correlated sites must not make the weights diverge."""
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(4500), 15)
    truth = rng.choice(5, 300, p=[0.5, 0.3, 0.1, 0.07, 0.03])[subject, None].astype(float)
    values = np.where(rng.random(truth.shape) < 0.2, np.nan, truth)
    values[subject >= 250] = np.nan
    model = core.Joint(core.Likelihood([likelihoods.Categorical([0], 5)]), PRIOR)
    data = core.dataset(visit[:, None] / 4 - 2, values, subject)
    key = jax.random.key(0)
    state = core.fit_joint(key, model, data)
    assert (core.sample(key, model, state, data) == truth)[subject < 250].mean() > 0.985
    (probabilities,) = core.expectations(model, state, core.infer_latents(model, state, data))
    rates = np.bincount(truth[subject < 250, 0].astype(int)) / (subject < 250).sum()
    np.testing.assert_allclose(probabilities[:, subject >= 250, 0].mean(1), rates, atol=0.05)


@dataclass(frozen=True)
class RandomSlope(CovarianceTerm):
    """Each subject has its own slope on covariate 1, in a factor that the latents share."""

    def init(self, summary):
        return {"slope_loadings": Parameter(np.full((len(summary.cell_counts), 1), 0.1), 0, 2)}

    def compute_covariance(self, params, covariates, subject):
        loadings = params["slope_loadings"]
        shared = (subject[:, None] == subject) + 1e-3 * jnp.eye(len(subject))
        zeros = jnp.zeros((len(loadings), *shared.shape))
        return Covariance(zeros, zeros[:, 0, 0], shared[None], loadings, covariates.T[1:2], (0,))

    def count_processes(self, params):
        return 1

    def sample(self, params, covariates, subject, white_noise):
        first_slots = (subject[:, None] == subject).argmax(1)
        return white_noise[0, first_slots] * covariates[:, 1:2] * params["slope_loadings"].T


def test_a_new_covariance_term_is_sampled_and_used_in_draws():
    """The default terms alone give less than half of the slopes' variance."""
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(2400), 6)
    dose = rng.normal(size=len(subject))
    values = 0.8 * rng.normal(size=400)[subject] * dose + 0.5 * rng.normal(size=len(subject))
    values = np.where((subject < 200) | (visit < 1), values, np.nan)[:, None]
    prior = core.Prior(kernels.Linear(1), kernels.Constant())
    likelihood = core.Likelihood([likelihoods.Gaussian([0])])
    model = core.Joint(likelihood, prior, extra_terms=(RandomSlope(),))
    data = core.dataset(np.c_[visit / 2 - 1.25, dose], values, subject)
    key = jax.random.key(0)
    state = core.fit_joint(key, model, data)

    def estimate_slope_variance(values):
        products = (values[:, 0] * dose).reshape(-1, 6)
        squares = (dose**2).reshape(-1, 6)
        pair_sums = [(x.sum(1) ** 2 - (x**2).sum(1)).sum() for x in (products, squares)]
        return pair_sums[0] / pair_sums[1]

    draws = islice(core.samples(model, state, data, key), 20)
    assert np.mean([estimate_slope_variance(x) for x in draws]) == pytest.approx(0.64, abs=0.12)


def fit_contrast(values, group, **settings):
    """Return the draws of each column's difference between the groups of independent rows."""
    likelihood = core.Likelihood([likelihoods.Gaussian(range(values.shape[1]))])
    model = core.Joint(likelihood, core.Prior(kernels.Categorical(1)))
    data = core.dataset(np.c_[0 * group, group], values)
    state = Sampler(jax.random.key(0), model, data, Settings(**settings)).run().state
    mean_function = model.build_mean_function(state)
    contrasts = []
    for column in range(values.shape[1]):
        mean_fn = mean_function.select_column(column).compute_marginal_mean
        contrasts.append(mean_fn(np.float32([[0, 1]])) - mean_fn(np.float32([[0, 0]])))
    return np.hstack(contrasts), state.buffers["joint"]


def assert_matches_exact_contrast(draws, values, group):
    treated, control = values[group == 1], values[group == 0]
    standard_error = control.std(0) * np.sqrt(1 / len(treated) + 1 / len(control))
    assert (abs(draws.mean(0) - treated.mean(0) + control.mean(0)) < 0.2 * standard_error).all()
    np.testing.assert_allclose(draws.std(0), standard_error, rtol=0.1)


def test_a_rare_group_in_a_large_table_has_the_exact_posterior():
    """Most minibatches have none of its rows."""
    rng = np.random.default_rng(0)
    group = np.float32(np.arange(120_000) < 40)
    values = rng.normal(size=(len(group), 2)) @ [[1, 0.6], [0, 0.8]] + 0.5 * group[:, None]
    draws, _ = fit_contrast(values, group)
    assert_matches_exact_contrast(draws, values, group)


def test_nearly_equal_columns_have_the_exact_posterior():
    rng = np.random.default_rng(0)
    group = np.float32(np.arange(2000) % 2)
    values = rng.normal(size=(len(group), 1)) + 0.05 * rng.normal(size=(len(group), 2))
    draws, _ = fit_contrast(values, group)
    assert_matches_exact_contrast(draws, values, group)
    assert np.corrcoef(draws.T)[0, 1] > 0.99


def test_chains_run_on_until_they_converge_or_reach_the_limit(monkeypatch):
    rng = np.random.default_rng(0)
    group = np.float32(np.arange(2000) % 2)
    values = rng.normal(size=(len(group), 2))
    verdicts = iter([True, True, False])
    monkeypatch.setattr(diagnostics, "find_unconverged", lambda _: np.array(next(verdicts, True)))
    _, buffers = fit_contrast(values, group, max_step_multiplier=1)
    assert buffers["status"] == diagnostics.Status.CONVERGED
    assert buffers["traces"]["mean"].shape[:2] == (4, 200)  # four fifths of 160 × 1.25²
    _, buffers = fit_contrast(values, group, max_steps=300)
    assert buffers["status"] == diagnostics.Status.TRUNCATED
    _, buffers = fit_contrast(values, group, chain_count=1)
    assert buffers["status"] == diagnostics.Status.NOT_CONVERGED


def test_a_binary_mean_is_unbiased_with_more_minibatches_than_steps(monkeypatch):
    """Sites that have not converged would move it by 4 posterior standard deviations."""
    monkeypatch.setattr(minibatches, "_CPU_BATCH_COST", 100)
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(60_000), 5)
    latents = 0.9 + 0.8**0.5 * rng.normal(size=12_000)[subject] + 0.2**0.5 * rng.normal(size=60_000)
    values = np.float32(latents > 0)[:, None]
    likelihood = core.Likelihood([likelihoods.Categorical([0], 2)])
    model = core.Joint(likelihood, core.Prior(kernels.Linear(0), kernels.Constant()))
    data = core.dataset(visit[:, None] / 2 - 1, values, subject)
    state = Sampler(jax.random.key(0), model, data, Settings(initial_batches=60)).run().state
    column_mean = model.build_mean_function(state).select_column(0)
    draws = column_mean.compute_marginal_mean(data.covariates[:5])[:, 1]
    standard_error = values.reshape(-1, 5).mean(1).std() / 12_000**0.5
    assert abs(draws.mean() - values.mean()) < standard_error
    assert draws.std() == pytest.approx(standard_error, rel=0.15)
