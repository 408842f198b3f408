"""The validation and encoding of the rows of one or more tables, in their original order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.schema.covariate import Covariate, find_varying_subjects, reduce_by_subject
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.screening.times import check_distant_times


@dataclass(frozen=True, eq=False)
class EncodedRows:
    """The concatenated rows of one or more tables, unsorted and with their duplicates.

    Attributes
    ----------
    subject, time
        Each row's subject index, and its encoded time in float64.
    covariates
        The encoded covariates, shaped (rows, covariates).
    values, censoring_direction
        The modeled outcomes in model units, and their censoring, both shaped (rows, outcomes).
    attended_mask
        True in the rows that have at least one observed outcome.
    rule_values
        The columns that the rules read, by name, in the units of the rules.
    """

    subject: np.ndarray
    time: np.ndarray
    covariates: np.ndarray
    values: np.ndarray
    censoring_direction: np.ndarray
    attended_mask: np.ndarray
    rule_values: dict[Any, np.ndarray]


def encode_rows(
    schema: Schema,
    tables: Sequence[Table],
    subject: np.ndarray,
    *,
    parsed_outcomes: Mapping[Any, np.ndarray] | None = None,
    allow_censoring: bool = True,
) -> EncodedRows:
    """Validate and encode the rows of `tables`, whose subject indices are `subject`.

    `read_panel` describes `parsed_outcomes` and `allow_censoring`.
    """
    for table in tables:
        require_times(schema, table)
    time, covariates, rule_values = _encode_covariates(schema, tables, subject)

    domains = dict(schema.domains)
    modeled_outcomes = schema.modelled
    derived_outcomes = [outcome for outcome in schema.outcomes if outcome.likelihood == "rule"]
    attended_mask = np.zeros(len(subject), bool)
    values = np.empty((len(subject), len(modeled_outcomes)), np.float32)
    censoring_direction = np.zeros(values.shape, np.int8)
    for index, outcome in enumerate([*modeled_outcomes, *derived_outcomes]):
        column_values = _parse_outcome(outcome, tables, parsed_outcomes)
        attended_mask |= ~np.isnan(column_values)
        if outcome.is_modeled:
            censoring_direction[:, index] = np.concatenate(
                [_parse_censoring(outcome, table, is_allowed=allow_censoring) for table in tables]
            )
            values[:, index] = outcome.encode_values(column_values)
            # The rules must not read a censoring limit as an exact value.
            column_values[censoring_direction[:, index] != 0] = np.nan
        if outcome.name in domains:
            rule_values[outcome.name] = column_values + (outcome.first_level or 0)

    _check_times(schema.time, tables[0], attended_mask)
    return EncodedRows(
        subject, time, covariates, values, censoring_direction, attended_mask, rule_values
    )


def require_times(schema: Schema, table: Table) -> None:
    """Raise if a row of `table` has no time."""
    table.read_column(schema.time.name).drop_missing_codes(()).require_complete("time")


def encode_times(schema: Schema, table: Table) -> np.ndarray:
    """Return the encoded time of each row of `table`."""
    return schema.time.read_values(table.read_column(schema.time.name))


def get_first_level(schema: Schema, covariate: Covariate) -> float:
    """Return the value that the rules give to level 0 of a categorical `covariate`.

    It is the first level itself if the levels are consecutive integers, and otherwise 0. It is
    also 0 for any other covariate.
    """
    if covariate.role == "label":
        for column in schema.imputed_covariates:
            if column.name == covariate.name:
                return column.first_level or 0
    return 0


def _encode_covariates(
    schema: Schema, tables: Sequence[Table], subject: np.ndarray
) -> tuple[np.ndarray, np.ndarray, dict[Any, np.ndarray]]:
    """Return the time in float64, the covariate matrix, and the covariates that the rules read."""
    domains = dict(schema.domains)
    required_names = {name for rule in schema.rules if rule.text for name in rule.columns}
    required_names |= {column.name for column in schema.sampled_covariates}
    covariates = np.empty((len(subject), len(schema.covariates)), np.float32)
    rule_values: dict[Any, np.ndarray] = {}
    for index, covariate in enumerate(schema.covariates):
        name = covariate.name
        is_time = index == 0
        encoded_values = np.concatenate(
            [covariate.read_values(table.read_column(name)) for table in tables]
        )
        if is_time:
            time = encoded_values
        elif (
            not covariate.is_time_varying
        ):  # such as a sex that was recorded at the first visit only
            is_constant = ~find_varying_subjects(encoded_values, subject)[subject]
            missing_mask = np.isnan(encoded_values) & is_constant
            subject_values = reduce_by_subject(encoded_values, subject, np.fmax)
            encoded_values[missing_mask] = subject_values[subject[missing_mask]]
        covariates[:, index] = encoded_values
        if name in domains and name not in rule_values:
            numbers = np.concatenate(
                [covariate.parse_numbers(table.read_column(name)) for table in tables]
            )
            if is_time or name in required_names or np.isnan(numbers).any():
                rule_values[name] = numbers + get_first_level(schema, covariate)
    return time, covariates, rule_values


def _parse_outcome(
    outcome: Outcome, tables: Sequence[Table], parsed_outcomes: Mapping[Any, np.ndarray] | None
) -> np.ndarray:
    """Return the concatenated values of `outcome`. `parsed_outcomes` replaces the last table."""
    unparsed_tables = tables[:-1] if parsed_outcomes else tables
    table_values = [
        outcome.read_values(table.read_column(outcome.name)) for table in unparsed_tables
    ]
    if parsed_outcomes:
        table_values.append(parsed_outcomes[outcome.name])
    return np.concatenate(table_values)


def _parse_censoring(outcome: Outcome, table: Table, *, is_allowed: bool) -> np.ndarray:
    """Return each row's censoring direction. Raise at a censored cell unless `is_allowed`."""
    column = table.read_column(outcome.name)
    censoring_direction = outcome.parse_censoring_direction(column)
    if censoring_direction.any() and not is_allowed:
        raise column.build_error(
            abs(censoring_direction[column.row_indices]).argmax(),
            "which is censored, and this model supports only exact values",
            "Fit an HLVAE with its default inference, or recode it as a number.",
        )
    return censoring_direction


def _check_times(time_covariate: Covariate, table: Table, attended_mask: np.ndarray) -> None:
    """Raise at an implausible time in `table`, whose rows come first in `attended_mask`."""
    time_column = table.read_column(time_covariate.name)
    check_distant_times(
        time_column,
        time_covariate.parse_numbers(time_column),
        (time_covariate.observed_range[0], time_covariate.observed_range[1]),
        attended_mask[: len(time_column)],
        is_date=time_covariate.is_date,
    )
