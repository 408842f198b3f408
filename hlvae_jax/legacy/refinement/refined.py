"""The model of format version 1: a fitted HL-VAE, with an ensemble that refines its marginals."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend.chunks import iterate_chunks
from hlvae_jax.core.backend.random import create_numpy_rng
from hlvae_jax.core.data.batch import Batch, Batches
from hlvae_jax.core.data.dataset import Dataset, require_dataset
from hlvae_jax.core.likelihoods import Likelihood
from hlvae_jax.core.likelihoods.mixture import Mixture
from hlvae_jax.core.predictive.mixture_predictor import MixturePosterior, MixturePredictor
from hlvae_jax.core.predictive.predictor import Posterior
from hlvae_jax.core.training.steps import TrainState
from hlvae_jax.core.vae.model import Model
from hlvae_jax.legacy.refinement import network
from hlvae_jax.legacy.refinement.context import Context, compute_context

_DEFAULT_MEMBER = network.MemberNetwork()
_QUANTILE_GRID = (np.arange(256) + 0.5) / 256
_CHUNK_CELLS = 2**15


class RefinedPosterior(MixturePosterior):
    """The ensemble's marginals belong to no joint distribution, so draws use the VAE's copula."""

    def samples(self, key: PRNGKeyArray) -> Iterator[np.ndarray]:
        """Yield the VAE's joint draws, each cell mapped to that quantile of the ensemble."""
        require_dataset(self.data)
        vae, vae_state = self.model.unwrap_ensemble(self.state)
        vae_posterior = vae.condition(vae_state, self.data, check=False)
        vae_quantiles = _tabulate_quantiles(vae_posterior)
        ensemble_quantiles = _tabulate_quantiles(self)
        missing_mask = np.isnan(self.data.values)
        rng = create_numpy_rng(key)
        for values in vae_posterior.samples(key):
            draw = values[missing_mask]
            # Ties get a uniform rank, which is then rounded to either adjacent grid point.
            min_ranks = (vae_quantiles < draw).sum(0)
            max_ranks = (vae_quantiles <= draw).sum(0)
            ranks = rng.integers(min_ranks, max_ranks, endpoint=True)
            ranks = (ranks - rng.integers(2, size=len(ranks))).clip(0, len(_QUANTILE_GRID) - 1)
            values[missing_mask] = ensemble_quantiles[ranks, np.arange(len(ranks))]
            yield values


@dataclass(frozen=True)
class Refined(MixturePredictor):
    """An HL-VAE with the ensemble of format version 1, which predicts each cell from the others.

    Its parameters are those of the HL-VAE, under "hlvae", and the stacked "members".

    Parameters
    ----------
    hlvae
        A model with `Structured` inference.
    member
        The architecture of one ensemble member.

    Examples
    --------
    >>> refined = core.Refined(core.RECIPE.model(model.likelihood, model.prior))
    """

    hlvae: Model
    member: network.MemberNetwork = _DEFAULT_MEMBER

    needs_draws: ClassVar[bool] = False
    posterior_class: ClassVar[type[MixturePosterior]] = RefinedPosterior
    pooling_warning: ClassVar[str | None] = (
        "This model is from an earlier release, and its draws shrink effects and "
        "correlations. Fit it again before you pool them."
    )

    @property
    def likelihood(self) -> Likelihood:
        """The heads of the HL-VAE."""
        return self.hlvae.likelihood

    def label_independent_units(self, subject: np.ndarray) -> np.ndarray:
        """Return the HL-VAE's labels of conditionally independent rows."""
        return self.hlvae.label_independent_units(subject)

    def batches(self, data: Dataset) -> Batches:
        """Return `data`, split into batches for prediction."""
        return self.hlvae.batches(data)

    def infer_batch(self, params: PyTree, buffers: PyTree, batch: Batch) -> Context:
        """Return each row's inputs to the ensemble."""
        return compute_context(
            self.hlvae, params["hlvae"], buffers["hlvae"], buffers["context"], batch
        )

    def build_mixtures(
        self, params: PyTree, buffers: PyTree, context: Context, n_draws: int
    ) -> Mixture:
        """Return each member's distribution of the missing cells, stacked. It ignores `n_draws`."""
        head_params = params["hlvae"]["heads"]
        observed_mask = ~jnp.isnan(context.values)
        inputs = network.build_member_inputs(
            self.likelihood, head_params, buffers, context, observed_mask
        )

        def apply_member(member_params: dict[str, Array]) -> Mixture:
            return self.member.apply(member_params, self.likelihood, head_params, inputs)

        return jax.vmap(apply_member)(params["members"])

    def sample_batch(
        self, key: PRNGKeyArray, batch_index: Any, arrays: PyTree, batch: Batch
    ) -> Array:
        """Raise, because the ensemble has no pure draw. `RefinedPosterior` draws on the host."""
        raise TypeError("This call runs on the host. Pass a Dataset, or use the model's VAE.")

    def unwrap_ensemble(self, state: TrainState) -> tuple[Model, TrainState]:
        """Return the HL-VAE and its state."""
        return self.hlvae, TrainState(state.params["hlvae"], state.buffers["hlvae"], ())

    def to_json(self) -> dict[str, Any]:
        """Return the description from which a saved estimator rebuilds this model."""
        return self.hlvae.to_json() | {"refined": True}


def _tabulate_quantiles(posterior: Posterior) -> Float[np.ndarray, "grid cells"]:
    """Return the quantiles of the missing cells at `_QUANTILE_GRID`."""
    missing_mask = np.isnan(posterior.data.values)
    chunk_size = _CHUNK_CELLS // missing_mask.shape[1]
    tables = [np.empty((len(_QUANTILE_GRID), 0), np.float32)]
    for row_indices in iterate_chunks(np.flatnonzero(missing_mask.any(1)), chunk_size):
        chunk_mask = missing_mask[row_indices]
        quantiles = posterior.take(row_indices).quantiles(_QUANTILE_GRID, chunk_mask)
        tables.append(quantiles[:, chunk_mask])
    return np.hstack(tables)
