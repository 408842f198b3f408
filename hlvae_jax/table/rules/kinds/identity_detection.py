"""Detection of linear identities in a table with missing values, by stepwise regression."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from hlvae_jax.table.rules.kinds.base import (
    MAX_SAMPLE_SIZE,
    MIN_SUBJECT_COUNT,
    MIN_TRIAL_COUNT,
    RuleColumns,
)
from hlvae_jax.table.rules.kinds.identity import Identity

_MAX_TERM_COUNT = 100
_MAX_REGRESSION_ROWS = 500  # the most complete rows in which the target is observed
# The squared t statistics at which a term enters the regression, and below which it is removed.
_F_TO_ENTER = 12.0
_F_TO_REMOVE = 4.0
# Each term's unique contribution must exceed the rounding noise by this factor.
_MIN_SIGNAL_TO_NOISE = 5.0
# An identity is redundant if less than this fraction of its norm is orthogonal to earlier ones.
_MIN_ORTHOGONAL_FRACTION = 0.05


def detect_identities(
    columns: RuleColumns, names: Sequence[Any], target_names: Sequence[Any], rows: np.ndarray
) -> list[Identity]:
    """Return linearly independent identities among the columns `names`, the shortest first.

    Each of `target_names` is regressed on the other columns in the subsample `rows`. Each candidate
    is then checked on all rows.
    """
    domains = [columns.domains[name] for name in names]
    medians = np.array([domain.median for domain in domains])
    stds = np.array([domain.std for domain in domains])
    steps = np.array([domain.step for domain in domains])
    matrix = np.column_stack([columns.values[name][rows] for name in names])
    matrix = (matrix - medians) / stds
    matrix = matrix[np.argsort(np.isnan(matrix).sum(1), kind="stable")]
    # The resolution of a standardized column is its step plus that of 6 significant digits.
    resolutions = steps / stds + 1e-5 * (abs(medians) / stds + 4)

    supports = set()
    for target_index in map(names.index, target_names):
        observed_rows = np.flatnonzero(~np.isnan(matrix[:, target_index]))
        subsample = matrix[observed_rows[:_MAX_REGRESSION_ROWS]]
        term_indices = _select_terms(subsample, target_index, resolutions)
        if term_indices:
            supports.add(tuple(sorted([target_index, *term_indices])))

    rules = []
    basis = np.empty((0, len(names)))  # orthonormal rows, by Gram-Schmidt
    for support in sorted(supports, key=lambda indices: (len(indices), indices)):
        rule = _fit_identity(columns, [names[index] for index in support], target_names)
        if rule is None:
            continue
        vector = np.array([rule.coefficients.get(name, 0) for name in names]) * stds
        orthogonal_part = vector - basis @ vector @ basis
        orthogonal_norm = np.linalg.norm(orthogonal_part)
        if orthogonal_norm > _MIN_ORTHOGONAL_FRACTION * np.linalg.norm(vector):
            rules.append(rule)
            basis = np.vstack([basis, orthogonal_part / orthogonal_norm])
    return rules


def _select_terms(
    matrix: np.ndarray, target_index: int, resolutions: np.ndarray
) -> list[int] | None:
    """Return the columns of `matrix` that determine the target up to rounding error, or None.

    This is forward selection with backward elimination. Each regression uses the rows in which all
    its terms are observed, and a removed term never enters again.
    """
    observed_mask = ~np.isnan(matrix)
    centered = np.where(observed_mask, matrix, 0).astype(np.float32)
    means = (centered.sum(0) / observed_mask.sum(0).clip(1)).astype(np.float32)
    centered -= observed_mask * means
    squares = centered**2

    terms: list[int] = []
    excluded_indices = [target_index]
    while len(terms) <= _MAX_TERM_COUNT:
        row_mask = observed_mask[:, terms].all(1)
        row_count = row_mask.sum()
        if row_count - len(terms) < MIN_TRIAL_COUNT / 2:
            return None
        slopes, residuals, partial_stds = _fit_regression(
            matrix[:, terms][row_mask], matrix[row_mask, target_index]
        )
        noise_std = np.sqrt(np.mean(residuals**2)) + 1e-7
        signal_to_noise = abs(slopes) * partial_stds / noise_std
        if terms and row_count * signal_to_noise.min() ** 2 < _F_TO_REMOVE:
            del terms[signal_to_noise.argmin()]
            continue

        # Rounding causes an error of at most half the resolution. The factor 0.6 adds a margin.
        max_error = 0.6 * (resolutions[target_index] + abs(slopes) @ resolutions[terms])
        is_exact = abs(residuals).max() <= max_error
        if terms and is_exact and signal_to_noise.min() >= _MIN_SIGNAL_TO_NOISE:
            return terms

        scaled_residuals = np.zeros(len(matrix), np.float32)
        scaled_residuals[row_mask] = residuals / noise_std
        square_sums = row_mask.astype(np.float32) @ squares + 1e-9
        score_statistics = (scaled_residuals @ centered) ** 2 / square_sums
        score_statistics[excluded_indices] = 0
        if score_statistics.max() < _F_TO_ENTER:
            return None
        best_index = int(score_statistics.argmax())
        terms.append(best_index)
        excluded_indices.append(best_index)
    return None


def _fit_regression(
    regressors: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Regress `target` on `regressors` by least squares, with an intercept.

    Return the slopes, the residuals, and each regressor's standard deviation given the others.
    """
    regressors = regressors - regressors.mean(0)
    target = target - target.mean()
    row_count, regressor_count = regressors.shape
    covariance = regressors.T @ regressors / row_count
    precision = np.linalg.inv(covariance + 1e-12 * np.eye(regressor_count))
    slopes = precision @ (regressors.T @ target) / row_count
    return slopes, target - regressors @ slopes, abs(precision.diagonal()) ** -0.5


def _fit_identity(
    columns: RuleColumns, names: list[Any], target_names: Sequence[Any]
) -> Identity | None:
    """Return the identity of the columns `names` with the simplest coefficients that fit, or None.

    Coefficients fit if their root mean squared error is within 2% of that of least squares, and no
    row violates the identity.
    """
    matrix = np.column_stack([columns.values[name] for name in names])
    rows = np.flatnonzero(~np.isnan(matrix).any(1))
    rows = rows[:: len(rows) // MAX_SAMPLE_SIZE + 1]
    matrix = matrix[rows]
    if not _has_enough_variation(matrix, columns.subject[rows]):
        return None

    stds = np.array([columns.domains[name].std for name in names])
    target_indices = [index for index, name in enumerate(names) if name in target_names]
    left_index = _select_left_side(matrix, stds, target_indices)
    term_indices = [index for index in range(len(names)) if index != left_index]
    left_values = matrix[:, left_index]
    term_values = matrix[:, term_indices]
    scaled_slopes, _, _ = _fit_regression(term_values / stds[term_indices], left_values)
    slopes = scaled_slopes / stds[term_indices]
    max_rmse = 1.02 * np.std(left_values - term_values @ slopes) + 1e-9 * stds[left_index]

    for coefficients in _iterate_rounded_slopes(slopes):
        if not all(coefficients):
            continue
        residuals = left_values - term_values @ coefficients
        intercepts = [_round_significant(residuals.mean(), digits) for digits in (2, 4, 12)]
        for intercept in (0, *intercepts):
            if np.sqrt(np.mean((residuals - intercept) ** 2)) <= max_rmse:
                terms = [
                    [names[index], coefficient]
                    for index, coefficient in zip(term_indices, coefficients, strict=True)
                ]
                rule = _verify_identity(columns, Identity(names[left_index], terms, intercept))
                if rule is not None:
                    return rule
    return None


def _has_enough_variation(matrix: np.ndarray, subject: np.ndarray) -> bool:
    """Return whether `matrix` has enough distinct rows, and each column often leaves its mode."""
    distinct_rows = np.unique(np.c_[subject, matrix], axis=0)[:, 1:]
    row_count, column_count = distinct_rows.shape
    max_mode_count = max(np.unique_counts(column).counts.max() for column in distinct_rows.T)
    has_enough_rows = row_count - column_count >= MIN_TRIAL_COUNT / 2
    return has_enough_rows and row_count - max_mode_count >= MIN_SUBJECT_COUNT


def _select_left_side(matrix: np.ndarray, stds: np.ndarray, target_indices: list[int]) -> int:
    """Return the one of `target_indices` to put on the left side of the identity.

    A total is preferred, which is the only column with its sign. Otherwise it is the last column,
    because computed columns usually follow their inputs.
    """
    slopes, _, _ = _fit_regression(matrix[:, :-1] / stds[:-1], matrix[:, -1])
    signs = np.sign(np.r_[slopes, -1])
    total_indices = [index for index in target_indices if (signs == signs[index]).sum() == 1]
    return max(total_indices or target_indices)


def _iterate_rounded_slopes(slopes: np.ndarray) -> Iterator[list[float]]:
    """Yield `slopes` as simple fractions, and then with more and more significant digits."""
    max_denominator = max(len(slopes) + 1, 12)  # covers a mean of all terms, and months in a year
    yield [float(Fraction(slope).limit_denominator(max_denominator)) for slope in slopes]
    for digits in (2, 3, 4, 5, 12):
        yield [_round_significant(slope, digits) for slope in slopes]


def _round_significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _verify_identity(columns: RuleColumns, rule: Identity) -> Identity | None:
    """Return `rule` with its tolerance and evidence, or None if a row of `columns` violates it."""
    violations = rule.find_violations(columns)
    if np.nansum(violations):
        return None
    reason = f"held in {(violations == 0).sum():,} rows"
    return replace(rule.estimate_parameters(columns), reason=reason)
