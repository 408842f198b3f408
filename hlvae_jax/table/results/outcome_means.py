"""An outcome's mean over a population of covariate rows, in its units and subject to the rules."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hlvae_jax.core.predictive.anova import Covariates, MeanFunction, SummaryDraws
from hlvae_jax.table.encoding.panel import convert_covariate
from hlvae_jax.table.rules import enforce
from hlvae_jax.table.rules.kinds.baseline import Baseline
from hlvae_jax.table.rules.kinds.constant import Constant
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.rules.kinds.identity import Identity
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

# Covariates are stored standardized in float32, so their restored values are not exact.
_TIME_TOLERANCE = 1e-5  # in units of the time scale
_LEVEL_TOLERANCE = 1e-4

MeanFn = Callable[[Covariates], SummaryDraws]


def explain_missing_trajectory(schema: Schema, name: Any) -> str:
    """Return why the covariates do not determine the mean of `name`, or "" if they do."""
    outcome_gates = [
        gate for gate in enforce.select_rules(schema.rules, Gate) if gate.condition_column in schema
    ]
    for rule in [*enforce.select_rules(schema.rules, Constant), *outcome_gates]:
        if rule.column == name:
            return f"{name!r} has no mean trajectory, given the rule {rule.text}. Pool its draws."
    return ""


def build_outcome_mean(schema: Schema, mean_function: MeanFunction, name: Any) -> MeanFn:
    """Return a function from rows of encoded covariates to draws of the mean of `name`."""
    outcome = schema[name]
    reason = explain_missing_trajectory(schema, name)
    if reason:
        raise ValueError(reason)
    if not outcome.is_modeled:
        return _build_derived_mean(schema, mean_function, name)
    column_mean = mean_function.select_column(schema.modelled.index(outcome))
    baselines = [
        rule for rule in enforce.select_rules(schema.rules, Baseline) if rule.column == name
    ]
    gates = [
        gate
        for gate in enforce.select_rules(schema.rules, Gate)
        if gate.column == name and gate.condition_column is not None
    ]

    def compute_mean(rows: Covariates) -> SummaryDraws:
        for rule in baselines:  # at baseline, the outcome equals a covariate
            time = _decode_covariate(schema, rows[:1], rule.time_covariate)
            if np.isclose(time, rule.time, rtol=0, atol=_TIME_TOLERANCE * schema.time.scale):
                values = _decode_covariate(schema, rows, rule.source)
                mean = _to_summaries(outcome, values[~np.isnan(values)][:, None]).mean(0)
                return np.tile(mean, (column_mean.draw_count, 1))

        for gate in gates:
            rows = rows[~np.isnan(_decode_covariate(schema, rows, gate.condition_column))]
        # A gated row has the gate's value. If that is None, the row is left out of the mean.
        gated_total: Any = 0.0
        row_count = len(rows)
        ungated_mask = np.ones(len(rows), bool)
        for gate in gates:
            labels = _decode_covariate(schema, rows, gate.condition_column)[:, None]
            gated_mask = ungated_mask & np.isclose(labels, gate.levels, atol=_LEVEL_TOLERANCE).any(
                1
            )
            ungated_mask &= ~gated_mask
            gate_summaries = _to_summaries(outcome, np.array([gate.value or 0]))
            gated_total = gated_total + gate_summaries * gated_mask.sum()
            if gate.value is None:
                row_count -= gated_mask.sum()

        ungated_rows = rows[ungated_mask] if ungated_mask.any() else rows[:1]
        mean = column_mean.compute_marginal_mean(ungated_rows)
        if outcome.kind != "categorical":
            mean = outcome.shift + outcome.scale * mean + (outcome.first_level or 0)
        return (gated_total + mean * ungated_mask.sum()) / (row_count or np.nan)

    return compute_mean


def find_source_outcome(schema: Schema, name: Any) -> Any:
    """Return the name of the modeled outcome whose parameters determine the mean of `name`."""
    return name if schema[name].is_modeled else _find_identity(schema, name)[1]


def _build_derived_mean(schema: Schema, mean_function: MeanFunction, name: Any) -> MeanFn:
    """Return the mean of an outcome that is linear in covariates and one modeled outcome."""
    rule, source_name = _find_identity(schema, name)
    coefficients = rule.coefficients
    source = schema[source_name]
    source_mean_fn = build_outcome_mean(schema, mean_function, source_name)

    def compute_mean(rows: Covariates) -> SummaryDraws:
        source_mean = source_mean_fn(rows)
        if source.levels and source.kind == "categorical":
            source_mean = source_mean @ np.array(source.levels, float)[:, None]
        covariate_sum = sum(
            coefficient * np.nanmean(_decode_covariate(schema, rows, column))
            for column, coefficient in coefficients.items()
            if column not in schema
        )
        other_terms = rule.intercept + covariate_sum + coefficients[source_name] * source_mean
        mean = -other_terms / coefficients[name]
        if schema[name].kind != "categorical":
            return mean
        probability = mean - (schema[name].first_level or 0)
        return np.c_[1 - probability, probability]

    return compute_mean


def _find_identity(schema: Schema, name: Any) -> tuple[Identity, Any]:
    """Return an identity whose only other outcome is modeled, and the name of that outcome."""
    modeled_names = [outcome.name for outcome in schema.modelled]
    for rule in enforce.select_rules(schema.rules, Identity):
        sources = [column for column in rule.columns if column in schema and column != name]
        if name in rule.columns and len(sources) == 1 and sources[0] in modeled_names:
            return rule, sources[0]
    schema.get_modeled_outcome(name)
    raise AssertionError(f"Schema.get_modeled_outcome accepted {name!r}, which is not modeled.")


def _decode_covariate(schema: Schema, rows: Covariates, name: Any) -> np.ndarray:
    """Return the covariate `name` in the units that the rules use."""
    index = [covariate.name for covariate in schema.covariates].index(name)
    return convert_covariate(schema, schema.covariates[index], rows[:, index])


def _to_summaries(outcome: Outcome, values: np.ndarray) -> np.ndarray:
    """Return `values`, or for a categorical outcome their one-hot encoding."""
    if outcome.kind != "categorical":
        return values
    return values == np.arange(len(outcome.levels or ())) + (outcome.first_level or 0)
