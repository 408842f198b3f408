"""Several devices and processes, the paths for accelerators, and streaming."""

import os
import re
import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import optax
import pytest

from hlvae_jax import core, datasets
from hlvae_jax.core.backend import devices
from tests import studies
from tests.paths import ROOT

KEY = jax.random.key(0)


def run_processes(device_count, *argument_lists):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # as in conftest.py
    start_fn = partial(
        subprocess.Popen,
        cwd=ROOT,
        env={name: value for name, value in environment.items() if "proxy" not in name.lower()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    processes = [
        start_fn([sys.executable, "-m", "tests.system.core.many_devices", *arguments])
        for arguments in argument_lists
    ]
    try:
        return [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_four_devices_give_the_loss_and_gradients_of_one():
    (output,) = run_processes(4, [])
    assert "equal on 4" in output, output


def test_two_processes_give_the_loss_and_gradients_of_one():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for output in run_processes(1, [address, "0"], [address, "1"]):
        assert "equal on 2" in output, output


def test_streamed_data_give_the_same_fit_as_resident_data(monkeypatch):
    data, _ = studies.simulate_mixed_data(np.random.default_rng(0), [5, 3, 2] * 4)
    model = studies.make_mixed_model(core.Structured())
    fit_fn = partial(core.fit, KEY, model, data, epochs=3, batch_rows=10)
    resident = fit_fn()
    monkeypatch.setattr(devices, "has_device_capacity", lambda arrays: False)
    np.testing.assert_allclose(fit_fn().training_loss, resident.training_loss, rtol=1e-5)


@pytest.mark.parametrize("inference", ["minibatch", "structured"])
def test_the_accelerator_step_lowers_and_agrees_with_the_cpu_step(inference, monkeypatch):
    digits = np.random.default_rng(0).integers(256, size=(3, 28, 28))
    study = datasets.health_mnist(digits, np.array([3, 6, 3]), subjects=(3, 0, 0))
    model = datasets.health_mnist_model(study.categorical, inference)
    optimizer = optax.sgd(1.0)
    state = core.init(KEY, model, study.train, optimizer)
    (batch,) = core.Batches(study.train, None)

    def run_step_for_backend(backend):
        def run_flat_step(*leaves):
            arguments = jax.tree.unflatten(structure, leaves)
            next_state, info = core.step(KEY, *arguments, model=model, optimizer=optimizer)
            changes = jax.tree.map(
                lambda a, b: (a - b).ravel(), next_state.params, arguments[0].params
            )
            return info.loss, jax.numpy.concatenate(jax.tree.leaves(changes))

        leaves, structure = jax.tree.flatten((state, batch))
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: backend)
            jitted = jax.jit(run_flat_step)
            exported = jax.export.export(jitted, platforms=["cuda", "tpu"])(*leaves)
            return exported.mlir_module(), *jitted(*leaves)

    cpu_program, expected_loss, expected = run_step_for_backend("cpu")
    gpu_program, loss, gradient = run_step_for_backend("gpu")
    assert "bf16" not in cpu_program
    products = re.findall(r"stablehlo.dot_general.*", gpu_program)
    assert any("bf16" in line for line in products)
    assert not any("bf16" in line and "HIGHEST" in line for line in products)  # the GP algebra
    np.testing.assert_allclose(loss, expected_loss, rtol=0.01)
    assert np.linalg.norm(gradient - expected) < 0.1 * np.linalg.norm(expected)
