"""Fitting the default model: deep kernels, a mixed model of their residuals, and a correction."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from hlvae_jax.core.data import history
from hlvae_jax.core.data.dataset import Dataset, split_long_series
from hlvae_jax.core.icdkgp.common import calibration, initialization, population, subject_process
from hlvae_jax.core.icdkgp.common.trainer import (
    FitOptions,
    sample_validation_mask,
    to_prediction_state,
)
from hlvae_jax.core.icdkgp.ensemble import correction, deep_kernel, subject_clusters
from hlvae_jax.core.icdkgp.ensemble.model import MIXED_MODEL_GROUPS, EnsembleModel
from hlvae_jax.core.icdkgp.ensemble.trainer import EnsembleTrainer
from hlvae_jax.core.predictive.prediction import infer_latents
from hlvae_jax.core.training.steps import TrainState

_WARMUP_EPOCHS = 4  # the deep kernels need only approximate correlations
_MAX_CALIBRATION_ROWS = 8192
_MAX_CLUSTERED_SUBJECTS = 2048


def fit_ensemble_model(
    rng: np.random.Generator, model: EnsembleModel, data: Dataset, options: FitOptions
) -> TrainState:
    """Fit `model` to `data`, which is sorted by subject and time, and return its state."""
    training_data = split_long_series(data) if model.form.courses else data
    validation_mask = sample_validation_mask(rng, training_data, 1, by_subject=True)
    trainer = EnsembleTrainer(model, training_data, validation_mask, options)
    state = initialization.init_state(rng, model, training_data, options.input_count)
    state, offsets = _train_additive_terms(rng, trainer, state)

    with options.stages:
        predictions = correction.predict_masked_copies(rng, model, state, training_data, offsets)
        if model.form.calibrate:
            subsample = rng.permutation(len(predictions.row_indices))[:_MAX_CALIBRATION_ROWS]
            true_values = training_data.values[predictions.row_indices[subsample]]
            components = predictions.components.take(subsample)
            fitted_calibration = calibration.fit_calibration(components, true_values)
            state.buffers["calibration"] = initialization.to_float_arrays(fitted_calibration)

        train_fn = partial(correction.train_correction, rng, trainer, state, predictions)
        params, buffers = options.stages.run_stage("correction", train_fn).state[:2]
        if buffers.pop("is_retained"):
            time = data.covariates[:, 0]
            buffers["last_visit_quantiles"] = history.compute_last_visit_quantiles(
                data.subject, time
            )
            state.params["correction"] = params
            state.buffers["correction"] = buffers
        state.buffers["groups"] = _fit_clusters(rng, model, state, data)
    return state


def _train_additive_terms(
    rng: np.random.Generator, trainer: EnsembleTrainer, state: TrainState
) -> tuple[TrainState, np.ndarray]:
    """Return the state for prediction without a correction, and the deep kernels' offsets.

    The offsets are out of fold, so later stages treat each row as if it were new.
    """
    stages = trainer.options.stages
    data = trainer.data
    initial_switches = state.buffers["on"]
    deep_kernels = None
    offsets = np.zeros(len(data), np.float32)
    with stages:
        train_fn = partial(
            trainer.train_stage, "start", state, MIXED_MODEL_GROUPS, _WARMUP_EPOCHS, jumps=0
        )
        state = jax.device_get(stages.run_stage("start", train_fn).state)

        result = stages.run_stage(
            "kernel", partial(deep_kernel.train_deep_kernels, rng, trainer, state)
        )
        if result.state.buffers["weight"]:
            deep_kernels = result.state
            offsets = deep_kernels.buffers.pop("offsets")
            state.buffers["sensitivity"] = deep_kernels.buffers.pop("sensitivity")
            trainer = replace(trainer, data=replace(data, values=data.values - offsets[:, None]))

        restarted_state = state._replace(buffers=state.buffers | {"on": initial_switches})
        state = stages.run_stage(
            "linear", partial(trainer.train_mixed_model, restarted_state)
        ).state

    state = to_prediction_state(trainer.solve_weights(state, trainer.training_batches))
    state.buffers["paths"] = subject_process.build_path_offsets(bool(state.buffers["on"]["jumps"]))
    if deep_kernels is not None:
        state.params["ensemble"] = deep_kernels.params
        state.buffers["ensemble"] = deep_kernels.buffers
        state.buffers["on"]["gp"] = np.float32(1)
    return state, offsets


def _fit_clusters(
    rng: np.random.Generator, model: EnsembleModel, state: TrainState, data: Dataset
) -> subject_clusters.Clusters:
    """Cluster a sample of the subjects. An input's relevance is its slope plus its gate."""
    subjects = rng.permutation(data.subject[-1] + 1)[:_MAX_CLUSTERED_SUBJECTS]
    data = data[np.isin(data.subject, subjects)]
    params, buffers = jax.device_get(state[:2])
    slope_scales = np.asarray(population.compute_slope_scales(params))
    relevance = abs(buffers["weights"][: len(slope_scales)] * slope_scales)
    if "ensemble" in params:
        gates = np.exp(params["ensemble"]["log_gates"]["inputs"]).mean(0)
        relevance += buffers["ensemble"]["weight"] * gates
    predictions = infer_latents(model, state, data).mean.mean(1)
    return subject_clusters.fit_clusters(rng, data, predictions, relevance, model.form.n_clusters)
