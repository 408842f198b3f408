"""Selection of each factor's knots, and checks of the approximation error, on the host."""

import math
import warnings
from dataclasses import replace
from functools import cache
from operator import itemgetter

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.data.batch import round_up_to_power_of_2
from hlvae_jax.core.gp import kernels
from hlvae_jax.core.gp.kernels import Factor, Kernel

_MAX_FEATURES = 20_000  # Every row of a batch holds all features.
_MAX_KNOTS = 640  # The cost of a factor is cubic in its number of knots.
_MAX_RELATIVE_ERROR = 0.01  # The fraction of a factor's variance that its basis may omit.
_MAX_TRAINED_RELATIVE_ERROR = 5 * _MAX_RELATIVE_ERROR
_ERROR_SAMPLE_SIZE = 512  # This many rows suffice to measure a relative error of 1%.
_KNOTS_PER_PERIOD = 24  # With these, the interpolation error of a sine is under 1%.
_RELATIVE_JITTER = 1e-4  # As `linalg.add_jitter` adds in float32.

Knots = list[list[Array]]  # Indexed by term, then by factor.


def compute_knots(
    kernel: Kernel,
    covariates: Float[np.ndarray, "rows q"],
    knot_count: int,
    *,
    check_error: bool = True,
) -> list:
    """Return the knots of each factor of each term of `kernel`.

    A discrete factor's knots are its levels. A continuous factor has `knot_count` knots, or its
    distinct values if there are no more of those. With `check_error`, the count doubles until the
    basis omits at most 1% of the factor's variance.
    """
    kernel.check_columns(covariates.shape[1])

    @cache
    def compute_factor_knots(factor: Factor) -> np.ndarray:
        if isinstance(factor, kernels.RankOne):
            return np.zeros(1)
        if isinstance(factor, kernels.ZeroSum):
            return np.arange(factor.n_levels, dtype=np.float32)
        if isinstance(factor, kernels.Periodic):
            return np.linspace(0, factor.period, _KNOTS_PER_PERIOD + 1)
        return _select_knots_from_data(
            factor, covariates[:, factor.column], knot_count, check_error
        )

    knots = [[compute_factor_knots(factor) for factor in term] for term in kernel.terms]
    feature_count = count_features(knots)
    if feature_count > _MAX_FEATURES:
        raise ValueError(
            f"The population terms need {feature_count:,} basis functions, and the limit is "
            f"{_MAX_FEATURES:,}. Drop products of many factors, or merge rare levels."
        )
    return knots


def _select_knots_from_data(
    factor: Factor, values: np.ndarray, knot_count: int, check_error: bool
) -> np.ndarray:
    distinct_values = np.unique(values[~np.isnan(values)].astype(np.float32))
    if not len(distinct_values):
        return np.zeros(1)
    if factor.discrete:
        return distinct_values
    while knot_count < len(distinct_values):
        # The uniform component keeps the knots distinct despite ties, and puts some in the tails.
        uniform_grid = np.linspace(distinct_values[0], distinct_values[-1], knot_count)
        quantiles = np.nanquantile(values, np.linspace(0, 1, knot_count))
        knots = 0.8 * quantiles + 0.2 * uniform_grid
        if not check_error:
            return knots
        relative_error = _estimate_relative_error(factor, factor.init_factor(), knots, values)
        if relative_error <= _MAX_RELATIVE_ERROR:
            return knots
        knot_count *= 2
        if knot_count > _MAX_KNOTS:
            raise ValueError(
                f"As a population term, {factor} varies too fast: {len(knots)} knots miss "
                f"{relative_error:.0%} of its variance. Increase its length scale, or use "
                "core.Minibatch()."
            )
    return distinct_values


def warn_if_coarse(kernel: Kernel, params: PyTree, knots: Knots, covariates: np.ndarray) -> None:
    """Warn if a user-defined factor has too few knots for any latent's learned `params`."""
    for term, term_params, term_knots in zip(kernel.terms, params, knots, strict=True):
        # A latent with a negligible amplitude may learn any shape, so its error is weighted down.
        log_amplitudes = term_params["log_amplitude"]
        relative_amplitudes = np.exp(log_amplitudes - np.max(log_amplitudes))
        for factor, factor_params, factor_knots in zip(
            term, term_params["factors"], term_knots, strict=True
        ):
            if not uses_nystrom_features(factor):
                continue
            for latent_index, relative_amplitude in enumerate(relative_amplitudes):
                latent_params = jax.tree.map(itemgetter(latent_index), factor_params)
                relative_error = _estimate_relative_error(
                    factor, latent_params, np.asarray(factor_knots), covariates[:, factor.column]
                )
                if relative_error * relative_amplitude > _MAX_TRAINED_RELATIVE_ERROR:
                    warnings.warn(
                        f"After training, {len(factor_knots)} knots miss {relative_error:.0%} of "
                        f"the variance of {factor}. Fit again with a larger n_knots.",
                        stacklevel=4,
                    )
                    return


def is_builtin(factor: Factor) -> bool:
    """Return whether the class of `factor` is defined in `kernels`."""
    return type(factor).__module__ == kernels.__name__


def uses_nystrom_features(factor: Factor) -> bool:
    """Return whether `factor` is user-defined and continuous, so that it has Nyström features."""
    has_exact_basis = factor.discrete or isinstance(factor, kernels.RankOne)
    return not has_exact_basis and not is_builtin(factor)


def count_features(knots: list) -> int:
    """Return the number of basis functions: for each term, the product of its knot counts."""
    return sum(math.prod(map(len, term_knots)) for term_knots in knots)


def _estimate_relative_error(
    factor: Factor, params: PyTree, knots: np.ndarray, values: np.ndarray
) -> float:
    """Return E (f − g)² / E f² over a subsample of `values`, where g interpolates f at `knots`.

    With g = W f(knots), the numerator is tr(K_xx − 2 W K_sx + W K_ss Wᵀ).
    """
    stride = math.ceil(len(values) / _ERROR_SAMPLE_SIZE)
    subsample = np.sort(values[~np.isnan(values)])[::stride]
    sample_size = len(subsample)
    joint_gram = compute_gram(factor, params, np.r_[subsample, knots].astype(np.float32))
    total_variance = np.trace(joint_gram[:sample_size, :sample_size])
    cross_gram = joint_gram[:sample_size, sample_size:]
    knot_gram = joint_gram[sample_size:, sample_size:]

    identity = np.eye(len(knots))
    if uses_nystrom_features(factor):
        jitter = _RELATIVE_JITTER * knot_gram.diagonal().mean() * identity
        weights = cross_gram @ np.linalg.pinv(knot_gram + jitter, hermitian=True)
    else:
        weights = np.column_stack([np.interp(subsample, knots, one_hot) for one_hot in identity])
    squared_error = total_variance + (weights * (weights @ knot_gram - 2 * cross_gram)).sum()
    return float(squared_error / max(total_variance, 1e-30))


def compute_gram(factor: Factor, params: PyTree, values: np.ndarray) -> np.ndarray:
    """Return the Gram matrix of `factor` at `values`, as a float64 NumPy array.

    The column index is reset and `values` is padded, so that similar calls compile only once.
    """
    canonical_factor = factor if uses_nystrom_features(factor) else replace(factor, column=0)
    value_count = len(values)
    padded_values = np.resize(
        np.float32(values), max(round_up_to_power_of_2(value_count), 2 * _ERROR_SAMPLE_SIZE)
    )
    padded_gram = np.asarray(_compute_padded_gram(canonical_factor, params, padded_values))
    return padded_gram[:value_count, :value_count].astype(float)


@jit_with_fast_compile(static_argnums=0)
def _compute_padded_gram(factor: Factor, params: PyTree, values: Array) -> Array:
    return factor.similarity(params, values[:, None], values[None])
