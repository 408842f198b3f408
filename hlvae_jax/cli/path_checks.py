"""Check the input and output paths before training, so that an invalid one fails early."""

import os
import tempfile
from argparse import Namespace
from pathlib import Path

from hlvae_jax.cli.files import formats
from hlvae_jax.cli.files.parsed_table import ParsedTable


def check_paths(options: Namespace) -> None:
    """Raise unless every input exists, and the output is a different file that can be written."""
    output_path: Path = options.output.expanduser().resolve()
    for input_path in filter(None, (options.file, options.model, options.future, options.events)):
        if not input_path.expanduser().is_file():
            raise ValueError(f"There is no file {input_path}. Check its name and directory.")
        if output_path.exists() and output_path.samefile(input_path.expanduser()):
            raise ValueError(
                f"{options.output} is an input, and is never overwritten. Choose another -o."
            )
    # The directories below the nearest existing ancestor are created when the output is written.
    ancestor = next(parent for parent in output_path.parents if parent.exists())
    is_file_or_absent = output_path.is_file() or not output_path.exists()
    if not (is_file_or_absent and ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise ValueError(f"Cannot write a file at {options.output}. Choose another -o.")
    _check_suffix(options.command, options.output)


def check_output_columns(table: ParsedTable, output_path: Path) -> None:
    """Write one row to a temporary file, to raise if the output format rejects a column name."""
    if formats.get_output_format(output_path) in formats.STATISTICAL_PACKAGES:
        with tempfile.TemporaryDirectory() as directory:
            table.write_cells(Path(directory, output_path.name), table.source.raw_cells[:1])


def _check_suffix(command: str, output_path: Path) -> None:
    """Raise if the suffix of `output_path` names a format that `command` does not write."""
    suffix = output_path.suffix.lower()
    if command == "fit":
        if suffix in (*formats.TABLE_SUFFIXES, ".html", ".json", ".rds", ".pkl"):
            raise ValueError(f"fit writes a model, not a {suffix} file. End -o in '.hlvae'.")
    elif command == "report":
        if suffix not in ("", ".html", ".htm"):
            raise ValueError(f"report writes HTML, not a {suffix} file. End -o in '.html'.")
    else:
        formats.get_output_format(output_path)  # raises for an unsupported suffix
