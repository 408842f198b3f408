"""The paper's error metrics (Appendix A), and scores of predictive distributions.

Each metric takes (rows, columns) arrays and an optional mask of the cells to score. All but
`pooled_rmse` compute each column's error and then average over the columns (Eq. 16).
"""

from collections.abc import Callable
from functools import partial

import chex
import numpy as np
from numpy.typing import ArrayLike


def rmse(truth: ArrayLike, guess: ArrayLike, scored: ArrayLike | None = None) -> float:
    """Return the root mean squared error (Eq. 11) of each column, averaged (Eq. 16).

    Parameters
    ----------
    truth, guess : (rows, columns)
        The true and the predicted values. Cells where `truth` is NaN are excluded.
    scored : (rows, columns)
        A mask of the cells to score. By default, all cells are scored.

    Returns
    -------
    The error.

    Examples
    --------
    >>> core.metrics.rmse([[0, 0]], [[1, 7]])
    4.0
    """
    errors = _compute_errors(truth, guess, scored)
    return float(np.sqrt((errors**2).mean(0)).mean())


def pooled_rmse(truth: ArrayLike, guess: ArrayLike, scored: ArrayLike | None = None) -> float:
    """Return the root mean squared error over the cells of all columns together.

    Parameters
    ----------
    truth, guess, scored
        As for `rmse`.

    Returns
    -------
    The error.

    Examples
    --------
    >>> core.metrics.pooled_rmse([[0, 0]], [[1, 7]])
    5.0
    """
    errors = _compute_errors(truth, guess, scored)
    return float(np.sqrt((errors**2).mean()))


def normalised_rmse(truth: ArrayLike, guess: ArrayLike, scored: ArrayLike | None = None) -> float:
    """Return the RMSE divided by the column's range (Eq. 13), excluding constant columns.

    Parameters
    ----------
    truth, guess, scored
        As for `rmse`.

    Returns
    -------
    The mean over the columns.

    Examples
    --------
    >>> core.metrics.normalised_rmse([[0], [10]], [[1], [9]])
    0.1
    """
    column_ranges = np.ma.masked_invalid(truth).ptp(0)
    column_rmse = np.sqrt((_compute_errors(truth, guess, scored) ** 2).mean(0))
    return float((column_rmse / column_ranges).mean())


def accuracy_error(truth: ArrayLike, guess: ArrayLike, scored: ArrayLike | None = None) -> float:
    """Return the fraction of misclassified cells (Eq. 12 and 14).

    Parameters
    ----------
    truth, guess, scored
        As for `rmse`.

    Returns
    -------
    The mean over the columns.

    Examples
    --------
    >>> core.metrics.accuracy_error([[0], [2]], [[0], [1]])
    0.5
    """
    is_misclassified = _compute_errors(truth, guess, scored) != 0
    return float(is_misclassified.mean(0).mean())


def displacement_error(
    truth: ArrayLike, guess: ArrayLike, scored: ArrayLike | None = None, *, levels: ArrayLike
) -> float:
    """Return the mean absolute difference of ordinal levels, divided by `levels` (Eq. 15).

    Parameters
    ----------
    truth, guess, scored
        As for `rmse`.
    levels
        The number of levels, as one number for all columns or one for each column.

    Returns
    -------
    The mean over the columns.

    Examples
    --------
    >>> core.metrics.displacement_error([[0], [3]], [[0], [1]], levels=4)
    0.25
    """
    mean_distances = abs(_compute_errors(truth, guess, scored)).mean(0)
    return float((mean_distances / np.asarray(levels)).mean())


def negative_log_likelihood(log_density: ArrayLike, scored: ArrayLike | None = None) -> float:
    """Return the mean of −log p(y | data) in each column, averaged over the columns.

    Parameters
    ----------
    log_density : (rows, columns)
        The result of `log_predictive`. NaN marks a cell with no true value.
    scored
        As for `rmse`.

    Returns
    -------
    The mean, in nats.

    Examples
    --------
    >>> core.metrics.negative_log_likelihood([[-1.0], [-3.0]])
    2.0
    """
    log_density = np.asarray(log_density, float)
    scored_mask = _build_scored_mask(log_density, scored)
    # A masked array's mean would drop a column that holds an impossible value.
    totals = np.where(scored_mask, log_density, 0).sum(0)
    counts = scored_mask.sum(0)
    return float(-(totals[counts > 0] / counts[counts > 0]).mean())


def by_kind(
    kinds: ArrayLike,
    truth: np.ndarray,
    guess: np.ndarray,
    scored: ArrayLike | None = None,
    log_density: np.ndarray | None = None,
    *,
    levels: ArrayLike | None = None,
    normalise: bool = True,
) -> dict[str, float]:
    """Return the paper's error metric for each kind of column that has a scored cell.

    Parameters
    ----------
    kinds
        One name per column. "categorical" and "ordinal" have specific metrics.
    truth, guess, scored
        As for `rmse`.
    log_density
        The result of `log_predictive`.
    levels
        Each column's number of levels, if any is ordinal.
    normalise
        Whether the RMSE of the other kinds is divided by the column's range.

    Returns
    -------
    A dict of "<kind>_error" and, given densities, "<kind>_nll".

    Examples
    --------
    >>> sorted(core.metrics.by_kind(["real", "count"], truth, core.predict(model, state, latents)))
    ['count_error', 'real_error']
    """
    scored_mask = _build_scored_mask(truth, scored)
    kinds = np.asarray(kinds)
    chex.assert_shape(kinds, truth.shape[1:], custom_message="Pass one kind per column.")
    error_fn_by_kind: dict[str, Callable[..., float]] = {"categorical": accuracy_error}
    if levels is not None:
        error_fn_by_kind["ordinal"] = partial(displacement_error, levels=levels)
    elif "ordinal" in kinds:
        raise ValueError("Ordinal errors need `levels`, each column's number of levels.")
    scores = {}
    for kind in dict.fromkeys(kinds[scored_mask.any(0)].tolist()):
        error_fn = error_fn_by_kind.get(kind, normalised_rmse if normalise else rmse)
        kind_mask = scored_mask & (kinds == kind)
        scores[f"{kind}_error"] = error_fn(truth, guess, kind_mask)
        if log_density is not None:
            scores[f"{kind}_nll"] = negative_log_likelihood(log_density, kind_mask)
    return scores


def crps(truth: np.ndarray, quantiles: np.ndarray) -> float:
    """Return the continuous ranked probability score, ∫ (F(x) − [y ≤ x])² dx.

    It is computed as twice the mean pinball loss of `quantiles`.

    Parameters
    ----------
    truth : (cells,)
        The true values y.
    quantiles : (cells, n)
        The quantiles of each predictive distribution F, at the probabilities (i + ½) / n.

    Returns
    -------
    The mean over the cells. Lower is better.

    Examples
    --------
    >>> core.metrics.crps(np.array([1.0]), np.array([[0.0, 2.0]]))
    0.5
    """
    quantile_count = quantiles.shape[-1]
    probabilities = (np.arange(quantile_count) + 0.5) / quantile_count
    errors = truth[:, None] - quantiles
    pinball_losses = errors * np.where(errors < 0, probabilities - 1, probabilities)
    return float(2 * pinball_losses.mean())


def coverage(truth: np.ndarray, quantiles: np.ndarray, level: float = 0.9) -> float:
    """Return the fraction of `truth` that lies within the central predictive intervals.

    It is the probability that the randomised probability integral transform (PIT) lies within them,
    so a count or a point mass on an interval's bound is partly covered.

    Parameters
    ----------
    truth, quantiles
        As for `crps`.
    level
        The nominal coverage of the intervals.

    Returns
    -------
    A fraction from 0 to 1.

    Examples
    --------
    >>> core.metrics.coverage(np.array([0.5, 9.0]), np.tile(np.linspace(0, 1, 100), (2, 1)))
    0.5
    """
    is_tied = np.isclose(quantiles, truth[:, None], rtol=1e-6, atol=0)
    lower_counts = ((quantiles < truth[:, None]) & ~is_tied).sum(1)
    upper_counts = lower_counts + is_tied.sum(1)
    # Each cell's PIT is uniform between these bounds.
    pit_bounds = np.array([lower_counts - 0.5, upper_counts + 0.5]) / quantiles.shape[-1]
    covered_widths = np.diff(pit_bounds.clip((1 - level) / 2, (1 + level) / 2), axis=0)
    total_widths = np.diff(pit_bounds.clip(0, 1), axis=0)
    return float((covered_widths / total_widths).mean())


def _build_scored_mask(truth: np.ndarray, scored: ArrayLike | None) -> np.ndarray:
    """Return the cells of `scored` where `truth` is not NaN, or raise if there is none."""
    scored_mask = np.ones(truth.shape, bool) if scored is None else np.asarray(scored, bool)
    chex.assert_rank(truth, 2)
    chex.assert_equal_shape([truth, scored_mask])
    scored_mask = scored_mask & ~np.isnan(truth)
    if not scored_mask.any():
        raise ValueError("There is nothing to score: no selected cell has a true value.")
    return scored_mask


def _compute_errors(
    truth: ArrayLike, guess: ArrayLike, scored: ArrayLike | None
) -> np.ma.MaskedArray:
    """Return `guess` − `truth`, masked outside the scored cells."""
    truth, guess = np.asarray(truth, float), np.asarray(guess, float)
    chex.assert_equal_shape([truth, guess])
    scored_mask = _build_scored_mask(truth, scored)
    if (invalid_indices := np.argwhere(scored_mask & ~np.isfinite(guess))).size:
        row, column = invalid_indices[0]
        raise ValueError(
            f"The prediction `guess` in row {row}, column {column} is {guess[row, column]}. "
            "Impute it, or exclude it from `scored`."
        )
    return np.ma.masked_array(guess - truth, ~scored_mask)
