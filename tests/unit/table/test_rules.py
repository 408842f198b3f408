"""Detection, parsing and formatting of a table's rules."""

import numpy as np
import pandas as pd
import pytest
from rules import find_spurious_rules

import hlvae_jax as hl
from hlvae_jax.table.encoding import schedule
from hlvae_jax.table.frames.adapters import wrap_frame

pytestmark = pytest.mark.filterwarnings("ignore:.*never observed where")
DECLARED_RULES = "bmi = `weight (kg)` / (height / 100)^2", "terminal(status == dead)"


def simulate_study(subject_count=120):
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(5 * subject_count), 5)
    subject_effect = rng.normal(size=subject_count)[subject]
    row_count = len(subject)
    complete = pd.DataFrame(
        {"id": subject, "month": 3 * visit, "entry": (27 + 4 * subject_effect).round(1)}
    )
    complete["age"] = rng.integers(30, 70, subject_count)[subject] + visit / 4
    complete["height"] = rng.normal(170, 9, subject_count).round(1)[subject]
    complete["dose"] = pd.Series(rng.gamma(1, 20, row_count)).groupby(subject).cumsum().round(1)
    has_onset = pd.Series(rng.random(row_count) < 0.12)
    complete["ill"] = has_onset.groupby(subject).cummax().map({False: "no", True: "yes"})
    complete["a"], complete["b"] = rng.binomial(
        10, 1 / (1 + np.exp(-subject_effect)), (2, row_count)
    )
    complete["total"] = complete["a"] + complete["b"]
    complete["left"] = 2.5 - complete["a"]
    complete["smoker"] = np.where(subject_effect + rng.normal(size=row_count) > 0.3, "yes", "no")
    complete["packs"] = (complete["smoker"] == "yes") * (1 + rng.poisson(3, row_count))
    complete["since"] = pd.Series(rng.normal(20, 3, row_count).round(1)).where(
        complete["smoker"] == "yes"
    )
    complete["weight (kg)"] = (75 + 9 * subject_effect + rng.normal(0, 2, row_count)).round(1)
    complete["bmi"] = (complete["weight (kg)"] / (complete["height"] / 100) ** 2).round(1)
    frame = complete.copy()
    for name in complete.columns[3:]:
        frame[name] = complete[name].mask(rng.random(row_count) < 0.2)
    frame["entry"] = frame["entry"].mask(subject % 8 == 0)
    frame.loc[subject == 9, ["height", "bmi"]] = np.nan
    frame.loc[(subject == 3) & (visit > 2), frame.columns[4:]] = np.nan
    return complete, frame.assign(status=np.where((subject == 3) & (visit == 2), "dead", "alive"))


COMPLETE_FRAME, FRAME = simulate_study()


def infer_schema(frame=FRAME, rules=DECLARED_RULES, **options):
    model = hl.HLVAE("id", "month", ["entry", "age"], rules=rules, **options)
    schema, _ = model._prepare_data(wrap_frame(frame))
    return schema


def test_printed_rules_can_be_declared_verbatim():
    with pytest.warns(UserWarning, match=r"'since' was never observed where smoker.*free\(since\)"):
        schema = infer_schema()
    rule_texts = [rule.text for rule in schema.rules if rule.text]
    assert set(rule_texts) == {
        DECLARED_RULES[0],
        "total = a + b",
        "left = - a + 2.5",
        "constant(age - 0.08333333 * month)",
        "constant(height)",
        "never_falls(dose)",
        "never_falls(ill)",
        'packs = 0 if smoker == "no"',
        'skipped(since) if smoker == "no"',
    }
    assert all(
        text in repr(schema) for text in [*rule_texts, DECLARED_RULES[1], "drawn too: 'entry'"]
    )
    redeclared_schema = infer_schema(rules=[*rule_texts, "free()", DECLARED_RULES[1]])
    assert [rule.text for rule in redeclared_schema.rules if rule.text] == rule_texts
    freed_schema = infer_schema(rules=[DECLARED_RULES[1], "free(DOSE)", "free(since)"])
    assert not {"dose", "since"} & {rule.column for rule in freed_schema.rules}


def test_no_visits_are_added_after_a_terminal_event():
    history = FRAME[FRAME["month"] <= 6]
    history = history.assign(end=np.where(history["id"] == 4, 10, np.nan))
    cases = [(DECLARED_RULES[1], "end", [3, 5]), ("terminal(end)", "status", [5, 4])]
    for rule, unused_column, expected_row_counts in cases:
        schema = infer_schema(history.drop(columns=unused_column), rule)
        expanded = schedule.add_absent_visits(schema, wrap_frame(history), [9, 12])[0].frame
        assert expanded["id"].value_counts()[[3, 4]].tolist() == expected_row_counts


def test_flag_is_rejected_as_the_time_of_a_terminal_event():
    with pytest.raises(ValueError, match=r"takes a time.*terminal\(status == 1\)"):
        infer_schema(FRAME.assign(status=1 * (FRAME["id"] == 3)), "terminal(status)")


def test_scheduled_missingness_is_not_detected_as_a_skip_rule():
    frame = FRAME.assign(phase=np.where(FRAME["month"] > 3, "late", "early"))
    frame["a"] = frame["a"].where(frame["month"] > 3)
    schema = infer_schema(frame, None, outcomes=["a", "phase", "dose"])
    assert not schema.notes[1].startswith("rule: skip")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("bmi = __import__('os').getcwd()", "Cannot read the rule"),
        ("bmi = open(height)", "Its functions can be"),
        ("bmi = wieght / 2", "names 'wieght'"),
        ("bmi = `weight (kg)` / height**2", r"'bmi' holds .* in row \d+, which breaks.*units"),
        ("packs = 0 if smoker == never", "'never' is not among the levels of 'smoker'"),
        ("total = smoker + 1", "'smoker' holds the labels"),
        ("terminal(status == gone)", "matches no row"),
        ("(" * 500, "Cannot read the rule"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_rule_is_rejected_with_its_cause(rule, message):
    with pytest.raises(ValueError, match=message):
        infer_schema(rules=rule)


def test_no_rules_are_detected_in_tables_without_rules():
    assert [rule for seed in range(12) for rule in find_spurious_rules(seed)] == []
