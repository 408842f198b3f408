"""The estimates, covariance and degrees of freedom of a fitted statsmodels model.

Results are read by their attributes, so that statsmodels is not a dependency.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class FitResults(NamedTuple):
    """The results of one analysis. `estimates` is a Series if the model had named columns."""

    estimates: Any
    covariance: Any
    df_complete: ArrayLike  # one for all parameters, or one for each


def read_fit_results(fit: Any) -> FitResults:
    """Return the results of `fit`, with the estimates and the names that its summary prints."""
    estimates, covariance = fit.params, fit.cov_params()
    model = getattr(fit, "model", None)
    if np.ndim(estimates) == 2:  # several equations, which the covariance lists in turn
        if hasattr(estimates, "unstack"):
            estimates = estimates.unstack().set_axis(covariance.index)
        else:
            estimates = estimates.T.ravel()
    elif isinstance(estimates, np.ndarray) and hasattr(model, "data"):
        estimates = fit.model.data.wrap_output(estimates, "columns")
    if not hasattr(fit, "cov_re"):
        return FitResults(estimates, covariance, _compute_df(fit))

    # MixedLM's `params` holds each variance component as a ratio to the residual variance.
    scales = np.where(np.arange(len(estimates)) < fit.k_fe, 1, fit.scale)
    return FitResults(
        estimates * scales, covariance * np.outer(scales, scales), _compute_mixed_model_df(fit)
    )


def _compute_df(fit: Any) -> float:
    """Return K − 1 if the covariance of `fit` is estimated from K clusters, or else `df_resid`."""
    if hasattr(fit, "df_resid_inference"):  # cov_type="cluster", and the panel estimators
        return fit.df_resid_inference
    if hasattr(fit, "cov_robust"):  # GEE
        return fit.model.num_group - 1
    if getattr(fit, "groups", None) is not None:  # PHReg
        return len(np.unique(fit.groups)) - 1
    return getattr(fit, "df_resid", np.inf)


def _compute_mixed_model_df(fit: Any) -> ArrayLike:
    """Return K − 1 for the between-group parameters of K groups, and `df_resid` for the others.

    The former are the variance components, and each fixed effect whose column lies in the span of
    the random effects' columns within every group: `arm`, or with a random slope, `arm:time`.
    """
    model = fit.model
    if model.n_groups == 1 or not model.k_re:
        return fit.df_resid
    between_mask = np.ones(len(fit.params), bool)
    tolerance = 1e-8 * abs(model.exog).max(axis=0)
    for fixed_design, random_design in zip(model.exog_li, model.exog_re_li, strict=True):
        projection = random_design @ np.linalg.lstsq(random_design, fixed_design)[0]
        between_mask[: fit.k_fe] &= (abs(fixed_design - projection) <= tolerance).all(axis=0)
    return np.where(between_mask, model.n_groups - 1, fit.df_resid)
