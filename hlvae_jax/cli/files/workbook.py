"""Read one sheet of an Excel workbook, and write one in which text is never a formula."""

import datetime as dt
import io
import math
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hlvae_jax.cli.files.records import MAX_HEADER_SEARCH_ROWS, Record, build_table
from hlvae_jax.table.frames.column import format_list, normalize_label

# The limits of Excel.
_MAX_ROWS = 1_048_576
_MAX_COLUMNS = 16_384
_MAX_TEXT_LENGTH = 32_767
_MAX_DIGITS = 15
_MIN_YEAR = 1900
_MAX_YEAR = 9999


class _WorkbookCell(NamedTuple):
    value: Any = None
    number_format: str | None = None
    is_uncomputed: bool = False  # a formula with no saved result; `value` is its text


@dataclass(frozen=True)
class ColumnMetadata:
    """The original cells of a column, with the types and formats that its Series lacks."""

    header: _WorkbookCell | None = None
    cells: Mapping[int, _WorkbookCell] = field(default_factory=dict)  # by row number; none is empty

    @property
    def uncomputed_rows(self) -> list[int]:
        """The numbers of the rows whose formula has no saved result."""
        return [row for row, cell in self.cells.items() if cell.is_uncomputed]

    @property
    def is_all_text(self) -> bool:
        """Whether no cell holds a number, a date, a duration or a boolean."""
        return all(isinstance(cell.value, str) for cell in self.cells.values())


def read_table(
    path: Path, key_names: Sequence[str], names: Sequence[str], title: str | None
) -> tuple[list[str], list[pd.Series], list[ColumnMetadata]]:
    """Return the header, the columns and their metadata.

    They are those of the sheet `title`, or if that is None, of the sheet whose header contains the
    most `names`. `key_names` are the subject columns, if any, and then the time column.
    """
    sheets = _read_sheets(path)
    title, header_index = _find_header(path, sheets, names, title)
    column_count = max(map(len, sheets[title]))
    rows = [
        row + [_WorkbookCell()] * (column_count - len(row)) for row in sheets[title][header_index:]
    ]
    records = [
        Record([_to_text(cell.value) for cell in row], line_number)
        for line_number, row in enumerate(rows, header_index + 1)
    ]
    header, body = build_table(records, key_names, ",")
    columns = []
    metadata = []
    for column_index, texts in body.items():
        cells = {number: rows[number - 1][column_index] for number in texts.dropna().index}
        columns.append(_build_column(texts, cells))
        metadata.append(ColumnMetadata(rows[0][column_index], cells))
    return header, columns, metadata


def write_table(path: Path, cells: pd.DataFrame, metadata: Sequence[ColumnMetadata]) -> None:
    """Write one sheet, with the header in its first row."""
    from openpyxl import Workbook
    from openpyxl.cell.cell import WriteOnlyCell

    if len(cells) >= _MAX_ROWS or cells.shape[1] > _MAX_COLUMNS:
        raise ValueError(
            f"{len(cells):,} rows of {cells.shape[1]:,} columns do not fit in a workbook. Write "
            "Parquet or CSV."
        )
    columns = [
        _encode_column(name, column, column_metadata)
        for (name, column), column_metadata in zip(cells.items(), metadata, strict=True)
    ]
    book = Workbook(write_only=True)
    sheet = book.create_sheet("data")

    def build_cell(source: _WorkbookCell) -> Any:
        cell = WriteOnlyCell(sheet, source.value)
        if isinstance(source.value, str):
            cell.data_type = "s"
        elif isinstance(source.value, float):  # openpyxl would write 16 digits; float64 has 17
            cell.value = repr(source.value)
            cell.data_type = "n"
        if source.number_format:
            cell.number_format = source.number_format
        return cell

    # openpyxl streams the sheet to a temporary file, and closes neither that nor its archive
    # after a failed write. Their finalizers would fail again and print a traceback.
    try:
        with _use_temporary_directory(path.parent):
            for row in zip(*columns, strict=True):
                sheet.append(list(map(build_cell, row)))
            sheet.close()
    except OSError:
        with suppress(Exception):
            sheet.close()
        raise
    buffer = io.BytesIO()
    book.save(buffer)
    path.write_bytes(buffer.getvalue())


@contextmanager
def _use_temporary_directory(directory: Path) -> Iterator[None]:
    """Create temporary files in `directory`, from which an interrupt or a failure removes them."""
    previous_directory = tempfile.tempdir
    tempfile.tempdir = str(directory)
    try:
        yield
    finally:
        tempfile.tempdir = previous_directory


def _read_sheets(path: Path) -> dict[str, list[list[_WorkbookCell]]]:
    """Return each sheet's rows. A formula gives its saved result, or its text if it has none."""
    from openpyxl import load_workbook
    from openpyxl.cell.read_only import EMPTY_CELL

    def load_cells(*, data_only: bool) -> dict[str, list[Any]]:
        # openpyxl warns about features that it would drop if it saved this workbook.
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(not supported|default style|stylesheet)")
            sheets = load_workbook(file, read_only=True, data_only=data_only).worksheets
            for sheet in sheets:
                sheet.reset_dimensions()  # some programs store incorrect dimensions
            return {sheet.title: list(sheet.rows) for sheet in sheets}

    def has_no_result(cell: Any) -> bool:
        # A formula whose result is "" also has the value None, but its type is "str".
        return cell is not EMPTY_CELL and cell.value is None and cell.data_type != "str"

    def convert_cell(result: Any, formula: Any) -> _WorkbookCell:
        if has_no_result(result) and formula.data_type == "f":
            return _WorkbookCell(getattr(formula.value, "text", formula.value), is_uncomputed=True)
        try:
            return _WorkbookCell(result.value, result.number_format)
        except IndexError:  # the cell refers to a style that the workbook does not define
            return _WorkbookCell(result.value)

    try:
        results = load_cells(data_only=True)
        all_cells = (cell for rows in results.values() for row in rows for cell in row)
        formulas = load_cells(data_only=False) if any(map(has_no_result, all_cells)) else results
        sheets = {}
        for title, result_rows in results.items():
            sheets[title] = [
                list(map(convert_cell, result_row, formula_row, strict=True))
                for result_row, formula_row in zip(result_rows, formulas[title], strict=True)
            ]
        return sheets
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own types
        raise ValueError(
            f"Cannot read {path}: {error}. Save it again as .xlsx, with no password."
        ) from error


def _find_header(
    path: Path,
    sheets: Mapping[str, list[list[_WorkbookCell]]],
    names: Sequence[str],
    title: str | None,
) -> tuple[str, int]:
    """Return the sheet title and the row index of the first row that has the most `names`."""
    if title is not None and title not in sheets:
        raise ValueError(f"{path} has no sheet {title!r}, only {format_list(list(sheets), 20)}.")
    name_keys = set(map(normalize_label, names))
    match_counts = {}
    for sheet_title in sheets if title is None else [title]:
        for row_index, row in enumerate(sheets[sheet_title][:MAX_HEADER_SEARCH_ROWS]):
            cell_keys = {normalize_label(_to_text(cell.value)) for cell in row}
            match_counts[sheet_title, row_index] = len(name_keys & cell_keys)
    max_count = max(match_counts.values(), default=0)
    if not max_count:
        raise ValueError(
            f"No row of {path} names the columns {format_list(names)}. Check the header."
        )
    candidates = [location for location, count in match_counts.items() if count == max_count]
    titles = list(dict(candidates))
    if len(titles) > 1:
        raise ValueError(f"The sheets {format_list(titles)} all hold such a table. Pass --sheet.")
    return candidates[0]


def _build_column(texts: pd.Series, cells: Mapping[int, _WorkbookCell]) -> pd.Series:
    """Return numbers, dates or durations if all `cells` have that type, and otherwise `texts`."""
    values = pd.Series([cell.value for cell in cells.values()], list(cells), object)
    value_types = set(map(_get_value_type, values))
    if value_types == {"number"}:
        is_integer = all(value % 1 == 0 and abs(value) < 2**63 for value in values)
        return values.astype("Int64" if is_integer else float).reindex(texts.index)
    if value_types == {"date"}:
        return pd.to_datetime(values).reindex(texts.index)
    if value_types == {"duration"}:
        return pd.to_timedelta(values.map(_normalize_value)).reindex(texts.index)
    return texts


def _encode_column(name: str, column: pd.Series, metadata: ColumnMetadata) -> list[_WorkbookCell]:
    """Return the header's cell and the column's, with the types and formats of the input's."""
    cells_by_key = {key: cell for cell in metadata.cells.values() for key in _get_lookup_keys(cell)}
    format_counts = Counter(
        (_get_value_type(cell.value), cell.number_format) for cell in metadata.cells.values()
    )
    # The most common format of each type comes last, and so replaces the others.
    default_formats = dict(pair for pair, _ in reversed(format_counts.most_common()))

    def encode_value(row_number: int, value: Any) -> _WorkbookCell:
        source_cell = metadata.cells.get(row_number, _WorkbookCell())
        if isinstance(value, str | int | float | dt.date | dt.timedelta):
            if value in _get_lookup_keys(source_cell):
                return source_cell
            if value in cells_by_key:
                return cells_by_key[value]
        value = value if _is_excel_value(value) else _format_as_text(name, value)
        return _WorkbookCell(value, default_formats.get(_get_value_type(value)))

    header = (
        _WorkbookCell(_format_as_text(name, name)) if metadata.header is None else metadata.header
    )
    rows = zip(column.index, column.tolist(), column.isna(), strict=True)
    body = [
        _WorkbookCell() if is_missing else encode_value(row_number, value)
        for row_number, value, is_missing in rows
    ]
    return [header, *body]


def _get_lookup_keys(cell: _WorkbookCell) -> tuple[Any, str]:
    """Return the values that `cell` is read as in a typed column and in a text column."""
    return _normalize_value(cell.value), _to_text(cell.value)


def _is_excel_value(value: Any) -> bool:
    """Return whether Excel stores `value` unchanged, as something other than text."""
    if _get_value_type(value) == "text":
        return False
    if isinstance(value, dt.date):
        return _MIN_YEAR <= value.year <= _MAX_YEAR
    if isinstance(value, int):
        return abs(value) < 10**_MAX_DIGITS
    return not isinstance(value, float) or math.isfinite(value)


def _format_as_text(column_name: str, value: Any) -> str:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    text = value.isoformat() if isinstance(value, dt.datetime) else str(value)
    if len(text) > _MAX_TEXT_LENGTH or ILLEGAL_CHARACTERS_RE.search(text):
        raise ValueError(
            f"Column {column_name!r} holds {text[:40]!r}, which a workbook cannot store. Write CSV."
        )
    return text


def _get_value_type(value: Any) -> str:
    if getattr(value, "tzinfo", None):
        return "text"
    if isinstance(value, dt.date):
        return "date"
    if isinstance(value, dt.time | dt.timedelta):
        return "duration"
    if isinstance(value, bool):
        return "boolean"
    return "number" if isinstance(value, int | float) else "text"


def _normalize_value(value: Any) -> Any:
    """Return a time of day as the duration since midnight, which is what Excel stores."""
    return pd.Timedelta(value.isoformat()) if isinstance(value, dt.time) else value


def _to_text(value: Any) -> str:
    return "" if value is None else str(value)
