"""The whole VAE under each inference, in float32."""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

from hlvae_jax import core
from hlvae_jax.core import metrics
from tests import studies
from tests.unit.core.test_fitting import (
    GAUSSIAN_MODEL,
    KEY,
    MODELS,
    OPTIMIZER,
    simulate_data_and_truth,
)


@pytest.mark.parametrize("name", ["minibatch", "exact", "structured"])
def test_padding_and_missing_cells_change_neither_loss_nor_gradient(name):
    model = MODELS[name]
    data, _ = simulate_data_and_truth(5)
    state = core.init(KEY, model, data)
    batches = core.Batches(data, None)

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def compute_loss(params, batch):
        terms, buffers = core.loss(params, state.buffers, KEY, batch, model=model)
        return sum(terms.values()), buffers

    (rows,) = batches.list_row_indices()
    padded = batches.gather(np.pad(rows, ((0, 2), (0, 0)), constant_values=core.PADDING))
    (value, _), grads = compute_loss(state.params, batches.gather(rows))
    expected = value, grads
    for garbage in (np.nan, np.inf, -7e9):
        batch = padded._replace(
            values=np.where(padded.observed, padded.values, garbage),
            covariates=np.where(padded.subject[..., None] >= 0, padded.covariates, garbage),
        )
        assert_close_fn = partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-4, equal_nan=False)
        (value, _), grads = compute_loss(state.params, batch)
        jax.tree.map(assert_close_fn, (value, grads), expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_imputes_and_forecasts_better_than_the_mean(name):
    model = MODELS[name]
    data, truth = simulate_data_and_truth()
    future_mask = (data.covariates[:, studies.TIME] > 4.5) & (data.subject % 2 == 0)
    data.values[future_mask] = np.nan
    time_order = np.argsort(data.covariates[:, studies.TIME])
    data, truth, future_mask = data[time_order], truth[time_order], future_mask[time_order]
    result = core.fit(KEY, model, data, epochs=300, batch_rows=64, optimizer=OPTIMIZER)
    prediction = core.predict(model, result.state, core.infer_latents(model, result.state, data))
    mean = np.broadcast_to(np.nanmean(data.values, 0), truth.shape)

    def compute_relative_error(cell_mask):
        return metrics.rmse(truth, prediction, cell_mask) / metrics.rmse(truth, mean, cell_mask)

    assert compute_relative_error(np.isnan(data.values) & ~future_mask[:, None]) < 0.7
    # With no subject terms, a forecast has only the population trend.
    max_error = 1 if name == "temporal" else 0.75
    assert compute_relative_error(np.isnan(data.values) & future_mask[:, None]) < max_error
    order = np.random.default_rng(0).permutation(len(data))
    shuffled_latents = core.infer_latents(model, result.state, data[order])
    shuffled_prediction = core.predict(model, result.state, shuffled_latents)
    np.testing.assert_allclose(shuffled_prediction, prediction[order], rtol=1e-3, atol=1e-3)


def test_user_modules_work_and_steps_map_over_an_ensemble():
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            return nn.Dense(3)(inputs), nn.Dense(3)(inputs)

    model = replace(GAUSSIAN_MODEL, encoder=Encoder(), decoder=nn.DenseGeneral((8, 2)))
    data, _ = simulate_data_and_truth(5)
    keys = jax.random.split(KEY)
    (batch,) = core.Batches(data, None)
    states = jax.vmap(lambda key: core.init(key, model, data))(keys)
    step_fn = jax.jit(jax.vmap(partial(core.step, batch=batch, model=model)))
    states, first_info = step_fn(keys, states)
    _, second_info = step_fn(keys, states)
    assert (second_info.loss < first_info.loss).all()
    assert first_info.loss[0] != first_info.loss[1]
