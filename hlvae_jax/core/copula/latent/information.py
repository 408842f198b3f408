"""The information about the mean's weights: Σ_blocks Φᵀ G Φ, where G is the rows' precision."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.devices import constrain_sharding, use_full_precision

JointPrecision = Float[Array, "blocks latents slots latents slots"]


class MeanPrecision(NamedTuple):
    """G, the negative Hessian of a batch's log likelihood with respect to its rows' means.

    In the notation of `posterior`, G_lm = [l = m] D_l − D_l A_l V A_mᵀ D_m, before the scales and
    signs are applied.
    """

    diagonal_blocks: Float[Array, "blocks latents slots slots"]  # G_ll
    specific_precision: Float[Array, "blocks latents slots slots"]  # D_l
    factor_covariance: Float[Array, "blocks extended slots extended slots"]  # V
    loadings: Float[Array, "blocks latents extended"]  # A
    inverse_scale: Float[Array, "blocks latents slots"]
    window_sign: Float[Array, "blocks slots"]


def compute_latent_information(
    precision: MeanPrecision, features: Float[np.ndarray, "blocks slots features"]
) -> Float[np.ndarray, "latents features features"]:
    """Return each latent's information given the other latents' weights, on the host.

    In float32, rounding would give spurious information on directions that are not identified.
    """
    inverse_scale = np.asarray(precision.inverse_scale, float)
    row_weights = np.asarray(precision.window_sign)[:, None] * inverse_scale
    blocks = np.asarray(precision.diagonal_blocks) * row_weights[..., None]
    blocks *= inverse_scale[..., None, :]
    features = np.asarray(features, float)
    rows = features.reshape(-1, features.shape[-1])
    weighted = blocks.swapaxes(0, 1) @ features
    return rows.T @ weighted.reshape(len(weighted), *rows.shape)


@jit_with_fast_compile()
@use_full_precision
def add_joint_precision(total: JointPrecision, precision: MeanPrecision) -> JointPrecision:
    """Return `total` plus the dense G of `precision`, which has a leading axis of length 1."""
    _, specific, factor_covariance, loadings, inverse_scale, window_sign = (x[0] for x in precision)
    shared = jnp.einsum("blk,bkisj->blisj", loadings, factor_covariance)
    shared = jnp.einsum("blhi,blisj->blhsj", specific, shared)
    shared = jnp.einsum("blhsj,bms->bmlhj", shared, loadings)
    shared = jnp.einsum("bmlhj,bmjn->blhmn", shared, specific)
    identity = jnp.eye(loadings.shape[1], dtype=shared.dtype)
    joint = identity[:, None, :, None] * specific[:, :, :, None] - shared
    row_weights = window_sign[:, None] * inverse_scale
    return total + joint * row_weights[..., None, None] * inverse_scale[:, None, None]


@jit_with_fast_compile(static_argnums=4)
@use_full_precision
def compute_joint_information(
    precision: JointPrecision,
    scale: Float[Array, ""],
    features: Float[Array, "blocks slots features"],
    roots: Float[Array, "latents features features"],
    mesh: Mesh | None,
) -> Float[Array, "latents features latents features"]:
    """Return the information of G = `scale` × `precision` about all latents' u.

    Latent l has the weights `roots`_l u_l. If the roots whiten them, float32 is accurate enough.
    """
    whitened = jnp.einsum("bip,lpq->lbiq", features, roots)
    weighted = jnp.einsum("blimj,mbjq->lbimq", precision, scale * whitened)
    information = jnp.einsum("lbip,lbimq->lpmq", whitened, weighted)
    return constrain_sharding(information, mesh, shard=False)
