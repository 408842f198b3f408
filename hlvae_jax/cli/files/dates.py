"""Parse dates in text columns. An ambiguous order of day and month is an error."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.schema.inference import column_kinds

DETECTION_SAMPLE_SIZE = 99  # the number of distinct texts that decide whether a column has dates

_NUMERIC_DATE_PATTERN = re.compile(
    r"(?P<first>\d{1,2})(?P<separator>[./-]) ?(?P<second>\d{1,2})(?P=separator) ?"
    r"(?P<third>\d{4}|\d{2})(?!\d)"
)
_MONTH_NAME_PATTERN = (
    r"(?<![a-z])(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|"
    r"sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)(?![a-z])"
)
_YEAR_FIRST_PATTERN = r"\d{4}([./-])\d{1,2}(\1\d{1,2}(?!\d)|$)"
_YEAR_PATTERN = r"(19|20)\d\d"
_MONTH_NUMBER_PATTERN = "(0?[1-9]|1[0-2])"
# Dates in these formats would otherwise be parsed as numbers, with incorrect time steps.
_NUMBER_LIKE_FORMATS = {
    "%Y%m%d": rf"{_YEAR_PATTERN}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])",
    "%Y%m": rf"{_YEAR_PATTERN}(0[1-9]|1[0-2])",
    "%m.%Y": rf"{_MONTH_NUMBER_PATTERN}\.{_YEAR_PATTERN}",
    "%m/%Y": rf"{_MONTH_NUMBER_PATTERN}/{_YEAR_PATTERN}",
}
# The groups of `_NUMERIC_DATE_PATTERN` that hold the year, the month and the day. Of two orders
# that parse equally many dates, the earlier is selected.
_GROUPS_BY_ORDER = {
    "%d-%m-%Y": ("third", "second", "first"),
    "%m-%d-%Y": ("third", "first", "second"),
    "%y-%m-%d": ("first", "second", "third"),
}
_MAX_TWO_DIGIT_YEAR = 2039  # study dates are seldom more than a decade in the future


def is_date(text: str) -> bool:
    """Return whether `text` has the form of a date that includes a year."""
    has_month_name = re.search(_MONTH_NAME_PATTERN, text, re.IGNORECASE)
    if has_month_name and re.search(r"\d{4}|\d[^\d:]+\d\d(?!:)", text):
        return True
    return bool(_NUMERIC_DATE_PATTERN.match(text) or re.match(_YEAR_FIRST_PATTERN, text))


def detect_time_format(
    name: str, texts: Sequence[str], declared_format: str | None, decimal_mark: str | None
) -> str | None:
    """Return the `strptime` format of the time column `name`, or None if it needs no explicit one.

    That is `declared_format` if it parses any of `texts`, or else a format that resembles a number,
    as in 20240131. A declared `decimal_mark` means that 2024.1 is a number.
    """
    if declared_format:
        sample = pd.Series(texts[:DETECTION_SAMPLE_SIZE], dtype=object)
        if _to_datetime(sample, declared_format).notna().any():
            return declared_format
    if not decimal_mark and column_kinds.is_year_month(texts):
        has_two_digit_month = any(len(text.partition(".")[2]) == 2 for text in texts)
        if not has_two_digit_month:
            raise ValueError(
                f"Column {name!r} holds {format_list(texts, 4)}, which is ambiguous. Pass "
                "--date-format %Y.%m if they are months, or --decimal . if they are decimal "
                "years. Write quarters as dates."
            )
        return "%Y.%m"
    for date_format, pattern in _NUMBER_LIKE_FORMATS.items():
        if texts and all(re.fullmatch(pattern, text) for text in texts):
            return date_format
    return None


def parse_dates(name: str, texts: pd.Series, date_format: str | None) -> pd.Series:
    """Return the column `name` as dates. Raise if one of its `texts` is invalid or ambiguous.

    If `date_format` is None or parses no text, use the order of day, month and year that parses
    every text.
    """
    observed_texts = texts.dropna()
    candidates = {}
    if date_format is not None:
        candidates[date_format] = _to_datetime(observed_texts, date_format)
    if not any(dates.notna().any() for dates in candidates.values()):
        candidates = {
            order: _to_datetime(_reorder_to_iso(observed_texts, order), "mixed")
            for order in _GROUPS_BY_ORDER
        }
    candidates = {
        order: _assign_centuries(observed_texts, dates) for order, dates in candidates.items()
    }
    best_order, *other_orders = sorted(candidates, key=lambda order: candidates[order].isna().sum())
    dates = candidates[best_order]
    if dates.isna().any():
        row = dates.isna().idxmax()
        raise ValueError(
            f"Column {name!r} holds {observed_texts[row]!r} in row {row}, which is not a date like "
            "its others. Correct it, pass --date-format, or write the dates as 2024-01-31."
        )
    for other_order in other_orders:
        pair = {best_order: dates, other_order: candidates[other_order]}
        _check_unambiguous_order(name, observed_texts, pair)
    return dates.reindex(texts.index)


def _check_unambiguous_order(name: str, texts: pd.Series, candidates: dict[str, pd.Series]) -> None:
    """Raise if both `candidates`, which are dates by order, parse all `texts` but disagree."""
    dates, other_dates = candidates.values()
    row = (other_dates != dates).idxmax()
    match = _NUMERIC_DATE_PATTERN.match(texts[row])
    # By convention, a date with points has the day first unless that is impossible.
    if match is None or match["separator"] == ".":
        return
    if other_dates.isna().any() or other_dates[row] == dates[row]:
        return
    date_formats = [order.replace("-", match["separator"]) for order in candidates]
    if len(match["third"]) < 4:
        date_formats = [date_format.replace("Y", "y") for date_format in date_formats]
    raise ValueError(
        f"Column {name!r} holds {texts[row]!r} in row {row}, which is ambiguous: "
        f"{dates[row]:%Y-%m-%d} or {other_dates[row]:%Y-%m-%d}. Pass --date-format "
        f"{' or '.join(map(repr, date_formats))}."
    )


def _reorder_to_iso(texts: pd.Series, order: str) -> pd.Series:
    """Return `texts` with each numeric date in ISO form, and "" where `order` is impossible."""

    def reorder_text(text: str) -> str:
        match = _NUMERIC_DATE_PATTERN.match(text)
        if match is None:
            return text if is_date(text) else ""
        year, month, day = match.group(*_GROUPS_BY_ORDER[order])
        if int(month) > 12:
            return ""
        if order.startswith("%y") and (match["separator"] != "-" or len(day) > 2):
            return ""
        if len(year) != 4:
            year = f"20{year}"  # `_assign_centuries` corrects the century
        time_of_day = text[match.end() :]
        return f"{year}-{month:0>2}-{day:0>2}{time_of_day}"

    return texts.map({text: reorder_text(text) for text in texts.unique()})


def _assign_centuries(texts: pd.Series, dates: pd.Series) -> pd.Series:
    """Return `dates` with the years that `texts` gives in two digits moved into one century."""
    years = dates.dropna().dt.year
    is_abbreviated = np.strings.find(texts[years.index].to_numpy(str), years.to_numpy(str)) < 0
    abbreviated_years = years[is_abbreviated]
    last_year = _find_last_year((years % 100).tolist())
    corrected_years = last_year - (last_year - abbreviated_years) % 100
    year_shifts = corrected_years - abbreviated_years
    dates = dates.copy()
    for year_shift, group in year_shifts.groupby(year_shifts):
        dates[group.index] += pd.DateOffset(years=year_shift)
    return dates


def _find_last_year(two_digit_years: list[int]) -> int:
    """Return the last year of the shortest span that contains all `two_digit_years`.

    The span ends where the cyclic interval to the next year is longest.
    """
    years = np.unique(two_digit_years or [0])
    intervals = np.diff(years, append=years[0] + 100)
    last_two_digit_year = int(years[intervals.argmax()])
    return _MAX_TWO_DIGIT_YEAR - (_MAX_TWO_DIGIT_YEAR - last_two_digit_year) % 100


def _to_datetime(texts: pd.Series, date_format: str) -> pd.Series:
    """Return dates in UTC without a time zone, and NaT for each text that does not parse."""
    dates = pd.to_datetime(texts, format=date_format, errors="coerce", utc=True)
    return dates.dt.tz_localize(None)
