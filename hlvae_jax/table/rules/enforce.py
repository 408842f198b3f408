"""The application of all of a table's rules together, on arrays.

Before a model runs, `propagate_constraints` derives the cells that observed cells determine, and
`select_model_input` removes those that would count twice. Afterwards, `enforce_rules` adjusts the
predictions until every rule holds.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hlvae_jax.table.rules.kinds.base import (
    CandidateImputation,
    ColumnArrays,
    Priority,
    Rule,
    RuleColumns,
)
from hlvae_jax.table.rules.kinds.baseline import Baseline
from hlvae_jax.table.rules.kinds.constant import Constant
from hlvae_jax.table.rules.kinds.equation import Equation
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.rules.kinds.identity import Identity
from hlvae_jax.table.rules.kinds.monotone import Monotone

# Every kind of rule, by the class name under which model files store it.
RULE_CLASSES: dict[str, Any] = {
    rule_class.__name__: rule_class
    for rule_class in (Constant, Monotone, Gate, Baseline, Identity, Equation)
}


def select_rules[Kind](rules: Sequence[Rule], kind: type[Kind]) -> list[Kind]:
    """Return the `rules` that are instances of `kind`."""
    return [rule for rule in rules if isinstance(rule, kind)]


def is_constant(rules: Sequence[Rule], name: Any) -> bool:
    """Return whether `rules` has a `Constant` rule for the column `name`."""
    return any(rule.column == name for rule in select_rules(rules, Constant))


def propagate_constraints(rules: Sequence[Rule], observed: RuleColumns) -> RuleColumns:
    """Return a copy of `observed` with every value and bound that `rules` imply.

    The rules are applied repeatedly, until a pass derives no new value.
    """
    fixed = replace(
        observed, values=dict(observed.values), lower_bounds={}, upper_bounds={}, skipped_masks={}
    )
    # Gates go first, so that no other rule derives a value for a skipped cell.
    active_rules = [
        rule
        for rule in sorted(rules, key=lambda rule: not isinstance(rule, Gate))
        if any(np.isnan(fixed.values[name]).any() for name in rule.columns)
    ]
    previous_missing_count = None
    missing_count = _count_missing_values(fixed)
    while missing_count != previous_missing_count:
        for rule in active_rules:
            rule.propagate_constraints(fixed)
        previous_missing_count = missing_count
        missing_count = _count_missing_values(fixed)

    for constant in select_rules(active_rules, Constant):
        constant.reconcile_values(fixed, observed.values[constant.column])
    return fixed


def _count_missing_values(columns: RuleColumns) -> int:
    return sum(np.isnan(values).sum() for values in columns.values.values())


def select_model_input(rules: Sequence[Rule], fixed: RuleColumns, name: Any) -> np.ndarray:
    """Return the values of the column `name` that the model receives, with NaN elsewhere.

    A constant column is given in the anchor rows only. Other columns are given in the attended
    rows only, so that adding an empty row to a table changes no prediction.
    """
    input_mask = fixed.anchor_mask if is_constant(rules, name) else fixed.attended_mask
    for rule in rules:
        if rule.column == name and isinstance(rule, Gate | Baseline):
            input_mask = input_mask & ~rule.compute_exclusion_mask(fixed)
    return np.where(input_mask, fixed.values[name], np.nan)


def select_redundant_cells(rules: Sequence[Rule], observed_masks: ColumnArrays) -> ColumnArrays:
    """Return for each column of `observed_masks` the mask of the cells to exclude from fitting.

    In a row where all columns of a relation are observed, one cell adds no information and would
    make the likelihood singular. It is chosen at random among all but the first column.
    """
    rng = np.random.default_rng(0)
    redundant_masks = {name: np.zeros_like(mask) for name, mask in observed_masks.items()}
    for rule in rules:
        names = [name for name in rule.columns if name in observed_masks]
        if isinstance(rule, Identity | Equation) and len(names) > 2:
            remaining_masks = [observed_masks[name] & ~redundant_masks[name] for name in names]
            is_complete = np.all(remaining_masks, axis=0)
            selected_indices = rng.integers(1, len(names), len(is_complete))
            for index, name in enumerate(names):
                redundant_masks[name] |= is_complete & (selected_indices == index)
    return redundant_masks


def compute_level_likelihood(
    rules: Sequence[Rule], fixed: RuleColumns, name: Any, levels: np.ndarray
) -> np.ndarray | None:
    """Return the likelihood of the `levels` of the column `name`, given the columns that it gates.

    The result has the shape (levels, rows), and a maximum of 1 in each row. It is None if the
    column is the condition of no gate.
    """
    gates = [gate for gate in select_rules(rules, Gate) if gate.condition_column == name]
    if not gates:
        return None
    gate_log_likelihoods = []
    for gate in gates:
        log_likelihood = gate.compute_log_likelihood(fixed, levels)
        if is_constant(rules, gate.column):  # it counts once for each subject
            log_likelihood = log_likelihood * fixed.anchor_mask
        gate_log_likelihoods.append(log_likelihood)
    # Columns with the same condition are strongly dependent, so a sum would overstate the evidence.
    log_likelihood = np.min(gate_log_likelihoods, axis=0)
    if is_constant(rules, name):  # all rows of a subject are evidence for its one level
        log_likelihood = np.array(
            [np.bincount(fixed.subject, level_row)[fixed.subject] for level_row in log_likelihood]
        )
    return np.exp(log_likelihood - log_likelihood.max(0))


def enforce_rules(
    rules: Sequence[Rule],
    fixed: RuleColumns,
    predictions: ColumnArrays,
    *,
    rng: np.random.Generator | None = None,
    round_numeric: bool = True,
    shifted_names: Collection[Any] = (),
    is_marginal: bool = False,
) -> ColumnArrays:
    """Return all columns of `fixed`, with `predictions` adjusted so that `rules` hold.

    Parameters
    ----------
    rules, fixed
        The rules, and the result of `propagate_constraints`. Known cells never change.
    predictions
        A point prediction, a quantile or a draw for each row of each modeled column.
    rng
        The generator for stochastic rounding, if `predictions` is a draw.
    round_numeric
        Whether the numeric values that a rule adjusts are rounded to their column's step.
    shifted_names
        The columns to leave unchanged where a relation can adjust another column instead.
    is_marginal
        Whether `predictions` holds marginal quantiles. These are not additive, so gates and
        relations among modeled columns are not enforced.
    """
    values = _merge_predictions(rules, fixed, predictions)
    adjustable_masks = {
        name: np.isnan(fixed.values[name]) & ~np.isnan(values[name]) for name in values
    }
    for name in fixed.lower_bounds:
        values[name] = values[name].clip(*fixed.compute_bounds(name))

    trajectory_rules: list[Rule] = [rule for rule in rules if isinstance(rule, Constant | Monotone)]
    priorities = {name: Priority.DERIVED for name in values if name not in predictions}
    priorities |= dict.fromkeys(shifted_names, Priority.SHIFTED)
    priorities |= {rule.column: Priority.TRAJECTORY for rule in trajectory_rules}
    candidate = CandidateImputation(fixed, values, adjustable_masks, rng, round_numeric, priorities)

    for rule in [*trajectory_rules, *select_rules(rules, Baseline)]:
        rule.enforce(candidate)
    if is_marginal:
        return _merge_predictions(rules, fixed, {name: values[name] for name in predictions})
    for rule in [*select_rules(rules, Gate), *_sort_relations(rules, shifted_names)]:
        rule.enforce(candidate)
    return values


def _merge_predictions(
    rules: Sequence[Rule], fixed: RuleColumns, predictions: ColumnArrays
) -> ColumnArrays:
    """Return the fixed values with `predictions` in the missing cells that are not skipped.

    Columns that have no predictions are computed from the others, by their identities.
    """
    values = {}
    for name, fixed_values in fixed.values.items():
        skipped_mask = fixed.skipped_masks.get(name, False)
        predicted_values = np.where(skipped_mask, np.nan, predictions.get(name, np.nan))
        values[name] = np.where(np.isnan(fixed_values), predicted_values, fixed_values)

    identities = [
        rule for rule in select_rules(rules, Identity) if not set(rule.columns) <= set(predictions)
    ]
    # A forward and a backward pass resolve a chain of identities in either order.
    for rule in identities + identities[::-1]:
        for name, solution in rule.solve_missing_values(values).items():
            if name not in predictions:
                values[name] = np.where(np.isnan(values[name]), solution, values[name])
    return values


def _sort_relations(rules: Sequence[Rule], shifted_names: Collection[Any]) -> list[Rule]:
    """Return the identities and equations of `rules` in the order in which to enforce them.

    Enforcing a relation locks its columns, and a relation between locked columns could not be made
    to hold. So the order grows a connected set of columns, starting from `shifted_names`, and
    takes longer relations first.
    """
    pending: list[Rule] = [rule for rule in rules if isinstance(rule, Identity | Equation)]
    visited_names = set(shifted_names)

    def rank_relation(rule: Rule) -> tuple[bool, int]:
        is_connected = not visited_names.isdisjoint(rule.columns)
        return is_connected, len(rule.columns)

    sorted_relations = []
    while pending:
        relation = max(pending, key=rank_relation)
        pending.remove(relation)
        sorted_relations.append(relation)
        visited_names.update(relation.columns)
    return sorted_relations
