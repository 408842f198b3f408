"""Read-outs: networks that correct a missing cell's likelihood from the neighboring visits.

In this module, a leading axis of length 2 holds the previous and the next neighbor.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import ndimage
from jaxtyping import Array, Float

from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.backend.fusion import sum_unrolled
from hlvae_jax.core.likelihoods import Likelihood

_GATE_WIDTH = 32  # of the hidden layer that computes the neighbors' weights
_AFFINE_PARAMETER_COUNT = 6  # a 2 × 3 matrix
_MOTION_DIVISOR = 4  # lowers the effective learning rate of the motion
_MIN_COVERAGE = 1e-3  # avoids 0 / 0 where no observed pixel is warped to
_HALF_SATURATION_COVERAGE = 0.02  # where the distance-independent weight is half its maximum
_EXPONENTIAL_SUBSTEPS = 8  # exp(G) = exp(G / n)ⁿ, with a second-order series for the inner term


class Surroundings(NamedTuple):
    """The inputs of a read-out for each row: its latent mean, and its subject's neighboring values.

    Examples
    --------
    >>> around = networks.Surroundings(jnp.ones((7, 3)), jnp.ones((2, 7, 2)), jnp.ones((2, 7, 2)))
    """

    mean: Float[Array, "rows latents"]
    nearby: Float[Array, "2 rows inputs"]  # each column's previous and next values, encoded
    nearness: Float[Array, "2 rows columns"]  # 1 / max(distance in time steps, 1); 0 if no value
    nearby_mean: Float[Array, "2 rows latents"] | None = None  # at the nearest rows with values


class NeighbourReadout(nn.Module):
    """A read-out with one linear map per head from a cell's previous and next values, for pixels.

    Examples
    --------
    >>> inference = core.Structured(readout=networks.NeighbourReadout(model.likelihood))
    """

    likelihood: Likelihood

    @nn.compact
    @use_full_precision
    def __call__(self, context: Surroundings) -> Float[Array, "rows outputs"]:
        row_count = len(context.mean)
        encodings = _split_encodings_by_head(self.likelihood, context.nearby)

        # The latents indicate how fast the subject changes, and so how to weight a neighbor.
        activations = nn.relu(nn.Dense(_GATE_WIDTH)(jax.lax.stop_gradient(context.mean)))
        gate_logits = nn.Dense(4, kernel_init=nn.initializers.zeros)(activations)
        decaying_gate, constant_gate = 2 * nn.sigmoid(gate_logits.T.reshape(2, 2, row_count, 1))
        # One term decays with the distance in time. The other is constant, and 8 times smaller.
        neighbor_weights = (
            decaying_gate * context.nearness + constant_gate * (context.nearness > 0) / 8
        )

        head_outputs = []
        for head_index, head_weights in enumerate(self.likelihood.split_columns(neighbor_weights)):
            head = self.likelihood.heads[head_index]
            column_count = len(head.columns)
            # These have shape (2, features, rows, columns); the weight itself is one more feature.
            weights = head_weights[:, None]
            encoding = encodings[head_index].reshape(2, row_count, -1, column_count).swapaxes(1, 2)
            features = jnp.concatenate([encoding * weights, weights], axis=1)
            features = features.reshape(-1, row_count * column_count)
            head_outputs.append(_apply_head_map(self, head_index, features, row_count))
        return jnp.hstack(head_outputs)


class MotionReadout(nn.Module):
    """A read-out for images, which warps the previous and the next image to the pose of this row.

    A linear map of the change in the latents gives an affine motion, so a forecast retains the
    detail of the last image while its pose follows the prior. The motion is learned unsupervised.

    Examples
    --------
    >>> readout = networks.MotionReadout(model.likelihood, shape=(1, 2))
    """

    likelihood: Likelihood
    shape: tuple[int, int] = (36, 36)

    @nn.compact
    @use_full_precision
    def __call__(self, context: Surroundings) -> Float[Array, "rows outputs"]:
        proximity = context.nearness
        latent_change = jnp.asarray(context.nearby_mean) - context.mean
        motion_layer = nn.Dense(
            _AFFINE_PARAMETER_COUNT, use_bias=False, kernel_init=nn.initializers.zeros
        )
        motion = motion_layer(latent_change) / _MOTION_DIVISOR

        # Normalized interpolation: warp the weighted intensities and the weights, then divide.
        source_intensity = jax.lax.stop_gradient(self._compute_intensities(context.nearby))
        source_images = jnp.stack([source_intensity * proximity, proximity])
        weighted_intensity, coverage = warp_images(source_images, motion, self.shape)
        intensity = weighted_intensity / (coverage + _MIN_COVERAGE)
        coverage = jax.lax.stop_gradient(coverage)

        # The size of the motion and the distance in time determine the weight of each neighbor.
        gate_inputs = [
            jnp.stack([context.mean, context.mean]),
            _MOTION_DIVISOR * abs(motion),
            proximity.max(-1, keepdims=True),
        ]
        activations = nn.relu(nn.Dense(_GATE_WIDTH)(jax.lax.stop_gradient(jnp.dstack(gate_inputs))))
        gates = nn.sigmoid(nn.Dense(2, kernel_init=nn.initializers.zeros)(activations))
        decaying_gate, constant_gate = jnp.split(gates, 2, -1)
        decaying_weight = 2 * decaying_gate * coverage
        constant_weight = constant_gate * coverage / (coverage + _HALF_SATURATION_COVERAGE)
        weight = decaying_weight + constant_weight

        # The features are the weighted Chebyshev polynomials of degree 0 to 2 of the intensity.
        centered = 2 * intensity - 1
        features = 3 * jnp.concatenate([weight, weight * centered, weight * (2 * centered**2 - 1)])
        head_outputs = []
        for head_index, head_features in enumerate(self.likelihood.split_columns(features)):
            flat_features = head_features.reshape(len(head_features), -1)
            head_outputs.append(_apply_head_map(self, head_index, flat_features, len(context.mean)))
        return jnp.hstack(head_outputs)

    def _compute_intensities(self, encoded: Array) -> Float[Array, "2 rows pixels"]:
        """Reduce each pixel's encoding to a scalar, with levels evenly spaced on [0, 1]."""
        encodings = _split_encodings_by_head(self.likelihood, encoded)
        intensities = []
        for encoding, feature_count in zip(encodings, self.likelihood.feature_counts, strict=True):
            # Reversing a descending range gives a single feature the value 1.
            level_values = np.linspace(1, 0, feature_count).tolist()[::-1]
            features = jnp.split(encoding, feature_count, -1)
            intensities.append(sum_unrolled(map(jnp.multiply, level_values, features, strict=True)))
        column_indices = [column for head in self.likelihood.heads for column in head.columns]
        return jnp.concatenate(intensities, -1)[..., np.argsort(column_indices)]


def warp_images(
    images: Float[Array, "channels *rows pixels"],
    motion: Float[Array, "*rows 6"],
    shape: tuple[int, int],
) -> Float[Array, "channels *rows pixels"]:
    """Resample each image bilinearly at exp(motion) p, with 0 outside the image.

    p is a pixel's homogeneous coordinate on [−1, 1] about the center, and `motion` holds the first
    two rows of a 3 × 3 generator.
    """
    generator = jnp.pad(motion.reshape(-1, 2, 3), ((0, 0), (0, 1), (0, 0))) / _EXPONENTIAL_SUBSTEPS
    substep = jnp.eye(3) + generator + generator @ generator / 2
    transforms = jnp.linalg.matrix_power(substep, _EXPONENTIAL_SUBSTEPS)

    center = (np.array(shape, np.float32)[:, None] - 1) / 2
    radius = center.max()
    grid = (np.indices(shape, np.float32).reshape(2, -1) - center) / radius
    transformed_grid = transforms[:, :2, :2] @ grid + transforms[:, :2, 2:]
    source_coordinates = transformed_grid * radius + center

    def interpolate_image(image: Array, coordinates: Array) -> Array:
        return ndimage.map_coordinates(image, list(coordinates), order=1)

    interpolate_channels_fn = jax.vmap(jax.vmap(interpolate_image), in_axes=(0, None))
    warped = interpolate_channels_fn(images.reshape(len(images), -1, *shape), source_coordinates)
    return warped.reshape(images.shape)


def _split_encodings_by_head(likelihood: Likelihood, encoded: Array) -> list[Array]:
    sizes = np.multiply(likelihood.feature_counts, [len(head.columns) for head in likelihood.heads])
    return jnp.split(encoded, sizes.cumsum()[:-1], axis=-1)


def _apply_head_map(module: nn.Module, head_index: int, features: Array, row_count: int) -> Array:
    """Apply one head's learned linear map, which starts at 0, to every cell.

    `features` has shape (features, rows × columns), and the result (rows, outputs × columns).
    """
    output_count = module.likelihood.heads[head_index].n_outputs
    weight_shape = output_count, len(features)
    weights = module.param(f"weight{head_index}", nn.initializers.zeros, weight_shape)
    outputs = (weights @ features).reshape(output_count, row_count, -1)
    return outputs.swapaxes(0, 1).reshape(row_count, -1)
