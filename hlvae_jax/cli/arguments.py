"""Define and parse the subcommands and their options."""

import argparse
import csv
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.schema import kinds

_DECLARATION_PATTERN = re.compile(
    rf"(?P<name>.+?):(?P<kind>{'|'.join(kinds.KINDS)})(?::(?P<parameters>.*))?", re.IGNORECASE
)
_COMMAND_DESCRIPTIONS = {
    "fit": "train a model and save it",
    "impute": "impute the missing values of the outcomes",
    "forecast": "predict the outcomes at later times, with intervals",
    "trajectories": "estimate each group's mean trajectory, and its contrast with a reference",
    "report": "write one HTML page: a summary, and a section for each outcome",
}
_MAX_SEED = 2**31 - 1

_AddArgumentFn = Callable[..., argparse.Action]


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"hlvae: error: {message}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the argument parser of `hlvae`."""
    root_parser = _OneLineErrorParser(
        prog="hlvae", description="Impute and forecast longitudinal data of mixed type."
    )
    root_parser.add_argument("--version", action="version", version=version("hlvae-jax"))
    subcommands = root_parser.add_subparsers(dest="command", required=True)
    subparsers = {}
    for name, description in _COMMAND_DESCRIPTIONS.items():
        subparser = subcommands.add_parser(name, help=description, description=description)
        _add_file_options(subparser, accepts_model=name != "fit")
        _add_model_options(subparser.add_argument_group("the model").add_argument)
        _add_parsing_options(subparser.add_argument_group("reading the file").add_argument)
        subparsers[name] = subparser
    _add_impute_options(subparsers["impute"])
    _add_trajectory_options(subparsers["trajectories"])
    _add_forecast_options(subparsers["forecast"])
    return root_parser


def parse_declarations(entries: list[str]) -> dict[str, kinds.Kind | None]:
    """Return the kind, or None, of each column in `entries`.

    An entry is NAME[:KIND[:PARAMETERS]], as in "age", "pain:ordinal:low<high" or "x:bounded:0:100".
    """
    declarations: dict[str, kinds.Kind | None] = {}
    for entry in entries:
        match = _DECLARATION_PATTERN.fullmatch(entry)
        if match is None:
            declarations[entry] = None
        else:
            declarations[match["name"]] = _build_kind(entry, match["kind"], match["parameters"])
    return declarations


def split_list(text: str) -> list[str]:
    """Return the comma-separated items of `text`. An item with a comma is in double quotes."""
    items = next(csv.reader([text], skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


def _build_kind(entry: str, kind_name: str, parameters: str | None) -> kinds.Kind:
    kind_type = kinds.KINDS[kind_name.lower()]
    if parameters is None and kind_type is not kinds.Score:
        return kind_type()
    if parameters and kind_type is kinds.Ordinal:
        return kinds.Ordinal([level.strip() for level in parameters.split("<")])
    if parameters and issubclass(kind_type, kinds.Categorical):
        return kinds.Categorical([level.strip() for level in parameters.split("|")])
    bounds = list(map(parse_number, (parameters or "").split(":")))
    if issubclass(kind_type, kinds.Bounded) and len(bounds) == 2 and None not in bounds:
        return kind_type(*bounds)
    raise ValueError(
        f"Cannot read {entry!r}. Only levels, or bounds as in 0:100, follow a kind, and "
        "a score needs its bounds."
    )


def _add_file_options(subparser: argparse.ArgumentParser, *, accepts_model: bool) -> None:
    subparser.add_argument("file", type=Path, help="CSV, Parquet, .xlsx, SPSS, Stata or SAS")
    subparser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    if accepts_model:
        subparser.add_argument(
            "--model", type=Path, metavar="FILE", help="a model saved by fit, to skip training"
        )
    subparser.set_defaults(model=None, future=None, events=None)


def _add_model_options(add_fn: _AddArgumentFn) -> None:
    add_fn(
        "--subject",
        metavar="NAME,...",
        help="the columns that together identify a subject; omit it for a single series",
    )
    add_fn("--time", metavar="NAME", help="a column of numbers, dates, or labels such as 'Week 2'")
    _add_list_option(add_fn, "--covariates", "NAME[:KIND]", "columns that the outcomes depend on")
    _add_list_option(
        add_fn,
        "--outcomes",
        "NAME[:KIND]",
        "by default all other columns. Kinds: real, positive, count, bounded:0:100, score:0:30, "
        "categorical, ordinal:low<middle<high",
    )
    _add_list_option(add_fn, "--ignore", "NAME", "columns to pass through without parsing")
    add_fn(
        "--rule",
        action="append",
        default=[],
        help="a rule in addition to the inferred ones: 'bmi = weight / height**2', "
        "'never_falls(x)', 'terminal(status == dead)'; 'free(x)' infers none for a column",
    )
    add_fn("--wide", action="store_true", help="one row per subject, with columns such as score_1")
    add_fn("--icdkgp", action="store_true", help="predict one outcome from many covariates")
    add_fn("--formula", help="the additive prior, such as 'ca(id) + se(age)'")
    add_fn(
        "--epochs",
        type=_parse_positive_integer,
        metavar="N",
        help="the maximum number of epochs in each stage of training (100); raise it if the "
        "sampler does not converge",
    )
    add_fn("--seed", type=_parse_seed, default=0, help="the seed of training and of the draws (0)")


def _add_parsing_options(add_fn: _AddArgumentFn) -> None:
    _add_list_option(
        add_fn,
        "--missing",
        "CODE",
        "missing-value codes in addition to blank, NA and the like; write --missing=-999",
    )
    _add_list_option(add_fn, "--valid", "VALUE", "valid values that resemble missing-value codes")
    add_fn(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark, if numbers such as 1,250 are ambiguous",
    )
    add_fn("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, if dates are ambiguous")
    add_fn("--encoding", type=_parse_encoding, help="such as cp1252, if the file is not UTF-8")
    add_fn("--sheet", metavar="NAME", help="the worksheet, if several have the named columns")


def _add_impute_options(subparser: argparse.ArgumentParser) -> None:
    subparser.add_argument(
        "--draws",
        type=_parse_positive_integer,
        metavar="N",
        help="write N imputations in the long format of R's mice",
    )
    subparser.add_argument(
        "--add-visits", action="store_true", help="add the rows of scheduled visits that are absent"
    )
    add_fn = subparser.add_argument_group("sensitivity analysis, with --draws").add_argument
    add_fn(
        "--reference",
        metavar="NAME=GROUP",
        help="the group that subjects follow after dropout, such as arm=placebo",
    )
    add_fn("--strategy", help="jump_to_reference (the default), copy_reference or copy_increments")
    add_fn(
        "--events",
        type=Path,
        metavar="FILE",
        help="a table of subject, time and optionally strategy",
    )


def _add_trajectory_options(subparser: argparse.ArgumentParser) -> None:
    subparser.add_argument("--by", metavar="NAME", help="the covariate that defines the groups")
    subparser.add_argument(
        "--reference", metavar="GROUP", help="by default placebo or control, or else the first"
    )
    _add_level_option(subparser)


def _add_forecast_options(subparser: argparse.ArgumentParser) -> None:
    subparser.add_argument(
        "--risk",
        action="append",
        default=[],
        metavar="TEST",
        help="add the probability of having met a condition by each time, as in 'mmse<24', "
        "'crp>10' or 'stage=IV'",
    )
    add_fn = subparser.add_mutually_exclusive_group(required=True).add_argument
    _add_list_option(add_fn, "--times", "T", "values of the time column; dates as 2024-01-31")
    add_fn("--future", type=Path, metavar="FILE", help="a table of subject, time and covariates")
    _add_level_option(subparser)


def _add_level_option(subparser: argparse.ArgumentParser) -> None:
    subparser.add_argument(
        "--level", type=_parse_fraction, default=0.9, help="the coverage of the intervals (0.9)"
    )


def _add_list_option(add_fn: _AddArgumentFn, flag: str, item_name: str, help_text: str) -> None:
    """Add an option that takes a comma-separated list, and that can be repeated."""
    metavar = f"{item_name},..."
    add_fn(flag, type=split_list, action="extend", default=[], metavar=metavar, help=help_text)


def _parse_encoding(text: str) -> str:
    try:
        "a,b\n".encode(text).decode(text)
    except LookupError, ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no encoding; try cp1252") from None
    return text


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) > _MAX_SEED:
        raise argparse.ArgumentTypeError(f"expected an integer from 0 to {_MAX_SEED}, not {text!r}")
    return int(text)


def _parse_fraction(text: str) -> float:
    number = parse_number(text)
    if number is None or not 0 < number < 1:
        raise argparse.ArgumentTypeError(f"expected a number between 0 and 1, not {text!r}")
    return number
