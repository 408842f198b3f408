"""The paper's model: y = μ(x) + GP(e(x)) + noise.

A `Form` can add the linear terms and the subject process. States that were saved with
`Form(members=0)` have both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.backend.chunks import map_in_chunks
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data import history
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp import sparse_gp
from hlvae_jax.core.icdkgp.common import conditioning, population, subject_process
from hlvae_jax.core.icdkgp.common.conditioning import MixtureComponents, Observations
from hlvae_jax.core.icdkgp.common.config import LATENT_SIZE
from hlvae_jax.core.icdkgp.common.model import BaseModel
from hlvae_jax.core.icdkgp.common.population import PopulationTerms
from hlvae_jax.core.icdkgp.paper import inducing_clusters, networks
from hlvae_jax.core.training.steps import TrainState


@dataclass(frozen=True)
class PaperModel(BaseModel):
    """A state-space mean and a sparse deep-kernel GP, whose inducing points are cluster centers.

    `buffers["on"]` enables each term, so that all stages share one compiled program.
    """

    def extend_initial_state(
        self, rng: np.random.Generator, state: TrainState, data: Dataset, input_count: int
    ) -> None:
        """Add the encoder, the kernel, the centers, the embeddings and the mean to `state`."""
        form = self.form
        params = state.params
        point_size = 2 * LATENT_SIZE if form.embedding else LATENT_SIZE
        widths = input_count, form.hidden, form.hidden, LATENT_SIZE
        params["encoder"] = networks.init_layers(rng, *widths)
        params["kernel"] = form.kernel.init()
        params["centres"] = rng.random((form.n_clusters, point_size))
        if form.embedding:
            params["subjects"] = rng.random((data.subject.max() + 1, LATENT_SIZE))
        if form.n_states:
            params["mean"] = networks.init_state_space_mean(
                rng, form.n_states, point_size, form.hidden
            )
            state.buffers["frozen"] = networks.freeze_encoder(params, np.zeros((1, point_size)))

    def compute_population_terms(
        self,
        params: PyTree,
        buffers: PyTree,
        covariates: Float[Array, "rows q"],
        embedding_index: Int[Array, " rows"],
        key: PRNGKeyArray | None = None,
    ) -> PopulationTerms:
        """Return μ and the sparse GP's projection for each row. A `key` enables dropout."""
        form = self.form
        is_enabled = buffers["on"]
        centers = params["centres"]

        def project_gp() -> tuple[Array, Array, Array]:
            points = networks.compute_latent_points(form, params, covariates, embedding_index, key)
            gp_inputs = points
            if form.mapping:  # ê = Σ s z
                mapped_points = linalg.matmul(self._score_points(params, points), centers)
                gp_inputs = jnp.where(is_enabled["clusters"], mapped_points, points)
            projection = sparse_gp.project(form.kernel, params["kernel"], centers, gp_inputs)
            prior_variance = form.kernel.diagonal(params["kernel"], gp_inputs)
            return projection, jnp.maximum(prior_variance - (projection**2).sum(-1), 0), points

        def compute_mean() -> Array:
            frozen = buffers["frozen"]
            points = networks.compute_latent_points(form, frozen, covariates, embedding_index)
            standardized_points = (points - frozen["centre"]) / frozen["unit"]
            return networks.compute_state_space_mean(params["mean"], standardized_points)

        features, residual_variance, latent_points = _call_if(is_enabled["gp"], project_gp)
        if form.linear:
            linear_features = population.compute_linear_features(params, buffers, covariates)
            features = jnp.hstack([linear_features, features])
        if form.n_states:
            mean = _call_if(is_enabled["mean"], compute_mean)
        else:
            mean = jnp.zeros_like(residual_variance)
        return PopulationTerms(mean, features, residual_variance, latent_points)

    def compute_penalties(
        self, params: PyTree, buffers: PyTree, batch: Batch, terms: PopulationTerms
    ) -> tuple[Array, Array]:
        """Return the networks' weight decay, and the weighted sum of the cluster penalties.

        The group lasso on each input's weights lets the encoder ignore irrelevant inputs.
        """
        form = self.form
        layers = params["encoder"] + (params["mean"]["layers"] if form.n_states else [])
        group_lasso = jnp.sqrt((layers[0]["kernel"] ** 2).sum(1) + 1e-6).sum()
        ridge = sum((layer["kernel"] ** 2).sum() for layer in layers) / 4
        weight_penalty = form.weight_decay * (group_lasso + ridge)

        points = jax.lax.collapse(cast(Array, terms.latent_points), 0, 2)
        row_mask = batch.observed[..., 0].ravel()
        penalties_fn = partial(
            inducing_clusters.compute_penalties, form, params, points, row_mask, batch.weight
        )
        penalties = _call_if(buffers["on"]["clusters"], penalties_fn)
        return weight_penalty, (penalties * np.array(form.penalties, penalties.dtype)).sum()

    def has_trained_clusters(self, buffers: PyTree) -> bool:
        """Return whether any stage has trained the encoder."""
        return bool(buffers["on"]["gp"] or buffers["on"]["mean"]) or "encoder_trained" in buffers

    def compute_cluster_scores(
        self, buffers: PyTree, data: Dataset, components: MixtureComponents
    ) -> Float[np.ndarray, "rows clusters"]:
        """Return each row's scores s for the inducing centers."""
        return np.asarray(components.scores)

    def infer_batch(self, params: PyTree, buffers: PyTree, batch: Batch) -> MixtureComponents:
        """Return every row's mixture, given the observed outcomes of `batch`."""
        if self.form.embedding:
            return self._mix_over_embeddings(params, buffers, batch)
        return self._mix_over_jump_paths(params, buffers, batch)

    def sample_batch(
        self, key: PRNGKeyArray, batch_index: Any, arrays: PyTree, batch: Batch
    ) -> Array:
        """Return one joint draw of the outcomes."""
        params, buffers = arrays
        log_weight = (
            self.infer_batch(params, buffers, batch).log_weight if self.form.embedding else None
        )
        return self._sample_outcomes(key, batch_index, arrays, batch, log_weight)

    @jit_with_fast_compile(static_argnums=0)
    def _mix_over_embeddings(
        self, params: PyTree, buffers: PyTree, batch: Batch
    ) -> MixtureComponents:
        """Weight each stored embedding by its prior and by the density of the subject's rows."""

        def condition_on_embedding(index: Array) -> tuple[Array, Array, Array, Array]:
            observations = self._build_observations(params, buffers, batch, buffers["root"], index)
            jump_counts = jnp.zeros_like(observations.visits.time)  # an embedding excludes jumps
            mean, variance = conditioning.compute_outcome_moments(
                self.form, params, observations, jump_counts
            )
            log_density = self._compute_log_density(params, buffers, observations)
            return mean, variance, log_density, self._score_rows(params, batch, index)

        indices = jnp.arange(len(params["subjects"]))
        chunk_size = conditioning.CHUNK_ROWS // batch.subject.size
        outputs = map_in_chunks(jax.vmap(condition_on_embedding), indices, chunk_size, axis=0)
        mean, variance, log_density, scores = [jnp.moveaxis(output, 0, -1) for output in outputs]
        log_density += history.sum_other_rows(batch.subject, log_density)
        log_weight = jax.nn.log_softmax(log_density + jnp.log(buffers["embedding_weights"]))
        scores = (scores * jnp.exp(log_weight)[..., None, :]).sum(-1)
        upper_bound = conditioning.compute_upper_bound(buffers, batch)
        return MixtureComponents(mean, variance, log_weight, scores, upper_bound)

    @jit_with_fast_compile(static_argnums=0)
    def _mix_over_jump_paths(
        self, params: PyTree, buffers: PyTree, batch: Batch
    ) -> MixtureComponents:
        observations = self._build_observations(params, buffers, batch, buffers["root"])
        jump_counts = conditioning.infer_jump_counts(self.form, params, buffers, observations)
        mean, variance, log_weight = conditioning.mix_over_jump_paths(
            self.form, params, buffers, observations, jump_counts
        )
        scores = self._score_rows(params, batch, 0)
        upper_bound = conditioning.compute_upper_bound(buffers, batch)
        return MixtureComponents(mean, variance, log_weight, scores, upper_bound)

    def _compute_log_density(
        self, params: PyTree, buffers: PyTree, observations: Observations
    ) -> Array:
        """Return each row's log density given earlier rows, with the variance of q(w) as noise."""
        evidence, visits = observations
        signal_variance = (evidence.population_root**2).sum(-1)
        visits = visits._replace(noise_variance=visits.noise_variance + signal_variance)
        residuals = (evidence.site_mean - evidence.population_mean)[..., None]
        return subject_process.compute_innovations(
            self.form, params, buffers, visits, residuals
        ).log_density

    def _score_rows(self, params: PyTree, batch: Batch, embedding_index: Array | int) -> Array:
        covariates = jax.lax.collapse(batch.covariates, 0, 2)
        row_embeddings = jnp.full(len(covariates), embedding_index)
        points = networks.compute_latent_points(self.form, params, covariates, row_embeddings)
        return self._score_points(params, points).reshape(*batch.subject.shape, -1)

    def _score_points(self, params: PyTree, points: Array) -> Array:
        similarity = self.form.kernel.matrix(params["kernel"], points, params["centres"])
        return inducing_clusters.compute_scores(self.form, similarity)


def _call_if(is_enabled: Array, compute_fn: Callable[[], PyTree]) -> PyTree:
    """Return `compute_fn()` if the traced flag `is_enabled` is set, and otherwise zeros."""
    jitted_fn = jax.jit(compute_fn)  # traced once, for its shapes and for the branch

    def build_zeros() -> PyTree:
        return jax.tree.map(jnp.zeros_like, jitted_fn.eval_shape())

    return jax.lax.cond(is_enabled > 0, jitted_fn, build_zeros)
