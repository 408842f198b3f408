"""Model-independent training: gradient steps, the epoch loop, stages, checkpoints and archives."""

from hlvae_jax.core.training.loop import DivergenceError, FitResult, train

__all__ = ["DivergenceError", "FitResult", "train"]
