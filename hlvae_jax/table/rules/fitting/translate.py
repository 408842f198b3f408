"""The translation of a parsed `Statement` into a `Rule`, which is checked on the training rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from hlvae_jax.table.encoding.future import build_time_table
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.column import Label, format_list
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.rules.kinds.base import Rule, RuleColumns
from hlvae_jax.table.rules.kinds.baseline import Baseline
from hlvae_jax.table.rules.kinds.constant import Constant
from hlvae_jax.table.rules.kinds.equation import (
    Equation,
    Expression,
    evaluate_expression,
    extract_linear_coefficients,
    iterate_column_names,
)
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.rules.kinds.identity import Identity
from hlvae_jax.table.rules.kinds.monotone import Monotone
from hlvae_jax.table.rules.parse import Statement
from hlvae_jax.table.schema.levels import match_levels
from hlvae_jax.table.schema.schema import Schema

# More violations than this indicate a wrong rule or wrong units, not data entry errors.
_MAX_VIOLATION_FRACTION = 0.2


def translate_statement(
    statement: Statement,
    schema: Schema,
    table: Table,
    columns: RuleColumns,
    row_indices: np.ndarray,
) -> Rule:
    """Return the rule that `statement` declares, or raise if too many rows violate it.

    `row_indices` holds the index in `columns` of each row of `table`.
    """
    try:
        rule = _Translator(schema, table, columns).build_rule(statement)
    except ValueError as error:
        raise ValueError(f"Cannot use the rule {statement.text!r}. {error}") from error
    rule = replace(rule, text=statement.text)

    violations = rule.find_violations(columns)[row_indices]
    violation_count = (violations == 1).sum()
    tested_count = (~np.isnan(violations)).sum()
    if violation_count > _MAX_VIOLATION_FRACTION * tested_count:
        column = table.read_column(rule.column)
        raise column.build_error(
            (violations[column.row_indices] == 1).argmax(),
            f"which breaks the rule {statement.text!r}, as do {violation_count:,} of "
            f"{tested_count:,} rows",
            "Check the rule and the columns' units, or remove the rule.",
        )
    return rule.estimate_parameters(columns) if isinstance(rule, Identity) else rule


class _Translator:
    """Selects the kind of rule for a statement, and checks its columns against the schema."""

    def __init__(self, schema: Schema, table: Table, columns: RuleColumns) -> None:
        self._schema = schema
        self._table = table
        self._available_names = columns.values.keys()
        self._specs = {spec.name: spec for spec in (*schema.imputed_covariates, *schema.outcomes)}

    def build_rule(self, statement: Statement) -> Rule:
        self._check_column_names(statement)
        name = statement.column
        if statement.keyword == "skipped" or statement.condition_column is not None:
            return self._build_conditional_rule(statement)
        if statement.keyword in ("never_falls", "never_rises"):
            spec = self._specs[name]
            if spec.kind == "categorical" and len(spec.levels or ()) > 2:
                raise ValueError(f"The levels of {name!r} have no order. Declare it ordinal.")
            return Monotone(name, 1 if statement.keyword == "never_falls" else -1)
        if statement.expression is None:
            return Constant(name)
        self._check_numeric(name, statement.expression)
        if statement.keyword == "constant":
            return self._build_constant_with_slope(name, statement.expression)
        return _build_relation(name, statement.expression)

    def _check_column_names(self, statement: Statement) -> None:
        names = [statement.column, *iterate_column_names(statement.expression)]
        if statement.condition_column is not None:
            names.append(statement.condition_column)
        for name in names:
            if name not in self._available_names:
                raise ValueError(
                    f"{name!r} is not among the covariates and the outcomes that vary."
                )
        if statement.column == self._schema.time.name:
            raise ValueError("Time is never imputed. Put another column on the left side.")

    def _check_numeric(self, left_name: Any, expression: Expression) -> None:
        """Raise if either side has a column whose levels are not numbers, or quoted text."""
        for name in (left_name, *iterate_column_names(expression)):
            spec = self._specs.get(name)
            if spec and spec.levels and spec.first_level is None:
                raise ValueError(
                    f"{name!r} holds the labels {format_list(spec.levels)}, not numbers."
                )
        if _has_quoted_text(expression):
            raise ValueError("Text in quotes is a label. Put a column's name in `backticks`.")

    def _build_constant_with_slope(self, name: Any, expression: Expression) -> Constant:
        """Translate constant(x - slope * time), whose argument is `expression`."""
        time_name = self._schema.time.name
        coefficients = extract_linear_coefficients(expression)
        if not coefficients or coefficients.keys() != {name, time_name} or coefficients[name] != 1:
            raise ValueError(
                f"Only a multiple of time can be subtracted, as in constant(x - 2 * {time_name})."
            )
        return Constant(name, time_name, -coefficients[time_name])

    def _build_conditional_rule(self, statement: Statement) -> Gate | Baseline:
        _, keyword, name, expression, condition_name, labels = statement
        levels = [self._encode_label(condition_name, label) for label in labels or ()]
        if keyword == "skipped":
            return Gate(name, condition_name, levels)

        covariate_expressions = [["column", spec.name] for spec in self._schema.imputed_covariates]
        copies_covariate = keyword == "=" and expression in covariate_expressions
        is_at_one_time = condition_name == self._schema.time.name and len(levels) == 1
        if copies_covariate and is_at_one_time:
            return Baseline(name, expression[1], condition_name, levels[0])

        if keyword != "=" or list(iterate_column_names(expression)):
            raise ValueError(
                "Only skipped(x), one value such as x = 0, or a covariate at one time can have a "
                "condition."
            )
        is_label = isinstance(expression, list) and expression[0] == "label"
        value = expression[1] if is_label else float(evaluate_expression(expression, {}))
        return Gate(name, condition_name, levels, self._encode_label(name, value))

    def _encode_label(self, name: Any, label: Label) -> float:
        """Return the number that represents `label` in the rules' array of the column `name`."""
        if name == self._schema.time.name:
            time_column = build_time_table(self._table, name, label).read_column(name)
            return float(self._schema.time.parse_numbers(time_column)[0])
        spec = self._specs[name]
        if spec.levels is None:
            number = parse_number(label)
            if number is None or not np.isfinite(number):
                raise ValueError(f"{name!r} holds numbers, not {label!r}.")
            return number
        level_index = int(match_levels([label], spec.levels)[0])
        if level_index < 0:
            raise ValueError(
                f"{label!r} is not among the levels of {name!r}: {format_list(spec.levels, 20)}."
            )
        return level_index + (spec.first_level or 0.0)


def _build_relation(name: Any, expression: Expression) -> Identity | Equation:
    """Translate `name = expression` to an `Identity` if it is linear, and else to an `Equation`."""
    argument_names = list(iterate_column_names(expression))
    if not argument_names or name in argument_names:
        raise ValueError(f"Its right side must contain other columns, and not {name!r}.")
    coefficients = extract_linear_coefficients(expression)
    if coefficients is None:
        return Equation(name, expression)
    intercept = coefficients.pop(None, 0.0)
    terms = [[term, coefficient] for term, coefficient in coefficients.items() if coefficient]
    return Identity(name, terms, intercept)


def _has_quoted_text(expression: Expression) -> bool:
    match expression:
        case ["label", _]:
            return True
        case [operation, *arguments] if operation != "column":
            return any(map(_has_quoted_text, arguments))
    return False
