"""Every training step and prediction lowers for CUDA and TPU, at the stated precision."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest

import hlvae_jax as hl
from hlvae_jax import core
from hlvae_jax.core import icdkgp, kernels, likelihoods, networks
from hlvae_jax.core.backend import devices
from hlvae_jax.core.training import loop
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import wrap_frame
from tests.paths import STORED
from tests.unit.core.test_copula_sampler import build_step

KEY = jax.random.key(0)
SUBJECT, VISIT = np.divmod(np.arange(80), 4)
DATA = core.dataset(VISIT[:, None] / 2, np.c_[np.sin(SUBJECT + VISIT), SUBJECT % 7], SUBJECT)
LIKELIHOOD = core.Likelihood([likelihoods.Gaussian([0]), likelihoods.Categorical([1], 7)])
PRIOR = core.Prior(kernels.Matern32(0), kernels.Constant() + kernels.Exponential(0))
TABLE_MODEL = core.RECIPE.model(LIKELIHOOD, PRIOR)


class CallIntercepted(Exception):
    pass


@pytest.fixture
def check_export(monkeypatch):
    def assert_exports(function, *arguments, bfloat16=False):
        leaves, structure = jax.tree.flatten(arguments)

        def call_with_leaves(*leaves):
            return jax.tree.leaves(function(*structure.unflatten(leaves)))

        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            export_fn = jax.export.export(jax.jit(call_with_leaves), platforms=["cuda", "tpu"])
            program = export_fn(*leaves)
        products = re.findall(r"stablehlo.dot_general.*", program.mlir_module())
        assert products
        low_precision_products = [line for line in products if "HIGHEST" not in line]
        if bfloat16:
            low_precision_products = [line for line in low_precision_products if "bf16" not in line]
        assert low_precision_products == []

    return assert_exports


def capture_first_call(monkeypatch, target, name, run_fn):
    """Return the positional arguments with which `run_fn` first calls `target.name`."""
    calls = []

    def record_call(*arguments, **options):
        calls.append(arguments)
        raise CallIntercepted

    with monkeypatch.context() as patch, suppress(CallIntercepted):
        patch.setattr(target, name, record_call)
        run_fn()
    return calls[0]


def compute_predictions(model, state, batch):
    latents = core.infer_latents(model, state, batch)
    draws = None if isinstance(model, core.Refined) else core.sample(KEY, model, state, batch)
    densities = core.log_predictive(model, state, latents, batch.values)
    means = core.predict(model, state, latents)
    medians = core.quantiles(model, state, latents, [0.5])
    return means, medians, densities, draws


@pytest.mark.parametrize(
    "inference", [None, core.Minibatch(9), core.Exact(), core.Independent(2)], ids=repr
)
def test_the_vae_step_and_predictions_export(inference, check_export):
    model = TABLE_MODEL
    if inference:
        prior = core.Prior() if isinstance(inference, core.Independent) else PRIOR
        model = core.Model(
            LIKELIHOOD,
            prior,
            networks.MLPEncoder(2, (11,)),
            networks.MLPDecoder(2, (11,)),
            inference,
        )
    state = core.init(KEY, model, DATA)
    batch = core.as_batch(DATA)
    check_export(partial(core.step, model=model), KEY, state, batch, bfloat16=bool(inference))
    check_export(partial(compute_predictions, model), state, batch, bfloat16=bool(inference))


@pytest.mark.parametrize(
    "name", ["v1-hlvae", "v2-hlvae", "v1-icdkgp", "v2-icdkgp", "v1-icdkgp-paper"]
)
def test_the_predictions_of_stored_models_export(name, check_export):
    schema, model, state = hl.load(STORED / f"{name}.hlvae").fitted
    data = read_panel(schema, wrap_frame(pd.read_csv(STORED / "visits.csv")[:12])).data
    check_export(partial(compute_predictions, model), state, core.as_batch(data))


def test_the_copula_predictions_of_censored_cells_and_their_gradient_export(check_export):
    schema, corrected, state = hl.load(STORED / "v2-hlvae.hlvae").fitted
    model = core.Joint(corrected.likelihood, corrected.prior, corrected.scales)
    data = read_panel(schema, wrap_frame(pd.read_csv(STORED / "visits.csv")[:12])).data
    batch = core.as_batch(replace(data, censored=np.eye(*data.values.shape, dtype=np.int8)))

    def sum_predictions(covariates):
        predictions = compute_predictions(model, state, batch._replace(covariates=covariates))
        return sum(jax.numpy.nansum(prediction) for prediction in predictions)

    check_export(jax.value_and_grad(sum_predictions), batch.covariates)


def test_the_icdkgp_step_exports(check_export, monkeypatch):
    run_fn = partial(icdkgp.fit, KEY, icdkgp.Form(), replace(DATA, values=DATA.values[:, :1]))
    _, state, step, batches = capture_first_call(monkeypatch, loop, "train", run_fn)
    check_export(step, KEY, state, next(batches.shuffled(np.random.default_rng(0))))


def test_the_copula_models_density_and_sampler_export(check_export):
    model = core.Joint(LIKELIHOOD, PRIOR)
    batches = core.Minibatches(model, DATA)
    params, constants = batches.initial_params, batches.constants

    def compute_log_posterior(params, batch):
        log_likelihood = core.log_likelihood(model, params, constants, batch)
        return log_likelihood + core.log_prior(model, params, constants)

    check_export(jax.value_and_grad(compute_log_posterior), params, batches[0])
    step_fn, *arguments = build_step(batches, chain_count=4)
    check_export(step_fn, *arguments)


def test_the_default_device_selects_the_code_path(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not devices.is_cpu_platform()
    for device in ("cpu", jax.devices("cpu")[0]):
        with jax.default_device(device):
            assert devices.select_network_dtype(SimpleNamespace(dtype=np.float32)) == np.float32
