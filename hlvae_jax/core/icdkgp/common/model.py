"""The base class of the two ICDKGP models: y = population terms + subject process + noise."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import linalg, random
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data import history
from hlvae_jax.core.data.batch import PADDING, Batch, Batches
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp.posterior import Evidence, structured_draws
from hlvae_jax.core.icdkgp.common import conditioning, population, subject_process
from hlvae_jax.core.icdkgp.common.conditioning import MixtureComponents, Observations
from hlvae_jax.core.icdkgp.common.config import Form
from hlvae_jax.core.icdkgp.common.population import PopulationTerms
from hlvae_jax.core.icdkgp.common.subject_process import Visits
from hlvae_jax.core.likelihoods import Likelihood, StudentT
from hlvae_jax.core.likelihoods.mixture import Mixture
from hlvae_jax.core.predictive.mixture_predictor import MixturePredictor
from hlvae_jax.core.training.steps import TrainState

_BATCH_ROWS = 512
_LIKELIHOOD = Likelihood([StudentT([0], variance="network", min_variance=1e-12)])


@dataclass(frozen=True)
class BaseModel(MixturePredictor, ABC):
    """The base of `PaperModel` and `EnsembleModel`, which add `infer_batch` and `sample_batch`."""

    form: Form

    needs_draws: ClassVar[bool] = False

    @abstractmethod
    def extend_initial_state(
        self, rng: np.random.Generator, state: TrainState, data: Dataset, input_count: int
    ) -> None:
        """Add the model's specific parameters and buffers to `state`, in place."""

    @abstractmethod
    def compute_population_terms(
        self,
        params: PyTree,
        buffers: PyTree,
        covariates: Float[Array, "rows q"],
        embedding_index: Int[Array, " rows"],
        key: PRNGKeyArray | None = None,
    ) -> PopulationTerms:
        """Return the population terms of each row. A `key` enables dropout."""

    @abstractmethod
    def compute_penalties(
        self, params: PyTree, buffers: PyTree, batch: Batch, terms: PopulationTerms
    ) -> tuple[Array, Array]:
        """Return the loss terms outside the ELBO: of the networks' weights, and of the clusters."""

    @abstractmethod
    def has_trained_clusters(self, buffers: PyTree) -> bool:
        """Return whether the fit reached the stage that trains the clusters."""

    @abstractmethod
    def compute_cluster_scores(
        self, buffers: PyTree, data: Dataset, components: MixtureComponents
    ) -> Float[np.ndarray, "rows clusters"]:
        """Return each row's score for each cluster. `components` are the latents of `data`."""

    @property
    def likelihood(self) -> Likelihood:
        """The Student t into which calibration turns each Gaussian component."""
        return _LIKELIHOOD

    def label_independent_units(self, subject: np.ndarray) -> np.ndarray:
        """Return `subject`, because the rows of a subject are dependent."""
        return subject

    def batches(self, data: Dataset) -> Batches:
        """Split `data` into batches for prediction."""
        return Batches(data, _BATCH_ROWS, round_shapes=True, time_column=0)

    def build_mixtures(
        self, params: PyTree, buffers: PyTree, components: MixtureComponents, n_draws: int
    ) -> Mixture:
        """Return the calibrated mixture, as a stack of length 1."""
        variance = components.variance * buffers["calibration"]["factor"]
        raw_variance = variance + jnp.log(-jnp.expm1(-variance))  # the head applies a softplus
        outputs = jnp.stack([components.mean.T, raw_variance.T])[..., None]
        log_weight = components.log_weight.T[..., None]
        mixture = Mixture(_build_head_params(buffers), [outputs], [log_weight])
        return jax.tree.map(lambda leaf: leaf[None], mixture)

    def evaluate_batch(
        self,
        params: PyTree,
        buffers: PyTree,
        batch: Batch,
        key: PRNGKeyArray | None = None,
        embedding_index: Array | int | None = None,
    ) -> tuple[PopulationTerms, Visits]:
        """Return the population terms of `batch`, and its inputs to the subject process.

        `embedding_index` selects a stored embedding. Without it, as in training, each subject uses
        the embedding with its index.
        """
        shape = batch.subject.shape
        if embedding_index is None:
            row_embeddings = batch.subject.clip(0)
        else:
            row_embeddings = embedding_index + jnp.zeros_like(batch.subject)
        covariates = jnp.where(batch.subject[..., None] == PADDING, 0, batch.covariates)
        terms = self.compute_population_terms(
            params, buffers, jax.lax.collapse(covariates, 0, 2), row_embeddings.ravel(), key
        )
        terms = jax.tree.map(lambda term: term.reshape(*shape, *term.shape[1:]), terms)
        variance = population.compute_noise_variance(self.form, params, buffers, covariates)
        return terms, Visits(batch.subject, covariates[..., 0], batch.observed[..., 0], variance)

    def _build_observations(
        self,
        params: PyTree,
        buffers: PyTree,
        batch: Batch,
        weight_root: Array,
        embedding_index: Array | int = 0,
    ) -> Observations:
        """Return the sites of `batch`. `weight_root` is a root of the covariance of q(w)."""
        terms, visits = self.evaluate_batch(params, buffers, batch, None, embedding_index)
        visits = visits._replace(noise_variance=visits.noise_variance + terms.residual_variance)
        evidence = Evidence(
            jnp.where(visits.observed, batch.values[..., 0], 0),
            visits.observed * jax.lax.rsqrt(visits.noise_variance + 1e-12),
            terms.mean + linalg.matmul(terms.features, buffers["weights"]),
            linalg.matmul(terms.features, weight_root),
        )
        return Observations(evidence, visits)

    @jit_with_fast_compile(static_argnums=0)
    def _sample_outcomes(
        self,
        key: PRNGKeyArray,
        first_row: Array,
        arrays: PyTree,
        batch: Batch,
        embedding_log_weight: PyTree,
    ) -> Float[Array, "blocks slots 1"]:
        """Return one joint draw: of the weights, and of each subject's component and process.

        All batches share the draw of the weights. The other noise depends on `first_row`.
        """
        form = self.form
        params, buffers = arrays
        shared_noise = random.NoiseSource(key)
        standard_weights = shared_noise.sample_normal(buffers["root"][0])[0]
        weight_offset = linalg.matmul(buffers["root"], standard_weights[:, None])
        noise = random.NoiseSource(jax.random.fold_in(shared_noise.generate_key(), first_row))

        # A subject has one component and one scale, so that its trajectory is coherent.
        half_freedom = jnp.full(batch.subject.shape, buffers["calibration"]["freedom"] / 2)
        first_slot, _ = history.find_subject_bounds(batch.subject)
        uniform_samples = jax.random.uniform(noise.generate_key(), half_freedom.shape)
        uniform_samples = jnp.take_along_axis(uniform_samples, first_slot, axis=1)
        log_gamma = jnp.take_along_axis(
            random.sample_log_gamma(noise, half_freedom), first_slot, axis=1
        )
        embedding_index: Array | int = 0
        if embedding_log_weight is not None:
            cumulative_weight = jnp.exp(embedding_log_weight).cumsum(-1)[..., :-1]
            embedding_index = (cumulative_weight < uniform_samples[..., None]).sum(-1)
        observations = self._build_observations(
            params, buffers, batch, weight_offset, embedding_index
        )
        expected_counts = conditioning.infer_jump_counts(form, params, buffers, observations)
        jump_counts = subject_process.round_jump_counts(buffers, expected_counts, uniform_samples)

        # Sample the Gaussian model, and scale its residual into that of a Student t.
        mean, _ = conditioning.compute_outcome_moments(form, params, observations, jump_counts)
        noise_variance = observations.visits.noise_variance
        if form.courses:
            keys = jax.random.split(noise.generate_key(), len(jump_counts))
            inputs = conditioning.build_posterior_arguments(form, params, observations, jump_counts)
            signal = jax.vmap(structured_draws, (0, None, None, 0, 0, 0))(keys, *inputs)[..., 0]
        else:
            signal = mean + observations.evidence.population_root[..., 0]
            noise_variance += form.noise_floor
        residual = signal - mean + jnp.sqrt(noise_variance) * noise.sample_normal(mean)[0]
        variance_factor = buffers["calibration"]["factor"] * half_freedom * jnp.exp(-log_gamma)
        return (mean + jnp.sqrt(variance_factor) * residual)[..., None]


def _build_head_params(buffers: PyTree) -> PyTree:
    """Return the parameters of a standard Student t head with the calibrated degrees of freedom."""
    log_freedom = jnp.log(buffers["calibration"]["freedom"] - 2)[None]
    zeros = 0 * log_freedom  # a constant would be folded, which changes the rounding of log_prob
    return [{"free": {"centre": zeros, "unit": zeros + 1, "log_freedom": log_freedom}}]
