"""The population terms as a Bayesian linear model, f(x) = Φ(x) R v with v ~ N(0, I).

A continuous factor is interpolated linearly between knots, at which its covariance R Rᵀ is exact,
and is constant beyond the outer knots. Categorical and rank-one factors are exact. Φ is the same
for all latents, so their means cost one matrix product. A user-defined factor may have any shape,
so it uses the Nyström approximation at the knots, whose features differ by latent.

`knot_selection` chooses the knots on the host, and `expansion` computes Φ and R v.
"""

from hlvae_jax.core.gp.basis.expansion import (
    compute_factor_features,
    compute_features,
    compute_row_kronecker,
    compute_shared_features,
    compute_term_slices,
    group_terms,
    unwhiten_weights,
)
from hlvae_jax.core.gp.basis.knot_selection import (
    Knots,
    compute_gram,
    compute_knots,
    count_features,
    uses_nystrom_features,
    warn_if_coarse,
)

__all__ = [
    "Knots",
    "compute_factor_features",
    "compute_features",
    "compute_gram",
    "compute_knots",
    "compute_row_kronecker",
    "compute_shared_features",
    "compute_term_slices",
    "count_features",
    "group_terms",
    "unwhiten_weights",
    "uses_nystrom_features",
    "warn_if_coarse",
]
