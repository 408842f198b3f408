"""One ensemble member: from a row's context and observed cells to a mixture for each cell.

To the VAE's prediction it adds the linear prediction of `residuals` and three learned corrections:
a linear one for each feature, a small network that all features share, and an MLP of the complete
row. Rows are the last axis, which vectorizes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.backend.fusion import materialize_result, prevent_fusion, sum_unrolled
from hlvae_jax.core.likelihoods import Head, Likelihood
from hlvae_jax.core.likelihoods.mixture import Mixture
from hlvae_jax.core.vae.networks.columnwise import build_initial_maps
from hlvae_jax.legacy.refinement import features, residuals
from hlvae_jax.legacy.refinement.context import Context

_MAX_UNROLLED_FEATURES = 5  # products of this size fuse if they are written as sums
# The outputs of the shared network: two component locations, two component dispersions, a common
# location, a common dispersion, the mixture logit, and the gain of the linear prediction.
_CHANNEL_COUNT = 8
_PSEUDO_COUNT = 2  # unit residuals that shrink a row's mean squared residual towards 1
_BASE_SEPARATION = 0.8  # of each component from the mean, in the decoder's standard deviations


class MemberInputs(NamedTuple):
    """The inputs that all members share."""

    row_inputs: Float[Array, "inputs rows"]
    cell_inputs: Float[Array, "cell_inputs features rows"]
    linear_terms: Float[Array, "terms features rows"]  # the first is the linear prediction
    predictor_coverage: Float[Array, "features rows"]
    output_mean: Float[Array, "outputs rows"]
    output_std: Float[Array, "outputs rows"]


@materialize_result
def build_member_inputs(
    likelihood: Likelihood,
    head_params: PyTree,
    constants: PyTree,
    context: Context,
    observed_mask: Bool[Array, "rows columns"],
) -> MemberInputs:
    """Return the members' inputs, which depend only on the cells in `observed_mask`."""
    column_indices = features.compute_column_indices(likelihood)
    training_means = constants["typical"]
    residual_model = constants["surprise"]
    residual_std = residual_model["unit"][:, None]
    encoded = features.encode_values(
        likelihood, head_params, constants["context"], context.values, observed_mask
    ).T
    context = Context(*(field.T.astype(encoded.dtype) for field in context))
    is_column_observed = observed_mask.T.astype(encoded.dtype)
    is_observed = is_column_observed[column_indices]
    expected = context.feature_mean

    # The residuals of the row's observed cells, and what they predict for its missing cells.
    difference = encoded - expected
    observed_residual = residuals.standardize_residuals(residual_model, difference * is_observed)
    predicted_residual = residuals.predict_missing_residuals(
        residual_model["loadings"], observed_residual, is_observed
    )
    predictor_coverage = residuals.compute_predictor_coverage(residual_model, is_observed)
    linear_prediction = predicted_residual * residual_std
    sum_of_squares = (observed_residual**2).sum(0)
    mean_square = (sum_of_squares + _PSEUDO_COUNT) / (is_observed.sum(0) + _PSEUDO_COUNT)
    completed_residual = jnp.where(is_observed > 0, observed_residual, predicted_residual)

    # The differences of the subject's other values from the expectation, and 0 without a value.
    previous_proximity = context.previous_proximity[column_indices]
    next_proximity = context.next_proximity[column_indices]
    other_value_count = context.other_value_count[column_indices]
    previous_difference = (context.previous_features - expected) * (previous_proximity > 0)
    next_difference = (context.next_features - expected) * (next_proximity > 0)
    average_difference = (context.average_features - expected) * (other_value_count > 0)
    centered_expected = expected - training_means["expected"][:, None]

    # The order and the scale of all three lists are fixed by the saved parameters.
    row_inputs = [
        centered_expected + jnp.where(is_observed > 0, difference, linear_prediction),
        jnp.arcsinh(completed_residual),
        is_column_observed - 0.5,
        previous_difference / 2,
        next_difference / 2,
        (context.latent_mean - training_means["latents"][:, None]) / 2,
        context.is_forecast,
        context.covariates - training_means["covariates"][:, None],
        context.previous_proximity.mean(0, keepdims=True),
        context.next_proximity.mean(0, keepdims=True),
        (1 / (1 + context.other_value_count)).mean(0, keepdims=True),
    ]
    cell_inputs = [
        expected,
        context.feature_std,
        context.previous_features,
        context.next_features,
        linear_prediction,
        predicted_residual,
        predictor_coverage,
        jnp.log(mean_square) + jnp.zeros_like(encoded),
        previous_difference / residual_std / 2,
        next_difference / residual_std / 2,
        average_difference / residual_std / 2,
        previous_proximity,
        next_proximity,
        1 / (1 + other_value_count),
        context.is_forecast + jnp.zeros_like(encoded),
    ]
    linear_terms = [
        linear_prediction,
        linear_prediction * context.feature_std,
        previous_difference * previous_proximity,
        next_difference * next_proximity,
        average_difference,
        centered_expected,
    ]
    return MemberInputs(
        row_inputs=jnp.concatenate(row_inputs),
        cell_inputs=jnp.stack(cell_inputs),
        linear_terms=jnp.stack(linear_terms),
        predictor_coverage=predictor_coverage,
        output_mean=context.output_mean,
        output_std=context.output_std,
    )


@dataclass(frozen=True)
class MemberNetwork:
    """A member's architecture: the `width` of its row MLP, and the `cell_width` of its cell MLP."""

    width: int = 64
    cell_width: int = 16

    @use_full_precision
    def apply(
        self, params: PyTree, likelihood: Likelihood, head_params: PyTree, inputs: MemberInputs
    ) -> Mixture:
        """Return a two-component mixture for each cell, from one member's `params`."""
        feature_count = len(inputs.predictor_coverage)
        row_embedding, row_logit, output_shift = jnp.split(
            self._apply_row_mlp(params, inputs), [feature_count, 2 * feature_count]
        )
        (logit_bias,), channel_gains, slopes = jnp.split(
            params["feature_gains"], [1, 1 + _CHANNEL_COUNT]
        )
        cell_outputs = self._apply_cell_mlp(params, inputs, row_embedding)
        channels = jnp.unstack(cell_outputs * (1 + channel_gains))

        # The corrections of each component, for each feature.
        location, dispersion, cell_logit, linear_gain = channels[4:]
        location += inputs.linear_terms[0] * (_build_encoding_mask(likelihood) + linear_gain)
        location += sum_unrolled(
            map(jnp.multiply, jnp.unstack(slopes), inputs.linear_terms, strict=True)
        )
        locations = jnp.stack([offset + location for offset in channels[0:2]])
        dispersions = jnp.stack([offset + dispersion for offset in channels[2:4]])
        logits = (row_logit + cell_logit + logit_bias)[None]

        # Map them to the outputs of each head.
        base_outputs = _compute_base_outputs(params, likelihood, inputs, output_shift)
        output_counts = [head.n_outputs for head in likelihood.heads]
        feature_counts = features.count_features(likelihood)
        outputs = []
        log_weights = []
        for head, head_outputs, head_locations, head_dispersions, head_logits in zip(
            likelihood.heads,
            _split_by_head(likelihood, base_outputs, output_counts),
            _split_by_head(likelihood, locations, feature_counts),
            _split_by_head(likelihood, dispersions, feature_counts),
            _split_by_head(likelihood, logits, feature_counts),
            strict=True,
        ):
            location_map, dispersion_map = _build_output_maps(head, head_locations.shape[1])
            location_shift = _apply_sparse_map(location_map, head_locations)
            dispersion_shift = _apply_sparse_map(dispersion_map, head_dispersions)
            head_outputs += location_shift + dispersion_shift
            outputs.append(head_outputs.transpose(1, 0, 3, 2))
            log_weights.append(_compute_log_weights(head_logits))

        vae_free_params = [head["free"] for head in head_params]
        free_params = jax.tree.map(jnp.add, vae_free_params, params["heads"])
        return Mixture([{"free": free} for free in free_params], outputs, log_weights)

    def _apply_row_mlp(self, params: PyTree, inputs: MemberInputs) -> Array:
        first_bias, second_bias = params["row_bias"]
        preactivations = params["first_kernel"] @ inputs.row_inputs + first_bias
        is_linear_unit = np.arange(self.width)[:, None] < self.width // 4
        activations = jnp.where(is_linear_unit, preactivations, jax.nn.silu(preactivations))
        activations += jax.nn.silu(params["second_kernel"] @ activations + second_bias)
        return params["last_kernel"] @ activations / np.sqrt(self.width)

    def _apply_cell_mlp(self, params: PyTree, inputs: MemberInputs, row_embedding: Array) -> Array:
        """Apply the network that all features share. The result is (channels, features, rows)."""
        # Without `row_embedding`, which is added afterwards, this is one product for all members.
        projected = params["cell_in"] @ jax.lax.collapse(inputs.cell_inputs, 1)
        preactivations = prevent_fusion(projected.reshape(-1, *row_embedding.shape))
        preactivations += params["cell_message"] * prevent_fusion(row_embedding)
        activations = prevent_fusion(jax.nn.relu(preactivations + params["cell_bias"]))
        output_weights = params["cell_out"] / np.sqrt(self.cell_width)
        channels = output_weights @ jax.lax.collapse(activations, 1)
        return prevent_fusion(channels.reshape(-1, *row_embedding.shape))


def _compute_base_outputs(
    params: PyTree, likelihood: Likelihood, inputs: MemberInputs, output_shift: Array
) -> Float[Array, "2 outputs rows"]:
    """Return the outputs of two components, on either side of the decoder's shifted mean."""
    lower_bias, upper_bias, separation, coverage_slope = jnp.unstack(params["output_gains"])
    coverage = inputs.predictor_coverage[_find_first_features(likelihood)]
    separation += _BASE_SEPARATION - coverage_slope * coverage
    center = inputs.output_mean + output_shift
    offset = separation * inputs.output_std
    return jnp.stack([center + lower_bias - offset, center + upper_bias + offset])


def _compute_log_weights(
    feature_logits: Float[Array, "1 features columns rows"],
) -> Float[Array, "2 rows columns"]:
    """Return the components' log weights. A cell's logit is twice the mean over its features."""
    feature_count = feature_logits.shape[1]
    logit = _apply_sparse_map(np.full((feature_count, 1), 2 / feature_count), feature_logits)[0, 0]
    first_log_weight = prevent_fusion(jax.nn.log_sigmoid(-logit))
    return jnp.stack([first_log_weight, first_log_weight + logit]).mT


def _split_by_head(likelihood: Likelihood, array: Array, counts: list[int]) -> list[Array]:
    """Split (components, entries, rows) into (components, count, columns, rows) for each head."""
    component_count, _, row_count = array.shape
    sizes = np.multiply(counts, [len(head.columns) for head in likelihood.heads])
    segments = jnp.split(prevent_fusion(array), sizes.cumsum()[:-1], axis=1)
    return [
        segment.reshape(component_count, count, -1, row_count)
        for segment, count in zip(segments, counts, strict=True)
    ]


def _build_output_maps(head: Head, feature_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (features, outputs) maps to the location outputs of `head`, and to the others."""
    encoding_size = feature_count - 1 if head.encodes_logarithm else feature_count
    initial_maps = build_initial_maps(head, encoding_size)
    location_map = initial_maps.to_latents @ initial_maps.to_outputs
    location_map /= abs(location_map).max()
    is_first_feature = np.arange(encoding_size) == 0
    is_dispersion_output = ~location_map.any(0)
    maps = np.stack([location_map, np.outer(is_first_feature, is_dispersion_output)])
    if head.encodes_logarithm:  # the linear-scale feature has half the effect of the first
        maps = np.concatenate([maps, maps[:, :1] / 2], axis=1)
    return maps[0], maps[1]


def _apply_sparse_map(
    matrix: np.ndarray, cells: Float[Array, "components features columns rows"]
) -> Array:
    """Contract the feature axis of `cells` with the constant (features, outputs) `matrix`."""
    if not matrix.any():
        return jnp.zeros(())
    if len(matrix) > _MAX_UNROLLED_FEATURES:
        return jnp.einsum("fw,kfcr->kwcr", matrix, cells)
    feature_slices = jnp.unstack(cells, axis=1)
    outputs = []
    for coefficients in matrix.T:
        output = jnp.zeros_like(feature_slices[0])
        for index in np.flatnonzero(coefficients):
            output += float(coefficients[index]) * feature_slices[index]
        outputs.append(output)
    return jnp.stack(outputs, axis=1)


def _build_encoding_mask(likelihood: Likelihood) -> Bool[np.ndarray, "features 1"]:
    """Return a mask that is true for a head's encoding, and false for a linear-scale feature."""
    masks = []
    for head, feature_count, encoding_size in zip(
        likelihood.heads,
        features.count_features(likelihood),
        likelihood.feature_counts,
        strict=True,
    ):
        masks.append(np.repeat(np.arange(feature_count) < encoding_size, len(head.columns)))
    return np.concatenate(masks)[:, None]


def _find_first_features(likelihood: Likelihood) -> np.ndarray:
    """Return, for each output, the index of the first feature of its column."""
    _, first_indices = np.unique(features.compute_column_indices(likelihood), return_index=True)
    return first_indices[list(likelihood.output_columns)]
