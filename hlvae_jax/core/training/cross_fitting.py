"""Cross-fitted training of an ensemble. The module is independent of any model.

Member m trains on every fold except fold m. Each example of such a fold therefore has an
out-of-fold prediction, which serves for early stopping and for judging the trained ensemble.
The members are stacked along the first axis of the parameters, and take their steps together.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.chunks import iterate_chunks
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.training import loop, optimizers, steps
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.steps import Optimizer, TrainState

DEFAULT_FOLD_COUNT = 8  # at least the number of members of every default ensemble
NO_FOLD = -1  # the fold of padding


class FoldBatch(NamedTuple):
    """A batch of examples with their folds."""

    data: PyTree
    fold: Int[Any, "*examples"]


BatchFn = Callable[[PyTree, PyTree, FoldBatch], Array]  # of (params, buffers, batch)


class Objective(NamedTuple):
    """The loss of an ensemble. Equal objectives share their compiled code."""

    loss_fn: BatchFn  # returns (members, *examples): each member's loss on each example
    validation_fn: BatchFn  # returns (*examples): each example's out-of-fold loss
    penalty_fn: Callable[[PyTree, PyTree], Array] | None = None  # of (params, buffers)


@dataclass(frozen=True)
class Examples:
    """The examples of an ensemble, as a `BatchSource`.

    `gather_fn(indices, rng)` returns the data at `indices` of the first axis of `fold`. In training
    it receives a generator, with which it may augment the data. In evaluation `rng` is None.
    """

    gather_fn: Callable[[np.ndarray, np.random.Generator | None], PyTree]
    fold: Int[np.ndarray, "examples ..."]
    batch_size: int

    def __len__(self) -> int:
        return -(-len(self.fold) // self.batch_size)

    def gather_batch(
        self, indices: np.ndarray, rng: np.random.Generator | None = None
    ) -> FoldBatch:
        """Return the examples at `indices`."""
        return FoldBatch(self.gather_fn(indices, rng), self.fold[indices])

    def shuffled(self, rng: np.random.Generator) -> Iterator[FoldBatch]:
        """Yield one pass in random order. The last batch wraps around to keep its size."""
        order = rng.permutation(len(self.fold))
        for indices in np.resize(order, (len(self), self.batch_size)):
            yield self.gather_batch(indices, rng)


def assign_folds(subject: Int[np.ndarray, " rows"], fold_count: int) -> Int[np.ndarray, " rows"]:
    """Return each row's fold. A subject's rows share one, unless there are too few subjects."""
    labels, units = np.unique(subject, return_inverse=True)
    if len(labels) < 2 * DEFAULT_FOLD_COUNT:
        units = np.arange(len(subject))
    shuffled_units = np.random.default_rng(0).permutation(units.max() + 1)
    return (shuffled_units[units] % fold_count).astype(np.int32)


def select_out_of_fold(member_values: Array, fold: Int[Any, "*examples"]) -> Array:
    """Return each example's entry of `member_values` from the member that did not train on it.

    `member_values` has the shape (members, *examples, ...). Padding takes member 0.
    """
    trailing_axes = (1,) * (member_values.ndim - 1 - fold.ndim)
    member_index = fold.clip(0).reshape(1, *fold.shape, *trailing_axes)
    return jnp.take_along_axis(member_values, member_index, 0)[0]


def train_ensemble(
    key: PRNGKeyArray,
    objective: Objective,
    params: PyTree,
    buffers: PyTree,
    examples: Examples,
    validation_indices: np.ndarray,
    optimizer: Optimizer,
    **loop_options: Any,
) -> FitResult:
    """Train all members, and return the averaged parameters of the best epoch, on the host.

    The best epoch has the lowest mean out-of-fold loss on the examples at `validation_indices`.
    `optimizer` comes from `optimizers.with_average`, and `loop_options` go to `loop.train`.
    The training loss is summed over the members.
    """
    validation_mask = examples.fold[validation_indices] != NO_FOLD

    def compute_validation_loss(state: TrainState) -> float:
        averaged_params = optimizers.averaged(state).params
        losses = evaluate_examples(
            objective.validation_fn, averaged_params, buffers, examples, validation_indices
        )[validation_mask]
        return float(losses.sum(dtype=float) / max(len(losses), 1))

    loss_fn = steps.bind_cached(_compute_loss_terms, objective=objective)
    result = loop.train(
        key,
        TrainState(params, buffers, steps.init_optimizer_state(optimizer, params)),
        steps.bind_cached(steps.step, loss_fn=loss_fn, optimizer=optimizer),
        examples,
        validate=compute_validation_loss,
        **loop_options,
    )
    best_params = jax.device_get(optimizers.averaged(result.state).params)
    return result._replace(state=TrainState(best_params, buffers, ()))


def evaluate_examples(
    batch_fn: BatchFn, params: PyTree, buffers: PyTree, examples: Examples, indices: np.ndarray
) -> np.ndarray:
    """Return `batch_fn` of the examples at `indices`, from compiled calls of one batch size."""
    if not len(indices):
        return np.empty(0)
    outputs = [
        _call_compiled(batch_fn, params, buffers, examples.gather_batch(chunk))
        for chunk in iterate_chunks(indices, examples.batch_size, pad_last_chunk=True)
    ]
    return np.concatenate(outputs)[: len(indices)]


@jit_with_fast_compile(static_argnums=0)
def _call_compiled(batch_fn: BatchFn, params: PyTree, buffers: PyTree, batch: FoldBatch) -> Array:
    return batch_fn(params, buffers, batch)


def _compute_loss_terms(
    params: PyTree, buffers: PyTree, key: PRNGKeyArray, batch: FoldBatch, *, objective: Objective
) -> tuple[dict[str, Float[Array, ""]], PyTree]:
    """Return the members' total loss per example, without each member's held-out fold."""
    losses = objective.loss_fn(params, buffers, batch)
    member_index = jnp.arange(len(losses)).reshape(-1, *(1,) * batch.fold.ndim)
    example_mask = batch.fold != NO_FOLD
    training_mask = example_mask & (batch.fold != member_index)
    terms = {"misfit": jnp.where(training_mask, losses, 0).sum() / example_mask.sum()}
    if objective.penalty_fn is not None:
        terms["prior"] = objective.penalty_fn(params, buffers)
    return terms, buffers
