"""The supports of TensorFlow Probability's distributions, and the copula model's draws of one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorflow_probability.substrates.jax import bijectors as tfb
from tensorflow_probability.substrates.jax import distributions as tfd

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods

VALUES = np.array([-200, -20, -1, -0.5, 0, 0.5, 1, 2, 2.5, 3, 11, 501, 1e4])
INTEGER_MASK = VALUES % 1 == 0
PRIOR = core.Prior(kernels.Linear(0), kernels.Constant())
INF = np.inf


def add_zero_inflation(distribution):
    return tfd.Inflated(distribution, inflated_loc_probs=jnp.full(distribution.batch_shape, 0.01))


def stack_logits(h):
    return jnp.stack([h, 0 * h, -h], axis=-1)


INTEGER_CASES = {
    "bernoulli": (lambda h: tfd.Bernoulli(logits=h), 0, 1),
    "probit_bernoulli": (lambda h: tfd.ProbitBernoulli(probits=h), 0, 1),
    "binomial": (lambda h: tfd.Binomial(500.0, logits=h), 0, 500),
    "beta_binomial": (lambda h: tfd.BetaBinomial(10.0, jnp.exp(h), 1.0), 0, 10),
    "poisson": (lambda h: tfd.Poisson(log_rate=h), 0, INF),
    "negative_binomial": (lambda h: tfd.NegativeBinomial(2.5, logits=h), 0, INF),
    "geometric": (lambda h: tfd.Geometric(logits=h), 0, INF),
    "zipf": (lambda h: tfd.Zipf(1 + jnp.exp(h)), 1, INF),
    "ordered_logistic": (lambda h: tfd.OrderedLogistic(jnp.arange(3.0), h), 0, 3),
    "zero_inflated_poisson": (lambda h: add_zero_inflation(tfd.Poisson(log_rate=h)), 0, INF),
    "shifted_poisson": (lambda h: tfb.Shift(1.0)(tfd.Poisson(log_rate=h)), 1, INF),
}
# The last item lists the bounds that belong to the support.
CONTINUOUS_CASES = {
    "gumbel": (lambda h: tfd.Gumbel(h, 1.0), -INF, INF, []),
    "moyal": (lambda h: tfd.Moyal(h, 1.0), -INF, INF, []),
    "student_t": (lambda h: tfd.StudentT(3.0, h, 1.0), -INF, INF, []),
    "exponential": (lambda h: tfd.Exponential(jnp.exp(h)), 0, INF, [0]),
    "weibull": (lambda h: tfd.Weibull(9.0, jnp.exp(h)), 0, INF, []),
    "lognormal": (lambda h: tfd.LogNormal(h, 1.0), 0, INF, []),
    "inverse_gamma": (lambda h: tfd.InverseGamma(2.0, jnp.exp(h)), 0, INF, []),
    "pareto": (lambda h: tfd.Pareto(jnp.exp(h), 3.0), 3, INF, [3]),
    "beta": (lambda h: tfd.Beta(jnp.exp(h), 2.0), 0, 1, []),
    "zero_inflated_gamma": (lambda h: add_zero_inflation(tfd.Gamma(2.0, jnp.exp(h))), 0, INF, [0]),
    "gamma_mixture": (
        lambda h: tfd.MixtureSameFamily(tfd.Categorical(stack_logits(h)), tfd.Gamma([2.0] * 3, 1)),
        0,
        INF,
        [],
    ),
}


def get_copula_support(head):
    return core.Joint(core.Likelihood([head]), PRIOR).supports[0]


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_integer_supports(name):
    distribution, low, high = INTEGER_CASES[name]
    head = likelihoods.TfpHead([0], distribution)
    expected_mask = INTEGER_MASK & (VALUES.clip(low, high) == VALUES)
    np.testing.assert_array_equal(head.supports(VALUES), expected_mask)
    support = get_copula_support(head)
    assert (support.low, support.high, support.is_integer) == (low, high, True)


@pytest.mark.parametrize("name", CONTINUOUS_CASES)
def test_continuous_supports(name):
    distribution, low, high, closed_bounds = CONTINUOUS_CASES[name]
    head = likelihoods.TfpHead([0], distribution)
    expected_mask = ((low < VALUES) & (high > VALUES)) | np.isin(VALUES, closed_bounds)
    np.testing.assert_array_equal(head.supports(VALUES), expected_mask)
    support = get_copula_support(head)
    assert (support.low, support.high) == pytest.approx((low, high), abs=1e-6)
    assert support.atoms == ((0,) if name == "zero_inflated_gamma" else ())
    assert not support.is_integer


def test_categorical_levels_are_unordered():
    head = likelihoods.TfpHead([0], lambda h: tfd.Categorical(stack_logits(h)))
    assert VALUES[head.supports(VALUES)].tolist() == [0, 1, 2]
    assert get_copula_support(head).unordered == 3


def test_copula_model_draws_counts_for_a_poisson_head():
    rng, key = np.random.default_rng(0), jax.random.key(0)
    subject, visit = np.divmod(np.arange(1200), 4)
    counts = rng.poisson(1.0, (len(subject), 1)).astype(float)
    missing_mask = rng.random(counts.shape) < 0.3
    data = core.dataset(visit[:, None] - 1.5, np.where(missing_mask, np.nan, counts), subject)
    head = likelihoods.TfpHead([0], INTEGER_CASES["poisson"][0])
    model = core.Joint(core.Likelihood([head]), PRIOR)
    draws = core.sample(key, model, core.fit_joint(key, model, data), data)[missing_mask]
    assert set(draws) <= set(range(20))
    zero_fraction = np.mean(counts[~missing_mask] == 0)
    standard_error = np.sqrt(0.25 / len(draws) + 0.25 / (~missing_mask).sum())
    assert np.mean(draws == 0) == pytest.approx(zero_fraction, abs=4 * standard_error)
