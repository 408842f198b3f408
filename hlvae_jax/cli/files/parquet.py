"""Read and write Parquet files. Each column is written with the Arrow type that it was read in."""

from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq


def read_table(path: Path) -> tuple[list[pd.Series], pa.Schema]:
    """Return the columns, as strings, categoricals or Arrow arrays, and the file's schema."""
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"Cannot read {path}: {error} Export it again.") from error
    return list(map(_to_series, table.columns)), table.schema


def write_table(
    path: Path, cells: pd.DataFrame, source_schema: pa.Schema | None, *, has_source_axes: bool
) -> None:
    """Write `cells`, casting each column to its type in `source_schema` if that is lossless.

    The schema's metadata describes the pandas index and dtypes, so it is written only if
    `has_source_axes`: if `cells` has the rows and the columns of the source.
    """
    source_fields = {field.name: field for field in source_schema or ()}
    arrays = []
    fields = []
    for name, column in cells.items():
        # An Arrow column distinguishes NaN from null. In any other column, NaN is missing.
        array = pa.array(column, from_pandas=not isinstance(column.dtype, pd.ArrowDtype))
        field = source_fields.get(name, pa.field(name, array.type))
        if array.type != field.type and not pa.types.is_floating(array.type):
            with suppress(pa.ArrowException):
                array = array.cast(field.type)
        is_nullable = field.nullable or array.null_count > 0
        arrays.append(array)
        fields.append(field.with_type(array.type).with_nullable(is_nullable))
    metadata = source_schema.metadata if source_schema and has_source_axes else None
    pq.write_table(pa.table(arrays, schema=pa.schema(fields, metadata)), path)


def get_index_columns(schema: pa.Schema) -> list[str]:
    """Return the names of the columns in which pandas stored the index of a frame."""
    index_descriptors = (schema.pandas_metadata or {}).get("index_columns", [])
    # A RangeIndex has no column, and its descriptor is a dictionary.
    return [descriptor for descriptor in index_descriptors if isinstance(descriptor, str)]


def format_arrow_column(column: pd.Series) -> pd.Series:
    """Return an Arrow column as objects, with numbers as exact text, and any other unchanged."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    if column.dtype.kind in "iuf":
        column = pa.array(column).cast(pa.string()).to_pandas().set_axis(column.index)
    return column.astype(object)


def cast_decimals(column: pd.Series) -> pd.Series:
    """Return decimals as floats if that loses no digit, and any other column unchanged."""
    if column.dtype.type is not Decimal:
        return column
    is_exact = all(Decimal(str(float(value))) == value for value in column.dropna())
    return column.map(float, na_action="ignore").astype(float) if is_exact else column


def _to_series(column: pa.ChunkedArray) -> pd.Series:
    if pa.types.is_dictionary(column.type):
        return column.to_pandas()
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return column.to_pandas().astype(object)
    return column.to_pandas(types_mapper=pd.ArrowDtype)
