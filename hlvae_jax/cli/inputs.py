"""Build or load the model that the options describe, and parse input files for that model."""

from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from hlvae_jax.cli.arguments import parse_declarations, split_list
from hlvae_jax.cli.files.parsed_table import ParsedTable, ParseOptions, find_label_columns
from hlvae_jax.cli.files.raw_table import RawTable, read_table
from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.estimators.hlvae import HLVAE
from hlvae_jax.table.estimators.icdkgp import ICDKGP
from hlvae_jax.table.estimators.loading import load
from hlvae_jax.table.frames import wide
from hlvae_jax.table.frames.adapters import Table, wrap_frame
from hlvae_jax.table.frames.column import normalize_label
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.rules import parse
from hlvae_jax.table.schema import formula, kinds
from hlvae_jax.table.schema.inference import column_kinds

# A saved model fixes these, so they conflict with --model.
_MODEL_OPTIONS = (
    "subject",
    "time",
    "covariates",
    "outcomes",
    "ignore",
    "icdkgp",
    "formula",
    "epochs",
    "rule",
)
_DEFAULT_WIDE_TIME_NAME = "visit"
_MAX_REPEATED_TIME_FRACTION = 0.5  # above this, a file without --subject is not a single series

_Declarations = dict[str, kinds.Kind | None]  # by column name; None if the kind is to be inferred


def prepare_inputs(options: Namespace) -> tuple[Estimator, ParsedTable]:
    """Return the model of `--model`, or else an unfitted one, and the parsed input file."""
    if options.model is None:
        return _prepare_new_model(options)
    for option_name in _MODEL_OPTIONS:
        if getattr(options, option_name):
            raise ValueError(f"--{option_name} is fixed by the saved model. Omit it or --model.")
    model = load(options.model)
    if options.wide and isinstance(model, HLVAE):
        model.wide = True
    return model, read_for_model(model, options.file, options)


def read_for_model(model: Estimator, path: Path, options: Namespace) -> ParsedTable:
    """Return the file at `path`, parsed according to the schema of the fitted `model`."""
    schema = model.schema
    is_wide = getattr(model, "wide", False)
    columns: list[Any] = [*schema.covariates, *schema.outcomes]
    missing_codes = {column.name: column.missing for column in columns}
    subject_names = schema.id_columns
    time_name = schema.time.name
    subject_headings = list(map(str, subject_names))
    key_headings = [*subject_headings, str(time_name)]

    source = read_table(
        path,
        subject_headings if is_wide else key_headings,
        [str(time_name), *map(str, missing_codes)],
        options.encoding,
        options.sheet,
    )
    repeated_columns = wide.RepeatedColumns()
    if is_wide and time_name not in source.raw_cells:
        declared_names = [*subject_names, *missing_codes]
        repeated_columns = wide.find_repeated_columns(
            source.data_column_names, declared_names, infer_stems=False
        )
    header_table = wrap_frame(source.raw_cells[:0])
    for name in subject_headings if repeated_columns else key_headings:
        header_table.require_column(name)

    label_names = [covariate.name for covariate in schema.covariates if covariate.role == "label"]
    for outcome in schema.outcomes:
        if outcome.kind == "categorical" or _has_string_levels(outcome):
            label_names.append(outcome.name)
    # A numeric kind selects the stored numbers of a column that has value labels or a date format.
    nonnumeric_names = [column.name for column in columns if _has_string_levels(column)]
    nonnumeric_names += [column.name for column in schema.covariates if column.unit != "number"]
    if schema.time.visits:
        nonnumeric_names.append(time_name)
    numeric_kinds = {
        column.name: kinds.Real() for column in columns if column.name not in nonnumeric_names
    }
    parsed_names = [*key_headings, *missing_codes]
    if schema.terminal:
        parsed_names.append(schema.terminal.column)
    table = _parse_table(
        source,
        options,
        repeated_columns,
        parsed_names=parsed_names,
        subject_names=subject_names,
        time_name=time_name,
        label_names=label_names,
        declared_kinds=numeric_kinds,
        missing_codes=missing_codes,
    )

    # A covariate that was fitted on dates without a time zone takes new dates in UTC.
    for covariate in schema.covariates:
        values = table.frame.get(covariate.name)
        if covariate.unit == "date" and values is not None and values.dtype.kind == "M":
            table.frame[covariate.name] = pd.to_datetime(values, utc=True).dt.tz_localize(None)
    return table


def _prepare_new_model(options: Namespace) -> tuple[Estimator, ParsedTable]:
    options.time = options.time or (_DEFAULT_WIDE_TIME_NAME if options.wide else None)
    if options.time is None:
        raise ValueError("Name the time column with --time, and the subjects' with --subject.")
    covariates = parse_declarations(options.covariates)
    outcomes = parse_declarations(options.outcomes)
    terms = formula.parse_terms(options.formula) if options.formula else []
    factors = [factor for term in terms for factor in term]
    formula_names = [factor.column for factor in factors]

    # Read the file, and check that it has every column that the options name.
    subject_names = split_list(options.subject or "")
    other_names = [*covariates, *outcomes, *options.ignore, *formula_names]
    file_key_names = subject_names if options.wide else [*subject_names, options.time]
    source = read_table(options.file, file_key_names, other_names, options.encoding, options.sheet)
    subject, subject_names = _resolve_subject(options.subject, source)
    key_names = [*subject_names, options.time]
    declared_names = [*key_names, *other_names]
    header_table = wrap_frame(source.raw_cells[:0])
    repeated_columns = wide.RepeatedColumns()
    if options.wide and options.time not in source.raw_cells:
        repeated_columns = wide.find_repeated_columns(
            source.data_column_names, declared_names, infer_stems=not outcomes
        )
        header_table = wide.reshape_to_long(header_table, options.time, repeated_columns)
    _check_columns_exist(declared_names, header_table, source, options.time)

    # The remaining columns are ICDKGP's covariates, or else the outcomes, unless those are listed.
    terminal_names = parse.list_terminal_columns(
        parse.parse_rules(options.rule, header_table.column_names)
    )
    long_names = [_get_long_name(name, repeated_columns) for name in source.data_column_names]
    remaining_columns: _Declarations = dict.fromkeys(
        name for name in long_names if name not in (*declared_names, *terminal_names)
    )
    if options.icdkgp:
        covariates = covariates or remaining_columns
    else:
        outcomes = outcomes or remaining_columns

    declared_kinds = covariates | outcomes
    label_names = find_label_columns(declared_kinds)
    label_names += [factor.column for factor in factors if factor.function == "ca"]
    table = _parse_table(
        source,
        options,
        repeated_columns,
        parsed_names=[*key_names, *declared_kinds, *formula_names, *terminal_names],
        subject_names=subject_names,
        time_name=options.time,
        label_names=label_names,
        declared_kinds=declared_kinds,
        missing_codes={},
    )
    long_frame = table.frame
    if repeated_columns:
        long_frame = wide.reshape_to_long(
            wrap_frame(table.frame), options.time, repeated_columns
        ).frame
    elif not subject_names:
        _check_single_series(table.frame[options.time])

    covariates = _declare_valid_values(covariates, long_frame, options.valid)
    outcomes = _declare_valid_values(outcomes, long_frame, options.valid)
    valid_times = _select_valid_times(long_frame[options.time], options.valid)
    if valid_times:
        covariates[options.time] = kinds.Real(valid=valid_times)
    return _build_estimator(options, subject, covariates, outcomes), table


def _build_estimator(
    options: Namespace, subject: Any, covariates: _Declarations, outcomes: _Declarations
) -> Estimator:
    settings = {"seed": options.seed}
    if options.epochs:
        settings["max_epochs"] = options.epochs
    if not options.icdkgp:
        return HLVAE(
            subject,
            options.time,
            covariates,
            outcomes,
            formula=options.formula,
            rules=options.rule or None,
            wide=options.wide,
            **settings,
        )
    if options.formula or options.rule or options.wide or len(outcomes) != 1:
        raise ValueError(
            "--icdkgp takes one column in --outcomes, and no --formula, --rule or --wide."
        )
    return ICDKGP(subject, options.time, covariates, outcomes, **settings)


def _resolve_subject(text: str | None, source: RawTable) -> tuple[Any, list[str]]:
    """Return the estimator's `subject` argument for `--subject text`, and its column names.

    "id" gives a name, and "id," or "site,id" gives a list.
    """
    if text is None:
        return None, []
    if text in source.raw_cells:  # even if the name contains a comma
        return text, [text]
    names = split_list(text)
    if names == [text.strip()]:
        return names[0], names
    return names or None, names


def _check_columns_exist(
    names: Sequence[str], header_table: Table, source: RawTable, time_name: str
) -> None:
    """Raise, with the most likely cause, unless `header_table` has each of `names` once."""
    for name in names:
        if name not in header_table.column_names:
            name_without_kind, _, _ = name.rpartition(":")
            if name_without_kind in header_table.column_names:
                raise ValueError(f"{name!r} ends in no kind. Choose from {', '.join(kinds.KINDS)}.")
            if name == time_name and wide.find_repeated_columns(
                source.data_column_names, (), infer_stems=True
            ):
                raise ValueError(
                    f"The file has no column {name!r}. If its columns end in their times, pass "
                    "--wide."
                )
        header_table.require_column(name)


def _check_single_series(times: pd.Series) -> None:
    if times.duplicated().mean() > _MAX_REPEATED_TIME_FRACTION:
        raise ValueError(
            f"Most values of {times.name!r} repeat, so this is not one series. Pass --subject."
        )


def _parse_table(
    source: RawTable,
    options: Namespace,
    repeated_columns: wide.RepeatedColumns,
    *,
    parsed_names: Collection[str],
    subject_names: list[str],
    time_name: str,
    label_names: Collection[str],
    declared_kinds: Mapping[str, kinds.Kind | None],
    missing_codes: Mapping[str, Sequence[Any]],
) -> ParsedTable:
    """Parse `source`. In a wide file, what is specified for a stem applies to all its columns."""
    long_names = {name: _get_long_name(name, repeated_columns) for name in source.raw_cells}

    def expand_stems(names: Collection[str]) -> list[str]:
        return [name for name, long_name in long_names.items() if long_name in names]

    def expand_stem_keys[Value](values: Mapping[str, Value]) -> dict[str, Value]:
        return {name: values[long_names[name]] for name in expand_stems(values)}

    return ParsedTable(
        source,
        expand_stems(parsed_names),
        ParseOptions(options.missing, options.valid, options.decimal, options.date_format),
        subject=subject_names,
        time=time_name,
        labels=expand_stems(label_names),
        missing_codes=expand_stem_keys(missing_codes),
        declared_kinds=expand_stem_keys(declared_kinds),
    )


def _get_long_name(name: str, repeated_columns: wide.RepeatedColumns) -> str:
    """Return the name of the long table's column that holds the file's column `name`."""
    return repeated_columns[name].stem if name in repeated_columns else name


def _has_string_levels(column: Any) -> bool:
    return any(isinstance(level, str) for level in column.levels or ())


def _select_valid_times(times: pd.Series, valid_texts: list[str]) -> list[Any]:
    """Return the `times` in `valid_texts`, as the labels that an outlying time's error reports."""
    if not valid_texts:
        return []
    valid_keys = set(map(normalize_label, valid_texts))
    labels, _ = wrap_frame(times.to_frame()).read_column(times.name).factorization
    return [label for label in labels if normalize_label(label) in valid_keys]


def _declare_valid_values(
    declarations: _Declarations, frame: pd.DataFrame, valid_texts: list[str]
) -> _Declarations:
    """Return `declarations` with `valid` set for each column that holds one of `valid_texts`.

    Only a kind has the `valid` field, so such a column's kind is inferred if it is not declared.
    """
    valid_numbers = [number for number in map(parse_number, valid_texts) if number is not None]
    updated_declarations = dict(declarations)
    for name, kind in declarations.items():
        if valid_numbers and frame[name].astype(object).isin(valid_numbers).any():
            kind = kind or column_kinds.infer_kind(wrap_frame(frame[[name]]).read_column(name))[0]
            updated_declarations[name] = replace(kind, valid=valid_numbers)
    return updated_declarations
