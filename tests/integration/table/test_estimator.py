"""The public API of `hl.HLVAE` on the shared study."""

import json
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal
from sklearn.base import clone

import hlvae_jax as hl
from hlvae_jax.core.copula.sampling.target import Target
from tests.frames import OUTCOMES, compute_rmse, make_estimator, simulate_visits
from tests.shared_study import FRAME, MISSING_MASK, TRUTH


def test_impute_preserves_observed_cells_exactly_and_does_not_modify_its_input(model):
    frame = FRAME.set_axis([7] * 600 + list(range(600))).rename_axis("row")
    original = frame.copy()
    imputed = model.impute(frame)
    assert_frame_equal(frame, original)
    assert_frame_equal(imputed.mask(MISSING_MASK.to_numpy()), frame, check_exact=True)
    assert imputed.notna().all(axis=None)
    rmse = compute_rmse(imputed["glucose"].to_numpy(), TRUTH["glucose"], MISSING_MASK["glucose"])
    assert rmse < 0.37


def test_fit_is_invariant_to_row_order(model, prediction):
    shuffled = FRAME.sample(frac=1, random_state=0)
    point = clone(model).fit(shuffled).predict(shuffled).point
    assert point.index.equals(shuffled.index)
    assert_frame_equal(point.sort_index(), prediction.point, rtol=1e-6)


def test_prediction_of_a_subject_is_independent_of_other_subjects(model, prediction):
    single_subject = model.predict(FRAME[60:66])
    assert_frame_equal(single_subject.point, prediction.point[60:66], rtol=1e-5)
    assert_frame_equal(single_subject.interval()[1], prediction.interval()[1][60:66], rtol=1e-5)


def test_new_subjects_are_marginalized_over_the_subject_effect(model):
    history = simulate_visits([6] * 200, seed=5)
    unobserved = history.assign(**dict.fromkeys(OUTCOMES, np.nan))
    prediction = model.predict(unobserved)
    rate = (FRAME["relapse"].dropna() == "yes").mean()
    assert prediction.probabilities("relapse")["yes"].mean() == pytest.approx(rate, abs=0.05)
    assert set(prediction.point["relapse"]) == {"no"}
    lower, upper = prediction.interval()
    forecast_lower, forecast_upper = model.forecast(history, times=18).interval()
    width_without_history = (upper["glucose"] - lower["glucose"]).mean()
    width_with_history = (forecast_upper["glucose"] - forecast_lower["glucose"]).mean()
    assert width_without_history > 1.5 * width_with_history


def test_duplicate_rows_count_once(model, prediction):
    duplicated_prediction = model.predict(pd.concat([FRAME, FRAME]))
    for actual, expected in zip(
        duplicated_prediction.interval(), prediction.interval(), strict=True
    ):
        assert_frame_equal(actual, pd.concat([expected, expected]))


def test_the_schema_names_the_distributions_of_the_fitted_model(model):
    outcome_lines = repr(model.schema).splitlines()[1:4]
    actual = {line.split()[0]: line.split()[2] for line in outcome_lines}
    assert actual == {"glucose": "gaussian", "relapse": "probit", "crp": "warped_gaussian"}


def test_unknown_covariate_level_is_rejected(model):
    with pytest.raises(ValueError, match=r"'arm' holds 'high' in row 3.*'low', 'placebo'"):
        model.impute(FRAME.assign(arm=FRAME["arm"].mask(FRAME.index == 3, "high")))


def test_columns_are_matched_by_name(model, prediction):
    assert_frame_equal(model.predict(FRAME.iloc[:, ::-1]).point, prediction.point.iloc[:, ::-1])
    assert_frame_equal(
        model.impute(FRAME.assign(comment="x")), model.impute(FRAME).assign(comment="x")
    )
    with pytest.raises(ValueError, match="no column 'month'"):
        model.impute(FRAME.drop(columns="month"))


def test_intervals_are_calibrated_and_have_zero_width_at_observed_cells(prediction):
    lower, upper = prediction.interval(0.9)
    for name in ("glucose", "crp"):
        is_covered = TRUTH[name].between(lower[name], upper[name])
        assert 0.83 < is_covered[MISSING_MASK[name]].mean() < 0.97
        assert (lower[name] == upper[name]).equals(~MISSING_MASK[name])
    assert lower["relapse"].equals(FRAME["relapse"])
    assert lower["crp"].min() > 0
    with pytest.raises(ValueError, match="between 0 and 1"):
        prediction.interval(90)


def test_probabilities_agree_with_the_point_and_the_log_probability(prediction):
    probabilities = prediction.probabilities("relapse")
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (probabilities.idxmax(axis=1) == prediction.point["relapse"]).all()
    true_level_probability = probabilities["yes"].where(
        TRUTH["relapse"] == "yes", probabilities["no"]
    )
    expected = true_level_probability.where(MISSING_MASK["relapse"])
    np.testing.assert_allclose(np.exp(prediction.log_prob(TRUTH)["relapse"]), expected, atol=0.04)
    assert_frame_equal(prediction.missing, MISSING_MASK[list(OUTCOMES)])
    with pytest.raises(ValueError, match="'crp' is not a categorical"):
        prediction.probabilities("crp")
    with pytest.raises(ValueError, match="same rows in the same order"):
        prediction.log_prob(TRUTH[::-1])


def test_densities_are_normalized_in_original_units(model):
    grid = np.linspace(1e-3, 12, 1500)
    rows = pd.DataFrame({"id": range(len(grid)), "month": 3.0, "arm": "low", "relapse": "no"})
    prediction = model.predict(rows.assign(glucose=np.nan, crp=np.nan))
    density = np.exp(prediction.log_prob(rows.assign(glucose=grid, crp=grid))[["glucose", "crp"]])
    np.testing.assert_allclose(np.trapezoid(density, grid, axis=0), 1, atol=0.01)
    means = np.trapezoid(density * grid[:, None], grid, axis=0)
    np.testing.assert_allclose(
        means, prediction.point.loc[0, ["glucose", "crp"]].astype(float), rtol=0.03
    )


def test_samples_are_correlated_reproducible_and_agree_with_the_point_prediction(model):
    unobserved = TRUTH[TRUTH["arm"] == "placebo"].assign(**dict.fromkeys(OUTCOMES, np.nan))
    prediction = model.predict(unobserved)
    frames = prediction.sample(40, seed=1)
    glucose = np.reshape([frame["glucose"] for frame in frames], (-1, 6))
    # Both estimate the arm's mean trajectory from 100 subjects, with a standard error of 0.1.
    np.testing.assert_allclose(glucose.mean(0), prediction.point["glucose"][:6], atol=0.25)
    np.testing.assert_allclose(glucose.mean(0), 5.5 + np.sin(np.arange(6) / 3) / 2, atol=0.25)
    assert np.corrcoef(glucose[:, 0], glucose[:, 5])[0, 1] > 0.6
    assert_frame_equal(prediction.sample(1, seed=1)[0], frames[0])
    assert not prediction.sample(1, seed=2)[0].equals(frames[0])


def test_forecast_equals_prediction_of_appended_empty_rows(model):
    history = FRAME[FRAME["month"] < 10]
    point = model.forecast(history, times=[12, 15]).point
    future = TRUTH.loc[TRUTH["month"] > 10, ["id", "month", "arm"]]
    assert point[["id", "month", "arm"]].to_numpy().tolist() == future.to_numpy().tolist()
    expected = model.predict(pd.concat([history, future])).point.loc[future.index]
    assert_frame_equal(model.forecast(history, future=future[["id", "month"]]).point, expected)
    backtest_point = model.forecast(history, future=TRUTH.loc[future.index]).point
    assert_frame_equal(backtest_point, expected)  # the outcomes in `future` are ignored
    np.testing.assert_allclose(point["glucose"], expected["glucose"])
    assert compute_rmse(expected["glucose"], TRUTH["glucose"], future.index) < 0.42


def test_forecast_is_independent_of_other_requested_times(model):
    single_forecast = model.forecast(FRAME[:6], times=24).point
    grid_forecast = model.forecast(FRAME[:6], times=range(16, 25)).point
    assert_frame_equal(grid_forecast[-1:].reset_index(drop=True), single_forecast, rtol=1e-4)


def test_a_varying_covariate_is_never_carried_forward(model):
    crossover_frame = FRAME.assign(arm=FRAME["arm"].mask(FRAME["month"] > 10, "low"))
    with pytest.raises(ValueError, match="'arm' varies in time"):
        model.forecast(crossover_frame, times=[18])
    with pytest.raises(ValueError, match="either times"):
        model.forecast(FRAME)
    with pytest.raises(ValueError, match="text in one frame and numbers in the other"):
        model.forecast(FRAME, future=pd.DataFrame({"id": [1], "month": [18]}))


def test_polars_input_gives_polars_output(model, prediction):
    columns = FRAME.astype(object).where(~MISSING_MASK, None).to_dict("list")
    frame = pl.DataFrame(columns).cast({"relapse": pl.Enum(["yes", "no"]), "arm": pl.Categorical})
    polars_prediction = model.predict(frame)
    assert polars_prediction.filled.schema == frame.schema
    assert polars_prediction.point.to_dict(as_series=False) == prediction.point.to_dict("list")
    assert polars_prediction.probabilities("relapse").columns == ["no", "yes"]
    log_probs = polars_prediction.log_prob(polars_prediction.point)
    assert log_probs["crp"].null_count() == (~MISSING_MASK["crp"]).sum()
    future = model.forecast(frame, times=[18, 21]).sample(1)[0]
    assert future.drop("month").schema == frame.drop("month").schema
    assert future.height == 400
    assert future.null_count().sum_horizontal().item() == 0


@pytest.mark.parametrize("frame", [TRUTH, TRUTH[:0]], ids=["complete", "empty"])
def test_frame_without_missing_values_is_returned_unchanged(model, frame):
    prediction = model.predict(frame)
    for result in (
        prediction.filled,
        prediction.point,
        *prediction.interval(),
        *prediction.sample(1),
    ):
        assert_frame_equal(result, frame)


def test_saved_model_contains_only_numeric_arrays_and_no_rows_or_ids(model, tmp_path):
    path = tmp_path / "model.hlvae"
    model.save(path)
    with np.load(path, allow_pickle=False) as archive:
        arrays = [archive[name] for name in archive if name != "manifest.json"]
    assert {array.dtype.name for array in arrays} == {"bool", "float32", "int32"}
    state = model.fitted.state
    trace_length = state.buffers["joint"]["traces"]["mean"].shape[1]
    draw_counts = {len(state.params["joint"]["weights"]), trace_length}
    assert draw_counts.isdisjoint({len(FRAME), FRAME["id"].nunique()})
    assert max({size for array in arrays for size in array.shape} - draw_counts) < 200
    assert b"site0" not in path.read_bytes()
    loaded = hl.load(path)
    assert loaded.schema == model.schema
    assert loaded.history == model.history
    assert loaded.max_epochs == 100


def test_load_rejects_newer_corrupted_and_unrelated_files(model, tmp_path):
    path = tmp_path / "model.hlvae"
    model.save(path)
    file_bytes = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(ValueError, match=rf"version 99.*version {manifest['format_version']}"):
        hl.load(path)
    corrupted = bytearray(file_bytes)
    for index in range(20_001, min(21_000, len(corrupted))):
        corrupted[index] ^= 1
    for content in (
        file_bytes[: len(file_bytes) // 2],
        file_bytes[:-10],
        corrupted,
        b"",
        b"id,month\n",
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.hlvae is not an hlvae_jax model"):
            hl.load(path)


def test_keyboard_interrupt_leaves_a_usable_model(monkeypatch):
    def raise_interrupt(self, *args, original_fn=Target.step_chains):
        if args[1].step_count[0] == 4:
            raise KeyboardInterrupt
        return original_fn(self, *args)

    monkeypatch.setattr(Target, "step_chains", raise_interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        model = make_estimator().fit(FRAME)
    assert len(model.history["training"]) == 2
    imputed = model.impute(FRAME)
    assert compute_rmse(imputed["glucose"], TRUTH["glucose"], MISSING_MASK["glucose"]) < 0.5
    with pytest.raises(hl.ConvergenceError, match="interrupted"):
        model.predict(FRAME).sample(2)


def test_keyboard_interrupt_in_residual_training_retains_the_copula_model(monkeypatch):
    def raise_interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        "hlvae_jax.core.copula.residual.train.train_residual_network", raise_interrupt
    )
    with pytest.warns(UserWarning, match="interrupted"):
        model = make_estimator().fit(FRAME)
    assert model.predict(FRAME).sample(1)[0].notna().all(axis=None)


def test_excessive_learning_rate_raises_and_leaves_the_model_unfitted():
    model = make_estimator(learning_rate=10)
    with pytest.raises(hl.DivergenceError, match=r"epoch \d+.*learning rate"):
        model.fit(FRAME)
    with pytest.raises(RuntimeError, match="not fitted"):
        model.impute(FRAME)
