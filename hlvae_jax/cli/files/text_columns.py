"""Detect the number format of a text column, and parse the column in that format."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hlvae_jax.cli.files.records import NUMERIC_COLUMN_MISSING_CODES
from hlvae_jax.table.frames import numerals
from hlvae_jax.table.frames.numerals import NumberFormat, parse_number, split_censoring_code


def detect_column_formats(distinct_texts: Sequence[str]) -> list[NumberFormat]:
    """Return the number formats that parse all `distinct_texts`, which may be censored values.

    If every text has an inequality sign, as in "<50" and "≥50", they are labels and not numbers.
    """
    split_texts = list(map(split_censoring_code, distinct_texts))
    if all(censoring_code for censoring_code, _ in split_texts):
        return []
    return numerals.detect_number_formats([number_text for _, number_text in split_texts])


def infer_decimal_mark(candidate_formats: Mapping[str, list[NumberFormat]]) -> str | None:
    """Return the decimal mark of the unambiguous columns with decimals, if they all have one."""
    decimal_marks = {
        candidates[0].decimal_mark
        for candidates in candidate_formats.values()
        if len(candidates) == 1 and candidates[0].decimal_count != 0
    }
    return decimal_marks.pop() if len(decimal_marks) == 1 else None


def select_number_format(
    name: str,
    texts: pd.Series,
    candidates: list[NumberFormat],
    decimal_mark: str | None,
    delimiter: str,
) -> NumberFormat:
    """Return the one of `candidates` for column `name`, or raise if the choice is ambiguous.

    `decimal_mark` and `delimiter` are those of the file.
    """
    default_mark = decimal_mark or "."
    if len(candidates) == 1:
        (candidate,) = candidates
        if candidate.decimal_count == 0 and not texts.str.contains("[.,]", na=False).any():
            return replace(candidate, decimal_mark=default_mark)  # integers show no mark
        return candidate

    # A locale that groups thousands with a point never delimits cells with a comma.
    implies_decimal_point = delimiter == "," and not texts.str.contains(",", na=False).any()
    if decimal_mark or implies_decimal_point:
        return next(candidate for candidate in candidates if candidate.decimal_mark == default_mark)
    row = texts.str.contains("[.,]", na=False).idxmax()
    alternatives = " or ".join(
        f"{candidate.parse_number(texts[row]):g}" for candidate in candidates
    )
    raise ValueError(
        f"Column {name!r} holds {texts[row]!r} in row {row}, which is ambiguous: it could be "
        f"{alternatives}. Pass --decimal . or --decimal , to name the decimal mark."
    )


def parse_numbers(
    texts: pd.Series, number_format: NumberFormat, missing_codes: Sequence[str]
) -> pd.Series:
    """Return `texts` as floats, with NaN for a value that equals one of `missing_codes`.

    A censored value remains a string, with its limit as a float literal: "<0,5" becomes "<0.5".
    """

    def parse_text(text: str) -> float | str:
        if text.casefold() in NUMERIC_COLUMN_MISSING_CODES:
            return np.nan
        censoring_code, number_text = split_censoring_code(text)
        number = number_format.parse_number(number_text)
        if not censoring_code:
            return number
        inequality_sign = text.removesuffix(number_text)
        return f"{inequality_sign}{number}"

    text_indices, distinct_texts = pd.factorize(texts)
    # A missing text has the index -1, which selects the final NaN.
    distinct_values = pd.Series([*map(parse_text, distinct_texts), np.nan])
    values = distinct_values.take(text_indices).set_axis(texts.index)

    numeric_codes = []
    for code in missing_codes:
        code_formats = numerals.detect_number_formats([code])
        if code_formats:
            numeric_codes.append(code_formats[0].parse_number(code))
    return values.mask(values.isin(numeric_codes))


def normalize_numbers(texts: pd.Series, distinct_texts: Sequence[str]) -> pd.Series:
    """Return a mostly numeric column with its numbers as float literals, and any other unchanged.

    The schema's error then names a cell that is not a number, and not a valid one such as "1,5".
    """
    number_texts = list(filter(numerals.is_number, distinct_texts))
    is_mostly_numeric = texts.isin(number_texts).sum() > texts.count() / 2
    number_formats = numerals.detect_number_formats(number_texts) if is_mostly_numeric else []
    if not number_formats or all(parse_number(text) is not None for text in number_texts):
        return texts
    literals = {text: repr(number_formats[0].parse_number(text)) for text in number_texts}
    return texts.map(literals).fillna(texts).astype(object)
