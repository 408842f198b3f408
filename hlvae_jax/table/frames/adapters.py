"""Read and write the columns of pandas and polars frames without changing their dtypes.

Neither library is imported until a frame of its type is needed. Narwhals does not replace the two
backends, because it rejects a frame with any duplicate column name, has no period, sparse or null
dtype, and does not expose the declared categories of an unordered pandas column.
"""

import difflib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlvae_jax.table.frames.column import Column, format_list

Frame = Any  # a pandas or polars DataFrame

_NULL_DTYPE = np.dtype("V")  # stands for Arrow's and polars' null dtype, which stores no values
_MAX_DECIMAL_PRECISION = 38  # of a 128-bit decimal


class Table(ABC):
    """A wrapper around a user's `frame`, which it never modifies."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.column_names = list(frame.columns)
        self.wide_source: Any = None  # a `WideSource`, if this table was reshaped from a wide table

    def __len__(self) -> int:
        return len(self.frame)

    def read_column(self, name: Any) -> Column:
        """Return the observed values of column `name`. None, NaN, NA and NaT are missing."""
        self.require_column(name)
        return self._read_column(name)

    def require_column(self, name: Any) -> None:
        """Raise ValueError unless exactly one column is called `name`."""
        if self.column_names.count(name) > 1:
            raise ValueError(f"The table has several columns called {name!r}. Rename or drop them.")
        if name not in self.column_names:
            hint = self._suggest_column(name)
            raise ValueError(
                f"The table has no column {name!r}, only {format_list(self.column_names)}. {hint}"
            )

    def build_aligned_frame(self, columns: Mapping[Any, Any]) -> Frame:
        """Return a frame that has only `columns`, with the index of this table."""
        series_by_name = {name: self.build_series(values) for name, values in columns.items()}
        return self.build_table(series_by_name).frame

    def _suggest_column(self, absent_name: Any) -> str:
        index = getattr(self.frame, "index", None)
        if absent_name in getattr(index, "names", ()):
            return "It is in the index: pass frame.reset_index()."
        names_by_key = {str(name).strip().casefold(): name for name in self.column_names}
        close_keys = difflib.get_close_matches(str(absent_name).casefold(), names_by_key, n=1)
        return f"Did you mean {names_by_key[close_keys[0]]!r}?" if close_keys else "Add it."

    @abstractmethod
    def _read_column(self, name: Any) -> Column: ...

    @abstractmethod
    def get_storage_dtype(self, name: Any) -> np.dtype:
        """Return the NumPy dtype of the values of column `name`.

        It is `str` for text, `object` if the dtype is not specific, and void for a null dtype.
        """

    @abstractmethod
    def get_decimal_digits(self, name: Any) -> tuple[int, int] | None:
        """Return the precision and the scale of column `name`, or None if it is not a decimal."""

    @abstractmethod
    def replace_values(
        self, name: Any, rows: np.ndarray, values: np.ndarray, *, widen: bool, order: Sequence = ()
    ) -> Any:
        """Return a copy of column `name` with `values` at the row indices `rows`.

        The copy keeps the column's dtype unless `widen` is true, in which case the dtype changes
        to hold `values`. A categorical dtype gains the values that it lacks, sorted by `order`.
        """

    @abstractmethod
    def build_series(self, values: Any) -> Any:
        """Return `values` as a Series of this table's library. NaN is missing."""

    @abstractmethod
    def build_time_column(self, name: Any, times: list[Any]) -> Any:
        """Return `times` as a Series. Dates take the dtype and the time zone of column `name`."""

    @abstractmethod
    def assign_columns(self, columns: Mapping[Any, Any]) -> Frame:
        """Return a copy of the frame with the Series in `columns` added or replaced."""

    @abstractmethod
    def take_rows(self, name: Any, rows: np.ndarray) -> Any:
        """Return column `name` at the row indices `rows`. The index -1 gives a missing value."""

    @abstractmethod
    def concatenate_series(self, columns: Sequence[Any]) -> Any:
        """Return the concatenation of the Series in `columns`, in their common dtype."""

    @abstractmethod
    def build_table(self, columns: Mapping[Any, Any]) -> Table:
        """Return a new table of the same library that holds the Series in `columns`."""


class _PandasTable(Table):
    @property
    def _pandas(self) -> Any:
        return sys.modules["pandas"]

    def build_aligned_frame(self, columns: Mapping[Any, Any]) -> Frame:
        return super().build_aligned_frame(columns).set_axis(self.frame.index)

    def _read_column(self, name: Any) -> Column:
        # Each operation on a Series has a fixed overhead, which dominates for a small frame.
        array = self.frame[name].array
        observed_mask = ~np.asarray(array.isna())
        observed = array[observed_mask]

        categories = None
        is_ordered = False
        if array.dtype.name == "category":
            categories = array.categories.tolist()
            is_ordered = bool(array.ordered)
            observed = array.categories.array.take(observed.codes)

        dtype = getattr(observed.dtype, "pyarrow_dtype", observed.dtype)
        has_time_zone = getattr(dtype, "tz", None) is not None
        if has_time_zone:
            observed = self.build_series(observed).dt.tz_convert(None)
        elif observed.dtype.name.startswith("period"):
            observed = observed.to_timestamp()

        values = observed.to_numpy()
        row_indices = np.flatnonzero(observed_mask)
        if values.dtype.kind == "f":  # a nullable column can hold NaN as well as NA
            is_number = ~np.isnan(values)
            values = values[is_number]
            row_indices = row_indices[is_number]
        index = self.frame.index
        return Column(
            name, values, row_indices, index, categories, is_ordered, has_time_zone=has_time_zone
        )

    def get_storage_dtype(self, name: Any) -> np.dtype:
        dtype = self.frame[name].dtype
        if dtype.type is str:
            return np.dtype(str)
        if dtype.name.startswith("null"):
            return _NULL_DTYPE
        if hasattr(dtype, "numpy_dtype"):  # nullable or Arrow
            dtype = dtype.numpy_dtype
        elif hasattr(dtype, "subtype"):  # sparse
            dtype = dtype.subtype
        return dtype if isinstance(dtype, np.dtype) else np.dtype(object)

    def get_decimal_digits(self, name: Any) -> tuple[int, int] | None:
        arrow_type: Any = getattr(self.frame[name].dtype, "pyarrow_dtype", None)
        if not hasattr(arrow_type, "precision"):
            return None
        return arrow_type.precision, arrow_type.scale

    def replace_values(
        self, name: Any, rows: np.ndarray, values: np.ndarray, *, widen: bool, order: Sequence = ()
    ) -> Any:
        pandas = self._pandas
        series = self.frame[name]
        if widen:
            series = series.astype(object)
        elif series.dtype.name == "category":
            categories = _extend_categories(list(series.cat.categories), values, order)
            if len(categories) > len(series.cat.categories):
                series = series.cat.set_categories(categories)

        dtype = series.dtype
        replacements = pandas.Series(pandas.array(values, dtype=dtype), dtype=dtype, copy=False)
        # Item assignment fails on a sparse array, and overwrites nulls in an Arrow dictionary.
        combined = pandas.concat([series, replacements], ignore_index=True)
        array = combined.array.take(_build_replacement_indices(len(series), rows))
        result = pandas.Series(array, dtype=dtype, copy=False)
        return result.infer_objects() if widen else result

    def build_series(self, values: Any) -> Any:
        return self._pandas.Series(values)

    def build_time_column(self, name: Any, times: list[Any]) -> Any:
        series = self.build_series(times)
        reference = self.frame[name]
        if reference.dtype.kind != "M" or series.dtype.kind in "iufm":
            return series
        dates = self._pandas.to_datetime(series, format="ISO8601")
        time_zone = reference.dt.tz
        if time_zone is None:
            return dates
        return dates.dt.tz_convert(time_zone) if dates.dt.tz else dates.dt.tz_localize(time_zone)

    def assign_columns(self, columns: Mapping[Any, Any]) -> Frame:
        # The index is reset, because pandas cannot align on one that has duplicate labels.
        result = self.frame.reset_index(drop=True).copy()
        new_columns = {name: series for name, series in columns.items() if name not in result}
        for name in columns.keys() - new_columns.keys():
            result[name] = columns[name]
        if new_columns:  # in one call, because pandas warns about many single insertions
            result = self._pandas.concat([result, self.build_table(new_columns).frame], axis=1)
        return result.set_axis(self.frame.index)

    def take_rows(self, name: Any, rows: np.ndarray) -> Any:
        selection = self.frame[name].reset_index(drop=True).reindex(rows)
        return self.build_series(selection.reset_index(drop=True))

    def concatenate_series(self, columns: Sequence[Any]) -> Any:
        # pandas drops an ordered categorical dtype if one of the columns lacks a category.
        if all(getattr(column.dtype, "ordered", False) for column in columns):
            categories = max((column.cat.categories for column in columns), key=len)
            if all(column.cat.categories.isin(categories).all() for column in columns):
                columns = [column.cat.set_categories(categories) for column in columns]
        return self._pandas.concat(columns, ignore_index=True)

    def build_table(self, columns: Mapping[Any, Any]) -> Table:
        return _PandasTable(self._pandas.DataFrame(dict(columns)))


class _PolarsTable(Table):
    @property
    def _polars(self) -> Any:
        return sys.modules["polars"]

    def _is_text_dtype(self, dtype: Any) -> bool:
        return dtype in (self._polars.String, self._polars.Categorical, self._polars.Enum)

    def _is_128_bit_integer(self, dtype: Any) -> bool:
        return dtype in (self._polars.Int128, self._polars.UInt128)

    def _read_column(self, name: Any) -> Column:
        series = self.frame[name]
        dtype = series.dtype
        if dtype.is_float():
            series = series.fill_nan(None)
        row_indices = np.flatnonzero(series.is_not_null().to_numpy())
        if self._is_128_bit_integer(dtype):  # NumPy has no such dtype
            values = np.array(series.drop_nulls().to_list(), object)
        elif len(row_indices):
            values = series.drop_nulls().to_numpy()
        else:
            values = np.empty(0)
        return Column(
            name,
            values,
            row_indices,
            range(len(series)),
            categories=dtype.categories.to_list() if dtype == self._polars.Enum else None,
            is_enumerated=True,
            has_time_zone=getattr(dtype, "time_zone", None) is not None,
        )

    def get_storage_dtype(self, name: Any) -> np.dtype:
        series = self.frame[name]
        if self._is_text_dtype(series.dtype):
            return np.dtype(str)
        if series.dtype.is_decimal():
            return np.dtype(float)
        if self._is_128_bit_integer(series.dtype):
            return np.dtype(np.int64 if series.dtype.is_signed_integer() else np.uint64)
        if series.dtype == self._polars.Null:
            return _NULL_DTYPE
        return series.clear().to_numpy().dtype

    def get_decimal_digits(self, name: Any) -> tuple[int, int] | None:
        dtype = self.frame[name].dtype
        if not dtype.is_decimal():
            return None
        return dtype.precision or _MAX_DECIMAL_PRECISION, dtype.scale

    def replace_values(
        self, name: Any, rows: np.ndarray, values: np.ndarray, *, widen: bool, order: Sequence = ()
    ) -> Any:
        polars = self._polars
        series = self.frame[name]
        items = values.tolist() if values.dtype == object else values
        replacements = polars.Series(name, items, strict=False)
        dtype = replacements.dtype if widen else series.dtype
        if dtype == polars.Enum:
            dtype = polars.Enum(_extend_categories(list(dtype.categories), replacements, order))
        combined = polars.concat([series.cast(dtype, strict=False), replacements.cast(dtype)])
        return combined.gather(_build_replacement_indices(len(series), rows))

    def build_series(self, values: Any) -> Any:
        series = self._polars.Series(values=values, strict=False)
        return series.fill_nan(None) if series.dtype.is_float() else series

    def build_time_column(self, name: Any, times: list[Any]) -> Any:
        polars = self._polars
        if isinstance(times[0], np.datetime64 | np.timedelta64):
            series = self.build_series(np.array(times).astype(f"{times[0].dtype.kind}8[us]"))
        else:
            scalar_types = np.number | np.str_
            series = self.build_series(
                [time.item() if isinstance(time, scalar_types) else time for time in times]
            )
        dtype = self.frame[name].dtype
        if dtype not in (polars.Date, polars.Datetime) or series.dtype.is_numeric():
            return series

        dates = series.str.to_datetime() if series.dtype == polars.String else series
        time_zone = getattr(dtype, "time_zone", None)
        if time_zone and getattr(dates.dtype, "time_zone", None):
            return dates.dt.convert_time_zone(time_zone)
        if time_zone:
            return dates.cast(polars.Datetime).dt.replace_time_zone(time_zone)
        cast_dates = dates.cast(dtype)
        is_lossless = (cast_dates.cast(dates.dtype) == dates).all()
        return cast_dates if is_lossless else dates

    def assign_columns(self, columns: Mapping[Any, Any]) -> Frame:
        return self.frame.with_columns(series.alias(name) for name, series in columns.items())

    def take_rows(self, name: Any, rows: np.ndarray) -> Any:
        return self.frame[name].gather(self._polars.Series(rows).replace(-1, None))

    def concatenate_series(self, columns: Sequence[Any]) -> Any:
        dtypes = {column.dtype for column in columns}
        if len(dtypes) > 1 and any(map(self._is_text_dtype, dtypes)):
            columns = [column.cast(self._polars.String) for column in columns]
        frames = [column.to_frame("values") for column in columns]
        return self._polars.concat(frames, how="vertical_relaxed")["values"]

    def build_table(self, columns: Mapping[Any, Any]) -> Table:
        series_by_name = {str(name): series for name, series in columns.items()}
        return _PolarsTable(self._polars.DataFrame(series_by_name))


def _build_replacement_indices(row_count: int, row_indices: np.ndarray) -> np.ndarray:
    """Return indices into [column, replacements] that put the replacements at `row_indices`."""
    indices = np.arange(row_count)
    indices[row_indices] = row_count + np.arange(len(row_indices))
    return indices


def _extend_categories(
    categories: list[Any], values: Iterable[Any], order: Sequence[Any]
) -> list[Any]:
    """Return the union of `categories` and `values`, sorted by `order` if it has a new element."""
    union = list(dict.fromkeys([*categories, *values]))
    if len(union) == len(categories):
        return categories
    ordered_categories = [category for category in order if category in union]
    unordered_categories = [category for category in union if category not in order]
    return ordered_categories + unordered_categories


def build_empty_table() -> Table:
    """Return an empty pandas table, which builds the results of a call that takes no frame."""
    import pandas

    return _PandasTable(pandas.DataFrame())


def wrap_frame(frame: Frame) -> Table:
    """Return a table that holds a copy of `frame`, so that later changes do not affect it."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        return _PandasTable(frame.copy())
    polars = sys.modules.get("polars")
    if polars and isinstance(frame, polars.DataFrame):
        return _PolarsTable(frame.clone())
    raise TypeError(
        f"Expected a pandas or polars DataFrame with one row per visit, not {type(frame).__name__}."
    )
