"""The terms that the two ensembles add to the mixed model: deep kernels, and a correction."""

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data import history
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.icdkgp.common import population
from hlvae_jax.core.icdkgp.ensemble import gated_network

MAX_FORECAST_VISITS = 8  # the horizon of the correction's training examples

_MAX_SHIFT = 3  # predictive scales
_MAX_LOG_SCALE = 1.5
_OUTPUT_DIVISOR = 4  # near 0, an adjustment is the network's output divided by this


@jit_with_fast_compile()
def compute_deep_kernel_offset(
    params: PyTree, buffers: PyTree, batch: Batch
) -> Float[Array, "blocks slots"]:
    """Return the deep kernels' mean minus its linear part, or 0 if training rejected them."""
    if "ensemble" not in params:
        return jnp.zeros(batch.subject.shape, batch.values.dtype)
    fitted = buffers["ensemble"]
    inputs = batch.covariates[..., : population.count_inputs(params)]
    outputs = gated_network.apply_members(params["ensemble"], fitted["limits"], inputs)
    linear_part = (inputs.clip(*fitted["limits"]) * fitted["slopes"]).sum(-1)
    return fitted["weight"] * (outputs.mean(0)[..., 0] - linear_part)


@jit_with_fast_compile()
def apply_correction(
    params: PyTree, buffers: PyTree, batch: Batch, context: Array, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """Return the components' `mean` and `variance`, with the missing outcomes' rows corrected.

    The correction learns a distant visit from the subjects who remained that long. In a forecast,
    its weight therefore falls with attrition, and beyond `MAX_FORECAST_VISITS`.
    """
    fitted = buffers["correction"]
    time = batch.covariates[..., 0]
    time_step = buffers["typical_time_step"]
    _, time_distances = history.find_neighbors(batch.subject, time, batch.observed)
    time_since, time_until = time_distances[..., 0]

    # Clip the times, because the end of the study is not attrition.
    study_end = fitted["last_visit_quantiles"][-1]
    last_observed_time = jnp.minimum(time - time_since, study_end - time_step)
    target_time = jnp.minimum(time, study_end)
    forecast_weight = history.compute_retention_weight(
        fitted["last_visit_quantiles"], last_observed_time, target_time, time_step
    )
    horizon_weight = jnp.minimum(MAX_FORECAST_VISITS * time_step / time_since, 1) ** 2
    forecast_weight *= jnp.where(jnp.isinf(time_since), 1, horizon_weight)
    weight = jnp.where(jnp.isinf(time_until), forecast_weight, 1) * ~batch.observed[..., 0]

    outputs = gated_network.apply_members(params["correction"], fitted["limits"], context).mean(0)
    shift, log_scale = compute_adjustment((weight[..., None] * outputs)[..., None, :])
    scale = jnp.sqrt(buffers["calibration"]["factor"] * variance)
    return mean + shift * scale, variance * jnp.exp(2 * log_scale)


def compute_adjustment(outputs: Float[Array, "*rows 2"]) -> tuple[Array, Array]:
    """Return the correction's bounded shift, in predictive scales, and its bounded log scale."""
    shift = _MAX_SHIFT * jnp.tanh(outputs[..., 0] / (_OUTPUT_DIVISOR * _MAX_SHIFT))
    log_scale = _MAX_LOG_SCALE * jnp.tanh(outputs[..., 1] / (_OUTPUT_DIVISOR * _MAX_LOG_SCALE))
    return shift, log_scale
