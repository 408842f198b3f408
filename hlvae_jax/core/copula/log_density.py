"""The copula model's log prior and log likelihood, as pure functions of its parameters."""

from functools import partial
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.backend.namespaces import AnyArray
from hlvae_jax.core.copula.latent import batched, terms
from hlvae_jax.core.copula.latent.posterior import Sites
from hlvae_jax.core.copula.latent.terms import DataSummary, Features, Parameter, Terms
from hlvae_jax.core.copula.model import Joint


class Params(TypedDict):
    """The parameters of the built-in terms. Each of `Joint.extra_terms` adds its own keys."""

    weights: Float[AnyArray, "latents features"]  # w, of the mean
    scales: Float[AnyArray, "latents scales"]  # v, of the log scale
    log_slopes: Float[AnyArray, "latents segments"]  # of the marginal transforms
    power: Float[AnyArray, " latents"]  # which the log slopes follow a priori
    kernels: PyTree  # each process's variances, length scales and origin of time
    loadings: Float[AnyArray, "latents extended"]  # A


class Constants(NamedTuple):
    """What the training data fix, and is not sampled."""

    summary: DataSummary
    min_noise_variance: Float[AnyArray, ""]
    prior_mean: Params
    prior_std: Params

    def with_weight_variances(self, variances: Float[AnyArray, "latents features"]) -> Constants:
        """Return these constants with other prior variances of the weights, such as a fit's."""
        prior_std = self.prior_std.copy()
        prior_std["weights"] = variances**0.5
        return self._replace(prior_std=prior_std)


class Minibatch(NamedTuple):
    """Blocks of complete windows. The likelihood is a product over the minibatches."""

    block: batched.Block
    features: Float[AnyArray, "blocks slots features"]
    scale_features: Float[AnyArray, "blocks slots scales"]
    # The exponent of the row's window in the likelihood: 1, or −1 in a long series; 0 for padding.
    window_sign: Float[AnyArray, "blocks slots"]


def init(model: Joint, summary: DataSummary, typical_time_step: float) -> tuple[Params, Constants]:
    """Return the initial parameters of all terms of `model`, and the constants of its density."""
    parameters: PyTree = {}
    for term in model.terms:
        parameters |= term.init(summary)

    def collect_field(name: str) -> Params:
        return jax.tree.map(
            lambda parameter: getattr(parameter, name) + np.zeros(parameter.value.shape),
            parameters,
            is_leaf=lambda node: isinstance(node, Parameter),
        )

    min_noise_variance = model.processes.compute_min_noise_variance(typical_time_step)
    constants = Constants(summary, min_noise_variance, collect_field("mean"), collect_field("std"))
    return collect_field("value"), constants


def log_prior(model: Joint, params: Params, constants: Constants) -> Array:
    """Return the log prior density of the copula model's parameters, up to a constant.

    Parameters
    ----------
    model, params
        A `Joint` model, and one value of its parameters.
    constants
        Those of `Minibatches`. The weights have prior variances of 1 in them, whereas a fit learns
        `state.buffers["joint"]["weight_variances"]`; see `constants.with_weight_variances`.

    Returns
    -------
    A scalar.

    Examples
    --------
    >>> joint = core.Joint(model.likelihood, model.prior)
    >>> batches = core.Minibatches(joint, data)
    >>> core.log_prior(joint, batches.initial_params, batches.constants).shape
    ()
    """
    return compute_log_prior(model.terms, params, constants)


def log_likelihood(
    model: Joint, params: Params, constants: Constants, batch: Minibatch, sweep_count: int = 24
) -> Array:
    """Return the log likelihood of the observed cells of `batch`, with the latents integrated out.

    It is exact for continuous values, as a density on their Box-Cox scales. Counts, levels and
    censored values are intervals, for which it is the estimate of expectation propagation after
    `sweep_count` sweeps. A subject with over 28 visits has Vecchia's approximation. There are
    reverse-mode derivatives with respect to `params`.

    Parameters
    ----------
    model, params, constants
        As for `log_prior`.
    batch
        One of `Minibatches`. The data's log likelihood is the sum over all of them.
    sweep_count
        The number of sweeps. With only continuous values, 0 is enough.

    Returns
    -------
    A scalar.

    Examples
    --------
    >>> joint = core.Joint(model.likelihood, model.prior)
    >>> batches = core.Minibatches(joint, data)
    >>> gradient_fn = jax.jit(jax.grad(core.log_likelihood, 1), static_argnums=0)
    >>> gradient_fn(joint, batches.initial_params, batches.constants, batches[0])["power"].shape
    (2,)
    """
    params, constants, batch = jax.tree.map(jnp.asarray, (params, constants, batch))
    sweep_fn = partial(
        sweep_likelihood, model.terms, jax.lax.stop_gradient(params), constants, batch
    )
    dtype = jnp.result_type(params["weights"], batch.features)
    initial_sites = batched.initialize_sites(batch.block.interval_bounds.astype(dtype))
    sites = jax.lax.fori_loop(0, sweep_count, lambda _, x: sweep_fn(x)[1].sites, initial_sites)
    return sweep_likelihood(model.terms, params, constants, batch, sites)[0]


def compute_log_prior(model_terms: Terms, params: Params, constants: Constants) -> Array:
    """Return `log_prior`. Unlike models, the terms of similar tables are equal, and share code."""

    def sum_squares(value: Array, mean: Array, std: Array) -> Array:
        return jnp.square((value - mean) / std).sum()

    squares = jax.tree.map(sum_squares, params, constants.prior_mean, constants.prior_std)
    penalties = [term.compute_log_penalty(params, constants.summary) for term in model_terms]
    return jnp.asarray(sum(penalties) - sum(jax.tree.leaves(squares)) / 2)


@use_full_precision
def sweep_likelihood(
    model_terms: Terms, params: Params, constants: Constants, batch: Minibatch, sites: Sites
) -> tuple[Array, batched.Sweep]:
    """Return the log likelihood at the given `sites`, and the sites after one more sweep.

    A sampler keeps the sites between its steps, so that a step needs only this one sweep.
    """
    all_params = {**params, "min_noise_variance": constants.min_noise_variance}
    features = Features(batch.block.covariates, batch.features, batch.scale_features)
    return batched.compute_log_likelihood(
        model_terms,
        constants.summary.marginal_transforms,
        all_params,
        batch.block,
        terms.compute_population_terms(model_terms, all_params, features),
        sites,
        batch.window_sign,
    )
