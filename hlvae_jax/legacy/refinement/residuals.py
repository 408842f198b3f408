"""The linear prediction of a visit's missing residuals from its observed residuals.

A residual is a feature minus its expectation, standardized. With the saved factor model of their
correlation, C = U Uᵀ + diag(ψ), the prediction is the Gaussian conditional mean C_mo C_oo⁻¹ r_o,
where o and m index the observed and the missing features. It holds for every missingness pattern.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.backend.fusion import sum_unrolled

_RIDGE = 0.03  # keeps C invertible when columns are duplicates
_CG_ITERATIONS = 6  # the networks correct the error that remains
_EPSILON = 1e-9  # avoids 0 / 0 after convergence


def standardize_residuals(constants: PyTree, differences: Float[Array, "features rows"]) -> Array:
    """Soft-clip and standardize `differences` between features and their expectations."""
    limit = constants["limit"][:, None]
    std = constants["unit"][:, None]
    return limit * jnp.tanh(differences / limit) / std


def predict_missing_residuals(
    loadings: Float[Array, "features rank"],
    residuals: Float[Array, "features rows"],
    observed_indicator: Float[Array, "features rows"],
) -> Float[Array, "features rows"]:
    """Return U Uᵀ C_oo⁻¹ r_o for each row, by conjugate gradients. `loadings` is U."""
    specific_variance = 1 + _RIDGE - (loadings**2).sum(1, keepdims=True)  # ψ

    def run_iteration(_: int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        # `prediction` accumulates U Uᵀ x in place of the solution x.
        prediction, cg_residual, direction = carry
        low_rank_product = linalg.matmul(loadings, linalg.matmul(loadings.T, direction))
        squared_norm = (cg_residual**2).sum(0)
        product = observed_indicator * low_rank_product + specific_variance * direction
        step_size = squared_norm / ((direction * product).sum(0) + _EPSILON)
        cg_residual -= step_size * product
        prediction += step_size * low_rank_product
        norm_ratio = (cg_residual**2).sum(0) / (squared_norm + _EPSILON)
        return prediction, cg_residual, cg_residual + norm_ratio * direction

    right_hand_side = residuals * observed_indicator
    initial_carry = jnp.zeros_like(right_hand_side), right_hand_side, right_hand_side
    prediction, _, _ = jax.lax.fori_loop(0, _CG_ITERATIONS, run_iteration, initial_carry)
    return prediction


def compute_predictor_coverage(
    constants: PyTree, observed_indicator: Float[Array, "features rows"]
) -> Array:
    """Return the weighted fraction of each feature's most correlated features that is observed."""
    return sum_unrolled(
        weights[:, None] * observed_indicator[indices]
        for indices, weights in zip(constants["partners"], constants["strength"], strict=True)
    )
