"""Likelihood heads, one for each kind of column. `base.Head` states what a new head defines."""

from hlvae_jax.core.likelihoods.base import Head
from hlvae_jax.core.likelihoods.continuous import Beta, Gamma, Gaussian, LogNormal, StudentT
from hlvae_jax.core.likelihoods.counts import BetaBinomial, NegativeBinomial, Poisson
from hlvae_jax.core.likelihoods.discrete import Categorical, Discrete, Ordinal
from hlvae_jax.core.likelihoods.heterogeneous import Likelihood
from hlvae_jax.core.likelihoods.hurdle import Hurdle
from hlvae_jax.core.likelihoods.rounded import Rounded
from hlvae_jax.core.likelihoods.support import Support
from hlvae_jax.core.likelihoods.tfp import TfpHead

__all__ = [
    "Beta",
    "BetaBinomial",
    "Categorical",
    "Discrete",
    "Gamma",
    "Gaussian",
    "Head",
    "Hurdle",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Rounded",
    "StudentT",
    "Support",
    "TfpHead",
]
