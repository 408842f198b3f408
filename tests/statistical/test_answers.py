"""Group trajectories, reference-based imputation, tipping points and risks on a simulated trial."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from draws_suite import trials
from matplotlib.figure import Figure
from scipy import special

import hlvae_jax as hl
from hlvae_jax import cli
from tests import oracles

EFFECT = np.array([0, 1, 1.5, 1.5, 2])
PLACEBO = {"arm": "a"}


def simulate_trial():
    """Return the trial's frame and the design matrix of its analysis."""
    rng = np.random.default_rng(0)
    complete, frame = trials.simulate_trial(rng, 300, "null")
    frame["y"] += EFFECT[frame["time"]] * (frame["arm"] == "b")
    frame["ill"] = np.where(frame["y"] + rng.normal(size=1500) > 1, "yes", "no")
    frame["ill"] = frame["ill"].where(frame["y"].notna())
    frame = frame.assign(sex=1 * (complete["sex"] == "m"), twice=7 - 2 * frame["y"])
    return frame, trials.build_design_matrix(complete, "steady")


FRAME, DESIGN_MATRIX = simulate_trial()
MISSING_MASK = FRAME["y"].isna()


@pytest.fixture(scope="module")
def model():
    return hl.HLVAE("id", "time", ["arm", "sex"]).fit(FRAME)


@pytest.fixture(scope="module")
def prediction(model):
    return model.predict(FRAME)


def estimate_effect(completed):
    return trials.estimate_effect(trials.to_wide_array(completed), DESIGN_MATRIX, "steady")


def test_trajectories_and_contrasts_match_the_simulation_in_outcome_units(model):
    y = model.trajectories(FRAME, "y", "arm", reference="a")
    twice = model.trajectories(FRAME, "twice", "arm", reference="a")
    ill = model.trajectories(FRAME, "ill", "arm", reference="a")
    exact = oracles.compute_reference_based_imputation(
        trials.to_wide_array(FRAME), DESIGN_MATRIX, DESIGN_MATRIX, "missing_at_random"
    )
    expected_contrasts = np.linalg.lstsq(DESIGN_MATRIX, exact)[0][-1]
    np.testing.assert_allclose(y.contrasts["contrast"], expected_contrasts, atol=0.06)
    np.testing.assert_allclose(y.contrasts["standard_error"], 0.125, atol=0.04)
    np.testing.assert_allclose(twice.means["mean"], 7 - 2 * y.means["mean"], atol=1e-4)
    probabilities = special.ndtr((0.1 * np.arange(5) - 0.9 + np.outer([0, 1], EFFECT)) / 1.42)
    np.testing.assert_allclose(ill.means["mean"], probabilities.ravel(), atol=0.09)
    assert set(ill.means["category"]) == {"yes"}
    lines = hl.plots.trajectories(y, ax=Figure().subplots()).lines
    plotted_means = [line.get_ydata() for line in lines]
    np.testing.assert_allclose(plotted_means, y.means["mean"].to_numpy().reshape(2, 5))
    by_sex = model.trajectories(pl.from_pandas(FRAME), "y", "sex", times=[4]).contrasts
    assert (type(by_sex), by_sex["sex"].to_list()) == (pl.DataFrame, [1])
    with pytest.raises(ValueError, match="'arm' has no group 'c', only 'a', 'b'"):
        model.trajectories(FRAME, "y", "arm", reference="c")


@pytest.mark.parametrize("strategy", ["jump_to_reference", "copy_reference", "copy_increments"])
def test_each_strategy_agrees_with_exact_normal_imputation(prediction, strategy):
    draws = prediction.sample(64, reference=PLACEBO, strategy=strategy)
    exact = oracles.compute_reference_based_imputation(
        trials.to_wide_array(FRAME), DESIGN_MATRIX, DESIGN_MATRIX * [1, 1, 0], strategy
    )
    errors = np.mean([draw["y"] for draw in draws], axis=0) - exact.ravel()
    bias_by_arm = pd.Series(errors)[MISSING_MASK].groupby(FRAME["arm"]).mean()
    assert abs(bias_by_arm).max() < 0.07
    assert (draws[0]["twice"] + 2 * draws[0]["y"]).to_numpy() == pytest.approx(7, abs=1e-3)


def test_events_select_strategies_and_exclude_post_event_data_from_the_fit(prediction):
    dropouts = FRAME[MISSING_MASK].groupby("id", as_index=False)["time"].min()
    events = dropouts.assign(strategy=np.where(dropouts["id"] < 150, "MAR", "Jump to reference"))
    mar_draw = prediction.sample(1)[0]["y"]
    jump_draw = prediction.sample(1, reference=PLACEBO)[0]["y"]
    mixed_draw = prediction.sample(1, reference=PLACEBO, events=events)[0]["y"]
    np.testing.assert_allclose(mixed_draw, mar_draw.where(FRAME["id"] < 150, jump_draw), atol=1e-4)

    # Events exclude the upper half of the treated completers' last values from the fit.
    treated = FRAME[(FRAME["time"] == 4) & (FRAME["arm"] == "b") & ~MISSING_MASK]
    events = treated[treated["y"] > treated["y"].median()][["id", "time"]]
    reference_draws = pd.concat(prediction.sample(8, reference=PLACEBO, events=events))
    last_visit_mask = MISSING_MASK & (FRAME["time"] == 4) & (FRAME["arm"] == "b")
    draw_mask = last_visit_mask[reference_draws.index]
    mar_draws = pd.concat(prediction.sample(8))
    assert reference_draws["y"][draw_mask].mean() < mar_draws["y"][draw_mask].mean() - 0.15
    assert reference_draws["y"][:1500][~MISSING_MASK].equals(FRAME["y"][~MISSING_MASK])
    with pytest.raises(hl.InputError, match="holds 999 in row 0, which the frame lacks"):
        prediction.sample(1, reference=PLACEBO, events=pd.DataFrame({"id": [999], "time": [1]}))


def test_a_tipping_grid_shifts_each_arms_dropouts_in_the_same_draws(prediction):
    shifts = {"a": [0, 1], "b": [0, -4, -8]}
    grid = prediction.tipping_points(estimate_effect, "y", "arm", shifts, n=4)
    dropout_fraction = MISSING_MASK[4::5].groupby(FRAME["arm"][4::5]).mean()
    expected_shift = (
        grid["shift of b"] * dropout_fraction["b"] - grid["shift of a"] * dropout_fraction["a"]
    )
    unshifted_estimate = hl.pool(list(map(estimate_effect, prediction.sample(4)))).estimate
    np.testing.assert_allclose(grid["estimate"], unshifted_estimate + expected_shift, atol=1e-5)
    image = hl.plots.tipping_points(grid, ax=Figure().subplots()).images[0].get_array()
    np.testing.assert_array_equal(image[::-1].T.ravel(), grid["p_value"] < 0.05)


def test_risk_is_the_fraction_of_paths_that_crossed_the_threshold(model):
    history = FRAME[(FRAME["id"] < 20) & (FRAME["time"] < 2)]
    forecast = model.forecast(history, times=[4, 2, 3])
    draws = np.array([draw["y"] for draw in forecast.sample(30)]).reshape(30, 20, 3)
    paths = draws[..., [1, 2, 0]]  # in time order
    has_crossed = np.logical_or.accumulate(paths < 0, axis=2)
    expected = has_crossed.mean(0)[:, [2, 0, 1]]  # in the order of `times`
    future_risks = forecast.risk("y", below=0, n=30, history=False)["risk"]
    np.testing.assert_allclose(future_risks, expected.ravel())

    crossed_in_history = (history.groupby("id")["y"].min() < 0).to_numpy()[:, None]
    total_risks = forecast.risk("y", below=0, n=30)["risk"]
    np.testing.assert_allclose(total_risks, np.maximum(expected, crossed_in_history).ravel())

    first_risks = forecast.risk("ill", level="yes", history=False, n=128)["risk"][1::3]
    probabilities = forecast.probabilities("ill")["yes"][1::3]
    np.testing.assert_allclose(first_risks, probabilities, atol=0.15)
    ax = hl.plots.subject(model, history, 0, "ill", times=[2], ax=Figure().subplots())
    assert ax.lines[-1].get_ydata() == pytest.approx([probabilities[1]], abs=1e-4)


def test_the_command_matches_the_library(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    FRAME.to_csv("in.csv", index=False)
    FRAME[MISSING_MASK].groupby("id")["time"].min().to_csv("events.csv")

    def run_subcommand(command_line):
        assert cli.main([*command_line.split(), "in.csv", "--model", "model", "-o", "out.csv"]) == 0
        return pd.read_csv("out.csv")

    copy_command = "impute --draws 1 --reference ARM=a --strategy copy_reference"
    reference_draws = run_subcommand(f"{copy_command} --events events.csv")
    mar_draws = run_subcommand("impute --draws 1")
    pd.testing.assert_frame_equal(reference_draws, run_subcommand(copy_command))
    changed_mask = (reference_draws["y"] != mar_draws["y"])[1500:]
    assert changed_mask.tolist() == (MISSING_MASK & (FRAME["arm"] == "b")).tolist()

    contrasts = run_subcommand("trajectories --by arm").query("outcome == 'y'")["contrast"].dropna()
    expected_contrasts = model.trajectories(FRAME, "y", "arm").contrasts["contrast"]
    np.testing.assert_allclose(contrasts, expected_contrasts, atol=1e-4)

    subset = FRAME[:45]
    subset.to_csv("in.csv", index=False)
    risks = run_subcommand("forecast --times 5,6 --risk y>3")["risk_y_above_3"]
    expected = model.forecast(subset, times=[5, 6]).risk("y", above=3)["risk"]
    np.testing.assert_allclose(risks, expected, atol=0.01)
