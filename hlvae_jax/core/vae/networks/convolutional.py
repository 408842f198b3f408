"""Convolutional networks, for rows that are images in row-major order.

XLA's CPU convolutions have slow gradients, so each layer is one matrix product over 2 × 2 patches.
Images have shape (channels, height, width, rows), so that every copy moves long contiguous runs.
"""

import math
from functools import reduce
from itertools import pairwise

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hlvae_jax.core.backend.chunks import map_in_chunks, save_for_gradient
from hlvae_jax.core.backend.devices import select_network_dtype
from hlvae_jax.core.backend.fusion import prevent_fusion, sum_unrolled
from hlvae_jax.core.vae.networks.dense import MLPEncoder, apply_mlp

Images = Float[Array, "channels height width rows"]

_CHUNK_ROWS = 40  # so that a chunk's temporaries stay in the CPU cache
_CONV_INIT_GAIN = 2  # He initialization
_TRANSPOSED_INIT_GAIN = 8  # at stride 2, each output reads a quarter of the kernel


class ConvEncoder(nn.Module):
    """An image encoder: a scalar projection of each pixel, pooled 3 × 3 convolutions, and an MLP.

    `input_columns` is `Likelihood.input_columns`; an observed mask after those inputs is ignored.
    The initial variance of the latents is near `start_variance`.

    Examples
    --------
    >>> encoder = networks.ConvEncoder(3, input_columns=tuple(range(64)), shape=(8, 8))
    >>> jax.eval_shape(encoder.init_with_output, key, jnp.ones((7, 64)))[0][0].shape
    (7, 3)
    """

    n_latent: int
    input_columns: tuple[int, ...]
    shape: tuple[int, int] = (36, 36)
    channels: tuple[int, ...] = (16, 32)
    hidden: tuple[int, ...] = (500,)
    start_variance: float = 1.0

    @nn.compact
    def __call__(self, inputs: Float[Array, "rows inputs"]) -> tuple[Array, Array]:
        _check_image_shape(self.shape, len(self.channels))
        dtype = select_network_dtype(inputs)
        pixels = self._project_pixels(inputs[:, : len(self.input_columns)])
        images = pixels.reshape(1, *self.shape, -1)
        layers = [
            _declare_layer(self, f"conv{index}", (3, 3, *channel_counts), dtype, _CONV_INIT_GAIN)
            for index, channel_counts in enumerate(pairwise((1, *self.channels)))
        ]

        def apply_layers(images: Images) -> Images:
            for index, (kernel, bias) in enumerate(layers):
                if index > 0:
                    images = save_for_gradient(images)
                pooled = convolve_and_pool(images, kernel) + bias
                # A ReLU that stores only its boolean mask for the gradient.
                images = jnp.where(save_for_gradient(pooled > 0), pooled, 0)
            return images

        features = map_in_chunks(apply_layers, images.astype(dtype), _CHUNK_ROWS, -1)
        mlp_encoder = MLPEncoder(self.n_latent, self.hidden)
        mean, log_variance = mlp_encoder(features.reshape(-1, len(inputs)).T)
        return mean, log_variance + math.log(self.start_variance)

    def _project_pixels(self, inputs: Array) -> Float[Array, "pixels rows"]:
        """Reduce the encoding of each pixel to one intensity, with learned weights."""
        feature_counts = np.bincount(self.input_columns)
        chex.assert_shape(
            feature_counts, (np.prod(self.shape),), custom_message="Expected one column per pixel."
        )
        chex.assert_shape(inputs, (None, len(self.input_columns)))
        if feature_counts.max() == 1:  # every encoding is already a scalar
            return inputs.T[np.argsort(self.input_columns)]

        # These arrays have shape (features, pixels). A pixel with fewer features repeats its last
        # one, with weight 0.
        feature_index = np.arange(feature_counts.max())[:, None]
        pixel_offsets = feature_counts.cumsum() - feature_counts
        sorted_indices = pixel_offsets + np.minimum(feature_index, feature_counts - 1)
        input_indices = np.argsort(self.input_columns, kind="stable")[sorted_indices]
        # Levels start evenly spaced on [0, 1], so that all kinds of pixel have the same range.
        level_values = feature_index / np.maximum(feature_counts - 1, 1)
        initial_weights = np.where(feature_counts > 1, level_values, 1)
        weights = self.param("projection", lambda _: jnp.asarray(initial_weights, jnp.float32))
        masked_weights = weights * (feature_index < feature_counts)
        return sum_unrolled(
            weight[:, None] * inputs.T[indices]
            for weight, indices in zip(masked_weights, input_indices, strict=True)
        )


class ConvDecoder(nn.Module):
    """An image decoder: an MLP, then 4 × 4 transposed convolutions to `depth` (U) channels.

    If `output_columns` is `Likelihood.output_columns`, of heads with one output each, there is no
    homogeneous layer: a single channel holds the heads' outputs.

    Examples
    --------
    >>> decoder = networks.ConvDecoder(shape=(8, 8))
    >>> jax.eval_shape(decoder.init_with_output, key, jnp.ones((7, 3)))[0].shape
    (7, 64, 5)
    """

    shape: tuple[int, int] = (36, 36)
    channels: tuple[int, ...] = (32, 16)
    hidden: tuple[int, ...] = (500,)
    depth: int = 5
    output_columns: tuple[int, ...] | None = None

    @nn.compact
    def __call__(self, latents: Float[Array, "rows latents"]) -> Float[Array, "rows pixels *depth"]:
        _check_image_shape(self.shape, len(self.channels))
        dtype = select_network_dtype(latents)
        depth = 1 if self.output_columns else self.depth
        layers = [
            _declare_layer(
                self, f"deconv{index}", (4, 4, *channel_counts), dtype, _TRANSPOSED_INIT_GAIN
            )
            for index, channel_counts in enumerate(pairwise((*self.channels, depth)))
        ]

        def apply_layers(images: Images) -> Images:
            for index, (kernel, bias) in enumerate(layers):
                if index > 0:
                    images = nn.relu(save_for_gradient(images))
                images = convolve_transposed(images, kernel) + bias
            return images

        upsampling_factor = 2 ** len(layers)
        coarse_shape = (self.channels[0], *(size // upsampling_factor for size in self.shape))
        coarse_images = apply_mlp(latents, self.hidden, int(np.prod(coarse_shape)))
        coarse_images = coarse_images.T.reshape(*coarse_shape, -1)
        images = map_in_chunks(apply_layers, coarse_images.astype(dtype), _CHUNK_ROWS, -1)
        outputs = images.astype(coarse_images.dtype).reshape(depth, -1, len(latents))
        if self.output_columns:
            outputs = outputs[0, np.array(self.output_columns)]
        return outputs.T


def convolve_and_pool(images: Images, kernel: Float[Array, "3 3 inputs outputs"]) -> Array:
    """Apply a 3 × 3 convolution with zero padding, followed by 2 × 2 max pooling."""
    in_channels, out_channels = kernel.shape[2:]
    # One 4 × 4 patch yields all four candidates of a pooling window, one per shift of the kernel.
    shifted_kernels = [
        jnp.pad(kernel, ((top, 1 - top), (left, 1 - left), (0, 0), (0, 0)))
        for top, left in np.ndindex(2, 2)
    ]
    weights = jnp.concatenate(shifted_kernels, -1)
    weights = weights.reshape(2, 2, 2, 2, in_channels, 4 * out_channels).swapaxes(1, 2)

    # Space to depth: each 2 × 2 block becomes channels, and so a 4 × 4 patch becomes 2 × 2.
    padded = _pad_images(images)
    _, height, width, row_count = padded.shape
    blocks = padded.reshape(in_channels, height // 2, 2, width // 2, 2, row_count)
    blocks = blocks.transpose(2, 4, 0, 1, 3, 5)
    candidates = _convolve_patches(blocks.reshape(-1, *blocks.shape[3:]), weights)
    return _reduce_max(candidates.reshape(4, out_channels, *candidates.shape[1:]))


def convolve_transposed(images: Images, kernel: Float[Array, "4 4 inputs outputs"]) -> Array:
    """Apply a 4 × 4 transposed convolution of stride 2, which doubles the height and the width."""
    in_channels, out_channels = kernel.shape[2:]
    # One 2 × 2 patch yields a 2 × 2 block of the output.
    weights = kernel.reshape(2, 2, 2, 2, in_channels, out_channels)[::-1, :, ::-1]
    blocks = _convolve_patches(_pad_images(images), weights.transpose(0, 2, 4, 1, 3, 5))

    # Depth to space, and then crop the padding.
    _, height, width, row_count = blocks.shape
    blocks = blocks.reshape(2, 2, out_channels, height, width, row_count)
    blocks = blocks.transpose(2, 3, 0, 4, 1, 5)
    return blocks.reshape(out_channels, 2 * height, 2 * width, row_count)[:, 1:-1, 1:-1]


def _convolve_patches(images: Images, weights: Array) -> Array:
    """Apply a 2 × 2 convolution without padding. `weights` has axes (2, 2, in..., out...)."""
    channel_count, height, width, row_count = images.shape
    shifted_images = [
        images[:, top : top + height - 1, left : left + width - 1] for top, left in np.ndindex(2, 2)
    ]
    patches = prevent_fusion(jnp.concatenate(shifted_images)).reshape(4 * channel_count, -1)
    outputs = weights.reshape(len(patches), -1).T @ patches
    return prevent_fusion(outputs.reshape(-1, height - 1, width - 1, row_count))


def _declare_layer(
    module: nn.Module, name: str, kernel_shape: tuple[int, ...], dtype: jnp.dtype, gain: float
) -> tuple[Array, Array]:
    """Declare a kernel and a bias as parameters of `module`, and return them cast to `dtype`."""
    kernel_init_fn = nn.initializers.variance_scaling(gain, "fan_in", "normal")
    kernel = module.param(f"{name}_kernel", kernel_init_fn, kernel_shape, jnp.float32)
    bias = module.param(f"{name}_bias", nn.initializers.zeros, (kernel_shape[-1], 1, 1, 1))
    return kernel.astype(dtype), bias.astype(dtype)


def _pad_images(images: Images) -> Array:
    return prevent_fusion(jnp.pad(prevent_fusion(images), ((0, 0), (1, 1), (1, 1), (0, 0))))


@jax.custom_jvp
def _reduce_max(candidates: Array) -> Array:
    """Return the maximum over axis 0. Its gradient is cheaper because ties select the first."""
    return reduce(jnp.maximum, candidates)


@_reduce_max.defjvp
def _reduce_max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (candidates,) = primals
    (candidate_tangents,) = tangents
    maximum = _reduce_max(candidates)
    argmax = jnp.int8(0)
    for index, candidate in reversed(list(enumerate(candidates))):
        argmax = jnp.where(candidate == maximum, jnp.int8(index), argmax)
    indices = jax.lax.broadcasted_iota(jnp.int8, candidates.shape, 0)
    return maximum, jnp.where(
        indices == save_for_gradient(argmax), prevent_fusion(candidate_tangents), 0
    ).sum(0)


def _check_image_shape(shape: tuple[int, int], layer_count: int) -> None:
    divisor = 2**layer_count
    if any(size % divisor != 0 for size in shape):
        raise ValueError(
            f"With {layer_count} convolutions, height and width must be multiples of {divisor}, "
            f"not {shape}. Pad the images."
        )
