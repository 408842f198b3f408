"""The enforcer of rules, with fixed level probabilities in place of a model."""

import numpy as np

from hlvae_jax.table.imputation.enforcer import ConstraintEnforcer
from hlvae_jax.table.rules.kinds.base import Domain, RuleColumns
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.schema.outcome import Outcome

ROW_COUNT = 200


def sample_conditions(condition_names):
    """Return one adjusted draw of two missing binary columns, which both gate the column "x"."""
    rows = np.arange(ROW_COUNT)
    values = {name: np.full(ROW_COUNT, np.nan) for name in condition_names}
    values["x"] = np.zeros(ROW_COUNT)
    domains = dict.fromkeys(values, Domain(0, 1, 1, 0, 1, has_levels=True))
    fixed = RuleColumns(rows, np.zeros(ROW_COUNT), np.ones(ROW_COUNT, bool), values, domains)
    specs = {
        name: Outcome(name, "categorical", "categorical", "", levels=[0, 1]) for name in values
    }
    gates = [Gate("x", name, [0], 0, leak=0.3) for name in condition_names]
    enforcer = ConstraintEnforcer(gates, fixed, specs, rows, lambda _: np.full((2, ROW_COUNT), 0.5))
    draw = {name: np.ones(ROW_COUNT) for name in values}
    adjusted_draw = enforcer.adjust_draw(np.random.default_rng(0), draw, {})
    return [adjusted_draw[name] for name in condition_names]


def test_draws_do_not_depend_on_the_hashes_of_condition_column_names():
    # A set iterates over both pairs as 0, 1. For strings, its order varies between processes.
    np.testing.assert_array_equal(sample_conditions([1, 0]), sample_conditions([0, 1]))
