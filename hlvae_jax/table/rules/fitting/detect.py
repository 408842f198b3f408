"""Selects the columns to search for each kind of rule, and the detected rules to accept."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hlvae_jax.table.rules.enforce import select_rules
from hlvae_jax.table.rules.kinds import gate, identity_detection
from hlvae_jax.table.rules.kinds.base import Rule, RuleColumns
from hlvae_jax.table.rules.kinds.baseline import Baseline, detect_baselines
from hlvae_jax.table.rules.kinds.constant import Constant, detect_constant
from hlvae_jax.table.rules.kinds.equation import Equation
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.rules.kinds.identity import Identity
from hlvae_jax.table.rules.kinds.monotone import Monotone, detect_monotone
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

# Candidates are screened on a random subsample of rows, whose size depends on the column count.
_SAMPLE_CELL_COUNT = 2_000_000
_MIN_SAMPLE_ROWS = 2000
_MAX_SAMPLE_ROWS = 20_000
# The condition column of a gate has at most this many distinct values, including NaN.
_MAX_CONDITION_LEVELS = 32
_MAX_NUMERIC_CONDITION_VALUES = 3


def detect_rules(
    schema: Schema, columns: RuleColumns, specs: list[Outcome], declared_rules: list[Rule]
) -> list[Rule]:
    """Return the rules of the columns `specs` that do not repeat or override `declared_rules`."""
    detector = _RuleDetector(schema, columns, specs)
    rules = list(declared_rules)
    for stage_fn in (
        detector.detect_identities,
        detector.detect_trajectory_rules,
        detector.detect_baselines,
        detector.detect_gates,
    ):
        rules += list(stage_fn(rules))
    return rules[len(declared_rules) :]


def find_derived_outcomes(schema: Schema, rules: Sequence[Rule]) -> set[Any]:
    """Return the outcomes that an identity computes from covariates and at most one other outcome.

    Such an outcome is not modeled, because the joint likelihood would be singular. At least one
    outcome always remains modeled. The algorithm is union-find: the root of each set of equivalent
    outcomes is modeled, and the root None stands for the covariates.
    """
    outcomes = {outcome.name: outcome for outcome in schema.modelled}
    trajectory_names = {rule.column for rule in rules if isinstance(rule, Constant | Monotone)}
    parents: dict[Any, Any] = {}

    def find_root(name: Any) -> Any:
        return find_root(parents[name]) if name in parents else name

    def rank_outcome(name: Any, rule: Identity) -> tuple[bool, ...]:
        """Return a sort key. Of two equivalent outcomes, that with the larger key is modeled."""
        outcome = outcomes[name]
        is_discrete = outcome.is_integer or outcome.levels is not None
        is_more_precise = rule.tolerance > 0 and not is_discrete
        is_constrained = is_discrete or outcome.low is not None
        is_on_right_side = name != rule.column
        has_trajectory_rule = name in trajectory_names
        return has_trajectory_rule, is_more_precise, is_constrained, is_discrete, is_on_right_side

    for rule in select_rules(rules, Identity):
        names = [name for name in rule.columns if name in outcomes]
        is_one_outcome_left = len(parents) + 1 >= len(outcomes)
        if len(names) > 2 or is_one_outcome_left:
            continue
        all_roots = {find_root(name) for name in names}
        roots = sorted(all_roots - {None}, key=lambda name: rank_outcome(name, rule))
        follows_from_covariates = len(names) == 1 or None in all_roots
        if follows_from_covariates and len(roots) == 1:
            parents[roots[0]] = None
        elif len(roots) == 2:
            parents[roots[0]] = roots[1]
    return set(parents)


class _RuleDetector:
    """The stages of detection. Each receives the rules so far, and yields new ones."""

    def __init__(self, schema: Schema, columns: RuleColumns, specs: list[Outcome]) -> None:
        self._schema = schema
        self._columns = columns
        self._specs = specs
        self._time_name = schema.time.name

        self._outcome_names = set(schema)
        self._varying_names = self._outcome_names | {
            covariate.name for covariate in schema.covariates if covariate.is_time_varying
        }
        self._imputed_names = self._outcome_names | {
            spec.name for spec in specs if np.isnan(columns.values[spec.name]).any()
        }
        # The targets can be the constrained column of a rule. A covariate that is time-invariant
        # and complete can only appear in the rules of other columns.
        target_names = self._varying_names | self._imputed_names
        self._targets = [spec for spec in specs if spec.name in target_names]

        # These are the numeric columns, and those whose levels are consecutive numbers.
        self._numeric_names = [
            spec.name for spec in specs if spec.levels is None or spec.first_level is not None
        ]
        if schema.time.unit == "number" and not schema.time.visits:
            self._numeric_names.insert(0, self._time_name)

        sample_size = _SAMPLE_CELL_COUNT // max(len(specs), 1)
        sample_size = min(max(sample_size, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        shuffled_rows = np.random.default_rng(0).permutation(np.flatnonzero(columns.attended_mask))
        self._sample_rows = np.sort(shuffled_rows[:sample_size])

    def detect_identities(self, rules: list[Rule]) -> Iterator[Rule]:
        """Yield the linear identities whose columns are not a subset or superset of a relation's.

        If an identity of three or more outcomes contains a derived outcome, the search is repeated
        without the derived outcomes, so that the identity refers to modeled columns.
        """
        identities = self._search_identities(self._numeric_names)
        derived_names = find_derived_outcomes(self._schema, identities)
        with_derived = [rule for rule in identities if derived_names.intersection(rule.columns)]
        definitions = [
            rule
            for rule in with_derived
            if len(self._outcome_names.intersection(rule.columns)) <= 2
        ]
        if len(definitions) < len(with_derived):
            remaining_names = [name for name in self._numeric_names if name not in derived_names]
            identities = definitions + self._search_identities(remaining_names)

        relations = _list_relation_columns(rules)
        for rule in identities:
            names = set(rule.columns)
            if not any(names <= relation or relation <= names for relation in relations):
                yield rule

    def detect_trajectory_rules(self, rules: list[Rule]) -> Iterator[Rule]:
        """Yield a `Constant` rule, or else a `Monotone` rule, for each column that has one."""
        excluded_names = find_derived_outcomes(self._schema, rules)
        excluded_names |= {rule.column for rule in rules if isinstance(rule, Constant | Monotone)}
        for spec in self._targets:
            if spec.name not in self._varying_names or spec.name in excluded_names:
                continue
            allows_slope = spec.levels is None and self._time_name in self._numeric_names
            time_name = self._time_name if allows_slope else None
            is_ordered = spec.kind != "categorical" or len(spec.levels or ()) == 2
            rule: Rule | None = detect_constant(self._columns, spec.name, time_name)
            if rule is None and is_ordered and spec.name in self._imputed_names:
                rule = detect_monotone(self._columns, spec.name)
            if rule is not None:
                yield rule

    def detect_baselines(self, rules: list[Rule]) -> Iterator[Rule]:
        """Yield the rules that equate an outcome at one time with a time-invariant covariate."""
        excluded_names = find_derived_outcomes(self._schema, rules)
        excluded_names |= {rule.column for rule in rules if isinstance(rule, Constant | Baseline)}
        candidate_names = self._outcome_names - excluded_names
        outcome_names = [spec.name for spec in self._targets if spec.name in candidate_names]
        source_names = [spec.name for spec in self._specs if spec.name not in self._varying_names]
        if np.ptp(self._columns.time):
            yield from detect_baselines(self._columns, outcome_names, source_names, self._time_name)

    def detect_gates(self, rules: list[Rule]) -> Iterator[Rule]:
        """Yield for each column at most one skip rule and one gate with a value.

        The candidate that gates the most rows is preferred. An existing gate suppresses detected
        skip rules of its column, as well as gates of its own type.
        """
        names = [spec.name for spec in self._targets if spec.name in self._imputed_names]
        if not names:
            return
        candidates = gate.detect_gates(
            self._columns, names, self._select_conditions(), self._sample_rows
        )

        existing_gates = select_rules(rules, Gate)
        names_with_skip = {rule.column for rule in existing_gates}
        names_with_value = {rule.column for rule in existing_gates if rule.value is not None}
        constant_names = {rule.column for rule in select_rules(rules, Constant)}
        relations = _list_relation_columns(rules)
        for rule in sorted(candidates, key=lambda rule: -rule.is_gated(self._columns.values).sum()):
            is_skip = rule.value is None
            gated_names = names_with_skip if is_skip else names_with_value
            is_implied = any(set(rule.columns) <= relation for relation in relations)
            if rule.column in gated_names or is_implied:
                continue
            if rule.condition_column == self._time_name and (
                is_skip or rule.column in constant_names
            ):
                continue
            # That two categorical outcomes never show some pair of levels is seldom a true rule.
            if (
                is_skip
                or self._is_quantity(rule.column)
                or rule.condition_column not in self._outcome_names
            ):
                gated_names.add(rule.column)
                yield rule

    def _search_identities(self, names: list[Any]) -> list[Identity]:
        target_names = [spec.name for spec in self._targets if spec.name in names]
        if not target_names:
            return []
        return identity_detection.detect_identities(
            self._columns, names, target_names, self._sample_rows
        )

    def _select_conditions(self) -> list[Any]:
        """Return the columns with few enough distinct values to be the condition of a gate."""
        names = []
        for spec in self._specs:
            distinct_count = len(np.unique(self._columns.values[spec.name][self._sample_rows]))
            max_count = _MAX_CONDITION_LEVELS if spec.levels else _MAX_NUMERIC_CONDITION_VALUES
            if distinct_count <= max_count:
                names.append(spec.name)
        if 0 < len(self._schema.schedule or ()) <= _MAX_CONDITION_LEVELS:
            names.append(self._time_name)
        return names

    def _is_quantity(self, name: Any) -> bool:
        """Return whether the column `name` is numeric, or has more than two numeric levels."""
        domain = self._columns.domains[name]
        if name not in self._numeric_names:
            return False
        return not domain.has_levels or bool(np.ptp(domain.bounds) > 1)


def _list_relation_columns(rules: list[Rule]) -> list[set[Any]]:
    """Return the set of column names of each identity and equation in `rules`."""
    return [set(rule.columns) for rule in rules if isinstance(rule, Identity | Equation)]
