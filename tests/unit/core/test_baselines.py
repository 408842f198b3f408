"""L-VAE, HI-VAE and GP-VAE."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hlvae_jax import core
from hlvae_jax.core import baselines, likelihoods, networks
from tests import oracles, studies

pytestmark = pytest.mark.usefixtures("float64")

KEY = jax.random.key(0)
HLVAE = studies.make_mixed_model(core.Minibatch(6))
DATA, _ = studies.simulate_mixed_data(np.random.default_rng(0), [3, 5, 2, 4])


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.1, 2, 40]))
def test_mixture_kl_matches_reference(seed, center_std):
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, center_std, (5, 3))
    mean, log_variance = rng.normal(size=(2, 4, 3))
    noise = rng.uniform(0.5, 2, 3)
    variance = np.exp(log_variance)
    expected = [
        oracles.compute_mixture_kl(centers, noise, *moments)
        for moments in zip(mean, variance, strict=True)
    ]
    np.testing.assert_allclose(core.mixture_kl(centers, noise, mean, variance), expected, 1e-10)


@pytest.mark.parametrize(("distance", "max_slack"), [(0, 1e-9), (1, 0.3), (10, 1e-9)])
def test_mixture_kl_is_upper_bound_on_true_kl(distance, max_slack):
    grid = np.linspace(-25, 25, 20_001)
    q = stats.norm(distance + 0.3, 0.5)
    prior_density = (stats.norm.pdf(grid, distance) + stats.norm.pdf(grid, -distance)) / 2
    true_kl = np.trapezoid(q.pdf(grid) * (q.logpdf(grid) - np.log(prior_density + 1e-300)), grid)
    centers = np.array([[distance], [-distance]], float)
    bound = core.mixture_kl(centers, np.ones(1), np.array([q.mean()]), np.array([q.var()]))
    assert -1e-9 < bound - true_kl < max_slack


@pytest.mark.parametrize(
    "model",
    [baselines.hi_vae(HLVAE), baselines.gp_vae(HLVAE, studies.TIME_KERNEL)],
    ids=["HI-VAE", "GP-VAE"],
)
def test_baseline_kl_equals_exact_kl_of_its_prior(model):
    state = core.init(KEY, model, DATA)
    (batch,) = model.inference.batches(model, DATA, 99)

    @jax.jit
    def compute_kls(params):
        encoded = model.encode(params, DATA.values, ~np.isnan(DATA.values))
        exact_kl = core.exact_kl(
            model.prior, params["prior"], DATA.covariates, DATA.subject, *encoded
        )
        terms = core.loss(params, state.buffers, KEY, batch, model=model)[0]
        return terms["kl"] * len(DATA), exact_kl

    actual, expected = compute_kls(studies.perturb_params(np.random.default_rng(1), state.params))
    np.testing.assert_allclose(actual, expected, 1e-6)


def test_unobserved_row_has_moments_of_mixture_prior():
    model = baselines.hi_vae(HLVAE, n_components=2)
    state = core.init(KEY, model, DATA)
    state.params["inference"]["centres"] = np.array([[5.0, 1.0], [1.0, 1.0]])
    latents = core.infer_latents(model, state, replace(DATA, values=DATA.values * np.nan))
    np.testing.assert_allclose(latents.mean, 0)
    np.testing.assert_allclose(latents.variance, np.tile([5, 1], (len(DATA), 1)))


def test_l_vae_has_gaussian_heads_and_table_6_widths_and_predicts_levels():
    model = baselines.l_vae(HLVAE)
    state = core.init(KEY, model, DATA)
    assert all(isinstance(head, likelihoods.Gaussian) for head in model.likelihood.heads)
    shapes = [
        leaf.shape
        for part in ("encoder", "decoder")
        for leaf in jax.tree.leaves(state.params[part])
    ]
    assert shapes[1::2] == [(8, 30), (30, 4), (2, 30), (30, 8)]
    latents = core.Latents(np.random.default_rng(0).normal(0, 9, (200, 2)), np.ones((200, 2)))
    predictions = core.predict(model, state, latents)
    predicted_levels = [np.unique(predictions[:, column]).tolist() for column in (4, 5, 7)]
    assert predicted_levels == [[0, 1, 2], [0, 1, 2, 3], [0, 1]]


def test_pixel_levels_are_centers_of_equal_intensity_bins():
    head = likelihoods.Rounded([0], unit_interval=True, levels=5)
    levels = np.arange(5.0)[:, None]
    _, params = head.init(np.ma.array(levels))
    np.testing.assert_allclose(head.encode(params, levels).ravel(), [0.1, 0.3, 0.5, 0.7, 0.9])
    logits = stats.logistic.ppf([0, 0.19, 0.21, 0.59, 0.79, 0.81, 1])[None, :, None]
    assert head.point(head.expectation(params, logits)).ravel().tolist() == [0, 0, 1, 2, 3, 4, 4]


def test_l_vae_networks_preserve_pixel_order_for_any_head():
    def compute_reconstruction(ordinal_columns):
        real_columns = sorted(set(range(16)) - set(ordinal_columns))
        likelihood = core.Likelihood(
            [likelihoods.Gaussian(real_columns), likelihoods.Ordinal(ordinal_columns, 3)]
        )
        encoder = networks.ConvEncoder(2, likelihood.input_columns, (4, 4))
        decoder = networks.ConvDecoder((4, 4))
        model = baselines.l_vae(
            core.Model(likelihood, core.Prior(), encoder, decoder, core.Minibatch())
        )

        @jax.jit
        def reconstruct_image(image):
            order = np.array(model.likelihood.input_columns)
            (mean, _), _ = model.encoder.init_with_output(KEY, image[:, order])
            flat_outputs, _ = model.decoder.init_with_output(KEY, mean)
            return model.likelihood.join_columns(model.likelihood.unflatten_outputs(flat_outputs))

        return reconstruct_image(np.random.default_rng(0).normal(size=(3, 16)))

    np.testing.assert_allclose(compute_reconstruction([1, 2, 9]), compute_reconstruction([]))


def test_invalid_configurations_are_rejected():
    with pytest.raises(ValueError, match=r"not Structured\. Start from"):
        baselines.l_vae(replace(HLVAE, inference=core.Structured()))
    with pytest.raises(ValueError, match="no use for the prior's kernels"):
        core.fit(KEY, replace(HLVAE, inference=core.Independent()), DATA, epochs=1)
    with pytest.raises(ValueError, match="at least one component"):
        baselines.hi_vae(HLVAE, 0)
