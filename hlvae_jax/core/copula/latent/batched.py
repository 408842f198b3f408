"""The calls on a batch of blocks: its log likelihood, and the posterior of its latents z.

A latent is z = mean + exp(log_scale) r, where the population terms give the mean and the log scale,
and `posterior` handles the standardized latent r. A *window* is a set of one subject's rows that
are solved together. A *block* packs whole windows into a fixed number of slots.

Arguments and results have the axes (blocks, slots, latents), while `posterior` uses
(latents, slots). `params` is one draw of the parameters, with the minimum noise variance added.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.devices import get_platform
from hlvae_jax.core.copula.latent import posterior, transforms
from hlvae_jax.core.copula.latent.covariance import Covariance
from hlvae_jax.core.copula.latent.information import MeanPrecision
from hlvae_jax.core.copula.latent.posterior import Intervals, Sites
from hlvae_jax.core.copula.latent.terms import (
    PerRow,
    PopulationTerms,
    Terms,
    compute_covariance,
    sample_covariance_terms,
)
from hlvae_jax.core.copula.latent.transforms import MarginalTransforms
from hlvae_jax.core.data.batch import PADDING

_MIN_FLOAT32_NOISE_VARIANCE = 1e-4  # with less, a covariance is too ill-conditioned for float32
_MIN_INTERVAL_WIDTH = 1e-7  # the width 0 denotes an exact value


class Block(NamedTuple):
    """The rows of complete windows, padded to a fixed number of slots."""

    covariates: Float[Array, "*blocks slots q"]
    subject: Int[Array, "*blocks slots"]  # the index of the row's window, or PADDING
    interval_bounds: Float[
        Array, "*blocks slots latents 2"
    ]  # from `transforms.compute_interval_bounds`


class LatentPosterior(NamedTuple):
    """The moments of each z given all sites and given all except its own, and the updated sites."""

    mean: PerRow
    variance: PerRow
    cavity_mean: PerRow  # defined only for observed latents
    cavity_variance: PerRow
    noise_variance: PerRow  # the part of the prior variance that no other cell shares
    sites: Sites


class Sweep(NamedTuple):
    """The by-products of `compute_log_likelihood`."""

    sites: Sites  # after one damped EP update
    loss: Array  # the mean negative log density of a cell, given the other cells of its window
    precision: MeanPrecision


def gather_block(
    covariates: Float[np.ndarray, "rows q"],
    window_indices: Int[np.ndarray, " rows"],
    bounds: Float[np.ndarray, "rows latents 2"],
    row_indices: Int[np.ndarray, "*blocks slots"],
) -> Block:
    """Return the rows at `row_indices` as a block. The index PADDING gives an unobserved row."""
    is_row = row_indices != PADDING
    safe_indices = row_indices.clip(0)
    return Block(
        np.where(is_row[..., None], covariates[safe_indices], 0).astype(np.float32),
        np.where(is_row, window_indices[safe_indices], PADDING).astype(np.int32),
        np.where(is_row[..., None, None], bounds[safe_indices], np.nan),
    )


def initialize_sites(bounds: Any) -> Sites:
    """Return the initial EP sites for `bounds` of shape (..., 2).

    A half-line gets a site of variance 1, one unit inside it. Every other interval gets an exact
    site at its midpoint.
    """
    direction = (bounds[..., 1] == np.inf).astype(bounds.dtype) - (bounds[..., 0] == -np.inf)
    return Sites(offset=direction, variance=abs(direction))


def needs_float64(min_noise_variance: Any) -> bool:
    """Return whether the noise variance is too small for float32. A TPU has no float64."""
    return bool(min_noise_variance <= _MIN_FLOAT32_NOISE_VARIANCE) and get_platform() != "tpu"


def _jit_with_required_precision(block_fn: Callable) -> Callable:
    """Compile `block_fn`, and run it in float64 if its parameters need that."""
    jitted_fn = jit_with_fast_compile(static_argnums=0)(block_fn)

    @wraps(block_fn)
    def call_jitted(
        terms: Terms, marginal_transforms: MarginalTransforms, params: PyTree, *arguments: PyTree
    ) -> PyTree:
        if not needs_float64(params["min_noise_variance"]):
            return jitted_fn(terms, marginal_transforms, params, *arguments)
        with jax.enable_x64(True):
            promoted = jax.tree.map(_to_float64, (marginal_transforms, params, *arguments))
            return jax.device_get(jitted_fn(terms, *promoted))

    return call_jitted


def _to_float64(leaf: Array) -> np.ndarray:
    return np.asarray(leaf, float if leaf.dtype == np.float32 else None)


def compute_log_likelihood(
    terms: Terms,
    marginal_transforms: MarginalTransforms,
    params: PyTree,
    block: Block,
    population: PopulationTerms,
    sites: Sites,
    window_sign: Float[Array, "blocks slots"],
    damping: Array | float = posterior.DEFAULT_DAMPING,
) -> tuple[Array, Sweep]:
    """Return EP's estimate of Σ_windows `window_sign` × log p(the window's cells), and one sweep.

    The estimate is the Gaussian density of `sites`, times the ratio of each interval's probability
    to its site's density under the cavity. It is exact if all cells are exact values. The gradient
    treats the sites and cavities as constants, which is exact at EP's fixed point.
    """
    covariances = _compute_covariances(terms, block, params)
    intervals, log_jacobian = _standardize_intervals(marginal_transforms, params, block, population)
    constant_inputs = jax.lax.stop_gradient((covariances, intervals, sites))
    solution, cavity, updated_sites = _run_ep_sweep(*constant_inputs, 0, damping)
    site_means = intervals.anchor + sites.offset.mT
    log_density_fn = jax.vmap(posterior.compute_site_log_density)
    site_log_density = log_density_fn(covariances, site_means, solution, window_sign).sum()

    # The gradient with respect to an anchor is that of its site, −α. At EP's fixed point the
    # cavity gives the same; before it, many correlated cells would each correct one residual.
    fixed_intervals = intervals._replace(anchor=jax.lax.stop_gradient(intervals.anchor))
    log_probabilities = posterior.compute_log_probability(fixed_intervals, *cavity) + log_jacobian
    cavity_mean, cavity_variance = cavity
    site_variance = cavity_variance + sites.variance.mT
    site_error = jax.lax.stop_gradient(site_means) - cavity_mean
    log_ratios = log_probabilities + (site_error**2 / site_variance + jnp.log(site_variance)) / 2

    def sum_cells(values: Array | float) -> Array:
        return (window_sign[:, None] * jnp.where(intervals.observed_mask, values, 0)).sum()

    loss = -sum_cells(log_probabilities) / jnp.maximum(sum_cells(1), 1)
    inverse_scale = jnp.exp(-population.log_scale).mT
    precision = MeanPrecision(
        solution.precision,
        solution.specific_precision,
        solution.factor_covariance,
        covariances.loadings,
        inverse_scale,
        window_sign,
    )
    return site_log_density + sum_cells(log_ratios), Sweep(updated_sites, loss, precision)


@_jit_with_required_precision
def sample_posterior(terms: Terms, *arguments: PyTree) -> tuple[PerRow]:
    """Return only the `mean` of `condition_latents(terms, *arguments)`, at half its cost."""
    return (_condition_latents(terms, *arguments).mean,)


def _condition_latents(
    terms: Terms,
    marginal_transforms: MarginalTransforms,
    params: PyTree,
    block: Block,
    population: PopulationTerms,
    sites: Sites,
    prior_draw: PerRow,
    damping: Array | float = posterior.DEFAULT_DAMPING,
) -> LatentPosterior:
    """Return the posterior of each z given `sites`, and the sites after one damped EP sweep.

    The mean of r is `prior_draw` + E[r | site means − `prior_draw`], so zeros give the posterior
    mean. If `prior_draw` is a draw of r from the prior, and each site's offset includes noise of
    that site's variance, the mean is a draw from the posterior (Matheron's rule).
    """
    covariances = _compute_covariances(terms, block, params)
    intervals, _ = _standardize_intervals(marginal_transforms, params, block, population)
    solution, cavity, sites = _run_ep_sweep(covariances, intervals, sites, prior_draw.mT, damping)
    moments = jax.vmap(posterior.compute_moments)(covariances, solution)
    scale = jnp.exp(population.log_scale)

    def unstandardize_moments(mean: Array, variance: Array) -> tuple[PerRow, PerRow]:
        return population.mean + scale * (prior_draw + mean.mT), scale**2 * variance.mT

    return LatentPosterior(
        *unstandardize_moments(*moments),
        *unstandardize_moments(*cavity),
        scale**2 * covariances.noise_variance[:, None],
        sites,
    )


condition_latents = _jit_with_required_precision(_condition_latents)


@_jit_with_required_precision
def sample_prior(
    terms: Terms,
    _: MarginalTransforms | None,
    params: PyTree,
    covariates: Array,
    subject: Array,
    white_noise: Array,
) -> PerRow:
    """Return a draw of the standardized latents r from the prior.

    `white_noise` is standard normal, with the shape (blocks, processes, slots, 1), where
    `count_processes` gives the processes. `covariates` is (blocks, slots, q).
    """
    return jax.vmap(partial(sample_covariance_terms, terms, params))(
        covariates, subject, white_noise
    )


def _compute_covariances(terms: Terms, block: Block, params: PyTree) -> Covariance:
    return jax.vmap(partial(compute_covariance, terms, params))(block.covariates, block.subject)


def _run_ep_sweep(
    covariances: Covariance,
    intervals: Intervals,
    sites: Sites,
    prior_draw: Array | float,
    damping: Array | float = posterior.DEFAULT_DAMPING,
) -> tuple[posterior.Solution, tuple[Array, Array], Sites]:
    """Condition on `sites`, with `prior_draw` subtracted from their means, and update them once.

    Return the solution, the cavities' means and variances, and the new sites. The sites have the
    axes (blocks, slots, latents), and all other arrays (blocks, latents, slots).
    """
    sites = jax.tree.map(jnp.matrix_transpose, sites)
    site_means = intervals.anchor + sites.offset - prior_draw
    observations = site_means, sites.variance, intervals.observed_mask
    solution = jax.vmap(posterior.condition_on_sites)(covariances, *observations)
    cavity = jax.vmap(posterior.compute_cavities)(covariances, solution, *observations)
    updated_sites = posterior.update_sites(intervals, sites, *cavity, damping)
    return solution, cavity, jax.tree.map(jnp.matrix_transpose, updated_sites)


def _standardize_intervals(
    marginal_transforms: MarginalTransforms,
    params: PyTree,
    block: Block,
    population: PopulationTerms,
) -> tuple[Intervals, Array]:
    """Map the block's bounds from knot coordinates to r = (g(y) − mean) / exp(log_scale).

    Return the intervals of r, and the log Jacobian log dr/du, where u is y on its Box-Cox scale.
    The log Jacobian is 0 except at exact values. Both have the axes (blocks, latents, slots).
    """
    knot_values = transforms.compute_knot_values(marginal_transforms, params["log_slopes"])
    widths = marginal_transforms.widths
    lower, upper = jnp.unstack(block.interval_bounds, axis=-1)
    observed_mask = ~jnp.isnan(lower)
    direction = jnp.isinf(upper).astype(upper.dtype) - jnp.isinf(lower)
    # A half-line's infinite bound is replaced with its finite one.
    finite_lower = jnp.where(direction < 0, upper, lower)
    finite_upper = jnp.where(direction > 0, lower, upper)
    bounds = jnp.where(observed_mask, jnp.stack([finite_lower, finite_upper]), 0)

    # Evaluate the piecewise linear g.
    latent_indices = jnp.arange(len(knot_values))
    last_segment = jnp.maximum((widths > 0).sum(1) - 1, 0)
    segment = jnp.clip(jnp.floor(bounds), 0, last_segment).astype(int)
    increments = jnp.diff(knot_values)[latent_indices, segment]
    z = knot_values[latent_indices, segment] + increments * (bounds - segment)
    is_exact = observed_mask & (lower == upper)
    safe_increments = jnp.where(is_exact, increments[0], 1)
    safe_widths = jnp.where(is_exact, widths[latent_indices, segment[0]], 1)
    log_slope = jnp.log(safe_increments / safe_widths)

    r_lower, r_upper = jnp.unstack((z - population.mean) * jnp.exp(-population.log_scale))
    # Equal bounds can round to different values, and differently in each fused use of them.
    is_bounded_interval = observed_mask & ~is_exact & (direction == 0)
    width = jnp.where(is_bounded_interval, jnp.maximum(r_upper - r_lower, _MIN_INTERVAL_WIDTH), 0)
    anchor = (r_lower + r_upper) / 2
    log_jacobian = is_exact * (log_slope - population.log_scale)
    return Intervals(anchor.mT, width.mT, direction.mT, observed_mask.mT), log_jacobian.mT
