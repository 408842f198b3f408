"""A column's normal scores under a declared family of distributions, fitted to its values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # its submodules load on first use
from scipy import special

_MAX_FIT_VALUES = 4000
_MIN_PROBABILITY = 1e-300


def compute_normal_scores(
    family: str,
    values: np.ndarray,
    points: np.ndarray,
    atoms: tuple[float, ...],
    upper_bound: float,
) -> np.ndarray:
    """Return Φ⁻¹(F(points)), where F is the distribution of `family` that fits sorted `values`.

    Each of `atoms`, which are 0 or `upper_bound`, keeps its observed probability, unless
    the family is discrete and gives it one.
    """
    if family in ("poisson", "negative_binomial", "beta_binomial"):
        atoms = ()
    lower_mass = np.mean(values == 0) if 0 in atoms else 0.0
    upper_mass = np.mean(values == upper_bound) if upper_bound in atoms else 0.0
    interior_values = values[~np.isin(values, atoms)]
    if len(interior_values) < 2 or interior_values[0] == interior_values[-1]:
        return points  # constant values do not determine a distribution
    distribution = _FIT_FN_BY_FAMILY[family](interior_values, upper_bound)
    interior_mass = 1 - lower_mass - upper_mass
    cdf = lower_mass + interior_mass * distribution.cdf(points)
    survival = upper_mass + interior_mass * distribution.sf(points)
    # The smaller tail probability has the better relative precision.
    tail_scores = special.ndtri(np.minimum(cdf, survival).clip(_MIN_PROBABILITY))
    return np.where(cdf < survival, tail_scores, -tail_scores)


def _fit_student_t(values: np.ndarray, _: float) -> Any:
    stride = -(-len(values) // _MAX_FIT_VALUES)
    return scipy.stats.t(*scipy.stats.t.fit(values[stride // 2 :: stride]))


def _fit_negative_binomial(values: np.ndarray, minimum: int = 0) -> Any:
    mean = values.mean() - minimum
    success_probability = min(mean / values.var(), 1 - 1e-6)
    size = mean * success_probability / (1 - success_probability)
    return scipy.stats.nbinom(size, success_probability, loc=minimum)


def _fit_beta(values: np.ndarray, _: float) -> Any:
    mean = values.mean()
    concentration = mean * (1 - mean) / values.var() - 1
    return scipy.stats.beta(mean * concentration, (1 - mean) * concentration)


def _fit_beta_binomial(values: np.ndarray, trial_count: float) -> Any:
    mean = values.mean() / trial_count
    dispersion = values.var() / (trial_count * mean * (1 - mean))
    correlation = np.clip((dispersion - 1) / max(trial_count - 1, 1), 1e-6, 1 - 1e-6)
    concentration = 1 / correlation - 1
    return scipy.stats.betabinom(int(trial_count), mean * concentration, (1 - mean) * concentration)


# Each function takes the values and the upper bound. SciPy's `fit` maximizes the likelihood, and
# the other fits use the method of moments.
_FIT_FN_BY_FAMILY: dict[str, Callable[[np.ndarray, float], Any]] = {
    "student_t": _fit_student_t,
    "gamma": lambda values, _: scipy.stats.gamma(*scipy.stats.gamma.fit(values, floc=0)),
    "lognormal": lambda values, _: scipy.stats.lognorm(*scipy.stats.lognorm.fit(values, floc=0)),
    "poisson": lambda values, _: scipy.stats.poisson(values.mean()),
    "negative_binomial": lambda values, _: _fit_negative_binomial(values),
    "hurdle_negative_binomial": lambda values, _: _fit_negative_binomial(values, minimum=1),
    "beta": _fit_beta,
    "beta_binomial": _fit_beta_binomial,
}
