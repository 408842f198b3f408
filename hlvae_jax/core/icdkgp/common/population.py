"""The population terms of a row, μ + Φ w, with whitened weights w ~ N(0, I), and its noise.

Φ holds the linear terms and, in the paper's model, the sparse GP's projection. The first
covariates are the inputs, starting with time. Any further columns hold the imputation variances of
the first inputs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.gp import basis, kernels
from hlvae_jax.core.icdkgp.common.config import Form

TREND_KERNEL = kernels.Constant() + kernels.Matern32(0)


class PopulationTerms(NamedTuple):
    """The population terms of a set of rows."""

    mean: Float[Array, "*rows"]  # μ
    features: Float[Array, "*rows weights"]  # Φ
    residual_variance: Float[Array, "*rows"]  # κ − ‖a‖², which the inducing points do not explain
    latent_points: Float[Array, "*rows d"] | None = None  # e, in the paper's model


def count_inputs(params: PyTree) -> int:
    """Return P, the number of covariates that are inputs."""
    if "linear" in params:
        return len(params["linear"]["log_factors"])
    return len(params["encoder"][0]["kernel"])


def compute_slope_scales(params: PyTree) -> Float[Array, " inputs"]:
    """Return each slope's prior standard deviation: a common scale times a factor per input."""
    return jnp.exp((params["linear"]["log_amplitude"] + params["linear"]["log_factors"]) / 2)


def compute_linear_features(params: PyTree, buffers: PyTree, covariates: Array) -> Array:
    """Return the whitened features of the slopes and of the trend in time."""
    knots = buffers["knots"]
    identity = jnp.eye(basis.count_features(knots), dtype=covariates.dtype)
    trend_root = basis.unwhiten_weights(TREND_KERNEL, params["linear"]["trend"], knots, identity)
    trend_features = linalg.matmul(
        basis.compute_features(TREND_KERNEL, knots, covariates), trend_root
    )
    slope_features = covariates[:, : count_inputs(params)] * compute_slope_scales(params)
    return jnp.hstack([slope_features, trend_features])


def compute_residuals(batch: Batch, terms: PopulationTerms, weights: Array) -> Array:
    """Return y − μ − Φ w, and 0 where y is missing."""
    fitted = terms.mean + linalg.matmul(terms.features, weights)
    return jnp.where(batch.observed[..., 0], jnp.nan_to_num(batch.values[..., 0]) - fitted, 0)


def compute_noise_variance(
    form: Form, params: PyTree, buffers: PyTree, covariates: Float[Array, "*rows q"]
) -> Float[Array, "*rows"]:
    """Return σ² without its floor, plus the variance that imputed covariates propagate."""
    input_count = count_inputs(params)
    imputation_variances = covariates[..., input_count:]
    imputed_count = imputation_variances.shape[-1]
    variance = jnp.exp(params["noise"]["log_variance"]) + jnp.zeros_like(covariates[..., 0])
    if not (form.linear and imputed_count):
        return variance
    slopes = jax.lax.stop_gradient(buffers["weights"][:input_count] * compute_slope_scales(params))
    # "sensitivity" is the mean squared gradient of the ensemble's deep kernels.
    squared_slopes = slopes**2 + buffers.get("sensitivity", 0)
    propagated_variance = linalg.matmul(imputation_variances, squared_slopes[:imputed_count])
    return (
        variance + jnp.exp(params["noise"]["log_imputation_variance_factor"]) * propagated_variance
    )
