"""Structured inference: the encoder outputs Gaussian sites, which are combined with the GP prior.

Each row's posterior therefore depends on all visits of its subject. Imputation, forecasting and
prediction for a new subject are one operation, because a row to predict is a row whose site has
low or zero precision.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import linalg, random
from hlvae_jax.core.backend.chunks import map_in_chunks
from hlvae_jax.core.backend.fusion import materialize_result
from hlvae_jax.core.data import history, masks
from hlvae_jax.core.data.batch import PADDING, Batch, Batches, check_subjects_unsplit
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp import basis, state_space
from hlvae_jax.core.gp.posterior import Evidence, Marginals, structured_draws, structured_posterior
from hlvae_jax.core.training.steps import TrainState
from hlvae_jax.core.vae.model import DrawKeys, Inference, Latents, LossOutput, Model, Params
from hlvae_jax.core.vae.networks import Surroundings

MAX_DENSE_VISITS = 256  # without a Kalman filter, the cost is cubic in a subject's visits

_MIN_SITE_VARIANCE = 1e-3  # keeps the posterior's linear system well conditioned in float32
_MAX_PROBES = 128  # the covariance of up to this many basis weights is represented exactly
_MAX_CHUNK_ENTRIES = 2**19  # rows × probes × latents that are processed together
_INITIAL_WEIGHT_LOG_SCALE = -2.0

_sample_normal = materialize_result(jax.random.normal)


class _LatentInputs(NamedTuple):
    """The arrays that differ between latents. Their first axis is the latents, until vmapped."""

    prior_params: PyTree
    site_mean: Array
    site_root_precision: Array
    weight_mean: Array  # the whitened basis weights of the population terms are N(mean, scale²)
    weight_scale: Array


@dataclass(frozen=True)
class Structured(Inference):
    """Inference with `structured_posterior`, and a finite basis for the population terms.

    The encoder's input ends with the observed mask. Training holds out some observed cells from
    the encoder, and includes their log likelihood in the loss.

    Parameters
    ----------
    hide_cells
        The mean fraction of cells that are held out at random.
    hide_futures
        The fraction of subjects whose visits are held out from a random visit onwards.
    hidden_weight
        The weight in the loss of a held-out cell, relative to a cell of the encoder's input.
    readout
        A module from `networks.Surroundings` to flat additive corrections of the heads' outputs.
        They apply to missing cells only.
    time_column
        The index of the time covariate, which orders a subject's rows and gives their distances.
    n_knots
        The number of knots for a continuous covariate in a population term. It is increased for a
        kernel that this many would approximate poorly.

    Examples
    --------
    >>> inference = core.Structured(hide_cells=0, hide_futures=0)  # the standard ELBO
    """

    hide_cells: float = 0.1
    hide_futures: float = 0.3
    hidden_weight: float = 1.0
    readout: nn.Module | None = None
    time_column: int = 0
    n_knots: int = 20

    sees_mask = True

    def batches(self, model: Model, data: Dataset, rows: int, *, training: bool = True) -> Batches:
        kernel = model.prior.subject
        max_visits = np.bincount(data.subject).max()
        if (
            kernel.terms
            and max_visits > MAX_DENSE_VISITS
            and not state_space.has_state_space_form(kernel)
        ):
            raise ValueError(
                f"A subject has {max_visits:,} visits, but these subject terms have a cubic cost "
                f"and support at most {MAX_DENSE_VISITS}. Replace the squared exponential with a "
                "Matérn or exponential kernel of time (matern52 or exp in a formula)."
            )
        return Batches(
            data,
            rows,
            by_subject=bool(kernel.terms),
            round_shapes=not training,
            time_column=self.time_column,
        )

    def init(
        self, key: PRNGKeyArray, model: Model, data: Dataset, n_latent: int
    ) -> tuple[PyTree, PyTree]:
        knots = basis.compute_knots(model.prior.population, data.covariates, self.n_knots)
        weight_shape = n_latent, basis.count_features(knots)
        params: PyTree = {
            "weight_mean": np.zeros(weight_shape),
            "weight_log_scale": np.full(weight_shape, _INITIAL_WEIGHT_LOG_SCALE),
        }
        buffers: PyTree = {"knots": knots}
        if self.readout is not None:
            time = data.covariates[:, self.time_column]
            buffers["typical_time_step"] = np.array(history.estimate_time_step(data.subject, time))
            example_inputs = Surroundings(
                mean=jnp.ones((1, n_latent)),
                nearby=jnp.ones((2, 1, len(model.likelihood.input_columns))),
                nearness=jnp.ones((2, 1, model.likelihood.n_columns)),
                nearby_mean=jnp.ones((2, 1, n_latent)),
            )
            params["readout"] = jax.jit(self.readout.init)(key, example_inputs)
        return params, buffers

    def loss(
        self, model: Model, params: Params, buffers: PyTree, key: PRNGKeyArray, batch: Batch
    ) -> LossOutput:
        """Return the negative ELBO of the input cells, plus the log loss of the held-out cells."""
        input_mask = batch.observed
        if self.hide_cells or self.hide_futures:
            key, mask_key = jax.random.split(key)
            column_count = model.likelihood.n_columns
            held_out_mask = masks.sample_batch_mask(
                mask_key, batch.subject, column_count, self.hide_cells, self.hide_futures
            )
            input_mask = input_mask & ~held_out_mask

        # One draw of the weights is an unbiased rank-one root of their covariance. The latents'
        # noise comes from the same call, because each call is slow to compile.
        latent_count, basis_size = params["inference"]["weight_mean"].shape
        noise = _sample_normal(key, (basis_size + batch.subject.size, latent_count))
        weight_noise, latent_noise = jnp.split(noise, [basis_size])
        probes = weight_noise.T[..., None]
        latent_noise = latent_noise.reshape(*batch.subject.shape, latent_count)

        input_batch = batch._replace(observed=input_mask)
        latents, subject_kl = self._infer_latents(model, params, buffers, input_batch, probes)
        log_likelihood = self._estimate_log_likelihood(
            model, params, batch, input_mask, latents, latent_noise
        )
        # This factor is NaN if a subject spans two blocks, because traced code cannot raise.
        validity_factor = (
            check_subjects_unsplit(batch.subject) if model.prior.subject.terms else 1.0
        )
        weight_kl = _compute_weight_kl(params["inference"])
        terms = {
            "reconstruction": -batch.weight * log_likelihood,
            "kl": batch.weight * subject_kl * validity_factor + weight_kl,
        }
        return LossOutput(terms, {}, latents)

    def finish(self, model: Model, state: TrainState, data: Dataset) -> TrainState:
        """Warn if the knots are too coarse for the learned kernel, and return `state`."""
        kernel_params = state.params["prior"]["population"]
        basis.warn_if_coarse(
            model.prior.population, kernel_params, state.buffers["knots"], data.covariates
        )
        return state

    def latents(self, model: Model, params: Params, buffers: PyTree, batch: Batch) -> Latents:
        latent_count, basis_size = params["inference"]["weight_mean"].shape
        shared_probes = random.generate_probe_vectors(basis_size, _MAX_PROBES)
        probes = jnp.broadcast_to(shared_probes, (latent_count, *shared_probes.shape))
        latents, _ = self._infer_latents(model, params, buffers, batch, probes)
        return latents

    def infer_leave_one_out(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch
    ) -> Latents:
        """Return each row's latents given its subject's other rows, at the mean basis weights."""
        empty_probes = jnp.zeros((*params["inference"]["weight_mean"].shape, 0))
        marginals = _compute_marginals(model, params, buffers, batch, empty_probes)
        return Latents(marginals.left_out_mean, marginals.left_out_variance)

    def draw(
        self, keys: DrawKeys, model: Model, arrays: PyTree, batch: Batch, latents: Latents
    ) -> Array:
        batch_key, shared_key = keys
        params, buffers = arrays
        covariates, features, inputs = _prepare_inputs(model, params, buffers, batch)
        # All batches of a draw share the basis weights.
        probes = jax.random.normal(shared_key, (*inputs.weight_mean.shape, 1))

        def draw_latent(key: PRNGKeyArray, inputs: _LatentInputs, probes: Array) -> Array:
            evidence = _build_evidence(model, buffers, covariates, features, inputs, probes)
            block_keys = jax.random.split(key, len(covariates))
            draw_blocks_fn = jax.vmap(structured_draws, in_axes=(0, None, None, 0, 0, 0))
            return draw_blocks_fn(
                block_keys, model.prior, inputs.prior_params, covariates, batch.subject, evidence
            )

        latent_keys = jax.random.split(batch_key, len(probes))
        draws = jax.vmap(draw_latent, out_axes=-1)(latent_keys, inputs, probes)
        return draws[..., 0, :]  # one probe gives one draw

    def _infer_latents(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, probes: Array
    ) -> tuple[Latents, Array]:
        """Return the latents of `batch`, and the KL of its subject terms."""
        marginals = _compute_marginals(model, params, buffers, batch, probes)
        correction = None
        if self.readout is not None:
            inputs = self._build_readout_inputs(model, params, buffers, batch, marginals.mean)
            outputs = jnp.asarray(self.readout.apply(params["inference"]["readout"], inputs))
            missing_mask = ~batch.observed[..., model.likelihood.output_columns]
            correction = outputs.reshape(missing_mask.shape) * missing_mask
        return Latents(marginals.mean, marginals.variance, correction), marginals.kl.sum()

    def _build_readout_inputs(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, latent_mean: Array
    ) -> Surroundings:
        time = (
            batch.covariates[..., self.time_column] / buffers["typical_time_step"]
        )  # in typical time steps
        value_slots, time_distances = history.find_neighbors(batch.subject, time, batch.observed)
        neighbor_values = history.gather_slots(batch.values, value_slots)
        proximity = 1 / jnp.maximum(time_distances, 1)
        encoded = model.likelihood.encode(params["heads"], neighbor_values, proximity > 0)

        has_observation = batch.observed.any(-1, keepdims=True)
        visit_slots, _ = history.find_neighbors(batch.subject, time, has_observation)
        neighbor_mean = history.gather_slots(latent_mean, visit_slots)

        inputs = Surroundings(latent_mean, encoded, proximity, neighbor_mean)
        # Merge the axes (blocks, slots) into rows.
        return jax.tree.map(lambda field: jax.lax.collapse(field, -3, -1), inputs)

    def _estimate_log_likelihood(
        self,
        model: Model,
        params: Params,
        batch: Batch,
        input_mask: Array,
        latents: Latents,
        noise: Array,
    ) -> Array:
        """Return the weighted log likelihood of the observed cells, at one draw of the latents."""
        # A visit without input cells is decoded at its mean. Scoring a draw there would reward a
        # prior with zero noise variance.
        perturbation = jnp.sqrt(latents.variance) * noise * input_mask.any(-1, keepdims=True)
        outputs = model.decode(params, latents.mean + perturbation, latents.correction)
        likelihood = model.likelihood
        log_probs = likelihood.compute_log_probs_by_head(
            params["heads"], outputs, batch.values, batch.observed
        )
        total = jnp.zeros(())
        for log_prob, is_input in zip(log_probs, likelihood.split_columns(input_mask), strict=True):
            total += jnp.where(is_input, log_prob, self.hidden_weight * log_prob).sum()
        return total


def _compute_weight_kl(inference_params: PyTree) -> Array:
    """Return KL(N(mean, diag scale²) ‖ N(0, I)) of the whitened basis weights."""
    mean = inference_params["weight_mean"]
    log_variance = 2 * inference_params["weight_log_scale"]
    return (jnp.exp(log_variance) + mean**2 - 1 - log_variance).sum() / 2


def _prepare_inputs(
    model: Model, params: Params, buffers: PyTree, batch: Batch
) -> tuple[Array, Array | None, _LatentInputs]:
    """Return the covariates with 0 in padding rows, their basis features, and each latent's inputs.

    The features are None if they depend on the kernel parameters, and so differ between latents.
    """
    covariates = jnp.where(batch.subject[..., None] == PADDING, 0, batch.covariates)
    site_mean, site_variance = model.encode(params, batch.values, batch.observed)
    root_precision = jax.lax.rsqrt(site_variance + _MIN_SITE_VARIANCE)
    root_precision *= batch.observed.any(-1, keepdims=True)  # an empty row has no site
    inputs = _LatentInputs(
        prior_params=params["prior"],
        weight_mean=params["inference"]["weight_mean"],
        weight_scale=jnp.exp(params["inference"]["weight_log_scale"]),
        site_mean=jnp.moveaxis(site_mean, -1, 0),
        site_root_precision=jnp.moveaxis(root_precision, -1, 0),
    )
    features = basis.compute_shared_features(model.prior.population, buffers["knots"], covariates)
    return covariates, features, inputs


def _compute_marginals(
    model: Model, params: Params, buffers: PyTree, batch: Batch, probes: Array
) -> Marginals:
    """Return the posterior marginals of `batch`, with the latents on the last axis.

    `probes` has shape (latents, basis size, rank), with E[probes probesᵀ] = I for each latent.
    """
    covariates, features, inputs = _prepare_inputs(model, params, buffers, batch)

    def condition_latent(arguments: tuple[_LatentInputs, Array]) -> PyTree:
        inputs, probes = arguments
        evidence = _build_evidence(model, buffers, covariates, features, inputs, probes)
        condition_block_fn = partial(structured_posterior, model.prior, inputs.prior_params)
        return jax.vmap(condition_block_fn)(covariates, batch.subject, evidence)

    entries_per_latent = batch.subject.size * max(probes.shape[-1], 1)
    chunk_size = _MAX_CHUNK_ENTRIES // entries_per_latent
    marginals = map_in_chunks(jax.vmap(condition_latent), (inputs, probes), chunk_size, axis=0)
    return Marginals(*(jnp.moveaxis(field, 0, -1) for field in marginals))


def _build_evidence(
    model: Model,
    buffers: PyTree,
    covariates: Array,
    features: Array | None,
    inputs: _LatentInputs,
    probes: Float[Array, "m rank"],
) -> Evidence:
    """Return one latent's sites, with the mean and a covariance root of its population terms."""
    kernel = model.prior.population
    kernel_params = inputs.prior_params["population"]
    # Column 0 is the mean of the weights, and the other columns are a root of their covariance.
    whitened = jnp.column_stack([inputs.weight_mean, inputs.weight_scale[:, None] * probes])
    weights = basis.unwhiten_weights(kernel, kernel_params, buffers["knots"], whitened)
    if features is None:
        features = basis.compute_features(kernel, buffers["knots"], covariates, kernel_params)
    population = linalg.matmul(features, weights)
    return Evidence(
        inputs.site_mean, inputs.site_root_precision, population[..., 0], population[..., 1:]
    )
