"""A dense implementation of the copula model's likelihood, without expectation propagation.

It takes the features, the knots, the constants and the kernels' factors from the library, and
nothing of its likelihood. Call it with 64-bit floats enabled.

Each subject has a dense covariance over all its cells, which is conditioned on one cell at a time.
The latent of an interval cell is the quantile Φ(ε) of its truncated conditional distribution, and
the cell contributes the interval's conditional probability. For ε ~ N(0, I), the product is an
unbiased estimate of the likelihood (the simulator of Geweke, Hajivassiliou and Keane). So a sampler
of the parameters and ε together has the exact posterior of the parameters.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr, ndtri
from jax.scipy.stats import norm
from jaxtyping import Array, Float, PyTree

from hlvae_jax import core
from hlvae_jax.core import kernels
from hlvae_jax.core.copula.log_density import Params
from hlvae_jax.core.copula.minibatches import Minibatches

_UNBOUNDED = 1e3  # replaces an infinite standardized bound, whose gradient would be NaN
_MAX_ABS_TIME = 3.0  # of the time-scaled loadings


class Cells(NamedTuple):
    """The observations, with the leading axes (latents, visits, subjects)."""

    is_exact: np.ndarray
    is_interval: np.ndarray
    # These have a last axis for the lower and the upper bound.
    is_finite: np.ndarray
    segment: np.ndarray  # of the marginal transform
    fraction: np.ndarray  # of that segment


class DenseModel:
    """The model of `batches` for `data`, which has a row for every subject and visit, in order.

    Every column has one latent and no point mass, and the subject terms read only time.
    """

    def __init__(self, batches: Minibatches, data: core.Dataset) -> None:
        self.model = batches.model
        self.constants = convert_to_float64(batches.constants)
        self.transforms = self.constants.summary.marginal_transforms
        self.time = np.unique(data.covariates[:, 0]).astype(float)
        grid_shape = data.subject.max() + 1, len(self.time), -1
        self.features, self.scale_features = (
            features.astype(float).reshape(grid_shape)
            for features in batches.compute_features(data.covariates)
        )
        values = data.values.astype(float).reshape(grid_shape).T
        columns = [self._encode_column(index, column) for index, column in enumerate(values)]
        self.cells = Cells(*map(np.stack, zip(*columns, strict=True)))
        self.interval_count = int(self.cells.is_interval.sum())

    def compute_knot_values(self, params: Params) -> Float[Array, "latents knots"]:
        """Return each marginal transform at its knots, with mean 0 and variance 1."""
        masses, widths = self.transforms.knot_masses, self.transforms.widths
        log_slopes = jnp.where(self.transforms.learned, params["log_slopes"], 0)
        # The segment above the data has the preceding slope, but at least the mean slope.
        weights = np.minimum(masses[:, 1:], masses[:, :-1]) + 1e-30
        mean_log_slope = jnp.average(log_slopes, 1, weights, keepdims=True)
        tail_log_slopes = jnp.maximum(jnp.roll(log_slopes, 1, 1), mean_log_slope)
        log_slopes = jnp.where(self.transforms.tail, tail_log_slopes, log_slopes)

        values = jnp.pad(jnp.cumsum(jnp.exp(log_slopes) * widths, 1), ((0, 0), (1, 0)))
        values -= (masses * values).sum(1, keepdims=True)
        variance = (masses * values**2).sum(1, keepdims=True)
        return values / jnp.sqrt(jnp.where(widths.any(1, keepdims=True), variance, 1))

    def compute_covariance(self, params: Params) -> Float[Array, "latents visits latents visits"]:
        """Return the covariance of one subject's standardized latents."""
        loadings = params["loadings"]
        latent_count, extended_count = loadings.shape
        grams, totals = jax.vmap(self._compute_gram)(params["kernels"])
        factor_count = len(grams) - latent_count
        totals = totals.at[:latent_count].add((loadings**2).sum(1))
        grams = grams / totals[:, None, None]
        grams += self.constants.min_noise_variance * np.eye(len(self.time))

        loadings = loadings / jnp.sqrt(totals[:latent_count, None])
        slopes = jnp.pad(
            loadings[:, factor_count:], ((0, 0), (0, 2 * factor_count - extended_count))
        )
        time = self.time.clip(-_MAX_ABS_TIME, _MAX_ABS_TIME)
        coefficients = loadings[:, :factor_count, None] + slopes[..., None] * time
        shared = jnp.einsum("lks,kst,mkt->lsmt", coefficients, grams[latent_count:], coefficients)
        return shared + jnp.einsum("lm,lst->lsmt", np.eye(latent_count), grams[:latent_count])

    def compute_mean_and_scale(self, params: Params) -> tuple[Array, Array]:
        """Return the latents' mean and scale, of the shape (latents, visits, subjects)."""
        mean = self.features @ params["weights"].T
        return mean.T, jnp.exp(self.scale_features @ params["scales"].T).T

    @partial(jax.jit, static_argnums=0)
    def evaluate_params(self, params: Params) -> tuple[Array, ...]:
        """Return the mean, the scale, the covariance and the knot values."""
        mean, scale = self.compute_mean_and_scale(params)
        return mean, scale, self.compute_covariance(params), self.compute_knot_values(params)

    def compute_log_weights(
        self, params: Params, noise: Float[Array, " intervals"]
    ) -> Float[Array, " subjects"]:
        """Return the log of each subject's estimate of the likelihood, where `noise` is ε."""
        cells = self.cells
        mean, scale = self.compute_mean_and_scale(params)
        knot_values = self.compute_knot_values(params)
        index = np.arange(len(knot_values))[:, None, None, None], cells.segment
        increments = jnp.diff(knot_values)[index]
        bounds = knot_values[index] + cells.fraction * increments
        bounds = (bounds - mean[..., None]) / scale[..., None]
        widths = np.where(cells.is_exact, self.transforms.widths[index][..., 0], 1)
        jacobian = jnp.where(cells.is_exact, increments[..., 0] / widths / scale, 1)

        cell_noise = jnp.zeros(mean.shape).at[np.nonzero(cells.is_interval)].set(noise)
        inputs = bounds, cell_noise, cells.is_exact, cells.is_interval, cells.is_finite
        cell_count, subject_count = mean[..., 0].size, mean.shape[-1]
        inputs = [array.reshape(cell_count, *array.shape[2:]) for array in inputs]
        covariance = self.compute_covariance(params).reshape(cell_count, cell_count, 1)
        moments = jnp.zeros((cell_count, subject_count)), jnp.tile(covariance, subject_count)
        _, log_weights = jax.lax.scan(_condition_on_cell, moments, (np.arange(cell_count), *inputs))
        return log_weights.sum(0) + jnp.log(jacobian).sum((0, 1))

    def _compute_gram(self, kernel: PyTree) -> tuple[Float[Array, "visits visits"], Array]:
        """Return one process's covariance, and the sum of its terms' variances."""
        total = jnp.exp(kernel["log_noise"])
        gram = total * np.eye(len(self.time))
        for term, params in zip(self.model.prior.subject.terms, kernel["subject"], strict=True):
            product = amplitude = jnp.exp(params["log_amplitude"])
            for factor, factor_params in zip(term, params["factors"], strict=True):
                time = self.time - (kernel["origin"] if isinstance(factor, kernels.Linear) else 0)
                product = product * factor.similarity(factor_params, time[:, None], time)
            gram, total = gram + product, total + amplitude
        return gram, total

    def _encode_column(self, index: int, values: Float[np.ndarray, "visits subjects"]) -> Cells:
        support = self.model.supports[index]
        if support.unordered > 2 or (support.atoms and not support.is_integer):
            raise ValueError(f"Column {index} has several latents or a point mass: {support}.")
        is_observed = ~np.isnan(values)
        if support.unordered:  # a latent above 0 selects the level
            is_selected = values == self.transforms.level[index]
            is_finite = np.stack([is_selected, ~is_selected], -1)
            zeros = np.zeros(is_finite.shape, int)
            return Cells(np.zeros_like(is_observed), is_observed, is_finite, zeros, zeros)

        knots = support.scale.forward(np.unique(self.transforms.knots[index]))
        offsets = np.array([-0.5, 0.5]) * support.is_integer
        bounds = support.scale.forward(values[..., None] + offsets)
        bounds = np.where(is_observed[..., None], bounds, knots[0])
        segment = (knots.searchsorted(bounds, "right") - 1).clip(0, len(knots) - 2)
        fraction = (bounds - knots[segment]) / np.diff(knots)[segment]
        is_finite = np.stack([values > support.low, values < support.high], -1)
        is_interval = is_observed & support.is_integer
        return Cells(is_observed & ~is_interval, is_interval, is_finite, segment, fraction)


def convert_to_float64(arrays: PyTree) -> PyTree:
    """Return a copy of `arrays` on the host, with 64-bit floats.

    Integers are copied too: once JAX has read an int64 array in 64-bit mode, a call in 32-bit mode
    may fail on the same array.
    """
    arrays = jax.tree.map(np.array, arrays)
    return jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, arrays)


def _condition_on_cell(
    moments: tuple[Float[Array, "cells subjects"], Float[Array, "cells cells subjects"]],
    inputs: tuple[Array, ...],
) -> tuple[tuple[Array, Array], Float[Array, " subjects"]]:
    """Return the mean and the covariance given one more cell, and that cell's log weight."""
    mean, covariance = moments
    index, bounds, noise, is_exact, is_interval, is_finite = inputs
    std = jnp.sqrt(covariance[index, index])
    scores = (bounds - mean[index, :, None]) / std[:, None]
    is_bound = is_interval[:, None] & is_finite
    lower, upper = jnp.where(is_bound, scores, np.array([-_UNBOUNDED, _UNBOUNDED])).T

    # Φ has full relative precision only in the lower tail, so the interval is reflected into it.
    sign = jnp.where(lower + upper > 0, -1, 1)
    lower_cdf, upper_cdf = ndtr(sign * lower), ndtr(sign * upper)
    quantile = sign * ndtri(ndtr(-noise) * lower_cdf + ndtr(noise) * upper_cdf)
    log_mass = jnp.log(sign * (upper_cdf - lower_cdf))  # 0 for a missing cell
    log_weight = jnp.where(is_exact, norm.logpdf(scores[:, 0]) - jnp.log(std), log_mass)

    gain = (is_exact | is_interval) * covariance[index] / std
    mean += gain * jnp.where(is_exact, scores[:, 0], quantile)
    return (mean, covariance - gain[:, None] * gain), log_weight
