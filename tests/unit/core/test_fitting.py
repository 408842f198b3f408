"""Input validation of the VAE, in float32."""

from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from hlvae_jax import core
from hlvae_jax.core import networks
from tests import studies

KEY = jax.random.key(0)
MODELS = {
    "minibatch": studies.make_mixed_model(core.Minibatch(12, natural_step=0.1)),
    "structured": studies.make_mixed_model(core.Structured()),
    "exact": studies.make_mixed_model(core.Exact()),
    "temporal": studies.make_mixed_model(
        core.Minibatch(12, natural_step=0.1), studies.POPULATION_ONLY_PRIOR
    ),
}
MODEL = MODELS["minibatch"]
OPTIMIZER = optax.adam(1e-2)
GAUSSIAN_MODEL = studies.make_gaussian_model(MODEL.inference)


def simulate_data_and_truth(subject_count=24):
    rng = np.random.default_rng(0)
    return studies.simulate_mixed_data(rng, rng.integers(3, 9, subject_count))


def test_wrong_shapes_raise_descriptive_errors():
    data, _ = simulate_data_and_truth(5)
    with pytest.raises(AssertionError, match="decoder must return"):
        core.init(KEY, replace(MODEL, decoder=networks.MLPDecoder(7)), data)
    with pytest.raises(TypeError, match="encoder must return a pair"):
        core.init(KEY, replace(MODEL, encoder=nn.Dense(2)), data)
    with pytest.raises(AssertionError, match="one column per head column"):
        core.init(KEY, MODEL, replace(data, values=data.values[:, :7]))
    (batch,) = core.Batches(data, None)
    with pytest.raises(AssertionError, match="blocks, slots"):
        core.loss({}, {}, KEY, batch._replace(values=batch.values[0]), model=MODEL)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("exact", "mini-batch"), ("minibatch", "without"), ("structured", "Matérn")],
)
def test_data_above_size_limit_are_rejected_with_remedy(name, remedy):
    data, _ = studies.simulate_mixed_data(np.random.default_rng(0), [6000])
    with pytest.raises(ValueError, match=f"6,000.*{remedy}"):
        core.fit(KEY, MODELS[name], data, epochs=1)


def test_new_data_outside_head_support_are_rejected():
    data, _ = simulate_data_and_truth(5)
    state = core.init(KEY, MODEL, data)
    data.values[2, 4] = 7
    with pytest.raises(ValueError, match=r"Column 4 holds 7\.0 in row 2"):
        core.infer_latents(MODEL, state, data)
