"""The predictive distribution of each cell, as a finite mixture of its head's likelihood."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend import random
from hlvae_jax.core.backend.fusion import sum_unrolled
from hlvae_jax.core.likelihoods import Likelihood
from hlvae_jax.core.likelihoods.base import OutcomeArray

_COMPONENT_AXIS = -3


class Mixture(NamedTuple):
    """The mixture components of each cell. Each field has one entry per head."""

    head_params: PyTree  # The heads' parameters.
    outputs: list[Float[Array, "outputs components rows _columns"]]
    log_weights: list[Float[Array, "components rows _columns"]] | None = None  # None: all equal.


def compute_expectations(likelihood: Likelihood, mixture: Mixture) -> list[Array]:
    """Return each head's means or level probabilities, averaged over the components."""
    expectations_by_head = likelihood.compute_expectations(mixture.head_params, mixture.outputs)
    if mixture.log_weights is None:
        return [expectation.mean(_COMPONENT_AXIS) for expectation in expectations_by_head]
    return [
        sum_unrolled(expectation * jnp.exp(log_weights), axis=_COMPONENT_AXIS)
        for expectation, log_weights in zip(expectations_by_head, mixture.log_weights, strict=True)
    ]


def compute_log_probs(
    likelihood: Likelihood, mixture: Mixture, values: OutcomeArray, target_mask: Array
) -> list[Array]:
    """Return, for each head, the log density of `values` in `target_mask`, and 0 elsewhere."""
    log_probs_by_head = likelihood.compute_log_probs_by_head(
        mixture.head_params, mixture.outputs, values, target_mask
    )
    if mixture.log_weights is not None:
        # Adding the log of the component count turns the mean below into a weighted sum.
        log_probs_by_head = [
            log_prob + log_weights + np.log(len(log_prob))
            for log_prob, log_weights in zip(log_probs_by_head, mixture.log_weights, strict=True)
        ]
    masks_by_head = likelihood.split_columns(target_mask)
    return [
        jnp.where(mask, random.compute_log_mean_exp(log_prob), 0)
        for log_prob, mask in zip(log_probs_by_head, masks_by_head, strict=True)
    ]


def select_components(
    likelihood: Likelihood, mixture: Mixture, uniform_samples: Array
) -> list[Array]:
    """Return each head's outputs at the components that `uniform_samples` select by inverse CDF.

    `uniform_samples` is shaped (draws, rows, columns). Equally weighted components are already
    draws, so they are returned unchanged.
    """
    if mixture.log_weights is None:
        return mixture.outputs
    selected_by_head = []
    for outputs, log_weights, remaining_mass in zip(
        mixture.outputs, mixture.log_weights, likelihood.split_columns(uniform_samples), strict=True
    ):
        selected = outputs[:, :1] + jnp.zeros_like(remaining_mass)
        for component in range(1, len(log_weights)):
            remaining_mass -= jnp.exp(log_weights[component - 1])
            selected = jnp.where(remaining_mass > 0, outputs[:, component, None], selected)
        selected_by_head.append(selected)
    return selected_by_head
