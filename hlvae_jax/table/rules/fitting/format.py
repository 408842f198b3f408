"""The text of a detected rule, in the syntax in which a user would declare it."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlvae_jax.table.rules.kinds.base import Rule
from hlvae_jax.table.rules.kinds.baseline import Baseline
from hlvae_jax.table.rules.kinds.constant import Constant
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.rules.kinds.identity import Identity
from hlvae_jax.table.rules.kinds.monotone import Monotone
from hlvae_jax.table.rules.parse import quote_name
from hlvae_jax.table.schema.schema import Schema


def format_rule(rule: Rule, schema: Schema) -> str:
    """Return the text that declares `rule`. An `Equation` is never detected, so it has no case."""
    name = quote_name(rule.column)
    match rule:
        case Constant():
            time_term = _format_term(rule.time_covariate, -rule.slope) if rule.slope else ""
            return f"constant({name}{time_term})"
        case Monotone():
            return f"never_falls({name})" if rule.sign > 0 else f"never_rises({name})"
        case Identity():
            return f"{name} = {_format_right_side(rule)}"
        case Baseline():
            (time,) = _format_values(schema, rule.time_covariate, [rule.time])
            return (
                f"{name} = {quote_name(rule.source)} if {quote_name(rule.time_covariate)} == {time}"
            )
    assert isinstance(rule, Gate)
    condition = format_condition(rule, schema)
    if rule.value is None:
        return f"skipped({name}) if {condition}"
    (value,) = _format_values(schema, rule.column, [rule.value])
    return f"{name} = {value} if {condition}"


def format_condition(gate: Gate, schema: Schema) -> str:
    """Return the condition of `gate`, such as 'smoker == "no"' or 'stage in (1, 2)'."""
    levels = _format_values(schema, gate.condition_column, gate.levels)
    if len(levels) == 1:
        return f"{quote_name(gate.condition_column)} == {levels[0]}"
    return f"{quote_name(gate.condition_column)} in ({', '.join(levels)})"


def _format_right_side(rule: Identity) -> str:
    """Return the positive terms of `rule`, then its negative terms, then its intercept."""
    terms = sorted(rule.terms, key=lambda term: term[1] < 0)
    if rule.intercept:
        terms.append((None, rule.intercept))
    text = "".join(_format_term(name, coefficient) for name, coefficient in terms)
    return text.removeprefix(" + ").strip()


def _format_term(name: Any, coefficient: float) -> str:
    """Return a term with its sign, such as " - 2 * x". The `name` of an intercept is None."""
    sign = "-" if coefficient < 0 else "+"
    magnitude = f"{abs(coefficient):.7g}"
    if name is None:
        return f" {sign} {magnitude}"
    if abs(coefficient) == 1:
        return f" {sign} {quote_name(name)}"
    return f" {sign} {magnitude} * {quote_name(name)}"


def _format_values(schema: Schema, name: Any, values: Sequence[float]) -> list[str]:
    """Decode `values` of the column `name` to levels, times or numbers, and return literals."""
    labels: list[Any] = [float(f"{value:.12g}") for value in values]
    time = schema.time
    if name == time.name and (time.visits or time.unit != "number"):
        encoded_times = (np.array(values) - time.shift) / time.scale
        labels = [str(label) for label in time.decode_times(encoded_times)]
    for spec in (*schema.imputed_covariates, *schema.outcomes):
        if spec.name == name and spec.levels:
            labels = [spec.levels[int(value - (spec.first_level or 0))] for value in values]
    return [_format_literal(label) for label in labels]


def _format_literal(label: Any) -> str:
    if isinstance(label, str):
        return json.dumps(label, ensure_ascii=False)
    return str(label).removesuffix(".0")
