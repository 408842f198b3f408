"""One small VAE through `core.fit`."""

import jax
import numpy as np
import optax
import pytest

from hlvae_jax import core
from tests.unit.core.test_fitting import GAUSSIAN_MODEL, KEY, OPTIMIZER, simulate_data_and_truth


def test_validation_selects_the_best_epoch_and_the_step_compiles_once(caplog):
    data, _ = simulate_data_and_truth()
    train, held_out = data[data.subject < 4], data[data.subject >= 4]
    with jax.log_compiles():
        result = core.fit(
            KEY,
            GAUSSIAN_MODEL,
            train,
            epochs=2000,
            optimizer=OPTIMIZER,
            validation=held_out,
            patience=10,
        )
    assert len(result.training_loss) == result.best_epoch + 10 < 2000
    assert result.best_epoch == np.argmin(result.validation_loss) + 1
    assert caplog.text.count("Compiling jit(_take_steps)") == 1


def test_divergence_raises_an_error_that_names_the_epoch():
    with pytest.raises(core.DivergenceError, match=r"epoch \d+.*learning rate"):
        core.fit(
            KEY, GAUSSIAN_MODEL, simulate_data_and_truth()[0], epochs=50, optimizer=optax.adam(1e3)
        )
