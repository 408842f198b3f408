"""The operations on a model and on its results that several subcommands use."""

import sys
from argparse import Namespace
from typing import Any

import pandas as pd

from hlvae_jax.cli.files.parsed_table import ParsedTable
from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.frames.column import normalize_label

_FLOAT32_DIGITS = 7


def ensure_fitted(model: Estimator, table: ParsedTable, options: Namespace) -> None:
    """Fit `model` to `table` and print its schema and convergence, unless it is from `--model`."""
    if options.model is None:
        model.fit(table.frame).add_missing_codes(options.missing)
        print(model.schema, *model._convergence.describe_runs(), sep="\n", file=sys.stderr)


def find_column_name(text: str, model: Estimator) -> Any:
    """Return the outcome or covariate name that equals `text` in any case, or else `text`."""
    names = [*model.schema, *(covariate.name for covariate in model.schema.covariates)]
    if text in names:
        return text
    return next((name for name in names if normalize_label(name) == normalize_label(text)), text)


def round_to_model_precision(column: pd.Series) -> pd.Series:
    """Return a float column rounded to the significant digits of float32, and another unchanged."""
    if column.dtype.kind != "f":
        return column
    return column.astype(float).map(lambda value: float(f"{value:.{_FLOAT32_DIGITS}g}"))
