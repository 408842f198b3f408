"""Inference of a column's kind and likelihood from its values, each with a reason to print."""

import re
from collections.abc import Sequence

import numpy as np
from scipy import special

from hlvae_jax.table.frames.column import Column
from hlvae_jax.table.frames.numerals import NUMBER_PATTERN, parse_number
from hlvae_jax.table.schema import kinds

# If this many values are expected beyond the minimum, observing none has a probability under 1%.
_MIN_EXPECTED_BEYOND_BOUND = 6
_MONOTONE_FRACTION = 0.95  # the net fraction of changes in one direction, in a column such as age
_MIN_NUMERIC_FRACTION = 0.9  # of the cells of a numeric column that is stored as text
_MAX_RATING_LEVELS = 11  # as in a scale from 0 to 10
_FAR_FROM_ZERO_STDS = 6  # with a larger mean, the bound at 0 has no effect
_MAX_COUNT_MEAN_STDS = 1000  # integers with a larger mean are not counts
_HURDLE_ZERO_FRACTION = 0.3
_LOGNORMAL_MARGIN = 0.3  # the mean log likelihood by which the lognormal must exceed the gamma

Visits = tuple[np.ndarray, np.ndarray]  # each row's subject index and time


def is_padded(texts: Sequence[str]) -> bool:
    """Return whether `texts` have equal lengths and leading zeros, as the codes 007 and 120 do."""
    return len(set(map(len, texts))) == 1 and any(re.fullmatch(r"0\d+", text) for text in texts)


def is_year_month(texts: Sequence[str]) -> bool:
    """Return whether `texts` such as 2020.1 and 2020.12 may be years and months, not decimals."""
    pattern = r"(19|20)\d\d\.(0?[1-9]|1[0-2])"
    if not texts or not all(re.fullmatch(pattern, text) for text in texts):
        return False
    years, months = zip(*(text.split(".") for text in texts), strict=True)
    return len(set(months)) > 1 and (len(set(years)) > 1 or max(map(len, months)) == 2)


def is_numeric_column(column: Column) -> bool:
    """Return whether `column` is meant to be numeric, even if some of its cells do not parse."""
    if column.is_numeric or not len(column.row_indices):
        return column.categories is None
    labels, label_indices = column.factorization
    texts = [str(label).strip() for label in labels]
    parsed_mask = np.array([parse_number(text) is not None for text in texts])
    if is_padded(texts) or (column.categories is not None and parsed_mask.all()):
        return False  # category codes, such as 007
    matches = list(map(NUMBER_PATTERN.fullmatch, texts))
    match_count = len(matches) - matches.count(None)  # including those with a unit, such as mg
    if match_count > max(10, len(texts) / 2):
        return True
    if column.categories is not None or not parsed_mask.any():
        return False
    unitless_mask = np.array([bool(match and not match["word"]) for match in matches])
    return bool(unitless_mask[label_indices].mean() >= _MIN_NUMERIC_FRACTION)


def infer_kind(column: Column, visits: Visits | None = None) -> tuple[kinds.Kind, str, float]:
    """Return the kind of an undeclared outcome, the reason for it, and a lower bound.

    The lower bound is 0 unless the column has a point mass at a positive minimum, and no upper
    bound. Point masses are detected only if `visits` is given.
    """
    if column.is_ordered:
        return kinds.Ordinal(), "ordered categories", 0
    if not is_numeric_column(column):
        return kinds.Categorical(), "categorical values", 0
    column, signs = column.split_censoring()
    values = column.to_numbers()
    if ((signs < 0) & (values == 0)).any():  # a cell such as "<0"
        return kinds.Real(), "has negative values", 0
    kind, reason = _infer_numeric_kind(np.sort(values), is_censored=bool(signs.any()))
    if visits is None or isinstance(kind, kinds.Categorical) or not np.ptp(values):
        return kind, reason, 0

    low, high = float(values.min()), float(values.max())
    # A column that is censored in one direction has values beyond its limit there.
    has_lower_bound = not (signs < 0).any() and _has_mass_at_minimum(
        values, column.row_indices, visits
    )
    has_upper_bound = not (signs > 0).any() and _has_mass_at_minimum(
        -values, column.row_indices, visits
    )
    if has_upper_bound:
        if not has_lower_bound:
            low = 0 if low >= 0 else 2 * low - high
        is_score = not (values % 1).any() and high - low <= kinds.MAX_SCORE
        kind = kinds.Score(low, high) if is_score else kinds.Bounded(low, high)
        return kind, "point mass at its upper bound", 0
    if has_lower_bound and low > 0 and not isinstance(kind, kinds.Bounded):
        kind = kind if isinstance(kind, kinds.Count) else kinds.Positive()
        return kind, f"point mass at its lower bound, {low:g}", low
    return kind, reason, 0


def infer_likelihood(kind: kinds.Kind, sorted_values: np.ndarray) -> tuple[str, str]:
    """Return the likelihood of a non-constant numeric column, and a reason unless it is default."""
    if isinstance(kind, kinds.Bounded):
        return kind.likelihoods[0], ""
    mean, std = sorted_values.mean(), sorted_values.std()
    if isinstance(kind, kinds.Real):
        z_scores = (sorted_values - mean) / std
        excess_kurtosis = (z_scores**4).mean() - 3
        skewness = (z_scores**3).mean()
        # Skewness alone also raises the kurtosis.
        has_heavy_tails = excess_kurtosis > 3 and excess_kurtosis > 4 * skewness**2
        return ("student_t", "heavy tails") if has_heavy_tails else ("gaussian", "")
    if sorted_values[0] > 0 and mean > _FAR_FROM_ZERO_STDS * std:
        return "gaussian", "far from 0"
    if isinstance(kind, kinds.Count):
        if (sorted_values == 0).mean() > _HURDLE_ZERO_FRACTION:
            return "hurdle_negative_binomial", "many zeros"
        return "negative_binomial", ""
    if _is_lognormal(sorted_values[sorted_values > 0]):
        return "lognormal", "very skewed"
    return "gamma", ""


def _is_lognormal(positive_values: np.ndarray) -> bool:
    """Return whether a lognormal fits `positive_values` clearly better than a gamma."""
    log_values = np.log(positive_values)
    log_ratio = np.log(positive_values.mean()) - log_values.mean()  # arithmetic to geometric mean
    if log_ratio < 1e-9:
        return False
    # A closed-form approximation to the maximum-likelihood shape.
    shape = (3 - log_ratio + np.sqrt((log_ratio - 3) ** 2 + 24 * log_ratio)) / (12 * log_ratio)
    gamma_log_likelihood = shape * (np.log(shape) - 1 - log_ratio) - special.gammaln(shape)
    lognormal_log_likelihood = -np.log(2 * np.pi * np.e * log_values.var()) / 2
    return bool(lognormal_log_likelihood > gamma_log_likelihood + _LOGNORMAL_MARGIN)


def _has_mass_at_minimum(values: np.ndarray, rows: np.ndarray, visits: Visits) -> bool:
    """Return whether the minimum is so frequent that smaller values would occur, if possible.

    The count of the next smaller value is extrapolated geometrically. A subject's consecutive
    visits at the minimum count once. The extremes of a monotone column, such as age, come from the
    start and the end of the study, and are not bounds.
    """
    counts = np.unique_counts(values).counts
    decay_ratio = min(counts[0] / counts[1], 1)
    if decay_ratio * counts[0] < _MIN_EXPECTED_BEYOND_BOUND:
        return False
    subject, time = visits[0][rows], visits[1][rows]
    order = np.lexsort((values, time, subject))
    is_minimum = values[order] == values.min()
    is_same_subject = np.diff(subject[order]) == 0
    is_run_start = is_minimum & ~np.r_[False, is_minimum[:-1] & is_same_subject]
    change_signs = np.sign(np.diff(values[order]))[is_same_subject]
    is_monotone = abs(change_signs.sum()) > _MONOTONE_FRACTION * abs(change_signs).sum()
    expected_count = decay_ratio * is_run_start.sum()
    return bool(expected_count >= _MIN_EXPECTED_BEYOND_BOUND and not is_monotone)


def _infer_numeric_kind(sorted_values: np.ndarray, *, is_censored: bool) -> tuple[kinds.Kind, str]:
    """Return the kind that the marginal distribution of `sorted_values` suggests, and why."""
    distinct_values, counts = np.unique(sorted_values, return_counts=True)
    if len(distinct_values) < 2:
        return kinds.Real(), "numeric values"
    low, high = distinct_values[0], distinct_values[-1]
    is_integer = (distinct_values == np.round(distinct_values)).all()
    if not is_censored and distinct_values.tolist() == [0, 1]:
        return kinds.Categorical(), "only 0 and 1"
    if not is_censored and is_integer and _is_rating_scale(distinct_values, counts):
        return kinds.Ordinal(), f"a scale from {low:g} to {high:g}"
    if low < 0:
        return kinds.Real(), "has negative values"
    mean, std = sorted_values.mean(), sorted_values.std()
    if is_integer and high < 2**53 and mean < _MAX_COUNT_MEAN_STDS * std:
        return kinds.Count(), "non-negative integers"
    if mean > _FAR_FROM_ZERO_STDS * std and low > 0:
        return kinds.Real(), "far from 0"
    if 0.5 < high <= 1:
        return kinds.Bounded(), "between 0 and 1"
    return kinds.Positive(), "never negative"


def _is_rating_scale(distinct_integers: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the integers are a few consecutive levels, as opposed to a small count."""
    low, high = distinct_integers[0], distinct_integers[-1]
    level_count = len(distinct_integers)
    value_count = counts.sum()
    is_consecutive = high - low + 1 == level_count
    if not is_consecutive or low > 1 or level_count > min(_MAX_RATING_LEVELS, value_count / 5):
        return False
    # A count starts at 0, and its maximum is rare.
    is_maximum_frequent = counts[-1] >= 0.03 * value_count
    return bool(is_maximum_frequent or (low != 0 and level_count <= 7))
