"""Plots of a model and its predictions. Each draws on `ax`, or on new axes, and returns them."""

from hlvae_jax.table.reports.diagnostic_plots import calibration, traces, training
from hlvae_jax.table.reports.effect_plots import effect, shares, tipping_points, trajectories
from hlvae_jax.table.reports.imputation_plots import distributions, missingness, subject

__all__ = [
    "calibration",
    "distributions",
    "effect",
    "missingness",
    "shares",
    "subject",
    "tipping_points",
    "traces",
    "training",
    "trajectories",
]
