"""A structured VAE's mean as a function of the covariates, for the functional ANOVA.

The decoder is not linear, so means over the latents are Monte Carlo averages over the rows. The
parameter draws vary only the population weights, and so their bands are too narrow.
"""

from functools import cached_property, partial
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from scipy import special

from hlvae_jax.core.backend import random
from hlvae_jax.core.backend.chunks import map_row_chunks
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.gp import basis
from hlvae_jax.core.gp.kernels import Kernel, Sum
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.likelihoods import Categorical, Likelihood, Ordinal
from hlvae_jax.core.predictive import anova
from hlvae_jax.core.predictive.anova import Covariates, LatentDraws, Latents, TermIndices

_WEIGHT_DRAWS = 64  # they follow the posterior mean of the weights, which is draw 0
_BAND_ROWS = 8  # a band needs less precision than its curve
_DECODER_CHUNK_ROWS = 1024
_FEATURE_CHUNK_ROWS = 2048


class GenerativeModel(Protocol):
    """What this module reads of `Model`, which imports it."""

    @property
    def likelihood(self) -> Likelihood: ...

    @property
    def prior(self) -> Prior: ...

    def decode(self, params: PyTree, latents: Array) -> list[Array]: ...


class VaeMeanFunction(anova.MeanFunction):
    """`variables` is the result of `Model.variables`, and `knots` are those of the basis."""

    max_rows = 2048

    def __init__(self, model: GenerativeModel, variables: PyTree, knots: basis.Knots) -> None:
        self.prior = model.prior
        self._model = model
        self._variables = variables
        self._knots = knots
        # Each summary's column index, in the order of `_compute_summaries`.
        self._summary_columns = np.concatenate(
            [
                np.tile(head.columns, head.max_levels if isinstance(head, Categorical) else 1)
                for head in model.likelihood.heads
            ]
        )

    @cached_property
    def weight_draws(self) -> Float[np.ndarray, "draws features latents"]:
        """The population weights: their posterior mean, and then stratified draws."""
        return np.asarray(_sample_weights(self.prior, self._variables, self._knots))

    def compute_features(self, rows: Covariates) -> Float[np.ndarray, "rows features"]:
        """Return the basis functions of the population terms at `rows`."""
        features_fn = partial(_compute_features, self.prior.population, self._knots)
        return map_row_chunks(features_fn, _FEATURE_CHUNK_ROWS, rows)

    def compute_latent_mean(self, rows: Covariates) -> Latents:
        return self.compute_features(rows) @ self.weight_draws[0]

    def compute_group_variances(
        self, rows: Covariates, term_indices: TermIndices
    ) -> Float[np.ndarray, "groups rows latents"]:
        """Return the variance of each group of subject terms, and last of the noise."""
        kernel_params = self._variables["prior"]
        return np.asarray(_compute_group_variances(self.prior, term_indices, kernel_params, rows))

    def sample_subject_terms(
        self, rng: np.random.Generator, rows: Covariates, term_indices: TermIndices
    ) -> tuple[list[Latents], Latents]:
        """Return a draw of each group of subject terms, and a draw of the noise."""
        variances = self.compute_group_variances(rows, term_indices)
        *group_draws, noise = np.sqrt(variances) * rng.standard_normal(variances.shape, np.float32)
        return group_draws, noise

    def compute_summaries(self, signal: Latents, noise: Latents) -> list[np.ndarray]:
        """Return each column's summaries, given the latents `signal + noise`."""
        summary_fn = partial(_compute_summaries, self._model, self._variables)
        latents = (signal + noise).astype(np.float32)
        summaries = map_row_chunks(summary_fn, _DECODER_CHUNK_ROWS, latents).astype(float)
        column_indices = range(self._model.likelihood.n_columns)
        return [summaries[:, self._summary_columns == index] for index in column_indices]

    def select_column(self, column_index: int) -> anova.ColumnMean:
        return _VaeColumnMean(self, column_index)

    def compute_band(self, draws: np.ndarray, level: float) -> anova.Band:
        """Return a normal interval around draw 0, which has the mean weights."""
        estimate = draws[0]
        standard_error = draws[1:].std(0)
        half_width = special.ndtri((1 + level) / 2) * standard_error
        p_value = 2 * special.ndtr(-abs(estimate) / standard_error.clip(1e-30))
        lower, upper = estimate - half_width, estimate + half_width
        return anova.Band(estimate, standard_error, lower, upper, p_value)


class _VaeColumnMean(anova.ColumnMean):
    draw_count = 1 + _WEIGHT_DRAWS

    def __init__(self, mean_function: VaeMeanFunction, column_index: int) -> None:
        self._mean_function = mean_function
        self._column_index = column_index

    def average_latent_mean(self, rows: Covariates) -> Float[np.ndarray, "draws latents"]:
        features = self._mean_function.compute_features(rows)
        return features.mean(0) @ self._mean_function.weight_draws

    def compute_prior_moments(self, rows: Covariates) -> tuple[LatentDraws, LatentDraws]:
        mean = self._mean_function.compute_features(rows) @ self._mean_function.weight_draws
        term_count = len(self._mean_function.prior.subject.terms)
        term_indices = tuple((index,) for index in range(term_count))
        variance = self._mean_function.compute_group_variances(rows, term_indices).sum(0)
        return mean, np.broadcast_to(np.sqrt(variance), mean.shape)

    def average_summaries(self, mean: LatentDraws, std: LatentDraws) -> anova.SummaryDraws:
        """Average draw 0 over all rows, and the other draws over the first `_BAND_ROWS`."""
        _, row_count, latent_count = mean.shape
        # Every call and every draw has the same noise, which therefore cancels in a difference.
        scores = np.random.default_rng(0).standard_normal((row_count, latent_count), np.float32)

        def select_rows(array: LatentDraws) -> Latents:
            return np.vstack([array[0], *array[1:, :_BAND_ROWS]])

        summaries = self._mean_function.compute_summaries(
            select_rows(mean), select_rows(std * scores)
        )[self._column_index]
        estimate = summaries[:row_count].mean(0)
        draws = summaries[row_count:].reshape(_WEIGHT_DRAWS, -1, len(estimate)).mean(1)
        return np.vstack([estimate, draws])


@jit_with_fast_compile(static_argnums=0)
def _compute_features(kernel: Kernel, knots: basis.Knots, rows: Array) -> Array:
    return basis.compute_features(kernel, knots, rows)


@jit_with_fast_compile(static_argnums=0)
def _sample_weights(
    prior: Prior, params: PyTree, knots: basis.Knots
) -> Float[Array, "draws features latents"]:
    """Return the unwhitened weights R v, at the mean of q(v) and then at draws from it."""
    scores = random.generate_stratified_normal(_WEIGHT_DRAWS, basis.count_features(knots)).T
    scores = np.pad(scores, ((0, 0), (1, 0)))

    def sample_latent_weights(kernel_params: PyTree, mean: Array, log_scale: Array) -> Array:
        whitened = mean[:, None] + jnp.exp(log_scale)[:, None] * scores
        return basis.unwhiten_weights(
            prior.population, kernel_params["population"], knots, whitened
        ).T

    inference_params = params["inference"]
    return jax.vmap(sample_latent_weights, out_axes=-1)(
        params["prior"], inference_params["weight_mean"], inference_params["weight_log_scale"]
    )


@jit_with_fast_compile(static_argnums=(0, 1))
def _compute_group_variances(
    prior: Prior, term_indices: TermIndices, prior_params: PyTree, rows: Array
) -> Float[Array, "groups rows latents"]:
    def compute_latent_variances(kernel_params: PyTree) -> Array:
        variances = []
        for indices in term_indices:
            kernel = Sum(tuple(prior.subject.terms[index] for index in indices))
            term_params = [kernel_params["subject"][index] for index in indices]
            variances.append(kernel.diagonal(term_params, rows))
        variances.append(jnp.full(len(rows), prior.compute_noise_variance(kernel_params)))
        return jnp.stack(variances)

    return jax.vmap(compute_latent_variances, out_axes=-1)(prior_params)


@jit_with_fast_compile(static_argnums=0)
def _compute_summaries(
    model: GenerativeModel, params: PyTree, latents: Array
) -> Float[Array, "rows summaries"]:
    """Return the summaries by head, level and column. An ordinal mean is that of level indices."""
    expectations = model.likelihood.compute_expectations(
        params["heads"], model.decode(params, latents)
    )
    summaries: list[Array] = []
    for head, expectation in zip(model.likelihood.heads, expectations, strict=True):
        if isinstance(head, Categorical):
            summaries += jnp.unstack(expectation)
        elif isinstance(head, Ordinal):
            level_indices = np.arange(len(expectation), dtype=np.float32)[:, None, None]
            summaries.append((expectation * level_indices).sum(0))
        else:
            summaries.append(expectation)
    return jnp.hstack(summaries)
