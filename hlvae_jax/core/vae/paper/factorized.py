"""The paper's inference: q(Z) factorizes over rows, and the KL is exact or the bound of Eq. 6.

A row with an observed cell is imputed from its encoding alone. A row without one is excluded from
training, and is predicted as in section 4.1.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from hlvae_jax.core.data import history
from hlvae_jax.core.data.batch import PADDING, Batch, Batches, round_up_to_power_of_2
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp import sparse_gp
from hlvae_jax.core.gp.sparse_gp import InducingPosterior
from hlvae_jax.core.training.steps import TrainState
from hlvae_jax.core.vae.model import DrawKeys, Inference, Latents, LossOutput, Model, Params
from hlvae_jax.core.vae.paper.kl import exact_kl, kl_bound
from hlvae_jax.core.vae.paper.predictive import (
    compute_exact_population,
    compute_sparse_population,
    predict_from_training_rows,
    sample_new_subjects,
    sparse_predictive,
)

MAX_EXACT_ROWS = 5_000  # each latent's covariance then takes 100 MB
MAX_VISITS = 1_000  # per subject, whose covariance block is factorized at every step


class Factorized(Inference):
    """Inference in which q(Z) factorizes over rows. A subclass defines the terms of the prior."""

    def loss(
        self, model: Model, params: Params, buffers: PyTree, key: PRNGKeyArray, batch: Batch
    ) -> LossOutput:
        """Estimate the negative ELBO of Eq. 4 and 10 from one draw of the latents."""
        mean, variance = model.encode(params, batch.values, batch.observed)
        latent_draw = mean + jnp.sqrt(variance) * jax.random.normal(key, mean.shape, mean.dtype)
        outputs = model.decode(params, latent_draw)
        log_probs = model.likelihood.compute_log_probs_by_head(
            params["heads"], outputs, batch.values, batch.observed
        )
        log_likelihood = jnp.stack([log_prob.sum() for log_prob in log_probs]).sum()

        # A row without an observed cell is treated as padding, so that it adds no KL.
        subject = jnp.where(batch.observed.any(-1), batch.subject, PADDING)
        encoded = Latents(mean, variance)
        kl, buffer_updates = self._compute_kl(
            model, params, buffers, batch._replace(subject=subject), encoded
        )
        terms = {"reconstruction": -batch.weight * log_likelihood, "kl": kl}
        return LossOutput(terms, buffer_updates, encoded)

    def latents(self, model: Model, params: Params, buffers: PyTree, batch: Batch) -> Latents:
        encoded = Latents(*model.encode(params, batch.values, batch.observed))
        predicted_mean, predicted_variance = self._predict_latents(
            model, params, buffers, batch, encoded
        )
        has_observation = batch.observed.any(-1, keepdims=True)
        return Latents(
            jnp.where(has_observation, encoded.mean, predicted_mean),
            jnp.where(has_observation, encoded.variance, predicted_variance),
        )

    def draw(
        self, keys: DrawKeys, model: Model, arrays: PyTree, batch: Batch, latents: Latents
    ) -> Array:
        """Draw a subject without observations jointly from the prior, and other rows separately."""
        batch_key, _ = keys
        params, buffers = arrays
        row_indicator = batch.observed.any(-1, keepdims=True).astype(latents.mean.dtype)
        observed_row_count = row_indicator + history.sum_other_rows(batch.subject, row_indicator)
        is_new_subject = observed_row_count == 0
        independent_draw = super().draw(keys, model, arrays, batch, latents)
        prior_draw = self._sample_new_subjects(batch_key, model, params, buffers, batch)
        return jnp.where(is_new_subject, prior_draw, independent_draw)

    @abstractmethod
    def _compute_kl(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, encoded: Latents
    ) -> tuple[Array, PyTree]:
        """Return the KL of the complete data, estimated from `batch`, and the updated buffers."""

    @abstractmethod
    def _predict_latents(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, encoded: Latents
    ) -> tuple[Array, Array]:
        """Return the predictive mean and variance of each row, given the rows with observations."""

    @abstractmethod
    def _sample_new_subjects(
        self, key: PRNGKeyArray, model: Model, params: Params, buffers: PyTree, batch: Batch
    ) -> Array:
        """Draw the latents of `batch` as if none of its cells were observed."""


@dataclass(frozen=True)
class Minibatch(Factorized):
    """The paper's mini-batch inference, with the bound of Eq. 6 in place of the KL.

    Parameters
    ----------
    n_inducing
        M, the number of learned inducing points of each latent.
    natural_step
        The size of the natural-gradient steps on q(u), in (0, 1].

    Examples
    --------
    >>> inference = core.Minibatch(n_inducing=30, natural_step=0.05)
    """

    n_inducing: int = 120
    natural_step: float = 0.01

    def __post_init__(self) -> None:
        if self.n_inducing < 1 or not 0 < self.natural_step <= 1:
            raise ValueError(f"{self} needs n_inducing ≥ 1 and a natural_step in (0, 1].")

    def batches(self, model: Model, data: Dataset, rows: int, *, training: bool = True) -> Batches:
        by_subject = bool(model.prior.subject.terms)
        max_visits = np.bincount(data.subject).max()
        if by_subject and max_visits > MAX_VISITS:
            raise ValueError(
                f"A subject has {max_visits:,} visits, but Eq. 6 has a cubic cost and supports at "
                f"most {MAX_VISITS:,}. For a long series, use a prior without subject terms."
            )
        return Batches(data, rows, by_subject=by_subject, round_shapes=not training)

    def init(
        self, key: PRNGKeyArray, model: Model, data: Dataset, n_latent: int
    ) -> tuple[PyTree, PyTree]:
        kernel = model.prior.population
        points = sparse_gp.place_inducing_points(kernel, data.covariates, self.n_inducing)
        params = {"inducing_points": np.tile(points, (n_latent, 1, 1))}
        return params, sparse_gp.standard_posterior(n_latent, self.n_inducing)._asdict()

    def _compute_kl(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, encoded: Latents
    ) -> tuple[Array, PyTree]:
        posterior = _get_inducing_posterior(buffers)
        bound, optimal_posterior = kl_bound(
            model.prior,
            params["prior"],
            params["inference"]["inducing_points"],
            posterior,
            batch.covariates,
            batch.subject,
            encoded.mean,
            encoded.variance,
            batch.weight,
        )
        posterior = sparse_gp.natural_gradient_step(posterior, optimal_posterior, self.natural_step)
        return bound, posterior._asdict()

    def _predict_latents(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, encoded: Latents
    ) -> tuple[Array, Array]:
        return sparse_predictive(
            model.prior,
            params["prior"],
            params["inference"]["inducing_points"],
            _get_inducing_posterior(buffers),
            batch.covariates,
            batch.subject,
            batch.observed.any(-1),
            encoded.mean,
            encoded.variance,
        )

    def _sample_new_subjects(
        self, key: PRNGKeyArray, model: Model, params: Params, buffers: PyTree, batch: Batch
    ) -> Array:
        return sample_new_subjects(
            key,
            compute_sparse_population,
            model.prior,
            params["prior"],
            (params["inference"]["inducing_points"], _get_inducing_posterior(buffers)),
            batch.covariates,
            batch.subject,
        )


@dataclass(frozen=True)
class Exact(Factorized):
    """Full-batch inference with the exact KL. Its buffers hold the rows' covariates and encodings.

    Examples
    --------
    >>> len(core.Exact().batches(model, data, rows=120))
    1
    """

    def batches(self, model: Model, data: Dataset, rows: int, *, training: bool = True) -> Batches:
        if not training:
            # Each batch factorizes the training covariance, so the batches are as large as allowed.
            batch_rows = min(round_up_to_power_of_2(len(data) + rows), MAX_EXACT_ROWS)
            return Minibatch().batches(model, data, batch_rows)
        self.check_size(len(data))
        return Batches(data, None, by_subject=False)

    @staticmethod
    def check_size(row_count: int) -> None:
        """Raise `ValueError` if `row_count` training rows exceed `MAX_EXACT_ROWS`."""
        if row_count > MAX_EXACT_ROWS:
            raise ValueError(
                "Exact inference has a cubic cost in the number of rows and supports at most "
                f"{MAX_EXACT_ROWS:,}, not {row_count:,}. Use structured or mini-batch inference."
            )

    def init(
        self, key: PRNGKeyArray, model: Model, data: Dataset, n_latent: int
    ) -> tuple[PyTree, PyTree]:
        training_rows = {
            "covariates": np.zeros(data.covariates.shape),
            "subject": np.full(len(data), PADDING, np.int32),
            "mean": np.zeros((len(data), n_latent)),
            "variance": np.zeros((len(data), n_latent)),
        }
        return {}, training_rows

    def finish(self, model: Model, state: TrainState, data: Dataset) -> TrainState:
        """Store the encodings of evaluation mode, since those of the last step may have dropout."""
        (batch,) = self.batches(model, data, len(data))
        variables = model.variables(state.params, state.buffers)
        encoded = Latents(*jax.jit(model.encode)(variables, batch.values, batch.observed))
        return state._replace(buffers=state.buffers | _flatten_rows(batch, encoded))

    def _compute_kl(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, encoded: Latents
    ) -> tuple[Array, PyTree]:
        training_rows = _flatten_rows(batch, encoded)
        return exact_kl(model.prior, params["prior"], **training_rows), training_rows

    def _predict_latents(
        self, model: Model, params: Params, buffers: PyTree, batch: Batch, encoded: Latents
    ) -> tuple[Array, Array]:
        return predict_from_training_rows(
            model.prior,
            params["prior"],
            buffers,
            batch.covariates,
            batch.subject,
            batch.observed.any(-1),
            encoded.mean,
            encoded.variance,
        )

    def _sample_new_subjects(
        self, key: PRNGKeyArray, model: Model, params: Params, buffers: PyTree, batch: Batch
    ) -> Array:
        return sample_new_subjects(
            key,
            partial(compute_exact_population, buffers),
            model.prior,
            params["prior"],
            (buffers["mean"].T, buffers["variance"].T),
            batch.covariates,
            batch.subject,
        )


def _get_inducing_posterior(buffers: PyTree) -> InducingPosterior:
    return InducingPosterior(buffers["precision"], buffers["shift"])


def _flatten_rows(batch: Batch, encoded: Latents) -> dict[str, Array]:
    """Return the buffers of `Exact`: the arrays of `exact_kl`, with (blocks, slots) as rows."""
    arrays = {
        "covariates": batch.covariates,
        "subject": batch.subject,
        "mean": encoded.mean,
        "variance": encoded.variance,
    }
    return {name: jax.lax.collapse(jnp.asarray(array), 0, 2) for name, array in arrays.items()}
