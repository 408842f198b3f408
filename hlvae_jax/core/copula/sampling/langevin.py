"""Underdamped Langevin dynamics on minibatches, as the pure functions `init` and `step`.

The integrator is BAOAB (Leimkuhler and Matthews), without a Metropolis correction. A minibatch's
gradient has a control variate (Baker, Fearnhead, Fox and Nemeth), so its noise does not grow with
the number of minibatches, and a thermostat for each coordinate (Gan and others) absorbs what
remains. Every array of the state has a leading axis of chains.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Float, Int, PRNGKeyArray

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.backend.namespaces import AnyArray
from hlvae_jax.core.copula.latent.posterior import Sites
from hlvae_jax.core.copula.log_density import Constants, Minibatch
from hlvae_jax.core.copula.model import Joint
from hlvae_jax.core.copula.sampling.position import Position, evaluate_gradients
from hlvae_jax.core.copula.sampling.settings import Dynamics

_PRIOR_STEPS = 10  # the weight of the initial curvature in its running mean
_MIN_CURVATURE = 1e-3


class Metric(NamedTuple):
    """The linear map from whitened coordinates u to a `Position`.

    Row l of a matrix is `roots`_l u_l. For the weights, u is first multiplied by `mixing`, so that
    correlated latents move together. It acts on all weights jointly, or on the latents alone.
    """

    roots: Position  # each field has the shape (rows, width, width)
    mixing: Float[AnyArray, "size size"]

    def whiten_gradient(self, gradient: Position) -> Position:
        """Return the gradient with respect to u."""
        nonlinear, weights = map(jnp.vecmat, gradient, self.roots, strict=True)
        mixed = weights.reshape(len(self.mixing), -1).T @ self.mixing
        return Position(nonlinear, mixed.T.reshape(weights.shape))

    def unwhiten_update(self, update: Position) -> Position:
        """Return the change of the position that the change `update` of u makes."""
        nonlinear, weights = update
        mixed = (self.mixing @ weights.reshape(len(self.mixing), -1)).reshape(weights.shape)
        return Position(*map(jnp.matvec, self.roots, (nonlinear, mixed), strict=True))


class ControlVariate(NamedTuple):
    """What turns a minibatch's gradient g into the unbiased estimate `scale` (g − `offset`)."""

    offset: Position  # its gradient at a fixed anchor, minus the mean of all minibatches' there
    scale: Float[AnyArray, ""]  # the number of minibatches


class State(NamedTuple):
    """The state of the chains. The momentum and the curvature are in whitened coordinates."""

    position: Position
    momentum: Position
    curvature: Position  # the running mean of the squared gradient
    friction: Position  # what the thermostat adds
    step_count: Int[AnyArray, " chains"]


class Info(NamedTuple):
    """The by-products of a step. Pass `sites` to the next step on the same minibatch."""

    sites: Sites
    loss: Float[AnyArray, " chains"]
    gradient: Position  # the whitened estimate of the log posterior's


def init(position: Position) -> State:
    """Return the state of chains at rest at `position`."""
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), position)
    ones = jax.tree.map(np.ones_like, zeros)
    return State(position, zeros, ones, zeros, np.zeros(len(position.weights), np.int32))


def step(
    keys: PRNGKeyArray,
    state: State,
    batch: Minibatch,
    sites: Sites,
    control_variate: ControlVariate,
    *,
    model: Joint,
    constants: Constants,
    metric: Metric,
    dynamics: Dynamics,
    mesh: Mesh | None = None,
) -> tuple[State, Info]:
    """Advance every chain by one step on `batch`. `keys` has one key for each chain.

    The step count is folded into the keys, so they may be the same at every step.
    """
    evaluation = evaluate_gradients(model.terms, mesh, constants, state.position, batch, sites)
    gradients = evaluation.likelihood_gradient, evaluation.prior_gradient
    state, gradient = _advance_chains(dynamics, keys, state, *gradients, control_variate, metric)
    return state, Info(evaluation.sweep.sites, evaluation.sweep.loss, gradient)


def _estimate_gradient(
    likelihood_gradient: Position, prior_gradient: Position, control_variate: ControlVariate
) -> Position:
    """Return the unbiased estimate of the log posterior's gradient from one minibatch."""
    return jax.tree.map(
        lambda likelihood, prior, offset: control_variate.scale * (likelihood - offset) + prior,
        likelihood_gradient,
        prior_gradient,
        control_variate.offset,
    )


@jit_with_fast_compile(static_argnums=0)
@use_full_precision
def _advance_chains(
    dynamics: Dynamics,
    keys: PRNGKeyArray,
    state: State,
    likelihood_gradient: Position,
    prior_gradient: Position,
    control_variate: ControlVariate,
    metric: Metric,
) -> tuple[State, Position]:
    gradient = _estimate_gradient(likelihood_gradient, prior_gradient, control_variate)
    return jax.vmap(partial(_advance_chain, dynamics, metric))(keys, state, gradient)


def _advance_chain(
    dynamics: Dynamics,
    metric: Metric,
    key: PRNGKeyArray,
    state: State,
    gradient: Position,
) -> tuple[State, Position]:
    """Take one step, with a diagonal rescaling of the metric whose adaptation diminishes.

    At equilibrium, the expected squared gradient is the curvature plus the minibatches' noise. So
    the steps are shorter where that noise is large.
    """
    whitened_gradient = metric.whiten_gradient(gradient)
    flat_gradient, unravel_fn = ravel_pytree(whitened_gradient)
    momentum, curvature, friction = (ravel_pytree(tree)[0] for tree in state[1:4])
    step_size, momentum_decay, thermostat_rate, max_kick = dynamics

    curvature += (flat_gradient**2 - curvature) / (state.step_count + _PRIOR_STEPS)
    scale = jax.lax.rsqrt(jnp.maximum(curvature, _MIN_CURVATURE))
    kicked = momentum + step_size * jnp.clip(scale * flat_gradient, -max_kick, max_kick)
    noise_key = jax.random.fold_in(key, state.step_count)
    noise = jax.random.normal(noise_key, momentum.shape, momentum.dtype)
    momentum = momentum_decay * jnp.exp(-friction) * kicked + (1 - momentum_decay**2) ** 0.5 * noise
    friction += thermostat_rate * ((kicked**2 + momentum**2) / 2 - 1)
    update = metric.unwhiten_update(unravel_fn(step_size * scale * (kicked + momentum) / 2))

    position = jax.tree.map(jnp.add, state.position, update)
    adapted = map(unravel_fn, (momentum, curvature, friction))
    state = State._make([position, *adapted, state.step_count + 1])
    return state, whitened_gradient
