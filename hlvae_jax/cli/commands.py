"""Run a subcommand. Each one reads a file, calls the estimator, and writes one file."""

import os
import sys
import tempfile
from argparse import Namespace
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from hlvae_jax.cli import error_hints, inputs, path_checks
from hlvae_jax.cli.files.parsed_table import ParsedTable
from hlvae_jax.cli.fitted_model import ensure_fitted
from hlvae_jax.cli.forecast import run_forecast
from hlvae_jax.cli.impute import run_impute
from hlvae_jax.cli.trajectories import run_trajectories
from hlvae_jax.files import write_atomically
from hlvae_jax.interrupts import InterruptedFit
from hlvae_jax.table.estimators.estimator import Estimator


def run_command(options: Namespace) -> None:
    """Run `options.command`, after every check that does not need a fitted model.

    If the subcommand fails after training, save the model and name its file in the error.
    """
    path_checks.check_paths(options)
    model, table = inputs.prepare_inputs(options)
    if options.command == "impute":
        path_checks.check_output_columns(table, options.output)
    # Each of these returns a summary of the file that it wrote.
    command_fn = {
        "fit": run_fit,
        "impute": run_impute,
        "forecast": run_forecast,
        "trajectories": run_trajectories,
        "report": run_report,
    }[options.command]
    try:
        summary = command_fn(model, table, options)
    except InterruptedFit:
        raise
    except Exception as error:
        if options.model is not None or not model.__sklearn_is_fitted__():
            raise
        recovery_message = _save_recovery_model(model, options.output)
        raise ValueError(f"{error_hints.format_message(error)} {recovery_message}") from error
    print(f"Wrote {options.output}: {summary}.", file=sys.stderr)


def run_fit(model: Estimator, table: ParsedTable, options: Namespace) -> str:
    """Fit the model, and save it with the codes of `--missing`."""
    ensure_fitted(model, table, options)
    model.save(options.output)
    return f"a model of {len(table.frame):,} rows"


def run_report(model: Estimator, table: ParsedTable, options: Namespace) -> str:
    """Write the HTML report."""
    if find_spec("matplotlib") is None:
        raise ImportError("The report needs matplotlib: pip install 'hlvae-jax[plots]'.")
    from hlvae_jax.table.reports.report import render_report

    ensure_fitted(model, table, options)
    html = render_report(model, table.frame, options.file.name)
    with write_atomically(options.output) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
    return "an HTML report to open in a browser"


def _save_recovery_model(model: Estimator, output_path: Path) -> str:
    """Save `model` under a new name, and return a sentence that gives its path.

    It tries the output's directory, the working directory, and then the temporary directory.
    """
    for directory in (output_path.expanduser().parent, Path.cwd(), None):
        with suppress(OSError):
            descriptor, model_path = tempfile.mkstemp(
                suffix=".hlvae", prefix=f"{output_path.stem}-", dir=directory
            )
            os.close(descriptor)
            try:
                model.save(model_path)
            except OSError:
                Path(model_path).unlink()
                raise
            return f"The trained model is saved: pass --model {model_path}."
    return "The trained model could not be saved either."
