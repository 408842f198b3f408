"""Draws from the dense model's posterior, or from its prior, by BlackJAX's NUTS in float64."""

from collections.abc import Callable
from functools import partial

import blackjax
import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PyTree

from hlvae_jax.core.copula import log_density
from hlvae_jax.core.copula.log_density import Params
from posterior_suite.dense import DenseModel

_TARGET_ACCEPTANCE_RATE = 0.85
_MAX_DOUBLINGS = 8
_INITIAL_STD = 0.1  # of the whitened parameters

# The draws have the leading axes (chains, draws). The mask marks the divergent transitions.
Chains = tuple[Params, Bool[np.ndarray, "chains draws"]]


def sample_posterior(
    dense: DenseModel, chain_count: int, warmup_count: int, draw_count: int
) -> Chains:
    """Sample the parameters together with the noise of the interval cells' latents."""

    def compute_log_likelihood(params: Params, noise: Array) -> Array:
        return dense.compute_log_weights(params, noise).sum() - (noise**2).sum() / 2

    def compute_least_squares(params: Params) -> Array:
        is_observed = dense.cells.is_exact | dense.cells.is_interval
        return (is_observed * dense.compute_mean_and_scale(params)[0] ** 2).sum() / 2

    counts = dense.interval_count, chain_count, warmup_count, draw_count
    return _run_chains(dense, compute_log_likelihood, compute_least_squares, *counts)


def sample_prior(dense: DenseModel, warmup_count: int, draw_count: int) -> Chains:
    """Sample the prior with one chain."""
    return _run_chains(dense, lambda *_: 0.0, lambda _: 0.0, 0, 1, warmup_count, draw_count)


@jax.enable_x64(True)
def _run_chains(
    dense: DenseModel,
    log_likelihood_fn: Callable[[Params, Array], Array | float],
    quadratic_loss_fn: Callable[[Params], Array | float],
    noise_size: int,
    chain_count: int,
    warmup_count: int,
    draw_count: int,
) -> Chains:
    """Run NUTS in whitened coordinates, which affect only its efficiency.

    Their precision is the Hessian of `quadratic_loss_fn` minus the log prior, at 0. That removes
    the correlations of collinear features and of adjacent slopes, which a diagonal metric cannot.
    """
    log_prior_fn = partial(log_density.log_prior, dense.model, constants=dense.constants)
    prior_mean, unravel_fn = ravel_pytree(dense.constants.prior_mean)
    parameter_count = len(prior_mean)

    def compute_loss(flat_params: Array) -> Array:
        params = unravel_fn(flat_params)
        return quadratic_loss_fn(params) - log_prior_fn(params)

    precision = jax.jit(jax.hessian(compute_loss))(np.zeros(parameter_count))
    root = np.linalg.inv(np.linalg.cholesky(precision)).T

    def unwhiten_params(position: Array) -> Params:
        return unravel_fn(prior_mean + root @ position[:parameter_count])

    def compute_log_density(position: Array) -> Array:
        params = unwhiten_params(position)
        return log_prior_fn(params) + log_likelihood_fn(params, position[parameter_count:])

    @jax.jit
    def run_chain(key: Array) -> tuple[PyTree, Float[Array, " draws"]]:
        initial_key, warmup_key, sampling_key = jax.random.split(key, 3)
        position = _INITIAL_STD * jax.random.normal(initial_key, (parameter_count + noise_size,))
        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            compute_log_density,
            initial_step_size=0.05,
            target_acceptance_rate=_TARGET_ACCEPTANCE_RATE,
            max_num_doublings=_MAX_DOUBLINGS,
        )
        (state, parameters), _ = adaptation.run(warmup_key, position, warmup_count)
        kernel = blackjax.nuts(compute_log_density, **parameters)

        def step_chain(state: PyTree, key: Array) -> tuple[PyTree, PyTree]:
            state, info = kernel.step(key, state)
            return state, (unwhiten_params(state.position), info.is_divergent)

        return jax.lax.scan(step_chain, state, jax.random.split(sampling_key, draw_count))[1]

    chains = [run_chain(key) for key in jax.random.split(jax.random.key(0), chain_count)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *chains)
