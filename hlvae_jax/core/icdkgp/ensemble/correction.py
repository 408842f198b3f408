"""Training the correction: networks that shift and scale a prediction, given its context.

They learn from masked copies of the subjects. The same copies calibrate the predictions.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from hlvae_jax.core.data import masks
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.icdkgp.common import link_functions
from hlvae_jax.core.icdkgp.common.conditioning import MixtureComponents
from hlvae_jax.core.icdkgp.common.trainer import MIN_LOG_DENSITY_GAIN
from hlvae_jax.core.icdkgp.ensemble import ensemble_terms, gated_network
from hlvae_jax.core.icdkgp.ensemble.model import EnsembleModel
from hlvae_jax.core.icdkgp.ensemble.trainer import EnsembleTrainer, NetworkData, build_objective
from hlvae_jax.core.training import cross_fitting
from hlvae_jax.core.training.cross_fitting import FoldBatch
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.steps import TrainState

_TARGET_ROW_COUNT = 2**15  # a smaller table is copied to this size
_MAX_COPIES = 16
_MAX_ROWS = 2**17  # a larger table is subsampled
_MAX_COVARIATE_CELLS = 2**25
_TRUNCATED_FRACTION = 0.4  # of the copies
_FIRST_VISIT_WEIGHT = 0.3  # see `masks.compute_cutoff`
_MASK_RATE_RANGE = 0.1, 0.6  # of the fraction of held-out visits in any other copy

_MAX_EPOCHS = 50
_LINK_GRID = np.linspace(-10, 10, 321, dtype=np.float32)  # on which the inverse link is tabulated
_SQUARED_ERROR_WEIGHT = 3.0  # relative to the log score
_HUBER_THRESHOLD = 8.0  # root mean squared errors, beyond which an error counts linearly
_UNBOUNDED_OFFSET = 1e6  # moves the upper bound of the mean out of reach


class HeldOutPredictions(NamedTuple):
    """Predictions of the rows that were held out of their subjects' copies."""

    components: MixtureComponents
    context: Float[np.ndarray, "rows features"]
    row_indices: Int[np.ndarray, " rows"]  # in the training data


class _Targets(NamedTuple):
    """What the loss needs of each uncorrected prediction."""

    z_scores: Float[Array, "*rows components"]  # of the true value
    log_prefactor: Float[Array, "*rows components"]  # log(weight / scale)
    mean: Float[Array, "*rows"]  # averaged over the components, as is `scale`
    scale: Float[Array, "*rows"]
    upper_bound: Float[Array, "*rows 1"]
    error: Float[Array, "*rows"]  # of the mean on the data's scale, in root mean squared errors


def predict_masked_copies(
    rng: np.random.Generator,
    model: EnsembleModel,
    state: TrainState,
    data: Dataset,
    offsets: np.ndarray,
) -> HeldOutPredictions:
    """Mask copies of the subjects of sorted `data`, and predict the held-out rows.

    The out-of-fold `offsets` replace the deep kernels, which were trained on these rows.
    """
    _, first_rows, _, visit_counts = np.unique_all(data.subject)
    max_rows = min(_MAX_ROWS, _MAX_COVARIATE_CELLS / data.covariates.shape[1])
    copies_per_subject = np.clip(_TARGET_ROW_COUNT / len(data), 1, _MAX_COPIES)
    copies_per_subject = min(copies_per_subject, max_rows / len(data))
    subjects = masks.sample_subjects(rng, len(first_rows), copies_per_subject)
    copies = masks.SubjectCopies.from_ranges(first_rows[subjects], visit_counts[subjects])

    # A copy is truncated or thinned, never both, so one sample sets its cutoff or its rate.
    truncation_samples, amount_samples = rng.random((2, len(subjects)))[:, copies.copy_index]
    is_truncated = truncation_samples < _TRUNCATED_FRACTION
    visit_count = visit_counts[subjects][copies.copy_index]
    cutoff = masks.compute_cutoff(is_truncated, amount_samples, visit_count, _FIRST_VISIT_WEIGHT)
    mask_rate = np.where(is_truncated, 0, np.interp(amount_samples, [0, 1], _MASK_RATE_RANGE))
    held_out_mask = masks.generate_mask(
        copies.visit_index, cutoff, mask_rate[:, None], rng.random((len(cutoff), 1))
    )
    input_data = copies.apply_mask(data[copies.row_indices], held_out_mask)

    def predict_batch(batch_rows: np.ndarray, batch: Batch) -> PyTree:
        offset = offsets[copies.row_indices[batch_rows.clip(0)]]
        return model.infer_uncorrected(state.params, state.buffers, batch, offset)

    components, context = model.batches(input_data).map_batches(predict_batch)
    is_within_horizon = copies.visit_index < cutoff + ensemble_terms.MAX_FORECAST_VISITS
    targets = np.flatnonzero(held_out_mask[:, 0] & is_within_horizon)
    return HeldOutPredictions(
        components.take(targets), context[targets], copies.row_indices[targets]
    )


def train_correction(
    rng: np.random.Generator,
    trainer: EnsembleTrainer,
    state: TrainState,
    predictions: HeldOutPredictions,
) -> FitResult:
    """Train the correction of `predictions`, on the log score plus the squared error.

    The result's buffers are the inputs' "limits", and "is_retained": whether the out-of-fold loss
    is clearly lower with the correction.
    """
    targets, buffers = _build_targets(trainer, state, predictions)
    # Each row is a block of one slot.
    network_data = jax.tree.map(
        lambda leaf: leaf[:, None], NetworkData(predictions.context, targets)
    )
    fold = trainer.fold[predictions.row_indices, None]
    objective = build_objective(_compute_member_losses)
    result = trainer.train_networks(
        rng,
        "correction",
        network_data,
        fold,
        objective,
        buffers,
        output_count=2,
        max_epochs=_MAX_EPOCHS,
    )
    params, buffers = result.state[:2]
    examples = trainer.build_examples(network_data, fold)

    def compute_losses(params: PyTree) -> np.ndarray:
        return cross_fitting.evaluate_examples(
            objective.validation_fn, params, buffers, examples, np.arange(len(fold))
        )

    gains = compute_losses(jax.tree.map(np.zeros_like, params)) - compute_losses(params)
    total_gain = gains.mean(dtype=float) * len(np.unique(predictions.row_indices))
    buffers = {"limits": buffers["limits"], "is_retained": total_gain > MIN_LOG_DENSITY_GAIN}
    return result._replace(state=TrainState(params, buffers, ()))


def _build_targets(
    trainer: EnsembleTrainer, state: TrainState, predictions: HeldOutPredictions
) -> tuple[_Targets, PyTree]:
    """Return the loss's targets, and its buffers: the quadrature and the inverse link's table."""
    components = predictions.components
    true_values = trainer.data.values.astype(float)[predictions.row_indices]
    inverse_link_fn = trainer.options.inverse_link_fn
    if inverse_link_fn is None:
        inverse_link_fn = np.asarray
        components = components._replace(upper_bound=components.upper_bound + _UNBOUNDED_OFFSET)
    means = link_functions.compute_linked_mean(state, components, inverse_link_fn)
    errors = means - inverse_link_fn(true_values)
    rmse = np.sqrt(np.mean(errors**2)) + 1e-30

    calibration = state.buffers["calibration"]
    scale = np.sqrt(calibration["factor"] * components.variance)
    component_weights = np.exp(components.log_weight)
    targets = _Targets(
        z_scores=(true_values - components.mean) / scale,
        log_prefactor=components.log_weight - np.log(scale),
        mean=np.vecdot(component_weights, components.mean),
        scale=np.vecdot(component_weights, scale),
        upper_bound=components.upper_bound,
        error=errors[:, 0] / rmse,
    )
    nodes, weights = link_functions.build_quadrature(float(calibration["freedom"]))
    buffers = {
        "nodes": nodes,
        "weights": weights,
        "freedom": calibration["freedom"],
        "inverse_link": (inverse_link_fn(_LINK_GRID) - inverse_link_fn(np.zeros(1))) / rmse,
    }
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), (targets, buffers))


def _compute_member_losses(
    params: PyTree, buffers: PyTree, batch: FoldBatch
) -> Float[Array, "members blocks slots"]:
    """Return the Student t log score plus the pseudo-Huber loss of the mean on the data's scale."""
    targets = batch.data.targets
    outputs = gated_network.apply_members(params, buffers["limits"], batch.data.inputs)
    shift, log_scale = ensemble_terms.compute_adjustment(outputs)
    scale_factor = jnp.exp(log_scale)

    freedom = buffers["freedom"]
    squared_scores = ((targets.z_scores - shift[..., None]) / scale_factor[..., None]) ** 2
    log_joint = targets.log_prefactor - (freedom + 1) / 2 * jnp.log1p(squared_scores / freedom)

    def compute_linked_mean(location: Array, scale: Array) -> Array:
        transform_fn = link_functions.build_node_transform(
            location[..., None], scale[..., None], targets.upper_bound
        )
        values = _interpolate_table(buffers["inverse_link"], transform_fn(buffers["nodes"]))
        return (values * buffers["weights"]).sum(-1)

    corrected_location = targets.mean + shift * targets.scale
    corrected_scale = scale_factor * targets.scale
    uncorrected_mean = compute_linked_mean(targets.mean, targets.scale)
    corrected_mean = compute_linked_mean(corrected_location, corrected_scale)
    error = targets.error + corrected_mean - uncorrected_mean
    huber_loss = _HUBER_THRESHOLD**2 * (jnp.sqrt(1 + (error / _HUBER_THRESHOLD) ** 2) - 1)
    return log_scale - jax.nn.logsumexp(log_joint, axis=-1) + _SQUARED_ERROR_WEIGHT * huber_loss


def _interpolate_table(table: Array, points: Array) -> Array:
    """Interpolate `table`, which holds a function's values on `_LINK_GRID`, at `points`."""
    points = points.clip(_LINK_GRID[0], _LINK_GRID[-2])
    position = (points - _LINK_GRID[0]) / (_LINK_GRID[1] - _LINK_GRID[0])
    index = position.astype(int)
    return table[index] + (position - index) * jnp.diff(table)[index]
