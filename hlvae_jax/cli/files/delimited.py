"""Read and write CSV files, with every input cell as a string so that it is written back unchanged.

`pyarrow.csv` does not replace the `csv` module, because it silently accepts stray and unclosed
quotes, keeps the quotes of a field that follows a space, and quotes every string that it writes.
"""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hlvae_jax.cli.files import formats, parquet
from hlvae_jax.cli.files.records import MAX_HEADER_SEARCH_ROWS, Record, build_table
from hlvae_jax.cli.files.statistical import temporal
from hlvae_jax.table.frames.column import format_list, normalize_label

_DELIMITERS = ",;\t|"
_BYTE_ORDER_MARK = "\ufeff"
_MAX_FIELD_SIZE = 2**31 - 1  # the csv module stores its limit in a C long
_MAX_EXCERPT_LENGTH = 80  # of a line that a message quotes
_TAR_SUFFIXES = ".tar", ".tar.gz", ".tar.bz2", ".tar.xz"


class CsvTable(NamedTuple):
    """The contents of a CSV file. `body` holds strings, and is indexed by row number."""

    header: list[str]
    body: pd.DataFrame
    delimiter: str
    has_bom: bool


def read_table(
    path: Path, key_names: Sequence[str], column_names: Sequence[str], encoding: str
) -> CsvTable:
    """Return the table whose header is the line that contains the most `column_names`.

    `key_names` are the subject columns, if any, and then the time column.
    """
    text = _read_text(path, encoding)
    codec_strips_bom = codecs.lookup(encoding).name in ("utf-8-sig", "utf-16")
    has_bom = codec_strips_bom or text.startswith(_BYTE_ORDER_MARK)
    # A concatenation of files has a byte-order mark at the start of each.
    lines = io.StringIO(re.sub(f"(?m)^{_BYTE_ORDER_MARK}", "", text), newline="").readlines()

    csv.field_size_limit(max(min(len(text), _MAX_FIELD_SIZE), csv.field_size_limit()))
    header_index, dialect = _find_header(lines, column_names, text)
    if re.search(r'\\"[^,;\t|\r\n"]', text):  # R's write.table escapes a quote with a backslash
        dialect["escapechar"] = "\\"
    records = list(_parse_records(lines, header_index, dialect))
    header, body = build_table(records, key_names, dialect["delimiter"], lines)
    return CsvTable(header, body, dialect["delimiter"], has_bom)


def write_table(
    path: Path,
    cells: pd.DataFrame,
    header: list[str],
    *,
    delimiter: str,
    has_bom: bool,
    decimal_mark: str,
    missing_text: str,
) -> None:
    """Write `cells` in UTF-8. The suffixes of `path` select compression, and tabs for ".tsv"."""
    is_tab_separated = ".tsv" in map(str.lower, path.suffixes[-2:])
    method = formats.COMPRESSION_METHODS.get(path.suffix.lower())
    compression = {"method": method, "archive_name": path.stem} if method == "zip" else method
    frame = pd.DataFrame({name: _format_column(column) for name, column in cells.items()})
    # In memory, because pandas does not close its archive after a failed write.
    buffer = io.BytesIO()
    frame.to_csv(
        buffer,
        sep="\t" if is_tab_separated else delimiter,
        header=header,
        index=False,
        na_rep=missing_text,
        encoding="utf-8-sig" if has_bom else "utf-8",
        compression=compression,
        decimal=decimal_mark,
        float_format=_format_float,
    )
    path.write_bytes(buffer.getvalue())


def _read_text(path: Path, encoding: str) -> str:
    try:
        content = io.BytesIO(_read_decompressed(path))
        return io.TextIOWrapper(content, encoding, newline="").read()
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. If it is compressed, end its name in .gz, .zip or "
            "the like. Otherwise save it as CSV in UTF-8, or name its encoding, such as "
            "--encoding cp1252 (Western Windows) or --encoding utf-16."
        ) from error
    except Exception as error:  # each compression module has its own exception types
        raise ValueError(f"Cannot read {path}: {error}. Copy or export it again.") from error


def _read_decompressed(path: Path) -> bytes:
    """Return the content of `path`, decompressed by the method that its suffix names."""
    if path.name.lower().endswith(_TAR_SUFFIXES):
        with tarfile.open(path) as tar_archive:
            member = tar_archive.extractfile(_get_only_member(tar_archive.getnames()))
            return member.read() if member else b""
    match path.suffix.lower():
        case ".zip":
            with zipfile.ZipFile(path) as zip_archive:
                return zip_archive.read(_get_only_member(zip_archive.namelist()))
        case ".gz":
            return gzip.decompress(path.read_bytes())
        case ".bz2":
            return bz2.decompress(path.read_bytes())
        case ".xz":
            return lzma.decompress(path.read_bytes())
        case ".zst":
            from compression import zstd  # some builds of Python lack it

            return zstd.decompress(path.read_bytes())
    return path.read_bytes()


def _get_only_member(member_names: list[str]) -> str:
    if len(member_names) != 1:
        raise ValueError(f"the archive must hold one file, but holds [{format_list(member_names)}]")
    return member_names[0]


def _find_header(
    lines: list[str], column_names: Sequence[str], text: str
) -> tuple[int, dict[str, Any]]:
    """Return the line index and the `csv.reader` options that match the most `column_names`."""
    name_keys = set(map(normalize_label, column_names))
    nonblank_indices = (index for index, line in enumerate(lines) if line.strip())
    candidate_indices = list(islice(nonblank_indices, MAX_HEADER_SEARCH_ROWS))
    best_header = None
    max_match_count = 0
    for delimiter in _DELIMITERS:
        has_space_before_quote = f'{delimiter} "' in text
        dialect: dict[str, Any] = {
            "delimiter": delimiter,
            "skipinitialspace": has_space_before_quote,
        }
        for line_index in candidate_indices:
            # A quoted heading can span several lines.
            candidate_lines = lines[line_index : line_index + MAX_HEADER_SEARCH_ROWS]
            fields = next(csv.reader(candidate_lines, **dialect))
            match_count = len(name_keys & set(map(normalize_label, fields)))
            if match_count > max_match_count:
                max_match_count = match_count
                best_header = line_index, dialect
    if best_header is None:
        excerpts = [lines[index].strip()[:_MAX_EXCERPT_LENGTH] for index in candidate_indices[:1]]
        raise ValueError(
            f"No row of the file names the columns {format_list(column_names)}. It starts with "
            f"[{format_list(excerpts)}]. Check the header, and separate the cells with commas, "
            "semicolons, tabs or vertical bars."
        )
    return best_header


def _parse_records(lines: list[str], start_index: int, dialect: dict[str, Any]) -> Iterator[Record]:
    reader = csv.reader(islice(lines, start_index, None), strict=True, **dialect)
    line_number = start_index + 1
    try:
        for fields in reader:
            yield Record(fields, line_number)
            line_number = start_index + reader.line_num + 1
    except csv.Error as error:
        excerpt = lines[line_number - 1].strip()[:_MAX_EXCERPT_LENGTH]
        raise ValueError(
            f"Line {line_number} has a stray quote ({error}): {excerpt!r}. Remove it, or put the "
            "cell in quotes and double the one inside."
        ) from error


def _format_column(column: pd.Series) -> pd.Series:
    """Return durations and Arrow's numbers as text, and any other column unchanged."""
    if column.dtype.kind == "m":
        durations = column.astype("timedelta64[us]")
        return durations.map(temporal.format_duration, na_action="ignore").astype(object)
    return parquet.format_arrow_column(column)


def _format_float(number: float) -> str:
    """Return the shortest text that parses to `number`."""
    return str(number).removesuffix(".0")
