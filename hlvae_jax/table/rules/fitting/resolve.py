"""Adds the declared and the detected rules to a schema, and prepares the data for training."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hlvae_jax import core
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.errors import InputWarning, Remedy
from hlvae_jax.table.rules.enforce import is_constant, select_redundant_cells, select_rules
from hlvae_jax.table.rules.fitting.detect import detect_rules, find_derived_outcomes
from hlvae_jax.table.rules.fitting.format import format_condition, format_rule
from hlvae_jax.table.rules.fitting.translate import translate_statement
from hlvae_jax.table.rules.kinds.base import Domain, Rule, RuleColumns
from hlvae_jax.table.rules.kinds.constant import Constant
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.rules.parse import Statement, quote_name
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema


def resolve_rules(schema: Schema, table: Table, statements: Sequence[Statement]) -> Schema:
    """Return `schema` with the rules that `statements` declare and those detected in `table`.

    The result also has the domains of the rules' columns. An outcome that an identity derives from
    other columns gets the likelihood "rule", and is not modeled.
    """
    specs = [*schema.imputed_covariates, *schema.modelled]
    names = [schema.time.name, *(spec.name for spec in specs)]
    # `read_panel` collects the columns that have a domain, so each gets a placeholder.
    panel = read_panel(replace(schema, domains=[(name, Domain(0, 1)) for name in names]), table)
    assert panel.rule_cells is not None
    columns = _estimate_domains(schema, specs, panel.rule_cells)

    rules = [
        translate_statement(statement, schema, table, columns, panel.sorted_indices)
        for statement in statements
        if statement.keyword not in ("free", "terminal")
    ]
    free_names = {statement.column for statement in statements if statement.keyword == "free"}
    if None not in free_names:  # free() without an argument disables detection
        has_censoring = panel.data.censoring_direction.any(0)
        censored_names = {schema.modelled[index].name for index in np.flatnonzero(has_censoring)}
        searched_names = columns.values.keys() - censored_names - free_names
        searched_specs = [spec for spec in specs if spec.name in searched_names]
        detected_rules = detect_rules(schema, columns, searched_specs, rules)
        rules += [replace(rule, text=format_rule(rule, schema)) for rule in detected_rules]

    rules = [
        rule.estimate_parameters(columns) if isinstance(rule, Gate) else rule for rule in rules
    ]
    for gate in select_rules(rules, Gate):
        if gate.value is None and gate.reason != "declared":
            _warn_of_skip_rule(gate, schema)
    rules += _build_covariate_rules(schema, rules)

    derived_names = find_derived_outcomes(schema, rules)
    outcomes = [
        replace(outcome, likelihood="rule") if outcome.name in derived_names else outcome
        for outcome in schema.outcomes
    ]
    used_names = {name for rule in rules for name in rule.columns}
    used_names |= {covariate.name for covariate in schema.imputed_covariates}
    domains = [(name, domain) for name, domain in columns.domains.items() if name in used_names]
    return replace(schema, outcomes=outcomes, rules=rules, domains=domains)


def mask_redundant_cells(schema: Schema, data: core.Dataset) -> core.Dataset:
    """Return `data` with NaN in the cells that a relation derives from the rest of their row."""
    domains = dict(schema.domains)
    values = data.values.copy()
    column_views = {
        outcome.name: column_view
        for outcome, column_view in zip(schema.modelled, values.T, strict=True)
        if outcome.name in domains
    }
    observed_masks = {name: ~np.isnan(view) for name, view in column_views.items()}
    for name, redundant_mask in select_redundant_cells(schema.rules, observed_masks).items():
        column_views[name][redundant_mask] = np.nan
    return replace(data, values=values)


def _estimate_domains(schema: Schema, specs: list[Outcome], columns: RuleColumns) -> RuleColumns:
    """Return `columns` without its empty columns, and with the estimated domains of the others."""
    values = {name: column for name, column in columns.values.items() if not np.isnan(column).all()}
    domains = {
        spec.name: _estimate_domain(spec, values[spec.name])
        for spec in specs
        if spec.name in values
    }
    domains[schema.time.name] = Domain.from_values(values[schema.time.name])
    return replace(columns, values=values, domains=domains)


def _estimate_domain(spec: Outcome, values: np.ndarray) -> Domain:
    if spec.levels is None:
        return Domain.from_values(values, low=spec.low, high=spec.high)
    low = spec.first_level or 0.0
    return Domain.from_values(values, low=low, high=low + len(spec.levels) - 1, has_levels=True)


def _build_covariate_rules(schema: Schema, rules: Sequence[Rule]) -> list[Rule]:
    """Return an internal `Constant` rule for each time-invariant covariate that `rules` lacks."""
    invariant_names = {
        covariate.name for covariate in schema.covariates if not covariate.is_time_varying
    }
    return [
        Constant(covariate.name)
        for covariate in schema.imputed_covariates
        if covariate.name in invariant_names and not is_constant(rules, covariate.name)
    ]


def _warn_of_skip_rule(gate: Gate, schema: Schema) -> None:
    """Warn that the detected skip rule `gate` leaves cells missing, and list the alternatives."""
    name = quote_name(gate.column)
    condition = format_condition(gate, schema)
    evidence = gate.reason.removeprefix("held in ")
    problem = (
        f"Column {gate.column!r} was never observed where {condition} ({evidence}), so it stays "
        "missing there."
    )
    texts = {"rule": gate.text, "fixed": f"{name} = 0 if {condition}", "free": f"free({name})"}
    warnings.warn(
        InputWarning(problem, Remedy.DECLARE_SKIP_RULE, column=gate.column, **texts), stacklevel=5
    )
