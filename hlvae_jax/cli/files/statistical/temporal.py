"""Dates and durations in SPSS, Stata and SAS: numbers whose display format gives their unit."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

_EPOCHS = {
    "SPSS": np.datetime64("1582-10-14", "us"),
    "Stata": np.datetime64("1960-01-01", "us"),
    "SAS": np.datetime64("1960-01-01", "us"),
}
_MICROSECONDS_PER_UNIT = {"millisecond": 10**3, "second": 10**6, "day": 86_400 * 10**6}
_MONTHS_PER_UNIT = {"month": 1, "quarter": 3, "half-year": 6}
_WEEKS_PER_YEAR = 52  # in Stata, whose last week has 8 or 9 days
_MAX_UNIT_DAYS = 184  # the longest half-year
_MAX_DAYS = 10**7  # about 27,000 years, well within the range of datetime64[us]

# Each entry is a pattern of display formats, NumPy's dtype kind, and the unit of the numbers.
_FORMAT_PATTERNS = {
    "SPSS": [
        (r"([AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS)[\d.]*", "M", "second"),
        (r"[DM]?TIME[\d.]*", "m", "second"),
    ],
    "Stata": [
        (r"%-?t[cC]([Hh][Hh]|MM|mm|SS|ss|\.s+|[AaPp]\.?[Mm]\.?|[:._])+", "m", "millisecond"),
        (r"%-?t[cC].*", "M", "millisecond"),
        (r"%-?t?d.*", "M", "day"),
        (r"%-?tw.*", "M", "week"),
        (r"%-?tm.*", "M", "month"),
        (r"%-?tq.*", "M", "quarter"),
        (r"%-?th.*", "M", "half-year"),
    ],
    "SAS": [
        (
            r"(DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|EURDFDT|NLDATM[A-Z]*"
            r"|(B|E|IS)8601(D[NTXZ]|LX))[\d.]*",
            "M",
            "second",
        ),
        (
            r"(DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?|YEAR|YYMON|NENGO|MINGUO"
            r"|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|WEEK(DAT[EX]|DAY|[UVW])|WORDDAT[EX]"
            r"|EURDF[A-Z]+|NLDATE[A-Z]*|(B|E|IS)8601DA)[\d.]*",
            "M",
            "day",
        ),
        (
            r"(TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|NLTIME|NLTIMAP|(B|E|IS)8601(T[MXZ]|LZ))[\d.]*",
            "m",
            "second",
        ),
    ],
}
_DEFAULT_FORMATS = {
    "SPSS": {"date": "DATE11", "datetime": "DATETIME20", "duration": "TIME10"},
    "Stata": {"date": "%td", "datetime": "%tc", "duration": "%tcHH:MM:SS"},
    "SAS": {"date": "DATE9.", "datetime": "DATETIME20.", "duration": "TIME10."},
}


@dataclass(frozen=True)
class TimeEncoding:
    """Numbers that count `unit`s: from `epoch` for dates (`kind` "M"), or durations ("m")."""

    kind: str
    unit: str
    epoch: np.datetime64

    def decode_times(self, numbers: pd.Series) -> pd.Series:
        """Return dates or durations. A column with a number out of their range is unchanged."""
        counts = numbers.to_numpy(float, na_value=np.nan)
        day_length = _MICROSECONDS_PER_UNIT["day"]
        unit_days = _MICROSECONDS_PER_UNIT.get(self.unit, _MAX_UNIT_DAYS * day_length) / day_length
        if (np.abs(counts) > _MAX_DAYS / unit_days).any():
            return numbers
        offsets = self._to_offsets(np.nan_to_num(counts))
        values = offsets if self.kind == "m" else self.epoch + offsets
        return pd.Series(values, numbers.index, name=numbers.name).mask(np.isnan(counts))

    def encode_times(self, values: pd.Series) -> pd.Series:
        """Return the numbers for dates or durations, rounded to a week or a longer unit."""
        array = values.to_numpy(f"{self.kind}8[us]")
        if self.unit in _MONTHS_PER_UNIT:
            nearest_months = (array + np.timedelta64(15, "D")).astype("M8[M]")
            elapsed = nearest_months - self.epoch.astype("M8[M]")
            counts = np.round(elapsed / np.timedelta64(_MONTHS_PER_UNIT[self.unit], "M"))
        elif self.unit == "week":
            years = array.astype("M8[Y]")
            elapsed_years = (years - self.epoch.astype("M8[Y]")) / np.timedelta64(1, "Y")
            weeks = np.round((array - years) / np.timedelta64(7, "D"))
            counts = _WEEKS_PER_YEAR * elapsed_years + weeks
        else:
            offsets = array if self.kind == "m" else array - self.epoch
            # Two steps, because float64 cannot hold every microsecond since 1582.
            unit = np.timedelta64(_MICROSECONDS_PER_UNIT[self.unit], "us")
            remainders = offsets % unit
            counts = (offsets - remainders) / unit + remainders / unit
        return pd.Series(counts, values.index, name=values.name)

    def _to_offsets(self, counts: np.ndarray) -> np.ndarray:
        integers = np.floor(counts).astype(np.int64)
        if self.unit in _MONTHS_PER_UNIT:
            months = (integers * _MONTHS_PER_UNIT[self.unit]).astype("m8[M]")
            return self.epoch.astype("M8[M]") + months - self.epoch
        if self.unit == "week":
            years, weeks = np.divmod(integers, _WEEKS_PER_YEAR)
            year_starts = self.epoch.astype("M8[Y]") + years.astype("m8[Y]")
            return year_starts - self.epoch + weeks.astype("m8[W]")
        scale = _MICROSECONDS_PER_UNIT[self.unit]
        fractions = np.round((counts - integers) * scale).astype(np.int64)
        return (integers * scale + fractions).astype("m8[us]")


def parse_display_format(package: str, display_format: str | None) -> TimeEncoding | None:
    """Return the encoding that `display_format` implies, or None if it displays plain numbers."""
    for pattern, kind, unit in _FORMAT_PATTERNS[package]:
        if re.fullmatch(pattern, display_format or ""):
            return TimeEncoding(kind, unit, _EPOCHS[package])
    return None


def encode_column(
    values: pd.Series, package: str, preferred_format: str | None
) -> tuple[pd.Series, str | None]:
    """Return numbers and their display format: `preferred_format`, if it changes no value."""
    encoding = parse_display_format(package, preferred_format)
    if encoding and encoding.kind == values.dtype.kind:
        numbers = encoding.encode_times(values)
        if (encoding.decode_times(numbers) == values)[values.notna()].all():
            return numbers, preferred_format
    if values.dtype.kind == "m":
        category = "duration"
    else:
        dates = values.dropna()
        category = "date" if (dates == dates.dt.normalize()).all() else "datetime"
    default_format = _DEFAULT_FORMATS[package][category]
    encoding = parse_display_format(package, default_format)
    assert encoding is not None
    return encoding.encode_times(values), default_format


def format_duration(duration: pd.Timedelta) -> str:
    """Return hours, minutes and seconds, such as "25:00:00" or "-00:00:01.5"."""
    total_seconds, microseconds = divmod(abs(duration) // pd.Timedelta(1, "us"), 10**6)
    total_minutes, seconds = divmod(total_seconds, 60)
    hours, minutes = divmod(total_minutes, 60)
    sign = "-" if duration < pd.Timedelta(0) else ""
    fraction = f".{microseconds:06}".rstrip(".0")
    return f"{sign}{hours:02}:{minutes:02}:{seconds:02}{fraction}"
