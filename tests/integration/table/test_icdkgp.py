"""`hl.ICDKGP`. Most frames have one shape, so that they share compiled code."""

import zipfile

import numpy as np
import pandas as pd
import pytest

import hlvae_jax as hl
from hlvae_jax import datasets

HELD_OUT_MASK = np.random.default_rng(0).random(800) < 0.3


def simulate_study(*args, **options):
    truth = pd.DataFrame(datasets.correlated_study(*args, **options).columns)
    return truth.assign(id=[f"patient-{number}" for number in truth["id"]])


def mask_held_out(truth):
    return truth.assign(y=truth["y"].mask(HELD_OUT_MASK))


def fit_icdkgp(frame, outcome="y", **options):
    return hl.ICDKGP("id", "visit", outcome=outcome, **options).fit(frame)


def compute_r2(model, truth):
    error = (model.predict(mask_held_out(truth)).point["y"] - truth["y"])[HELD_OUT_MASK]
    return 1 - (error**2).mean() / truth["y"][HELD_OUT_MASK].var(ddof=0)


def compute_coverage(prediction, truth, rows):
    lower, upper = prediction.interval(0.95)
    return truth["y"].between(lower["y"], upper["y"])[rows].mean()


@pytest.fixture(scope="module")
def truth():
    return simulate_study(smooth=False)


@pytest.fixture(scope="module")
def default_model(truth):
    return fit_icdkgp(mask_held_out(truth))


@pytest.fixture(scope="module", params=["default", "paper"])
def model(request, default_model, truth):
    return (
        default_model
        if request.param == "default"
        else fit_icdkgp(mask_held_out(truth), form="paper")
    )


def test_predictions_are_sharp_and_calibrated_on_data_with_jumps(default_model, truth):
    model = default_model
    prediction = model.predict(mask_held_out(truth))
    assert compute_r2(model, truth) > 0.9
    assert prediction.log_prob(truth)["y"].mean() > 1.5  # a Gaussian process reaches about 0
    assert 0.91 < compute_coverage(prediction, truth, HELD_OUT_MASK) < 0.99
    new_subjects = truth.assign(y=np.nan)
    assert compute_coverage(model.predict(new_subjects), truth, slice(None)) > 0.85


def test_draws_agree_with_the_marginals_and_are_correlated(model, truth):
    frame = truth.assign(y=truth["y"].mask(truth["visit"] > 9))[:100]
    prediction = model.predict(frame)
    missing_mask = frame["y"].isna()
    draws = np.array([completed["y"][missing_mask] for completed in prediction.sample(100)])
    lower, upper = (bound["y"][missing_mask].to_numpy() for bound in prediction.interval(0.8))
    assert np.mean((lower < draws) & (draws < upper)) == pytest.approx(0.8, abs=0.05)
    if model.form == "default":
        change = draws[:, 9] - draws[:, 8]  # far from the last visit, but rarely across a jump
        assert np.median(abs(change - np.median(change))) < 0.05


def test_predictions_depend_on_a_subjects_rows_and_not_on_its_id(model, truth):
    frame = mask_held_out(truth)
    point = model.predict(frame).point["y"]
    swapped = frame.assign(id=frame["id"].to_numpy()[::-1]).sample(frac=1, random_state=0)
    np.testing.assert_allclose(model.predict(swapped).point["y"].sort_index(), point, atol=1e-4)
    np.testing.assert_allclose(model.predict(frame[20:40]).point["y"], point[20:40], atol=1e-4)
    unobserved = frame[:20].assign(y=np.nan)
    with_training_id = model.predict(unobserved.assign(id="patient-1")).point["y"]
    with_new_id = model.predict(unobserved.assign(id="new")).point["y"]
    assert with_training_id.equals(with_new_id)


def test_refitting_and_reloading_reproduce_the_predictions(model, truth, tmp_path):
    frame = mask_held_out(truth)
    path = tmp_path / "model"
    model.save(path)
    loaded = hl.load(path)
    assert loaded.get_params() == model.get_params()
    # Rows without the outcome are not trained on, whatever their outcomes would have been.
    for reproduced_model in (loaded, fit_icdkgp(frame, form=model.form)):
        assert reproduced_model.predict(frame).point.equals(model.predict(frame).point)
        assert reproduced_model.clusters(frame).equals(model.clusters(frame))
    assert b"patient" not in path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        shapes = [np.load(archive.open(name)).shape for name in archive.namelist()[1:]]
    assert model.form == "paper" or not any(40 in shape for shape in shapes)


def test_forecast_requires_the_future_covariates(model, truth):
    past = truth[truth["visit"] < 15]
    future = truth[truth["visit"] >= 15]
    with pytest.raises(ValueError, match="varies in time"):
        model.forecast(past, times=[20])
    point = model.forecast(past, future=future).point
    assert point.index.equals(future.index)
    assert np.corrcoef(point["y"], future["y"])[0, 1] > 0.2


@pytest.mark.parametrize(
    ("modify_fn", "options", "message"),
    [
        (lambda frame: frame, {"outcome": ["y", "x1"]}, "predicts one outcome"),
        (lambda frame: frame, {"outcome": "Y"}, "Did you mean 'y'"),
        (lambda frame: frame, {"form": "best"}, "form must be"),
        (
            lambda frame: frame,
            {"outcome": {"y": hl.Positive(likelihood="gamma")}},
            "a scale that it learns",
        ),
        (
            lambda frame: frame.assign(mrn=frame["id"] + "!"),
            {"covariates": ["mrn"]},
            "'mrn' has 40 levels for 40 subjects",
        ),
        (lambda frame: frame[:9], {}, "has 9 values"),
        (
            lambda frame: frame.assign(y=np.where(frame["y"] > 0, "up", "down")),
            {},
            "labels 'down', 'up'",
        ),
        (
            lambda frame: frame.assign(x3=frame["x3"].mask(frame.index == 5, np.inf)),
            {},
            "'x3' holds inf in row 5",
        ),
        (
            lambda frame: frame.assign(
                **{f"c{column}": [f"a{row % 400}" for row in frame.index] for column in range(5)}
            ),
            {},
            "2,031 inputs",
        ),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(truth, modify_fn, options, message):
    with pytest.raises(ValueError, match=message):
        fit_icdkgp(modify_fn(truth), **options)
