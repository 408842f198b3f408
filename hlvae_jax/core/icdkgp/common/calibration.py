"""The scale and the degrees of freedom of the predictive Student t, from held-out predictions."""

import numpy as np
from jaxtyping import PyTree
from scipy import special

from hlvae_jax.core.icdkgp.common.conditioning import MixtureComponents

_DEGREES_OF_FREEDOM = 2.5, 3.0, 4.0, 6.0, 10.0, 30.0, 150.0  # the last is practically normal
_EM_ITERATIONS = 20
_PRIOR_ROW_COUNT = 50  # pseudo-observations at factor 1, which stabilize a small sample

UNCALIBRATED = {"factor": np.array(1.0), "freedom": np.array(_DEGREES_OF_FREEDOM[-1])}


def fit_calibration(components: MixtureComponents, true_values: np.ndarray) -> PyTree:
    """Return the variance factor and the degrees of freedom that fit `true_values` best.

    EM finds the factor for each candidate of the degrees of freedom.
    """
    row_count = len(true_values)
    squared_scores = (true_values - components.mean).astype(float) ** 2 / components.variance
    log_prefactor = components.log_weight - np.log(components.variance) / 2

    def fit_factor(freedom: float) -> tuple[float, float, float]:
        exponent = (freedom + 1) / 2

        def compute_log_joint(factor: float) -> np.ndarray:
            return log_prefactor - exponent * np.log1p(squared_scores / (factor * freedom))

        factor = 1.0
        for _ in range(_EM_ITERATIONS):
            responsibilities = special.softmax(compute_log_joint(factor), axis=1)
            weights = responsibilities * 2 * exponent / (freedom + squared_scores / factor)
            weighted_sum = (weights * squared_scores).sum()
            factor = (weighted_sum + _PRIOR_ROW_COUNT) / (row_count + _PRIOR_ROW_COUNT)
        log_normalizer = (
            special.gammaln(exponent) - special.gammaln(freedom / 2) - np.log(factor * freedom) / 2
        )
        log_likelihood = special.logsumexp(compute_log_joint(factor), axis=1).sum()
        return log_likelihood + row_count * log_normalizer, freedom, factor

    _, freedom, factor = max(map(fit_factor, _DEGREES_OF_FREEDOM))
    return {"factor": np.array(factor), "freedom": np.array(freedom)}
