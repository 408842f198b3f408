"""The default model: y = linear terms + deep kernels(x) + subject process + noise.

A second ensemble, the correction, then shifts and scales the prediction of each missing outcome.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data.batch import Batch
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.icdkgp.common import conditioning, population
from hlvae_jax.core.icdkgp.common.conditioning import MixtureComponents, Observations
from hlvae_jax.core.icdkgp.common.model import BaseModel
from hlvae_jax.core.icdkgp.common.population import PopulationTerms
from hlvae_jax.core.icdkgp.ensemble import context, ensemble_terms, subject_clusters
from hlvae_jax.core.training.steps import TrainState

MIXED_MODEL_GROUPS = "linear", "subject_process", "noise"  # of the parameters

_MIXED_MODEL_BUFFERS = (
    "typical_time_step",
    "on",
    "knots",
    "weights",
    "root",
    "paths",
    "upper_envelope",
    "sensitivity",
)
_INITIAL_TIME_ORIGIN = -0.5
_ROBUST_ITERATIONS = 4
_OUTLIER_SQUARED_SCORE = 9.0


@dataclass(frozen=True)
class EnsembleModel(BaseModel):
    """A linear mixed model with two ensembles of networks, which are trained outside its ELBO."""

    def extend_initial_state(
        self, rng: np.random.Generator, state: TrainState, data: Dataset, input_count: int
    ) -> None:
        """Add the subject process's time origin, and the deep kernels' sensitivity, to `state`."""
        state.params["subject_process"]["origin"] = _INITIAL_TIME_ORIGIN
        state.buffers["sensitivity"] = np.zeros(input_count)

    def compute_population_terms(
        self,
        params: PyTree,
        buffers: PyTree,
        covariates: Float[Array, "rows q"],
        embedding_index: Int[Array, " rows"],
        key: PRNGKeyArray | None = None,
    ) -> PopulationTerms:
        """Return the linear terms. The deep kernels enter as an offset of the outcome instead."""
        zeros = jnp.zeros_like(covariates[:, 0])
        features = population.compute_linear_features(params, buffers, covariates)
        return PopulationTerms(mean=zeros, features=features, residual_variance=zeros)

    def compute_penalties(
        self, params: PyTree, buffers: PyTree, batch: Batch, terms: PopulationTerms
    ) -> tuple[Array, Array]:
        """Return zeros, because the ELBO of this model has no networks and no clusters."""
        zero = jnp.zeros_like(params["noise"]["log_variance"])
        return zero, zero

    def has_trained_clusters(self, buffers: PyTree) -> bool:
        """Return whether the fit reached its last step, which finds the clusters."""
        return "groups" in buffers

    def compute_cluster_scores(
        self, buffers: PyTree, data: Dataset, components: MixtureComponents
    ) -> Float[np.ndarray, "rows clusters"]:
        """Return each row's probability of each cluster."""
        predictions = np.asarray(components.mean).mean(1)
        return subject_clusters.compute_probabilities(buffers["groups"], data, predictions)

    def infer_batch(self, params: PyTree, buffers: PyTree, batch: Batch) -> MixtureComponents:
        """Return every row's mixture, given the observed outcomes of `batch`."""
        offset = ensemble_terms.compute_deep_kernel_offset(params, buffers, batch)
        components, features = self.infer_uncorrected(params, buffers, batch, offset)
        if "correction" not in params:
            return components
        mean, variance = ensemble_terms.apply_correction(
            params, buffers, batch, features, components.mean, components.variance
        )
        return components._replace(mean=mean, variance=variance)

    def sample_batch(
        self, key: PRNGKeyArray, batch_index: Any, arrays: PyTree, batch: Batch
    ) -> Array:
        """Return one joint draw of the outcomes, from the model without its correction.

        `batch_index` distinguishes the batches of one draw.
        """
        params, buffers = arrays
        offset = ensemble_terms.compute_deep_kernel_offset(params, buffers, batch)
        residual_batch = _subtract_offset(batch, offset)
        return (
            self._sample_outcomes(key, batch_index, arrays, residual_batch, None)
            + offset[..., None]
        )

    def infer_uncorrected(
        self, params: PyTree, buffers: PyTree, batch: Batch, offset: Array | np.ndarray
    ) -> tuple[MixtureComponents, Array]:
        """Return the uncorrected mixture and the correction's inputs, given the `offset`."""
        # The same leaves in training and in prediction let both use one compiled program.
        params = {name: params[name] for name in MIXED_MODEL_GROUPS}
        buffers = {name: buffers[name] for name in _MIXED_MODEL_BUFFERS}
        return self._condition_mixed_model(params, buffers, batch, offset)

    @jit_with_fast_compile(static_argnums=0)
    def _condition_mixed_model(
        self, params: PyTree, buffers: PyTree, batch: Batch, offset: Array
    ) -> tuple[MixtureComponents, Array]:
        residual_batch = _subtract_offset(batch, offset)
        observations = self._build_observations(params, buffers, residual_batch, buffers["root"])
        jump_counts = conditioning.infer_jump_counts(self.form, params, buffers, observations)
        mean, variance, log_weight = conditioning.mix_over_jump_paths(
            self.form, params, buffers, observations, jump_counts
        )
        upper_bound = conditioning.compute_upper_bound(buffers, batch)
        mean += offset[..., None]
        scores = jnp.ones_like(batch.values)  # this model's clusters are computed on the host
        features = context.compute_features(
            batch,
            inputs=batch.covariates[..., : population.count_inputs(params)],
            population_mean=offset + observations.evidence.population_mean,
            robust_mean=offset + self._compute_robust_mean(params, observations, jump_counts),
            mean=mean.mean(-1),
            std=jnp.sqrt(variance.mean(-1) + mean.var(-1)),
            time_step=buffers["typical_time_step"],
        )
        return MixtureComponents(mean, variance, log_weight, scores, upper_bound), features

    def _compute_robust_mean(
        self, params: PyTree, observations: Observations, jump_counts: Array
    ) -> Array:
        """Return the mean by iterative reweighting: a large leave-one-out error adds noise."""
        evidence, visits = observations
        if not self.form.courses:
            return evidence.population_mean

        def reweight_sites(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            extra_variance = carry[1]
            site_variance = visits.noise_variance + extra_variance + 1e-12
            sites = evidence._replace(
                root_precision=visits.observed * jax.lax.rsqrt(site_variance),
                population_root=jnp.zeros_like(evidence.population_root[..., :1]),
            )
            arguments = conditioning.build_posterior_arguments(
                self.form, params, Observations(sites, visits), jump_counts
            )
            marginals = conditioning.solve_blocks(*arguments)
            squared_error = (evidence.site_mean - marginals.left_out_mean) ** 2
            threshold = _OUTLIER_SQUARED_SCORE * (
                marginals.left_out_variance + visits.noise_variance
            )
            return marginals.mean, squared_error**2 / (squared_error + threshold) / 2

        zeros = jnp.zeros_like(jump_counts)
        mean, _ = jax.lax.fori_loop(0, _ROBUST_ITERATIONS, reweight_sites, (zeros, zeros))
        return mean


def _subtract_offset(batch: Batch, offset: Array) -> Batch:
    return batch._replace(values=batch.values - offset[..., None])
