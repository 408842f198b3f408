"""The training loop and its checkpoints, with stub step functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from hlvae_jax import core
from hlvae_jax.core.training import checkpoints, steps

BATCHES = core.Batches(core.dataset(np.zeros((2, 1)), np.zeros((2, 1)), [0, 1]), rows=1)


def train_step_counter(loss_fn=lambda step: 1.0, **options):
    """Train a parameter that counts the steps, two per epoch, with the loss `loss_fn(count)`."""

    def step(key, state, batch):
        loss = jnp.float32(loss_fn(state.params))
        info = core.StepInfo(loss, {"kl": loss, "other": 0.0})
        return state._replace(params=state.params + 1), info

    initial_state = core.TrainState(jnp.zeros(()), {}, ())
    return core.training.train(
        jax.random.key(0), initial_state, step, BATCHES, epochs=20, **options
    )


def compute_distance_from_epoch_3(state):
    return abs(float(state.params) - 6)


def test_early_stopping_returns_best_epoch():
    result = train_step_counter(validate=compute_distance_from_epoch_3, patience=2)
    assert (result.best_epoch, result.state.params) == (3, 6)
    assert result.validation_loss == [4, 2, 0, 2, 4]


def test_last_epoch_is_returned_without_validation():
    result = train_step_counter()
    assert (result.best_epoch, result.state.params, len(result.training_loss)) == (20, 40, 20)


def test_non_finite_loss_raises_with_epoch_and_cause():
    with pytest.raises(core.DivergenceError, match=r"epoch 3 \(term: kl\).*learning rate"):
        train_step_counter(lambda step: jnp.where(step == 4, np.nan, 1))
    with pytest.raises(core.DivergenceError, match=r"epoch 1.*cause is the data"):
        train_step_counter(lambda step: np.inf)


def test_finite_loss_explosion_raises_divergence_error():
    with pytest.raises(core.DivergenceError, match=r"rose from 1 to 1e\+06 in epoch 2"):
        train_step_counter(lambda step: jnp.where(step < 2, 1, 1e6))


def test_non_finite_parameters_after_finite_loss_raise_divergence_error():
    def step(key, state, batch):
        return state._replace(params=state.params * jnp.nan), core.StepInfo(1.0, {})

    with pytest.raises(core.DivergenceError, match="parameters stopped being finite in epoch 1"):
        core.training.train(
            jax.random.key(0), core.TrainState(jnp.zeros(()), {}, ()), step, BATCHES, epochs=1
        )


@pytest.mark.parametrize(("interrupt_step", "expected_params"), [(2, 0), (10, 6)])
def test_keyboard_interrupt_returns_best_state(interrupt_step, expected_params):
    def validate_or_interrupt(state):
        if state.params == interrupt_step:
            raise KeyboardInterrupt
        return compute_distance_from_epoch_3(state)

    result = train_step_counter(validate=validate_or_interrupt)
    assert result.interrupted
    assert result.state.params == expected_params


def test_progress_bar_is_off_by_default_without_terminal(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    train_step_counter()
    assert capsys.readouterr() == ("", "")
    train_step_counter(progress=True)
    assert "epoch 20" in capsys.readouterr().err


class RandomBatches:
    """Batches of two shapes, in an order that depends on `rng`."""

    def __len__(self):
        return 7

    def shuffled(self, rng):
        return (rng.random(rng.integers(1, 3), np.float32) for _ in range(len(self)))


def take_chaotic_step(key, state, batch):
    """Take a step whose result depends on every key and batch, and on their order."""
    position = jnp.sin(3 * state.params + batch.sum() + jax.random.normal(key))
    return state._replace(params=position), core.StepInfo(position, {"position": position})


def train_chaotic_model(exit_epoch=None, **options):
    validation_losses = []

    def validate_or_exit(state):
        validation_losses.append(float(state.params))
        if len(validation_losses) == exit_epoch:
            raise SystemExit
        return validation_losses[-1]

    initial_state = core.TrainState(jnp.zeros(()), {}, ())
    options = {
        "epochs": 12,
        "steps_per_epoch": 5,
        "patience": 6,
        "validate": validate_or_exit,
    } | options
    result = core.training.train(
        jax.random.key(0), initial_state, take_chaotic_step, RandomBatches(), **options
    )
    return result, len(validation_losses)


def test_result_is_independent_of_steps_per_call(monkeypatch):
    expected = train_chaotic_model()
    monkeypatch.setattr(steps, "_TARGET_CALL_SECONDS", 0)
    assert train_chaotic_model() == expected
    monkeypatch.setattr(steps, "_MAX_STACK_BYTES", 8)
    assert train_chaotic_model() == expected


@pytest.mark.parametrize("exit_epoch", [1, 2, 3, 6])
def test_terminated_fit_resumes_to_same_result(exit_epoch, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SAVE_INTERVAL_FACTOR", 0)
    expected, epoch_count = train_chaotic_model()
    path = tmp_path / "progress"
    with pytest.raises(SystemExit):
        train_chaotic_model(exit_epoch, checkpoint=path)
    assert train_chaotic_model(checkpoint=path) == (expected, epoch_count - exit_epoch + 1)
    assert train_chaotic_model(checkpoint=path) == (expected, 0)


def test_checkpoint_of_different_fit_or_invalid_file_is_rejected_and_preserved(tmp_path):
    path = tmp_path / "progress"
    train_chaotic_model(checkpoint=path, description=np.ones(3))
    checkpoint_bytes = path.read_bytes()
    with pytest.raises(ValueError, match=r"progress is the checkpoint of a fit with other data"):
        train_chaotic_model(checkpoint=path, description=np.zeros(3))
    assert path.read_bytes() == checkpoint_bytes
    for content in (checkpoint_bytes[:-40], b"", b"id,month\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"progress is not a complete checkpoint.*Delete"):
            train_chaotic_model(checkpoint=path)
        assert path.read_bytes() == content


def test_an_npz_checkpoint_or_a_saved_state_is_rejected_and_preserved(tmp_path):
    np.savez(tmp_path / "old.npz", np.zeros(()), fingerprint="0" * 64)
    core.save(tmp_path / "state.zip", core.TrainState({"weight": np.ones(2)}, {}, ()))
    for path in tmp_path.iterdir():
        content = path.read_bytes()
        with pytest.raises(ValueError, match=r"not a complete checkpoint.*another version.*Delete"):
            train_chaotic_model(checkpoint=path)
        assert path.read_bytes() == content


def test_load_rejects_a_checkpoint(tmp_path):
    train_chaotic_model(checkpoint=tmp_path / "progress")
    with pytest.raises(ValueError, match=r"its format is 'hlvae_jax\.checkpoint'"):
        core.load(tmp_path / "progress")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, np.complex64, np.uint8, bool])
def test_a_checkpoint_preserves_dtypes_and_shapes(dtype, tmp_path):
    matrix = np.arange(6).reshape(2, 3).astype(dtype)
    expected = [matrix, matrix.T, matrix[:, ::2], matrix[:0], jnp.asarray(matrix)[1, 1]]
    checkpoint = checkpoints.Checkpoint(tmp_path / "progress", "fingerprint", is_writer=True)
    checkpoint.save(expected, force=True)
    for actual, leaf in zip(checkpoint.load(expected), expected, strict=True):
        np.testing.assert_array_equal(actual, np.asarray(leaf), strict=True)


def train_with_optimizer(optimizer, link_fn=jnp.sin, **options):
    def compute_loss(params, buffers, key, batch):
        return {"loss": link_fn(params * batch.sum()).sum()}, buffers

    initial_state = core.TrainState(jnp.ones(2), {}, optimizer.init(jnp.ones(2)))
    step_fn = partial(steps.step, loss_fn=compute_loss, optimizer=optimizer)
    return core.training.train(
        jax.random.key(0), initial_state, step_fn, RandomBatches(), epochs=2, **options
    )


def test_checkpoint_detects_changed_code_and_injected_hyperparameters(tmp_path):
    sgd = optax.inject_hyperparams(optax.sgd)
    path = tmp_path / "progress"
    train_with_optimizer(sgd(0.1), checkpoint=path)
    for changed_arguments in ([sgd(0.2)], [sgd(0.1), jnp.cos]):
        with pytest.raises(ValueError, match="other data, settings or code"):
            train_with_optimizer(*changed_arguments, checkpoint=path)
    with pytest.raises(ValueError, match=r"cannot be written in .*progress.*Choose a directory"):
        core.fit(jax.random.key(0), None, None, epochs=1, checkpoint=path / "within a file")


def test_checkpoint_restores_prng_keys_and_bfloat16(tmp_path):
    optimizer = optax.chain(
        optax.add_noise(0.1, 0.5, key=0), optax.adam(0.1, mu_dtype=jnp.bfloat16)
    )
    original = train_with_optimizer(optimizer, checkpoint=tmp_path / "progress").state
    restored = train_with_optimizer(optimizer, checkpoint=tmp_path / "progress").state
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), original, restored)
    )


def test_float32_parameters_remain_float32_in_x64_mode():
    optimizer = core.optimizers.with_average(optax.sgd(0.1), memory=0)
    with jax.enable_x64(True):
        params = jnp.ones(2, "float32")
        step_fn = partial(
            steps.step, loss_fn=lambda x, *_: ({"loss": x.sum()}, {}), optimizer=optimizer
        )
        initial_state = core.TrainState(params, {}, optimizer.init(params))
        state = core.training.train(
            jax.random.key(0), initial_state, step_fn, BATCHES, epochs=1
        ).state
        average = jax.jit(core.optimizers.averaged)(state).params
    assert average.dtype == np.float32
    np.testing.assert_allclose(average, 0.9, rtol=1e-6)
