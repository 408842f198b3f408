"""The `impute` subcommand."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hlvae_jax.cli import inputs
from hlvae_jax.cli.files import formats
from hlvae_jax.cli.files.imputed_cells import merge_imputations
from hlvae_jax.cli.files.parsed_table import ParsedTable
from hlvae_jax.cli.fitted_model import ensure_fitted, find_column_name
from hlvae_jax.table.encoding import schedule
from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.frames.wide import WideSource
from hlvae_jax.table.schema.outcome import Outcome

# The names of the columns for the imputation number and the row number, by output format.
_INDEX_NAMES = {
    "SPSS": ["Imputation_", "Row_"],
    "Stata": ["_mj", "_mi"],
    "SAS": ["_Imputation_", "_Row_"],
}
_DEFAULT_INDEX_NAMES = [".imp", ".id"]  # as in R's mice


def run_impute(model: Estimator, table: ParsedTable, options: Namespace) -> str:
    """Write the input with its missing values imputed, or with `--draws` multiple imputations."""
    _check_options(table, options)
    ensure_fitted(model, table, options)
    sampling_options = _read_sampling_options(model, options)
    wide_source = model._to_long_table(table.frame).wide_source
    if options.add_visits and not wide_source:
        extended_table, source_indices = schedule.add_absent_visits(
            model.schema, wrap_frame(table.frame), None
        )
        table.add_rows(extended_table.frame, source_indices)
    prediction = model.predict(table.frame)
    outcomes = _find_imputed_columns(model, table, wide_source)

    if options.draws is None:
        imputations = [prediction.filled]
        (cells,) = merge_imputations(table, imputations, outcomes)
        table.write_cells(options.output, cells)
    else:
        imputations = prediction.sample(options.draws, options.seed, **sampling_options)
        imputed_cells = merge_imputations(table, imputations, outcomes)
        cells = _stack_imputations(table, imputations, imputed_cells, options.output)
        table.write_cells(options.output, cells, missing_text="NA")  # R reads empty text as a label

    summary = f"imputed {_count_imputed_values(table, imputations[0], list(outcomes)):,} values"
    return f"{summary} in each of {options.draws} draws" if options.draws else summary


def _check_options(table: ParsedTable, options: Namespace) -> None:
    index_names = _get_index_names(options.output)
    if options.draws and set(index_names) & set(table.frame):
        raise ValueError(
            f"The file has a column {' or '.join(index_names)}, which --draws adds. Rename it."
        )
    _, _, reference_group = (options.reference or "").partition("=")
    is_reference_based = options.reference or options.strategy or options.events
    if is_reference_based and not (options.draws and reference_group):
        raise ValueError("Reference-based imputation needs --draws N and --reference NAME=GROUP.")


def _read_sampling_options(model: Estimator, options: Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `Prediction.sample` for reference-based imputation."""
    if not options.reference:
        return {}
    covariate_name, _, group = options.reference.partition("=")
    sampling_options = {
        "reference": {find_column_name(covariate_name, model): group.strip()},
        "strategy": options.strategy,
    }
    if options.events:
        sampling_options["events"] = inputs.read_for_model(model, options.events, options).frame
    return sampling_options


def _find_imputed_columns(
    model: Estimator, table: ParsedTable, wide_source: WideSource | None
) -> dict[str, Outcome]:
    """Return the schema's entry for each column of `table` that `model` imputes."""
    schema = model.schema
    outcomes = {outcome.name: outcome for outcome in (*schema.outcomes, *schema.imputed_covariates)}
    positions = wide_source.positions if wide_source else {}
    imputed_columns = {}
    for name in table.frame:
        long_name = positions[name].stem if name in positions else name
        if long_name in outcomes:
            imputed_columns[name] = outcomes[long_name]
    return imputed_columns


def _count_imputed_values(table: ParsedTable, imputation: pd.DataFrame, names: list[str]) -> int:
    """Return the number of missing or censored values in the columns `names` that are imputed."""
    added_count = imputation[names].count().sum() - table.frame[names].count().sum()
    censored_count = sum(table.get_censored_mask(name).sum() for name in names)
    return added_count + censored_count


def _stack_imputations(
    table: ParsedTable,
    imputations: list[pd.DataFrame],
    imputed_cells: list[pd.DataFrame],
    output_path: Path,
) -> pd.DataFrame:
    """Return the input's cells as imputation 0 and then `imputed_cells`, with numbered rows."""
    row_numbers = np.arange(len(table.frame)) + 1
    sources = dict(enumerate(zip(imputed_cells, imputations, strict=True), 1))
    # SAS's PROC MIANALYZE would pool imputation 0 with the others.
    if formats.get_output_format(output_path) != "SAS":
        sources = {0: (table.source.raw_cells, table.frame)} | sources
    blocks = {}
    for imputation_number, (cells, frame) in sources.items():
        cells = cells.copy()
        for name in cells:
            missing_mask = frame[name].isna()
            if imputation_number == 0:
                missing_mask |= table.get_censored_mask(name)
            if missing_mask.any():
                cells[name] = cells[name].mask(missing_mask)
        blocks[imputation_number] = cells.set_axis(row_numbers)
    return pd.concat(blocks, names=_get_index_names(output_path)).reset_index()


def _get_index_names(output_path: Path) -> list[str]:
    return _INDEX_NAMES.get(formats.get_output_format(output_path), _DEFAULT_INDEX_NAMES)
