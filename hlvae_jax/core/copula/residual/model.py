"""The copula model's marginals, mixed with those of the residual network.

The network's mixture weight is fitted to the held-out log likelihood. It learns a distant visit
only from the subjects who stayed in the study that long, so its weight decays with the probability
of retention. Joint draws come from the copula model alone.
"""

from dataclasses import dataclass, replace
from typing import Any, TypedDict

import jax
import numpy as np
from jaxtyping import Bool, Float, PyTree

from hlvae_jax.core.backend.chunks import iterate_chunks
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.devices import fetch_results
from hlvae_jax.core.backend.namespaces import AnyArray, get_namespace, replace_rows
from hlvae_jax.core.copula.model import Joint
from hlvae_jax.core.copula.predictive.conditioning import Marginals
from hlvae_jax.core.copula.predictive.layout import flatten_batch
from hlvae_jax.core.copula.residual import network
from hlvae_jax.core.copula.residual.context import CellInputs, Context
from hlvae_jax.core.data import history
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.training.steps import TrainState

_CELLS_PER_CALL = 1024
_CELLS_PER_TRANSFER = 2**16  # bounds the memory of the outputs that wait to be copied


class MixtureWeightBuffers(TypedDict):
    """The residual network's mixture weight for each latent, and the inputs of its decay."""

    latent_weights: Float[np.ndarray, "2 latents"]  # for an imputation, and for the next visit
    last_visit_quantiles: np.ndarray  # quantiles of the times of the subjects' last visits
    typical_time_step: np.float32  # the typical time step


@dataclass(frozen=True)
class Corrected(Joint):
    """The copula model with a residual network, which corrects its marginals but not its draws.

    `Recipe.fit` builds it. Its parameters and buffers have the keys "joint" and "correction".

    Examples
    --------
    >>> isinstance(core.Corrected(model.likelihood, model.prior), core.Joint)
    True
    """

    def infer_marginals(self, state: TrainState, data: Dataset | Batch) -> Marginals:
        """Return the copula model's mixture components, followed by the residual network's."""
        marginals = super().infer_marginals(state, data)
        rows = flatten_batch(data) if isinstance(data, Batch) else data
        xp = get_namespace(rows.values)
        order = xp.lexsort((rows.covariates[:, 0], rows.subject))
        inverse_order = xp.argsort(order).reshape(data.subject.shape)
        marginals = marginals.take(xp.unravel_index(order, data.subject.shape))
        rows = replace(rows[order], subject=self.label_independent_units(rows.subject[order]))

        buffers = state.buffers["correction"]
        context = Context(self, state, rows, marginals, buffers["typical_time_step"])
        missing_mask = xp.isnan(rows.values)[:, self.latent_column_indices]
        network_weight = (
            _compute_network_weights(buffers, rows.covariates[:, 0], context) * missing_mask
        )
        mean, variance, weight = _predict_components(
            state.params["correction"], context, network_weight > 0
        )
        network_weight = network_weight[:, None].astype(weight.dtype)
        marginals = marginals._replace(
            mean=xp.hstack([marginals.mean, mean]),
            variance=xp.hstack([marginals.variance, variance]),
            weight=xp.hstack([marginals.weight * (1 - network_weight), weight * network_weight]),
        )
        return marginals.take(inverse_order)

    def to_json(self) -> dict[str, Any]:
        """Return the description from which a saved estimator rebuilds this model."""
        return super().to_json() | {"refined": True}


def _predict_components(
    params: PyTree, context: Context, output_mask: Bool[AnyArray, "rows latents"]
) -> Float[AnyArray, "3 rows components latents"]:
    """Return the mean, variance and weight of the network's components within `output_mask`.

    The other latents get the copula model's mean and variance.
    """
    xp = get_namespace(output_mask)
    row_count, latent_count = output_mask.shape
    cell_indices = np.arange(row_count * latent_count)
    params = jax.device_put(params)

    def apply_network(indices: np.ndarray) -> network.GaussianMixture:
        return _apply_ensemble(params, context.gather_inputs(*np.divmod(indices, latent_count)))

    def predict_cells(cells: Any) -> Float[AnyArray, "cells 3 components"]:
        if xp is np:  # one shape is compiled
            chunks = iterate_chunks(cells, _CELLS_PER_CALL, pad_last_chunk=True)
            outputs = list(fetch_results(map(apply_network, chunks)))
            mean, variance, log_weight = np.concatenate(outputs, axis=-1)[..., : len(cells)]
        else:
            mean, variance, log_weight = apply_network(cell_indices[cells])
        return xp.stack([mean.T, variance.T, xp.exp(log_weight.T)], axis=1)

    defaults = xp.stack([context.mean, context.std**2, xp.ones_like(context.mean)], axis=-1)
    defaults = defaults.reshape(-1, 3, 1).repeat(network.COMPONENT_COUNT, -1)
    components = replace_rows(defaults, output_mask.ravel(), predict_cells, _CELLS_PER_TRANSFER)
    return components.reshape(row_count, latent_count, 3, -1).transpose(2, 0, 3, 1)


@jit_with_fast_compile()
def _apply_ensemble(params: PyTree, inputs: CellInputs) -> network.GaussianMixture:
    member_outputs = jax.vmap(network.apply_member, (0, None))(params, inputs)
    return network.build_mixture(member_outputs.mean(0), inputs)


def _compute_network_weights(
    buffers: MixtureWeightBuffers, time: AnyArray, context: Context
) -> Float[AnyArray, "rows latents"]:
    """Return the residual network's mixture weight for each row's latents."""
    retention_weight = history.compute_retention_weight(
        buffers["last_visit_quantiles"],
        context.last_observed_time,
        time,
        buffers["typical_time_step"],
    )
    imputation_weight, next_visit_weight = buffers["latent_weights"]
    forecast_weight = retention_weight[:, None] * next_visit_weight
    return get_namespace(time).where(
        context.is_forecast[:, None], forecast_weight, imputation_weight
    )
