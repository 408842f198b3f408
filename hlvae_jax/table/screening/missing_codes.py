"""The conventional missing-value codes, such as -999, and the detection of undeclared ones."""

from collections.abc import Sequence

import numpy as np

from hlvae_jax.table.frames.column import Column
from hlvae_jax.table.frames.errors import InputError, Remedy

# A time column is screened for these magnitudes only. Other columns are screened for more.
_COMMON_MAGNITUDES = [88, 97, 98, 99, 777, 888, 997, 998, 999, 7777, 8888, 9997, 9998, 9999, 99999]
_LONG_NINES = [10**digit_count - offset for digit_count in range(5, 10) for offset in (1, 2, 3)]
_VALUE_MAGNITUDES = [*_COMMON_MAGNITUDES, *_LONG_NINES, 77, 666, 999.9, 999.99, 9999.9, 9999.99]
_NEGATIVE_ONLY_CODES = [-1, -7, -8, -9, -99.9, -99.99]

TIME_CODES = [sign * magnitude for sign in (1, -1) for magnitude in _COMMON_MAGNITUDES]
_VALUE_CODES = np.array(
    [sign * magnitude for sign in (1, -1) for magnitude in _VALUE_MAGNITUDES] + _NEGATIVE_ONLY_CODES
)
_SCALE_CODES = 7, 8, 9, 97, 98, 99  # which questionnaires put just above their response scales
_CODE_DECIMALS = 3  # values are rounded to these, because 999.9 is not exact in float32

# A positive code must exceed the column's maximum by a factor. The factor is larger for 77 and 88,
# which are common real values, such as ages.
_SMALL_CODE_LIMIT = 90
_SMALL_CODE_FACTOR = 3
_LARGE_CODE_FACTOR = 1.5
_MIN_NEGATIVE_CODE_DISTANCE = 5  # below the minimum of a column with negative values
_RARE_FRACTION = 0.05

# If this many observations are expected in an interval, P(none) is under 1%.
_MIN_EXPECTED_COUNT = 6
_MIN_SCALE_DENSITY = 0.7  # the fraction of a scale's levels that occur
# Days per week and doubling doses skip integers without being codes.
_SPARSE_SCALES = ([0, 1, 2, 3, 4, 5, 7], [0, 1, 2, 4, 8], [1, 2, 4, 8])


def check_missing_codes(
    column: Column,
    numbers: np.ndarray,
    valid_values: Sequence[float],
    training_range: Sequence[float] = (),
) -> None:
    """Raise if `numbers` has a conventional code that is far from the column's other values.

    The `valid_values`, and values within `training_range` (minimum, maximum), are never codes.
    """
    rounded = np.round(numbers, _CODE_DECIMALS)
    candidate_mask = np.isin(rounded, np.setdiff1d(_VALUE_CODES, valid_values))
    regular_values = np.r_[numbers[~candidate_mask], training_range]
    if not len(regular_values):
        return
    codes, code_counts = np.unique(rounded[candidate_mask], return_counts=True)
    for code, code_count in zip(codes, code_counts, strict=True):
        is_in_range = len(training_range) and training_range[0] <= code <= training_range[1]
        if not is_in_range and _is_distant_code(code, code_count, regular_values):
            raise _build_error(column, rounded == code, code, regular_values)


def check_scale_codes(
    column: Column, numbers: np.ndarray, subject: np.ndarray, valid_values: Sequence[float]
) -> None:
    """Raise at a code such as 9 that a significantly empty interval separates from a rating scale.

    `subject` holds each row's subject index. A value counts once per subject, or once per row in a
    single series.
    """
    if not np.isin(numbers.max(), _SCALE_CODES) or (numbers % 0.5).any():
        return
    subject_value_pairs = np.unique(np.c_[column.get_subject_indices(subject), numbers], axis=0)
    values, counts = np.unique_counts(subject_value_pairs[:, 1])

    # The scale ends at its last value that is not a code, or that directly follows a scale value.
    scale_mask = ~np.isin(values, _SCALE_CODES)
    for index in range(1, len(values)):
        scale_mask[index] |= scale_mask[index - 1] and values[index] - values[index - 1] <= 1
    scale_length = len(values) - np.argmax(scale_mask[::-1])
    scale_values = values[:scale_length]
    level_count = scale_values[-1] - min(scale_values[0], 1) + 1
    if not 2 <= scale_length < len(values) or scale_length < _MIN_SCALE_DENSITY * level_count:
        return
    if values.tolist() in _SPARSE_SCALES:
        return

    # Estimate how many observations the skipped integers would have if they were on the scale. With
    # decreasing frequencies, each is at least as common as the code above it. The frequencies are
    # also unlikely to decay much faster than they do at the top of the scale.
    skipped_counts = np.floor(np.diff(values[scale_length - 1 :])) - 1
    top_count = counts[scale_length - 1]
    top_count_bound = top_count - np.sqrt(top_count)  # minus its standard error
    decay = min(top_count_bound / counts[scale_length - 2], 1)
    expected_from_top = top_count_bound * np.sum(decay ** np.arange(1, skipped_counts[0] + 1))
    expected_from_codes = (counts[scale_length:] - 1) @ skipped_counts
    codes = np.setdiff1d(values[scale_length:], valid_values)
    if len(codes) and max(expected_from_top, expected_from_codes) >= _MIN_EXPECTED_COUNT:
        raise _build_error(column, numbers == codes[-1], codes[-1], scale_values)


def _build_error(
    column: Column, code_mask: np.ndarray, code: float, regular_values: np.ndarray
) -> InputError:
    problem = (
        f"while its other values lie from {regular_values.min():g} to {regular_values.max():g}"
    )
    code_count = code_mask.sum()
    if code_count > 1:
        problem = f"and {code_count} times in all, {problem}"
    return column.build_error(code_mask.argmax(), problem, Remedy.CODE_OR_VALUE, code=code)


def _is_distant_code(code: float, code_count: int, regular_values: np.ndarray) -> bool:
    """Return whether `code` is too far from `regular_values` to be a real value."""
    minimum, maximum = regular_values.min(), regular_values.max()
    if code > 0:
        factor = _SMALL_CODE_FACTOR if code < _SMALL_CODE_LIMIT else _LARGE_CODE_FACTOR
        return code - maximum > maximum - minimum and code > factor * maximum
    if minimum >= 0:
        return code < -1 or not _is_minus_one_plausible(code_count, regular_values)
    lower_quantile, upper_quantile = np.quantile(regular_values, [0.01, 0.99])
    return minimum - code > max(upper_quantile - lower_quantile, _MIN_NEGATIVE_CODE_DISTANCE)


def _is_minus_one_plausible(minus_one_count: int, regular_values: np.ndarray) -> bool:
    """Return whether −1 can be the lowest level of a short scale, or the end of a decaying tail."""
    if (regular_values % 1).any() or regular_values.min() > 1:
        return False
    zero_count = np.sum(regular_values == 0)
    one_count = np.sum(regular_values == 1)
    max_rare_count = _RARE_FRACTION * len(regular_values)
    is_tail = minus_one_count <= zero_count <= min(one_count, max_rare_count)
    is_short_scale = regular_values.max() <= 2 and minus_one_count > 2 * max_rare_count
    return bool(is_short_scale or is_tail)
