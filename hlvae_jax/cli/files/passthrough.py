"""Infer types for the text columns that the model does not parse, for a typed output format."""

import re

import pandas as pd

from hlvae_jax.cli.files import dates
from hlvae_jax.table.frames import numerals

_MAX_DIGITS = 15  # float64 and Excel store an integer of this many digits exactly
# A leading zero or a plus sign marks a code, such as a postcode or a telephone number.
_CODE_PREFIX = re.compile(r"0\d|\+")


def parse_column(
    name: str, texts: pd.Series, decimal_mark: str | None, date_format: str | None
) -> pd.Series | None:
    """Return `texts` as numbers or dates, or None if the conversion is lossy or ambiguous."""
    distinct_texts = texts.dropna().unique().tolist()
    if not distinct_texts:
        return None
    number_formats = numerals.detect_number_formats(distinct_texts)
    if number_formats:
        if len(number_formats) > 1:
            number_formats = [
                candidate for candidate in number_formats if candidate.decimal_mark == decimal_mark
            ]
        return _parse_numbers(texts, number_formats[0]) if number_formats else None
    if all(map(_is_local_date, distinct_texts)):
        try:
            return dates.parse_dates(name, texts, date_format)
        except ValueError:  # ambiguous or invalid dates
            return None
    return None


def _parse_numbers(texts: pd.Series, number_format: numerals.NumberFormat) -> pd.Series | None:
    numbers = {text: number_format.parse_number(text) for text in texts.dropna().unique()}
    has_unit = number_format.prefix or number_format.suffix
    has_codes = any(map(_CODE_PREFIX.match, numbers))
    merges_codes = len(set(numbers.values())) < len(numbers)  # such as 250.1 and 250.10
    if has_unit or has_codes or merges_codes:
        return None
    values = texts.map(numbers).astype(float)
    if number_format.decimal_count != 0:
        return values if (values.dropna().abs() < float("inf")).all() else None
    return values.astype("Int64") if values.abs().max() < 10**_MAX_DIGITS else None


def _is_local_date(text: str) -> bool:
    """Return whether `text` is a date with a day and no time zone, which parsing would drop."""
    has_day = len(re.findall(r"\d+|[^\W\d]+", text)) >= 3
    has_zone = re.search(r":\d\d(\.\d+)?\s*(Z|UTC|GMT|[+-]\d)", text)
    return dates.is_date(text) and has_day and not has_zone
