"""The `forecast` subcommand."""

import re
from argparse import Namespace
from typing import Any, NamedTuple

import pandas as pd

from hlvae_jax.cli import inputs
from hlvae_jax.cli.files.parsed_table import ParsedTable
from hlvae_jax.cli.fitted_model import ensure_fitted, find_column_name, round_to_model_precision
from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.frames.numerals import parse_number

_RISK_PATTERN = re.compile(r"(?P<name>.+?)\s*(?P<operator>[<>=])(?!=)\s*(?P<value>.+)")
_RISK_KEYWORDS = {"<": "below", ">": "above", "=": "level"}  # the parameters of `Prediction.risk`


class _RiskCondition(NamedTuple):
    name: str
    keyword: str
    value: str


def run_forecast(model: Estimator, table: ParsedTable, options: Namespace) -> str:
    """Write the future rows, with each outcome's point prediction and interval bounds."""
    risk_conditions = list(map(_parse_risk_condition, options.risk))
    if options.future is None:
        time_name = model.schema.time.name if options.model else options.time
        times = _parse_times(options.times, model._to_long_table(table.frame).frame.get(time_name))
        ensure_fitted(model, table, options)
        prediction = model.forecast(table.frame, times)
        points = prediction.point
        future_rows = points
    else:
        ensure_fitted(model, table, options)
        future_table = inputs.read_for_model(model, options.future, options)
        prediction = model.forecast(table.frame, future=future_table.frame)
        points = prediction.point
        future_rows = future_table.decode_cells()
    input_columns = future_rows.drop(columns=list(model.schema), errors="ignore")

    lower_bounds, upper_bounds = prediction.interval(options.level)
    result_columns = {}
    for name, outcome in model.schema.items():
        frames_by_suffix = {"": points}
        if outcome.kind != "categorical":
            frames_by_suffix |= {"_lower": lower_bounds, "_upper": upper_bounds}
        for suffix, frame in frames_by_suffix.items():
            output_name = name + suffix
            if output_name in input_columns or (suffix and output_name in model.schema):
                raise ValueError(
                    f"The forecast needs the column name {output_name!r}. Rename that input column."
                )
            result_columns[output_name] = round_to_model_precision(frame[name])
    for name, keyword, value in risk_conditions:
        risk_options: dict[str, Any] = {keyword: value, "seed": options.seed}
        risks = prediction.risk(find_column_name(name, model), **risk_options)
        result_columns[f"risk_{name}_{keyword}_{value}"] = risks.iloc[:, -1]

    table.drop_codes()
    table.write_cells(
        options.output, pd.concat([input_columns, pd.DataFrame(result_columns)], axis=1)
    )
    return f"{len(input_columns):,} rows, with {100 * options.level:g}% intervals"


def _parse_risk_condition(text: str) -> _RiskCondition:
    match = _RISK_PATTERN.fullmatch(text.strip())
    # With an unsupported operator such as <=, the name ends in the operator's first character.
    if match is None or match["name"][-1] in _RISK_KEYWORDS:
        raise ValueError(
            f"Cannot parse {text!r}. Write --risk as in 'mmse<24', 'crp>10' or 'stage=IV'."
        )
    return _RiskCondition(match["name"], _RISK_KEYWORDS[match["operator"]], match["value"])


def _parse_times(texts: list[str], time_column: pd.Series | None) -> list:
    """Return `texts` as labels, durations, dates or numbers, to match `time_column`."""
    if not texts:
        raise ValueError("--times is empty. List some times, as in --times 6,12.")
    dtype_kind = None if time_column is None else time_column.dtype.kind
    if dtype_kind == "O":  # visit labels
        return texts
    if dtype_kind == "m":
        return list(pd.to_timedelta(texts))
    return list(map(_parse_date if dtype_kind == "M" else _parse_numeric_time, texts))


def _parse_date(text: str) -> pd.Timestamp:
    date = pd.to_datetime(text, format="ISO8601", errors="coerce")
    if pd.isna(date) or parse_number(text) is not None:
        raise ValueError(f"--times holds {text!r}, but the file's times are dates, as 2024-01-31.")
    return date


def _parse_numeric_time(text: str) -> float:
    number = parse_number(text)
    if number is None:
        raise ValueError(f"--times holds {text!r}, but the file's times are numbers, as 1.5.")
    return number
