"""Conditioning of one latent's subject terms on Gaussian sites.

With K the subject terms plus noise, S = diag(√λ) and B = I + S K S, the gain is J = K S B⁻¹ S.
Short blocks use the dense algorithm of `conditioning`; long blocks use the linear-time algorithm of
`state_space` if the kernel has a state-space form.
"""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.data.batch import MAX_SHORT_SUBJECT_LENGTH
from hlvae_jax.core.gp import state_space
from hlvae_jax.core.gp.conditioning import condition_on_sites
from hlvae_jax.core.gp.prior import Prior, PriorParams
from hlvae_jax.core.gp.state_space import ColumnVectors


class SubjectProcess(NamedTuple):
    """The Gaussian process N(0, K) of one latent's subject terms and noise, at a block's rows."""

    prior: Prior
    params: PriorParams
    covariates: Float[Array, "slots q"]
    subject: Int[Array, " slots"]

    def smooth_residuals(
        self, sqrt_precision: Array, residuals: ColumnVectors
    ) -> tuple[ColumnVectors, Array, Array]:
        """Return J `residuals`, each row's posterior variance and log|B|, given the sites' √λ."""
        if self._uses_state_space:
            model = state_space.build_model(*self)
            return state_space.smooth_residuals(model, sqrt_precision, residuals)
        return condition_on_sites(self._compute_covariance(), sqrt_precision**2, residuals)

    def unwhiten_noise(self, white_noise: ColumnVectors) -> ColumnVectors:
        """Transform each standard normal column of `white_noise` into a draw from N(0, K)."""
        if self._uses_state_space:
            return state_space.unwhiten_noise(state_space.build_model(*self), white_noise)
        return linalg.matmul(linalg.cholesky(self._compute_covariance()), white_noise)

    def _compute_covariance(self) -> Float[Array, "slots slots"]:
        return self.prior.compute_subject_covariance(self.params, self.covariates, self.subject)

    @property
    def _uses_state_space(self) -> bool:
        return len(self.subject) > MAX_SHORT_SUBJECT_LENGTH and state_space.has_state_space_form(
            self.prior.subject
        )
