"""Training on the ELBO, with validation on held-out rows. All stages share one compiled step."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import linalg, random
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data.batch import Batch, Batches
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp import sparse_gp
from hlvae_jax.core.icdkgp.common import objective, population, subject_process
from hlvae_jax.core.icdkgp.common.initialization import to_float_arrays
from hlvae_jax.core.icdkgp.common.link_functions import InverseLink
from hlvae_jax.core.icdkgp.common.model import BaseModel
from hlvae_jax.core.training import loop, steps
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.stages import Stages
from hlvae_jax.core.training.steps import Optimizer, TrainState

VARIANCE_GROUPS = "linear", "subject_process", "noise", "kernel"  # of the parameters
MIN_LOG_DENSITY_GAIN = 4.0  # over all held-out rows, to retain a term; less often arises by chance
MIN_SUBJECT_COUNT = 20  # with fewer subjects, rows are held out

_BATCH_ROWS = 1024  # as in L-DKGPR
_STEPS_PER_EPOCH = 20
_EARLY_STOPPING_EPOCHS = 10
_MAX_VALIDATION_ROWS = 4000
_MAX_PROBE_COUNT = 64  # the covariance of up to this many weights is exact
_VARIANCE_LEARNING_RATE_MULTIPLIER = 10
_TRAINING_BUFFERS = "learning", "factor_precisions"


class FitOptions(NamedTuple):
    """The settings of `icdkgp.fit`."""

    key: PRNGKeyArray
    input_count: int | None
    max_epochs: int
    learning_rate: float
    progress: bool | None
    stages: Stages
    inverse_link_fn: InverseLink | None


def sample_validation_mask(
    rng: np.random.Generator, data: Dataset, fraction: float, *, by_subject: bool
) -> Bool[np.ndarray, " rows"]:
    """Select about `fraction` of the rows, as complete subjects if `by_subject` and possible.

    With complete subjects, a network gains nothing by recognizing a subject.
    """
    by_subject = by_subject and len(np.unique(data.subject)) >= MIN_SUBJECT_COUNT
    labels, unit_index = np.unique_inverse(data.subject if by_subject else np.arange(len(data)))
    fraction = min(fraction, _MAX_VALIDATION_ROWS / len(data))
    return rng.permutation(len(labels))[unit_index] < fraction * len(labels)


@dataclass(frozen=True)
class Trainer:
    """Trains groups of the parameters of `model` on the rows outside `validation_mask`."""

    model: BaseModel
    data: Dataset
    validation_mask: Bool[np.ndarray, " rows"]
    options: FitOptions

    rounds_batch_shapes: ClassVar[bool] = False

    @cached_property
    def training_batches(self) -> Batches:
        """The batches of the rows that are not held out."""
        return self.build_batches(self.data[~self.validation_mask])

    def build_batches(self, data: Dataset) -> Batches:
        """Split `data` into batches. Without a subject process, the rows are independent."""
        by_subject = self.model.form.courses
        return Batches(
            data, _BATCH_ROWS, by_subject=by_subject, round_shapes=self.rounds_batch_shapes
        )

    def build_loop_options(
        self, name: str, params: PyTree, max_epochs: int
    ) -> tuple[PRNGKeyArray, dict[str, Any]]:
        """Return the key and the options of `loop.train` for the stage `name`."""
        key = jax.random.fold_in(self.options.key, zlib.crc32(name.encode()))
        return key, {
            "epochs": min(max_epochs, self.options.max_epochs),
            "steps_per_epoch": _STEPS_PER_EPOCH,
            "progress": self.options.progress,
            "checkpoint": self.options.stages.get_checkpoint_path(name),
            "description": (self.model.form, vars(self.data), params),
        }

    def train_stage(
        self,
        name: str,
        state: TrainState,
        trainable_groups: Collection[str],
        max_epochs: int | None = None,
        **switches: float,
    ) -> FitResult:
        """Train the `trainable_groups` of the parameters, with `switches` set in buffers["on"]."""
        is_trainable = {group: group in trainable_groups for group in state.params}
        buffers = state.buffers | {"learning": is_trainable, "on": state.buffers["on"] | switches}
        state = self.solve_weights(state._replace(buffers=buffers), self.training_batches)
        optimizer = _build_optimizer(self.options.learning_rate, self.model.form.linear)
        loss_fn = steps.bind_cached(objective.compute_loss, model=self.model)
        max_epochs = max_epochs or self.options.max_epochs
        key, loop_options = self.build_loop_options(name, state.params, max_epochs)
        return loop.train(
            key,
            state._replace(opt_state=steps.init_optimizer_state(optimizer, state.params)),
            steps.bind_cached(steps.step, loss_fn=loss_fn, optimizer=optimizer),
            self.training_batches,
            validate=self._compute_validation_loss,
            patience=_EARLY_STOPPING_EPOCHS,
            **loop_options,
        )

    def solve_weights(self, state: TrainState, batches: Batches) -> TrainState:
        """Return `state` with the q(w) that is optimal for all of `batches`."""
        params, buffers = to_float_arrays(state[:2])
        precision = 0.0
        shift = 0.0
        for batch in batches:
            optimum = jax.device_get(_solve_batch(self.model, params, buffers, batch))
            precision += optimum.precision.astype(float) / len(batches)
            shift += optimum.shift.astype(float) / len(batches)
        buffers["q"] = to_float_arrays({"precision": precision, "shift": shift})
        mean, _ = _compute_weight_moments(buffers["q"])
        buffers["weights"] = np.asarray(mean)
        return TrainState(params, buffers, ())

    def compute_next_visit_error(self, state: TrainState) -> float:
        """Return the total squared error of predicting each row from its subject's earlier rows."""
        batches = self._build_masked_batches(np.ones(len(self.data), bool))
        _, squared_error = self._sum_losses(state, batches)
        return squared_error

    def _compute_validation_loss(self, state: TrainState) -> float:
        """Return the negative log density per held-out row."""
        total_loss, _ = self._sum_losses(state, self._validation_batches)
        loss = total_loss / self.validation_mask.sum()
        if self.model.form.courses:
            return loss
        # Here `loss` is a mean squared error, which is also the optimal noise variance.
        return np.log(2 * np.pi * np.e * loss + 1e-30) / 2

    @cached_property
    def _validation_batches(self) -> list[tuple[Batch, np.ndarray]]:
        units = self.data.subject if self.model.form.courses else np.arange(len(self.data))
        return self._build_masked_batches(np.isin(units, units[self.validation_mask]))

    def _build_masked_batches(self, row_mask: np.ndarray) -> list[tuple[Batch, np.ndarray]]:
        """Return the batches of the rows in `row_mask`, each with its validation mask."""
        batches = self.build_batches(self.data[row_mask])
        mask = self.validation_mask[row_mask]
        return [(batches.gather(rows), mask[rows.clip(0)]) for rows in batches.list_row_indices()]

    def _sum_losses(self, state: TrainState, batches: list[tuple[Batch, np.ndarray]]) -> np.ndarray:
        losses = [
            _compute_batch_losses(self.model, state.params, state.buffers, batch, mask)
            for batch, mask in batches
        ]
        return np.sum(losses, axis=0, dtype=float)


def to_prediction_state(state: TrainState) -> TrainState:
    """Replace q(w) with a root of its covariance, and drop the buffers that only training reads."""
    params, buffers = to_float_arrays(state[:2])
    buffers = {name: value for name, value in buffers.items() if name not in _TRAINING_BUFFERS}
    _, buffers["root"] = _compute_weight_moments(buffers.pop("q"))
    return jax.device_put(TrainState(params, buffers, ()))


@jit_with_fast_compile()
def _compute_weight_moments(natural_params: dict[str, Array]) -> tuple[Array, Array]:
    """Return the mean of q(w), and a root of its covariance that is low-rank for many weights."""
    moments = sparse_gp.moments(sparse_gp.InducingPosterior(**natural_params))
    probes = jnp.asarray(random.generate_probe_vectors(len(moments.mean), _MAX_PROBE_COUNT))
    return moments.mean, linalg.matmul(moments.root, probes)


@cache  # the same object lets every stage, and a second fit, reuse the compiled step
def _build_optimizer(learning_rate: float, accelerates_variances: bool) -> Optimizer:
    """Return Adam, optionally with larger steps for the log variances, which must move far."""

    def scale_updates(updates: PyTree, params: PyTree) -> PyTree:
        if not accelerates_variances:
            return updates
        selected = {name: updates[name] for name in VARIANCE_GROUPS if name in updates}
        return updates | optax.tree.scale(_VARIANCE_LEARNING_RATE_MULTIPLIER, selected)

    adam = optax.flatten(optax.adam(learning_rate, b2=0.99))
    return optax.chain(adam, optax.stateless(scale_updates))


@jit_with_fast_compile(static_argnums=0)
def _solve_batch(model: BaseModel, params: PyTree, buffers: PyTree, batch: Batch) -> PyTree:
    terms, visits = model.evaluate_batch(params, buffers, batch)
    return objective.compute_optimal_posterior(model.form, params, buffers, batch, terms, visits)


@jit_with_fast_compile(static_argnums=0)
def _compute_batch_losses(
    model: BaseModel, params: PyTree, buffers: PyTree, batch: Batch, validation_mask: Array
) -> PyTree:
    """Return −log p(held-out rows | other rows), and the squared next-visit error of all rows.

    Without a subject process, the first is the held-out rows' squared error, as in the paper.
    """
    terms, visits = model.evaluate_batch(params, buffers, batch)
    residuals = population.compute_residuals(batch, terms, buffers["weights"])
    if not model.form.courses:
        return (validation_mask * residuals**2).sum(), (residuals**2).sum()

    def filter_rows(observed: Array) -> tuple[Array, Array]:
        innovations = subject_process.compute_innovations(
            model.form, params, buffers, visits._replace(observed=observed), residuals[..., None]
        )
        return innovations.log_density.sum(), (innovations.error**2).sum()

    masks = jnp.stack([visits.observed & ~validation_mask, visits.observed])
    log_densities, squared_errors = jax.vmap(filter_rows)(masks)
    return log_densities[0] - log_densities[1], squared_errors[1]
