"""Read and write a table file of any format, with its cells as the file stores them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
import pyarrow as pa

from hlvae_jax.cli.files import delimited, formats, parquet, workbook
from hlvae_jax.cli.files.statistical import reader, writer
from hlvae_jax.cli.files.statistical.codebook import Codebook, convert_table
from hlvae_jax.files import write_atomically
from hlvae_jax.table.frames.column import normalize_label


@dataclass(frozen=True, eq=False)
class RawTable:
    """The unparsed cells of a file, and the metadata that is needed to write them back.

    Every cell of a CSV file is a string. A column of another format has a dtype or holds strings.
    The cells are indexed by the row numbers that error messages give.
    """

    raw_cells: pd.DataFrame
    headings: dict[str, str]  # by column name, the heading exactly as the file has it
    file_format: str = "CSV"
    delimiter: str = ","
    has_bom: bool = False
    arrow_schema: pa.Schema | None = None
    codebook: Codebook = field(default_factory=Codebook)
    workbook_columns: dict[str, workbook.ColumnMetadata] = field(default_factory=dict)

    @property
    def data_column_names(self) -> list[str]:
        """The names of the columns that have a heading and are not a stored pandas index."""
        schema = self.arrow_schema
        index_names = [] if schema is None else parquet.get_index_columns(schema)
        return [
            name
            for name, heading in self.headings.items()
            if heading.strip() and heading not in index_names
        ]

    @property
    def is_untyped(self) -> bool:
        """Whether the format has no column types, so that text such as NA can mean missing."""
        return self.file_format in ("CSV", "Excel")


def read_table(
    path: Path,
    key_names: Sequence[str],
    other_names: Sequence[str],
    encoding: str | None = None,
    sheet_title: str | None = None,
) -> RawTable:
    """Return the table in `path` whose header contains `key_names` and `other_names`.

    `key_names` are the subject columns, if any, and then the time column, if any. A heading
    matches a name in any case, and its column then takes that name. `sheet_title` selects a
    worksheet of a workbook.
    """
    path = path.expanduser()
    names = list(dict.fromkeys([*key_names, *other_names]))
    file_format = formats.get_input_format(path)

    def build_table(
        header: Sequence[str], columns: Sequence[pd.Series], row_offset: int
    ) -> RawTable:
        headings = _match_headings(header, names)
        cells = pd.DataFrame(dict(zip(headings, columns, strict=True)))
        return RawTable(cells.set_axis(cells.index + row_offset), headings, file_format)

    match file_format:
        case "Parquet":
            columns, schema = parquet.read_table(path)
            return replace(build_table(schema.names, columns, row_offset=1), arrow_schema=schema)
        case "Excel":
            header, columns, metadata = workbook.read_table(path, key_names, names, sheet_title)
            table = build_table(header, columns, row_offset=0)
            return replace(table, workbook_columns=dict(zip(table.headings, metadata, strict=True)))
        case "CSV":
            csv_table = delimited.read_table(path, key_names, names, encoding or "utf-8")
            headings = _match_headings(csv_table.header, names)
            cells = csv_table.body.set_axis(list(headings), axis=1)
            return RawTable(cells, headings, "CSV", csv_table.delimiter, csv_table.has_bom)
        case _:
            cells, codebook = reader.read_table(path, file_format, encoding)
            columns = [cells[heading] for heading in cells]
            return replace(build_table(list(cells), columns, row_offset=1), codebook=codebook)


def write_table(
    path: Path, cells: pd.DataFrame, source: RawTable, decimal_mark: str, missing_text: str = ""
) -> None:
    """Write `cells` to `path` atomically, with the headings and the metadata of `source`.

    The suffix of `path` selects the format. `decimal_mark` and `missing_text` apply only to CSV.
    """
    output_format = formats.get_output_format(path)
    has_same_rows = cells.index.equals(source.raw_cells.index)
    has_same_columns = cells.columns.equals(source.raw_cells.columns)
    header = [source.headings.get(name, name) for name in cells]
    nonempty_header = [heading or name for heading, name in zip(header, cells, strict=True)]
    workbook_columns = [
        source.workbook_columns.get(name, workbook.ColumnMetadata()) for name in cells
    ]
    cells, codebook = convert_table(
        cells.set_axis(nonempty_header, axis=1),
        source.codebook,
        output_format,
        supports_labels=path.suffix.lower() != ".xpt",
    )
    if source.file_format == "Parquet" and output_format not in ("Parquet", "CSV"):
        cells = pd.DataFrame(
            {name: parquet.cast_decimals(column) for name, column in cells.items()}
        )

    with write_atomically(path) as temporary_path:
        if output_format == "Parquet":
            parquet.write_table(
                temporary_path,
                cells,
                source.arrow_schema,
                has_source_axes=has_same_rows and has_same_columns,
            )
        elif output_format == "Excel":
            workbook.write_table(temporary_path, cells, workbook_columns)
        elif output_format in formats.STATISTICAL_PACKAGES:
            writer.write_table(temporary_path, output_format, cells, codebook)
        else:
            delimited.write_table(
                temporary_path,
                cells,
                header,
                delimiter=source.delimiter,
                has_bom=source.has_bom,
                decimal_mark=decimal_mark,
                missing_text=missing_text,
            )


def _match_headings(header: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Return the headings by column name, which is the matching one of `names` if there is one."""
    unmatched_names = {normalize_label(name): name for name in names if name not in header}
    headings = {}
    for column_number, heading in enumerate(header, 1):
        if heading in names:
            name = heading
        else:
            name = unmatched_names.get(normalize_label(heading), heading.strip())
        if name in headings:
            raise ValueError(f"The file has several columns called {name!r}. Rename or drop them.")
        headings[name or f"column {column_number}"] = heading
    return headings
