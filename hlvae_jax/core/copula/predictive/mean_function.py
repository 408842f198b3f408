"""The copula model's mean as a function of the covariates, for the functional ANOVA.

The parameter draws have weakly informative priors, so the standard deviation of a mean or a
contrast over them is its standard error.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree
from scipy import special

from hlvae_jax.core.backend.chunks import iterate_chunks, map_row_chunks
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.copula.latent import design, terms, transforms
from hlvae_jax.core.copula.predictive.base import CopulaBase
from hlvae_jax.core.copula.predictive.quadrature import Quadrature
from hlvae_jax.core.copula.terms import processes
from hlvae_jax.core.gp.kernels import Sum
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.predictive import anova
from hlvae_jax.core.predictive.anova import Covariates, LatentDraws, Latents, TermIndices
from hlvae_jax.core.training.steps import TrainState

_NOISE_SCORES = special.ndtri((np.arange(16) + 0.5) / 16)  # the quadrature over one row's noise
_VARIANCE_CHUNK_SIZE = 1024  # draws × rows
_MAX_DRAW_ROWS = 256  # that are evaluated under every draw
_FEATURE_CHUNK_ROWS = 8192


class CopulaMeanFunction(anova.MeanFunction):
    """The point estimate has the shrunk weights, and transforms with `mean_knot_values`."""

    max_rows = 1024

    def __init__(self, model: CopulaBase, state: TrainState, mean_knot_values: np.ndarray) -> None:
        self.prior = model.prior
        self._model = model
        self._state = state
        self._buffers = state.buffers["joint"]
        self._mean_knot_values = mean_knot_values
        self._features_fn = partial(
            design.compute_features, model.prior.population, self._buffers["design"]
        )

    def compute_latent_mean(self, rows: Covariates) -> Latents:
        mean_features, _ = self._features_fn(rows)
        return mean_features @ self._buffers["shrunk"].mean(0).T

    def sample_subject_terms(
        self, rng: np.random.Generator, rows: Covariates, term_indices: TermIndices
    ) -> tuple[list[Latents], Latents]:
        """Return a draw of each group of subject terms, and the noise's standard deviation."""
        draw_indices = self._buffers["used"]
        params = jax.tree.map(lambda draws: draws[draw_indices], self._state.params["joint"])
        variances = _compute_group_variances(
            self.prior, term_indices, params, self._buffers["min_noise_variance"], rows
        )
        _, scale_features = self._features_fn(rows)
        scale = np.exp(scale_features @ params["scales"].mean(0).T)
        *group_stds, noise_std = np.sqrt(variances) * scale
        return [std * rng.standard_normal((len(rows), 1)) for std in group_stds], noise_std

    def compute_summaries(self, signal: Latents, noise: Latents) -> list[np.ndarray]:
        """Return each column's summaries, integrated over noise of standard deviation `noise`."""
        all_transforms = transforms.MarginalTransforms(**self._buffers["marginal_transforms"])
        summaries = []
        for support, latent_slice in zip(self._model.supports, self._model.spans, strict=True):
            column_transforms = all_transforms.select_latents(latent_slice)
            mean = signal[:, latent_slice]
            std = noise[:, latent_slice]
            if support.unordered:
                negative_probabilities = special.ndtr(-mean / std)
                summary = transforms.compute_level_probabilities(
                    column_transforms, negative_probabilities
                )
            else:
                knots = column_transforms.knots[0]
                knot_values = self._mean_knot_values[latent_slice.start]
                nodes = mean + std * _NOISE_SCORES
                summary = transforms.decode_latents(support, knots, knot_values, nodes).mean(1)
            summaries.append(summary)
        return summaries

    def select_column(self, column_index: int) -> anova.ColumnMean:
        return _CopulaColumnMean(self._model, self._state, column_index)

    def compute_band(self, draws: np.ndarray, level: float) -> anova.Band:
        """Return a t interval. Draws are antithetic pairs, which halves the degrees of freedom."""
        estimate = draws.mean(0)
        standard_error = draws.std(0)
        df = len(draws) / 2
        half_width = special.stdtrit(df, (1 + level) / 2) * standard_error
        p_value = 2 * special.stdtr(df, -abs(estimate) / standard_error.clip(1e-30))
        lower, upper = estimate - half_width, estimate + half_width
        return anova.Band(estimate, standard_error, lower, upper, p_value)


class _ColumnParams(NamedTuple):
    """The draws of the parameters on which one column depends."""

    mean_weights: Float[np.ndarray, "draws latents features"]
    scale_weights: Float[np.ndarray, "draws latents scales"]
    covariance: PyTree
    variance_cache: dict[bytes, np.ndarray]  # by a row of the subject kernel's inputs


class _CopulaColumnMean(anova.ColumnMean):
    def __init__(self, model: CopulaBase, state: TrainState, column_index: int) -> None:
        params = state.params["joint"]
        buffers = state.buffers["joint"]
        latent_slice = model.spans[column_index]
        self._model = model
        self._latent_slice = latent_slice
        self._features_fn = partial(
            design.compute_features, model.prior.population, buffers["design"]
        )
        all_transforms = transforms.MarginalTransforms(**buffers["marginal_transforms"])
        self._quadrature = Quadrature(
            model.supports[column_index],
            all_transforms.select_latents(latent_slice),
            params["log_slopes"][:, latent_slice],
        )
        self.draw_count = len(params["weights"])

        covariance_params = {name: params[name] for name in params.keys() - {"weights", "scales"}}
        min_noise_variance = np.full(self.draw_count, buffers["min_noise_variance"])
        covariance_params["min_noise_variance"] = min_noise_variance
        weights = [params[name][:, latent_slice].copy() for name in ("weights", "scales")]
        self._draws = _ColumnParams(weights[0], weights[1], covariance_params, {})
        # One set of parameters near all draws. Loadings can rotate, so they have no useful mean.
        self._central_params = _ColumnParams(
            self._draws.mean_weights.mean(0, keepdims=True),
            self._draws.scale_weights.mean(0, keepdims=True),
            jax.tree.map(lambda leaf: leaf[:1], covariance_params),
            variance_cache={},
        )

    def average_latent_mean(self, rows: Covariates) -> Float[np.ndarray, "draws latents"]:
        mean_features, _ = self._features_fn(rows)
        return self._draws.mean_weights @ mean_features.mean(0, dtype=float)

    def compute_prior_moments(self, rows: Covariates) -> tuple[LatentDraws, LatentDraws]:
        return self._compute_moments(self._draws, rows, self._features_fn(rows))

    def average_summaries(self, mean: LatentDraws, std: LatentDraws) -> anova.SummaryDraws:
        if self._quadrature.is_linear:
            return self._quadrature.decode_mean(mean.mean(1, dtype=float))
        row_count = mean.shape[1]
        return self._quadrature.average_draws(mean, std, np.full(row_count, 1 / row_count))

    def compute_marginal_mean(self, rows: Covariates) -> anova.SummaryDraws:
        """Average over all `rows`, at a cost of draws + rows, and not of their product.

        Each draw is evaluated on a subsample, shifted to that draw's latent mean over all rows. The
        remaining error of the subsample is measured at the central parameters, and subtracted.
        """
        quadrature = self._quadrature
        distinct_rows, inverse = _find_distinct_rows(rows)
        weights = np.bincount(inverse) / len(rows)
        if len(distinct_rows) <= _MAX_DRAW_ROWS and not quadrature.is_linear:
            return quadrature.average_draws(*self.compute_prior_moments(distinct_rows), weights)

        feature_sums, central_moments = [], []
        for chunk in iterate_chunks(np.arange(len(distinct_rows)), _FEATURE_CHUNK_ROWS):
            chunk_rows = distinct_rows[chunk]
            features = self._features_fn(chunk_rows)
            feature_sums.append(weights[chunk] @ features[0])
            if not quadrature.is_linear:
                central_moments.append(
                    self._compute_moments(self._central_params, chunk_rows, features)
                )
        latent_mean = self._draws.mean_weights @ np.sum(feature_sums, axis=0)
        if quadrature.is_linear:
            return quadrature.decode_mean(latent_mean)

        # The subsample is at the quantiles of the first latent's mean.
        (central_mean,), (central_std,) = np.concatenate(central_moments, axis=2)
        order = central_mean[:, 0].argsort()
        probabilities = (np.arange(_MAX_DRAW_ROWS) + 0.5) / _MAX_DRAW_ROWS
        sampled = order[weights[order].cumsum().searchsorted(probabilities)]
        sample_weights = np.full(_MAX_DRAW_ROWS, 1 / _MAX_DRAW_ROWS)
        mean, std = self.compute_prior_moments(distinct_rows[sampled])
        mean = mean + (latent_mean - mean.mean(1, dtype=float))[:, None]
        error = quadrature.average_rows(mean.mean(0), central_std[sampled], sample_weights)
        error -= quadrature.average_rows(central_mean, central_std, weights)
        return quadrature.average_draws(mean, std, sample_weights) - error

    def _compute_moments(
        self, params: _ColumnParams, rows: Covariates, features: tuple[np.ndarray, ...]
    ) -> tuple[LatentDraws, LatentDraws]:
        """Return the latents' mean and standard deviation at `rows`, given their `features`."""
        # The variance depends only on time and on the covariates of the subject terms.
        model = self._model
        kernel_columns = [0, *(factor.column for factor in model.prior.subject.factors)]
        column_mask = np.isin(np.arange(rows.shape[1]), kernel_columns) | bool(model.extra_terms)
        distinct_inputs, inverse = _find_distinct_rows(np.where(column_mask, rows, np.float32(0)))
        keys = [row.tobytes() for row in distinct_inputs]
        cache = params.variance_cache
        if new_indices := [index for index, key in enumerate(keys) if key not in cache]:
            variance_fn = partial(_compute_total_variances, model.terms, params.covariance)
            chunk_size = max(_VARIANCE_CHUNK_SIZE // len(params.mean_weights), 1)
            new_variances = map_row_chunks(variance_fn, chunk_size, distinct_inputs[new_indices])
            column_variances = new_variances[..., self._latent_slice].swapaxes(0, 1).copy()
            new_keys = [keys[index] for index in new_indices]
            cache.update(zip(new_keys, column_variances, strict=True))
        variance = np.stack([cache[key] for key in keys], axis=1)
        mean_features, scale_features = features
        mean = np.tensordot(params.mean_weights, mean_features, (2, 1)).mT
        log_scale = np.tensordot(params.scale_weights, scale_features, (2, 1)).mT
        return mean, np.exp(log_scale) * np.sqrt(variance)[:, inverse]


def _find_distinct_rows(rows: Covariates) -> tuple[Covariates, Int[np.ndarray, " rows"]]:
    """Return the distinct rows, and each row's index among them. Two NaNs count as equal."""
    row_bytes = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}")[:, 0]
    _, first_rows, inverse = np.unique(row_bytes, return_index=True, return_inverse=True)
    return rows[first_rows], inverse


@jit_with_fast_compile(static_argnums=0)
def _compute_total_variances(
    model_terms: terms.Terms, param_draws: PyTree, rows: Array
) -> Float[Array, "draws rows latents"]:
    def compute_row_variance(params: PyTree, row: Array) -> Array:
        covariance = terms.compute_covariance(model_terms, params, row[None], jnp.zeros(1, int))
        return covariance.compute_variances()[:, 0]

    return jax.vmap(jax.vmap(compute_row_variance, (None, 0)), (0, None))(param_draws, rows)


@jit_with_fast_compile(static_argnums=(0, 1))
def _compute_group_variances(
    prior: Prior, term_indices: TermIndices, param_draws: PyTree, min_noise: Array, rows: Array
) -> Float[Array, "groups rows latents"]:
    """Return the variance of each group of subject terms, and last of the noise.

    They are averaged over `param_draws`.
    """

    def compute_process_variances(kernel_params: PyTree) -> Array:
        shifted_rows = processes.shift_time_origin(kernel_params, rows)
        variances = []
        for indices in term_indices:
            kernel = Sum(tuple(prior.subject.terms[index] for index in indices))
            term_params = [kernel_params["subject"][index] for index in indices]
            variances.append(kernel.diagonal(term_params, shifted_rows))
        variances.append(jnp.full(len(rows), jnp.exp(kernel_params["log_noise"])))
        return jnp.stack(variances)

    def compute_draw_variances(params: PyTree) -> Array:
        kernel_params, loadings = processes.standardize_params(
            params | {"min_noise_variance": min_noise}
        )
        variances = jax.vmap(compute_process_variances, 0, -1)(kernel_params)
        specific_variances, factor_variances = jnp.split(variances, [len(loadings)], axis=-1)
        multipliers, sources = processes.list_factor_copies(params, rows[:, 0])
        source_mask = np.eye(factor_variances.shape[-1], dtype=np.float32)[list(sources)]
        factor_weights = jnp.einsum("lj,jr,jk->rlk", loadings, multipliers, source_mask)
        return specific_variances + jnp.einsum("rlk,grk->grl", factor_weights**2, factor_variances)

    return jax.lax.map(compute_draw_variances, param_draws).mean(0)
