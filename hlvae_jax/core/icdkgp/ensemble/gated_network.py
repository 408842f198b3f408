"""An ensemble of small networks, each with a learned gate on every input.

A member is φ(x)ᵀ w, the mean of a GP with the deep kernel φ(x)ᵀ φ(x′). Its weights have normal
priors, and each gate has a sparse prior. Without the gates, a network memorizes a few thousand rows
through their irrelevant covariates before it finds an interaction.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.devices import use_full_precision

_INITIAL_GATE = 0.2
_REFERENCE_INPUT_COUNT = 30  # more inputs than this start with smaller gates
_WEIGHT_PRECISION = 0.1  # below 1, because a posterior mode shrinks more than a posterior mean
_SPARSITY_PENALTY = 4.0  # in log density, for each factor of e in a gate
_GATE_THRESHOLD = 0.01  # above which that penalty applies
_SKIP_DIVISOR = 8  # reduces the effective learning rate of the linear skip connection


def init(
    rng: np.random.Generator, member_count: int, input_count: int, width: int, output_count: int
) -> PyTree:
    """Return parameters whose outputs are 0. The first axis of every leaf runs over the members."""

    def sample_normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((member_count, *shape), np.float32)

    # The constant leaves consume samples too, because seeded results depend on the stream.
    weights = {
        "first": sample_normal(input_count, width),
        "first_bias": sample_normal(width),
        "second": sample_normal(width, width),
        "second_bias": sample_normal(width) / 3,
        "last": np.zeros_like(sample_normal(width + input_count + 1, output_count)),
    }
    gate = _INITIAL_GATE * min(_REFERENCE_INPUT_COUNT / input_count, 1) ** 0.5
    log_gates = {
        "inputs": np.full_like(sample_normal(input_count), np.log(gate)),
        "layers": np.zeros_like(sample_normal(2)),
    }
    return {"weights": weights, "log_gates": log_gates}


@use_full_precision
def apply_members(
    params: PyTree, limits: Float[Array, "2 inputs"], inputs: Float[Any, "*rows inputs"]
) -> Float[Array, "members *rows outputs"]:
    """Return each member's outputs. `inputs` are clipped to `limits`."""
    row_shape = inputs.shape[:-1]
    inputs = inputs.reshape(-1, inputs.shape[-1]).clip(*limits)

    def apply_member(member: PyTree) -> Array:
        weights = member["weights"]
        width = len(weights["second"])
        input_gates = jnp.exp(member["log_gates"]["inputs"])[:, None]
        inner_scale, output_scale = jnp.exp(member["log_gates"]["layers"]) / width**0.5
        features = jax.nn.silu(inputs @ (input_gates * weights["first"]) + weights["first_bias"])
        features = features @ (inner_scale * weights["second"]) + weights["second_bias"]
        features = jax.nn.silu(features)
        feature_weights, skip_weights, bias = jnp.split(weights["last"], [width, -1])
        deep_output = features @ (output_scale * feature_weights)
        return deep_output + (inputs @ (input_gates * skip_weights) + bias) / _SKIP_DIVISOR

    output_count = params["weights"]["last"].shape[-1]
    return jax.vmap(apply_member)(params).reshape(-1, *row_shape, output_count)


def compute_penalty(params: PyTree) -> Float[Array, ""]:
    """Return the negative log prior, summed over the members."""
    squared_weights = sum((leaf**2).sum() for leaf in jax.tree.leaves(params["weights"]))
    gates = jnp.exp(params["log_gates"]["inputs"])
    gate_penalty = (gates + _SPARSITY_PENALTY * jnp.log1p(gates / _GATE_THRESHOLD)).sum()
    squared_log_scales = (params["log_gates"]["layers"] ** 2).sum()
    return (_WEIGHT_PRECISION * squared_weights + squared_log_scales) / 2 + gate_penalty
