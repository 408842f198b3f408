"""Prediction from unsorted rows, and a fit with a periodic population term."""

from dataclasses import replace

import numpy as np
import optax
import pandas as pd

import hlvae_jax as hl
from hlvae_jax import core
from hlvae_jax.core import likelihoods, networks
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import wrap_frame
from tests.paths import STORED
from tests.unit.core.test_inputs import KEY, MODEL, RNG, SMOOTH, Periodic


def test_the_format_1_ensemble_predicts_rows_in_any_order():
    schema, model, state = hl.load(STORED / "v1-hlvae.hlvae").fitted
    data = read_panel(schema, wrap_frame(pd.read_csv(STORED / "visits.csv")[:24])).data
    assert isinstance(model, core.Refined)

    def predict_means(order):
        latents = core.infer_latents(model, state, data[order])
        return core.predict(model, state, latents)[np.argsort(order)]

    expected = predict_means(np.arange(24))
    np.testing.assert_allclose(predict_means(RNG.permutation(24)), expected, atol=1e-4)


def test_a_periodic_population_term_is_learned():
    time = RNG.uniform(0, 20, (600, 1))
    truth = np.sin(2 * np.pi * time)
    values = np.where(
        np.arange(600)[:, None] < 500, truth + RNG.normal(0, 0.05, truth.shape), np.nan
    )
    prior = core.Prior(SMOOTH + Periodic(0) * SMOOTH, noise=0.05, learn_noise=True)
    model = replace(
        MODEL,
        likelihood=core.Likelihood([likelihoods.Gaussian([0])]),
        prior=prior,
        decoder=networks.MLPDecoder(1),
    )
    data = core.dataset(time, values)
    state = core.fit(KEY, model, data, epochs=600, optimizer=optax.adam(3e-3)).state
    means = core.predict(model, state, core.infer_latents(model, state, data))
    assert np.sqrt(((means - truth)[500:] ** 2).mean()) < 0.15
