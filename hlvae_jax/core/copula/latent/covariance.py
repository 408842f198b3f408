"""The prior covariance of the standardized latents in one block of rows, in factored form.

    r_l(s) = e_l(s) + Σ_j A_lj ψ_j(s) f_source(j)(s)

The specific processes e_l and the shared factors f_k are independent. A factor may enter several
times, each with its own loadings A_·j and a known multiplier ψ_j, such as 1, time or the indicator
of a group. The axis "extended" runs over these j. A *slot* s is one row of the block, or padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hlvae_jax.core.backend import linalg


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Covariance:
    """The covariance of r. Its `multipliers` depend on the covariates, and on no parameter."""

    specific: Float[Array, "latents slots slots"]  # K_l, the covariance of e_l
    noise_variance: Float[Array, " latents"]  # already included in `specific`
    shared: Float[Array, "factors slots slots"]  # C_k, the covariance of f_k; positive definite
    loadings: Float[Array, "latents extended"]  # A
    multipliers: Float[Array, "extended slots"]  # ψ
    sources: tuple[int, ...] = field(metadata={"static": True})  # the factor of each j

    def extend_factors(self, factors: Array, axis: int = 0) -> Array:
        """Apply T, the map from (factors, slots) to (extended, slots), at `axis` and `axis` + 1."""
        copies = [jax.lax.slice_in_dim(factors, *run, axis=axis) for run in self._list_runs()]
        return self._apply_multipliers(jnp.concatenate(copies or [factors], axis), axis)

    def fold_factors(self, extended: Array, axis: int = 0) -> Array:
        """Apply Tᵀ, the transpose of `extend_factors`."""
        scaled = self._apply_multipliers(extended, axis)
        padded_runs = []
        offset = 0
        for start, stop in self._list_runs():
            padding = [(0, 0)] * extended.ndim
            padding[axis] = (start, len(self.shared) - stop)
            run = jax.lax.slice_in_dim(scaled, offset, offset + stop - start, axis=axis)
            padded_runs.append(jnp.pad(run, padding))
            offset += stop - start
        return reduce(jnp.add, padded_runs or [scaled])

    def compute_factor_weights(self) -> Float[Array, "latents factors slots"]:
        """Return the coefficient of each factor in each latent, summed over the factor's copies."""
        return self.fold_factors(self.loadings[:, :, None], axis=1)

    def compute_variances(self) -> Float[Array, "latents slots"]:
        """Return the variance of each latent in each slot."""
        shared_variances = self.compute_factor_weights() ** 2 * linalg.diagonal(self.shared)
        return linalg.diagonal(self.specific) + shared_variances.sum(1)

    def _apply_multipliers(self, extended: Array, axis: int) -> Array:
        return extended * jnp.expand_dims(self.multipliers, range(2, extended.ndim - axis))

    def _list_runs(self) -> list[tuple[int, int]]:
        """Return `sources` as ranges of consecutive factors. Slices are faster than a gather."""
        groups = groupby(enumerate(self.sources), lambda entry: entry[1] - entry[0])
        runs = [[source for _, source in entries] for _, entries in groups]
        return [(run[0], run[-1] + 1) for run in runs]


def sum_covariances(covariances: Sequence[Covariance]) -> Covariance:
    """Return the covariance of a sum of independent terms."""
    sources = list[int]()
    factor_count = 0
    for covariance in covariances:
        sources += [factor_count + source for source in covariance.sources]
        factor_count += len(covariance.shared)
    return Covariance(
        specific=reduce(jnp.add, [covariance.specific for covariance in covariances]),
        noise_variance=reduce(jnp.add, [covariance.noise_variance for covariance in covariances]),
        shared=jnp.concatenate([covariance.shared for covariance in covariances]),
        loadings=jnp.concatenate([covariance.loadings for covariance in covariances], axis=1),
        multipliers=jnp.concatenate([covariance.multipliers for covariance in covariances]),
        sources=tuple(sources),
    )
