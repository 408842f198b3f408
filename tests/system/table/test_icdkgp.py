"""Fits of `hl.ICDKGP` with other forms and outcome kinds, and through scikit-learn."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import get_scorer
from sklearn.pipeline import make_pipeline

import hlvae_jax as hl
from tests.integration.table.test_icdkgp import (
    HELD_OUT_MASK,
    compute_r2,
    fit_icdkgp,
    mask_held_out,
    simulate_study,
)
from tests.paths import STORED


@pytest.fixture
def truth():
    return simulate_study(smooth=False)


def test_networks_learn_a_step_function_and_stage_3_freezes_the_mean(truth):
    truth = truth.assign(y=2.0 * (truth["x1"] > 0) + np.random.default_rng(0).normal(0, 0.1, 800))
    assert compute_r2(fit_icdkgp(mask_held_out(truth)), truth) > 0.85  # a linear fit reaches 0.7
    paper_form = hl.core.icdkgp.PAPER
    two_stage_model = fit_icdkgp(
        mask_held_out(truth), form=type(paper_form)(**vars(paper_form) | {"stages": 2})
    )
    assert compute_r2(two_stage_model, truth) > 0.8
    three_stage_model = fit_icdkgp(mask_held_out(truth), form="paper")
    frozen_params = [
        (state.params["mean"], state.buffers["frozen"]["encoder"])
        for state in (two_stage_model._fitted.state, three_stage_model._fitted.state)
    ]
    jax.tree.map(np.testing.assert_array_equal, *frozen_params)


def test_without_the_ensemble_rows_are_clustered_by_inducing_point(truth):
    model = fit_icdkgp(
        mask_held_out(truth),
        form=replace(hl.core.icdkgp.PAPER, linear=True, courses=True, n_states=0),
        max_epochs=3,
    )
    assert compute_r2(model, truth) > 0.8
    clusters = model.clusters(mask_held_out(truth))["cluster"]
    assert clusters.groupby(truth["id"]).nunique().max() > 1
    assert set(clusters) <= set(range(10))


@pytest.mark.filterwarnings("ignore:.*earlier release")
def test_model_with_zero_members_saves_and_predicts_but_does_not_refit(tmp_path):
    frame = pd.read_csv(STORED / "visits.csv")
    model = hl.load(STORED / "v1-icdkgp.hlvae")
    model.form = model.fitted.model.form
    model.save(tmp_path / "model")
    loaded = hl.load(tmp_path / "model")
    with pytest.raises(ValueError, match=r"members=0.*default form"):
        loaded.fit(frame)
    masked = frame[:12].assign(**dict.fromkeys(model.schema, np.nan))
    assert loaded.impute(masked).equals(model.impute(masked))


def test_ordinal_outcome_is_imputed_with_its_observed_levels(truth):
    frame = mask_held_out(truth.assign(y=truth["y"].round().clip(-1, 2) + 2)).astype({"y": "Int64"})
    model = fit_icdkgp(frame, max_epochs=2)
    for imputed in (model.impute(frame), *model.predict(frame).sample(2)):
        assert imputed["y"].dtype == "Int64"
        assert set(imputed["y"]) == {1, 2, 3, 4}
    probabilities = [
        np.exp(model.predict(frame).log_prob(frame.assign(y=y))["y"]) for y in (1, 2, 3, 4)
    ]
    np.testing.assert_allclose(sum(probabilities)[HELD_OUT_MASK], 1, atol=1e-4)
    assert model.impute(frame.replace({"y": {1: 0}}))["y"].min() == 0


def test_other_outcome_kinds_preserve_their_dtype_and_range(truth):
    boolean_frame = mask_held_out(truth.assign(y=(truth["y"] > 0).astype("boolean")))
    assert fit_icdkgp(boolean_frame, max_epochs=1).impute(boolean_frame)["y"].dtype == "boolean"
    skewed = mask_held_out(truth.assign(y=np.exp(2 * truth["y"])))
    assert fit_icdkgp(skewed, max_epochs=1).predict(skewed).sample(1)[0]["y"].min() > 0
    negative = mask_held_out(truth.assign(y=truth["y"].round().clip(-2, 2) - 3))
    assert fit_icdkgp(negative, max_epochs=1).impute(negative)["y"].between(-5, -1).all()


def test_keyboard_interrupt_retains_the_completed_stages(truth, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("hlvae_jax.core.icdkgp.paper.stages.train_mean_stage", raise_interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        model = fit_icdkgp(mask_held_out(truth), form="paper")
    assert model.parts == ["gp"]
    assert compute_r2(model, truth) > 0.4


def test_final_pipeline_step_accepts_y_and_can_be_scored(tmp_path):
    truth = simulate_study()[~HELD_OUT_MASK]
    features = truth.drop(columns="y")
    y = truth["y"]
    pipeline = clone(make_pipeline(hl.ICDKGP("id", "visit", max_epochs=5))).fit(features, y)
    assert get_scorer("r2")(pipeline, features, y) > 0.8
    pipeline[-1].save(tmp_path / "model")
    np.testing.assert_array_equal(
        hl.load(tmp_path / "model").predict(features), pipeline.predict(features)
    )


def test_evaluate_accepts_an_icdkgp(truth):
    estimator = hl.ICDKGP("id", "visit", outcome="y", max_epochs=10)
    row = hl.evaluate(estimator, truth, share=0.3).iloc[0]
    assert row["model_type"] == "ICDKGP"
    assert row["model"] < row["carry_forward"] < row["average"]
