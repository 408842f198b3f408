"""The context of each visit: what its covariates and its subject's other visits predict for it.

The leave-one-out posterior has a closed form, so one pass gives every row a context that is
independent of the row's cells.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend import linalg, random
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.fusion import sum_unrolled
from hlvae_jax.core.data import history
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.gp import basis, kernels
from hlvae_jax.core.vae.model import Model
from hlvae_jax.core.vae.structured import Structured
from hlvae_jax.legacy.refinement import features

_DRAW_COUNT = 8  # of the latents, for the mean and the standard deviation of the decoder's outputs
_MAX_RANK_VALUE = 3  # the range of the input that encodes a numeric covariate's rank


class Context(NamedTuple):
    """The cells of each row, in `values`, and its leave-one-out context, in the other fields."""

    values: Float[Array, "*rows columns"]  # NaN where missing
    is_forecast: Float[Array, "*rows 1"]  # 1 after the subject's last visit with an observed cell
    covariates: Float[Array, "*rows inputs"]
    latent_mean: Float[Array, "*rows latents"]
    output_mean: Float[Array, "*rows outputs"]  # of the decoder
    output_std: Float[Array, "*rows outputs"]
    feature_mean: Float[Array, "*rows features"]  # of the features that the decoder predicts
    feature_std: Float[Array, "*rows features"]
    previous_features: Float[Array, "*rows features"]  # of the column's previous observed value
    next_features: Float[Array, "*rows features"]
    average_features: Float[Array, "*rows features"]  # over the subject's other observed values
    previous_proximity: Float[Array, "*rows columns"]  # 1 at the typical time step; 0 if no value
    next_proximity: Float[Array, "*rows columns"]
    other_value_count: Float[Array, "*rows columns"]

    def take(self, rows: np.ndarray) -> Context:
        """Return the context of the selected `rows`."""
        return Context(*(field[rows] for field in self))


@jit_with_fast_compile(static_argnames="model")
def compute_context(
    model: Model, params: PyTree, buffers: PyTree, constants: PyTree, batch: Batch
) -> Context:
    """Return the context of every row of `batch`, under a fitted VAE.

    `constants` holds the saved column scales, the typical time step and the covariates' knots.
    """
    likelihood = model.likelihood
    inference = _require_structured_inference(model)
    params = model.variables(params, buffers)
    head_params = params["heads"]

    # The VAE's leave-one-out prediction, at stratified draws of the latents.
    latents = inference.infer_leave_one_out(model, params, buffers, batch)
    noise = random.generate_stratified_normal(_DRAW_COUNT, latents.mean.shape[-1])[:, None, None]
    outputs = model.decode(params, latents.mean + jnp.sqrt(latents.variance) * noise)
    output_draws = jnp.concatenate(
        [output for head_outputs in outputs for output in head_outputs], axis=-1
    )
    feature_draws = features.compute_expected_features(likelihood, head_params, constants, outputs)
    output_mean, output_std = _compute_mean_and_std(output_draws)
    feature_mean, feature_std = _compute_mean_and_std(feature_draws)

    # The previous and the next observed value of each column.
    column_indices = features.compute_column_indices(likelihood)
    encoded = features.encode_values(
        likelihood, head_params, constants, batch.values, batch.observed
    )
    time = batch.covariates[..., inference.time_column] / constants["typical_time_step"]
    neighbor_slots, time_distances = history.find_neighbors(batch.subject, time, batch.observed)
    neighbor_features = history.gather_slots(encoded, neighbor_slots[..., column_indices])
    neighbor_features *= jnp.isfinite(time_distances)[..., column_indices]
    previous_features, next_features = neighbor_features
    previous_proximity, next_proximity = 2 / (1 + time_distances)
    has_no_later_value = jnp.isinf(time_distances[1]).all(-1, keepdims=True)

    # The average of each column over the subject's other rows.
    other_value_count = history.sum_other_rows(batch.subject, batch.observed.astype(encoded.dtype))
    feature_sums = history.sum_other_rows(batch.subject, encoded)
    average_features = feature_sums / jnp.maximum(other_value_count, 1)[..., column_indices]

    return Context(
        values=jnp.where(batch.observed, batch.values, jnp.nan),
        is_forecast=~batch.observed.any(-1, keepdims=True) & has_no_later_value,
        covariates=_encode_covariates(model, constants["knots"], batch.covariates),
        latent_mean=latents.mean,
        output_mean=output_mean,
        output_std=output_std,
        feature_mean=feature_mean,
        feature_std=feature_std,
        previous_features=previous_features,
        next_features=next_features,
        average_features=average_features,
        previous_proximity=previous_proximity,
        next_proximity=next_proximity,
        other_value_count=other_value_count,
    )


def _compute_mean_and_std(draws: Array) -> tuple[Array, Array]:
    mean = sum_unrolled(draws) / len(draws)
    variance = sum_unrolled((draws - mean) ** 2) / len(draws)
    return mean, jnp.sqrt(variance)


def _require_structured_inference(model: Model) -> Structured:
    if not isinstance(model.inference, Structured):
        raise TypeError(f"A Refined model needs Structured inference, not {model.inference}.")
    return model.inference


def _build_main_effects_kernel(model: Model) -> kernels.Kernel:
    """Return a kernel with one term for time, and one per covariate of the population terms."""
    covariates = [(_require_structured_inference(model).time_column, False)]
    for factor in model.prior.population.factors:
        covariates.append((factor.column, isinstance(factor, kernels.Categorical)))
    terms = []
    for column, is_categorical in dict.fromkeys(covariates):
        factor_type = kernels.Categorical if is_categorical else kernels.Exponential
        terms.append((factor_type(column),))
    return kernels.Sum(tuple(terms))


def _encode_covariates(model: Model, knots: basis.Knots, covariates: Array) -> Array:
    """Encode a categorical covariate as indicators, and a numeric one as ramps and a rank.

    There is one ramp between each pair of adjacent `knots`. The ramps and the rank are constant
    beyond the outermost knots.
    """
    encodings = []
    for family in basis.group_terms(_build_main_effects_kernel(model), knots):
        encoding = family.compute_features(covariates)
        if not family.factors[0].discrete:
            knot_count = encoding.shape[-1]
            ramps = np.tri(knot_count, k=-1)[:, :-1]
            ranks = np.linspace(0, _MAX_RANK_VALUE, knot_count)
            knot_values = np.column_stack([ramps, ranks])
            centered_values = jnp.asarray(knot_values - knot_values.mean(0), encoding.dtype)
            encoding = linalg.matmul(encoding, centered_values)
        encodings.append(jax.lax.collapse(encoding, -2))
    return jnp.concatenate(encodings, axis=-1)
