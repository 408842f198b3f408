"""With no declarations, the scale, bounds and time terms of ordinary columns are inferred."""

import numpy as np
import pandas as pd
import pytest
from draws_suite import columns

import hlvae_jax as hl
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.schema import formula


def simulate_study(outcome_fn, seed=0):
    frame, level, rng = columns.generate_visits(seed, 120, 5)
    return frame.assign(y=outcome_fn(rng, level, frame["time"].to_numpy()))


def prepare_frame(frame, kind=None, covariates=(), **options):
    return hl.HLVAE("id", "time", covariates, {"y": kind}, **options)._prepare_data(
        wrap_frame(frame)
    )


def add_noise(rng, level):
    return level + 0.5 * rng.normal(size=len(level))


INFERRED_BOUNDS = {
    "upper bound": (
        lambda rng, level, time: (26 + 4 * add_noise(rng, level)).round().clip(0, 30),
        "score",
        0,
        30,
    ),
    "both bounds": (
        lambda rng, level, time: (30 + 15 * add_noise(rng, level)).round().clip(10, 50),
        "score",
        10,
        50,
    ),
    "continuous with bounds": (
        lambda rng, level, time: (80 + 15 * add_noise(rng, level)).clip(0, 100),
        "bounded",
        0,
        100,
    ),
    "lower bound": (
        lambda rng, level, time: np.exp(add_noise(rng, level)).clip(0.4),
        "positive",
        0.4,
        None,
    ),
    "count with lower bound": (
        lambda rng, level, time: 1 + rng.poisson(np.exp(1 + level)),
        "count",
        1,
        None,
    ),
    "count": (lambda rng, level, time: rng.poisson(np.exp(1 + level)), "count", 0, None),
    "age": (
        lambda rng, level, time: 20 + (3 * level).round().clip(-2, 2) + 3 * time,
        "count",
        0,
        None,
    ),
}


@pytest.mark.parametrize(
    ("outcome_fn", "kind", "low", "high"), INFERRED_BOUNDS.values(), ids=INFERRED_BOUNDS
)
def test_bounds_are_inferred_from_point_masses(outcome_fn, kind, low, high):
    for seed in range(5):
        outcome = prepare_frame(simulate_study(outcome_fn, seed))[0]["y"]
        assert (outcome.kind, outcome.low, outcome.high) == (kind, low, high)


@pytest.mark.parametrize(
    ("kind", "power"),
    [(None, 0), ("positive", 0), ("real", 1), (hl.Positive(likelihood="gaussian"), 1)],
)
def test_declared_kind_or_likelihood_determines_the_power_transform(kind, power):
    frame = simulate_study(lambda rng, level, time: np.exp(add_noise(rng, level)))
    assert prepare_frame(frame, kind)[0]["y"].power == power


def test_score_rejects_non_integers_and_missing_bounds():
    frame = simulate_study(lambda rng, level, time: rng.integers(0, 31, len(level)).astype(float))
    frame.loc[7, "y"] = 12.5
    with pytest.raises(ValueError, match=r"'y' holds 12\.5 in row 7.*integers"):
        prepare_frame(frame, hl.Score(0, 30))
    with pytest.raises(ValueError, match="needs its bounds"):
        prepare_frame(frame, "score")
    with pytest.raises(ValueError, match="must be integers"):
        hl.Score(0, 2.5)


def test_extreme_values_explained_by_a_covariate_are_not_outliers():
    frame = simulate_study(lambda rng, level, time: add_noise(rng, level))
    frame["flare"] = frame.index.isin([11, 102, 253, 401]) * 1
    frame["y"] += 30 * frame["flare"]
    assert len(prepare_frame(frame)[1].outliers) == 4
    assert not prepare_frame(frame, covariates=["flare"])[1].outliers
    assert not prepare_frame(frame, hl.Real(valid=frame["y"][frame["flare"] == 1]))[1].outliers


def test_period_is_inferred_in_days_and_round_trips_through_the_formula():
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=200)
    is_weekend = days.day_of_week > 4
    frame = pd.DataFrame({"day": days, "y": 3.0 * is_weekend + rng.normal(size=200)})
    schema, _ = hl.HLVAE(None, "day")._prepare_data(wrap_frame(frame))
    assert schema.formula.endswith("walk(day) + per(day, 7)")
    assert (
        formula.format_formula(formula.parse_terms("per(a,b, 365.25)*se(c,2)"))
        == "per(`a,b`, 365.25)*se(`c,2`)"
    )
    with pytest.raises(ValueError, match="needs a period"):
        formula.parse_terms("per(day)")
