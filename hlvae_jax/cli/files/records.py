"""Build a table from the records of a CSV file or a worksheet, without those that are not data."""

import re
import warnings
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import pandas as pd

from hlvae_jax.table.frames.column import format_list, normalize_label

DEFAULT_MISSING_CODES = "NA", "N/A", "#N/A", "NaN", "NULL", "\\N", ".", "?"
# The casefolded codes for a column of numbers or dates. In another, a dash can be a valid label.
NUMERIC_COLUMN_MISSING_CODES = {
    *("-", "--", "–", "—", "missing"),
    *map(str.casefold, DEFAULT_MISSING_CODES),
}
MAX_HEADER_SEARCH_ROWS = 100  # a title block above the header is far shorter
FIRST_ROW_NUMBER = 2  # rows are numbered as in a spreadsheet whose header is row 1

_PATTERN_SAMPLE_ROWS = 20  # the last rows, with which a possibly truncated row is compared
_SUMMARY_PATTERN = re.compile(r"(?i)((grand )?total|sum|mean|average)s?\b")
_NOTE_PATTERN = re.compile(r"(?i)(source|note)s?\s*:")
_NUMBER_OR_DATE_PATTERN = re.compile(r"[+-]?\d[\d.,/: -]*")


class Record(NamedTuple):
    """The fields of one row, and the line of the file on which that row starts."""

    fields: list[str]
    line_number: int


def build_table(
    records: list[Record], key_names: Sequence[str], delimiter: str, lines: Sequence[str] = ()
) -> tuple[list[str], pd.DataFrame]:
    """Return the header, which is the first of `records`, and the data rows as strings.

    `key_names` are the subject columns, if any, and then the time column. `lines` are those of a
    CSV file. The frame is indexed by row number, and has NaN for an empty field. It omits empty
    rows, repeated headers, a row of units, and footers.
    """
    header = records[0].fields
    body = records[1:]
    column_count = max(number for number, heading in enumerate(header, 1) if heading.strip())
    heading_keys = list(map(normalize_label, header[:column_count]))
    key_indices = [
        heading_keys.index(key) for key in map(normalize_label, key_names) if key in heading_keys
    ]
    rows = {
        row_number: record
        for row_number, record in enumerate(body, FIRST_ROW_NUMBER)
        if record.fields != header and "".join(record.fields).strip()
    }
    if key_names and len(key_indices) == len(key_names):
        if lines:
            _check_multiline_records(body, lines, delimiter, column_count, key_indices[-1])
        _drop_annotation_rows(rows, key_indices, column_count)
    for record in rows.values():
        if len(record.fields) != column_count:
            _check_field_count(record, column_count, delimiter)
    frame = pd.DataFrame(
        [record.fields[:column_count] for record in rows.values()],
        index=list(rows),
        columns=range(column_count),
        dtype=object,
    )
    return header[:column_count], frame.mask(frame == "")


def _check_multiline_records(
    records: list[Record], lines: Sequence[str], delimiter: str, column_count: int, time_index: int
) -> None:
    """Raise if two stray quotes have merged the rows between them into one field."""

    def is_data_row(line: str) -> bool:
        fields = line.split(delimiter)
        return len(fields) >= column_count and bool(re.search(r"\d", fields[time_index]))

    last_line_numbers = [record.line_number - 1 for record in records[1:]] + [len(lines)]
    for record, last_line_number in zip(records, last_line_numbers, strict=False):
        if record.line_number == last_line_number:
            continue
        record_lines = lines[record.line_number - 1 : last_line_number]
        if sum(map(is_data_row, record_lines)) > 1:
            raise ValueError(
                f"A quote opens in line {record.line_number} and closes in line "
                f"{last_line_number}, but those lines look like rows. Remove each stray quote, or "
                "put its cell in quotes and double it."
            )


def _check_field_count(record: Record, column_count: int, delimiter: str) -> None:
    """Raise if `record` has too few fields, or surplus fields that are not blank."""
    if len(record.fields) < column_count:
        raise ValueError(
            f"Line {record.line_number} has {len(record.fields)} cells, but the header has "
            f"{column_count}: {format_list(record.fields)}. Add the empty cells; or if the file is "
            "truncated, copy it again."
        )
    if "".join(record.fields[column_count:]).strip():
        raise ValueError(
            f"Line {record.line_number} has more cells than the header has names. Name every "
            f"column, and put quotes around a value that holds {delimiter!r}."
        )


def _drop_annotation_rows(
    rows: dict[int, Record], key_indices: Sequence[int], column_count: int
) -> None:
    """Delete a first row of units, and final rows of notes or totals, from `rows`, and warn.

    `key_indices` are the column indices of any subject columns and then of the time column.
    """
    row_numbers = list(rows)

    def get_fields(row_number: int) -> list[str]:
        """Return the stripped fields, padded so that every column index is valid."""
        return [field.strip() for field in rows[row_number].fields] + [""] * column_count

    def has_all_keys(fields: list[str]) -> bool:
        return all(fields[index] for index in key_indices)

    def has_one_value(fields: list[str]) -> bool:
        return sum(map(bool, fields)) == 1

    def get_digit_pattern(row_number: int) -> str:
        return re.sub(r"\d", "0", get_fields(row_number)[0])

    def is_visit(row_number: int) -> bool:
        """Return whether the row's time has a digit, or another row has its subject or time."""
        fields = get_fields(row_number)
        if has_all_keys(fields) and re.search(r"\d", fields[key_indices[-1]]):
            return True
        if _SUMMARY_PATTERN.fullmatch(fields[0]) or has_one_value(fields):
            return False
        other_rows = (get_fields(number) for number in row_numbers if number != row_number)
        return any(
            fields[index] and fields[index] == other_fields[index]
            for other_fields in other_rows
            for index in key_indices
        )

    def is_truncated(row_number: int) -> bool:
        """Return whether the row is short, and its first field resembles those of other rows."""
        pattern = get_digit_pattern(row_number)
        last_patterns = map(get_digit_pattern, row_numbers[-_PATTERN_SAMPLE_ROWS:])
        match_count = sum(other_pattern.startswith(pattern) for other_pattern in last_patterns)
        return len(rows[row_number].fields) < column_count and match_count > 1

    def is_footer(row_number: int) -> bool:
        fields = get_fields(row_number)
        if _NOTE_PATTERN.match(fields[0]):
            return True
        is_single_field = has_one_value(fields) and not is_truncated(row_number)
        is_summary = bool(_SUMMARY_PATTERN.match(fields[0]))
        return (is_single_field or is_summary) and not is_visit(row_number)

    def is_unit_row(row_number: int) -> bool:
        """Return whether the row has no number, and lacks a key or has text above numbers."""
        fields = get_fields(row_number)
        if any(map(_NUMBER_OR_DATE_PATTERN.fullmatch, fields)) or is_visit(row_number):
            return False
        text_indices = [
            index
            for index, field in enumerate(fields[:column_count])
            if field
            and field.casefold() not in NUMERIC_COLUMN_MISSING_CODES
            and index not in key_indices
        ]
        next_rows = map(get_fields, row_numbers[1:MAX_HEADER_SEARCH_ROWS])
        is_above_numbers = any(
            _NUMBER_OR_DATE_PATTERN.fullmatch(next_fields[index])
            for next_fields in next_rows
            for index in text_indices
        )
        return is_above_numbers or not has_all_keys(fields)

    dropped_numbers = sorted(takewhile(is_footer, reversed(row_numbers)))
    if len(row_numbers) > len(dropped_numbers) and is_unit_row(row_numbers[0]):
        dropped_numbers.insert(0, row_numbers[0])
    if dropped_numbers:
        texts = [field for number in dropped_numbers for field in get_fields(number) if field]
        message = f"Left out {len(dropped_numbers)} row(s) of notes: {format_list(texts, 4)}."
        warnings.warn(message, stacklevel=2)
    for number in dropped_numbers:
        del rows[number]
