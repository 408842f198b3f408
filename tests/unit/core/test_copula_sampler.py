"""The parts of the copula model's sampler that need no fit."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods
from hlvae_jax.core.copula.latent import batched
from hlvae_jax.core.copula.sampling import chains, langevin, weights
from hlvae_jax.core.copula.sampling.position import Position, to_params, to_position
from hlvae_jax.core.copula.sampling.settings import Dynamics

SEEDS = st.integers(0, 10**6)
MODEL = core.Joint(
    core.Likelihood([likelihoods.Gaussian([0]), likelihoods.Poisson([1])]),
    core.Prior(kernels.Linear(0), kernels.Constant()),
)


def make_data(visit_counts):
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(len(visit_counts)), visit_counts)
    time = rng.normal(size=(len(subject), 1))
    values = np.c_[rng.normal(size=len(subject)), rng.poisson(2, len(subject))]
    return core.dataset(time, values, subject)


def make_metric(position, scale=1.0):
    def make_roots(matrix):
        row_count, width = matrix.shape
        return np.tile(scale * np.eye(width, dtype=np.float32), (row_count, 1, 1))

    mixing = np.eye(len(position.weights), dtype=np.float32)
    return langevin.Metric(Position(*map(make_roots, position)), mixing)


def repeat_chains(arrays, chain_count):
    return jax.tree.map(lambda leaf: np.float32([leaf] * chain_count), arrays)


def build_step(batches, chain_count):
    """Return `step` on the first minibatch, and its arguments: keys, state and sites."""
    position = to_position(batches.initial_params)
    batch = batches[0]
    offset = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), position)

    def step_fn(keys, state, sites):
        return langevin.step(
            keys,
            state,
            batch,
            sites,
            langevin.ControlVariate(offset, np.float32(len(batches))),
            model=batches.model,
            constants=batches.constants,
            metric=make_metric(position, 0.1),
            dynamics=Dynamics(),
        )

    keys = jax.random.split(jax.random.key(0), chain_count)
    sites = batched.initialize_sites(batch.block.interval_bounds)
    position_of_chains, sites = repeat_chains((position, sites), chain_count)
    return step_fn, keys, langevin.init(position_of_chains), sites


def test_scanned_vmapped_steps_equal_single_steps_of_each_chain():
    step_fn, keys, state, sites = build_step(core.Minibatches(MODEL, make_data([3] * 8)), 2)

    def scan_step(carry, _):
        state, info = step_fn(keys, *carry)
        return (state, info.sites), None

    (actual, _), _ = jax.jit(partial(jax.lax.scan, scan_step, length=3))((state, sites))
    expected, sites = jax.tree.map(lambda leaf: leaf[1:], (state, sites))
    for _ in range(3):
        expected, info = step_fn(keys[1:], expected, sites)
        sites = info.sites
    for actual_leaf, expected_leaf in zip(actual.position, expected.position, strict=True):
        np.testing.assert_allclose(actual_leaf[1:], expected_leaf, atol=1e-4)
        assert abs(actual_leaf[0] - actual_leaf[1]).mean() > 0.01


@pytest.mark.parametrize("noise_std", [0.0, 1.0, 3.0])
def test_chains_sample_a_normal_target_despite_gradient_noise(noise_std):
    """Without the thermostat, the standard deviation would be up to 1.5 times too large."""
    std = Position(np.float32([[0.1, 1, 5]]), np.float32([[0.3, 2]]))
    zeros = jax.tree.map(np.zeros_like, std)
    keys = jax.random.split(jax.random.key(0), 64)
    control_variate = langevin.ControlVariate(zeros, np.float32(1))

    def scan_step(state, key):
        gradient = jax.tree.map(lambda x, s: -x / s**2, state.position, std)
        noise = jax.tree.map(
            lambda x, s, k: noise_std / s * jax.random.normal(k, x.shape),
            state.position,
            std,
            Position(*jax.random.split(key)),
        )
        inputs = keys, state, noise, gradient, control_variate, make_metric(std)
        state, _ = langevin._advance_chains(Dynamics(), *inputs)
        return state, state.position

    state = langevin.init(repeat_chains(zeros, len(keys)))
    _, positions = jax.lax.scan(scan_step, state, jax.random.split(jax.random.key(1), 1000))
    for draws, expected in zip(positions, std, strict=True):
        np.testing.assert_allclose(draws[200:].std((0, 1)), expected, rtol=0.06)


def test_position_round_trips_with_leading_axes():
    params = core.Minibatches(MODEL, make_data([3] * 8)).initial_params
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), params)
    actual = to_params(repeat_chains(to_position(params), 2), params)
    jax.tree.map(np.testing.assert_array_equal, actual, repeat_chains(params, 2))


@pytest.mark.parametrize("shard_count", [1, 3])
def test_minibatches_count_every_row_once(shard_count):
    """Rows of a long series are in several windows, whose signs sum to 1."""
    data = make_data([*[4] * 30_000, 70, 200])
    batches = core.Minibatches(MODEL, data, shard_count)
    signs = np.array([batch.window_sign for batch in batches])
    times = np.array([batch.block.covariates[..., 0] for batch in batches], float)
    assert signs.shape[1] % shard_count == 0
    assert signs.sum() == len(data)
    assert (signs * times).sum() == pytest.approx(data.covariates.sum(dtype=float))


@given(SEEDS, st.integers(1, 4), st.integers(1, 8))
def test_matched_noise_has_each_latents_exact_covariance(seed, latent_count, feature_count):
    rng = np.random.default_rng(seed)
    size = latent_count * feature_count
    root = np.triu(rng.normal(0, 0.3, (size, size)), 1) + np.eye(size)
    noise = weights.sample_matched_noise(rng, root, latent_count, 4000).reshape(size, -1)
    actual, expected = noise @ noise.T / 4000, root @ root.T
    latent_indices = np.arange(size) // feature_count
    block_mask = latent_indices[:, None] == latent_indices
    np.testing.assert_allclose(actual[block_mask], expected[block_mask], atol=1e-9)
    std = np.sqrt(expected.diagonal())
    assert (abs(actual - expected) < 0.09 * std * std[:, None]).all()


@given(st.integers(20, 5000), st.integers(0, 5000), st.sampled_from([8, 16, 128]))
def test_a_longer_run_needs_no_step_that_a_shorter_one_omits(step_count, extra_count, min_count):
    short_steps = chains._select_steps(step_count, min_count)
    long_steps = chains._select_steps(step_count + extra_count, min_count)
    assert {step for step in long_steps if step <= step_count} <= set(short_steps)
    assert min(min_count, 0.8 * step_count) <= len(short_steps) <= 2 * min_count + 1


def test_an_extra_term_must_be_a_covariance_term():
    with pytest.raises(TypeError, match="not a CovarianceTerm"):
        core.Joint(MODEL.likelihood, MODEL.prior, extra_terms=MODEL.terms[:1])


@pytest.mark.parametrize("is_float64", [False, True])
def test_log_likelihood_takes_host_arrays_and_closed_over_constants(is_float64):
    batches = core.Minibatches(MODEL, make_data([3] * 8))
    likelihood_fn = partial(
        core.log_likelihood, MODEL, constants=batches.constants, batch=batches[0]
    )
    with jax.enable_x64(is_float64):
        actual = jax.jit(likelihood_fn)(batches.initial_params)
        assert actual.dtype == (np.float64 if is_float64 else np.float32)
        assert likelihood_fn(batches.initial_params) == pytest.approx(float(actual), rel=1e-4)
