"""The copula model: a Gaussian-copula mixed model, which is the default model for tables."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import Float

from hlvae_jax.core.backend.namespaces import AnyArray
from hlvae_jax.core.copula.convergence import LatentLabel, SamplerRun
from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.copula.predictive.base import CopulaBase
from hlvae_jax.core.copula.predictive.conditioning import LatentPosterior, Marginals
from hlvae_jax.core.copula.predictive.mean_function import CopulaMeanFunction
from hlvae_jax.core.copula.predictive.posterior import CopulaPosterior, copy_to_host
from hlvae_jax.core.copula.predictive.reference import ReferenceTerms
from hlvae_jax.core.data.batch import Batch, check_traceable
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.predictive.additive_model import LatentMoments
from hlvae_jax.core.training.steps import TrainState


@dataclass(frozen=True)
class Joint(CopulaBase):
    """The copula model, which gives every draw of `hl.HLVAE`: its prior under a linear decoder.

    Each column is a monotone function of latents z_l = Φ(x) w_l + exp(Ψ(x) v_l) (e_l + Σ_k A_lk
    f_k), where e_l and f_k have the prior's subject terms. It needs no encoder, because its
    posterior has a closed form. `fit_joint` returns its state.

    Parameters
    ----------
    likelihood
        It defines the support of each column.
    prior
        The additive Gaussian process. Its noise variance is always learned.
    scales
        For each column, the Box-Cox scale on which its marginal transform is learned. By default,
        the identity.
    wide_priors
        Whether draws use weakly informative priors for the covariates' effects on the mean and the
        scale. That adds a little to their variance, which would attenuate the coefficient of an
        imputed covariate.
    extra_terms
        Further `CovarianceTerm`s, which are added to e_l + Σ_k A_lk f_k.

    Examples
    --------
    >>> core.Joint(model.likelihood, model.prior).prior.learn_noise
    True
    """

    supports_censoring: ClassVar[bool] = True
    supports_reference_draws: ClassVar[bool] = True
    supports_marginal_means: ClassVar[bool] = True
    supports_covariate_imputation: ClassVar[bool] = True

    def condition(
        self,
        state: TrainState,
        data: Dataset | Batch,
        *,
        check: bool = True,
        reference: ReferenceTerms | None = None,
    ) -> CopulaPosterior:
        """Return the posterior given `data`. `check` has no effect.

        With `reference`, the joint draws are reference-based. `data` must then be a `Dataset`,
        whose post-event rows have the reference group's covariates.
        """
        check_traceable(data)
        if reference is not None and isinstance(data, Batch):
            raise TypeError("Reference-based draws run on the host. Pass a Dataset as `data`.")
        return CopulaPosterior(self, state, data, reference=reference)

    def restore_posterior(self, state: TrainState, latents: Marginals) -> CopulaPosterior:
        """Return the posterior whose `latents` these are."""
        return CopulaPosterior(self, state, latents=latents)

    def infer_marginals(self, state: TrainState, data: Dataset | Batch) -> Marginals:
        """Return the marginal posterior of each row's latents, as for `LatentPosterior`."""
        return LatentPosterior(self, state, data).compute_marginals()

    def list_latent_columns(self, state: TrainState) -> list[int | None]:
        """Return the index of each latent's outcome column."""
        return self.latent_column_indices.tolist()

    def compute_latent_moments(self, state: TrainState, data: Dataset) -> LatentMoments:
        """Return the posterior mean and variance of each latent without its observation noise."""
        mean, variance = LatentPosterior(self, copy_to_host(state), data).compute_signal_moments()
        return mean, variance

    def build_mean_function(self, state: TrainState) -> CopulaMeanFunction:
        """Return the fitted mean as a function of the covariates."""
        state = copy_to_host(state)
        return CopulaMeanFunction(self, state, compute_mean_knot_values(state))

    def check_convergence(self, state: TrainState) -> None:
        """Raise unless the sampler converged. If its step limit was lowered, only warn."""
        labels = [LatentLabel(column) for column in self.list_latent_columns(state)]
        if run := SamplerRun.from_state(state, labels):
            run.check_convergence()

    def to_json(self) -> dict[str, Any]:
        """Return the description from which a saved estimator rebuilds this model."""
        return {"inference": "structured", "refined": False, "joint": True}


def compute_mean_knot_values(state: TrainState) -> Float[AnyArray, "latents knots"]:
    """Return the marginal transforms' knot values at the predictive draws' mean log slopes."""
    buffers = state.buffers["joint"]
    log_slopes = state.params["joint"]["log_slopes"][buffers["used"]].mean(0, dtype=float)
    return transforms.compute_knot_values(
        transforms.MarginalTransforms(**buffers["marginal_transforms"]), log_slopes
    )
