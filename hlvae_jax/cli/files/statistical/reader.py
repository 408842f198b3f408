"""Read SPSS, Stata and SAS files as the values that they store, with their metadata."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hlvae_jax.cli.files.statistical import temporal, xport
from hlvae_jax.cli.files.statistical.codebook import TAG_CODES, Codebook, Variable

# The names in pyreadstat's read_* and write_* functions.
READSTAT_FORMATS = {
    ".sav": "sav",
    ".zsav": "sav",
    ".dta": "dta",
    ".xpt": "xport",
    ".sas7bdat": "sas7bdat",
}
_MAX_DURATION = pd.Timedelta(days=3650)  # a longer one in a time-of-day format is a timestamp


def read_table(path: Path, package: str, encoding: str | None) -> tuple[pd.DataFrame, Codebook]:
    """Return the cells and their codebook. Cells hold codes, and dates as numbers."""
    import pyreadstat

    catalog_path = path.with_suffix(".sas7bcat")
    try:
        cells, metadata = parse_file(path, encoding)
        label_sets = metadata.value_labels
        if package == "SAS" and catalog_path.exists():
            catalog_encoding = encoding or metadata.file_encoding
            label_sets = pyreadstat.read_sas7bcat(catalog_path, catalog_encoding)[1].value_labels
    except (EOFError, ValueError, pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        is_text_error = isinstance(error, UnicodeError) or re.search("encod|charac", str(error))
        if is_text_error:
            remedy = "Name its encoding, as in --encoding cp1252."
        else:
            remedy = "Copy or export it again."
        raise ValueError(f"Cannot read {path}: {error}. {remedy}") from error
    if path.suffix.lower() == ".xpt":
        cells = xport.read_tags(path, cells, metadata.variable_storage_width)
    variables = {}
    for name, column in cells.items():
        variable = _read_variable(name, metadata, label_sets, package)
        variables[name] = _detect_timestamps(variable, column)
    file_label = metadata.file_label or ""
    codebook = Codebook(package, variables, file_label, metadata.table_name, metadata.notes)
    return cells, codebook


def parse_file(path: Path, encoding: str | None = None) -> tuple[pd.DataFrame, Any]:
    """Return the cells and pyreadstat's metadata, and raise EOFError if the file is truncated."""
    import pyreadstat

    readstat_format = READSTAT_FORMATS[path.suffix.lower()]
    options = {} if readstat_format == "xport" else {"user_missing": True}
    read_fn = getattr(pyreadstat, f"read_{readstat_format}")
    # As lists: in its frames, an integer column has arbitrary numbers for a "." after a ".a".
    columns, metadata = read_fn(
        path, encoding=encoding, disable_datetime_conversion=True, output_format="dict", **options
    )
    if readstat_format == "xport":
        xport.check_length(path, metadata.variable_storage_width)
    elif readstat_format == "dta":
        content = path.read_bytes()
        if content.startswith(b"<stata_dta>") and b"</stata_dta>" not in content[-80:]:
            raise EOFError("it ends before its closing tag")
    storage_types = metadata.readstat_variable_types
    cells = {
        name: _parse_texts(values) if storage_types[name] == "string" else _parse_numbers(values)
        for name, values in columns.items()
    }
    return pd.DataFrame(cells), metadata


def _read_variable(
    name: str, metadata: Any, label_sets: dict[str, dict[Any, str]], package: str
) -> Variable:
    storage_type = metadata.readstat_variable_types[name]
    display_format = metadata.original_variable_types[name]
    label_set_name = metadata.variable_to_label.get(name, "")
    if package == "SAS":  # a format's name, without its width
        label_set_name = re.sub(r"\d*\.\d*$", ".", label_set_name).upper()
    value_labels = label_sets.get(label_set_name, {})
    time_encoding = None
    if storage_type != "string":
        value_labels = {_encode_tag(code): label for code, label in value_labels.items()}
        time_encoding = temporal.parse_display_format(package, display_format)
    return Variable(
        label=metadata.column_names_to_labels[name],
        value_labels={code: label for code, label in value_labels.items() if pd.notna(code)},
        missing_ranges=metadata.missing_ranges.get(name, []),
        storage_type=storage_type,
        storage_width=metadata.variable_storage_width[name],
        display_format=display_format,
        display_width=metadata.variable_display_width[name],
        informat=metadata.original_variable_informats.get(name),
        measure=metadata.variable_measure[name],
        time_encoding=time_encoding,
    )


def _detect_timestamps(variable: Variable, cells: pd.Series) -> Variable:
    """Return `variable` as a date if `cells` are timestamps that display as a time of day."""
    if variable.time_encoding is None or variable.time_encoding.kind != "m":
        return variable
    durations = variable.decode_times(variable.mask_missing_codes(cells)).dropna()
    is_time_of_day = re.match("%|TOD|TIMEAMPM", variable.display_format or "")
    if is_time_of_day and durations.dtype.kind == "m" and (durations.abs() > _MAX_DURATION).any():
        return replace(variable, time_encoding=replace(variable.time_encoding, kind="M"))
    return variable


def _encode_tag(value: Any) -> Any:
    return TAG_CODES.get(value.lower()) if isinstance(value, str) else value


def _parse_numbers(values: list[Any]) -> pd.Series:
    numbers = pd.Series(list(map(_encode_tag, values)))
    return numbers if numbers.dtype.kind == "i" else numbers.astype(float)


def _parse_texts(values: list[str | None]) -> pd.Series:
    return pd.Series([text or np.nan for text in values], dtype=object)
