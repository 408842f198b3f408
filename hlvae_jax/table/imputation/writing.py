"""Conversion of imputed numbers and level indices to the dtypes of a frame's columns."""

from decimal import Decimal
from typing import Any

import numpy as np

from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.column import normalize_label, to_label
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.schema.levels import match_levels
from hlvae_jax.table.schema.outcome import Outcome

_NUMBER_BY_BOOLEAN_LABEL = {"true": 1.0, "false": 0.0}


def write_column(
    table: Table,
    outcome: Outcome,
    parsed_values: np.ndarray,
    row_indices: np.ndarray,
    values: np.ndarray,
    *,
    as_floats: bool,
) -> Any:
    """Return the column of `outcome` in `table`, with `values` written at `row_indices`.

    `parsed_values` is the existing column as numbers. Numeric `values` are rounded and clipped to
    what the column's dtype can hold, unless `as_floats`, which makes it a float column.
    """
    name = outcome.name
    dtype = table.get_storage_dtype(name)
    if outcome.levels is not None:
        labels, fits_dtype = _convert_levels(table, outcome)
        cells = labels[values.astype(int)]
        return table.replace_values(
            name, row_indices, cells, widen=not fits_dtype, order=list(labels)
        )
    decimal_digits = table.get_decimal_digits(name)
    if as_floats and (dtype.kind != "f" or decimal_digits):
        numbers = parsed_values.copy()
        numbers[row_indices] = values
        return table.build_series(numbers)
    if decimal_digits:
        cells = _to_fixed_point(outcome, values, *decimal_digits)
        return table.replace_values(name, row_indices, cells, widen=False)

    if dtype.kind in "iub" or (outcome.is_integer and not as_floats):
        values = outcome.round_values(values)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # As a float, the maximum of a 64-bit integer rounds up, and the cast would overflow.
        max_value = np.nextafter(limits.max, 0) if limits.bits == 64 else limits.max
        values = values.clip(limits.min, max_value)
    if dtype.kind in "iufb":
        return table.replace_values(name, row_indices, values.astype(dtype), widen=False)

    # In a text or object column, the new cells get the type of the observed ones.
    observed_cells = table.read_column(name).drop_missing_codes(outcome.missing).values
    has_text = len(observed_cells) > 0 and all(isinstance(cell, str) for cell in observed_cells)
    if dtype.kind == "U" or has_text:
        texts = [np.format_float_positional(value, trim="-") for value in values]
        return table.replace_values(name, row_indices, np.array(texts, object), widen=False)
    if len(observed_cells) and isinstance(observed_cells[0], Decimal):
        most_precise_cell = Decimal(min(observed_cells, key=_get_decimal_exponent))
        values = np.array([Decimal(value).quantize(most_precise_cell) for value in values], object)
    elif outcome.is_integer and dtype.kind == "O":
        values = np.array([int(value) for value in values], object)
    return table.replace_values(name, row_indices, values, widen=dtype.kind != "O")


def _to_fixed_point(outcome: Outcome, values: np.ndarray, precision: int, scale: int) -> np.ndarray:
    """Return `values` as `Decimal`s of at most `precision` digits, `scale` of them fractional."""
    max_value = (10.0**precision - 1) / 10.0**scale * (1 - 1e-15)  # rounding must not exceed it
    values = outcome.round_values(
        values.clip(-max_value, max_value), 0 if outcome.is_integer else scale
    )
    return np.array([Decimal(f"{value:.{scale}f}") for value in values], object)


def _get_decimal_exponent(cell: Any) -> Any:
    return cell.as_tuple().exponent if isinstance(cell, Decimal) else 0


def _convert_levels(table: Table, outcome: Outcome) -> tuple[np.ndarray, bool]:
    """Return the levels of `outcome` as `table` spells them, and whether its dtype holds them."""
    levels = list(outcome.levels or ())
    dtype = table.get_storage_dtype(outcome.name)
    if dtype.kind in "biuf":
        numbers = np.array(
            [
                _NUMBER_BY_BOOLEAN_LABEL.get(normalize_label(level), parse_number(level))
                for level in levels
            ],
            float,
        )
        if np.isfinite(numbers).all():
            # Large integers would lose precision as floats.
            exact_values = levels if all(type(level) is int for level in levels) else numbers
            cast_values = np.array(exact_values).astype(dtype)
            if dtype.kind == "f" or (cast_values == numbers).all():
                return cast_values, True

    labels = np.fromiter(map(str, levels) if dtype.kind == "U" else levels, object)
    column = table.read_column(outcome.name).drop_missing_codes(outcome.missing)
    distinct_cells = (
        column.categories or column.values[np.unique(column.factorization[1], return_index=True)[1]]
    )
    cell_labels = [to_label(cell) for cell in distinct_cells]
    level_indices = match_levels(cell_labels, levels)
    # The frame's spelling of a level is used, unless the frame also has the model's spelling.
    for cell, label, index in zip(distinct_cells, cell_labels, level_indices, strict=True):
        if index >= 0 and (label == levels[index] or levels[index] not in cell_labels):
            labels[index] = cell
    return labels, dtype.kind in "OU"
