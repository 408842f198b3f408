"""Parse times that are written as labels, such as "Baseline", "Week 2" and "Week 12"."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hlvae_jax.table.frames.column import Label, normalize_label
from hlvae_jax.table.frames.numerals import parse_number

_UNIT_NAMES_BY_DAYS = {
    1 / 24: "hour hr h",
    1.0: "day d",
    7.0: "week wk w",
    365.25 / 12: "month mon mo m",
    365.25: "year yr y",
    0.0: "visit v wave session cycle time t",  # these number the visits, and have no duration
}
_DAYS_BY_UNIT_NAME = {
    name: days for days, names in _UNIT_NAMES_BY_DAYS.items() for name in names.split()
}
_BASELINE_LABELS = "baseline", "bl"
# "Day-7" does not match, because its hyphen could be a separator or a minus sign.
_LABEL_PATTERN = re.compile(
    r"(?:(?P<leading_unit>[a-z]+?)s?[ ._]*(?<![a-z](?=-)))?"
    r"(?P<number>-?\d+(?:\.\d+)?)"
    r"(?:[ _-]*(?P<trailing_unit>[a-z]+?)s?)?"
)


class _ParsedLabel(NamedTuple):
    number: float | None
    unit_days: float  # 0 if the label numbers a visit


def parse_time(label: Label, unit: float) -> float | None:
    """Return the time in `label`, in multiples of `unit` days, or its visit number if `unit` is 0.

    Return None if `label` is not a time of that type. The baseline is 0 in every unit.
    """
    if normalize_label(label) in _BASELINE_LABELS:
        return 0.0
    parsed = _parse_label(label)
    if parsed is None or parsed.number is None:
        return None
    if bool(parsed.unit_days) != bool(unit):  # a duration and a visit number are not comparable
        return None
    return parsed.number * parsed.unit_days / unit if unit else parsed.number


def find_shortest_unit(labels: Sequence[Label]) -> float:
    """Return the shortest unit among `labels`, in days. It is 0 if they number the visits."""
    parsed_labels = filter(None, map(_parse_label, labels))
    return min((parsed.unit_days for parsed in parsed_labels), default=0.0)


def _parse_label(label: Label) -> _ParsedLabel | None:
    match = _LABEL_PATTERN.fullmatch(normalize_label(label))
    if match is None:
        return None
    unit_names = [name for name in match.group("leading_unit", "trailing_unit") if name]
    if len(unit_names) != 1 or unit_names[0] not in _DAYS_BY_UNIT_NAME:
        return None
    return _ParsedLabel(parse_number(match["number"]), _DAYS_BY_UNIT_NAME[unit_names[0]])
