"""Run by test_devices.py: training on all devices must equal training on one."""

import sys
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods, optimizers
from hlvae_jax.core.copula.residual import train as residual_training
from hlvae_jax.core.copula.sampling import target
from hlvae_jax.core.copula.sampling.fit import Sampler
from hlvae_jax.core.copula.sampling.settings import Settings
from tests import studies

if len(sys.argv) > 1:
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )

KEY = jax.random.key(0)
LEARNING_RATE = 0.1
SGD = optax.sgd(LEARNING_RATE)
# Seven blocks, which do not divide evenly among the devices.
DATA, _ = studies.simulate_mixed_data(np.random.default_rng(0), [6, 6, 6, 6, 6, 4, 3, 2, 3])
DATA = DATA[np.lexsort((DATA.covariates[:, 0], DATA.subject))]


def assert_matches_one_device(train_fn):
    """Compare `train_fn` on all devices and on one, and return the state from all devices.

    After one SGD step, the parameters differ by LEARNING_RATE times the gradients' difference.
    """
    sharded_result = train_fn()
    with jax.default_device(jax.local_devices()[0]):
        single_device_result = train_fn()
    np.testing.assert_allclose(
        sharded_result.training_loss, single_device_result.training_loss, rtol=1e-5
    )
    actual_leaves = jax.tree.leaves(sharded_result.state)
    expected_leaves = jax.tree.leaves(single_device_result.state)
    for actual, expected in zip(actual_leaves, expected_leaves, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * LEARNING_RATE)
    return sharded_result.state


def assert_posterior_matches_one_device():
    """The chains have the same keys, so their draws differ by little more than rounding."""
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(3 * 150), 3)
    latents = rng.normal(size=(150, 1))[subject] + rng.normal(size=(len(subject), 2))
    values = np.c_[latents[:, 0] / 1.4, rng.poisson(np.exp(latents[:, 1] / 2))]
    data = core.dataset(
        visit[:, None] - 1.0, np.where(rng.random(values.shape) < 0.2, np.nan, values), subject
    )
    likelihood = core.Likelihood([likelihoods.Gaussian([0]), likelihoods.Poisson([1])])
    copula = core.Joint(likelihood, core.Prior(kernels.Linear(0), kernels.Constant()))

    sampler = Sampler(KEY, copula, data, Settings(max_step_multiplier=1))
    with mock.patch.object(target, "evaluate_gradients", wraps=target.evaluate_gradients) as spy:
        actual = sampler.run().state
    batch = spy.call_args.args[4]
    shard_shape = batch.features.sharding.shard_shape(batch.features.shape)
    assert shard_shape[0] * jax.device_count() == len(batch.features)
    with jax.default_device(jax.local_devices()[0]):
        expected = Sampler(KEY, copula, data, Settings(max_step_multiplier=1)).run().state

    actual_weights, weights = (state.params["joint"]["weights"] for state in (actual, expected))
    np.testing.assert_array_less(
        abs(actual_weights.mean(0) - weights.mean(0)), 0.1 * weights.std(0)
    )
    np.testing.assert_allclose(actual_weights.std(0), weights.std(0), rtol=0.05)
    for name, traces in expected.buffers["joint"]["traces"].items():
        difference = actual.buffers["joint"]["traces"][name].mean((0, 1)) - traces.mean((0, 1))
        assert (abs(difference) <= 0.3 * traces.std((0, 1))).all(), name


def record_shard_shapes():
    shapes = []

    def record_shape(sharding):
        shapes.append(sharding.shard_shape((8, 6, 8)))

    def step(key, state, batch):
        jax.debug.inspect_array_sharding(batch.values, callback=record_shape)
        return state, core.StepInfo(jnp.nansum(batch.values), {})

    batches = core.Batches(studies.simulate_mixed_data(np.random.default_rng(0), [6] * 8)[0], None)
    stepper = core.Stepper(KEY, core.TrainState((), (), ()), step, batches.rows)
    list(stepper.advance(batches.list_row_indices()))
    return set(shapes)


assert record_shard_shapes() == {(8 // jax.device_count(), 6, 8)}
model = studies.make_mixed_model(core.Structured())
state = assert_matches_one_device(lambda: core.fit(KEY, model, DATA, epochs=1, optimizer=SGD))
assert np.isfinite(core.predict(model, state, core.infer_latents(model, state, DATA))).all()
if jax.process_count() > 1:
    process_data = replace(DATA, covariates=DATA.covariates + jax.process_index())
    with pytest.raises(ValueError, match="processes differ in their data"):
        core.fit(KEY, model, process_data, epochs=1, optimizer=SGD)
else:
    copula = core.Joint(model.likelihood, model.prior)
    initial_state = Sampler(KEY, copula, DATA, Settings()).build_initial_state()
    options = {
        "size": residual_training.NetworkSize(2, 8, 1, 16),
        "epochs": 1,
        "steps_per_epoch": 2,
    }
    averaging = optimizers.with_average(SGD, memory=0)
    assert_matches_one_device(
        lambda: residual_training.train_residual_network(
            KEY, copula, initial_state, DATA, optimizer=averaging, **options
        )
    )
assert_posterior_matches_one_device()
print("equal on", jax.device_count())
