"""Fitting the paper's model: its stages, the compression of its embeddings, and calibration."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jaxtyping import PyTree

from hlvae_jax.core.data.dataset import Dataset, split_long_series
from hlvae_jax.core.icdkgp.common import calibration, initialization
from hlvae_jax.core.icdkgp.common.kmeans import fit_kmeans
from hlvae_jax.core.icdkgp.common.trainer import (
    FitOptions,
    Trainer,
    sample_validation_mask,
    to_prediction_state,
)
from hlvae_jax.core.icdkgp.paper import linear_ablation, stages
from hlvae_jax.core.icdkgp.paper.model import PaperModel
from hlvae_jax.core.predictive.prediction import infer_latents
from hlvae_jax.core.training.steps import TrainState

_ROW_VALIDATION_FRACTION = 2 / 7  # as in L-DKGPR
_SUBJECT_VALIDATION_FRACTION = 0.2
_MAX_STORED_EMBEDDINGS = 64
_CALIBRATION_FOLD_COUNT = 3
_MAX_CALIBRATION_ROWS = 2000


def fit_paper_model(
    rng: np.random.Generator, model: PaperModel, data: Dataset, options: FitOptions
) -> TrainState:
    """Fit `model` to `data`, which is sorted by subject and time, and return its state."""
    form = model.form
    if form.courses:
        data = split_long_series(data)
    # An embedding is learned from its subject's training rows, so no subject can be held out.
    fraction = _ROW_VALIDATION_FRACTION if form.embedding else _SUBJECT_VALIDATION_FRACTION
    validation_mask = sample_validation_mask(rng, data, fraction, by_subject=not form.embedding)
    trainer = Trainer(model, data, validation_mask, options)
    state = initialization.init_state(rng, model, data, options.input_count)
    train_fn = linear_ablation.train_with_linear_terms if form.linear else _train_stages
    state = train_fn(rng, trainer, state)

    state = trainer.solve_weights(state, trainer.training_batches)
    if form.embedding:
        _compress_embeddings(rng, trainer, state)
    if form.calibrate:
        state.buffers["calibration"] = _calibrate_model(rng, trainer, to_prediction_state(state))
    if not form.embedding:  # validation is over, so its rows can inform w too
        state = trainer.solve_weights(state, trainer.build_batches(data))
    return to_prediction_state(state)


def _train_stages(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> TrainState:
    """Run the stages in order. An interrupted stage is retained only if it improves the loss."""
    runner = trainer.options.stages
    previous_loss = np.inf
    with runner:
        for name, stage_fn in stages.select_stages(trainer.model.form).items():
            result = runner.run_stage(
                name, partial(stage_fn, rng, trainer, jax.tree.map(np.copy, state))
            )
            loss = min(result.validation_loss)
            is_better = stages.improves_validation_loss(trainer, name, loss, previous_loss)
            if is_better or not result.interrupted:
                state = jax.device_get(result.state)
                previous_loss = loss
    return state


def _compress_embeddings(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> None:
    """Replace the subjects' embeddings in `state` with weighted k-means centers, in place."""
    encoders = [state.params]
    if trainer.model.form.n_states:
        encoders.append(state.buffers["frozen"])
    training_subjects = np.unique(trainer.data.subject[~trainer.validation_mask])
    embeddings = np.hstack([encoder["subjects"] for encoder in encoders])[training_subjects]
    centers, state.buffers["embedding_weights"] = fit_kmeans(
        rng, embeddings, _MAX_STORED_EMBEDDINGS
    )
    for encoder, encoder_centers in zip(encoders, np.hsplit(centers, len(encoders)), strict=True):
        encoder["subjects"] = encoder_centers


def _calibrate_model(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> PyTree:
    """Calibrate on the validation rows, each fold predicted from its subjects' other rows."""
    subject = trainer.data.subject
    row_mask = np.isin(subject, subject[trainer.validation_mask])
    data = trainer.data[row_mask]
    fold = rng.permutation(len(data)) % _CALIBRATION_FOLD_COUNT
    rows_per_fold = _MAX_CALIBRATION_ROWS // _CALIBRATION_FOLD_COUNT
    predictions = []
    true_values = []
    for fold_index in range(_CALIBRATION_FOLD_COUNT):
        held_out_mask = trainer.validation_mask[row_mask] & (fold == fold_index)
        input_data = replace(data, values=np.where(held_out_mask[:, None], np.nan, data.values))
        scored_rows = rng.permutation(np.flatnonzero(held_out_mask))[:rows_per_fold]
        predictions.append(infer_latents(trainer.model, state, input_data).take(scored_rows))
        true_values.append(data.values[scored_rows])
    components = jax.tree.map(lambda *leaves: np.concatenate(leaves), *predictions)
    return calibration.fit_calibration(components, np.concatenate(true_values))
