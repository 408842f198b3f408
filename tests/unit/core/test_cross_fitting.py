"""The cross-fitted trainer, on members that each estimate one mean."""

import jax
import numpy as np
import optax

from hlvae_jax.core.training import cross_fitting, optimizers


def compute_member_losses(params, buffers, batch):
    return (params[:, None] - batch.data) ** 2


def compute_validation_losses(params, buffers, batch):
    losses = compute_member_losses(params, buffers, batch)
    return cross_fitting.select_out_of_fold(losses, batch.fold)


def test_each_member_ignores_its_fold_and_padding():
    values = np.array([1, 2, 6, 1000], np.float32)
    fold = np.array([0, 1, 2, cross_fitting.NO_FOLD], np.int32)
    examples = cross_fitting.Examples(lambda indices, rng: values[indices], fold, batch_size=4)
    result = cross_fitting.train_ensemble(
        jax.random.key(0),
        cross_fitting.Objective(compute_member_losses, compute_validation_losses),
        np.zeros(3, np.float32),
        {},
        examples,
        np.arange(4),
        optimizers.with_average(optax.sgd(0.5), 0),
        epochs=1,
        steps_per_epoch=30,
        progress=False,
    )
    expected = np.array([4, 3.5, 1.5])
    np.testing.assert_allclose(result.state.params, expected, rtol=1e-4)
    expected_loss = np.mean((expected - values[:3]) ** 2)
    np.testing.assert_allclose(result.validation_loss, [expected_loss], rtol=1e-4)


def test_rows_of_one_subject_have_same_fold():
    fold = cross_fitting.assign_folds(np.arange(60) // 3, 4).reshape(20, 3)
    assert (fold == fold[:, :1]).all()
    assert np.bincount(fold[:, 0]).tolist() == [5, 5, 5, 5]
