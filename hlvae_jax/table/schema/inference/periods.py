"""Detection of periods that all subjects share, as lines in the spectrum of the mean trajectory.

Trends and random walks also have high power at low frequencies. So a line must exceed a background
spectrum, which is fitted around it by Whittle's likelihood on the discrete cosine transform (DCT).
A `frequency` here is a fractional DCT index k, which has k / 2 cycles over the whole time range.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import scipy  # its submodules load on first use
from jaxtyping import Float, Int

from hlvae_jax.core.data import history
from hlvae_jax.table.schema.inference.power_transform import compute_score_statistic

_MIN_DISTINCT_TIMES = 14  # two weeks of days
_MAX_BINS = 2**16  # bounds the cost of the transform
_TIME_STEP_TOLERANCE = 0.12  # the lengths of months differ by a tenth
_MIN_FREQUENCY = 2 * 1.8  # a wave with under 1.8 cycles is indistinguishable from a curved trend
_MAX_PERIODS = 4  # each period adds a term to the prior
_HARMONIC_COUNT = 3
_MIN_GAIN = 7.0  # in log likelihood, in addition to the log of the number of frequencies tested
# The log likelihood that may be lost by rounding to a calendar period, or to an integer.
_CALENDAR_TOLERANCE = 8.0
_INTEGER_TOLERANCE = 2.0
_WINDOW_RADIUS = 40  # the background is fitted to this many coefficients on each side of a line
# The candidate backgrounds are frequency ** −exponent + noise floor.
_BACKGROUND_EXPONENTS = np.array([0, 1, 2, 3, 4, 6, 9, 14])
_NOISE_FLOORS = 10 ** np.arange(-10, 1, 0.25)
_BACKGROUND_ITERATIONS = 4
_DAYS_PER_YEAR = 365.25


def find_periods(
    time: Float[np.ndarray, " rows"],
    subject: Int[np.ndarray, " rows"],
    values: Float[np.ndarray, "rows columns"],
    time_unit: float,
) -> list[float]:
    """Return the periods of any column of `values`, as multiples of `time_unit`.

    A period is rounded to a calendar period or an integer if that fits about as well.
    """
    distinct_times = np.unique(time)
    if len(distinct_times) < _MIN_DISTINCT_TIMES:
        return []
    bin_width = _compute_bin_width(distinct_times)
    time_bins = np.round((time - distinct_times[0]) / bin_width).astype(int)
    lines: list[tuple[float, float]] = []
    for column in values.T:
        observed_mask = ~np.isnan(column)
        observed_bins = time_bins[observed_mask]
        if len(np.unique(observed_bins)) >= _MIN_DISTINCT_TIMES:
            spectrum = _MeanSpectrum(observed_bins, subject[observed_mask], column[observed_mask])
            lines += spectrum.find_lines(np.log(values.shape[1]), time_unit / bin_width)

    periods: list[float] = []
    frequency_resolution = 0.5 / time_bins.max()
    for _, period in sorted(lines, reverse=True):
        if all(abs(1 / period - 1 / accepted) >= frequency_resolution for accepted in periods):
            periods.append(period)
    # A periodic kernel already includes the first harmonics of its period.
    multiples = np.outer(periods, np.arange(2, _HARMONIC_COUNT + 1))
    is_harmonic = np.isclose(multiples[..., None], periods, rtol=0.02).any((1, 2))
    fundamentals = np.array(periods)[~is_harmonic][:_MAX_PERIODS]
    return [float(f"{period * bin_width / time_unit:.6g}") for period in fundamentals]


def _compute_bin_width(distinct_times: np.ndarray) -> float:
    """Return the typical time step, widened if necessary to limit the number of bins."""
    time_steps = np.diff(distinct_times)
    median_step = np.quantile(time_steps, 0.5, method="lower")
    typical_step = time_steps[abs(time_steps / median_step - 1) < _TIME_STEP_TOLERANCE].mean()
    max_bin_count = min(_MAX_BINS, 8 * len(distinct_times))
    return max(typical_step, np.ptp(distinct_times) / max_bin_count)


class _MeanSpectrum:
    """The DCT of one column's mean in each time bin, after centering within subjects."""

    def __init__(self, time_bins: np.ndarray, subject: np.ndarray, values: np.ndarray) -> None:
        # `_bins` holds the non-empty bins, and `_bin_indices` each value's index among them.
        self._bins, _, self._bin_indices, self._counts = np.unique_all(time_bins - time_bins.min())
        self._bin_count = int(self._bins[-1]) + 1
        self._subject = subject
        self._values = values
        self._coefficients = self._compute_dct(values)
        time = np.linspace(-1, 1, self._bin_count)[self._bins][self._bin_indices]
        self._trend_basis = np.column_stack([self._compute_dct(time**degree) for degree in (2, 3)])
        self._min_power = 1e-10 * (self._coefficients**2).mean() + 1e-300  # rounding error

    def find_lines(self, penalty: float, bins_per_unit: float) -> Iterator[tuple[float, float]]:
        """Yield each line's gain in log likelihood and its period in bins, and subtract the line.

        `penalty` is added to the minimum gain, to correct for testing several columns.
        """
        for _ in range(_MAX_PERIODS):
            gain, frequency = max(self._find_peaks(), default=(0, 0))
            if gain < _MIN_GAIN + penalty + np.log(self._bin_count):
                return
            period = self._round_period(frequency, bins_per_unit)
            if self._compute_robust_gain(period) < _MIN_GAIN / 2 + np.log(self._bin_count):
                return
            yield gain, period
            basis = self._build_harmonic_basis(2 * self._bin_count / period, _HARMONIC_COUNT)
            self._coefficients -= basis @ np.linalg.lstsq(basis, self._coefficients)[0]

    def _compute_robust_gain(self, period: float) -> float:
        """Return half the larger score statistic for `period`, of the values or their differences.

        No bin adds more than 1 to the statistic. Where times are sparse or clustered, a few bins
        could otherwise produce a spurious line in the spectrum.
        """
        phase = 2 * np.pi / period * self._bins[self._bin_indices]
        columns = [self._values, phase, *_compute_harmonics(phase, _HARMONIC_COUNT)]
        centered = [history.subtract_subject_means(self._subject, column) for column in columns]
        centered_statistic = _test_harmonics(centered, self._bin_indices)

        is_same_subject = np.diff(self._subject, prepend=-1) == 0
        differences = [np.diff(column, prepend=0) * is_same_subject for column in columns]
        # A difference is assigned to the larger of its two bins, such as a common baseline.
        previous_indices = np.roll(self._bin_indices, 1)
        is_previous_larger = self._counts[previous_indices] > self._counts[self._bin_indices]
        larger_indices = np.where(is_previous_larger, previous_indices, self._bin_indices)
        return max(centered_statistic, _test_harmonics(differences, larger_indices)) / 2

    def _compute_dct(self, values: np.ndarray) -> np.ndarray:
        """Return the DCT of the detrended bin means of `values`. Empty bins are interpolated."""
        centered_values = history.subtract_subject_means(self._subject, values)
        bin_means = np.bincount(self._bin_indices, centered_values) / self._counts
        centered_bins = self._bins - self._bins.mean()
        slope = centered_bins @ bin_means / (centered_bins @ centered_bins)
        detrended = bin_means - slope * centered_bins
        return scipy.fft.dct(np.interp(np.arange(self._bin_count), self._bins, detrended))

    def _build_harmonic_basis(self, frequency: float, harmonic_count: int) -> np.ndarray:
        """Return the DCT of a cosine and a sine at each harmonic of `frequency`, as columns."""
        phase = np.pi * frequency / self._bin_count * self._bins
        waves = _compute_harmonics(phase, harmonic_count)
        return np.column_stack([self._compute_dct(wave[self._bin_indices]) for wave in waves])

    def _find_peaks(self) -> Iterator[tuple[float, float]]:
        """Yield the gain and frequency of the strongest peaks at low and at high frequencies."""
        power = self._coefficients**2
        # The phase of a wave divides its power between adjacent coefficients.
        pair_power = power[:-1] + power[1:]
        first_index = int(_MIN_FREQUENCY)
        weighted_power = pair_power * np.arange(len(pair_power))
        low_peak = weighted_power[first_index:_WINDOW_RADIUS].argmax() + first_index
        peaks = [(low_peak, 1), (low_peak, _HARMONIC_COUNT)]
        if len(pair_power) > _WINDOW_RADIUS:
            background = scipy.ndimage.median_filter(pair_power, 2 * _WINDOW_RADIUS + 1)
            relative_power = pair_power / (background + self._min_power)
            peaks.append((relative_power[_WINDOW_RADIUS:].argmax() + _WINDOW_RADIUS, 1))

        for peak, harmonic_count in peaks:
            grid = np.clip(peak + np.arange(-0.5, 1.6, 0.5), _MIN_FREQUENCY, self._bin_count)
            gains = [self._compute_gain(frequency, peak, harmonic_count) for frequency in grid]
            if max(gains) > _MIN_GAIN / 2 * harmonic_count:
                frequency = self._refine_frequency(grid[np.argmax(gains)], harmonic_count)
                if frequency > _MIN_FREQUENCY + 0.01:  # an optimum at the bound is a curved trend
                    gain = self._compute_gain(frequency, frequency, harmonic_count)
                    yield gain - _MIN_GAIN * (harmonic_count - 1), frequency

    def _refine_frequency(self, frequency: float, harmonic_count: int) -> float:
        """Return the frequency with the largest gain within 0.5 of `frequency`."""
        return scipy.optimize.fminbound(
            lambda candidate: -self._compute_gain(candidate, frequency, harmonic_count),
            max(frequency - 0.5, _MIN_FREQUENCY),
            min(frequency + 0.5, self._bin_count),
            xtol=1e-4,
        )

    def _round_period(self, frequency: float, bins_per_unit: float) -> float:
        """Return the period in bins, as a calendar period or an integer if that fits as well."""
        frequency = self._refine_frequency(frequency, _HARMONIC_COUNT)
        period = 2 * self._bin_count / frequency
        best_gain = self._compute_gain(frequency, frequency, _HARMONIC_COUNT)
        calendar_periods = (
            _DAYS_PER_YEAR * bins_per_unit,
            _DAYS_PER_YEAR,
            _DAYS_PER_YEAR / 7 * bins_per_unit,
            _DAYS_PER_YEAR / 12 * bins_per_unit,
            7 * bins_per_unit,
        )
        integer_periods = max(round(period / bins_per_unit), 1) * bins_per_unit, round(period)
        # Each candidate is a period, the harmonic of it that the line would be, and a tolerance.
        candidates = [(candidate, 1, _CALENDAR_TOLERANCE) for candidate in calendar_periods]
        candidates += [(candidate, 1, _INTEGER_TOLERANCE) for candidate in integer_periods]
        # The strongest line of a weekly pattern may be its second or third harmonic.
        for harmonic in (2, 3):
            if harmonic * period < 12:
                candidates.append((round(harmonic * period), harmonic, _INTEGER_TOLERANCE))
        for candidate, harmonic, tolerance in candidates:
            candidate_frequency = 2 * self._bin_count * harmonic / candidate
            if abs(candidate_frequency - frequency) < 1:
                gain = self._compute_gain(candidate_frequency, frequency, _HARMONIC_COUNT)
                if gain > best_gain - tolerance:
                    return candidate
        return period

    def _compute_gain(self, frequency: float, window_center: float, harmonic_count: int) -> float:
        """Return the log-likelihood gain of a line at `frequency`, around `window_center`."""
        start = max(int(window_center) - _WINDOW_RADIUS, 2)
        stop = min(int(window_center) + _WINDOW_RADIUS, self._bin_count)
        precisions, log_determinants = _build_backgrounds(start, stop)
        coefficients = self._coefficients[start:stop]

        def maximize_log_likelihood(basis: np.ndarray) -> float:
            """Alternately select the background and fit `basis` by weighted least squares."""
            residuals = coefficients
            for _ in range(_BACKGROUND_ITERATIONS):
                weighted_squares = precisions @ (residuals**2 + self._min_power)
                deviances = len(residuals) * np.log(weighted_squares) + log_determinants
                weights = np.sqrt(precisions[deviances.argmin()])
                amplitudes = np.linalg.lstsq(basis * weights[:, None], coefficients * weights)[0]
                residuals = coefficients - basis @ amplitudes
            return -deviances.min() / 2

        line_basis = np.c_[self._trend_basis, self._build_harmonic_basis(frequency, harmonic_count)]
        line_log_likelihood = maximize_log_likelihood(line_basis[start:stop])
        return line_log_likelihood - maximize_log_likelihood(self._trend_basis[start:stop])


def _compute_harmonics(phase: np.ndarray, harmonic_count: int) -> list[np.ndarray]:
    """Return cos(n · phase) and sin(n · phase) for n from 1 to `harmonic_count`."""
    waves = []
    for harmonic in range(1, harmonic_count + 1):
        waves += [np.cos(harmonic * phase), np.sin(harmonic * phase)]
    return waves


def _test_harmonics(columns: list[np.ndarray], bin_indices: np.ndarray) -> float:
    """Return the score statistic, clustered by bin, for `columns` = [values, time, *waves]."""
    values, time, *waves = columns
    detrended = values - time * (time @ values) / (time @ time + 1e-300)
    scores = np.column_stack([np.bincount(bin_indices, wave * detrended) for wave in waves])
    return compute_score_statistic(scores)


@lru_cache(4)
def _build_backgrounds(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the precisions and log determinant of each background, at indices `start:stop`."""
    power_laws = (np.arange(start, stop) / start) ** -_BACKGROUND_EXPONENTS[:, None, None]
    variances = (power_laws + _NOISE_FLOORS[:, None]).reshape(-1, stop - start)
    return 1 / variances, np.log(variances).sum(1)
