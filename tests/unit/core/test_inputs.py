"""Unusual inputs to `core` give a correct result or raise an error."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods, networks, sparse_gp
from hlvae_jax.core.backend import chunks
from hlvae_jax.core.gp import basis

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
SUBJECT, AGE = np.divmod(np.arange(24), 4)
MEAN = RNG.normal(size=(24, 2))
VARIANCE = RNG.uniform(0.5, 1, (24, 2))
SMOOTH = kernels.SquaredExponential(0, 2.5)
PRIOR = core.Prior(SMOOTH + kernels.Linear(0), kernels.Constant() + SMOOTH, amplitude=0.7)
PARAMS = PRIOR.init(2)
MODEL = core.Model(
    core.Likelihood([likelihoods.Gaussian([0, 1])]),
    PRIOR,
    networks.MLPEncoder(2),
    networks.MLPDecoder(2),
    core.Structured(),
)
DATA = core.dataset(AGE[:, None], MEAN, SUBJECT)


def compute_exact_kl(params, age=AGE, subject=SUBJECT):
    return core.exact_kl(PRIOR, params, age[:, None], subject, MEAN, VARIANCE)


def compute_kl_bound(params, age=AGE, subject=SUBJECT):
    points = np.tile(np.arange(4)[:, None], (2, 1, 1)).astype(age.dtype)
    posterior = sparse_gp.standard_posterior(2, 4)
    arrays = age[:, None], subject, MEAN, VARIANCE
    blocks = [array.reshape(6, 4, *array.shape[1:]) for array in arrays]
    return core.kl_bound(PRIOR, params, points, posterior, *blocks)[0]


@pytest.mark.parametrize("kl_fn", [compute_exact_kl, compute_kl_bound])
def test_kl_is_invariant_to_integer_covariates_and_negative_ids(kl_fn):
    value_and_grad_fn = jax.jit(jax.value_and_grad(kl_fn))
    actual = value_and_grad_fn(PARAMS, AGE, SUBJECT - 1)
    expected = value_and_grad_fn(PARAMS, AGE.astype(float), SUBJECT)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)


def test_subject_in_two_blocks_is_rejected():
    with pytest.raises(ValueError, match="Subject 0 has rows in blocks 0 and 1"):
        compute_kl_bound(PARAMS, subject=np.arange(24) % 6)
    assert np.isnan(jax.jit(compute_kl_bound)(PARAMS, AGE, np.arange(24) % 6))


def test_step_uses_optimizer_stored_in_state():
    optimizer = optax.adam(0.3)
    (batch,) = MODEL.inference.batches(MODEL, DATA, 99)
    state = core.init(KEY, MODEL, DATA, optimizer)
    initial_bias = np.array(state.params["heads"][0]["bias"])
    next_state, _ = core.jitted_step(KEY, state, batch, model=MODEL)
    np.testing.assert_allclose(abs(next_state.params["heads"][0]["bias"] - initial_bias), 0.3, 1e-3)


@dataclass(frozen=True)
class Pareto(likelihoods.Head):
    def supports(self, values):
        return values > 3

    def encode(self, params, values):
        return jnp.log(values - 3)[None]

    def log_prob(self, params, outputs, values):
        return outputs[0] - jnp.exp(outputs[0]) * jnp.log(values / 3)

    def expectation(self, params, outputs):
        return outputs[0]

    def sample(self, key, params, outputs):
        return outputs[0]


def test_head_never_receives_value_outside_its_support():
    likelihood = core.Likelihood([Pareto([0])])
    values = np.array([[6.0], [np.nan]])

    def sum_log_probs(outputs):
        return likelihood.log_prob([{"free": {}}], [outputs], values, values == values).sum()

    gradient = jax.grad(sum_log_probs)(np.zeros((1, 2, 1)))
    np.testing.assert_allclose(gradient.ravel(), [1 - np.log(2), 0], 1e-6)


@dataclass(frozen=True)
class Periodic(kernels.Factor):
    def init_factor(self):
        return {"log_period": 0.0}

    def similarity(self, params, a, b):
        return jnp.cos(2 * jnp.pi * (a - b) / jnp.exp(params["log_period"]))


@pytest.mark.parametrize(
    ("kernel", "max_time"),
    [(Periodic(0), 30), (Periodic(0) * SMOOTH, 20), (kernels.SquaredExponential(0, 0.3), 20)],
)
def test_basis_approximates_any_kernel(kernel, max_time):
    knots = basis.compute_knots(kernel, RNG.uniform(0, 20, (2000, 1)), 20)
    rows = np.linspace(0, max_time, 211)[:, None]
    params = kernel.init()
    root = basis.unwhiten_weights(kernel, params, knots, jnp.eye(basis.count_features(knots)))
    features = basis.compute_features(kernel, knots, rows, params) @ root
    assert abs(features @ features.T - kernel.matrix(params, rows, rows)).diagonal().mean() < 0.1


def test_kernel_that_no_basis_approximates_is_rejected():
    with pytest.raises(ValueError, match="varies too fast"):
        basis.compute_knots(kernels.Exponential(0, 1e-4), RNG.uniform(0, 20, (2000, 1)), 20)


def test_map_in_chunks_accepts_empty_arrays():
    arrays = np.arange(5.0), np.zeros((5, 0))
    actual = chunks.map_in_chunks(lambda chunk: 2 * chunk[0], arrays, 0, 0)
    np.testing.assert_array_equal(actual, 2 * arrays[0])
