"""The detection of times that are codes or typos, such as visit 999 or the year 2203."""

import numpy as np

from hlvae_jax.table.frames.column import Column
from hlvae_jax.table.frames.errors import Remedy
from hlvae_jax.table.screening.missing_codes import TIME_CODES

# A time's distance ratio is its distance from the previous time, divided by the range of all the
# previous times. These are the ratios above which it is an error.
_MAX_LONG_CODE_RATIO = 1.0
_MAX_SHORT_CODE_RATIO = 3.0
_MAX_TYPO_RATIO = 5.0
_MAX_SHORT_CODE = 100
# Distant times are a visit of the study's design if they exceed this fraction of the rows, or if
# this many rows have the same one.
_RARE_FRACTION = 0.05
_MIN_VISIT_ROWS = 8
_MAX_DISTANCE_YEARS = 50
_SECONDS_PER_YEAR = 365.25 * 86_400
_MIN_YEAR, _MAX_YEAR = 1800, 2100  # numeric times in this range are calendar years


def check_distant_times(
    column: Column,
    times: np.ndarray,
    accepted_range: tuple[float, float],
    attended_mask: np.ndarray | None = None,
    *,
    is_date: bool,
) -> None:
    """Raise at a time that is far from all the others, if it is probably a code or a typo.

    Parameters
    ----------
    column, times
        The complete time column, and its values as numbers or seconds.
    accepted_range
        The minimum and maximum of the times that are always valid.
    attended_mask
        For each row, whether the model conditions on it; by default, all rows. The others may be
        forecasts, so their times are errors only if they are long codes or decades away.
    is_date
        Whether `times` are dates.
    """
    max_distance = _compute_max_distance(accepted_range, is_date=is_date)
    for sign in (1, -1):  # late times, then early ones
        signed_times = sign * times
        lower_bound, upper_bound = sorted(sign * bound for bound in accepted_range)
        candidates = np.unique(signed_times[signed_times > upper_bound])
        previous_times = np.r_[upper_bound, candidates[:-1]][: len(candidates)]
        distances = candidates - previous_times
        ranges = previous_times - lower_bound
        for index in np.flatnonzero((distances > _MAX_LONG_CODE_RATIO * ranges) & (ranges > 0)):
            time = sign * candidates[index]
            distance_ratio = distances[index] / ranges[index]
            distant_mask = signed_times >= candidates[index]
            is_attended = attended_mask is None or attended_mask[distant_mask].any()
            is_rare = (
                distant_mask.mean() <= _RARE_FRACTION and (times == time).sum() < _MIN_VISIT_ROWS
            )
            is_implausible = (is_rare and is_attended) or distances[index] > max_distance
            is_typo = distance_ratio > _MAX_TYPO_RATIO and is_implausible
            is_code = time in TIME_CODES and (
                abs(time) > _MAX_SHORT_CODE
                or (distance_ratio > _MAX_SHORT_CODE_RATIO and is_attended)
            )
            if is_code or is_typo:
                raise column.build_error(
                    (signed_times == candidates[index]).argmax(),
                    f"which is beyond the other times by {distance_ratio:,.0f} times their span "
                    f"({distant_mask.sum():,} of {len(times):,} rows are at least this distant)",
                    Remedy.DISTANT_TIME,
                )


def _compute_max_distance(accepted_range: tuple[float, float], *, is_date: bool) -> float:
    """Return `_MAX_DISTANCE_YEARS` in the unit of the times, or infinity if the unit is unknown."""
    if is_date:
        return _MAX_DISTANCE_YEARS * _SECONDS_PER_YEAR
    is_year = accepted_range[0] >= _MIN_YEAR and accepted_range[1] <= _MAX_YEAR
    return _MAX_DISTANCE_YEARS if is_year else np.inf
