"""Write SPSS, Stata and SAS files, each in the most widely readable version that holds it."""

import datetime as dt
import errno
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hlvae_jax.cli.files.statistical import temporal, xport
from hlvae_jax.cli.files.statistical.codebook import TAG_CODES, Codebook, Variable
from hlvae_jax.cli.files.statistical.reader import READSTAT_FORMATS, parse_file

_TAGS_BY_CODE = {code: tag for tag, code in TAG_CODES.items()}
_MAX_FILE_LABEL_BYTES = {"sav": 64, "dta": 320, "xport": 40, "sas7bdat": 256}
_MAX_STATA_118_VARIABLES = 32_767
_MAX_STATA_LONG = 2_147_483_620
_MAX_EXACT_INTEGER = 2**53  # in float64
_PROBE_BYTES = 2**16  # enough to exceed the free space of a partly used disk block


def write_table(path: Path, package: str, cells: pd.DataFrame, codebook: Codebook) -> None:
    """Write `cells`, which `convert_table` has prepared for `package`."""
    columns = {}
    variables = {}
    for name, column in cells.items():
        variable = codebook.variables.get(name, Variable())
        columns[name], variables[name] = _encode_column(column, variable, package)
    cells = pd.DataFrame(columns)
    notes = codebook.notes if codebook.package == package else []
    codebook = replace(codebook, package=package, variables=variables, notes=notes)
    match READSTAT_FORMATS[path.suffix.lower()]:
        case "sav":
            _write_sav(path, cells, codebook)
        case "dta":
            _write_dta(path, cells, codebook)
        case "xport":
            _write_xport(path, cells, codebook)
        case "sas7bdat":
            _write_sas7bdat(path, cells, codebook)


def _write_sav(path: Path, cells: pd.DataFrame, codebook: Codebook) -> None:
    _write_verified(
        path,
        cells,
        codebook,
        variable_value_labels=_collect_attribute(codebook, "value_labels"),
        missing_ranges=_collect_attribute(codebook, "missing_ranges"),
        variable_measure=_collect_attribute(codebook, "measure"),
        variable_display_width=_collect_attribute(codebook, "display_width"),
        note=codebook.notes,
        compress=path.suffix.lower() == ".zsav",
    )


def _write_dta(path: Path, cells: pd.DataFrame, codebook: Codebook) -> None:
    value_labels = {
        name: {_TAGS_BY_CODE.get(code) or int(code): label for code, label in labels.items()}
        for name, labels in _collect_attribute(codebook, "value_labels").items()
    }
    columns = {}
    tags = {}
    for name, column in cells.items():
        variable = codebook.variables[name]
        is_integer = (variable.storage_type or "").startswith("int") and _is_stata_long(column)
        columns[name] = _decode_tags(column, _TAGS_BY_CODE, int if is_integer else float)
        codes = {*column.unique(), *variable.value_labels}
        tags[name] = [_TAGS_BY_CODE[code] for code in codes if code in _TAGS_BY_CODE]
    _write_verified(
        path,
        pd.DataFrame(columns),
        codebook,
        variable_value_labels=value_labels,
        missing_user_values=tags,
        # Release 14 writes format 118. Release 15 writes 119, which only Stata/MP opens.
        version=14 if cells.shape[1] <= _MAX_STATA_118_VARIABLES else 15,
    )


def _write_xport(path: Path, cells: pd.DataFrame, codebook: Codebook) -> None:
    table_name = _get_table_name(path, codebook)
    metadata = _write_verified(
        path,
        cells.mask(cells.isin(list(_TAGS_BY_CODE))),
        codebook,
        table_name=table_name,
        variable_informat=_collect_attribute(codebook, "informat"),
        file_format_version=5 if _is_xport_5_compatible(cells, codebook, table_name) else 8,
    )
    xport.write_tags(path, cells, metadata.variable_storage_width)


def _write_sas7bdat(path: Path, cells: pd.DataFrame, codebook: Codebook) -> None:
    sas_tags = {code: tag.upper() for code, tag in _TAGS_BY_CODE.items()}
    tags = {
        name: [sas_tags[code] for code in cells[name].unique() if code in sas_tags]
        for name in cells
    }
    _write_verified(
        path,
        pd.DataFrame({name: _decode_tags(cells[name], sas_tags, float) for name in cells}),
        codebook,
        table_name=_get_table_name(path, codebook),
        variable_informat=_collect_attribute(codebook, "informat"),
        missing_user_values=tags,
    )


def _write_verified(path: Path, cells: pd.DataFrame, codebook: Codebook, **options: Any) -> Any:
    """Call pyreadstat, read the file back, and return its metadata.

    pyreadstat ignores a write() that fails outright, and discards the errno of a partial one.
    """
    import pyreadstat

    readstat_errors = pyreadstat.ReadstatError, pyreadstat.PyreadstatError
    readstat_format = READSTAT_FORMATS[path.suffix.lower()]
    file_label = codebook.file_label.encode()[: _MAX_FILE_LABEL_BYTES[readstat_format]]
    write_fn = getattr(pyreadstat, f"write_{readstat_format}")
    try:
        write_fn(
            cells,
            path,
            file_label=file_label.decode(errors="ignore"),
            column_labels=_collect_attribute(codebook, "label"),
            variable_format=_collect_attribute(codebook, "display_format"),
            **options,
        )
    except readstat_errors as error:
        _raise_storage_error(path)
        raise ValueError(
            f"{codebook.package} cannot hold this table: {error}. Change that in "
            "the input, or write CSV or Parquet."
        ) from error
    try:
        written_cells, metadata = parse_file(path)
        if written_cells.shape != cells.shape:
            raise EOFError(f"it has {len(written_cells)} of {len(cells)} rows")
    except (EOFError, ValueError, *readstat_errors) as error:
        _raise_storage_error(path)
        raise OSError(errno.EIO, f"The written file cannot be read back ({error})") from error
    return metadata


def _raise_storage_error(path: Path) -> None:
    """Extend a failed file, so that a full disk, a quota or a size limit raises its OSError."""
    with path.open("ab") as file:
        file.write(bytes(_PROBE_BYTES))


def _encode_column(
    column: pd.Series, variable: Variable, package: str
) -> tuple[pd.Series, Variable]:
    """Return floats or strings, and the metadata that applies to them."""
    column = _to_numpy_dtype(column)
    if column.dtype.kind in "mM":
        numbers, display_format = temporal.encode_column(column, package, variable.display_format)
        return numbers, replace(variable, display_format=display_format)
    is_integer = column.dtype.kind in "iub"
    # An integer that float64 would round is written as text.
    if column.dtype.kind in "fb" or (is_integer and not (column.abs() > _MAX_EXACT_INTEGER).any()):
        numbers = pd.Series(column.to_numpy(float, na_value=np.nan), column.index)
        if variable.storage_type == "string":
            variable = Variable(variable.label)
        if variable.storage_type is None and is_integer:
            variable = replace(variable, storage_type="int32")
        return numbers, variable
    texts = column.astype(object).map(str, na_action="ignore").astype(object).fillna("")
    if variable.storage_type not in ("string", None):
        variable = Variable(variable.label)
    if package != "Stata" and len(texts):
        # pyreadstat takes a column's width from its longest value. Trailing blanks are padding.
        padding = variable.storage_width - len(texts.iloc[0].encode())
        texts.iloc[0] += " " * padding
    if package == "SPSS":  # a string's format must equal its width
        variable = replace(variable, display_format=None)
    return texts, variable


def _to_numpy_dtype(column: pd.Series) -> pd.Series:
    """Convert dates to UTC without a zone, and times of day to durations."""
    if column.dtype.kind not in "iufbmM":
        is_text = column.dtype == object and column.isna().all()
        column = column.astype(object) if is_text else column.astype(object).infer_objects()
        inferred_type = pd.api.types.infer_dtype(column)
        if inferred_type == "time":
            column = pd.to_timedelta(column.map(dt.time.isoformat, na_action="ignore"))
        elif inferred_type in ("integer", "floating", "mixed-integer-float", "boolean"):
            column = column.convert_dtypes()
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).astype("datetime64[us]")
    return column.astype("timedelta64[us]") if column.dtype.kind == "m" else column


def _decode_tags(column: pd.Series, tags: dict[float, str], number_type: type) -> pd.Series:
    """Return numbers of `number_type` and tag characters, as pyreadstat takes them."""
    if column.dtype.kind != "f" or (number_type is float and not column.isin(tags).any()):
        return column
    values = [
        None if np.isnan(number) else tags.get(number) or number_type(number) for number in column
    ]
    return pd.Series(values, column.index, object)


def _is_stata_long(column: pd.Series) -> bool:
    numbers = column[~column.isin(_TAGS_BY_CODE)].dropna()
    is_valid = (numbers % 1 == 0) & (numbers.abs() <= _MAX_STATA_LONG)
    return not numbers.empty and bool(is_valid.all())


def _is_xport_5_compatible(cells: pd.DataFrame, codebook: Codebook, table_name: str) -> bool:
    """Return whether names have at most 8 bytes, labels 40 and strings 200, as in version 5."""
    display_formats = _collect_attribute(codebook, "display_format").values()
    informats = _collect_attribute(codebook, "informat").values()
    format_names = [text.rstrip("0123456789.") for text in (*display_formats, *informats)]
    texts_by_limit = {
        8: [table_name, *cells, *format_names],
        40: list(_collect_attribute(codebook, "label").values()),
        200: [text for name in cells if cells[name].dtype == object for text in set(cells[name])],
    }
    return all(
        len(text.encode()) <= max_bytes
        for max_bytes, texts in texts_by_limit.items()
        for text in texts
    )


def _get_table_name(path: Path, codebook: Codebook) -> str:
    """Return the input's data set name, or else a valid name from the stem of `path`."""
    stem_name = re.sub(r"^(?=\d)|[^A-Z0-9_]", "_", path.stem.upper())[:8]
    return codebook.table_name or stem_name


def _collect_attribute(codebook: Codebook, attribute: str) -> dict[str, Any]:
    values = {name: getattr(variable, attribute) for name, variable in codebook.variables.items()}
    return {name: value for name, value in values.items() if value}
