"""The learned slopes of the marginal transforms."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from scipy import special

from hlvae_jax.core.copula.latent.terms import DataSummary, Parameter, Term
from hlvae_jax.core.copula.terms.sparsity import compute_sparse_log_prior

_NORMAL_SCORE_RANGE = 5  # dividing by it centers the initial log slopes on 0


@dataclass(frozen=True)
class TransformSlopes(Term):
    """The log slope of each segment of each marginal transform, and a power that they follow.

    Attributes
    ----------
    log_slope_std
        The prior standard deviation of a log slope, around the value that gives normal scores.
    power_std
        That of the power p. A transform whose slope is proportional to y^−p has no penalty.
    change_scale
        The scale of a log slope's further change at a knot. Its prior has heavy tails, which allow
        for heaped values and outliers.
    """

    log_slope_std: float = 5.0
    power_std: float = 1.0
    change_scale: float = 0.15

    def init(self, summary: DataSummary) -> dict[str, Parameter]:
        masses = summary.marginal_transforms.knot_masses
        widths = summary.marginal_transforms.widths.astype(float)
        cdf = (masses.cumsum(1) - masses / 2).clip(1e-5, 1 - 1e-5)
        slopes = np.diff(special.ndtri(cdf)).clip(0.02) / np.where(widths > 0, widths, np.inf)
        relative_slopes = slopes * widths.sum(1, keepdims=True) / _NORMAL_SCORE_RANGE
        log_slopes = np.log(np.where(widths > 0, relative_slopes, 1))
        return {
            "log_slopes": Parameter(log_slopes, log_slopes, self.log_slope_std),
            "power": Parameter(np.zeros(len(widths)), 0, self.power_std),
        }

    def compute_log_penalty(self, params: PyTree, summary: DataSummary) -> Array:
        knots = summary.marginal_transforms.knots
        midpoints = (knots[:, 1:] + knots[:, :-1]) / 2
        log_midpoint_steps = jnp.diff(jnp.log(jnp.where(knots[:, :1] > 0, midpoints, 1)))
        changes = jnp.diff(params["log_slopes"]) + params["power"][:, None] * log_midpoint_steps
        interior_knot_mask = jnp.diff(knots)[:, 1:] > 0
        return (compute_sparse_log_prior(changes, self.change_scale) * interior_knot_mask).sum()
