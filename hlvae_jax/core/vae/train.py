"""Training of the VAE: `step` as a pure function, and `fit`, which loops over it."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import devices
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data.batch import Batch, Batches, RowIndexBatches
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.training import checkpoints, loop, steps
from hlvae_jax.core.training.loop import EpochCallback, FitResult
from hlvae_jax.core.training.steps import Optimizer, StepFn, StepInfo, TrainState
from hlvae_jax.core.vae.initialization import DEFAULT_OPTIMIZER, init
from hlvae_jax.core.vae.model import Model
from hlvae_jax.core.vae.objective import ExtraLoss, KLWeight, loss


def step(
    key: PRNGKeyArray,
    state: TrainState,
    batch: Batch,
    *,
    model: Model,
    optimizer: Optimizer | None = None,
    kl_weight: KLWeight = 1.0,
    extra_loss: ExtraLoss | None = None,
) -> tuple[TrainState, StepInfo]:
    """Take one gradient step on `loss`. `jitted_step` is its compiled form, and donates `state`.

    Parameters
    ----------
    key, state, batch
        The PRNG key of the step, the state to update, and the rows to train on.
    model, optimizer
        Both must be static under `jit`. The default `optimizer` is the one that `state` stores.
    kl_weight, extra_loss
        As for `loss`.

    Returns
    -------
    The next state, and a `StepInfo`.

    Examples
    --------
    >>> after, info = core.jitted_step(key, core.init(key, model, data), batch, model=model)
    >>> bool(np.isfinite(info.loss))
    True
    """
    if optimizer is None:
        if state.optimizer is None:
            raise ValueError("This state is not from `init` or `fit`. Pass its optimizer.")
        optimizer = state.optimizer.value
    loss_fn = partial(loss, model=model, kl_weight=kl_weight, extra_loss=extra_loss)
    return steps.step(key, state, batch, loss_fn=loss_fn, optimizer=optimizer)


jitted_step = jit_with_fast_compile(
    static_argnames=("model", "optimizer", "extra_loss"), donate_argnames="state"
)(step)


def step_fn(model: Model, optimizer: Optimizer | None = None, **options: Any) -> StepFn:
    """Bind the keyword arguments of `step`, for use in a `Stepper`.

    Parameters
    ----------
    model, optimizer, **options
        As for `step`.

    Returns
    -------
    A function of a key, a state and a batch. Equal arguments return the same object, which avoids
    recompilation.

    Examples
    --------
    >>> core.step_fn(model) is core.step_fn(model)
    True
    """
    # Explicit defaults give the same cache key whether or not the caller passes them.
    options = {"kl_weight": 1.0, "extra_loss": None} | options
    return steps.bind_cached(step, model=model, optimizer=optimizer, **options)


def fit(
    key: PRNGKeyArray,
    model: Model,
    data: Dataset,
    *,
    epochs: int,
    batch_rows: int = 400,
    optimizer: Optimizer = DEFAULT_OPTIMIZER,
    steps_per_epoch: int | None = None,
    validation: Dataset | Callable[[TrainState], float] | None = None,
    patience: int | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    kl_weight: float | optax.Schedule = 1.0,
    extra_loss: ExtraLoss | None = None,
    extra_variables: PyTree = None,
    on_epoch: EpochCallback | None = None,
) -> FitResult:
    """Train `model` by minimizing `loss`, on all devices.

    Data that is too large to stay in device memory is streamed to it. After Ctrl-C the best state
    so far is returned. A loss that is not finite raises `DivergenceError`.

    Parameters
    ----------
    key, model, data
        The PRNG key of all randomness, the model to train, and the training data.
    epochs, optimizer
        The maximum number of epochs, and any optax optimizer.
    batch_rows
        The approximate number of rows in a batch. Subjects are never split.
    steps_per_epoch
        By default an epoch is one pass over the data.
    validation
        Held-out subjects whose loss selects the best epoch, or a function from a state to such a
        loss.
    patience
        The number of epochs without a lower validation loss after which training stops.
    progress
        Whether to display a progress bar. By default it shows on a terminal or in a notebook.
    checkpoint
        The path of a checkpoint file. The same call resumes from it, with the same result.
    kl_weight
        A number, or a function of the step such as an optax schedule. Validation always uses 1.
    extra_loss, extra_variables
        Additional terms of the loss, and their variables. See `loss` and `init`.
    on_epoch
        A callback that receives the epoch number, the state, and a `StepInfo` of the epoch's means.
        If it returns True, training stops; a `checkpoint` would resume from that epoch.

    Returns
    -------
    A `FitResult`.

    Examples
    --------
    >>> losses = core.fit(key, model, data, epochs=20).training_loss
    >>> losses[-1] < losses[0]
    True
    """
    if checkpoint is not None:
        checkpoints.require_writable(Path(checkpoint).parent)
    init_key, train_key, validation_key = jax.random.split(key, 3)
    batches = model.inference.batches(model, data, batch_rows)
    datasets = [data]
    if isinstance(validation, Dataset):
        datasets.append(validation)
        validation_batches = model.inference.batches(model, validation, batch_rows)
        model.likelihood.check_values(validation.values)
        size_ratio = np.float32(len(data) / len(validation))
        validation = partial(
            _compute_validation_loss,
            validation_key,
            model,
            extra_loss,
            validation_batches,
            size_ratio,
        )

    state = init(init_key, model, data, optimizer, extra_variables=extra_variables)
    if callable(kl_weight):
        state.buffers["step"] = np.int32(0)
    else:
        kl_weight = float(kl_weight)
    is_device_resident = devices.has_device_capacity(batches.rows)
    dataset_fields = [vars(dataset) for dataset in datasets]
    result = loop.train(
        train_key,
        state,
        step_fn(model, optimizer, kl_weight=kl_weight, extra_loss=extra_loss),
        RowIndexBatches(batches) if is_device_resident else batches,
        store=batches.rows.pad_rows() if is_device_resident else None,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        validate=validation,
        patience=patience,
        progress=progress,
        checkpoint=checkpoint,
        on_epoch=on_epoch,
        description=(model, batch_rows, validation is None, dataset_fields),
    )
    return result._replace(state=model.inference.finish(model, result.state, data))


def _compute_validation_loss(
    key: PRNGKeyArray,
    model: Model,
    extra_loss: ExtraLoss | None,
    batches: Batches,
    size_ratio: np.float32,
    state: TrainState,
) -> float:
    """Return the mean loss of `state` over the validation `batches`.

    `size_ratio` is the number of training rows over that of validation rows. Scaling by it gives
    the global term KL(q(u) ‖ p(u)) the same weight as in training.
    """
    losses = []
    for batch in batches:
        scaled = batch._replace(weight=batch.weight * size_ratio, n_rows=batch.n_rows * size_ratio)
        losses.append(_evaluate_total_loss(state, key, scaled, model, extra_loss))
    return float(np.mean(losses))


@jit_with_fast_compile(static_argnames=("model", "extra_loss"))
def _evaluate_total_loss(
    state: TrainState, key: PRNGKeyArray, batch: Batch, model: Model, extra_loss: ExtraLoss | None
) -> Array:
    terms, _ = loss(
        state.params, state.buffers, key, batch, model=model, extra_loss=extra_loss, training=False
    )
    return jnp.stack(list(terms.values())).sum()
