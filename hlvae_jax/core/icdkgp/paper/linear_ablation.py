"""Training the paper's model beside linear terms, as in `replace(PAPER, linear=True)`.

The linear terms are fitted first, so that the networks learn only their residuals.
"""

from functools import partial

import jax
import numpy as np

from hlvae_jax.core.icdkgp.common.trainer import Trainer
from hlvae_jax.core.icdkgp.paper import networks, stages
from hlvae_jax.core.training.loop import FitResult
from hlvae_jax.core.training.steps import TrainState

_LINEAR_GROUPS = "linear", "subject_process", "noise"
_LINEAR_EPOCHS = 10
_ENCODER_EPOCHS = 10
_DISABLED_LOG_VARIANCE = -30.0


def train_with_linear_terms(
    rng: np.random.Generator, trainer: Trainer, state: TrainState
) -> TrainState:
    """Run the stages, and retain each only if `stages.improves_validation_loss` accepts it."""
    runner = trainer.options.stages
    stage_fns = {"linear": _train_linear_stage, **stages.select_stages(trainer.model.form)}
    best_loss = np.inf
    with runner:
        for name, stage_fn in stage_fns.items():
            result = runner.run_stage(
                name, partial(stage_fn, rng, trainer, jax.tree.map(np.copy, state))
            )
            loss = min(result.validation_loss)
            if stages.improves_validation_loss(trainer, name, loss, best_loss):
                state = jax.device_get(result.state)
                best_loss = loss
            elif name == "kernel":
                break
        runner.raise_if_interrupted()
        if not state.buffers["on"]["gp"]:
            state = _train_encoder(rng, trainer, state)
    return state


def _train_linear_stage(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> FitResult:
    state = stages.reinitialize_gp(rng, trainer, state)
    return trainer.train_stage("linear", state, _LINEAR_GROUPS, _LINEAR_EPOCHS)


def _train_encoder(rng: np.random.Generator, trainer: Trainer, state: TrainState) -> TrainState:
    """Train the encoder without the slopes, for the clusters of a model whose GP was rejected.

    Otherwise the encoder would remain the random map that it was initialized as.
    """
    without_slopes = jax.tree.map(np.copy, state)
    without_slopes.params["linear"]["log_amplitude"] = _DISABLED_LOG_VARIANCE
    result = trainer.train_stage("encoder", without_slopes, stages.GP_GROUPS, _ENCODER_EPOCHS, gp=1)
    if result.interrupted:
        raise KeyboardInterrupt
    encoder_params = jax.device_get(networks.select_encoder_params(result.state.params))
    state = TrainState(state.params | encoder_params, state.buffers | {"encoder_trained": 1.0}, ())
    return stages.reinitialize_gp(rng, trainer, state)
