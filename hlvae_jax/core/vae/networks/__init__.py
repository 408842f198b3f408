"""Encoders and decoders. Any Flax module with the same input and output shapes can replace them.

An encoder maps (rows, inputs) to a mean and a log variance, each (rows, latents). A decoder
maps (rows, latents) to the homogeneous layer of Eq. 9, (rows, columns, depth), or directly to the
heads' outputs, (rows, outputs), in the order of `Likelihood.unflatten`.
"""

from hlvae_jax.core.vae.networks.columnwise import ColumnDecoder, ColumnEncoder
from hlvae_jax.core.vae.networks.convolutional import ConvDecoder, ConvEncoder
from hlvae_jax.core.vae.networks.dense import MLPDecoder, MLPEncoder
from hlvae_jax.core.vae.networks.readout import MotionReadout, NeighbourReadout, Surroundings

__all__ = [
    "ColumnDecoder",
    "ColumnEncoder",
    "ConvDecoder",
    "ConvEncoder",
    "MLPDecoder",
    "MLPEncoder",
    "MotionReadout",
    "NeighbourReadout",
    "Surroundings",
]
