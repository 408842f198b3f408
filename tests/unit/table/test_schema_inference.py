"""Inference of power transforms, outliers and periods, on simulated columns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlvae_jax.table.schema.inference import outliers, periods, power_transform

SEEDS = st.integers(0, 10**6)
SUBJECT, TIME = np.divmod(np.arange(900), 6)


def simulate_trajectories(rng):
    return rng.normal(size=150)[SUBJECT] + 0.2 * TIME + 0.4 * rng.normal(size=900)


@given(
    st.sampled_from([0, 0.25, 0.5, 1]),
    st.floats(-3, 3),
    st.floats(0.1, 50),
    st.sampled_from([20, np.inf]),
)
def test_box_cox_inverse_and_log_slope_match_forward(power, origin, offset, linear_tail_start):
    transform = power_transform.BoxCox(power, origin, linear_tail_start=linear_tail_start)
    y = np.array(origin + offset)
    assert transform.inverse(transform.forward(y)) == pytest.approx(y)
    slope = (transform.forward(y + 1e-6) - transform.forward(y - 1e-6)) / 2e-6
    assert np.exp(transform.compute_log_jacobian(y)) == pytest.approx(slope, 1e-4)


@pytest.mark.parametrize(("power", "center"), [(1, 6), (0, 0), (0.5, 4.5)])
def test_true_power_is_recovered(power, center):
    y = power_transform.BoxCox(power).inverse(
        center + simulate_trajectories(np.random.default_rng(0))
    )
    assert power_transform.select_transform(y, SUBJECT, TIME[:, None] * 1.0, 0.0)[0][:3] == (
        power,
        0,
        True,
    )


def test_non_power_nonlinearity_selects_identity_transform():
    y = np.sinh(simulate_trajectories(np.random.default_rng(0)))
    assert power_transform.select_transform(y, SUBJECT, TIME[:, None] * 1.0, None)[0][:3] == (
        1,
        0,
        False,
    )


def find_outlier_rows(values):
    detector = outliers.fit_outlier_threshold(
        values, SUBJECT, TIME * 1.0, lambda rows: TIME[rows, None] * 1.0
    )
    return set(np.flatnonzero(detector.compute_local_residuals(values, SUBJECT, TIME)[1] > 1))


@given(SEEDS, st.integers(0, 6), st.floats(1e-3, 1e3))
def test_outliers_are_detected_at_any_scale_but_level_shift_is_not(seed, outlier_count, unit):
    rng = np.random.default_rng(seed)
    values = simulate_trajectories(rng)
    values[3:6] += 50
    outlier_subjects = rng.choice(np.arange(1, 150), outlier_count, False)
    outlier_rows = 6 * outlier_subjects + rng.integers(6, size=outlier_count)
    values[outlier_rows] += rng.choice([-1, 1], outlier_count) * rng.uniform(12, 500, outlier_count)
    assert find_outlier_rows(unit * values) == set(outlier_rows)


def test_heavy_tails_are_not_outliers():
    rng = np.random.default_rng(0)
    assert np.mean([len(find_outlier_rows(rng.standard_t(3, 900))) for _ in range(20)]) < 0.5


def test_periods_are_detected_only_in_periodic_random_walks():
    rng = np.random.default_rng(0)
    time = np.arange(1500.0)
    walks = 0.1 * rng.normal(size=(1500, 4)).cumsum(0) + rng.normal(size=(1500, 4))
    walks[:, 1] += 30 * np.tanh(time / 75 - 8)
    walks[rng.random(walks.shape) < 0.2] = np.nan
    assert periods.find_periods(time, np.zeros(1500, int), walks, 1) == []
    walks[:, 0] += 5 * np.sin(2 * np.pi * time / 365.25) + 2 * (time % 7 > 4)
    assert sorted(periods.find_periods(time, np.zeros(1500, int), walks, 1)) == [7, 365.25]


def test_baseline_shift_with_jittered_visits_is_not_periodic():
    rng = np.random.default_rng(0)
    time = TIME * (1 + 0.03 * rng.normal(size=900))
    values = np.column_stack([simulate_trajectories(rng) + 3 * (TIME == 0) for _ in range(4)])
    assert periods.find_periods(time, SUBJECT, values, 1) == []
