"""The model for the MNIST studies, with its training and prediction functions."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from hlvae_jax import core
from hlvae_jax.core import likelihoods, networks
from hlvae_jax.datasets.digits import LEVEL_COUNT, SIDE, DigitStudy, Task

# With a lower minimum variance, the black background dominates the gradient.
REAL_PIXEL_OPTIONS: dict[str, Any] = {"unit_interval": True, "min_variance": 5e-3}

_BATCH_ROWS = 100
_LATENT_COUNT = 32
_MIN_WIDE_LAYER_UNITS = 100


def build_digit_model(
    prior: core.Prior, categorical_mask: np.ndarray, inference: str
) -> core.Model:
    """Return a model with the paper's likelihoods and the network sizes of its authors' code."""
    real_indices = np.flatnonzero(~categorical_mask).tolist()
    categorical_indices = np.flatnonzero(categorical_mask).tolist()
    real_head = likelihoods.Gaussian(real_indices, **REAL_PIXEL_OPTIONS)
    categorical_head = likelihoods.Categorical(categorical_indices, LEVEL_COUNT)
    likelihood = core.Likelihood([real_head, categorical_head])
    encoder = networks.ConvEncoder(_LATENT_COUNT, likelihood.input_columns, (SIDE, SIDE))
    decoder = networks.ConvDecoder((SIDE, SIDE))
    # The decoder uses latents with a low initial variance from the first step. Without real pixels,
    # latents with a high one may collapse to the prior.
    if inference == "structured" or not real_indices:
        encoder = encoder.clone(start_variance=0.02)
    if inference == "minibatch":
        return core.Model(likelihood, prior, encoder, decoder, core.Minibatch(natural_step=0.05))
    if inference != "structured":
        raise ValueError(f"inference must be 'structured' or 'minibatch', not {inference!r}.")
    readout = networks.MotionReadout(likelihood, (SIDE, SIDE)) if prior.subject.terms else None
    prior = replace(prior, noise=0.1, learn_noise=True, amplitude=0.3)
    method = core.Structured(hide_cells=0.05, hide_futures=0.6, hidden_weight=2.0, readout=readout)
    return core.Model(likelihood, prior, encoder, decoder, method)


def fit_digits(
    key: PRNGKeyArray, model: core.Model, study: DigitStudy, epochs: int, **options: Any
) -> core.FitResult:
    """Call `core.fit` with a learning rate that warms up, and then decays until the last epoch.

    `examples/health_mnist.py` shows it in use.

    Parameters
    ----------
    key, model, study, epochs
        The random key, the model, its data and the number of epochs. The study's validation images
        select the best epoch.
    **options
        Keyword arguments of `core.fit`.

    Returns
    -------
    A `core.FitResult`.
    """
    step_count = epochs * len(model.inference.batches(model, study.train, _BATCH_ROWS))
    layer_sizes = getattr(model.encoder, "hidden", ())
    if isinstance(model.inference, core.Structured):
        optimizer = core.optimizers.annealed(step_count, weight_decay=0.25)
    elif any(size < _MIN_WIDE_LAYER_UNITS for size in layer_sizes):
        # The default learning rate deactivates every unit of a narrow layer, such as L-VAE's.
        optimizer = core.optimizers.annealed(step_count, 1e-3, speed=9.0)
    else:
        optimizer = core.optimizers.annealed(step_count)
    fit_options = {"batch_rows": _BATCH_ROWS, "optimizer": optimizer} | options
    return core.fit(
        key, model, study.train, epochs=epochs, validation=study.validation, **fit_options
    )


def predict_digits(
    model: core.Model, state: core.TrainState, study: DigitStudy, task: Task, n_draws: int = 16
) -> tuple[np.ndarray, np.ndarray]:
    """Predict the held-out images. `examples/temporal_mnist.py` shows it in use.

    Parameters
    ----------
    model, state, study
        A fitted model, and the study that it was fitted to.
    task, n_draws
        `study.impute` or `study.future`, and the number of latent draws to average over.

    Returns
    -------
    The point predictions and the log density of the truth. Both are NaN in the other rows.
    """
    latents = core.infer_latents(model, state, task.given).take(study.unseen)
    predictions, log_density = np.full((2, *study.truth.shape), np.nan, np.float32)
    predictions[study.unseen] = core.predict(model, state, latents, n_draws=n_draws)
    truth = study.truth[study.unseen]
    log_density[study.unseen] = core.log_predictive(model, state, latents, truth, n_draws=n_draws)
    return predictions, log_density
