"""The warm-up: the mode, the weights' prior variances, the metric and the control variates.

It does not depend on the user's key, so every seed samples the same posterior.
"""

from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.devices import broadcast_scalar, use_full_precision
from hlvae_jax.core.copula.diagnostics import summarize_traces
from hlvae_jax.core.copula.latent.information import compute_latent_information
from hlvae_jax.core.copula.sampling import langevin
from hlvae_jax.core.copula.sampling.joint import JointPrecision, is_joint_precision_feasible
from hlvae_jax.core.copula.sampling.langevin import Metric
from hlvae_jax.core.copula.sampling.position import Position, to_position
from hlvae_jax.core.copula.sampling.target import Target, fetch_finite, shuffle_batches
from hlvae_jax.core.copula.sampling.traces import Tracer
from hlvae_jax.core.copula.terms.weight_prior import compute_posterior_precision

_ADAM = optax.scale_by_adam(b1=0.8, b2=0.9, eps=0, eps_root=1e-8)  # fast decay, for few steps
_NEWTON_FRACTIONS = 0, 1 / 16, 1 / 8, 1 / 4, 1 / 2  # of the Adam run, for Newton steps
_MAX_PILOT_RECORDS = 256
_ROWS_PER_CURVATURE = 20  # at the mode, the squared gradient underestimates the curvature


class Warmup:
    """The warm-up on `target`. Its attributes hold the latest estimates, also after an interrupt.

    Attributes
    ----------
    position
        That of one chain, on the devices.
    information, weight_variances
        Each latent's information about its weights, and their prior variances.
    metric
        On the host.
    joint
        The joint precision of the weights, unless they are too many.
    losses
        The loss of each step.
    """

    def __init__(self, target: Target, step_multiplier: float) -> None:
        self._target = target
        self._settings = target.settings
        self._step_multiplier = step_multiplier
        self._rng = np.random.default_rng(0)
        self._batch_order = shuffle_batches(self._rng, len(target))
        position = to_position(target.batches.initial_params)
        self.position = target.replicate_arrays(Position(*(leaf[None] for leaf in position)))
        latent_count, feature_count = position.weights.shape
        self.information = np.zeros((latent_count, feature_count, feature_count))
        self.weight_variances = np.ones((latent_count, feature_count))
        prior_std = to_position(target.batches.constants.prior_std).nonlinear
        self._prior_std = np.where(prior_std > 0, prior_std, 1)
        self.metric = Metric(Position(None, None), np.eye(latent_count))
        self.joint: JointPrecision | None = None
        self.losses = list[float]()

    def find_mode(self) -> None:
        """Move the position to the mode, and derive a diagonal metric from the gradients there.

        Sites become stale between passes, so most of the distance is covered on a few batches.
        """
        target, settings = self._target, self._settings
        batch_count = len(target)
        initial_count = min(batch_count, settings.initial_batches)
        # With a random walk, the other terms start far from their mode.
        has_walk = target.batches.model.processes.has_walk
        multiplier = settings.max_step_multiplier if has_walk else self._step_multiplier
        step_count = self._limit_steps(settings.adam_steps * multiplier)
        self._sweep_sites(range(initial_count))
        newton_steps = {int(step_count * fraction) for fraction in _NEWTON_FRACTIONS}
        squares = self._run_adam(
            initial_count, step_count, settings.adam_learning_rate, newton_steps
        )
        if batch_count > initial_count:
            self._sweep_sites(range(initial_count, batch_count))
            step_count = self._limit_steps((settings.adam_steps + batch_count) / 2)
            learning_rate = settings.adam_learning_rate / batch_count**0.5
            squares = self._run_adam(batch_count, step_count, learning_rate, {0})
        self._update_weights(batch_count, settings.newton_step_size)

        curvature = np.maximum(squares / batch_count, self._prior_std**-2)
        curvature += len(target.batches.covariates) / _ROWS_PER_CURVATURE
        self._set_roots(nonlinear=np.eye(curvature.shape[1]) / np.sqrt(curvature)[:, None])

    def adapt_metric(self) -> None:
        """Run a pilot chain, and estimate the metric from the covariance of its gradients.

        On a large table the search can end far from the mode, along a direction in which many
        parameters must move together. The pilot chain then runs on, until its traces stop drifting.
        """
        target, settings = self._target, self._settings
        *early_windows, step_count = [
            self._limit_steps(
                window * self._step_multiplier, window / sum(settings.adaptation_windows)
            )
            for window in settings.adaptation_windows
        ]
        self._converge_sites(self.position)
        self._set_anchor(self.position)
        for window in early_windows:
            self._run_pilot(window)
        # The mode overfits a small study, so the weights' priors are learned at a draw.
        self._update_weights(len(target), newton_step_size=0)
        positions = self._run_pilot(step_count)
        while 2 * step_count <= settings.max_steps / 4 and self._is_drifting(positions):
            step_count *= 2
            self._update_weights(len(target), newton_step_size=0)
            self._set_anchor(self.position)
            positions = self._run_pilot(step_count)

        anchor = target.replicate_arrays(Position(*(x.mean(0, keepdims=True) for x in positions)))
        if is_joint_precision_feasible(target):
            self.joint = JointPrecision(target, self.metric.roots.weights, self.weight_variances)
        self._converge_sites(anchor)
        self._set_anchor(anchor)

    def _run_pilot(self, step_count: int) -> Position:
        """Take `step_count` steps, update the metric, and return evenly spaced positions."""
        target = self._target
        keys = target.replicate_arrays(jax.random.split(jax.random.key(len(self.losses)), 1))
        metric = target.replicate_arrays(self.metric)
        state = target.replicate_arrays(langevin.init(self.position))
        stride = -(-step_count // _MAX_PILOT_RECORDS)
        records = []
        for step, batch_index in enumerate(islice(self._batch_order, step_count)):
            state, info = target.step_chains(keys, state, metric, target.sites, batch_index)
            self.position = state.position
            self.losses.append(fetch_finite(info.loss).item())
            if step % stride == 0:
                records.append(fetch_finite((info.gradient, state.position)))
        gradients, positions = jax.tree.map(lambda *leaves: np.concatenate(leaves), *records)
        self._whiten_gradients(gradients)
        return positions

    def _is_drifting(self, positions: Position) -> bool:
        """Return whether the two halves of a trace at `positions` hardly overlap."""
        if len(self._target) <= self._settings.initial_batches:
            return False
        traces = Tracer(self._target.batches).compute_traces(positions)
        r_hat = summarize_traces(np.stack(list(traces.values()), -1)[None]).r_hat
        is_drifting = bool((r_hat > self._settings.drift_r_hat).any())
        return bool(broadcast_scalar(is_drifting, self._target.mesh))

    def _set_anchor(self, position: Position) -> None:
        """Set the control variates at `position`, and in the same pass any joint precision."""
        target, joint = self._target, self.joint

        def evaluate_batch(batch_index: int) -> tuple[Position, Any]:
            evaluation = target.evaluate_batch(position, batch_index)
            information = joint.average_information(batch_index, [evaluation]) if joint else None
            return jax.tree.map(np.copy, fetch_finite(evaluation.likelihood_gradient)), information

        gradients = list[Position]()
        sampled_information: Any = np.zeros(1)
        for gradient, information in target.map_tasks(evaluate_batch, range(len(target))):
            gradients.append(gradient)
            if joint and len(gradients) > self._settings.conditioning_batches:
                joint.unsampled_information += information
            elif joint:
                sampled_information = sampled_information + information
        target.set_anchor(gradients)
        if joint:
            mixing = joint.compute_covariance_root(sampled_information)
            self.metric = self.metric._replace(mixing=mixing)

    def _converge_sites(self, position: Position) -> None:
        """Sweep all minibatches' sites until the weights' gradient at `position` stops changing.

        On a large table a chain revisits few minibatches, so an error in their sites would stay.
        In posterior standard deviations, that error grows with the square root of the rows.
        """
        target = self._target

        def sweep_batch(batch_index: int) -> np.ndarray:
            return fetch_finite(
                target.sweep_batch(position, batch_index).likelihood_gradient.weights
            )

        previous_gradient: Any = np.inf
        for _ in range(self._settings.max_site_sweeps if target.batches.has_intervals else 0):
            total = sum(target.map_tasks(sweep_batch, range(len(target))), np.zeros(1))
            gradient = np.vecmat(total, self.metric.roots.weights)
            if abs(gradient - previous_gradient).max() < self._settings.site_tolerance:
                break
            previous_gradient = gradient

    def _limit_steps(self, step_count: float, fraction: float = 1) -> int:
        """Return `step_count`, but at most `fraction` of a quarter of the step limit."""
        return int(min(step_count, max(self._settings.max_steps / 4, 32) * fraction))

    def _set_roots(self, **roots: np.ndarray) -> None:
        self.metric = self.metric._replace(roots=self.metric.roots._replace(**roots))

    def _sweep_sites(self, batch_indices: range) -> None:
        """Update the sites of these minibatches twice, if any cell is an interval."""

        def sweep_twice(batch_index: int) -> None:
            for _ in range(2):
                fetch_finite(self._target.sweep_batch(self.position, batch_index).sweep.loss)

        if self._target.batches.has_intervals:
            list(self._target.map_tasks(sweep_twice, batch_indices))

    def _run_adam(
        self, batch_count: int, step_count: int, learning_rate: float, newton_steps: set[int]
    ) -> np.ndarray:
        """Maximize the log posterior of the first `batch_count` minibatches by Adam.

        Return the mean squared gradient of the nonlinear parameters.
        """
        target, settings = self._target, self._settings
        rates = np.minimum(learning_rate, self._prior_std / 4), settings.weights_learning_rate
        learning_rates = target.replicate_arrays(Position(*rates))
        zeros = langevin.init(self.position).momentum
        adam_state = target.replicate_arrays(optax.ScaleByAdamState(np.int32(0), zeros, zeros))
        batch_order = islice(shuffle_batches(self._rng, batch_count), step_count)
        for step, batch_index in enumerate(batch_order):
            if step in newton_steps:
                self._update_weights(batch_count, settings.newton_step_size)
                weight_roots = target.replicate_arrays(self.metric.roots.weights)
            evaluation = target.sweep_batch(self.position, batch_index)
            decay = min(1.0, 2.2 * (1 - step / step_count))
            self.position, adam_state = _apply_adam(
                self.position,
                adam_state,
                *evaluation[:2],
                np.array([batch_count, decay], target.dtype),
                learning_rates,
                weight_roots,
            )
            self.losses.append(fetch_finite(evaluation.sweep.loss).item())
        return np.asarray(adam_state.nu.nonlinear, float)[0]

    def _update_weights(self, batch_count: int, newton_step_size: float) -> None:
        """Estimate the weights' information, prior variances and roots, and take a Newton step."""
        target = self._target

        def evaluate_batch(batch_index: int) -> tuple[np.ndarray, np.ndarray]:
            evaluation = target.sweep_batch(self.position, batch_index)
            precision = jax.tree.map(lambda leaf: np.asarray(leaf)[0], evaluation.sweep.precision)
            features = target.get_host_batch(batch_index).features
            gradient = fetch_finite(evaluation.likelihood_gradient).weights[0]
            return gradient, compute_latent_information(precision, features)

        gradient, information = np.zeros_like(self.weight_variances), 0 * self.information
        results = target.map_tasks(evaluate_batch, range(batch_count))
        for batch_gradient, batch_information in results:
            gradient += batch_gradient
            information += batch_information
        # G has rounding errors too, so the eigenvalues are clipped to be positive.
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        eigenvalues = eigenvalues.clip(1e-12 * eigenvalues[:, -1:])
        information = (eigenvectors * eigenvalues[:, None]) @ eigenvectors.mT

        batches = target.batches
        groups = batches.feature_groups
        weights = np.array(self.position.weights, float)[0]
        weak_prior_mask = batches.model.weight_prior.select_identifiable_terms(
            groups, information, batches.constants.summary.cell_counts
        )
        weak_prior_mask[:, (groups.tiers == 0).sum() :] &= batches.model.wide_priors
        variances = batches.model.weight_prior.estimate_variances(
            groups, information, weights, gradient, weak_prior_mask
        )
        precision = compute_posterior_precision(information, variances)
        roots = np.linalg.inv(np.linalg.cholesky(precision)).mT
        self.information, self.weight_variances = information, variances
        self._set_roots(weights=roots)
        target.set_weight_variances(variances)

        step = newton_step_size * np.matvec(roots, np.vecmat(gradient - weights / variances, roots))
        step_norm = np.linalg.norm(step, axis=1, keepdims=True)
        weights += step / np.maximum(step_norm / self._settings.trust_radius, 1)
        self.position = self.position._replace(weights=target.replicate_arrays(weights[None]))

    def _whiten_gradients(self, gradients: Position) -> None:
        """Update the metric, so that the pilot chain's whitened `gradients` are uncorrelated.

        Their covariance is the expected curvature. Its estimate from few steps is shrunk towards
        its diagonal. The weights are rotated to the principal axes of their gradients across
        latents, along which a chain's diagonal adaptation then works.
        """
        step_count, _, width = gradients.nonlinear.shape
        by_row = gradients.nonlinear.astype(float).swapaxes(0, 1)
        covariance = by_row.mT @ by_row / step_count
        std = np.sqrt(covariance.diagonal(axis1=1, axis2=2).clip(1e-3))
        correlation = covariance / std[:, :, None] / std[:, None]
        shrinkage = width / (width + step_count)
        shrunk = (1 - shrinkage) * correlation + shrinkage * np.eye(width)
        inverse_root = np.linalg.inv(np.linalg.cholesky(shrunk)).mT / std[:, :, None]
        self._set_roots(nonlinear=self.metric.roots.nonlinear @ inverse_root)

        by_latent = self.metric.mixing @ np.hstack(list(gradients.weights.astype(float)))
        self.metric = self.metric._replace(mixing=np.linalg.eigh(by_latent @ by_latent.T)[1])


@jit_with_fast_compile()
@use_full_precision
def _apply_adam(
    position: Position,
    adam_state: optax.OptState,
    likelihood_gradient: Position,
    prior_gradient: Position,
    scales: Float[Array, "2"],
    learning_rates: Position,
    weight_roots: Float[Array, "latents features features"],
) -> tuple[Position, optax.OptState]:
    """Take one step, in which the weights are whitened. `scales` multiply likelihood and rates."""
    batch_count, decay = scales
    gradient = optax.tree.add_scale(prior_gradient, batch_count, likelihood_gradient)
    gradient = gradient._replace(weights=jnp.vecmat(gradient.weights, weight_roots))
    direction, adam_state = _ADAM.update(gradient, adam_state)
    update = optax.tree.mul(learning_rates, direction)
    update = update._replace(weights=jnp.matvec(weight_roots, update.weights))
    return optax.tree.add_scale(position, decay, update), adam_state
