"""The metadata of an SPSS, Stata or SAS file, and its conversion for another format."""

import string
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from hlvae_jax.cli.files.statistical.temporal import TimeEncoding

# Tagged missing values (.a to .z, and SAS's ._) are stored among a column's numbers as values
# above any valid one, as Stata itself stores them.
TAG_CODES = {
    tag: 1e307 * (9 + index / 27) for index, tag in enumerate(string.ascii_lowercase + "_")
}


@dataclass(frozen=True)
class Variable:
    """The metadata of one column, whose cells hold the values that the file stores."""

    label: str | None = None
    value_labels: dict[Any, str] = field(default_factory=dict)
    missing_ranges: list[dict[str, Any]] = field(default_factory=list)  # from "lo" to "hi"
    storage_type: str | None = None
    storage_width: int = 0
    display_format: str | None = None
    display_width: int = 0
    informat: str | None = None
    measure: str | None = None
    time_encoding: TimeEncoding | None = None

    def is_missing_code(self, cells: pd.Series) -> pd.Series:
        """Return whether each cell holds a user-defined or a tagged missing value."""
        mask = cells.isin(TAG_CODES.values())
        observed_values = cells.dropna()
        for bounds in self.missing_ranges:
            in_range = observed_values.between(bounds["lo"], bounds["hi"])
            mask |= in_range.reindex(cells.index, fill_value=False)
        return mask

    def mask_missing_codes(self, cells: pd.Series) -> pd.Series:
        """Return `cells` with NaN in place of each missing code."""
        return cells.mask(self.is_missing_code(cells))

    def decode_times(self, cells: pd.Series) -> pd.Series:
        """Return dates or durations if the variable has a time encoding, and otherwise `cells`."""
        if self.time_encoding is None or cells.dtype.kind not in "iuf":
            return cells
        return self.time_encoding.decode_times(cells)

    def get_valid_labels(self) -> dict[Any, str]:
        """Return the labels of the codes that are not missing, in the order of the codes."""
        codes = pd.Series(sorted(self.value_labels), dtype=object)
        valid_codes = codes[~self.is_missing_code(codes)]
        return {code: self.value_labels[code] for code in valid_codes}

    def get_categories(self, cells: pd.Series) -> dict[Any, str]:
        """Return the valid labels if each value in `cells` has a distinct one, or else none."""
        labels = self.get_valid_labels()
        if not labels:
            return {}
        values = self.mask_missing_codes(cells).dropna()
        is_complete = not values.empty and values.isin(labels).all()
        is_distinct = len(set(labels.values())) == len(labels)
        return labels if is_complete and is_distinct else {}


@dataclass(frozen=True)
class Codebook:
    """The metadata of a file. It is empty for CSV, Parquet and Excel."""

    package: str = ""
    variables: dict[str, Variable] = field(default_factory=dict)  # by heading
    file_label: str = ""
    table_name: str | None = None
    notes: list[str] = field(default_factory=list)

    def replace_variable(self, heading: str, **changes: Any) -> Codebook:
        """Return a copy in which the variable `heading` has these attributes."""
        variable = replace(self.variables[heading], **changes)
        return replace(self, variables=self.variables | {heading: variable})

    def drop_codes(self) -> Codebook:
        """Return the codebook for a table whose cells are decoded already."""
        variables = {
            heading: replace(variable, value_labels={}, missing_ranges=[], time_encoding=None)
            for heading, variable in self.variables.items()
        }
        return replace(self, variables=variables)


def convert_table(
    cells: pd.DataFrame, codebook: Codebook, target_format: str, *, supports_labels: bool = True
) -> tuple[pd.DataFrame, Codebook]:
    """Return the cells and the codebook for a file in `target_format`.

    `supports_labels` is false for a file that can neither store nor reference value labels.
    """
    cells = cells.copy()
    variables = {}
    is_same_package = codebook.package == target_format
    for heading, variable in codebook.variables.items():
        if heading not in cells:
            continue
        if is_same_package and (supports_labels or not variable.get_categories(cells[heading])):
            variables[heading] = variable
        else:
            cells[heading], variables[heading] = _convert_column(
                cells[heading], variable, target_format
            )
    return cells, replace(codebook, variables=variables)


def _convert_column(
    cells: pd.Series, variable: Variable, target_format: str
) -> tuple[pd.Series, Variable]:
    """Return `cells` and `variable`, with the codes that `target_format` cannot store decoded."""
    values = variable.decode_times(variable.mask_missing_codes(cells))
    converted_variable = Variable(variable.label)
    if values.dtype.kind in "mM":
        return values, converted_variable
    labels = variable.get_valid_labels()
    has_integer_codes = all(isinstance(code, int | float) and code % 1 == 0 for code in labels)
    if target_format == "SPSS" or (target_format == "Stata" and has_integer_codes):
        converted_variable = replace(converted_variable, value_labels=labels)
    else:
        categories = variable.get_categories(cells)
        if categories:
            return values.map(categories), converted_variable
    if target_format in ("Stata", "SAS"):
        # Both packages have the tags .a to .z, but only SAS has the underscore.
        letter_tag_codes = [TAG_CODES[tag] for tag in string.ascii_lowercase]
        values = values.mask(cells.isin(letter_tag_codes), cells)
    return values, converted_variable
