"""The prior of the mean's weights: weakly informative where the data allow, and else learned."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from hlvae_jax.core.copula.latent.design import FeatureGroups, Precisions, Weights

_FLAT_PRECISION = 1e-4  # a stronger prior on earlier contrasts would make a later one identifiable
_INITIAL_VARIANCE, _MACKAY_ITERATIONS = 0.1, 8


@dataclass(frozen=True)
class WeightPrior:
    """Independent normal priors, whose variances the warm-up sets.

    Attributes
    ----------
    weak_variance, intercept_variance, max_learned_variance
        On a feature of variance 1, the first allows an effect of ±2 standard deviations.
    min_information
        That which a weakly informative prior needs: a standard error of half a standard deviation.
    min_cells_per_weight, min_cells_per_curve
        The informative cells that it needs for each weight, by tier, and for a covariate's leading
        curves. A shrunk curve's band would not cover the truth.
    pseudo_count, pseudo_square, main_effect_pseudo_square
        The hyperprior adds half a weight near 0 to each group, which prunes the groups that fit
        only noise. Levels and slopes are seldom 0, and a small study must stay uncertain of them.
    """

    weak_variance: float = 1.0
    intercept_variance: float = 10.0
    max_learned_variance: float = 2.0
    min_information: float = 4.0
    min_cells_per_weight: tuple[int, ...] = (2, 5, 5, 10, 20)
    min_cells_per_curve: int = 10
    pseudo_count: float = 0.5
    pseudo_square: float = 5e-5
    main_effect_pseudo_square: float = 0.01

    def select_identifiable_terms(
        self,
        groups: FeatureGroups,
        information: Precisions,
        cell_counts: Int[np.ndarray, " latents"],
    ) -> Bool[np.ndarray, "latents features"]:
        """Return a mask of the contrasts and curves that may have a weakly informative prior.

        A contrast needs enough `information` given the contrasts before it, which is the squared
        diagonal of the Cholesky factor. The latent's informative `cell_counts` must also reach the
        tier's minimum for each such weight so far. A leading curve needs only the cells.
        """
        contrast_count = len(groups.tiers)
        contrast_information = information[:, :contrast_count, :contrast_count]
        cholesky = np.linalg.cholesky(
            contrast_information + _FLAT_PRECISION * np.eye(contrast_count)
        )
        is_identified = cholesky.diagonal(axis1=1, axis2=2) ** 2 > self.min_information
        required_cells = is_identified.cumsum(1) * np.take(self.min_cells_per_weight, groups.tiers)
        contrast_mask = is_identified & (required_cells <= cell_counts[:, None])

        unpaired_counts = contrast_mask[:, groups.tiers < 3].sum(1, keepdims=True)
        weight_counts = unpaired_counts + groups.leading_curve_mask.cumsum()
        has_enough_cells = weight_counts * self.min_cells_per_curve <= cell_counts[:, None]
        return np.c_[contrast_mask, groups.leading_curve_mask & has_enough_cells]

    def estimate_variances(
        self,
        groups: FeatureGroups,
        information: Precisions,
        weights: Weights,
        likelihood_gradient: Weights,
        weak_prior_mask: np.ndarray,
    ) -> Weights:
        """Return the weights' prior variances: fixed in `weak_prior_mask`, and else learned.

        The log likelihood is taken to be quadratic, with `likelihood_gradient` at `weights` and the
        Hessian −`information`. With μ and Σ the posterior moments under the prior variances s,
        MacKay's update sets a group's variance to Σ_i μ_i² / Σ_i (1 − Σ_ii / s_i), plus
        pseudo-counts.

        μ is computed as a step from `weights`, because multiplying by a very large `information`
        and then by its inverse would lose all precision.
        """
        group_ids = np.unique(groups.group_indices)
        membership = groups.group_indices[:, None] == group_ids
        fixed_variances = np.where(weak_prior_mask, self.weak_variance, 0)
        fixed_variances[:, 0] = self.intercept_variance
        learned_mask = ~weak_prior_mask
        learned_mask[:, 0] = False
        main_effect_groups = groups.group_indices[: (groups.tiers < 2).sum()]
        is_main_effect = np.isin(group_ids, main_effect_groups)
        pseudo_squares = np.where(
            is_main_effect, self.main_effect_pseudo_square, self.pseudo_square
        )

        variances = np.maximum(fixed_variances, _INITIAL_VARIANCE)
        for _ in range(_MACKAY_ITERATIONS):
            covariance = np.linalg.inv(compute_posterior_precision(information, variances))
            mean = weights + np.matvec(covariance, likelihood_gradient - weights / variances)
            effective_counts = 1 - covariance.diagonal(axis1=1, axis2=2) / variances
            group_squares = (learned_mask * mean**2) @ membership + pseudo_squares
            group_counts = (learned_mask * effective_counts) @ membership + self.pseudo_count
            group_variances = np.minimum(group_squares / group_counts, self.max_learned_variance)
            variances = np.where(learned_mask, group_variances @ membership.T, fixed_variances)
        return variances

    def shrink_draws(
        self,
        rng: np.random.Generator,
        groups: FeatureGroups,
        information: Precisions,
        prior_variances: Weights,
        mean: Weights,
        draws: Weights,
    ) -> Weights:
        """Convert posterior `draws` under `prior_variances` to draws under smaller variances.

        The mean trajectory keeps its weakly informative prior. The added precision d acts as an
        observation of 0, so by Matheron's rule a draw w becomes w + P⁻¹ (√d ε − d w), where P is
        the new posterior precision. Consecutive draws get opposite noise ε. `mean` is the mean of
        all posterior draws.
        """
        is_trajectory = np.arange(prior_variances.shape[1]) < (groups.tiers == 0).sum()
        weak_prior_mask = (prior_variances >= self.weak_variance) & is_trajectory
        likelihood_gradient = (
            mean / prior_variances
        )  # at the posterior mean, it cancels the prior's
        learned_variances = self.estimate_variances(
            groups, information, mean, likelihood_gradient, weak_prior_mask
        )
        new_variances = np.minimum(learned_variances, prior_variances)

        noise = rng.standard_normal((len(draws) // 2, *prior_variances.shape)).repeat(2, 0)
        noise[1::2] *= -1
        added_precision = 1 / new_variances - 1 / prior_variances
        prior_gradient = noise * np.sqrt(added_precision) - added_precision * draws
        covariance = np.linalg.inv(compute_posterior_precision(information, new_variances))
        return draws + np.matvec(covariance, prior_gradient)


def compute_posterior_precision(information: Precisions, prior_variances: Weights) -> Precisions:
    """Return `information` + diag(1 / `prior_variances`) for each latent."""
    return information + np.eye(prior_variances.shape[1]) / prior_variances[:, None]
