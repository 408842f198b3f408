"""The posterior of the copula model's latents in any rows: marginals, and joint draws.

The code around the compiled calls of `batched` runs in NumPy for a `Dataset`, and in JAX for a
`Batch`.
"""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.namespaces import (
    AnyArray,
    compute_safe_sqrt,
    get_namespace,
    replace_rows,
    scan_steps,
)
from hlvae_jax.core.backend.random import NoiseSource, create_numpy_rng
from hlvae_jax.core.copula.latent import batched, censoring, design, transforms
from hlvae_jax.core.copula.latent.posterior import Sites
from hlvae_jax.core.copula.latent.terms import count_processes
from hlvae_jax.core.copula.predictive.base import CopulaBase
from hlvae_jax.core.copula.predictive.layout import BatchLayout, Layout, WindowLayout
from hlvae_jax.core.copula.predictive.reference import PostEventSampler, ReferenceTerms
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.training.steps import TrainState

# The step of each sweep of expectation propagation (EP). Undamped sweeps would oscillate where many
# sites are correlated.
_EP_DAMPING = 1.0, 0.9, 0.7
_NO_UPDATE = np.float32(0)
_MIN_VARIANCE = 1e-8

# The posterior mean and variance, the cavity mean and variance, and the noise variance.
_MOMENT_COUNT = 5
Moments = Float[AnyArray, "moments rows latents"]
NormalFn = Callable[[tuple[int, ...]], AnyArray]  # returns standard normal noise of a shape


class Marginals(NamedTuple):
    """Each row's latents as normal mixtures, with one component for each predictive draw first.

    Any further components are on the scale of the mean marginal transforms. The components of a
    censored cell are not yet truncated at its limit.
    """

    mean: Float[AnyArray, "*rows components latents"]
    variance: Float[AnyArray, "*rows components latents"]
    weight: Float[AnyArray, "*rows components latents"]
    values: Float[AnyArray, "*rows columns"]
    censored: Int[AnyArray, "*rows columns"] | None

    @property
    def missing(self) -> Bool[AnyArray, "*rows columns"]:
        """The mask of the missing or censored cells, which are those that have summaries."""
        return find_missing_cells(self.values, self.censored)

    def take(self, rows: AnyArray) -> Marginals:
        """Return the marginals of the selected `rows`."""
        return jax.tree.map(itemgetter(rows), self)


def find_missing_cells(values: AnyArray, censored: AnyArray | None) -> AnyArray:
    """Return the mask of the cells that are NaN or censored."""
    is_nan = get_namespace(values).isnan(values)
    return is_nan if censored is None else is_nan | (censored != 0)


class LatentPosterior:
    """The latents of a fitted copula model, given the observed cells of `data`.

    `state` has NumPy arrays for a `Dataset`. For a `Batch`, both have JAX arrays.

    With `reference`, `sample` is reference-based. `data` must then be a `Dataset`, whose post-event
    rows have the reference group's covariates.
    """

    def __init__(
        self,
        model: CopulaBase,
        state: TrainState,
        data: Dataset | Batch,
        reference: ReferenceTerms | None = None,
    ) -> None:
        self._model = model
        self._param_draws = state.params["joint"]
        self._buffers = state.buffers["joint"]
        self._transforms = transforms.MarginalTransforms(**self._buffers["marginal_transforms"])
        self._layout: Layout
        if isinstance(data, Batch):
            self._layout = BatchLayout(data)
        else:
            self._layout = WindowLayout(model, data, int(self._buffers["slots"]))
        rows = self._layout.rows
        self._xp = xp = get_namespace(rows.values)

        bounds = transforms.compute_interval_bounds(
            model.supports, self._transforms, rows.values, rows.censored
        )
        self._observed_mask = ~xp.isnan(bounds[..., 0])
        self._censored_mask: Any = False
        self._censored_bounds = None
        if rows.censored is not None and (xp is not np or rows.censored.any()):
            is_censored = rows.censored[:, model.latent_column_indices] != 0
            self._censored_mask = is_censored & self._observed_mask
            half_line = xp.asarray([0, np.inf], bounds.dtype)
            self._censored_bounds = xp.where(self._censored_mask[..., None], bounds, half_line)
        self._mean_features, self._scale_features = design.compute_features(
            model.prior.population, self._buffers["design"], rows.covariates
        )
        self._post_event_sampler = None
        if reference is not None:
            assert isinstance(data, Dataset)
            sorted_terms = reference.select_rows(data.argsort_rows())
            self._post_event_sampler = PostEventSampler(
                model, self._buffers, sorted_terms, rows.subject, self._observed_mask
            )
            self._mean_features += self._post_event_sampler.offset_features

        self._blocks = self._layout.gather_blocks(bounds)
        self._sites = [batched.initialize_sites(block.interval_bounds) for block in self._blocks]
        if self._may_have_intervals(bounds):
            dampings = xp.asarray(_EP_DAMPING, bounds.dtype)
            self._sites, _ = scan_steps(self._run_ep_sweep, self._sites, dampings)

    def compute_marginals(
        self, *, leave_one_out: bool = False, max_draws: int | None = None
    ) -> Marginals:
        """Return the marginals under the shrinkage priors, which predict best.

        With `leave_one_out`, each observed latent has its leave-one-out (cavity) distribution.
        """
        xp = self._xp
        cavity_mask = self._observed_mask if leave_one_out else self._censored_mask
        components = self._map_predictive_draws(
            lambda moments: xp.where(cavity_mask, moments[2:4], moments[:2]), max_draws
        )
        mean, variance = xp.moveaxis(components, 0, 2)
        weight = xp.full_like(mean, 1 / len(components))
        rows = self._layout.rows
        marginals = Marginals(mean, variance, weight, rows.values, rows.censored)
        return jax.tree.map(self._layout.restore_rows, marginals)

    def compute_signal_moments(self) -> Float[AnyArray, "2 *rows latents"]:
        """Return the posterior mean and variance of each latent without its observation noise."""
        xp, observed_mask = self._xp, self._observed_mask

        def remove_noise(moments: Moments) -> AnyArray:
            mean, variance, cavity_mean, cavity_variance, noise = moments
            gain = xp.where(observed_mask, 1 - noise / cavity_variance, 1).clip(0)
            signal_mean = mean + (1 - gain) * xp.where(observed_mask, cavity_mean - mean, 0)
            observed_variance = gain * (noise + gain * variance)
            signal_variance = xp.where(observed_mask, observed_variance, variance - noise)
            return xp.stack([signal_mean, signal_variance])

        means, variances = self._map_predictive_draws(remove_noise).swapaxes(0, 1)
        moments = means.mean(0), variances.clip(_MIN_VARIANCE).mean(0) + means.var(0)
        return xp.stack([self._layout.restore_rows(moment) for moment in moments])

    def sample(
        self, key: PRNGKeyArray, draw_index: Any, stream: Any = 0
    ) -> Float[AnyArray, "*rows columns"]:
        """Return one joint draw of every cell, under the weakly informative priors.

        `key` shuffles the parameter draws, and `draw_index` cycles through them, so none is reused
        until all were used. Each `stream` has independent noise.
        """
        param_draw_count = len(self._param_draws["weights"])
        normal_fn: NormalFn
        if self._xp is np:
            order: AnyArray = create_numpy_rng(key).permutation(param_draw_count)
            rng = create_numpy_rng(key, draw_index + 1 + stream * 2**31)
            normal_fn = lambda shape: rng.standard_normal(shape, np.float32)  # noqa: E731
        else:
            order_key, noise_key = jax.random.split(key)
            order = jax.random.permutation(order_key, param_draw_count)
            noise = NoiseSource(
                jax.random.fold_in(jax.random.fold_in(noise_key, stream), draw_index)
            )
            normal_fn = lambda shape: jax.random.normal(noise.generate_key(), shape)  # noqa: E731
        params, weights = self._get_params(order[draw_index % param_draw_count])

        latents = self._sample_latents(normal_fn, params, weights)
        knot_values = transforms.compute_knot_values(self._transforms, params["log_slopes"])
        if self._censored_bounds is not None:
            latents = self._truncate_censored(params, weights, knot_values, latents)
        if self._post_event_sampler is not None:
            mean = self._mean_features @ weights.T
            latents = self._post_event_sampler.redraw_latents(rng, params, mean, latents)
        return self._layout.restore_rows(
            transforms.decode_columns(self._model.supports, self._transforms, knot_values, latents)
        )

    def _sample_latents(
        self, normal_fn: NormalFn, params: PyTree, weights: AnyArray
    ) -> Float[AnyArray, "rows latents"]:
        """Draw by Matheron's rule: update a prior draw with the perturbed sites."""
        process_count = count_processes(self._model.terms, params)

        def sample_prior(covariates: AnyArray, subject: AnyArray) -> AnyArray:
            block_count, slot_count = subject.shape
            noise = normal_fn((block_count, process_count, slot_count, 1))
            return batched.sample_prior(self._model.terms, None, params, covariates, subject, noise)

        prior_draw = self._layout.map_subjects(sample_prior)
        noise = normal_fn(prior_draw.shape)
        perturbed_sites = [
            sites._replace(offset=sites.offset + compute_safe_sqrt(sites.variance) * noise[rows])
            for sites, rows in zip(self._sites, self._layout.row_indices, strict=True)
        ]
        results = self._solve_batches(params, weights, perturbed_sites, prior_draw)
        return self._layout.collect_rows(results)[0]

    def _truncate_censored(
        self, params: PyTree, weights: AnyArray, knot_values: AnyArray, latents: AnyArray
    ) -> Float[AnyArray, "rows latents"]:
        """Map each censored latent from EP's normal to that quantile of its truncated cavity."""
        xp = self._xp
        moments = self._compute_moments(params, weights).reshape(_MOMENT_COUNT, -1)
        cell_bounds = xp.reshape(self._censored_bounds, (-1, 2))
        cell_mask = self._censored_mask.ravel()
        cell_latents = latents.ravel()
        latent_indices = np.tile(np.arange(latents.shape[1]), len(latents))

        def truncate_cells(cells: Any) -> AnyArray:
            mean, variance, cavity_mean, cavity_variance, _ = moments[:, cells].astype(float)
            bounds = transforms.transform_bounds(
                self._transforms, knot_values, latent_indices[cells, None], cell_bounds[cells]
            )
            scores = cell_mask[cells] * (cell_latents[cells] - mean) / xp.sqrt(variance)
            return censoring.compute_truncated_quantile(
                cavity_mean, xp.sqrt(cavity_variance), bounds.T, scores
            )

        return replace_rows(cell_latents, cell_mask, truncate_cells).reshape(latents.shape)

    def _may_have_intervals(self, bounds: AnyArray) -> bool:
        """Return whether EP is needed. In JAX, that must not depend on the values."""
        if self._xp is np:
            return bool((bounds[..., 0] < bounds[..., 1]).any())
        return self._censored_bounds is not None or any(
            support.is_integer or support.unordered or support.atoms
            for support in self._model.supports
        )

    def _run_ep_sweep(self, sites: list[Sites], damping: Any) -> tuple[list[Sites], None]:
        results = self._solve_batches(*self._get_predictive_params(0), sites, damping=damping)
        return [result.sites for result in results], None

    def _map_predictive_draws(
        self, moments_fn: Callable[[Moments], AnyArray], max_draws: int | None = None
    ) -> AnyArray:
        """Stack the results of `moments_fn` for the draws that marginals average over."""

        def evaluate_draw(_: None, index: Any) -> tuple[None, AnyArray]:
            return None, moments_fn(self._compute_moments(*self._get_predictive_params(index)))

        indices = self._xp.arange(len(self._buffers["used"]))[:max_draws]
        _, results = scan_steps(evaluate_draw, None, indices)
        return results

    def _get_predictive_params(self, index: Any) -> tuple[PyTree, AnyArray]:
        """Return one of the draws that are used for marginals, with its shrunk weights."""
        params, _ = self._get_params(self._buffers["used"][index])
        return params, self._buffers["shrunk"][index]

    def _get_params(self, draw_index: Any) -> tuple[PyTree, AnyArray]:
        """Return one parameter draw: all but the weights of the mean, and those weights."""
        params = jax.tree.map(itemgetter(draw_index), self._param_draws)
        weights = params.pop("weights")
        return params | {"min_noise_variance": self._buffers["min_noise_variance"]}, weights

    def _compute_moments(self, params: PyTree, weights: AnyArray) -> Moments:
        results = self._solve_batches(params, weights, self._sites)
        return self._layout.collect_rows(result[:_MOMENT_COUNT] for result in results)

    def _solve_batches(
        self,
        params: PyTree,
        weights: AnyArray,
        sites: list[Sites],
        prior_draw: AnyArray | None = None,
        damping: Any = _NO_UPDATE,
    ) -> Iterable[PyTree]:
        """Return each batch's posterior moments, or given `prior_draw`, its posterior draw."""
        mean = self._mean_features @ weights.T
        log_scale = self._scale_features @ params["scales"].T
        solve_fn = batched.condition_latents if prior_draw is None else batched.sample_posterior
        draw = self._xp.zeros_like(mean) if prior_draw is None else prior_draw
        device_transforms, device_params = jax.device_put((self._transforms, params))
        device_params |= {"min_noise_variance": params["min_noise_variance"]}
        model_inputs = self._model.terms, device_transforms, device_params

        def solve_batch(block: batched.Block, rows: np.ndarray, batch_sites: Sites) -> PyTree:
            population = batched.PopulationTerms(mean[rows], log_scale[rows])
            return solve_fn(*model_inputs, block, population, batch_sites, draw[rows], damping)

        return self._layout.map_batches(solve_batch, self._blocks, self._layout.row_indices, sites)
