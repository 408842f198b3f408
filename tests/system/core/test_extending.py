"""Fits with custom networks, kernels, losses and callbacks."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from tensorflow_probability.substrates import jax as tfp

import hlvae_jax as hl
from hlvae_jax import core
from tests.unit.core.test_extending import DATA, KEY, MODEL, SGD

BATCH = core.as_batch(DATA)


class LinenEncoder(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, momentum=0.0)(x + 5)
        return jnp.split(nn.Dense(2)(nn.Dropout(0.5, deterministic=not train)(x)), 2, -1)


class NnxEncoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(1, momentum=0.0, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.dense = nnx.Linear(1, 2, rngs=rngs)

    def __call__(self, x):
        return jnp.split(self.dense(self.dropout(self.norm(x + 5))), 2, -1)


@pytest.mark.parametrize("network", [LinenEncoder, NnxEncoder])
def test_dropout_and_batch_statistics_apply_only_in_training_and_ignore_padding(network, tmp_path):
    model = replace(MODEL, encoder=network())
    state = core.init(KEY, model, DATA, SGD)
    step_fn = jax.jit(core.step, static_argnames="model")
    next_state, first_info = step_fn(jax.random.key(1), state, BATCH, model=model)
    _, second_info = step_fn(jax.random.key(2), state, BATCH, model=model)
    assert first_info.terms["kl"] != second_info.terms["kl"]  # dropout is the KL's only noise
    mean, variance = jax.tree.leaves(next_state.buffers["networks"])
    np.testing.assert_allclose([mean[0], variance[0]], [5, 1], atol=0.1)  # padding would give 0.5

    core.save(tmp_path / "state", next_state)
    loaded = core.load(tmp_path / "state", SGD)
    expected = step_fn(KEY, next_state, BATCH, model=model)[0].params
    actual = step_fn(KEY, loaded, BATCH, model=model)[0].params
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    means = core.infer_latents(model, loaded, DATA).mean
    np.testing.assert_allclose(
        core.infer_latents(model, next_state, DATA[:5]).mean, means[:5], 1e-5
    )
    stale_state = next_state._replace(buffers=state.buffers)
    stale_means = core.infer_latents(model, stale_state, DATA).mean
    assert abs(stale_means - means).min() > 0.1
    with pytest.raises(ValueError, match="not trained with this optimizer"):
        core.load(tmp_path / "state", optax.adam(0.1))
    with pytest.raises(ValueError, match=r"its format is 'hlvae_jax\.state'"):
        hl.load(tmp_path / "state")
    with pytest.raises(TypeError, match="Use lists"):
        core.save(tmp_path / "state", next_state._replace(params=(np.ones(2), np.ones(2))))


def test_exact_inference_stores_encodings_without_dropout_under_final_statistics():
    model = replace(MODEL, encoder=LinenEncoder(), inference=core.Exact())
    _, state, _ = core.Recipe(max_epochs=1).fit(KEY, model, DATA)
    mean, _ = model.encode(model.variables(*state[:2]), DATA.values, DATA.values == DATA.values)
    np.testing.assert_allclose(state.buffers["mean"], mean, atol=1e-5)
    np.testing.assert_allclose(state.buffers["covariates"], DATA.covariates, atol=1e-5)
    np.testing.assert_array_equal(state.buffers["subject"], DATA.subject)


def test_a_schedule_weights_the_kl_and_an_epoch_callback_can_stop_training():
    infos = []

    def record_epoch(epoch, state, info):
        infos.append(info)
        return epoch == 3 or "what a log file returns"

    def compute_penalty(params, key, batch, latents):
        return {"penalty": (params["extra"]["params"]["w"] - 1) ** 2}

    extra = {"extra_loss": compute_penalty, "extra_variables": {"params": {"w": 0.0}}}
    options = {
        "optimizer": optax.sgd(0.01),
        "kl_weight": lambda step: step / 4,
        "on_epoch": record_epoch,
    }
    result = core.fit(KEY, MODEL, DATA, epochs=9, validation=DATA, **extra, **options)
    np.testing.assert_allclose(
        result.training_loss, [sum(info.terms.values()) for info in infos], 1e-5
    )
    weights = [1 + info.terms["kl_reweighting"] / info.terms["kl"] for info in infos]
    np.testing.assert_allclose(weights, [0, 0.25, 0.5], atol=1e-5)
    np.testing.assert_allclose(
        [info.terms["penalty"] for info in infos], 0.98 ** np.r_[0, 2, 4], 1e-5
    )


@pytest.mark.parametrize("network", [False, True], ids=["a kernel", "and a network"])
def test_a_model_with_custom_components_is_fitted_saved_and_simulated(
    network, tmp_path, monkeypatch
):
    monkeypatch.setattr(core, "RECIPE", core.Recipe(paper_epochs=16))
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(160), 4)
    dose = rng.uniform(-2, 2, 160)
    frame = pd.DataFrame(
        {"id": subject, "t": visit, "dose": dose, "y": np.cos(dose) + rng.normal(0, 0.1, 160)}
    )

    def build_wide_factor(column):
        return core.TfpFactor(
            column, tfp.math.psd_kernels.ExponentiatedQuadratic, {"length_scale": 1}
        )

    decoder = nnx.Linear(5, 2, rngs=nnx.Rngs(0)) if network else None
    custom = hl.Custom(kernels={"wide": build_wide_factor}, decoder=decoder)
    estimator = hl.HLVAE("id", "t", formula="ca(id) + wide(dose)", custom=custom)
    estimator.fit(frame).save(tmp_path / "m")
    model = hl.load(tmp_path / "m", custom=custom)
    assert isinstance(model.fitted.model, core.Model if network else core.Joint)
    generated = model.generate(frame.drop(columns="y"))
    assert 0.05 < (generated["y"] - np.cos(dose)).std() < 0.25
    vae, state, data, row_indices, schema = model.to_core(frame[::-1])
    np.testing.assert_allclose(
        schema["y"].from_model(data.values[row_indices, 0]), frame["y"][::-1], atol=1e-5
    )
    assert vae.prior.population.factors == (build_wide_factor(1),)
    assert (state is not None) == network
    if not network:
        assert "encoder" in model.set_params(max_epochs=1).to_core(frame, train=True).state.params
