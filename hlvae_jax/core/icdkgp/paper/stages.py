"""The paper's three training stages: the GP, the mean, and the GP with inducing clusters.

Each stage may modify the `state` that it receives.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import PyTree

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.icdkgp.common import initialization
from hlvae_jax.core.icdkgp.common.config import LATENT_SIZE, Form
from hlvae_jax.core.icdkgp.common.kmeans import fit_kmeans
from hlvae_jax.core.icdkgp.common.trainer import MIN_LOG_DENSITY_GAIN, VARIANCE_GROUPS, Trainer
from hlvae_jax.core.icdkgp.paper import networks
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.steps import TrainState

StageFn = Callable[[np.random.Generator, Trainer, TrainState], FitResult]

GP_GROUPS = *VARIANCE_GROUPS, "encoder", "subjects", "centres"  # all parameters except μ's

_SAMPLED_ROW_COUNT = 2048

_compute_latent_points = jit_with_fast_compile(static_argnums=0)(networks.compute_latent_points)


def select_stages(form: Form) -> dict[str, StageFn]:
    """Return the stages that `form` runs, by name and in order."""
    stage_fns: dict[str, StageFn] = {"kernel": train_kernel_stage}
    if form.stages > 1 and form.n_states > 0:
        stage_fns["mean"] = train_mean_stage
    if form.stages > 2:
        stage_fns["clusters"] = train_cluster_stage
    return stage_fns


def improves_validation_loss(
    trainer: Trainer, name: str, loss: float, previous_loss: float
) -> bool:
    """Return whether the stage `name` lowered the validation loss by more than chance would.

    The cluster stage serves another purpose, so it passes unless it clearly raised the loss.
    """
    margin = MIN_LOG_DENSITY_GAIN / trainer.validation_mask.sum()
    threshold = previous_loss + margin if name == "clusters" else previous_loss - margin
    return bool(loss < threshold)


def train_kernel_stage(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> FitResult:
    """Run stage 1: the zero-mean deep-kernel GP. Beside linear terms, it starts at noise level."""
    if trainer.model.form.linear:
        for term in state.params["kernel"]:
            term["log_amplitude"] = state.params["noise"]["log_variance"]
    return trainer.train_stage("kernel", state, GP_GROUPS, gp=1)


def train_mean_stage(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> FitResult:
    """Run stage 2: μ on the frozen latent points. Without linear terms, it replaces the GP."""
    latent_points = _sample_latent_points(trainer, state.params)
    state.buffers["frozen"] = networks.freeze_encoder(state.params, latent_points)
    if trainer.model.form.linear:
        return trainer.train_stage("mean", state, ("mean", *VARIANCE_GROUPS), gp=1, mean=1)
    return trainer.train_stage("mean", state, ("mean",), gp=0, mean=1)


def train_cluster_stage(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> FitResult:
    """Run stage 3: the GP with inducing clusters, around the frozen μ."""
    if not trainer.model.form.linear:
        for term in state.params["kernel"]:
            term["log_amplitude"] = 0.0
    state = reinitialize_gp(rng, trainer, state)
    return trainer.train_stage("clusters", state, GP_GROUPS, gp=1, clusters=1)


def reinitialize_gp(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> TrainState:
    """Move the centers among the latent points, and reset the GP's weights.

    If no network has been trained, the lengthscale becomes the points' standard deviation.
    """
    params, buffers = state[:2]
    form = trainer.model.form
    points = _sample_latent_points(trainer, params)
    if form.kmeans:
        centers, _ = fit_kmeans(rng, points, form.n_clusters)
    else:
        centers = rng.permutation(np.unique(points, axis=0))[: form.n_clusters]
    if not buffers["on"]["gp"] and not buffers["on"]["mean"]:
        std = np.sqrt(points[:, :LATENT_SIZE].var(0).sum()) + 1e-3
        params["kernel"][0]["factors"][0]["log_lengthscale"] = np.full(LATENT_SIZE, np.log(std))
    linear_weight_count = len(buffers["weights"]) - len(params["centres"])
    weights = np.pad(buffers["weights"][:linear_weight_count], (0, len(centers)))
    weight_buffers = initialization.init_weight_posterior(len(weights)) | {"weights": weights}
    return TrainState(params | {"centres": centers}, buffers | weight_buffers, ())


def _sample_latent_points(trainer: Trainer, params: PyTree) -> np.ndarray:
    """Return the latent points of evenly spaced training rows."""
    data = trainer.training_batches.data
    # A small dataset repeats its rows, so that the call has one shape for any data.
    row_indices = np.linspace(0, len(data) - 1, _SAMPLED_ROW_COUNT).astype(int)
    sample = data[row_indices]
    params = initialization.to_float_arrays(params)
    points = _compute_latent_points(trainer.model.form, params, sample.covariates, sample.subject)
    _, distinct_indices = np.unique(row_indices, return_index=True)
    return np.asarray(points)[distinct_indices]
