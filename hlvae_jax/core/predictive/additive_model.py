"""What the models behind `hl.HLVAE` provide beyond prediction."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from jaxtyping import Float

from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp.prior import Prior
from hlvae_jax.core.predictive.anova import MeanFunction
from hlvae_jax.core.predictive.predictor import Predictor
from hlvae_jax.core.training.steps import TrainState

LatentMoments = tuple[Float[Any, "rows latents"], Float[Any, "rows latents"]]


class AdditiveModel(Predictor):
    """A predictor whose latents have an additive Gaussian-process prior.

    Attributes
    ----------
    has_encoder
        Whether the model is a VAE, whose state holds trained networks.
    supports_marginal_means
        Whether the parameter draws of its `MeanFunction` give valid standard errors for a
        standardized mean.
    supports_covariate_imputation
        Whether its posterior has `sample_cells`, to reuse a parameter draw with other covariates.
    """

    has_encoder: ClassVar[bool] = False
    supports_marginal_means: ClassVar[bool] = False
    supports_covariate_imputation: ClassVar[bool] = False

    if TYPE_CHECKING:  # at run time, a property would become the default of a dataclass field

        @property
        def prior(self) -> Prior:
            """The additive Gaussian process."""

    def has_mean_function(self, state: TrainState) -> bool:
        """Return whether `build_mean_function` can be called."""
        return True

    def label_independent_units(self, subject: np.ndarray) -> np.ndarray:
        """Return `subject`, or if the prior has no subject terms, a distinct label for each row."""
        if self.prior.subject.terms:
            return subject
        return np.arange(len(subject), dtype=np.int32)

    @abstractmethod
    def list_latent_columns(self, state: TrainState) -> list[int | None]:
        """Return each latent's outcome column index, or None for a latent that columns share."""

    @abstractmethod
    def compute_latent_moments(self, state: TrainState, data: Dataset) -> LatentMoments:
        """Return the posterior mean and variance of the latents of each row of `data`."""

    @abstractmethod
    def build_mean_function(self, state: TrainState) -> MeanFunction:
        """Return the fitted mean as a function of the covariates."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return the description from which a saved estimator rebuilds this model."""

    def compute_fingerprint(self, state: TrainState, values: np.ndarray) -> list[Any]:
        """Return outputs of the networks and the heads at `values`, to identify their code."""
        return []
