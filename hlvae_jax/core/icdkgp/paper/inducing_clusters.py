"""Inducing clusters: the rows' scores and the three penalties of stage 3."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.icdkgp.common.config import Form

_CLUSTER_STD = 0.1  # σ_x


def compute_scores(form: Form, similarity: Float[Array, "*rows m"]) -> Float[Array, "*rows m"]:
    """Return s = softmax(k / τ) or softmax(log k / τ), from `similarity` = k(e, z).

    The scores of k itself become uniform as the kernel's amplitude shrinks.
    """
    if form.scores == "log_kernel":
        similarity = jnp.log(similarity + 1e-30)
    return jax.nn.softmax(similarity / form.temperature)


def compute_penalties(
    form: Form,
    params: PyTree,
    points: Float[Array, "rows d"],
    row_mask: Bool[Array, " rows"],
    batch_weight: Array | float = 1.0,
) -> Float[Array, "3"]:
    """Return max diag(B Bᵀ), −min max s and Σ ‖e − z*‖² / 2σ_x², over the rows in `row_mask`.

    B is the centers' kernel matrix without its diagonal, and z* is the center nearest to e.
    `batch_weight` scales the sum up to the full dataset.
    """
    centers = params["centres"]
    off_diagonal = 1 - np.eye(len(centers), dtype=np.float32)
    center_similarity = form.kernel.matrix(params["kernel"], centers, centers) * off_diagonal
    overlap = (center_similarity**2).sum(1).max()

    similarity = form.kernel.matrix(params["kernel"], points, centers)
    min_confidence = jnp.where(row_mask, compute_scores(form, similarity).max(-1), 1).min()

    assignments = jax.nn.one_hot(similarity.argmax(-1), len(centers), dtype=centers.dtype)
    squared_distances = ((points - linalg.matmul(assignments, centers)) ** 2).sum(-1)
    inertia = batch_weight * jnp.where(row_mask, squared_distances, 0).sum()
    return jnp.stack([overlap, -min_confidence, inertia / (2 * _CLUSTER_STD**2)])
