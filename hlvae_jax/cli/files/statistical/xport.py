"""Tagged missing values and a length check for SAS transport files, which pyreadstat lacks.

A file is a sequence of 80-byte records. The rows follow the OBS header record, with no separator,
and blanks pad the last record. A numeric missing value is its tag's character and then zeros.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from hlvae_jax.cli.files.statistical.codebook import TAG_CODES

_RECORD_LENGTH = 80
_HEADER = re.compile(rb"HEADER RECORD\*{7}(\w+) *HEADER RECORD!{7}(.{32})", re.DOTALL)


def check_length(path: Path, widths: Mapping[str, int]) -> None:
    """Raise unless the file holds one complete data set with columns of these byte `widths`."""
    _get_first_byte_views(path.read_bytes(), widths)


def read_tags(path: Path, cells: pd.DataFrame, widths: Mapping[str, int]) -> pd.DataFrame:
    """Return `cells` with the code of each tagged missing value in place of its NaN."""
    codes_by_byte = np.full(256, np.nan)
    for tag, code in TAG_CODES.items():
        codes_by_byte[ord(tag.upper())] = code
    first_bytes = _get_first_byte_views(path.read_bytes(), widths)
    cells = cells.copy()
    for name in cells.select_dtypes("number"):
        codes = codes_by_byte[first_bytes[name][: len(cells)]]
        cells[name] = cells[name].where(cells[name].notna(), codes)
    return cells


def write_tags(path: Path, cells: pd.DataFrame, widths: Mapping[str, int]) -> None:
    """Tag the missing values of the file at `path` wherever `cells` holds a tag's code."""
    bytes_by_code = {code: ord(tag.upper()) for tag, code in TAG_CODES.items()}
    content = bytearray(path.read_bytes())
    first_bytes = _get_first_byte_views(content, widths)
    for name in cells.select_dtypes("number"):
        row_indices = np.flatnonzero(cells[name].isin(bytes_by_code))
        first_bytes[name][row_indices] = cells[name].iloc[row_indices].map(bytes_by_code)
    path.write_bytes(content)


def _get_first_byte_views(
    content: bytes | bytearray, widths: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Return, for each column, a view of the first byte of each of its cells."""
    headers = [match for match in _HEADER.finditer(content) if match.start() % _RECORD_LENGTH == 0]
    row_headers = [match for match in headers if match[1] in (b"OBS", b"OBSV8")]
    if len(row_headers) > 1:
        raise ValueError(f"it holds {len(row_headers)} data sets, but must hold one")
    if not row_headers or len(content) % _RECORD_LENGTH:
        raise EOFError("it ends within a record")
    (header,) = row_headers
    body = np.frombuffer(content, np.uint8, offset=header.end())
    row_length = sum(widths.values())
    row_count = len(body) // row_length
    padding = body[row_count * row_length :]
    if (padding != ord(" ")).any():
        raise EOFError(f"it ends within row {row_count + 1}")
    # Only version 8 records the number of rows.
    declared_count = re.match(rb" *(\d+)", header[2][:15]) if header[1] == b"OBSV8" else None
    if declared_count and int(declared_count[1]) > row_count:
        raise EOFError(f"it ends after {row_count} of {int(declared_count[1])} rows")
    rows = body[: row_count * row_length].reshape(row_count, row_length)
    offsets = np.cumsum([0, *widths.values()])
    return {name: rows[:, offset] for name, offset in zip(widths, offsets, strict=False)}
