"""A way to fix the parts of the sampler's prior that it derives from the training data."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import numpy as np

from hlvae_jax.core.copula import minibatches
from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.copula.log_density import Constants
from hlvae_jax.core.copula.terms.weight_prior import WeightPrior


@contextmanager
def fix_prior(constants: Constants) -> Iterator[None]:
    """Make a fit use the knots, the cell counts and the weights' prior variances of `constants`.

    The rest of the prior depends only on the covariates of the rows that have an observed cell.
    """
    summary = constants.summary
    variances = np.asarray(constants.prior_std["weights"], float) ** 2
    with (
        mock.patch.object(transforms, "fit_transforms", return_value=summary.marginal_transforms),
        mock.patch.object(
            minibatches, "_count_informative_cells", return_value=summary.cell_counts
        ),
        mock.patch.object(WeightPrior, "estimate_variances", return_value=variances),
    ):
        yield
