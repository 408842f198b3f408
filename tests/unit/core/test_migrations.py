"""States that `core.save` wrote in version 1 of its format open with the latest keys."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import hlvae_jax as hl
from hlvae_jax import core
from hlvae_jax.core.training import archive
from hlvae_jax.table.estimators import storage
from tests.paths import STORED


def write_version_1_state(path, params, buffers, opt_state=()):
    arrays = {"params": params, "buffers": buffers, "optimizer": jax.tree.leaves(opt_state)}
    archive.write_archive(path, ("hlvae_jax.state", 1), {}, arrays)


@pytest.mark.parametrize("file_name", sorted(path.name for path in STORED.glob("*.hlvae")))
def test_old_state_matches_the_migrated_estimator(tmp_path, file_name):
    _, arrays = archive.read_archive(STORED / file_name, storage.FORMAT)
    optimizer = optax.trace(0.9)
    # Momentum that equals the parameters shows whether each leaf follows its renamed key.
    opt_state = optimizer.init(arrays["params"])._replace(trace=arrays["params"])
    write_version_1_state(tmp_path / "state.zip", arrays["params"], arrays["buffers"], opt_state)

    actual = core.load(tmp_path / "state.zip", optimizer)

    expected = hl.load(STORED / file_name).fitted.state
    assert_close = partial(np.testing.assert_allclose, rtol=1e-6)  # `hl.load` casts to float32
    jax.tree.map(assert_close, actual[:2], expected[:2])
    jax.tree.map(assert_close, actual.opt_state.trace, expected.params)


def test_flattened_optimizer_state_follows_the_renamed_parameters(tmp_path):
    _, arrays = archive.read_archive(STORED / "v1-icdkgp-paper.hlvae", storage.FORMAT)
    params = arrays["params"]
    buffers = arrays["buffers"] | {"learning": dict.fromkeys(params, np.ones(()))}
    optimizer = core.optimizers.with_average(core.optimizers.optimizer(0.01), 0.2)
    write_version_1_state(tmp_path / "state.zip", params, buffers, optimizer.init(params))

    state = core.load(tmp_path / "state.zip", optimizer)

    # Before the first step, the average is the parameters themselves.
    assert_close = partial(np.testing.assert_allclose, rtol=1e-6)
    jax.tree.map(assert_close, core.optimizers.averaged(state).params, state.params)
    assert state.buffers["learning"].keys() == state.params.keys()


def test_keys_of_a_custom_model_are_unchanged(tmp_path):
    params, buffers = (
        {"courses": np.ones(2)},
        {"typical_time_step": np.zeros(1), "shares": np.ones(1)},
    )
    write_version_1_state(tmp_path / "state.zip", params, buffers)
    actual = core.load(tmp_path / "state.zip")
    jax.tree.map(np.testing.assert_array_equal, actual[:2], (params, buffers))
