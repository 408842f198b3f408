"""Rubin's rules, for combining one analysis over multiple imputations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from hlvae_jax.core.predictive.fit_results import read_fit_results

_MAX_F_DF = 1e9  # from this denominator df on, the F distribution is replaced with its χ² limit


class _PooledFields(NamedTuple):
    estimate: Any
    standard_error: Any
    df: Any
    lower: Any
    upper: Any
    p_value: Any  # two-sided, against 0
    missing_information: Any  # the fraction of information that is lost to missing values


class Wald(NamedTuple):
    """A test that several parameters are all 0. Its statistic has an F distribution."""

    statistic: float
    df1: int
    df2: float
    p_value: float
    variance_increase: float  # the relative increase that is due to missing values


class Pooled(_PooledFields):
    """The result of `pool`. Each field is a number, or has one entry per parameter.

    `names` holds the parameters' names, or is None if they have none.
    """

    names: list[Any] | None = None
    # The estimates and covariances of each imputation, and each parameter's `df_complete`.
    _analyses: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def __repr__(self) -> str:
        if self.names is None:
            return super().__repr__()
        rows = [["", *self._fields]]
        for name, values in zip(self.names, np.transpose(self), strict=True):
            rows.append([str(name), *(f"{value:.4g}" for value in values)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths, strict=True)) for row in rows)

    def test(self, *parameters: Any) -> Wald:
        """Test that all `parameters` are 0, by the D1 statistic of Li, Raghunathan and Rubin.

        Each parameter is a name or an index. A term, such as "arm", selects all names of the form
        "arm[...]". With a finite `df_complete`, the degrees of freedom are Reiter's.
        """
        if self._analyses is None:
            raise ValueError("A test needs covariances. Pool fitted models, or pass the matrices.")
        estimates, covariances, df_complete = self._analyses
        names = self.names or list(range(estimates.shape[1]))
        indices = _find_parameter_indices(names, parameters)
        estimates = estimates[:, indices]
        imputation_count, parameter_count = estimates.shape

        # With k parameters, r = (1 + 1/m) tr(B W⁻¹) / k, and D1 = meanᵀ W⁻¹ mean / (k (1 + r)).
        mean = estimates.mean(0)
        within_precision = np.linalg.inv(covariances.mean(0)[np.ix_(indices, indices)])
        trace = (within_precision * np.cov(estimates.T)).sum()
        increase = (1 + 1 / imputation_count) * trace / parameter_count
        statistic = mean @ within_precision @ mean / parameter_count / (1 + increase)
        df = _compute_wald_df(
            parameter_count, imputation_count, increase, df_complete[indices].min()
        )
        if df < _MAX_F_DF:
            p_value = special.fdtrc(parameter_count, df, statistic)
        else:
            p_value = special.chdtrc(parameter_count, parameter_count * statistic)
        return Wald(float(statistic), parameter_count, df, float(p_value), float(increase))


def pool(
    estimates: Any,
    variances: ArrayLike | None = None,
    df_complete: ArrayLike | None = None,
    *,
    level: float = 0.95,
) -> Pooled:
    """Pool the results of one analysis of each of m completed frames.

    With W the mean variance and B the variance between the estimates, the total variance is
    T = W + (1 + 1/m) B. With λ = 1 − W / T, Rubin's degrees of freedom are ν = (m − 1) / λ².
    Barnard and Rubin add 1 / ν_obs to 1 / ν, where ν_obs = (1 − λ) ν_com (ν_com + 1) / (ν_com + 3).

    Parameters
    ----------
    estimates
        For each frame, a fitted model with `params` and `cov_params()`, as in statsmodels; or a
        pair of estimates and their variances; or with `variances`, just the estimates.
    variances
        For each frame, the squared standard errors, or the covariance matrix.
    df_complete
        ν_com, the degrees of freedom that the analysis would have with no missing values. By
        default it is a fitted model's `df_resid`, or its number of clusters minus 1, or infinite.
    level
        The confidence level of the interval.

    Returns
    -------
    `Pooled`: the estimate, its standard error, degrees of freedom, interval and p-value, and the
    fraction of missing information. For fitted models with named parameters, each is a Series.
    Its `test` method tests several parameters at once.

    Examples
    --------
    >>> pooled = hl.pool([1.0, 1.2, 1.4], [0.04, 0.04, 0.04])
    >>> round(float(pooled.estimate), 3), round(float(pooled.standard_error), 3)
    (1.2, 0.306)
    """
    check_probability("level", level)
    has_fits = variances is None
    if has_fits:
        estimates, variances, fit_df = _unpack_fits(list(estimates))
        df_complete = fit_df if df_complete is None else df_complete
    names = _get_parameter_names(estimates, variances)
    first_estimate = next(iter(estimates), None) if np.ndim(estimates) else None
    estimates = np.asarray(estimates, float)
    covariances = np.asarray(variances, float)
    has_matrices = (
        estimates.ndim == 2 and covariances.shape == estimates.shape + estimates.shape[1:]
    )
    marginal_variances = covariances.diagonal(0, 1, 2) if has_matrices else covariances
    _check_analyses(estimates, marginal_variances)
    complete_df = np.asarray(np.inf if df_complete is None else df_complete, float)
    if not (complete_df > 0).all():
        raise ValueError(f"df_complete must be above 0, or None, not {df_complete!r}.")

    fields: Any = _apply_rubins_rules(estimates, marginal_variances, complete_df, level)
    if (has_fits or has_matrices) and hasattr(first_estimate, "iloc"):
        series_class: Any = type(first_estimate)  # `core` does not import pandas
        fields = [series_class(field, names) for field in fields]
    pooled = Pooled(*fields)
    pooled.names = names
    if has_matrices:
        pooled._analyses = estimates, covariances, np.broadcast_to(complete_df, estimates.shape[1:])
    return pooled


def check_probability(name: str, value: float) -> None:
    """Raise unless the argument `name` lies strictly between 0 and 1."""
    if not 0 < value < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.9, not {value!r}.")


def _apply_rubins_rules(
    estimates: np.ndarray, variances: np.ndarray, df_complete: np.ndarray, level: float
) -> _PooledFields:
    """Evaluate the formulas of `pool` on arrays whose first axis runs over the imputations."""
    imputation_count = len(estimates)
    estimate = estimates.mean(0)
    within_variance = variances.mean(0)
    between_variance = (1 + 1 / imputation_count) * estimates.var(0, ddof=1)
    total_variance = within_variance + between_variance
    standard_error = np.sqrt(total_variance)
    between_fraction = between_variance / total_variance  # λ
    df_observed = df_complete * within_variance / total_variance / (1 + 2 / (df_complete + 1))
    inverse_df = between_fraction**2 / (imputation_count - 1) + 1 / df_observed
    with np.errstate(divide="ignore"):
        df = 1 / inverse_df
    margin = special.stdtrit(df, (1 + level) / 2) * standard_error
    return _PooledFields(
        estimate,
        standard_error,
        df,
        lower=estimate - margin,
        upper=estimate + margin,
        p_value=2 * special.stdtr(df, -abs(estimate) / standard_error),
        missing_information=between_fraction + (1 - between_fraction) * 2 / (df + 3),
    )


def _unpack_fits(fits: Sequence[Any]) -> tuple[list, list, ArrayLike | None]:
    """Return the estimates and the variances of `fits`, and their smallest df if they have one."""
    if fits and all(hasattr(fit, "cov_params") for fit in fits):
        estimates, covariances, dfs = map(list, zip(*map(read_fit_results, fits), strict=True))
        # This raises if the parameters differ, before their dfs are compared.
        _get_parameter_names(estimates, covariances)
        return estimates, covariances, np.min(dfs, axis=0)
    if not all(isinstance(fit, tuple | list) and len(fit) == 2 for fit in fits):
        raise ValueError(
            "Pass a fitted model for each draw, or a pair of its estimates and their variances."
        )
    return [fit[0] for fit in fits], [fit[1] for fit in fits], None


def _get_parameter_names(estimates: Any, variances: Any) -> list[Any] | None:
    """Return the labels of pandas inputs, which NumPy would drop, or raise if they differ."""
    name_lists = [
        list(frame.columns) for frame in (estimates, variances) if hasattr(frame, "columns")
    ]
    for results in (estimates, variances):
        if isinstance(results, list | tuple):
            name_lists += [list(result.keys()) for result in results if hasattr(result, "keys")]
    if different_names := next((names for names in name_lists if names != name_lists[0]), None):
        raise ValueError(
            f"The analyses have different parameters, {name_lists[0]} and {different_names}. "
            "Select the same ones, in the same order, from each."
        )
    return name_lists[0] if name_lists else None


def _check_analyses(estimates: np.ndarray, variances: np.ndarray) -> None:
    """Raise unless there are at least 2 imputations, with finite estimates and valid variances."""
    if estimates.shape != variances.shape:
        raise ValueError(
            f"estimates has shape {estimates.shape}, but variances has {variances.shape}. Pass "
            "one variance for each estimate, or their covariance matrix."
        )
    if not estimates.ndim or len(estimates) < 2:
        raise ValueError("Pooling needs the results of at least 2 imputations; 20 is usual.")
    is_invalid = ~np.isfinite(estimates + variances) | (variances < 0) | ~variances.any(0)
    if is_invalid.any():
        index = tuple(np.argwhere(is_invalid)[0])
        raise ValueError(
            f"Imputation {index[0]} has the estimate {estimates[index]} with variance "
            f"{variances[index]}. "
            "Both must be finite, and the variances positive: check that the analysis ran."
        )


def _find_parameter_indices(names: list[Any], parameters: Sequence[Any]) -> list[int]:
    """Return the distinct indices in `names` that `parameters` select. Each may be a list."""
    selectors = list[Any]()
    for parameter in parameters:
        selectors += parameter if isinstance(parameter, list | tuple) else [parameter]
    indices = list[int]()
    for selector in selectors:
        matches = [index for index, name in enumerate(names) if name == selector]
        if not matches:
            matches = [
                index
                for index, name in enumerate(names)
                if selector in (index, _strip_levels(name))
            ]
        if not matches:
            raise ValueError(f"{selector!r} is not among the parameters: {names}.")
        indices += [index for index in matches if index not in indices]
    if not indices:
        raise ValueError(f"Name the parameters to test, among {names}.")
    return indices


def _strip_levels(name: Any) -> str:
    """Return the term of a parameter's `name`: "arm:C(visit)" for "arm[T.drug]:C(visit)[T.2]"."""
    return ":".join(factor.partition("[")[0] for factor in str(name).split(":"))


def _compute_wald_df(
    parameter_count: int, imputation_count: int, variance_increase: float, df_complete: float
) -> float:
    """Return the denominator degrees of freedom of the D1 test.

    The formulas are those of Li, Raghunathan and Rubin, and for a finite `df_complete` that of
    Reiter, whose symbols t, a, c₁ and c₂ are used here.
    """
    t = parameter_count * (imputation_count - 1)
    variance_increase = max(variance_increase, 1e-12)
    if t <= 4:
        df = t * (1 + 1 / parameter_count) * (1 + 1 / variance_increase) ** 2 / 2
        return float(min(df, df_complete))
    a = variance_increase * t / (t - 2)
    if np.isinf(df_complete):
        return float(4 + (t - 4) * (1 + 1 / a) ** 2)
    adjusted_df = df_complete / (1 + 2 / (df_complete + 1))
    c1 = adjusted_df - 2 * (1 + a)
    c2 = adjusted_df - 4 * (1 + a)
    if c2 <= 0:  # Reiter's expansion is not valid here
        return float(adjusted_df / (1 + variance_increase))
    expansion = (
        c1 / (1 + a) ** 2 + 8 * c1 / (1 + a) / c2 + 4 / (1 + a) + 4 / c1 + 16 * c1 / c2**2 + 8 / c2
    )
    return float(4 + c2 / (1 + a**2 * expansion / (t - 4)))
