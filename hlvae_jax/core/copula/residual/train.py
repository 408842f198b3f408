"""Cross-fitted training of the residual network, and the stacking of its mixture weights."""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.random import create_numpy_rng
from hlvae_jax.core.copula.model import Joint
from hlvae_jax.core.copula.residual import network, step_function
from hlvae_jax.core.copula.residual.examples import Cells, TrainingCells
from hlvae_jax.core.copula.residual.model import MixtureWeightBuffers
from hlvae_jax.core.data import history
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.training import cross_fitting
from hlvae_jax.core.training.cross_fitting import FoldBatch
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.steps import Optimizer, TrainState

_MIN_EARLY_STOPPING_EPOCHS = 6
_MAX_VALIDATION_CELLS = 2**12
_SQUARED_ERROR_WEIGHT = 1.0  # the log score alone neglects the widest cells, which decide the RMSE
_HUBER_THRESHOLD = 3.0  # standard deviations, beyond which an error counts linearly

# The copula model was fitted to the training cells, so it is more accurate there than on new ones.
# Its means therefore get noise, in multiples of their posterior standard deviation.
_TRAINING_NOISE_SCALE = 2.5
_HELD_OUT_NOISE_SCALE = 1.8  # about the error on new cells

_MAX_STACKING_CELLS = 2**16
_WEIGHT_GRID = np.linspace(0, 0.95, 11)  # the copula model always retains a positive weight
_WEIGHT_PENALTY = 3.0  # in log score per unit of weight, so that a chance gain gives weight 0
_WEIGHT_PRIOR_STD = 0.2  # of one latent's weight about the common weight
_MAX_ABS_LOG_RATIO = 5.0  # limits the influence of one outlier


class NetworkSize(NamedTuple):
    """The dimensions of the ensemble and of its batches."""

    member_count: int
    width: int  # hidden units
    depth: int  # residual layers
    batch_size: int  # cells


def train_residual_network(
    key: PRNGKeyArray,
    model: Joint,
    state: TrainState,
    data: Dataset,
    *,
    size: NetworkSize,
    optimizer: Optimizer,
    epochs: int,
    steps_per_epoch: int,
    progress: bool | None = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> FitResult:
    """Train the residual network of the fitted copula `model` on sorted `data`.

    The loss is the log score plus the squared error (for levels, the Brier score). The buffers
    of the result are the network's mixture weights.
    """
    rng = create_numpy_rng(key)
    latent_count = len(model.latent_column_indices)
    cells = TrainingCells(rng, model, state, data)
    params = _init_members(rng, cells, latent_count, size)
    held_out_indices = np.flatnonzero(cells.fold < size.member_count)
    held_out_indices = rng.permutation(held_out_indices)[:_MAX_STACKING_CELLS]
    held_out_noise = _HELD_OUT_NOISE_SCALE * rng.standard_normal(len(cells.fold), np.float32)

    def gather_cells(indices: np.ndarray, training_rng: np.random.Generator | None) -> Cells:
        if training_rng is None:
            return cells.gather_cells(indices, held_out_noise[indices])
        noise = _TRAINING_NOISE_SCALE * training_rng.standard_normal(len(indices), np.float32)
        return cells.gather_cells(indices, noise)

    examples = cross_fitting.Examples(gather_cells, cells.fold, size.batch_size)
    result = cross_fitting.train_ensemble(
        key,
        cross_fitting.Objective(_compute_member_losses, _compute_validation_losses),
        params,
        cells.step_function,
        examples,
        held_out_indices[:_MAX_VALIDATION_CELLS],
        optimizer,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        patience=max(_MIN_EARLY_STOPPING_EPOCHS, epochs // 3),
        progress=progress,
        checkpoint=checkpoint,
        description=(state[:2], vars(data)),
    )
    params = result.state.params

    # Past the next visit, the network could improve its score through attrition bias.
    stacking_indices = held_out_indices[~cells.is_past_next_visit[held_out_indices]]
    log_ratios = -cross_fitting.evaluate_examples(
        _compute_validation_losses, params, cells.step_function, examples, stacking_indices
    ).astype(float)
    latent_index = cells.latent_index[stacking_indices]
    is_forecast = cells.is_forecast[stacking_indices]
    latent_weights = [
        _fit_mixture_weights(log_ratios[mask], latent_index[mask], latent_count)
        for mask in (~is_forecast, is_forecast)
    ]
    buffers = MixtureWeightBuffers(
        latent_weights=np.array(latent_weights, np.float32),
        last_visit_quantiles=history.compute_last_visit_quantiles(
            data.subject, data.covariates[:, 0]
        ),
        typical_time_step=np.float32(cells.time_step),
    )
    mean_member_losses = [loss / size.member_count for loss in result.training_loss]
    return result._replace(state=TrainState(params, buffers, ()), training_loss=mean_member_losses)


def _init_members(
    rng: np.random.Generator, cells: TrainingCells, latent_count: int, size: NetworkSize
) -> PyTree:
    """Return the initial parameters of all members, stacked along the first axis."""
    inputs = cells.gather_cells(np.arange(1), np.zeros(1)).inputs
    members = [
        network.init(rng, inputs, latent_count, size.width, size.depth)
        for _ in range(size.member_count)
    ]
    return jax.tree.map(lambda *leaves: np.stack(leaves, dtype=np.float32), *members)


def _fit_mixture_weights(
    log_ratios: np.ndarray, latent_index: np.ndarray, latent_count: int
) -> Float[np.ndarray, " latents"]:
    """Return the network's weight w in each latent, by stacking on the cells' `log_ratios`.

    A cell's gain in log score is log(1 − w + w · ratio). A penalized grid search finds a common w
    first. Unless that is 0, each latent then gets the best w under a normal prior about it.
    """
    log_scores = np.log1p(_WEIGHT_GRID[:, None] * np.expm1(log_ratios))
    common_index = (log_scores.sum(1) - _WEIGHT_PENALTY * _WEIGHT_GRID).argmax()
    if common_index == 0:
        return np.zeros(latent_count)
    prior_penalty = (_WEIGHT_GRID - _WEIGHT_GRID[common_index]) ** 2 / (2 * _WEIGHT_PRIOR_STD**2)
    latent_scores = np.array(
        [np.bincount(latent_index, cell_scores, latent_count) for cell_scores in log_scores]
    )
    return _WEIGHT_GRID[(latent_scores - prior_penalty[:, None]).argmax(0)]


def _compute_member_losses(
    params: PyTree, buffers: step_function.StepFunction, batch: FoldBatch
) -> Float[Array, "members cells"]:
    """Return each cell's weight × (its mean's pseudo-Huber loss − its log likelihood ratio)."""
    inputs, intervals, value, weight = batch.data

    def compute_losses(member_params: PyTree) -> Array:
        mixture = network.build_mixture(network.apply_member(member_params, inputs), inputs)
        log_ratios = network.compute_log_likelihood_ratio(mixture, inputs, intervals)
        mean = step_function.compute_mean(buffers, mixture, inputs.latent_index)
        error = (mean - value) / _HUBER_THRESHOLD
        huber_scale = _SQUARED_ERROR_WEIGHT * 2 * _HUBER_THRESHOLD**2
        return weight * (huber_scale * (jnp.sqrt(1 + error**2) - 1) - log_ratios)

    return jax.vmap(compute_losses)(params)


def _compute_validation_losses(
    params: PyTree, buffers: PyTree, batch: FoldBatch
) -> Float[Array, " cells"]:
    """Return minus the clipped out-of-fold log likelihood ratio of each cell."""
    inputs, intervals, *_ = batch.data
    member_outputs = jax.vmap(network.apply_member, (0, None))(params, inputs)
    raw_outputs = cross_fitting.select_out_of_fold(member_outputs.mT, batch.fold).T
    mixture = network.build_mixture(raw_outputs, inputs)
    log_ratios = network.compute_log_likelihood_ratio(mixture, inputs, intervals)
    return -log_ratios.clip(-_MAX_ABS_LOG_RATIO, _MAX_ABS_LOG_RATIO)
