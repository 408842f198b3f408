"""The sampler's coordinates, and the gradients of the log density in them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from hlvae_jax.core.backend import devices
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.copula import log_density
from hlvae_jax.core.copula.latent.batched import Sweep
from hlvae_jax.core.copula.latent.posterior import Sites
from hlvae_jax.core.copula.latent.terms import Terms
from hlvae_jax.core.copula.log_density import Constants, Minibatch, Params


class Position(NamedTuple):
    """The parameters as two matrices. Gradients and momenta have the same structure.

    Row i of `nonlinear` holds entry i of the leading axis of every parameter but the weights, so it
    belongs to one latent or factor. It is padded with independent standard normal variables.
    """

    nonlinear: Float[Any, "*chains processes width"]
    weights: Float[Any, "*chains latents features"]


class Evaluation(NamedTuple):
    """The gradients of one minibatch's log likelihood and of the log prior, for each chain."""

    likelihood_gradient: Position
    prior_gradient: Position
    sweep: Sweep


def to_position(params: Params) -> Position:
    """Return `params`, which are on the host, as a `Position` with zeros as padding."""
    leaves = jax.tree.leaves({**params, "weights": None})
    matrices = [np.reshape(leaf, (len(leaf), -1)) for leaf in leaves]
    row_count = max(map(len, matrices))
    padded = [np.pad(matrix, ((0, row_count - len(matrix)), (0, 0))) for matrix in matrices]
    return Position(np.hstack(padded), params["weights"])


def to_params(position: Position, template: Params) -> Params:
    """Invert `to_position`, for parameters like `template`. Leading axes of `position` are kept."""
    leading_shape = position.weights.shape[:-2]
    start = 0

    def extract_leaf(leaf: Array) -> Array:
        nonlocal start
        stop = start + math.prod(leaf.shape[1:])
        matrix = position.nonlinear[..., : len(leaf), start:stop]
        start = stop
        return matrix.reshape(*leading_shape, *leaf.shape)

    return jax.tree.map(extract_leaf, {**template, "weights": None}) | {"weights": position.weights}


@jit_with_fast_compile(static_argnums=(0, 1))
def evaluate_gradients(
    terms: Terms,
    mesh: Mesh | None,
    constants: Constants,
    position: Position,
    batch: Minibatch,
    sites: Sites,
) -> Evaluation:
    """Differentiate the log density at each chain's `position` and `sites`.

    With a `mesh`, the blocks of `batch` are sharded over its devices, and the result is replicated.
    """
    template = constants.prior_mean
    padding_mask = to_position(jax.tree.map(lambda x: np.ones(x.shape), template)).nonlinear == 0
    batch = devices.constrain_sharding(batch, mesh, shard=True)

    def compute_log_likelihood(position: Position, sites: Sites) -> tuple[Array, Sweep]:
        params = to_params(position, template)
        sites = devices.constrain_sharding(sites, mesh, shard=True)
        return log_density.sweep_likelihood(terms, params, constants, batch, sites)

    def compute_log_prior(position: Position) -> Array:
        log_prior = log_density.compute_log_prior(terms, to_params(position, template), constants)
        return log_prior - jnp.square(position.nonlinear * padding_mask).sum() / 2

    gradient, sweep = jax.vmap(jax.grad(compute_log_likelihood, has_aux=True))(position, sites)
    evaluation = Evaluation(gradient, jax.vmap(jax.grad(compute_log_prior))(position), sweep)
    return devices.constrain_sharding(evaluation, mesh, shard=False)
