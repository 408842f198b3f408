"""The names of `import hlvae_jax as hl`."""

from hlvae_jax.core import ConvergenceError, ConvergenceWarning, DivergenceError
from hlvae_jax.core.predictive.pooling import pool
from hlvae_jax.table.encoding.custom import Custom
from hlvae_jax.table.estimators.hlvae import HLVAE
from hlvae_jax.table.estimators.icdkgp import ICDKGP
from hlvae_jax.table.estimators.loading import load
from hlvae_jax.table.frames.errors import InputError
from hlvae_jax.table.reports import plots
from hlvae_jax.table.reports.evaluation import evaluate
from hlvae_jax.table.results.effects import Effects
from hlvae_jax.table.results.prediction import Prediction
from hlvae_jax.table.results.trajectories import Trajectories
from hlvae_jax.table.schema.kinds import Bounded, Categorical, Count, Ordinal, Positive, Real, Score

__all__ = [
    "HLVAE",
    "ICDKGP",
    "Bounded",
    "Categorical",
    "ConvergenceError",
    "ConvergenceWarning",
    "Count",
    "Custom",
    "DivergenceError",
    "Effects",
    "InputError",
    "Ordinal",
    "Positive",
    "Prediction",
    "Real",
    "Score",
    "Trajectories",
    "evaluate",
    "load",
    "plots",
    "pool",
]
