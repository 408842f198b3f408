"""The deep-kernel GP with inducing clusters, for one outcome and many covariates.

There are two models: the paper's in `paper`, and the default in `ensemble`. Both build on `common`,
and `api` selects one of them from a `Form`.
"""

from hlvae_jax.core.icdkgp.api import Model, fit, init, loss
from hlvae_jax.core.icdkgp.common.config import PAPER, Form

__all__ = ["PAPER", "Form", "Model", "fit", "init", "loss"]
