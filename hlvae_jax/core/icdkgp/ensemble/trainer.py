"""The default model's trainer: of its mixed model, and of its cross-fitted gated networks."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from hlvae_jax.core.data.batch import Batches
from hlvae_jax.core.icdkgp.common.trainer import MIN_LOG_DENSITY_GAIN, MIN_SUBJECT_COUNT, Trainer
from hlvae_jax.core.icdkgp.ensemble import gated_network
from hlvae_jax.core.icdkgp.ensemble.model import MIXED_MODEL_GROUPS
from hlvae_jax.core.training import cross_fitting, optimizers, steps
from hlvae_jax.core.training.cross_fitting import FoldBatch
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.steps import Optimizer, TrainState

_JUMP_EPOCHS = 10
_DRIFT_EPOCHS = 6
_ERROR_TOLERANCE_DIVISOR = 20  # jumps may raise the squared error by (gain per row)² / this
_RUN_COUNT = 40  # of consecutive rows, which replace the subjects of a table with few subjects

_MIN_BATCH_ROWS = 256
_MAX_BATCH_ROWS = 2048
_BATCHES_PER_PASS = 32  # at least, for a large table
_VALIDATION_BATCH_COUNT = 16
_EARLY_STOPPING_EPOCHS = 25
# Inputs are clipped where fewer rows lie beyond, since no fold could reveal overfitting there.
_TAIL_ROW_COUNT = 5
_MAX_TAIL_FRACTION = 0.1
# The weights have unit scale, and the noise of large steps closes the gates of irrelevant inputs.
_LEARNING_RATE_MULTIPLIERS = {"weights": 50.0, "log_gates": 2.0}
_AVERAGING_FRACTION = 0.15


class NetworkData(NamedTuple):
    """Blocks of rows for the gated networks."""

    inputs: Float[Any, "blocks slots inputs"]
    targets: PyTree  # whatever else the loss needs


@dataclass(frozen=True)
class EnsembleTrainer(Trainer):
    """Trains the stages of an `EnsembleModel`."""

    rounds_batch_shapes: ClassVar[bool] = True  # so that subsets of the data share compiled code

    @cached_property
    def training_batches(self) -> Batches:
        """The batches of all rows, because a mixed model has too few parameters to overfit."""
        return self.build_batches(self.data)

    @cached_property
    def fold(self) -> Int[np.ndarray, " rows"]:
        """The index of the member that holds each row out.

        A few long series are split into runs, because a row's neighbors would reveal its value.
        """
        units = self.data.subject
        if len(np.unique(units)) < MIN_SUBJECT_COUNT:
            units = np.arange(len(units)) * _RUN_COUNT // len(units)
        return cross_fitting.assign_folds(units, self.model.form.members)

    def train_mixed_model(self, state: TrainState) -> FitResult:
        """Train the linear terms and the subject process, with jumps or with drift.

        Outliers can be mistaken for jumps, which then bias the means. So jumps are retained only if
        they improve the log density over drift, and raise the squared error little.
        """
        with_jumps = self.train_stage("linear", state, MIXED_MODEL_GROUPS, _JUMP_EPOCHS)
        if with_jumps.interrupted or not self.model.form.jumps:
            return with_jumps
        state = jax.device_get(with_jumps.state)
        with_drift = self.train_stage("drift", state, MIXED_MODEL_GROUPS, _DRIFT_EPOCHS, jumps=0)
        if with_drift.interrupted:
            return with_jumps._replace(interrupted=True)

        gain_per_row = min(with_drift.validation_loss) - min(with_jumps.validation_loss)
        jump_error = self.compute_next_visit_error(with_jumps.state)
        drift_error = self.compute_next_visit_error(with_drift.state)
        improves_density = gain_per_row * self.validation_mask.sum() > MIN_LOG_DENSITY_GAIN
        preserves_error = jump_error / drift_error - 1 < gain_per_row**2 / _ERROR_TOLERANCE_DIVISOR
        return with_jumps if improves_density and preserves_error else with_drift

    def build_examples(
        self, network_data: NetworkData, fold: Int[np.ndarray, "blocks slots"]
    ) -> cross_fitting.Examples:
        """Return the blocks of `network_data` as examples, in batches that grow with the table."""

        def gather_blocks(indices: np.ndarray, rng: np.random.Generator | None) -> NetworkData:
            return jax.tree.map(lambda leaf: leaf[indices], network_data)

        batch_rows = max(len(self.data) // _BATCHES_PER_PASS, _MIN_BATCH_ROWS)
        batch_rows = min(2 ** int(np.log2(batch_rows)), _MAX_BATCH_ROWS)
        return cross_fitting.Examples(gather_blocks, fold, max(batch_rows // fold.shape[1], 1))

    def train_networks(
        self,
        rng: np.random.Generator,
        name: str,
        network_data: NetworkData,
        fold: Int[np.ndarray, "blocks slots"],
        objective: cross_fitting.Objective,
        buffers: PyTree,
        *,
        output_count: int,
        max_epochs: int,
    ) -> FitResult:
        """Train an ensemble of gated networks. Its buffers gain the inputs' "limits" and "rows"."""
        form = self.model.form
        row_count = len(self.data)
        examples = self.build_examples(network_data, fold)
        input_count = network_data.inputs.shape[-1]
        params = gated_network.init(rng, form.members, input_count, form.hidden, output_count)
        validation_count = _VALIDATION_BATCH_COUNT * examples.batch_size
        validation_indices = rng.permutation(len(fold))[:validation_count]

        tail = min(_TAIL_ROW_COUNT / row_count, _MAX_TAIL_FRACTION)
        row_inputs = network_data.inputs[fold != cross_fitting.NO_FOLD]
        limits = np.quantile(row_inputs, [tail, 1 - tail], axis=0, method="nearest")
        buffers = buffers | {"rows": np.float32(row_count), "limits": limits}

        key, loop_options = self.build_loop_options(name, params, max_epochs)
        return cross_fitting.train_ensemble(
            key,
            objective,
            params,
            buffers,
            examples,
            validation_indices,
            _build_optimizer(self.options.learning_rate),
            patience=_EARLY_STOPPING_EPOCHS,
            **loop_options,
        )


def build_objective(loss_fn: cross_fitting.BatchFn) -> cross_fitting.Objective:
    """Return the objective of gated networks that are trained and validated on `loss_fn`."""
    validation_fn = steps.bind_cached(_compute_out_of_fold_losses, loss_fn=loss_fn)
    return cross_fitting.Objective(loss_fn, validation_fn, _compute_penalty_per_row)


def _compute_out_of_fold_losses(
    params: PyTree, buffers: PyTree, batch: FoldBatch, *, loss_fn: cross_fitting.BatchFn
) -> Array:
    return cross_fitting.select_out_of_fold(loss_fn(params, buffers, batch), batch.fold)


def _compute_penalty_per_row(params: PyTree, buffers: PyTree) -> Array:
    return gated_network.compute_penalty(params) / buffers["rows"]


@cache  # the same object lets a second fit reuse the compiled step
def _build_optimizer(learning_rate: float) -> Optimizer:
    def scale_updates(updates: PyTree, params: PyTree) -> PyTree:
        return {
            name: optax.tree.scale(_LEARNING_RATE_MULTIPLIERS[name], group)
            for name, group in updates.items()
        }

    adam = optax.flatten(optax.adam(learning_rate, b2=0.99, eps=1e-12))
    optimizer = optax.chain(adam, optax.stateless(scale_updates))
    return optimizers.with_average(optimizer, _AVERAGING_FRACTION)
