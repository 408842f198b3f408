"""Detection and enforcement of each kind of rule, on arrays and without a model."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hlvae_jax.table.rules import enforce
from hlvae_jax.table.rules.kinds import gate, identity_detection
from hlvae_jax.table.rules.kinds.base import Domain, RuleColumns
from hlvae_jax.table.rules.kinds.constant import Constant
from hlvae_jax.table.rules.kinds.equation import Equation
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.rules.kinds.identity import Identity
from hlvae_jax.table.rules.kinds.monotone import Monotone

SEEDS = st.integers(0, 10**6)
BMI = ["/", ["column", "weight"], ["**", ["column", "height"], 2.0]]
RULES = [
    Identity("total", [["first", 1], ["second", 1]]),
    Identity("first", [["a", 1], ["b", 1]]),
    Identity("second", [["c", 1], ["d", 1]]),
    Constant("height"),
    Equation("bmi", BMI),
    Monotone("dose"),
    Monotone("stage", -1),
    Gate("cigarettes", "smokes", [0], 0),
]


def build_cells(values, visit_count=5, **bounds):
    columns = {name: 1.0 * column_values for name, column_values in values.items()}
    row_count = len(next(iter(columns.values())))
    subject, time = np.divmod(np.arange(row_count), visit_count)
    domains = {
        name: Domain.from_values(1.0 * column_values, **bounds.get(name, {}))
        for name, column_values in values.items()
    }
    return RuleColumns(subject, time, time >= 0, columns, domains)


def simulate_valid_columns(rng, row_count=200):
    values = dict(zip("abcd", rng.integers(0, 4, (4, row_count)), strict=True))
    values |= {"first": values["a"] + values["b"], "second": values["c"] + values["d"]}
    values["total"] = values["first"] + values["second"]
    values["height"] = rng.normal(1.7, 0.1, row_count // 5).round(2).repeat(5)
    values["weight"] = rng.normal(75, 10, row_count).round(1)
    values["bmi"] = (values["weight"] / values["height"] ** 2).round(1)
    values["dose"] = rng.gamma(1, 9, (row_count // 5, 5)).cumsum(1).ravel().round(1)
    values["stage"] = -np.sort(-rng.integers(0, 3, (row_count // 5, 5))).ravel()
    values["smokes"] = rng.integers(0, 2, row_count)
    values["cigarettes"] = values["smokes"] * rng.poisson(9, row_count)
    return values


@given(SEEDS, st.floats(0.05, 0.7))
def test_enforcement_satisfies_every_rule_and_preserves_observed_cells(seed, missing_fraction):
    rng = np.random.default_rng(seed)
    truth = simulate_valid_columns(rng)
    level_options = {"low": 0, "has_levels": True}
    bounds = dict.fromkeys("abcd", level_options | {"high": 3})
    bounds["stage"] = level_options | {"high": 2}
    cells = build_cells(truth, **bounds, dose={"low": 0})
    for name, column_values in cells.values.items():
        missing_mask = (rng.random(len(column_values)) < missing_fraction) & (name != "smokes")
        column_values[missing_mask] = np.nan
    propagated = enforce.propagate_constraints(RULES, cells)
    for name, column_values in propagated.values.items():
        tolerance = {"height": 0.011, "weight": 0.9, "bmi": 0.5}.get(name, 0)
        assert np.nanmax(abs(column_values - truth[name])) <= tolerance + 1e-9
        low, high = propagated.compute_bounds(name)
        assert (low - tolerance <= truth[name] + 1e-9).all()
        assert (truth[name] <= high + tolerance + 1e-9).all()
    candidates = {
        name: 1.0 * column_values for name, column_values in simulate_valid_columns(rng).items()
    }
    enforced = enforce.enforce_rules(RULES, propagated, candidates, rng=rng)
    enforced_cells = build_cells(enforced)
    for name, column_values in cells.values.items():
        observed_mask = ~np.isnan(column_values)
        np.testing.assert_array_equal(enforced[name][observed_mask], column_values[observed_mask])
    assert np.isin([enforced[name] for name in "abcd"], range(4)).all()
    exact_rules = [rule for rule in RULES if not isinstance(rule, Equation)]
    assert [rule for rule in exact_rules if np.nansum(rule.find_violations(enforced_cells))] == []
    imputed_mask = np.isnan(propagated.values["bmi"]) | np.isnan(propagated.values["weight"])
    actual = enforced["bmi"][imputed_mask]
    expected = (enforced["weight"] / enforced["height"] ** 2)[imputed_mask]
    np.testing.assert_allclose(actual, expected)


def test_observed_total_conditions_items_by_gaussian_formula():
    rng = np.random.default_rng(0)
    stds = np.array([1, 2, 5.0])
    weights = np.array([1, -2, 0.5])
    items = rng.normal(0, stds, (50, 3))
    total = rng.normal(size=50)
    domains = {index: Domain(0, std) for index, std in enumerate([*stds, 1])}
    values = dict(enumerate([*np.full((3, 50), np.nan), total]))
    rule = Identity(3, list(enumerate(weights)), 4.0)
    cells = RuleColumns(np.arange(50), np.zeros(50), np.ones(50, bool), values, domains)
    enforced = enforce.enforce_rules([rule], cells, dict(enumerate([*items.T, total])))
    gain = stds**2 * weights / (stds**2 @ weights**2)
    expected = items + np.outer(total - 4 - items @ weights, gain)
    actual = np.transpose([enforced[index] for index in range(3)])
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_monotone_increments_preserve_mean_unlike_running_maximum():
    rng = np.random.default_rng(0)
    rule = Monotone("x")
    cells = build_cells({"x": np.tile([0.25, *[np.nan] * 4], 3000)})
    paths = [
        0.25 + (rng.normal(1, 1.5, (3000, 5)) * [0, 1, 1, 1, 1]).cumsum(1).ravel()
        for _ in range(65)
    ]
    draws = rule.sample_path(
        rng, cells, paths[0], rule.estimate_increments(cells, paths[1:])
    ).reshape(-1, 5)
    assert (np.diff(draws) >= 0).all()
    assert (draws[:, 4].mean(), draws[:, 4].std()) == pytest.approx((4.25, 3), abs=0.2)
    assert paths[0].reshape(-1, 5).max(1).mean() > 4.5


def test_resampled_levels_match_new_probabilities_with_minimal_changes():
    rng = np.random.default_rng(0)
    old_probabilities = np.c_[[0.5, 0.3, 0.2]]
    new_probabilities = np.c_[[0, 0.3, 0.7]]
    draws = rng.choice(3, 5000, p=old_probabilities[:, 0])
    resampled = gate.resample_levels(
        rng, draws, old_probabilities.repeat(5000, 1), new_probabilities.repeat(5000, 1)
    )
    np.testing.assert_allclose(np.bincount(resampled) / 5000, new_probabilities[:, 0], atol=0.02)
    np.testing.assert_array_equal(resampled != draws, draws == 0)


@given(SEEDS, st.integers(2, 12))
@example(1, 9)  # In these two, the simplest factor from kg to lb fails in a few rows.
@example(4, 2)
def test_linear_identities_are_detected_among_correlated_incomplete_columns(seed, item_count):
    rng = np.random.default_rng(seed)
    level = rng.normal(size=800)
    values = {index: rng.binomial(4, 1 / (1 + np.exp(-level))) for index in range(item_count + 3)}
    values["kg"] = (80 + 12 * level + rng.normal(0, 4, 800)).round(1)
    values["lb"] = (values["kg"] * 2.20462).round()
    values["total"] = sum(values[index] for index in range(item_count))
    values["mean"] = ((values["kg"] + values[item_count] * 10) / 2 - 7).round(1)
    cells = build_cells(
        {
            name: np.where(rng.random(800) < 0.08, np.nan, column_values)
            for name, column_values in values.items()
        }
    )
    rules = identity_detection.detect_identities(cells, list(values), list(values), np.arange(800))
    assert len(rules) == 3
    total_rule = next(rule for rule in rules if rule.column == "total")
    assert (total_rule.terms, total_rule.intercept) == (
        [[index, 1] for index in range(item_count)],
        0,
    )
    assert {"kg", "lb"} in [set(rule.columns) for rule in rules]


def test_gate_detection_corrects_for_number_of_column_pairs():
    rng = np.random.default_rng(0)
    label = (np.arange(400) >= 75).astype(int)  # 15 subjects
    values = {"label": label, "gated": label * rng.integers(1, 4, 400)}
    values |= {f"x{index}": rng.integers(0, 2, 400) for index in range(200)}
    cells = build_cells(values)
    names = list(values)
    rows = np.arange(400)
    assert [rule.column for rule in gate.detect_gates(cells, names[:2], ["label"], rows)] == [
        "gated"
    ]
    assert not list(gate.detect_gates(cells, names, ["label", *names[2:]], rows))
