"""One run of the sampler, from a dataset to the state of a fitted copula model."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from hlvae_jax.core.backend import devices
from hlvae_jax.core.backend.random import create_numpy_rng
from hlvae_jax.core.backend.threads import limit_blas_threads
from hlvae_jax.core.copula.diagnostics import QUANTITIES, Status
from hlvae_jax.core.copula.latent import batched, design
from hlvae_jax.core.copula.minibatches import Minibatches
from hlvae_jax.core.copula.model import Joint
from hlvae_jax.core.copula.sampling.chains import Result, run_chains
from hlvae_jax.core.copula.sampling.position import Position, to_params, to_position
from hlvae_jax.core.copula.sampling.settings import Settings
from hlvae_jax.core.copula.sampling.target import Target
from hlvae_jax.core.copula.sampling.traces import Traces
from hlvae_jax.core.copula.sampling.warmup import Warmup
from hlvae_jax.core.copula.sampling.weights import redraw_weights
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.training.checkpoints import Checkpoint, compute_fingerprint
from hlvae_jax.core.training.loop import DivergenceError, FitResult
from hlvae_jax.core.training.progress import open_progress_bar
from hlvae_jax.core.training.steps import TrainState

_STEPS_PER_EPOCH = 50  # over which the reported loss is averaged
_WARMUP_PASSES = 12  # a typical number, for the progress bar
_MAX_ABS_WEIGHT = 50.0  # in standard deviations of a latent
_MIN_CELLS_PER_ROW = 12  # a row of fewer latents costs as much to predict


def fit_joint(
    key: PRNGKeyArray,
    model: Joint,
    data: Dataset,
    *,
    most_steps: int = Settings.max_steps,
    on_step: Callable[[], None] = lambda: None,
) -> TrainState:
    """Draw the parameters of the copula model `model` from their posterior.

    Parameters
    ----------
    key, model
        The PRNG key, and a `Joint` model.
    data
        Its first covariate is time, and is never missing. Numeric values have about unit variance.
    most_steps
        The maximum number of steps of each chain, which takes at least 20. The chains stop when
        they have converged.
    on_step
        A callback that runs at every step, possibly in several threads at once. It may raise an
        exception to end the fit.

    Returns
    -------
    A state for `infer_latents`, `samples` and the other prediction functions. It holds 64 to 1,024
    draws of the parameters, the chains' traces, and no rows of `data`.

    Examples
    --------
    >>> joint = core.Joint(model.likelihood, model.prior)
    >>> scaled = core.dataset((age[:, None] - age.mean()) / age.std(), values, subject)
    >>> core.sample(key, joint, core.fit_joint(key, joint, scaled), scaled).shape
    (300, 2)
    """
    result = Sampler(key, model, data, Settings(max_steps=most_steps), on_step).run()
    if result.interrupted:
        raise KeyboardInterrupt
    return result.state


class _Posterior(NamedTuple):
    """The result of sampling, which is all that a checkpoint holds."""

    draws: Position
    information: design.Precisions
    weight_variances: design.Weights
    traces: Traces
    status: Any
    losses: np.ndarray


class Sampler:
    """One run of the sampler on `data`. `on_step_fn` is the `on_step` of `fit_joint`."""

    def __init__(
        self,
        key: PRNGKeyArray,
        model: Joint,
        data: Dataset,
        settings: Settings,
        on_step_fn: Callable[[], None] = lambda: None,
    ) -> None:
        self._key = key
        self._settings = settings
        self._on_step_fn = on_step_fn
        self._mesh = devices.build_mesh()
        self._batches = Minibatches(model, data, self._mesh.size if self._mesh else 1)
        self._fingerprint_inputs = key, model, vars(data), settings
        pass_cost = len(self._batches) * self._batches.relative_cost
        self._step_multiplier = float(np.clip(0.5 / pass_cost, 1, settings.max_step_multiplier))

    def build_initial_state(self) -> TrainState:
        """Return a state with the structure of the result, whose one draw is the initial value."""
        draws = Position(*(leaf[None] for leaf in to_position(self._batches.initial_params)))
        return self._build_state(draws, {"used": np.zeros(1, int), "shrunk": draws.weights})

    def run(self, progress: bool | None = False, checkpoint_path: Path | None = None) -> FitResult:
        """Sample the posterior, and return the draws with the loss of each epoch.

        The checkpoint is written only at the end, because a chain's sites reveal single cells.
        After Ctrl-C, every draw is the last position of the warm-up.
        """
        checkpoint, digest = None, ""
        if checkpoint_path or devices.is_multiprocess(self._mesh):
            digest = compute_fingerprint(self._fingerprint_inputs)
        if checkpoint_path:
            checkpoint = Checkpoint(checkpoint_path, digest, is_writer=jax.process_index() == 0)
        empty = np.empty(0)
        traces = dict.fromkeys(QUANTITIES, empty)
        template = _Posterior(Position(empty, empty), empty, empty, traces, empty, empty)
        posterior = checkpoint.load(template) if checkpoint else None
        message = "The processes differ in their data, model, key, settings or checkpoint."
        devices.check_equal_across_processes(f"{digest}{posterior is None:d}", self._mesh, message)
        if posterior is None:
            posterior = self._sample_posterior(progress)
            if checkpoint and posterior.status != Status.INTERRUPTED:
                checkpoint.save(posterior, force=True)

        epoch_count = -(-len(posterior.losses) // _STEPS_PER_EPOCH)
        losses = [float(epoch.mean()) for epoch in np.array_split(posterior.losses, epoch_count)]
        is_interrupted = bool(posterior.status == Status.INTERRUPTED)
        return FitResult(
            self._build_final_state(posterior), epoch_count, losses, [], is_interrupted
        )

    def _sample_posterior(self, progress: bool | None) -> _Posterior:
        settings = self._settings
        needs_float64 = batched.needs_float64(self._batches.constants.min_noise_variance)
        evaluation_counter = count()

        def report_evaluation() -> None:
            self._on_step_fn()
            report_fn(next(evaluation_counter), "copula model")

        with (
            open_progress_bar(self._estimate_evaluation_count(), show=progress) as report_fn,
            limit_blas_threads(),
            jax.enable_x64(True) if needs_float64 else nullcontext(),
        ):
            target = Target(self._batches, settings, self._mesh, report_evaluation)
            warmup = Warmup(target, self._step_multiplier)
            try:
                warmup.find_mode()
                warmup.adapt_metric()
                draws, result = self._run_chains(target, warmup)
            except KeyboardInterrupt:
                if not warmup.losses:
                    raise
                draws = Position(*(np.asarray(leaf).repeat(2, 0) for leaf in warmup.position))
                traces, status, losses = {}, Status.INTERRUPTED, np.array(warmup.losses)
            else:
                traces, losses = result.traces, np.r_[warmup.losses, result.losses]
                status = (
                    Status.TRUNCATED
                    if settings.max_steps < Settings.max_steps
                    else Status.NOT_CONVERGED
                )
                if result.is_converged:
                    status = Status.CONVERGED
        information, variances = warmup.information, warmup.weight_variances
        return _Posterior(draws, information, variances, traces, np.int32(status), losses)

    def _estimate_evaluation_count(self) -> int:
        """Return about how many minibatches a run evaluates, if its chains need not run on."""
        settings = self._settings
        step_count = settings.adam_steps + sum(settings.adaptation_windows)
        step_count += settings.chain_count * settings.chain_steps
        conditioning_count = settings.conditioning_draws * settings.conditioning_batches
        pass_evaluations = _WARMUP_PASSES * len(self._batches)
        return int(step_count * self._step_multiplier) + conditioning_count + pass_evaluations

    def _run_chains(self, target: Target, warmup: Warmup) -> tuple[Position, Result]:
        """Return the stacked draws, and the result of the chains."""
        settings = self._settings
        value_count = sum(leaf.size for leaf in warmup.position)
        draw_count = 2 ** int(np.log2(settings.max_draw_values / value_count))
        draw_count = int(np.clip(draw_count, *settings.draw_count_range))
        chain_draw_count, sampled_batches = draw_count, 0
        if warmup.joint:
            sampled_batches = min(len(target), settings.conditioning_batches)
            cost = sampled_batches * self._batches.relative_cost / settings.conditioning_batches
            affordable_count = settings.conditioning_draws * 2 ** int(max(-np.log2(cost), 0))
            # The chains hold about one independent draw for each step of one chain.
            useful_count = 2 ** int(np.log2(settings.chain_steps * self._step_multiplier))
            chain_draw_count = min(affordable_count, useful_count, draw_count // 2)

        inputs = target, warmup.position, warmup.metric, self._step_multiplier, chain_draw_count
        result = run_chains(self._key, *inputs, sampled_batches)
        positions = [draw.position for draw in result.draws]
        draws = jax.tree.map(lambda *leaves: np.concatenate(leaves), *positions)
        if warmup.joint:
            rng = create_numpy_rng(self._key)
            weights = redraw_weights(rng, target, warmup.joint, result.draws, draw_count // 2)
            draws = Position(draws.nonlinear[np.arange(draw_count) // 2 % len(positions)], weights)
        return draws, result

    def _build_final_state(self, posterior: _Posterior) -> TrainState:
        """Check the draws for divergence, and select and shrink those that predictions average."""
        settings, batches = self._settings, self._batches
        weights = posterior.draws.weights
        if not (max_weight := abs(weights).max()) < _MAX_ABS_WEIGHT:
            raise DivergenceError(
                f"The sampler diverged: max |weight| = {max_weight:.3g}, limit {_MAX_ABS_WEIGHT}. "
                "Remove covariates or outcomes that are exact functions of other columns."
            )
        # A long series does not count as large, as its trend stays uncertain.
        row_count = np.minimum(np.bincount(batches.subject), batches.slot_count).sum()
        cell_count = row_count * max(weights.shape[1], _MIN_CELLS_PER_ROW)
        max_pairs = min(settings.max_prediction_draws, len(weights)) // 2
        pair_count = np.clip(settings.prediction_cells // cell_count // 2, 1, max_pairs)
        # They have distinct nonlinear parameters, and their weights' noise is centered.
        used = np.arange(2 * pair_count) * 2 % len(weights)
        noise = (weights[used] - weights[used + 1]) / 2
        shrunk_weights = batches.model.weight_prior.shrink_draws(
            create_numpy_rng(self._key, 1),
            batches.feature_groups,
            posterior.information,
            posterior.weight_variances,
            weights.mean(0, dtype=float),
            weights[used] - noise.mean(0),
        )
        buffers = {"used": used, "shrunk": shrunk_weights, "status": posterior.status}
        buffers["weight_variances"] = posterior.weight_variances
        if posterior.traces:
            buffers["traces"] = posterior.traces
        return self._build_state(posterior.draws, buffers)

    def _build_state(self, draws: Position, buffers: dict[str, Any]) -> TrainState:
        constants = self._batches.constants
        params: Any = to_params(draws, constants.prior_mean)
        params["scales"] = design.extrapolate_scale_weights(params["scales"])
        buffers = buffers | {
            "marginal_transforms": constants.summary.marginal_transforms._asdict(),
            "design": self._batches.design_constants,
            "slots": self._batches.slot_count,
            "min_noise_variance": constants.min_noise_variance,
        }
        return jax.tree.map(_to_32_bits, TrainState({"joint": params}, {"joint": buffers}, ()))


def _to_32_bits(leaf: np.ndarray) -> np.ndarray:
    dtype = {"i": np.int32, "b": bool}.get(np.asarray(leaf).dtype.kind, np.float32)
    return np.array(leaf, dtype, order="C")
