"""Find codes that are labeled as a nonresponse, but that the file does not declare missing."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from hlvae_jax.cli.files.statistical.codebook import Variable
from hlvae_jax.table.frames.column import normalize_label

_NONRESPONSE_LABEL = re.compile(
    r"refus(ed|al)\b.*|declined to .*|(don.?t|do not) know|no (answer|response)"
    r"|not (answered|asked|stated|ascertained)|prefer not to .*|missing"
)


def declare_missing_labels(
    cells: pd.Series, variable: Variable, missing: Sequence[str], valid: Sequence[str]
) -> Variable:
    """Return `variable` with each code that `missing` names, by number or label, as missing.

    Raise if `cells` holds a nonresponse code that neither `missing` nor `valid` names.
    """
    missing_keys = set(map(normalize_label, missing))
    valid_keys = set(map(normalize_label, valid))
    missing_ranges = list(variable.missing_ranges)
    for code, label in variable.get_valid_labels().items():
        keys = {normalize_label(code), normalize_label(label)}
        if keys & valid_keys:
            continue
        if keys & missing_keys:
            missing_ranges.append({"lo": code, "hi": code})
        elif _NONRESPONSE_LABEL.fullmatch(normalize_label(label)) and (cells == code).any():
            row = (cells == code).idxmax()
            raise ValueError(
                f"Column {cells.name!r} holds {normalize_label(code)} in row {row}, which is "
                "labelled "
                f"{label!r} but is not declared missing. Pass --missing={label!r} to impute it, "
                f"or --valid={label!r} if it is an answer."
            )
    return replace(variable, missing_ranges=missing_ranges)
