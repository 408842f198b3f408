"""The HL-VAE (Eq. 7 to 9), and the interface of its inference methods."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NotRequired, TypedDict

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from hlvae_jax.core.backend import random
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data.batch import Batch, Batches, round_up_to_power_of_2
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp.prior import Prior, PriorParams
from hlvae_jax.core.likelihoods import Likelihood
from hlvae_jax.core.likelihoods.heterogeneous import HeadParams
from hlvae_jax.core.likelihoods.mixture import Mixture
from hlvae_jax.core.predictive.additive_model import AdditiveModel, LatentMoments
from hlvae_jax.core.predictive.mixture_predictor import MixturePredictor
from hlvae_jax.core.training.steps import TrainState
from hlvae_jax.core.vae.mean_function import VaeMeanFunction
from hlvae_jax.core.vae.networks import flax_adapter
from hlvae_jax.core.vae.networks.columnwise import ColumnEncoder, compute_latent_column_indices

_MAX_ABS_LOG_VARIANCE = 15.0  # keeps the KL finite in float32
# The size of a batch for prediction: about this many encoder inputs, within these row counts.
_PREDICTION_INPUTS = 2**15
_MIN_PREDICTION_ROWS, _MAX_PREDICTION_ROWS = 64, 512

DrawKeys = tuple[
    PRNGKeyArray, PRNGKeyArray
]  # one for the batch, and one that a draw's batches share


class Params(TypedDict):
    """The trainable parameters: `TrainState.params`."""

    encoder: PyTree
    decoder: PyTree
    heads: list[HeadParams]
    prior: PriorParams
    inference: PyTree
    extra: NotRequired[PyTree]


class Latents(NamedTuple):
    """Each row's posterior, and the read-out's correction of its missing cells, if there is one.

    Examples
    --------
    >>> latents.take(np.arange(6)).mean.shape
    (6, 2)
    """

    mean: Float[Array, "*rows latents"]
    variance: Float[Array, "*rows latents"]
    correction: Float[Array, "*rows outputs"] | None = None

    def take(self, rows: np.ndarray) -> Latents:
        """Return the latents of the selected `rows`."""
        return jax.tree.map(lambda array: array[rows], self)


class LossOutput(NamedTuple):
    """The result of `Inference.loss` for one batch."""

    terms: dict[str, Array]
    buffers: PyTree  # only the updated ones
    latents: Latents


@dataclass(frozen=True)
class Model(MixturePredictor, AdditiveModel):
    """An HL-VAE: p(Y, Z | X) = p(Z | X) Π_n Π_d p(y_nd | h_d(z_n)), and the method that infers Z.

    It is a hashable description, and so can be static under `jit`. Its learned parameters are
    `Params`.

    Parameters
    ----------
    likelihood
        The heads of the columns (Eq. 7 and 8).
    prior
        The additive Gaussian process (Eq. 2).
    encoder, decoder
        Flax modules, Linen or NNX, with the shapes that `networks` describes (Eq. 9).
    inference
        `Structured`, or the paper's `Minibatch` or `Exact`.

    Examples
    --------
    >>> mean, variance = jax.jit(model.encode)(state.params, batch.values, batch.observed)
    >>> mean.shape
    (20, 6, 2)
    """

    likelihood: Likelihood
    prior: Prior
    encoder: flax_adapter.Network
    decoder: flax_adapter.Network
    inference: Inference

    needs_draws: ClassVar[bool] = True
    has_encoder: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "encoder", flax_adapter.make_hashable(self.encoder))
        object.__setattr__(self, "decoder", flax_adapter.make_hashable(self.decoder))

    @staticmethod
    def variables(params: PyTree, buffers: PyTree) -> Params:
        """Return `params` with the networks' batch statistics, for `encode` and `decode`."""
        statistics = buffers.get("networks", {})
        return params | {name: params[name] | statistics[name] for name in statistics}

    def encode(
        self, params: Params, values: Float[Array, "*rows columns"], observed: Array
    ) -> tuple[Float[Array, "*rows latents"], Float[Array, "*rows latents"]]:
        """Return the encoder's mean and variance for each row."""
        *row_shape, column_count = values.shape
        values = values.reshape(-1, column_count)
        observed = observed.reshape(-1, column_count)
        inputs = self.likelihood.encode(params["heads"], values, observed)
        if self.inference.sees_mask:
            inputs = jnp.hstack([inputs, observed.astype(inputs.dtype)])
        outputs = flax_adapter.apply(self.encoder, params["encoder"], inputs)
        mean, log_variance = map(jnp.asarray, outputs)
        chex.assert_equal_shape([mean, log_variance])
        variance = jnp.exp(jnp.clip(log_variance, -_MAX_ABS_LOG_VARIANCE, _MAX_ABS_LOG_VARIANCE))
        return mean.reshape(*row_shape, -1), variance.reshape(*row_shape, -1)

    def decode(
        self,
        params: Params,
        latents: Float[Array, "*rows latents"],
        correction: Array | None = None,
    ) -> list[Array]:
        """Return each head's network outputs, shaped (outputs, *rows, columns)."""
        *row_shape, latent_count = latents.shape
        flat_latents = latents.reshape(-1, latent_count)
        layer = flax_adapter.apply(self.decoder, params["decoder"], flat_latents)
        flat_outputs = self.likelihood.compute_outputs(params["heads"], jnp.asarray(layer))
        outputs = [output.reshape(len(output), *row_shape, -1) for output in flat_outputs]
        if correction is None:
            return outputs
        correction = jnp.expand_dims(correction, range(latents.ndim - correction.ndim))
        shifts = self.likelihood.unflatten_outputs(correction)
        return [output + shift for output, shift in zip(outputs, shifts, strict=True)]

    def batches(self, data: Dataset) -> Batches:
        """Return `data`, split into batches for prediction."""
        input_count = len(self.likelihood.input_columns)
        batch_rows = round_up_to_power_of_2(_PREDICTION_INPUTS // input_count // 2 + 1)
        batch_rows = int(np.clip(batch_rows, _MIN_PREDICTION_ROWS, _MAX_PREDICTION_ROWS))
        return self.inference.batches(self, data, batch_rows, training=False)

    @jit_with_fast_compile(static_argnums=0)
    def infer_batch(self, params: Params, buffers: PyTree, batch: Batch) -> Latents:
        """Return each row's latents, given the observed cells of `batch`."""
        return self.inference.latents(self, self.variables(params, buffers), buffers, batch)

    def build_mixtures(
        self, params: Params, buffers: PyTree, latents: Latents, n_draws: int
    ) -> Mixture:
        """Return the cells' distribution at fixed, stratified latent draws, as a stack of one."""
        scores = random.generate_stratified_normal(n_draws, latents.mean.shape[-1])[:, None]
        latent_draws = latents.mean + jnp.sqrt(latents.variance) * scores
        outputs = self.decode(self.variables(params, buffers), latent_draws, latents.correction)
        return jax.tree.map(lambda array: array[None], Mixture(params["heads"], outputs))

    def sample_batch(
        self, key: PRNGKeyArray, batch_index: Any, arrays: PyTree, batch: Batch
    ) -> Array:
        """Return one joint draw of every cell. `arrays` is the pair (params, buffers)."""
        return self._sample_cells(key, batch_index, arrays, batch, self.infer_batch(*arrays, batch))

    @jit_with_fast_compile(static_argnums=0)
    def _sample_cells(
        self, key: PRNGKeyArray, batch_index: Array, arrays: PyTree, batch: Batch, latents: Latents
    ) -> Array:
        params, buffers = arrays
        variables = self.variables(params, buffers)
        shared_key, batch_key = jax.random.split(key)
        latent_key, cell_key = jax.random.split(jax.random.fold_in(batch_key, batch_index))
        keys = latent_key, shared_key
        latent_draw = self.inference.draw(keys, self, (variables, buffers), batch, latents)
        outputs = self.decode(variables, latent_draw, latents.correction)
        return self.likelihood.sample(cell_key, variables["heads"], outputs)

    def has_mean_function(self, state: TrainState) -> bool:
        """Return whether `state` has basis weights, which only `Structured` inference learns."""
        return "knots" in state.buffers

    def list_latent_columns(self, state: TrainState) -> list[int | None]:
        """Return each latent's outcome column index. Only a `ColumnEncoder` assigns any."""
        latent_count = len(state.params["prior"]["log_noise"])
        column_indices: list[int | None] = []
        if isinstance(self.encoder, ColumnEncoder):
            column_indices = compute_latent_column_indices(self.likelihood).tolist()
        return column_indices + [None] * (latent_count - len(column_indices))

    def compute_latent_moments(self, state: TrainState, data: Dataset) -> LatentMoments:
        """Return the posterior mean and variance of the latents of each row of `data`."""
        latents = self.condition(state, data, check=False).latents
        return latents.mean, latents.variance

    def build_mean_function(self, state: TrainState) -> VaeMeanFunction:
        """Return the fitted mean as a function of the covariates."""
        variables = self.variables(state.params, state.buffers)
        return VaeMeanFunction(self, variables, state.buffers["knots"])

    def to_json(self) -> dict[str, Any]:
        """Return the description from which a saved estimator rebuilds this model."""
        inference_name = type(self.inference).__name__.lower()
        return {"inference": inference_name, "refined": False, "joint": False}

    def compute_fingerprint(self, state: TrainState, values: Any) -> list[Any]:
        """Return outputs of the networks and the heads at `values`, to identify their code."""
        supported_mask: Any = self.likelihood.supports(values)

        @jax.jit
        def evaluate_networks(params: Params) -> list[Array]:
            mean, variance = self.encode(params, values, supported_mask)
            outputs = self.decode(params, 0 * mean + values[:, :1] - 1)
            log_probs = self.likelihood.log_prob(params["heads"], outputs, values, supported_mask)
            expectations = self.likelihood.compute_expectations(params["heads"], outputs)
            return [mean[0, :8], variance[0, :8], log_probs, *expectations]

        return evaluate_networks(self.variables(state.params, state.buffers))


class Inference(ABC):
    """A family of posteriors over the latents, and the loss that trains it.

    Examples
    --------
    >>> len(model.inference.batches(model, data, rows=120))
    3
    """

    sees_mask: ClassVar[bool] = False  # whether the encoder's input ends with the observed mask

    @abstractmethod
    def batches(self, model: Model, data: Dataset, rows: int, *, training: bool = True) -> Batches:
        """Split `data` into batches of about `rows` rows, or raise if it exceeds a limit."""

    @abstractmethod
    def init(
        self, key: PRNGKeyArray, model: Model, data: Dataset, n_latent: int
    ) -> tuple[PyTree, PyTree]:
        """Return the initial `params["inference"]` and buffers."""

    @abstractmethod
    def loss(
        self, model: Model, params: Params, buffers: PyTree, key: PRNGKeyArray, batch: Batch
    ) -> LossOutput:
        """Return the terms of an unbiased estimate of the complete data's loss, and the latents."""

    @abstractmethod
    def latents(self, model: Model, params: Params, buffers: PyTree, batch: Batch) -> Latents:
        """Return each row's latents, given the observed cells of `batch`."""

    def finish(self, model: Model, state: TrainState, data: Dataset) -> TrainState:
        """Return the state to predict with, after `fit` has trained on `data`."""
        return state

    def draw(
        self, keys: DrawKeys, model: Model, arrays: PyTree, batch: Batch, latents: Latents
    ) -> Float[Array, "blocks slots latents"]:
        """Return one joint draw of the latents. `arrays` is the pair (params, buffers)."""
        noise = jax.random.normal(keys[0], latents.mean.shape)
        return latents.mean + jnp.sqrt(latents.variance) * noise
