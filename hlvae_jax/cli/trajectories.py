"""The `trajectories` subcommand."""

import warnings
from argparse import Namespace

import pandas as pd

from hlvae_jax.cli import error_hints
from hlvae_jax.cli.files.parsed_table import ParsedTable
from hlvae_jax.cli.files.raw_table import write_table
from hlvae_jax.cli.fitted_model import ensure_fitted, find_column_name, round_to_model_precision
from hlvae_jax.core import ConvergenceError
from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.estimators.hlvae import HLVAE
from hlvae_jax.table.results.outcome_means import explain_missing_trajectory

_STATISTIC_COUNT = 4  # the last columns of `means`: the mean, its standard error and two bounds


def run_trajectories(model: Estimator, table: ParsedTable, options: Namespace) -> str:
    """Write each outcome's means by group and time, and their contrasts with the reference."""
    if not isinstance(model, HLVAE):
        raise ValueError("trajectories needs an HL-VAE model. Leave out --icdkgp.")
    ensure_fitted(model, table, options)
    group_name = options.by and find_column_name(options.by, model)
    skip_reasons = {
        outcome.name: explain_missing_trajectory(model.schema, outcome.name)
        for outcome in model.schema.outcomes
        if outcome.is_modeled or outcome.likelihood == "rule"
    }
    if all(skip_reasons.values()):
        raise ValueError(" ".join(["No outcome has a trajectory.", *skip_reasons.values()]))

    means_by_outcome = {}
    convergence_errors = {}
    for name, skip_reason in skip_reasons.items():
        if skip_reason:
            warnings.warn(skip_reason, stacklevel=1)
            continue
        try:
            result = model.trajectories(
                table.frame, name, group_name, reference=options.reference, level=options.level
            )
        except ConvergenceError as error:
            convergence_errors[name] = error
            continue
        means = result.means
        if group_name:
            key_names = list(means)[:-_STATISTIC_COUNT]
            means = means.merge(
                result.contrasts, how="left", on=key_names, suffixes=("", "_of_contrast")
            )
        if "category" in means:
            means = means.astype({"category": str})
        means_by_outcome[name] = means
    for name, issue in convergence_errors.items():
        if not means_by_outcome:
            raise issue
        warnings.warn(f"{name!r} is left out. {error_hints.format_message(issue)}", stacklevel=1)

    all_means = pd.concat(means_by_outcome, names=["outcome", None])
    all_means = all_means.reset_index("outcome").reset_index(drop=True)
    table.drop_codes()
    cells = all_means.apply(round_to_model_precision)
    write_table(options.output, cells, table.source, table.decimal_mark or ".")
    return f"{len(means_by_outcome)} outcomes, with {100 * options.level:g}% intervals"
