"""The grammar of numbers in text: decimal marks, digit grouping, units and censoring limits."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

# The sign says on which side of its limit a value lies. The magnitude is 2 for a strict inequality.
_CENSORING_CODES = {
    "<=": -1,
    "=<": -1,
    "≤": -1,
    ">=": 1,
    "=>": 1,
    "≥": 1,
    "<": -2,
    "＜": -2,
    ">": 2,
    "＞": 2,
}
_CENSORED_VALUE_PATTERN = re.compile(rf"\s*({'|'.join(_CENSORING_CODES)})(.*)")
NUMBER_PATTERN = re.compile(
    r"(?P<relation>[<>≤≥~=]*)\s*(?P<prefix>[$€£¥]\s*)?"
    r"(?P<digits>[+−-]?[\d.,'’\s]*\d[.,]?(?:[eE][+-]?\d+)?)"
    r"(?P<suffix>\s*[%$€£¥])?(?P<word>\s*[a-zA-Zµ/]{1,8})?"
)
_GROUP_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
# The integer part is ungrouped, grouped in threes, or grouped in the Indian style (12,34,567).
_DIGIT_PATTERNS = {
    decimal_mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{separator}'’\s]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})"
        rf"([{decimal_mark}](?P<decimals>\d*))?(?P<exponent>[eE][+-]?\d+)?"
    )
    for decimal_mark, separator in _GROUP_SEPARATORS.items()
}
# Each table replaces the decimal mark with a point, and deletes the group separators.
_FLOAT_TRANSLATIONS = {
    decimal_mark: str.maketrans(decimal_mark, ".", f"{separator}'’ ")
    for decimal_mark, separator in _GROUP_SEPARATORS.items()
}


@dataclass(frozen=True)
class NumberFormat:
    """The text format of the numbers in one column. `prefix` and `suffix` hold their unit."""

    decimal_mark: str
    decimal_count: int | None  # None for scientific notation
    prefix: str = ""
    suffix: str = ""

    def parse_number(self, text: str) -> float:
        """Return the number in `text`."""
        _, digits, _ = _split_unit(text)
        return float(digits.translate(_FLOAT_TRANSLATIONS[self.decimal_mark]))

    def format_number(self, value: float) -> str:
        """Return `value` without grouping, to `decimal_count` decimals or else to six digits."""
        if self.decimal_count is None:
            digits = f"{value:.6g}"
        else:
            rounded_value = round(value, self.decimal_count) + 0.0  # the sum turns -0.0 into 0.0
            digits = np.format_float_positional(rounded_value, trim="-")
        return self.prefix + digits.replace(".", self.decimal_mark) + self.suffix


def parse_number(label: object) -> float | None:
    """Return `label` as a float if it is a number or a literal such as "-1.5e3", or else None."""
    if not isinstance(label, str):
        return float(label) if isinstance(label, Real) else None
    text = unicodedata.normalize("NFKC", label).strip()
    try:
        return float(text) if NUMBER_PATTERN.fullmatch(text) else None
    except ValueError:  # the text has a unit or grouped digits
        return None


def split_censoring_code(label: Any) -> tuple[int, Any]:
    """Return the censoring code of a leading inequality sign in `label`, and the text after it.

    `Column.split_censoring` defines the codes. A label without a sign gives (0, `label`).
    """
    match = _CENSORED_VALUE_PATTERN.fullmatch(label) if isinstance(label, str) else None
    if match is None:
        return 0, label
    return _CENSORING_CODES[match[1]], match[2].strip()


def detect_number_formats(texts: Sequence[str]) -> list[NumberFormat]:
    """Return each format in which all `texts` are numbers with the same unit.

    There are two formats only if the decimal mark is ambiguous and changes a value, as in "1,250".
    """
    affixes_by_unit: dict[tuple[str, str], tuple[str, str]] = {}
    candidates = {mark: NumberFormat(mark, decimal_count=0) for mark in _DIGIT_PATTERNS}
    has_punctuation = False
    for text in texts:
        prefix, digits, suffix = _split_unit(text)
        if prefix or suffix or digits != "0":  # a zero may omit the unit
            affixes_by_unit[prefix.strip(), suffix.strip()] = prefix, suffix
        if not digits or len(affixes_by_unit) > 1:
            return []
        has_punctuation = has_punctuation or "." in digits or "," in digits
        for mark, candidate in list(candidates.items()):
            match = _DIGIT_PATTERNS[mark].fullmatch(digits)
            if match is None:
                del candidates[mark]
            elif match["exponent"]:
                candidates[mark] = replace(candidate, decimal_count=None)
            elif candidate.decimal_count is not None:
                decimal_count = len(match["decimals"] or "")
                if decimal_count > candidate.decimal_count:
                    candidates[mark] = replace(candidate, decimal_count=decimal_count)
        if not candidates:
            return []
    if not len(texts):
        return []

    prefix, suffix = next(iter(affixes_by_unit.values()), ("", ""))
    number_formats = [
        replace(candidate, prefix=prefix, suffix=suffix) for candidate in candidates.values()
    ]
    return number_formats if has_punctuation else [replace(number_formats[0], decimal_mark=".")]


def is_number(text: str) -> bool:
    """Return whether `text` has the form of a number, with either decimal mark."""
    _, digits, _ = _split_unit(text)
    return bool(digits)


def _split_unit(text: str) -> tuple[str, str, str]:
    """Return the prefix, the signed digits and the suffix. All are empty if `text` is no number."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if text.endswith("-"):  # a trailing minus sign
        text = f"-{text[:-1]}"
    if text.endswith(")"):  # accounting notation, in which (5) is -5
        text = re.sub(r"^(\D?\s?)\((.*)\)$", r"-\1\2", text)
    if text[:1] == "-" and text[1:2] in "$€£¥":  # -$5 becomes $-5
        text = f"{text[1:2]}-{text[2:]}"
    match = NUMBER_PATTERN.fullmatch(text)
    if match is None or match["relation"] or match["word"]:
        return "", "", ""
    return match["prefix"] or "", match["digits"].strip(), match["suffix"] or ""
