"""The accuracy and the coverage of `hl.ICDKGP` on simulated studies."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from icdkgp_suite import planted
from scipy import stats
from sklearn.metrics import adjusted_rand_score

import hlvae_jax as hl
from tests.integration.table.test_icdkgp import (
    HELD_OUT_MASK,
    compute_coverage,
    compute_r2,
    fit_icdkgp,
    mask_held_out,
    simulate_study,
)


@pytest.mark.parametrize(
    ("form", "cluster_count", "min_r2"),
    [("default", 0, 0.82), ("paper", 0, 0.82), ("paper", 3, 0.99)],
)
def test_the_smooth_simulations_reach_the_published_r2(form, cluster_count, min_r2):
    truth = simulate_study(cluster_count)
    assert compute_r2(fit_icdkgp(mask_held_out(truth), form=form), truth) > min_r2


def test_the_papers_clusters_are_recovered():
    truth = simulate_study(3).set_index(np.arange(800) + 7)
    model = fit_icdkgp(mask_held_out(truth))
    assignments = model.clusters(mask_held_out(truth))
    assert compute_r2(model, truth) > 0.99
    assert assignments.index[0] == 7
    assert assignments["score"].between(0.5, 1).all()
    assert adjusted_rand_score(assignments["cluster"], np.arange(800) // 20 % 3) > 0.9


def test_deep_kernels_learn_interactions_and_approach_the_optimal_error():
    simulation = planted.simulate_study("jumps", 7)
    truth = simulation.frame
    held_out_mask = np.random.default_rng(0).random(len(truth)) < 0.3
    frame = truth.assign(y=truth["y"].mask(held_out_mask) + truth["visit"])
    model = fit_icdkgp(frame)
    prediction = model.predict(frame)
    truth = truth.assign(y=truth["y"] + truth["visit"])
    optimal_prediction = simulation.predict_optimal_mean(~held_out_mask) + truth["visit"]
    model_mse = ((prediction.point["y"] - truth["y"])[held_out_mask] ** 2).mean()
    optimal_mse = ((optimal_prediction - truth["y"])[held_out_mask] ** 2).mean()
    assert model_mse < 1.4 * optimal_mse  # the ratio of a mixed model is 2.2
    assert 0.92 < compute_coverage(prediction, truth, held_out_mask) < 0.98
    masked_prediction = model.predict(
        frame.assign(x0=frame["x0"].mask(held_out_mask), x1=frame["x1"].mask(held_out_mask))
    )
    assert compute_coverage(masked_prediction, truth, held_out_mask) > 0.91
    future = frame[frame["visit"] == 7].assign(visit=15, y=np.nan)
    assert model.forecast(frame, future=future).point["y"].mean() == pytest.approx(15, abs=1)
    clusters_with_future = model.clusters(pd.concat([frame, future]))["cluster"]
    assert clusters_with_future[:2000].equals(model.clusters(frame)["cluster"])


def test_single_outlier_gives_no_effect_to_a_missingness_indicator():
    truth = simulate_study().drop(columns="x2")  # for the flag
    truth["y"] += np.random.default_rng(0).normal(0, 0.2, 800)
    row_index = np.flatnonzero(~HELD_OUT_MASK)[50]
    frame = mask_held_out(truth)
    frame.loc[row_index, ["x1", "y"]] = np.nan, frame["y"][row_index] + 1.2
    model = fit_icdkgp(frame)
    masked_point = model.predict(frame.assign(x1=frame["x1"].mask(HELD_OUT_MASK))).point["y"]
    assert abs((masked_point - model.predict(frame).point["y"])[HELD_OUT_MASK].mean()) < 0.15


def measure_missing_covariate_bias(seed):
    """Check one study's errors and intervals, and return the mean error where x1 is missing."""
    rng = np.random.default_rng(seed)
    truth = simulate_study().drop(columns=["x3", "x4", "x5", "x6"])  # for three levels and a flag
    truth["site"] = rng.choice(["a", "b", "c"], 800)
    missing_x1_mask = rng.random(800) < 0.3
    truth["y"] = (
        4 * truth["x1"] + (truth["site"] == "b") + 3 * missing_x1_mask + rng.normal(0, 0.1, 800)
    )
    truth["x1"] = truth["x1"].mask(missing_x1_mask)
    model = fit_icdkgp(pl.DataFrame(mask_held_out(truth).to_dict("list")))
    prediction = model.predict(mask_held_out(truth))
    error = prediction.point["y"] - truth["y"]
    lower, upper = prediction.interval(0.95)
    width = upper["y"] - lower["y"]
    assert error[HELD_OUT_MASK & ~missing_x1_mask].std() < 0.15
    assert (
        width[HELD_OUT_MASK & missing_x1_mask].mean()
        > 5 * width[HELD_OUT_MASK & ~missing_x1_mask].mean()
    )
    assert compute_coverage(prediction, truth, HELD_OUT_MASK & missing_x1_mask) > 0.85
    assert model.impute(mask_held_out(truth).assign(site=None))["y"].notna().all()
    return error[HELD_OUT_MASK & missing_x1_mask].mean()


def test_missing_covariates_are_imputed_flagged_and_widen_the_interval():
    """One study's mean error has a standard error of 0.28, and that of four has 0.14."""
    assert abs(np.mean([measure_missing_covariate_bias(seed) for seed in range(4)])) < 0.5


@pytest.mark.parametrize("log_scale", [1, 1.6])
def test_a_skewed_outcome_is_log_transformed(log_scale, tmp_path):
    rng = np.random.default_rng(0)
    truth = simulate_study()
    center = 0.6 * (truth["x1"] / truth["x1"].std() + rng.normal(size=40).repeat(20))
    truth["y"] = np.exp(log_scale * (center + 0.3 * rng.normal(size=800)))
    fit_icdkgp(mask_held_out(truth)).save(tmp_path / "model")
    prediction = hl.load(tmp_path / "model").predict(mask_held_out(truth))
    assert prediction.point["y"][HELD_OUT_MASK].mean() == pytest.approx(
        truth["y"][HELD_OUT_MASK].mean(), 0.15
    )
    assert (
        compute_coverage(prediction, truth, HELD_OUT_MASK & (center > center.quantile(0.7))) > 0.87
    )
    extreme_frame = mask_held_out(truth).assign(
        x1=truth["x1"].mask(HELD_OUT_MASK, 5 * truth["x1"].max())
    )
    extrapolation = hl.load(tmp_path / "model").predict(extreme_frame)
    lower, upper = extrapolation.interval(0.95)
    assert extrapolation.point["y"].between(lower["y"], upper["y"])[HELD_OUT_MASK].all()
    true_distribution = stats.lognorm(0.3 * log_scale, scale=np.exp(log_scale * center))
    expected = true_distribution.logpdf(truth["y"])[HELD_OUT_MASK].mean()
    assert prediction.log_prob(truth)["y"].mean() == pytest.approx(expected, abs=0.2)
