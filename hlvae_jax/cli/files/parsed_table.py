"""Parse the raw cells of a file into numbers, dates and labels, and retain the formats used."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hlvae_jax.cli.files import dates, formats, passthrough, text_columns
from hlvae_jax.cli.files.raw_table import RawTable, write_table
from hlvae_jax.cli.files.records import (
    DEFAULT_MISSING_CODES,
    FIRST_ROW_NUMBER,
    NUMERIC_COLUMN_MISSING_CODES,
)
from hlvae_jax.cli.files.statistical.codebook import Variable, convert_table
from hlvae_jax.cli.files.statistical.nonresponse import declare_missing_labels
from hlvae_jax.table.frames import visit_labels
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.frames.column import normalize_label
from hlvae_jax.table.frames.numerals import NumberFormat
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.inference import column_kinds


@dataclass(frozen=True)
class ParseOptions:
    """The options that resolve what a file leaves ambiguous."""

    missing: Sequence[str] = ()  # missing-value codes in addition to `DEFAULT_MISSING_CODES`
    valid: Sequence[str] = ()  # values that are never missing-value codes
    decimal_mark: str | None = None
    date_format: str | None = None


class ParsedTable:
    """A file's raw cells, and a `frame` in which the columns `column_names` are parsed.

    Parameters
    ----------
    subject, time
        The names of the key columns, to which declared missing-value codes do not apply.
    labels
        The names of the columns that remain text, even if they resemble numbers or dates.
    missing_codes
        Further missing-value codes, by column name.
    declared_kinds
        Kinds by column name. A column of SPSS, Stata or SAS whose codes all have value labels is
        parsed as those labels, unless its declared kind is numeric.
    """

    def __init__(
        self,
        source: RawTable,
        column_names: Sequence[str],
        options: ParseOptions,
        *,
        subject: Sequence[str],
        time: str,
        labels: Collection[str] = (),
        missing_codes: Mapping[str, Sequence[Any]] | None = None,
        declared_kinds: Mapping[str, kinds.Kind | None] | None = None,
    ) -> None:
        self.source = source
        self.options = options
        self.value_labels: dict[str, dict[Any, str]] = {}  # of the columns parsed as labels
        self._date_formats: dict[str, str | None] = {}  # None if the order is to be inferred
        self._time_name = time
        self._key_names = (*subject, time)
        self._missing_codes = {
            name: list(map(str, codes)) for name, codes in (missing_codes or {}).items()
        }
        _check_formula_results(source, column_names)

        # Decode the columns, and mask their missing-value codes.
        columns = dict(source.raw_cells.items())
        texts = {}
        for name in [name for name in columns if name in column_names]:
            column = self._decode_column(name, columns[name], (declared_kinds or {}).get(name))
            if column.dtype == object:
                texts[name] = self._clean_texts(column, self._get_missing_codes(name))
                del columns[name]
            else:
                columns[name] = self._mask_missing_codes(name, column)

        # Detect the formats of the text columns. One column can decide another's decimal mark.
        candidate_formats = {}
        for name in texts:
            if name not in subject and name not in labels:
                texts[name], candidates = self._detect_format(name, texts[name])
                if candidates:
                    candidate_formats[name] = candidates
        self._check_ambiguous_na(
            [name for name in texts if name not in self._key_names],
            numeric_names={*candidate_formats, *self._date_formats},
        )
        inferred_mark = text_columns.infer_decimal_mark(candidate_formats)
        self.decimal_mark = options.decimal_mark or inferred_mark
        self.number_formats = {
            name: text_columns.select_number_format(
                name, texts[name], candidates, self.decimal_mark, source.delimiter
            )
            for name, candidates in candidate_formats.items()
        }

        for name, column in texts.items():
            columns[name] = self._parse_texts(name, column)
        self.frame = pd.DataFrame(columns)

    def get_variable(self, name: str) -> Variable:
        """Return the codebook's entry for column `name`, or an empty one."""
        return self.source.codebook.variables.get(self.source.headings[name], Variable())

    def get_censored_mask(self, name: str) -> pd.Series:
        """Return whether each cell of column `name` is a censored number, such as "<0.5"."""
        column = self.frame[name]
        if name not in self.number_formats or column.dtype.kind == "f":
            return pd.Series(False, column.index)
        return column.map(lambda value: isinstance(value, str))

    def encode_column(self, name: str, values: pd.Series) -> pd.Series:
        """Return the codes or numbers that the file stores for the labels or times in `values`."""
        if name in self.value_labels:
            codes_by_label = {label: code for code, label in self.value_labels[name].items()}
            return values.astype(object).map(codes_by_label)
        time_encoding = self.get_variable(name).time_encoding
        if time_encoding and values.dtype.kind in "mM":
            return time_encoding.encode_times(values)
        return values

    def decode_cells(self) -> pd.DataFrame:
        """Return the raw cells, with labels, dates and missing values in place of their codes."""
        cells = self.source.raw_cells
        if self.source.codebook.package:  # the codebook is keyed by heading
            cells = cells.rename(columns=self.source.headings)
        decoded_cells, _ = convert_table(cells, self.source.codebook, "CSV")
        return decoded_cells.set_axis(self.source.raw_cells.columns, axis=1)

    def drop_codes(self) -> None:
        """Remove the codes from the codebook, for an output whose cells are already decoded."""
        self.source = replace(self.source, codebook=self.source.codebook.drop_codes())

    def add_rows(self, frame: pd.DataFrame, source_indices: Mapping[str, np.ndarray]) -> None:
        """Replace `self.frame` with `frame`, which has more rows, and extend the raw cells too.

        For each column, `source_indices` has each cell's current row index, or -1 if it is new.
        """
        table = wrap_frame(self.source.raw_cells)
        cells = pd.DataFrame(
            {name: table.take_rows(name, source_indices[name]) for name in table.column_names}
        )
        time_name = self._time_name
        is_new_time = source_indices[time_name] < 0
        if is_new_time.any():
            times = self.encode_column(time_name, frame[time_name][is_new_time]).astype(object)
            dtype = cells[time_name].dtype
            is_text = pd.api.types.is_object_dtype(dtype)
            cells.loc[is_new_time, time_name] = times.astype(str if is_text else dtype)
        # These are the row numbers of the output.
        row_numbers = pd.RangeIndex(FIRST_ROW_NUMBER, FIRST_ROW_NUMBER + len(frame))
        self.frame = frame.set_axis(row_numbers)
        self.source = replace(self.source, raw_cells=cells.set_axis(row_numbers))

    def write_cells(self, path: Path, cells: pd.DataFrame, missing_text: str = "") -> None:
        """Write `cells`, whose text columns have the formats of the input's, to `path`.

        `missing_text` represents a missing value in CSV.
        """
        output_format = formats.get_output_format(path)
        if output_format != "CSV" and self.source.is_untyped:
            cells = cells.copy()
            for name, column in cells.items():
                if name in self.source.raw_cells and pd.api.types.is_string_dtype(column.dtype):
                    cells[name] = self._parse_for_output(name, column, output_format)
        write_table(path, cells, self.source, self.decimal_mark or ".", missing_text)

    def _parse_for_output(self, name: str, cells: pd.Series, output_format: str) -> pd.Series:
        """Return a text column as numbers or dates, if it holds those, for a typed format."""
        if name in self.number_formats or name in self._date_formats:
            texts = self._clean_texts(cells, self._get_missing_codes(name))
            values = self._parse_texts(name, texts)
            # Only a workbook can store censored values such as "<0.5" among numbers.
            return values if values.dtype != object or output_format == "Excel" else cells
        if self.source.file_format == "Excel" and (
            output_format == "Excel" or self.source.workbook_columns[name].is_all_text
        ):
            return cells
        has_comma_delimiter = self.source.delimiter == ","
        decimal_mark = self.decimal_mark or ("." if has_comma_delimiter else None)
        texts = self._clean_texts(cells)
        values = passthrough.parse_column(name, texts, decimal_mark, self.options.date_format)
        return cells if values is None else values

    def _get_missing_codes(self, name: str) -> list[str]:
        if name in self._key_names:
            return []
        return [*self.options.missing, *self._missing_codes.get(name, ())]

    def _decode_column(self, name: str, cells: pd.Series, kind: kinds.Kind | None) -> pd.Series:
        """Return `cells` decoded by the codebook's missing codes, date format and value labels."""
        if self.source.file_format not in formats.STATISTICAL_PACKAGES:
            return cells
        variable = self.get_variable(name)
        if name not in self._key_names:
            missing_codes = self._get_missing_codes(name)
            variable = declare_missing_labels(cells, variable, missing_codes, self.options.valid)
        values = variable.mask_missing_codes(cells)
        if variable.time_encoding and kind is None:  # a declared kind takes the stored numbers
            return variable.decode_times(values)

        labels = variable.get_categories(cells)
        if not labels or not isinstance(kind, kinds.Categorical | None):
            return values
        # A key column keeps its codes, unless it is the time and its labels are like "Week 2".
        has_time_labels = name == self._time_name and _is_visit_schedule(list(labels.values()))
        if name in self._key_names and not has_time_labels:
            return values
        self.value_labels[name] = labels
        is_ordered = isinstance(kind, kinds.Ordinal) or variable.measure == "ordinal"
        return values.map(labels).astype(pd.CategoricalDtype(list(labels.values()), is_ordered))

    def _mask_missing_codes(self, name: str, values: pd.Series) -> pd.Series:
        """Return a column that is not text, with its missing-value codes and NaNs as missing."""
        codes = set(self._get_missing_codes(name)) - set(self.options.valid)
        observed = wrap_frame(values.to_frame(name)).read_column(name).drop_missing_codes(codes)
        return values.where(np.isin(np.arange(len(values)), observed.row_indices))

    def _clean_texts(self, cells: pd.Series, declared_codes: Sequence[str] = ()) -> pd.Series:
        """Return `cells` stripped, with NaN for blanks and for default and `declared_codes`."""
        default_codes = DEFAULT_MISSING_CODES if self.source.is_untyped else ()
        missing_keys = {"", *map(normalize_label, [*default_codes, *declared_codes])}
        missing_keys -= set(map(normalize_label, self.options.valid))
        texts = cells.astype(object).str.strip()
        missing_texts = []
        for text in texts.dropna().unique():
            # Casefolding is faster, and is sufficient to match ASCII text to the default codes.
            key = normalize_label(text) if declared_codes or not text.isascii() else text.casefold()
            if key in missing_keys:
                missing_texts.append(text)
        return texts.mask(texts.isin(missing_texts))

    def _detect_format(self, name: str, texts: pd.Series) -> tuple[pd.Series, list[NumberFormat]]:
        """Return the texts to parse and their candidate number formats, or record a date format."""
        distinct_texts = [
            text
            for text in texts.dropna().unique().tolist()
            if text.casefold() not in NUMERIC_COLUMN_MISSING_CODES
        ]
        if name == self._time_name:
            time_format = dates.detect_time_format(
                name, distinct_texts, self.options.date_format, self.options.decimal_mark
            )
            if time_format:
                self._date_formats[name] = time_format
                return texts, []
        elif column_kinds.is_padded(distinct_texts):  # codes with leading zeros remain text
            return texts, []

        candidates = text_columns.detect_column_formats(distinct_texts)
        if candidates:
            return texts, candidates
        sample = distinct_texts[: dates.DETECTION_SAMPLE_SIZE]
        if sum(map(dates.is_date, sample)) > len(sample) / 2:
            self._date_formats[name] = self.options.date_format
            return texts, []
        return text_columns.normalize_numbers(texts, distinct_texts), []

    def _parse_texts(self, name: str, texts: pd.Series) -> pd.Series:
        """Return `texts` as dates or numbers if column `name` has such a format."""
        if name in self._date_formats:
            texts = texts.mask(texts.str.casefold().isin(NUMERIC_COLUMN_MISSING_CODES))
            return dates.parse_dates(name, texts, self._date_formats[name])
        if name in self.number_formats:
            missing_codes = self._get_missing_codes(name)
            return text_columns.parse_numbers(texts, self.number_formats[name], missing_codes)
        return texts

    def _check_ambiguous_na(self, names: Sequence[str], numeric_names: Collection[str]) -> None:
        """Raise if NA occurs only among labels, in a file that has blanks for missing values.

        It may then be a label, such as North America or "not applicable".
        """
        cells = self.source.raw_cells[list(names)]
        if not self.source.is_untyped or not cells.isna().any(axis=None):
            return
        for code in ("NA", "N/A"):
            names_with_code = [name for name in names if (cells[name] == code).any()]
            if not names_with_code or any(name in numeric_names for name in names_with_code):
                continue
            name = names_with_code[0]
            declared_values = [*self.options.valid, *self._get_missing_codes(name)]
            if normalize_label(code) not in map(normalize_label, declared_values):
                row = (cells[name] == code).idxmax()
                raise ValueError(
                    f"Column {name!r} holds {code!r} in row {row}, which is ambiguous, as other "
                    f"missing values are blank. Pass --missing={code} if it is a missing value, "
                    f"or --valid={code} if it is a label."
                )


def find_label_columns(declared_kinds: Mapping[str, kinds.Kind | None]) -> list[str]:
    """Return the names of the columns whose declared kind is categorical or lists its levels."""
    return [
        name
        for name, kind in declared_kinds.items()
        if type(kind) is kinds.Categorical or getattr(kind, "levels", None)
    ]


def _is_visit_schedule(labels: list[str]) -> bool:
    unit = visit_labels.find_shortest_unit(labels)
    return all(visit_labels.parse_time(label, unit) is not None for label in labels)


def _check_formula_results(source: RawTable, column_names: Collection[str]) -> None:
    """Raise if one of the columns `column_names` has a formula with no saved result."""
    for name, metadata in source.workbook_columns.items():
        if name in column_names and metadata.uncomputed_rows:
            row = metadata.uncomputed_rows[0]
            raise ValueError(
                f"Column {name!r} holds the formula {source.raw_cells[name][row]!r} in row {row}, "
                "with no saved result. Open the workbook in a spreadsheet program and save it, or "
                "leave the column out (--ignore)."
            )
