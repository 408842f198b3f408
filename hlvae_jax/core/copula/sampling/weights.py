"""Draws of the mean's weights whose mean and covariance have almost no Monte Carlo error.

Let g be the log posterior's gradient with respect to the weights w, and H the posterior mean of its
negative Hessian. Stein's identity gives E[g] = 0, Cov(g) = H and Cov(w, g) = −I, for any posterior.
So with ε ~ N(0, H⁻¹),

    w' = w + H⁻¹ g + ε

has the mean and the covariance of w, and its covariance with the other parameters. But w + H⁻¹ g,
a Newton step, varies little between draws. Most of the variance is that of ε, whose draws are cheap
and can be given exactly the right moments.
"""

from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float

from hlvae_jax.core.copula.latent.design import Weights
from hlvae_jax.core.copula.sampling.chains import Draw
from hlvae_jax.core.copula.sampling.joint import JointMatrix, JointPrecision
from hlvae_jax.core.copula.sampling.position import Evaluation, Position
from hlvae_jax.core.copula.sampling.target import Target, fetch_finite


def redraw_weights(
    rng: np.random.Generator,
    target: Target,
    joint: JointPrecision,
    draws: list[Draw],
    pair_count: int,
) -> Weights:
    """Return `pair_count` antithetic pairs of w'. Pair i belongs to `draws`[i mod their number]."""
    weights = np.concatenate([draw.position.weights for draw in draws], dtype=float)
    gradients, sampled_information = _measure_gradients(target, joint, draws, weights)
    joint_root = joint.compute_covariance_root(sampled_information)
    newton_steps = (gradients @ joint_root @ joint_root.T).reshape(weights.shape)
    centers = (weights + np.matvec(joint.roots, newton_steps))[np.arange(pair_count) % len(draws)]
    noise = joint.roots @ sample_matched_noise(rng, joint_root, len(joint.roots), pair_count)
    noise = np.moveaxis(noise, -1, 0)
    return np.stack([centers + noise, centers - noise], 1).reshape(-1, *weights.shape[1:])


def sample_matched_noise(
    rng: np.random.Generator,
    joint_root: JointMatrix,
    latent_count: int,
    draw_count: int,
) -> Float[np.ndarray, "latents features draws"]:
    """Draw from N(0, `joint_root` `joint_root`ᵀ), with each latent's second moments made exact.

    A latent's standardized draws are replaced with the nearest orthogonal ones. With fewer draws
    than features, only the sum of the standardized variances is exact.
    """
    rows = joint_root.reshape(latent_count, -1, len(joint_root))
    marginal_roots = np.linalg.cholesky(rows @ rows.mT)
    noise = joint_root @ rng.standard_normal((len(joint_root), draw_count))
    standardized = np.linalg.solve(marginal_roots, noise.reshape(latent_count, -1, draw_count))
    left, _, right = np.linalg.svd(standardized, full_matrices=False)
    return marginal_roots @ left @ right * np.sqrt(max(standardized.shape[1:]))


def _measure_gradients(
    target: Target, joint: JointPrecision, draws: list[Draw], weights: Weights
) -> tuple[Float[np.ndarray, "draws weights"], JointMatrix]:
    """Return the whitened g at each of `draws`, and the first minibatches' mean information.

    g is the exact gradient at the draws' mean, plus its known linear change with the `weights`,
    plus a remainder. Only the first minibatches are evaluated at every draw, for the remainder.
    """
    sampled_count = len(draws[0].sites)
    positions = [draw.position for draw in draws]
    center = jax.tree.map(lambda *leaves: np.mean(leaves, 0), *positions)
    offsets = np.matvec(np.linalg.inv(joint.roots), weights - center.weights)
    offsets = offsets.reshape(len(draws), -1)
    device_center = target.replicate_arrays(center)

    def whiten_gradient(gradient: Position) -> np.ndarray:
        return np.vecmat(fetch_finite(gradient.weights), joint.roots).ravel()

    def evaluate_center(batch_index: int) -> np.ndarray:
        return whiten_gradient(
            target.evaluate_batch(device_center, batch_index).likelihood_gradient
        )

    center_gradients = np.array(list(target.map_tasks(evaluate_center, range(len(target)))))
    remainders = np.zeros((sampled_count, *offsets.shape))
    prior_gradients = np.zeros_like(offsets)

    def evaluate_draws(batch_index: int) -> Iterator[Evaluation]:
        for draw_index, draw in enumerate(draws):
            position, sites = target.replicate_arrays((draw.position, draw.sites[batch_index]))
            evaluation = target.evaluate_batch(position, batch_index, sites)
            yield evaluation
            remainders[batch_index, draw_index] = whiten_gradient(evaluation.likelihood_gradient)
            if batch_index == 0:
                prior_gradients[draw_index] = whiten_gradient(evaluation.prior_gradient)

    def measure_batch(batch_index: int) -> JointMatrix:
        batch_information = joint.average_information(batch_index, evaluate_draws(batch_index))
        remainders[batch_index] += offsets @ batch_information - center_gradients[batch_index]
        return batch_information

    information = np.zeros_like(joint.unsampled_information)
    for batch_information in target.map_tasks(measure_batch, range(sampled_count)):
        information += batch_information
    linear_change = offsets @ information + offsets @ joint.unsampled_information
    gradients = center_gradients.sum(0) + prior_gradients - linear_change
    return gradients + _extrapolate_sum(remainders, len(target)), information


def _extrapolate_sum(
    sample: Float[np.ndarray, "batches draws weights"], batch_count: int
) -> Float[np.ndarray, "draws weights"]:
    """Estimate the sum over all `batch_count` minibatches from a `sample` of them.

    The others' part is shrunk by the fraction of its mean square that is sampling noise. A rare
    group has few rows in the sample, and their noise would otherwise be multiplied.
    """
    sampled_count = len(sample)
    if sampled_count == batch_count:
        return sample.sum(0)
    mean = sample.mean(0)
    noise_variance = sample.var(0, ddof=1).mean(0) / sampled_count
    signal_fraction = (1 - noise_variance / ((mean**2).mean(0) + 1e-300)).clip(0)
    return sample.sum(0) + (batch_count - sampled_count) * signal_fraction * mean
