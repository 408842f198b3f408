"""The training configuration for tables: the copula model and its residual network, or the VAE."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from hlvae_jax.core.backend import devices
from hlvae_jax.core.backend.threads import run_in_thread
from hlvae_jax.core.copula.model import Joint, LatentPosterior
from hlvae_jax.core.copula.residual import train as residual
from hlvae_jax.core.copula.residual.model import Corrected
from hlvae_jax.core.copula.sampling.fit import Sampler
from hlvae_jax.core.copula.sampling.settings import Settings
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.likelihoods import Likelihood
from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.core.predictive.prediction import infer_latents
from hlvae_jax.core.training import FitResult, loop, optimizers
from hlvae_jax.core.training.stages import CheckpointDirectory, Stages
from hlvae_jax.core.training.steps import Optimizer, TrainState
from hlvae_jax.core.vae.model import Model
from hlvae_jax.core.vae.networks import ColumnDecoder, ColumnEncoder
from hlvae_jax.core.vae.structured import Structured
from hlvae_jax.core.vae.train import fit, step_fn

# The residual network has weights for each pair of latents.
_MIN_ROWS_PER_LATENT, _MAX_LATENTS = 8, 256
_MIN_RESIDUAL_EPOCHS = 10
_PRECOMPILE_ROWS = 16
_BATCH_STATS_STEPS = 400  # BatchNorm's default momentum keeps 2% of its old statistics after these


class Trained(NamedTuple):
    """The result of `Recipe.fit`: the model to predict with, its state, and each stage's losses."""

    model: Model | Joint
    state: TrainState
    stages: dict[str, FitResult]


@dataclass(frozen=True)
class Recipe:
    """The training configuration of `hl.HLVAE`. `RECIPE` holds the defaults.

    To change a setting, use `dataclasses.replace`. Learning rates and weight decays that depend on
    the data are rounded to powers of 2, so that similar tables share their compiled code.

    Parameters
    ----------
    learning_rate
        The networks' learning rate. It can be high, because their weights are averaged over the
        last steps.
    max_epochs, steps_per_epoch
        An epoch has a fixed number of steps, so that early stopping acts alike on any table.
    batch_rows
        The rows in a batch of the VAE. Larger batches take longer on a CPU and do not fit better.
    batch_subjects
        The subjects in a batch of the VAE. If it is set, it overrides `batch_rows`.
    vae_epochs, paper_epochs
        The minimum number of epochs for the default VAE, which is initialised near its solution,
        and for other networks, which are initialised at random.
    rows_per_epoch
        On a larger table the VAE trains for one epoch per this many rows, which is about 16 passes.
    decay_rows
        The VAE's weight decay is this divided by the number of rows, as a fixed prior on the
        weights implies. A constant decay either overfits small tables or underfits large ones.
    correction_subjects, correction_rows
        With fewer subjects and fewer rows than these, no residual network is trained, because
        held-out subjects could not show an improvement.
    correction_passes, decay_cells
        The residual network's number of passes over the observed cells, and its weight decay times
        the number of those cells.
    vae_only
        Whether to train the VAE instead of the copula model and its residual network. This suits
        custom heads or networks.

    Examples
    --------
    >>> import dataclasses
    >>> longer = dataclasses.replace(core.RECIPE, correction_passes=8)
    """

    learning_rate: float = 0.01
    max_epochs: int = 100
    steps_per_epoch: int = 50
    batch_rows: int = 256
    batch_subjects: int | None = None
    vae_epochs: int = 16
    paper_epochs: int = 60
    rows_per_epoch: int = 800
    decay_rows: int = 1500
    correction_subjects: int = 60
    correction_rows: int = 2000
    correction_passes: float = 8
    decay_cells: int = 12_000
    vae_only: bool = False

    @property
    def max_steps(self) -> int:
        """The maximum number of steps in any stage."""
        return self.max_epochs * self.steps_per_epoch

    @staticmethod
    def model(likelihood: Likelihood, prior: Prior) -> Model:
        """Build the VAE for a table, in which each column has separate latents.

        Parameters
        ----------
        likelihood, prior
            The prior's noise is learned. It and each term's amplitude are initialised to 0.2.

        Returns
        -------
        A model with `Structured` inference on the ELBO alone. Also scoring held-out cells would
        overfit small tables, and be biased by dropout.

        Examples
        --------
        >>> core.RECIPE.model(model.likelihood, model.prior).prior.learn_noise
        True
        """
        prior = replace(prior, noise=0.2, learn_noise=True, amplitude=0.2)
        networks = ColumnEncoder(likelihood), ColumnDecoder(likelihood)
        inference = Structured(hide_cells=0, hide_futures=0, n_knots=12)
        return Model(likelihood, prior, *networks, inference)

    def fit(
        self,
        key: PRNGKeyArray,
        model: Model,
        data: Dataset,
        *,
        scales: tuple[BoxCox, ...] = (),
        progress: bool | None = None,
        checkpoints: CheckpointDirectory = None,
    ) -> Trained:
        """Run every training stage. Ctrl-C keeps the finished stages, and skips the others.

        Parameters
        ----------
        key
            The PRNG key.
        model
            A VAE, whose heads and prior the copula model uses. With `vae_only` or the paper's
            inference, the VAE itself is trained instead.
        data
            Its first covariate is time, and is never missing. Numeric values have about unit
            variance.
        scales
            Each column's Box-Cox scale, as for `Joint`.
        progress
            Whether to show a progress bar. By default it is shown on a terminal or in a notebook.
        checkpoints
            A directory for checkpoints. The same call resumes from them, with the same result.

        Returns
        -------
        The model, its state, and each stage's `FitResult`. The model is `Corrected` if the
        residual network has a nonzero mixture weight, and otherwise `Joint`; or it is the VAE.

        Examples
        --------
        >>> vae = core.RECIPE.model(model.likelihood, model.prior)
        >>> scaled = core.dataset((age[:, None] - age.mean()) / age.std(), values, subject)
        >>> fitted, fitted_state, stages = core.RECIPE.fit(key, vae, scaled)
        >>> core.sample(key, fitted, fitted_state, scaled).shape
        (300, 2)
        """
        stages = Stages(checkpoints)
        data = data[data.argsort_rows()]
        data = data[~np.isnan(data.values).all(1)]
        vae_key, residual_key, copula_key = jax.random.split(key, 3)
        loop_options: dict[str, Any] = {
            "steps_per_epoch": self.steps_per_epoch,
            "progress": progress,
        }
        if self.vae_only or not isinstance(model.inference, Structured):
            loop_options |= self._build_vae_options(model, data)
            loop_options["checkpoint"] = stages.get_checkpoint_path("hlvae")
            result = stages.run_stage(
                "training", partial(fit, vae_key, model, data, **loop_options)
            )
            state = optimizers.averaged(result.state)
            state = self._recompute_batch_stats(vae_key, model, state, data)
            return Trained(model, state, stages.results)

        copula = Joint(model.likelihood, model.prior, scales)
        corrected = Corrected(model.likelihood, model.prior, scales)
        residual_options = self._build_residual_options(copula, data)
        sampler = Sampler(copula_key, copula, data, Settings(self.max_steps))
        data = replace(data, subject=copula.label_independent_units(data.subject))
        initial_state = sampler.build_initial_state()
        precompile_fn = partial(
            _precompile_prediction, key, corrected, initial_state, data, residual_options
        )
        with stages:
            with run_in_thread(precompile_fn):
                stages.run_stage(
                    "training",
                    partial(sampler.run, progress, stages.get_checkpoint_path("joint")),
                )
            if residual_options:
                state = stages.results["training"].state
                loop_options["checkpoint"] = stages.get_checkpoint_path("correction")
                loop_options |= residual_options
                train_fn = partial(
                    residual.train_residual_network,
                    residual_key,
                    copula,
                    state,
                    data,
                    **loop_options,
                )
                residual_state = stages.run_stage("refinement", train_fn).state
                if residual_state.buffers["latent_weights"].any():
                    state = _attach_residual_state(state, residual_state)
                    return Trained(corrected, state, stages.results)
        return Trained(copula, stages.results["training"].state, stages.results)

    def _recompute_batch_stats(
        self, key: PRNGKeyArray, model: Model, state: TrainState, data: Dataset
    ) -> TrainState:
        """Return `state` with any BatchNorm statistics re-estimated under its averaged weights."""
        if "networks" not in state.buffers:
            return state
        zero_optimizer = optax.set_to_zero()
        batches = model.inference.batches(model, data, self.batch_rows)
        state = state._replace(opt_state=zero_optimizer.init(state.params))
        options: Any = {"epochs": 1, "steps_per_epoch": _BATCH_STATS_STEPS, "progress": False}
        state = loop.train(key, state, step_fn(model, zero_optimizer), batches, **options).state
        return model.inference.finish(model, state, data)

    def _build_vae_options(self, model: Model, data: Dataset) -> dict[str, Any]:
        """Return the VAE's number of epochs, batch size and optimizer for `data`."""
        visits_per_subject = len(data) / len(np.unique(model.label_independent_units(data.subject)))
        has_default_decoder = isinstance(model.decoder, ColumnDecoder)
        min_epochs = self.vae_epochs if has_default_decoder else self.paper_epochs
        weight_decay = _round_to_power_of_2(self.decay_rows / len(data), -6, 3)
        return {
            "epochs": min(max(len(data) // self.rows_per_epoch, min_epochs), self.max_epochs),
            "batch_rows": round((self.batch_subjects or 0) * visits_per_subject) or self.batch_rows,
            "optimizer": _build_optimizer(self.learning_rate, weight_decay=weight_decay),
        }

    def _build_residual_options(self, model: Joint, data: Dataset) -> dict[str, Any]:
        """Return the residual network's options, or {} if `data` is too small or too wide.

        With few cells the ensemble has several narrow members, and with many cells one wide one.
        """
        has_few_subjects = len(np.unique(data.subject)) < self.correction_subjects
        has_few_rows = len(data) < self.correction_rows
        max_latents = min(len(data) / _MIN_ROWS_PER_LATENT, _MAX_LATENTS)
        if (has_few_subjects and has_few_rows) or len(model.latent_column_indices) > max_latents:
            return {}
        cell_count = int((~np.isnan(data.values)).sum())
        width_multiplier = int(_round_to_power_of_2(cell_count**0.5 / 160, 0, 2))  # 1, 2 or 4
        example_count = self.correction_passes * cell_count
        batch_size = 256 * width_multiplier
        if example_count > batch_size * Recipe.max_epochs * self.steps_per_epoch:
            batch_size *= 2
        member_count = 4 // width_multiplier
        depth = width_multiplier.bit_length()
        epochs = int(example_count / batch_size / self.steps_per_epoch)
        learning_rate = self.learning_rate / width_multiplier**0.5
        weight_decay = _round_to_power_of_2(self.decay_cells / cell_count, -4, -1)
        return {
            "size": residual.NetworkSize(member_count, 32 * width_multiplier, depth, batch_size),
            "epochs": min(max(epochs, _MIN_RESIDUAL_EPOCHS), self.max_epochs),
            "optimizer": _build_optimizer(learning_rate, speed=1, weight_decay=weight_decay),
        }


RECIPE = Recipe()


def _round_to_power_of_2(value: float, min_exponent: int, max_exponent: int) -> float:
    return float(2 ** np.round(np.log2(value)).clip(min_exponent, max_exponent))


def _precompile_prediction(
    key: PRNGKeyArray,
    model: Joint,
    state: TrainState,
    data: Dataset,
    residual_options: dict[str, Any],
    on_step_fn: Callable[[], None],
) -> None:
    """Compile prediction and the residual network's training, by running them on a few rows."""
    data = data[:_PRECOMPILE_ROWS]
    LatentPosterior(model, state, data).compute_marginals()
    if (
        residual_options and devices.build_mesh() is None
    ):  # other processes might not reach this point
        on_step_fn()
        options: dict[str, Any] = residual_options | {"epochs": 1, "steps_per_epoch": 1}
        residual_state = residual.train_residual_network(key, model, state, data, **options).state
        # Prediction runs the network only for missing cells with a nonzero mixture weight.
        residual_state.buffers["latent_weights"] += 1
        data = replace(data, values=np.vstack([np.nan * data.values[:1], data.values[1:]]))
        infer_latents(model, _attach_residual_state(state, residual_state), data)


def _attach_residual_state(state: TrainState, residual_state: TrainState) -> TrainState:
    params = state.params | {"correction": residual_state.params}
    buffers = state.buffers | {"correction": residual_state.buffers}
    return TrainState(params, buffers, ())


@cache  # the same optimizer object lets a second fit reuse the compiled step
def _build_optimizer(
    learning_rate: float, averaging_fraction: float = 0.2, **options: float
) -> Optimizer:
    optimizer = optimizers.optimizer(learning_rate, **options)
    return optimizers.with_average(optimizer, averaging_fraction)
