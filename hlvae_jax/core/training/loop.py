"""The training loop of any model: epochs, early stopping, divergence checks and checkpoints."""

import os
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from hlvae_jax import interrupts
from hlvae_jax.core.backend import devices
from hlvae_jax.core.backend.random import create_numpy_rng
from hlvae_jax.core.training.checkpoints import Checkpoint, compute_fingerprint
from hlvae_jax.core.training.progress import open_progress_bar
from hlvae_jax.core.training.steps import (
    StepFn,
    StepInfo,
    Stepper,
    Store,
    TrainState,
    lower_step_to_text,
)

_DIVERGENCE_FACTOR = 100  # relative to the initial loss; no converging fit approaches it
_DATA_SCALE_HINT = (
    "No step had been taken, so the likely cause is the data: scale large values to 1."
)
_LEARNING_RATE_HINT = "The likely cause is too high a learning rate: lower it."


EpochCallback = Callable[[int, TrainState, StepInfo], bool | None]


class FitResult(NamedTuple):
    """The state of the best epoch (the last, without validation), and the losses of each epoch.

    Examples
    --------
    >>> core.fit(key, model, data, epochs=3).best_epoch
    3
    """

    state: TrainState
    best_epoch: int  # counted from 1; 0 if no epoch was completed
    training_loss: list[float]
    validation_loss: list[float]
    interrupted: bool


class DivergenceError(FloatingPointError):
    """Training produced a NaN or an infinity, or its loss rose far above the initial loss.

    Examples
    --------
    >>> from hlvae_jax import DivergenceError
    >>> issubclass(DivergenceError, FloatingPointError)
    True
    """


class BatchSource(Protocol):
    """A finite collection of training batches, such as `Batches`."""

    def __len__(self) -> int: ...

    def shuffled(self, rng: np.random.Generator) -> Iterator[PyTree]:
        """Yield the batches of one pass over the data, in an order drawn from `rng`."""


class _LoopState(NamedTuple):
    """Everything that is needed to resume after an epoch. A checkpoint holds one."""

    latest_state: TrainState
    best_state: TrainState
    initial_loss: np.ndarray  # shape (1,), or (0,) before the first epoch
    training_loss: np.ndarray
    validation_loss: np.ndarray

    @property
    def epoch_count(self) -> int:
        return len(self.training_loss)

    @property
    def best_epoch(self) -> int:
        if self.validation_loss.size == 0:
            return self.epoch_count
        return int(self.validation_loss.argmin()) + 1

    def is_finished(self, max_epochs: int, patience: int | None) -> bool:
        if self.epoch_count >= max_epochs:
            return True
        epochs_since_best = self.epoch_count - self.best_epoch
        return patience is not None and epochs_since_best >= max(patience, 1)


@interrupts.redeliver_interrupts()
def train(
    key: PRNGKeyArray,
    state: TrainState,
    step_fn: StepFn,
    batches: BatchSource,
    *,
    epochs: int,
    store: Store | None = None,
    steps_per_epoch: int | None = None,
    validate: Callable[[TrainState], float] | None = None,
    patience: int | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    description: PyTree = (),
    on_epoch: EpochCallback | None = None,
) -> FitResult:
    """Run `step_fn` on shuffled batches, on all devices. This is the loop of `fit`, for any model.

    It raises `DivergenceError` if a loss is not finite, or if the median loss of an epoch is far
    above the loss of the first step. After Ctrl-C it returns the best state so far.

    Parameters
    ----------
    key, state, step_fn, store
        As for `Stepper`.
    batches
        A `BatchSource`, such as `Batches`.
    epochs, steps_per_epoch, progress, checkpoint, on_epoch
        As for `fit`.
    validate
        A function from a state to its validation loss, which selects the best epoch.
    patience
        The number of epochs without a lower validation loss after which training stops.
    description
        Any other input that determines the result, such as the data. A checkpoint with another
        description is rejected, and so are processes whose descriptions differ.

    Returns
    -------
    A `FitResult`.

    Examples
    --------
    >>> batches = model.inference.batches(model, data, rows=120)
    >>> core.training.train(key, state, core.step_fn(model), batches, epochs=2).best_epoch
    2
    """
    if patience is not None and validate is None:
        raise ValueError("Early stopping (patience) needs validation data.")
    steps_per_epoch = steps_per_epoch or len(batches)
    mesh = devices.build_mesh()
    loop_state = _LoopState(state, state, np.empty(0), np.empty(0), np.empty(0))
    checkpoint_file = None
    if checkpoint is not None or devices.is_multiprocess(mesh):
        settings = [description, epochs, steps_per_epoch, patience]
        fit_fingerprint = _compute_fit_fingerprint(key, state, step_fn, batches, store, settings)
        if checkpoint is not None:
            is_writer = mesh is None or jax.process_index() == 0
            checkpoint_file = Checkpoint(checkpoint, fit_fingerprint, is_writer=is_writer)
            loop_state = checkpoint_file.load(loop_state) or loop_state
        devices.check_equal_across_processes(
            compute_fingerprint([fit_fingerprint, loop_state.epoch_count]),
            mesh,
            "The processes differ in their data, settings or checkpoint. Give each the complete "
            "data and the same arguments, and store any checkpoint where all can read it.",
        )

    completed_steps = loop_state.epoch_count * steps_per_epoch
    stepper = Stepper(key, loop_state.latest_state, step_fn, store, completed_steps)
    batch_stream = _iterate_batches(key, batches, completed_steps)
    interrupted = False
    try:
        with open_progress_bar(epochs * steps_per_epoch, show=progress) as report_fn:
            while not loop_state.is_finished(epochs, patience):
                epoch = loop_state.epoch_count + 1
                info = _run_epoch(stepper, islice(batch_stream, steps_per_epoch), epoch, report_fn)
                latest_state = stepper.state()
                validation_loss = None
                if validate is not None:
                    validation_loss = devices.broadcast_scalar(validate(latest_state), mesh)
                step_losses = np.asarray(info.loss)
                loop_state = _record_epoch(loop_state, latest_state, step_losses, validation_loss)

                should_stop = False
                if on_epoch:
                    callback_result = on_epoch(epoch, latest_state, jax.tree.map(np.mean, info))
                    should_stop = bool(
                        devices.broadcast_scalar(_is_stop_request(callback_result), mesh)
                    )
                if checkpoint_file is not None:
                    is_last_epoch = should_stop or loop_state.is_finished(epochs, patience)
                    checkpoint_file.save(loop_state, force=is_last_epoch)
                if should_stop:
                    break
    except KeyboardInterrupt:
        interrupted = True
        if checkpoint_file is not None and loop_state.epoch_count > 0:
            checkpoint_file.save(loop_state, force=True)
    return FitResult(
        state=jax.device_put(loop_state.best_state),
        best_epoch=loop_state.best_epoch,
        training_loss=loop_state.training_loss.tolist(),
        validation_loss=loop_state.validation_loss.tolist(),
        interrupted=interrupted,
    )


def _compute_fit_fingerprint(
    key: PRNGKeyArray,
    state: TrainState,
    step_fn: StepFn,
    batches: BatchSource,
    store: Store | None,
    settings: PyTree,
) -> str:
    """Return a digest of `settings`, `key`, the step's program and the optimizer's scalars."""
    first_batch = next(_iterate_batches(key, batches, 0))
    program = lower_step_to_text(step_fn, key, state, store, first_batch)
    # Some optimizers store their hyperparameters in their state, where the program omits them.
    optimizer_scalars = [leaf for leaf in jax.tree.leaves(state.opt_state) if np.ndim(leaf) == 0]
    return compute_fingerprint([settings, key, program, optimizer_scalars])


def _iterate_batches(key: PRNGKeyArray, batches: BatchSource, skip_count: int) -> Iterator[PyTree]:
    """Return an endless iterator over shuffled passes, without its first `skip_count` batches.

    Each pass has a separate seed, so that resuming does not replay the completed passes.
    """
    completed_passes, offset = divmod(skip_count, len(batches))
    passes = (
        batches.shuffled(create_numpy_rng(key, pass_number))
        for pass_number in count(completed_passes + 1)
    )
    return islice(chain.from_iterable(passes), offset, None)


def _run_epoch(
    stepper: Stepper, batches: Iterator[PyTree], epoch: int, report_fn: Callable[[int, str], None]
) -> StepInfo:
    """Take one step on each of `batches`, and return the losses of all steps in float64."""
    infos = []
    for info in stepper.advance(batches):
        _check_step_losses(info, epoch, is_first_call=stepper.done == len(info.loss))
        infos.append(info)
        report_fn(stepper.done, f"epoch {epoch}, loss {info.loss[-1]:.4g}")
    return jax.tree.map(lambda *segments: np.concatenate(segments, dtype=float), *infos)


def _record_epoch(
    previous: _LoopState,
    latest_state: TrainState,
    step_losses: np.ndarray,
    validation_loss: float | None,
) -> _LoopState:
    """Check one more epoch for divergence, and return the loop state that includes it."""
    epoch = previous.epoch_count + 1
    initial_loss = step_losses[:1] if epoch == 1 else previous.initial_loss
    _check_loss_growth(initial_loss[0], np.median(step_losses), epoch)
    _check_params(latest_state.params, epoch)
    validation_losses = previous.validation_loss
    if validation_loss is not None:
        _check_validation_loss(validation_loss, epoch)
        validation_losses = np.append(validation_losses, validation_loss)

    current = _LoopState(
        latest_state=latest_state,
        best_state=previous.best_state,
        initial_loss=initial_loss,
        training_loss=np.append(previous.training_loss, step_losses.mean()),
        validation_loss=validation_losses,
    )
    return current._replace(best_state=latest_state) if current.best_epoch == epoch else current


def _is_stop_request(callback_result: Any) -> bool:
    """Return whether `callback_result` is a true boolean. Other truthy values do not stop a fit."""
    has_boolean_dtype = getattr(callback_result, "dtype", None) == np.bool
    return (isinstance(callback_result, bool) or has_boolean_dtype) and bool(callback_result)


def _check_step_losses(info: StepInfo, epoch: int, *, is_first_call: bool) -> None:
    finite_mask = np.isfinite(np.asarray(info.loss))
    if finite_mask.all():
        return
    step_index = finite_mask.argmin()
    term_names = " and ".join(
        name for name, values in info.terms.items() if not np.isfinite(float(values[step_index]))
    )
    hint = _DATA_SCALE_HINT if is_first_call and step_index == 0 else _LEARNING_RATE_HINT
    raise DivergenceError(
        f"The loss became {info.loss[step_index]} in epoch {epoch} (term: {term_names}). {hint}"
    )


def _check_loss_growth(initial_loss: float, median_loss: float, epoch: int) -> None:
    if median_loss > initial_loss + _DIVERGENCE_FACTOR * (1 + abs(initial_loss)):
        raise DivergenceError(
            f"The loss rose from {initial_loss:.3g} to {median_loss:.3g} in epoch {epoch}. "
            + _LEARNING_RATE_HINT
        )


def _check_params(params: PyTree, epoch: int) -> None:
    """Raise unless `params` are finite. No loss reflects the last update of an epoch."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise DivergenceError(
            f"The parameters stopped being finite in epoch {epoch}. {_LEARNING_RATE_HINT}"
        )


def _check_validation_loss(validation_loss: float, epoch: int) -> None:
    if not np.isfinite(validation_loss).all():
        raise DivergenceError(
            f"The validation loss became {validation_loss} in epoch {epoch}. The likely cause "
            "is too high a learning rate, or validation values far outside the training range."
        )
