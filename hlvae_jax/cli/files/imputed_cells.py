"""Merge imputed values into the raw cells of a file, in each column's format."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hlvae_jax.cli.files import formats
from hlvae_jax.cli.files.parsed_table import ParsedTable
from hlvae_jax.table.frames.numerals import NumberFormat
from hlvae_jax.table.rules.kinds.base import Domain
from hlvae_jax.table.schema.outcome import Outcome


def merge_imputations(
    table: ParsedTable, imputations: Sequence[pd.DataFrame], outcomes: Mapping[str, Outcome]
) -> list[pd.DataFrame]:
    """Return a copy of the raw cells for each of `imputations`, with its values for `outcomes`.

    If an imputed value equals a missing code of the codebook, this removes that column's missing
    codes from the codebook of `table`.
    """
    outputs = [_merge_imputation(table, imputation, outcomes) for imputation in imputations]
    for name in outcomes:
        if table.get_variable(name).missing_ranges:
            imputed_masks = [
                _get_imputed_mask(table, name, imputation[name]) for imputation in imputations
            ]
            _drop_conflicting_missing_codes(table, name, outputs, imputed_masks)
    return outputs


def _get_imputed_mask(table: ParsedTable, name: str, values: pd.Series) -> pd.Series:
    return table.frame[name].isna() & values.notna()


def _merge_imputation(
    table: ParsedTable, imputation: pd.DataFrame, outcomes: Mapping[str, Outcome]
) -> pd.DataFrame:
    cells = table.source.raw_cells.copy()
    for name, outcome in outcomes.items():
        values = imputation[name]
        imputed_mask = _get_imputed_mask(table, name, values)
        if cells[name].dtype == object and name not in table.value_labels:
            _write_texts(table, cells, name, values, imputed_mask, outcome)
        elif imputed_mask.any():
            rounded_values = _round_to_observed_decimals(table, name, values, imputed_mask, outcome)
            encoded_values = table.encode_column(name, rounded_values)
            if table.source.file_format in formats.STATISTICAL_PACKAGES:
                # A cell that is not imputed keeps its missing code.
                encoded_values = encoded_values.where(imputed_mask, cells[name])
            cells[name] = encoded_values
    return cells


def _write_texts(
    table: ParsedTable,
    cells: pd.DataFrame,
    name: str,
    values: pd.Series,
    imputed_mask: pd.Series,
    outcome: Outcome,
) -> None:
    """Write `values` into the imputed and the censored cells of the text column `cells[name]`."""
    default_format = NumberFormat(table.decimal_mark or ".", decimal_count=None)
    number_format = table.number_formats.get(name, default_format)
    decimal_count = number_format.decimal_count
    imputed_values = values[imputed_mask].infer_objects()
    if imputed_values.dtype.kind == "f" and decimal_count is not None and outcome.levels is None:
        # Rounding must not produce a missing-value code of the model or of the options.
        coded_outcome = replace(outcome, missing=[*outcome.missing, *table.options.missing])
        imputed_values = coded_outcome.round_values(imputed_values.to_numpy(), decimal_count)
    texts = [
        number_format.format_number(value) if isinstance(value, float) else str(value)
        for value in imputed_values
    ]
    cells.loc[imputed_mask, name] = pd.Series(texts, cells.index[imputed_mask], object)

    # A censored value gets six digits, because the column's decimals could round it to its limit.
    censored_mask = table.get_censored_mask(name) & outcome.is_modeled
    precise_format = replace(number_format, decimal_count=None)
    cells.loc[censored_mask, name] = (
        values[censored_mask].astype(float).map(precise_format.format_number)
    )


def _round_to_observed_decimals(
    table: ParsedTable, name: str, values: pd.Series, imputed_mask: pd.Series, outcome: Outcome
) -> pd.Series:
    """Return `values` with the imputed ones rounded to the decimals of the observed ones.

    A Parquet file keeps every digit, because programs and not people read it.
    """
    if table.source.file_format == "Parquet" or values.dtype.kind != "f" or outcome.levels:
        return values
    observed_values = table.frame[name].dropna().to_numpy(float)
    if not len(observed_values):
        return values
    resolution = Domain.from_values(observed_values).step
    if not resolution:
        return values
    decimal_count = round(-np.log10(resolution))
    return values.mask(imputed_mask, outcome.round_values(values.to_numpy(float), decimal_count))


def _drop_conflicting_missing_codes(
    table: ParsedTable, name: str, outputs: list[pd.DataFrame], imputed_masks: list[pd.Series]
) -> None:
    """Remove the missing codes of column `name` if an imputed value would be read as missing."""
    variable = table.get_variable(name)
    masked_outputs = list(zip(outputs, imputed_masks, strict=True))
    imputed_values = pd.concat(
        [cells[name][imputed_mask] for cells, imputed_mask in masked_outputs], ignore_index=True
    )
    if not variable.is_missing_code(imputed_values).any():
        return
    for cells, imputed_mask in masked_outputs:
        cells[name] = cells[name].where(imputed_mask, variable.mask_missing_codes(cells[name]))
    source = table.source
    codebook = source.codebook.replace_variable(source.headings[name], missing_ranges=[])
    table.source = replace(source, codebook=codebook)
