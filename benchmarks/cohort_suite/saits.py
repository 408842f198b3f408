"""A neural baseline: SAITS (Du, Côté and Liu), as PyPOTS implements it."""

import numpy as np
import torch
from pypots.imputation import SAITS

from cohort_suite.baselines import OutcomeArrays, Panel
from cohort_suite.studies import SKEWED_KINDS

# The fraction of the observed cells that is held out to select the epoch.
_VALIDATION_FRACTION = 0.05
_ARCHITECTURE = {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_k": 16, "d_v": 16, "d_ffn": 128}


def predict_saits(panel: Panel) -> OutcomeArrays:
    """Impute each subject as a padded sequence of standardized outcomes, time and covariates.

    Skewed outcomes are log-transformed, and discrete ones are one-hot encoded.
    """
    skewed_names = [name for name, kind in panel.kinds.items() if kind in SKEWED_KINDS]
    blocks = {
        name: panel.transform_outcome(name, values) if name in skewed_names else values
        for name, values in panel.outcomes.items()
    }
    column_labels = panel.label_columns(blocks)
    inputs = np.column_stack([*blocks.values(), panel.covariates])
    mean = np.nanmean(inputs, 0)
    scale = np.nanstd(inputs, 0) + 1e-9
    shape = panel.subject_indices.max() + 1, panel.visit_indices.max() + 1, len(column_labels)
    sequences = np.full(shape, np.nan)
    sequences[panel.subject_indices, panel.visit_indices] = (inputs - mean) / scale

    completed_sequences = impute_sequences(sequences, column_labels)
    completed = mean + scale * completed_sequences[panel.subject_indices, panel.visit_indices]

    predictions = {name: completed[:, column_labels == name] for name in blocks}
    for name in skewed_names:
        offset = np.exp(panel.transform_outcome(name, np.zeros((1, 1))))
        predictions[name] = np.exp(predictions[name]) - offset
    return predictions


def impute_sequences(
    sequences: np.ndarray,
    column_labels: np.ndarray,
    training_sequences: np.ndarray | None = None,
    epochs: int = 300,
) -> np.ndarray:
    """Return `sequences`, of shape (subjects, visits, features), with missing values imputed.

    The model is fitted to `training_sequences`, by default `sequences`. Features with the same
    entry in `column_labels` are held out together for validation, and those with "" never are.
    """
    torch.manual_seed(0)
    if training_sequences is None:
        training_sequences = sequences
    labels, label_indices = np.unique(column_labels, return_inverse=True)
    uniform_samples = np.random.default_rng(0).random((*training_sequences.shape[:2], len(labels)))
    is_selected = (uniform_samples < _VALIDATION_FRACTION)[..., label_indices]
    inputs = np.where(is_selected & (column_labels != ""), np.nan, training_sequences)
    model = SAITS(
        *inputs.shape[1:],
        **_ARCHITECTURE,
        dropout=0.1,
        epochs=epochs,
        patience=epochs // 10,
        verbose=False,
    )
    model.fit({"X": inputs}, {"X": inputs, "X_ori": training_sequences})
    return model.impute({"X": sequences})
