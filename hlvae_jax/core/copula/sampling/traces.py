"""The identified quantities whose traces show whether the chains have converged."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hlvae_jax.core.backend.chunks import map_row_chunks
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.devices import use_full_precision
from hlvae_jax.core.copula.latent import terms
from hlvae_jax.core.copula.latent.covariance import Covariance
from hlvae_jax.core.copula.latent.transforms import compute_knot_values
from hlvae_jax.core.copula.log_density import Constants
from hlvae_jax.core.copula.minibatches import Minibatches
from hlvae_jax.core.copula.sampling.position import Position, to_params

CHUNK_DRAWS = 32

_MAX_ROWS = 256  # over which the mean is averaged
_LOGIT_PER_PROBIT = 1.7  # the logistic function of 1.7 x is within 0.01 of Φ(x), and cheaper
_KNOT_QUANTILES = np.array([0.1, 0.5, 0.9])
_CONTRASTS = {"mean": [0, 0, 0], "trend": [0, 0, 1], "effect": [0, 1, 1]}

Traces = dict[str, Float[np.ndarray, "*draws latents"]]


class _Probes(NamedTuple):
    """Where the quantities are measured."""

    features: terms.Features  # of a sample of the rows
    regressors: Float[np.ndarray, "contrasts rows"]  # least squares on each contrast alone
    knot_masks: Float[np.ndarray, "quantiles latents knots"]
    first_latents: Int[np.ndarray, " latents"]  # the first latent of each latent's column
    pair_covariates: Float[Any, "2 q"]  # two consecutive visits, near the median time
    pair_subject: Int[Any, "2"]


class Tracer:
    """Computes `diagnostics.QUANTITIES` from positions of the chains on `batches`."""

    def __init__(self, batches: Minibatches) -> None:
        self._batches = batches
        covariates = batches.covariates
        rows = covariates[np.random.default_rng(0).permutation(len(covariates))[:_MAX_ROWS]]
        rows = np.resize(rows, (_MAX_ROWS, rows.shape[1]))
        features = terms.Features(rows, *batches.compute_features(rows))

        contrasts = batches.design_constants["contrasts"].tolist()
        regressors = np.zeros((len(_CONTRASTS), _MAX_ROWS), np.float32)
        for regressor, contrast in zip(regressors, _CONTRASTS.values(), strict=True):
            if contrast in contrasts:
                feature = features.mean[:, contrasts.index(contrast)]
                regressor[:] = feature / (feature @ feature + 1e-30)

        masses = batches.constants.summary.marginal_transforms.knot_masses
        knot_indices = (masses.cumsum(1) >= _KNOT_QUANTILES[:, None, None]).argmax(-1)
        knot_masks = np.eye(masses.shape[1], dtype=np.float32)[knot_indices]
        column_indices = batches.model.latent_column_indices
        first_latents = column_indices.searchsorted(column_indices).astype(np.int32)

        time = covariates[:, 0]
        has_successor = np.r_[np.diff(batches.subject) == 0, False]
        row_index = np.where(has_successor, abs(time - np.median(time)), np.inf).argmin()
        pair_covariates = covariates[[row_index, min(row_index + 1, len(time) - 1)]]
        pair_subject = np.array([0, not has_successor[row_index]], np.int32)
        self._probes = _Probes(
            features, regressors, knot_masks, first_latents, pair_covariates, pair_subject
        )

    def compute_traces(self, positions: Position) -> Traces:
        """Return each quantity at `positions`, which have one leading axis."""
        batches = self._batches
        chunk_fn = partial(
            _compute_quantities, batches.model.terms, batches.constants, self._probes
        )
        return map_row_chunks(chunk_fn, CHUNK_DRAWS, positions)


@jit_with_fast_compile(static_argnums=0)
@use_full_precision
def _compute_quantities(
    model_terms: terms.Terms, constants: Constants, probes: _Probes, positions: Position
) -> dict[str, Float[Array, "draws latents"]]:
    """Return the quantities, each of which the data identify.

    A latent's mean and scale are identified only relative to its transform. A later latent of an
    unordered column is seen only where the earlier ones are negative, so the probability of its
    level is identified, and its covariances are not. They are returned as 0.
    """
    is_first = probes.first_latents == jnp.arange(len(probes.first_latents))

    def summarize_draw(position: Position) -> dict[str, Array]:
        params = {**to_params(position, constants.prior_mean)}
        params["min_noise_variance"] = constants.min_noise_variance
        pair = probes.pair_covariates, probes.pair_subject
        covariance = terms.compute_covariance(model_terms, params, *pair)
        mean, log_scale = terms.compute_population_terms(model_terms, params, probes.features)
        log_std = log_scale + jnp.log(covariance.compute_variances()[:, 0]) / 2
        marginal_transforms = constants.summary.marginal_transforms
        knot_values = compute_knot_values(marginal_transforms, params["log_slopes"])
        lower, median, upper = (knot_values * probes.knot_masks).sum(-1)

        logits = _LOGIT_PER_PROBIT * (mean - median) * jnp.exp(-log_std)
        log_negative = jax.nn.log_sigmoid(-logits)
        log_all_negative = log_negative.cumsum(1) - log_negative
        log_reached = log_all_negative - log_all_negative[:, probes.first_latents]
        probabilities = jnp.exp(log_reached + log_negative + logits)
        relative_log_std = log_std.mean(0) - jnp.log(jnp.where(upper > lower, upper - lower, 1))
        return dict(zip(_CONTRASTS, probes.regressors @ probabilities, strict=True)) | {
            "log_std": (upper > lower) * relative_log_std,
            **_compute_correlations(covariance, is_first),
        }

    return jax.lax.map(summarize_draw, positions)


def _compute_correlations(covariance: Covariance, latent_mask: Array) -> dict[str, Array]:
    """Return the correlations of the latents in `latent_mask`, given two visits' `covariance`."""
    factor_weights = latent_mask[:, None, None] * covariance.compute_factor_weights()
    first, second = jnp.unstack(factor_weights, axis=-1)
    specific = latent_mask[:, None] * covariance.specific[:, 0]
    shared = covariance.shared[:, 0]
    variances = covariance.compute_variances()
    lagged_covariance = specific[:, 1] + (first * second) @ shared[:, 1]

    others = first.sum(0) - first
    others_variance = others**2 @ shared[:, 0] + specific[:, 0].sum() - specific[:, 0]
    cross_covariance = (first * others) @ shared[:, 0]
    return {
        "autocorrelation": lagged_covariance / jnp.sqrt(variances.prod(1)),
        "correlation": cross_covariance / jnp.sqrt(variances[:, 0] * others_variance + 1e-30),
    }
