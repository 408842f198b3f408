"""The conversion of tables to the sorted, deduplicated arrays that `core` takes."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hlvae_jax import core
from hlvae_jax.table.encoding.outliers import Outlier, separate_outliers
from hlvae_jax.table.encoding.rows import EncodedRows, encode_rows, encode_times, get_first_level
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.rules import enforce
from hlvae_jax.table.rules.kinds.base import Rule, RuleColumns
from hlvae_jax.table.schema.covariate import Covariate
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.schema.subjects import encode_subjects

# A study has replicates if more than this fraction of its rows repeat a (subject, time) pair.
_REPLICATE_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class Panel:
    """The rows of one or more tables, sorted by subject and time.

    Attributes
    ----------
    data
        The encoded rows, with the outliers masked.
    sorted_indices
        For each row of the concatenated tables, its index in `data`.
    repeat_count
        The number of rows of `data` that have the same subject and time as an earlier one.
    outliers
        The masked cells. Their rows are indices into the concatenated tables.
    rule_cells
        The columns that the rules read, with the values and bounds that the rules imply.
    rules
        The rules of the schema that apply to these rows.
    """

    data: core.Dataset
    sorted_indices: np.ndarray
    repeat_count: int
    outliers: list[Outlier]
    rule_cells: RuleColumns | None = None
    rules: Sequence[Rule] = ()


def read_panel(
    schema: Schema,
    *tables: Table,
    parsed_outcomes: Mapping[Any, np.ndarray] | None = None,
    allow_censoring: bool = True,
    duplicate_rows: np.ndarray | None = None,
) -> Panel:
    """Validate, encode and sort the concatenated rows of `tables`.

    Parameters
    ----------
    parsed_outcomes
        The outcomes of the last table by name, if the caller has already parsed them.
    allow_censoring
        If False, a censored cell such as "<0.5" is an error.
    duplicate_rows
        For each row of the last table, the index of the same row in the first table, or −1.
    """
    subject = encode_subjects(schema.id_columns, *tables)
    rows = encode_rows(
        schema, tables, subject, parsed_outcomes=parsed_outcomes, allow_censoring=allow_censoring
    )
    order, sorted_indices, repeat_count = _sort_unique_rows(
        rows, duplicate_rows, has_replicates=schema.has_replicates
    )
    is_censored = rows.censoring_direction.any()
    censoring_direction = rows.censoring_direction[order] if is_censored else None
    data = core.Dataset(
        rows.covariates[order], rows.values[order], subject[order], censoring_direction
    )
    recorded_mask = ~np.isnan(data.values)  # before the rules add implied values

    rules = [rule for rule in schema.rules if set(rule.columns) <= rows.rule_values.keys()]
    rule_cells = None
    if rows.rule_values and len(data):
        rule_values = {name: values[order] for name, values in rows.rule_values.items()}
        domains = dict(schema.domains)
        rule_cells = RuleColumns(
            data.subject, rows.time[order], rows.attended_mask[order], rule_values, domains
        )
        rule_cells = enforce.propagate_constraints(rules, rule_cells)
        _apply_rule_cells(schema, rule_cells, data)

    data, outliers = separate_outliers(schema, data)
    recorded_outliers = [
        outlier._replace(row=order[outlier.row])
        for outlier in outliers
        if recorded_mask[outlier.row, outlier.column]
    ]
    if schema.input_encoder is not None:
        data = schema.input_encoder.encode_dataset(schema.covariates, data)
    return Panel(data, sorted_indices, repeat_count, recorded_outliers, rule_cells, rules)


def detect_replicates(schema: Schema, table: Table) -> Schema:
    """Return `schema` with whether the study measures a subject several times at one time.

    Equal rows are then replicates that agree. In other studies they are duplicates, and count once.
    """
    subject = encode_subjects(schema.id_columns, table)
    time = encode_times(schema, table)
    if not _find_repeats(subject, time, np.lexsort((time, subject))).any():
        return schema
    rows = encode_rows(schema, [table], subject)
    order, _, repeat_count = _sort_unique_rows(rows, None, has_replicates=False)
    return replace(schema, has_replicates=repeat_count > _REPLICATE_FRACTION * len(order))


def convert_covariate(schema: Schema, covariate: Covariate, values: np.ndarray) -> np.ndarray:
    """Convert the encoded `values` of `covariate` to the units of the rules."""
    unscaled_values = covariate.shift + covariate.scale * values.astype(float)
    return unscaled_values + get_first_level(schema, covariate)


def encode_covariate(
    schema: Schema, covariate: Covariate, values: np.ndarray, offset: float = 0
) -> np.ndarray:
    """Encode `values + offset`, which is in the units of the rules. Invert `convert_covariate`."""
    # The offsets are combined first, because a large level number is not exact in float32.
    unscaled_values = values + (offset - get_first_level(schema, covariate))
    return (unscaled_values - covariate.shift) / covariate.scale


def find_first_equal_rows(rows: np.ndarray) -> np.ndarray:
    """Return for each row the index of the first one equal to it. NaN equals NaN."""
    _, first_indices, inverse = np.unique(
        np.nan_to_num(rows, nan=np.inf), return_index=True, return_inverse=True, axis=0
    )
    return first_indices[inverse]


def sort_rows(
    subject: np.ndarray, time: np.ndarray, *matrices: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the indices that sort the rows by `subject` and `time`, and the number of repeats.

    Rows with the same subject and time are shuffled, with a checksum of their values in `matrices`
    as the seed. The result is then independent of the frame's row order, and a row's index carries
    no information about the rank of its values.
    """
    order = np.lexsort((time, subject))
    repeat_mask = _find_repeats(subject, time, order)
    run_bounds = np.flatnonzero(np.diff(repeat_mask, prepend=False, append=False))
    for first_index, last_index in run_bounds.reshape(-1, 2):
        run = slice(first_index, last_index + 1)
        tied_rows = order[run]
        tied_values = np.hstack([matrix[tied_rows] for matrix in matrices])
        value_order = np.lexsort(tied_values.T)
        seed = zlib.crc32(np.nan_to_num(tied_values[value_order]).tobytes())
        order[run] = np.random.default_rng(seed).permutation(tied_rows[value_order])
    return order, int(repeat_mask.sum())


def warn_of_repeats(schema: Schema, panel: Panel) -> None:
    """Warn of repeated (subject, time) pairs. They are valid, but may mean a wrong subject."""
    if panel.repeat_count:
        warnings.warn(
            f"{panel.repeat_count} repeated (subject, time) pair(s) in columns {schema.subject!r} "
            "and "
            f"{schema.time.name!r}: the rows are used as repeat measurements. If they are not, "
            "drop them, or add the column that distinguishes them to the subject.",
            stacklevel=3,
        )


def _find_repeats(subject: np.ndarray, time: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return for each pair of adjacent rows in `order` whether its subjects and times are equal."""
    return (np.diff(subject[order]) == 0) & (np.diff(time[order]) == 0)


def _sort_unique_rows(
    rows: EncodedRows, duplicate_rows: np.ndarray | None, *, has_replicates: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """Drop the duplicates among `rows`, and sort the remaining rows.

    The duplicates are those in `duplicate_rows` (see `read_panel`) and, unless `has_replicates`,
    the rows that equal an earlier one in every column.

    Returns
    -------
    The sorted indices of the retained rows, each original row's index into those, and the number
    of repeated (subject, time) pairs.
    """

    def sort_subset(indices: np.ndarray) -> tuple[np.ndarray, int]:
        return sort_rows(
            rows.subject[indices],
            rows.time[indices],
            rows.covariates[indices],
            rows.values[indices],
        )

    row_count = len(rows.subject)
    source_indices = np.arange(row_count)  # the retained row that represents each row
    if duplicate_rows is not None:
        is_duplicate = duplicate_rows >= 0
        last_table_view = source_indices[row_count - len(duplicate_rows) :]
        last_table_view[is_duplicate] = duplicate_rows[is_duplicate]
    retained_indices = np.unique(source_indices)
    order, repeat_count = sort_subset(retained_indices)

    if repeat_count and not has_replicates:
        columns = [rows.subject, rows.time, rows.covariates, rows.values, rows.censoring_direction]
        columns += rows.rule_values.values()
        source_indices = find_first_equal_rows(np.column_stack(columns))[source_indices]
        retained_indices = np.unique(source_indices)
        order, repeat_count = sort_subset(retained_indices)

    sorted_indices = np.argsort(order)[retained_indices.searchsorted(source_indices)]
    return retained_indices[order], sorted_indices, repeat_count


def _apply_rule_cells(schema: Schema, rule_cells: RuleColumns, data: core.Dataset) -> None:
    """Update `data` in place with the values of `rule_cells` that the model may condition on."""
    for index, outcome in enumerate(schema.modelled):
        if outcome.name in rule_cells.values:
            input_values = enforce.select_model_input(schema.rules, rule_cells, outcome.name)
            input_values = input_values - (outcome.first_level or 0)
            uncensored_mask = data.censoring_direction[:, index] == 0
            data.values[uncensored_mask, index] = outcome.encode_values(
                input_values[uncensored_mask]
            )

    # A column can have several roles in the formula. The rules read it in the first one.
    first_roles = {covariate.name: covariate.role for covariate in reversed(schema.covariates)}
    for index, covariate in enumerate(schema.covariates):
        if covariate.name in rule_cells.values and covariate.role == first_roles[covariate.name]:
            missing_mask = np.isnan(data.covariates[:, index])
            implied_values = rule_cells.values[covariate.name][missing_mask]
            data.covariates[missing_mask, index] = encode_covariate(
                schema, covariate, implied_values
            )
