"""Inverse-probability weights, which remove attrition bias from the examples of forecasts.

A distant visit is an example only if its subject stayed after each held-out visit before it. If
dropout depends on those visits' values, unweighted examples would represent the completers.
"""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

_MAX_FEATURES = 64
_MIN_DROPOUTS_PER_FEATURE = 10
_MAX_FIT_ROWS = 2**16
_COEFFICIENT_STD = 1.0  # of the prior of a log odds ratio per standard deviation
_INTERCEPT_STD = 10.0
_NEWTON_STEPS = 8
_HINGE_KNOT = 0.7  # in standard deviations of a latent; about a quartile
_MAX_ABS_LOG_WEIGHT = 2.5  # limits the influence of one example


def estimate_log_retention_ratios(
    subject: Int[np.ndarray, " rows"],
    time: Float[np.ndarray, " rows"],
    effects: Float[np.ndarray, "rows effects"],
    latents: Float[np.ndarray, "rows latents"],
) -> Float[np.ndarray, " rows"]:
    """Return log P(a later visit | time, effects) − log P(a later visit | these and `latents`).

    The rows are sorted by subject and time, and the first of `effects` is the constant 1. Both
    probabilities are logistic regressions. The second adds the products of effects with latents
    and their hinge functions, as many as the number of dropouts allows.
    """
    has_later_visit = np.r_[subject[1:] == subject[:-1], False]
    # A subject whose last visit is at the end of the study did not drop out.
    at_risk_mask = time < time.max()
    dropout_count = (at_risk_mask & ~has_later_visit).sum()
    # The hinges let the log odds saturate or steepen in either tail.
    hinges = [(sign * latents - _HINGE_KNOT).clip(0) for sign in (1, -1)]
    latent_features = np.hstack([latents, *hinges])
    feature_count = latent_features.shape[1]
    product_count = min(dropout_count // _MIN_DROPOUTS_PER_FEATURE, _MAX_FEATURES)
    product_count = min(product_count, effects.shape[1] * feature_count)
    if product_count == 0:
        return np.zeros(len(subject))

    effect_indices, feature_indices = np.divmod(np.arange(product_count), feature_count)
    products = effects[:, effect_indices] * latent_features[:, feature_indices]
    baseline_features = np.c_[effects[:, :_MAX_FEATURES], time]
    fit_rows = np.flatnonzero(at_risk_mask)[:: len(subject) // _MAX_FIT_ROWS + 1]

    def predict_log_retention(features: np.ndarray) -> np.ndarray:
        coefficients = _fit_logistic_regression(features[fit_rows], has_later_visit[fit_rows])
        return special.log_expit(features @ coefficients)

    full_features = np.c_[baseline_features, products]
    return predict_log_retention(baseline_features) - predict_log_retention(full_features)


def compute_example_weights(
    log_retention_ratios: Float[np.ndarray, " rows"],
    is_forecast: Bool[np.ndarray, " rows"],
    visit_index: Int[np.ndarray, " rows"],
) -> Float[np.ndarray, " rows"]:
    """Return each row's product of the retention ratios of its subject's earlier forecast rows.

    A subject's rows are consecutive, and `visit_index` numbers them from 0.
    """
    terms = log_retention_ratios * is_forecast
    earlier_sums = terms.cumsum() - terms
    log_weights = earlier_sums - earlier_sums[np.arange(len(terms)) - visit_index]
    return np.exp(log_weights.clip(-_MAX_ABS_LOG_WEIGHT, _MAX_ABS_LOG_WEIGHT), dtype=np.float32)


def _fit_logistic_regression(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the posterior mode of the coefficients. The first of `features` is the constant."""
    features = features.astype(float)
    prior_precision = np.full(features.shape[1], _COEFFICIENT_STD**-2)
    prior_precision[0] = _INTERCEPT_STD**-2
    coefficients = np.zeros(features.shape[1])
    for _ in range(_NEWTON_STEPS):
        probabilities = special.expit(features @ coefficients)
        gradient = (labels - probabilities) @ features - prior_precision * coefficients
        information = (features.T * probabilities * (1 - probabilities)) @ features
        coefficients += np.linalg.solve(information + np.diag(prior_precision), gradient)
    return coefficients
