"""Training the deep kernels by generalized least squares, under the subject process."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data.batch import PADDING, Batch, Batches
from hlvae_jax.core.icdkgp.common import population, subject_process
from hlvae_jax.core.icdkgp.common.model import BaseModel
from hlvae_jax.core.icdkgp.common.trainer import MIN_LOG_DENSITY_GAIN
from hlvae_jax.core.icdkgp.ensemble import gated_network
from hlvae_jax.core.icdkgp.ensemble.trainer import EnsembleTrainer, NetworkData, build_objective
from hlvae_jax.core.training import cross_fitting
from hlvae_jax.core.training.cross_fitting import FoldBatch
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.steps import TrainState

_MAX_EPOCHS = 75
_BATCH_ROWS = 1024
_REGRESSION_ROWS = 8192
_MAX_MATRIX_ENTRIES = 2**25  # of all whitening matrices; the blocks of a larger table are sampled


def train_deep_kernels(
    rng: np.random.Generator, trainer: EnsembleTrainer, state: TrainState
) -> FitResult:
    """Train the deep kernels, given the `state` of a mixed model.

    The result's buffer "weight" is the regression coefficient of the out-of-fold predictions, or 0
    if their gain could be due to chance. A positive weight comes with "limits", "slopes" (the
    networks' linear part), "offsets" (each row's out-of-fold term) and "sensitivity" (the mean
    squared gradient by each input).
    """
    data = trainer.data
    (row_indices,) = Batches(data, None, by_subject=trainer.model.form.courses).list_row_indices()
    block_count, slot_count = row_indices.shape
    row_mask = row_indices != PADDING
    inputs = data.covariates[row_indices.clip(0), : population.count_inputs(state.params)]
    fold = np.where(row_mask, trainer.fold[row_indices.clip(0)], cross_fitting.NO_FOLD)
    selected = rng.permutation(block_count)[: _MAX_MATRIX_ENTRIES // slot_count**2]
    matrices, residuals, linear_terms = _whiten_blocks(trainer, state, row_indices[selected])

    # The networks learn the linear effects too, which holds the gates of relevant inputs open.
    result = trainer.train_networks(
        rng,
        "kernel",
        NetworkData(inputs[selected], (matrices, residuals + linear_terms)),
        fold[selected],
        build_objective(_compute_member_losses),
        {},
        output_count=1,
        max_epochs=_MAX_EPOCHS,
    )
    params = result.state.params
    limits = result.state.buffers["limits"]
    examples = trainer.build_examples(NetworkData(inputs, ()), fold)
    predictions = cross_fitting.evaluate_examples(
        _predict_out_of_fold, params, {"limits": limits}, examples, np.arange(block_count)
    )
    regressor = np.matvec(matrices, predictions[selected]).astype(float) - linear_terms
    weight = _fit_weight(regressor, residuals)
    if not weight:
        return result._replace(state=TrainState(params, {"weight": np.float32(0)}, ()))

    inputs = inputs[row_mask].clip(*limits)
    predictions = predictions[row_mask]
    subsample = rng.integers(len(inputs), size=_REGRESSION_ROWS)
    slopes = _fit_linear_part(params, inputs[subsample], predictions[subsample])
    offsets = np.zeros(len(data), np.float32)
    offsets[row_indices[row_mask]] = weight * (predictions - inputs @ slopes)
    gradients = np.asarray(_compute_gradients(params, limits, inputs[subsample[:_BATCH_ROWS]]))
    buffers = {
        "limits": limits,
        "weight": np.float32(weight),
        "slopes": slopes,
        "offsets": offsets,
        "sensitivity": np.float32(weight**2 * ((gradients - slopes) ** 2).mean(0)),
    }
    return result._replace(state=TrainState(params, buffers, ()))


def _fit_weight(regressor: np.ndarray, residuals: np.ndarray) -> float:
    """Return the least-squares coefficient in [0, 1], or 0 if its gain in log density is small."""
    weight = np.clip((regressor * residuals).sum() / ((regressor**2).sum() + 1e-9), 0, 1)
    gain = (residuals**2 - (residuals - weight * regressor) ** 2).sum() / 2
    return weight if gain > MIN_LOG_DENSITY_GAIN else 0.0


def _fit_linear_part(params: PyTree, inputs: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Return the slopes of a ridge regression of `predictions` on the gated `inputs`.

    The linear terms absorb this part, and extrapolate it beyond the networks' input limits.
    """
    gates = np.exp(params["log_gates"]["inputs"]).mean(0, dtype=float)
    design = (inputs - inputs.mean(0)) * gates
    gram = design.T @ design + np.eye(len(gates))
    return np.float32(gates * np.linalg.solve(gram, design.T @ predictions))


@jit_with_fast_compile()
def _compute_gradients(params: PyTree, limits: Array, inputs: Array) -> Array:
    # Clipping halves the gradient at a limit, where both values of an indicator lie.
    wider_limits = limits + np.array([[-1], [1]], np.float32)

    def sum_predictions(inputs: Array) -> Array:
        return gated_network.apply_members(params, wider_limits, inputs).mean(0).sum()

    return jax.grad(sum_predictions)(inputs)


def _predict_out_of_fold(params: PyTree, buffers: PyTree, batch: FoldBatch) -> Array:
    outputs = gated_network.apply_members(params, buffers["limits"], batch.data.inputs)
    return cross_fitting.select_out_of_fold(outputs[..., 0], batch.fold)


def _compute_member_losses(
    params: PyTree, buffers: PyTree, batch: FoldBatch
) -> Float[Array, "members blocks slots"]:
    """Return each whitened row's negative log density, at the member's optimal noise variance."""
    matrices, whitened_outcomes = batch.data.targets
    outputs = gated_network.apply_members(params, buffers["limits"], batch.data.inputs)
    whitened_outputs = (matrices * outputs[..., None, :, 0]).sum(-1)
    squared_errors = (whitened_outcomes - whitened_outputs) ** 2
    row_count = matrices.any(-1).sum()
    variance = squared_errors.sum((1, 2), keepdims=True) / row_count + 1e-12
    variance = jax.lax.stop_gradient(variance)
    return (squared_errors / variance + jnp.log(variance)) / 2


def _whiten_blocks(
    trainer: EnsembleTrainer, state: TrainState, row_indices: np.ndarray
) -> list[np.ndarray]:
    """Return `_whiten_batch` of the blocks in `row_indices`, from calls of one shape."""
    block_count, slot_count = row_indices.shape
    batch_size = max(_BATCH_ROWS // slot_count, 1)
    padding = (0, -block_count % batch_size), (0, 0)
    padded_indices = np.pad(row_indices, padding, constant_values=PADDING)
    batches = trainer.training_batches
    outputs = [
        _whiten_batch(trainer.model, state.params, state.buffers, batches.gather(indices))
        for indices in padded_indices.reshape(-1, batch_size, slot_count)
    ]
    return [np.concatenate(chunks)[:block_count] for chunks in zip(*outputs, strict=True)]


@jit_with_fast_compile(static_argnums=0)
def _whiten_batch(
    model: BaseModel, params: PyTree, buffers: PyTree, batch: Batch
) -> tuple[Array, Array, Array]:
    """Return each block's whitening matrix, and its whitened residuals and linear terms."""
    terms, visits = model.evaluate_batch(params, buffers, batch)
    residuals = population.compute_residuals(batch, terms, buffers["weights"])
    identity = jnp.eye(residuals.shape[1]) + jnp.zeros_like(residuals[..., None])
    columns = jnp.dstack([residuals, batch.values[..., 0] - residuals, identity])
    innovations = subject_process.compute_innovations(model.form, params, buffers, visits, columns)
    whitened = innovations.columns * jnp.sqrt(innovations.precision)[..., None]
    return whitened[..., 2:], whitened[..., 0], whitened[..., 1]
