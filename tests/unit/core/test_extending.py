"""Generation of new subjects, and the adapters for TFP distributions and kernels."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats
from tensorflow_probability.substrates import jax as tfp

import hlvae_jax as hl
from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods, networks

KEY = jax.random.key(0)
SGD = optax.sgd(0.01, momentum=0.5)
SUBJECT = np.repeat(np.arange(12), [5, 1, 2] * 4)
TIME = np.arange(32.0) - SUBJECT.searchsorted(SUBJECT)
DATA = core.dataset(TIME[:, None], np.random.default_rng(0).normal(TIME, 0.3)[:, None], SUBJECT)
MODEL = core.Model(
    core.Likelihood([likelihoods.Gaussian([0])]),
    core.Prior(subject=kernels.Constant()),
    networks.MLPEncoder(1, ()),
    networks.MLPDecoder(1, (), depth=None),
    core.Minibatch(n_inducing=1),
)


@pytest.mark.parametrize(
    "inference", [core.Minibatch(2), core.Exact(), core.Structured(), core.Independent(2)], ids=repr
)
def test_new_subjects_have_prior_covariance(inference):
    if isinstance(inference, core.Independent):
        prior = core.Prior(noise=0.5)
        subject_variance = 0
    else:
        prior = core.Prior(subject=kernels.Constant(), noise=0.5)
        subject_variance = 1
    model = replace(MODEL, prior=prior, inference=inference)
    state = core.init(KEY, model, DATA)
    state.params["decoder"]["params"]["Dense_0"]["kernel"] = np.ones((1, 1), np.float32)
    head_params = state.params["heads"][0]["free"]
    head_params |= {"unit": np.ones(1, np.float32), "spread": np.full(1, -20, np.float32)}
    center_variance = 0
    if isinstance(inference, core.Independent):
        center_variance = state.params["inference"]["centres"].var()
    subject, visit = np.divmod(np.arange(6000), 2)
    draws = core.generate(KEY, model, state, visit[:, None], subject).reshape(-1, 2)
    expected = (0.5 + center_variance) * np.eye(2) + subject_variance
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.12)


def test_tfp_head_has_density_support_and_mean_of_its_distribution():
    head = likelihoods.TfpHead([0], lambda a, b: tfp.distributions.Gamma(jnp.exp(a), jnp.exp(b)))
    outputs = jnp.log(jnp.array([3.0, 2.0]))[:, None]
    values = jnp.array([1.3])
    expected = stats.gamma(3, scale=0.5).logpdf(1.3)
    assert head.log_prob({}, outputs, values) == pytest.approx(expected, 1e-5)
    assert head.expectation({}, outputs) == pytest.approx(1.5)
    assert head.supports(np.array([-1.0, 2.0])).tolist() == [False, True]
    exponential = likelihoods.TfpHead([0], lambda a: tfp.distributions.Exponential(jnp.exp(a)))
    assert exponential.supports(np.array([-1.0, 0.0])).tolist() == [False, True]
    bernoulli = likelihoods.TfpHead([0], lambda a: tfp.distributions.Bernoulli(logits=a))
    is_supported = bernoulli.supports(np.array([-1, 0, 0.5, 1, 2]))
    assert is_supported.tolist() == [False, True, False, True, False]
    cauchy = likelihoods.TfpHead([0], lambda a: tfp.distributions.Cauchy(a, 1.0))
    assert cauchy.expectation({}, jnp.ones((1, 1))) == 1
    with pytest.raises(TypeError, match="Name each output"):
        likelihoods.TfpHead([0], tfp.distributions.Poisson)
    frame = pd.DataFrame({"t": range(9), "ill": ["no", "yes", "no"] * 3})
    with pytest.raises(ValueError, match="'ill' has 2 levels"):
        hl.HLVAE(None, "t", custom=hl.Custom(heads={"ill": lambda _: bernoulli})).to_core(frame)

    def build_distribution_without_mean(location):
        normal = tfp.distributions.Normal(location, 0.1)
        return tfp.distributions.TransformedDistribution(normal, tfp.bijectors.Exp())

    head_without_mean = likelihoods.TfpHead([0], build_distribution_without_mean)
    mean = head_without_mean.expectation({}, jnp.zeros((1, 1)))
    assert mean == pytest.approx(1, abs=0.03)


def test_tfp_kernel_matches_builtin_values_and_gradients():
    tfp_kernel = core.TfpFactor(0, tfp.math.psd_kernels.MaternThreeHalves, {"length_scale": 2.0})
    rows = jnp.array([[0.0], [0.0], [1.5], [np.nan]])

    def compute_value_and_gradients(kernel):
        value_and_grad_fn = jax.value_and_grad(
            lambda params: kernel.matrix(params, rows, rows).sum()
        )
        value, (term_gradients,) = jax.jit(value_and_grad_fn)(kernel.init())
        return value, *jax.tree.leaves(term_gradients)

    actual = compute_value_and_gradients(tfp_kernel)
    expected = compute_value_and_gradients(kernels.Matern32(0, 2.0))
    np.testing.assert_allclose(actual, expected, 1e-5)
