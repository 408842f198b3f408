"""Effects, latents, plots and the report, on a simulated study with known effects."""

import base64
import io
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from pandas.testing import assert_frame_equal
from PIL import Image
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import hlvae_jax as hl
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.reports import report
from hlvae_jax.table.reports.summary_text import ReportSummary
from hlvae_jax.table.schema.inference.covariate_statistics import fit_covariate_distribution

MARKUP = "<script>alert(1)</script> $\\x$"
TRUE_EFFECTS = {
    "t": lambda rows: np.sin(rows["t"]),
    "age": lambda rows: ((rows["age"] - 50) / 15) ** 2,
    "arm": lambda rows: rows["arm"].map({"a": -0.7, MARKUP: 0.0, "c": 0.7}),
    ("t", "arm"): lambda rows: (
        (rows["t"] - 2.5) * rows["arm"].map({"a": 0.2, MARKUP: -0.4, "c": 0.2})
    ),
}
OUTCOMES = "y", "count", MARKUP, "grade"


def simulate_study(subject_count=180):
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(6 * subject_count), 6)
    rows = pd.DataFrame({"id": subject, "t": visit + rng.uniform(-0.3, 0.3, 6 * subject_count)})
    rows["age"] = rng.uniform(30, 70, subject_count)[subject]
    rows["junk"] = rng.normal(size=subject_count)[subject]
    rows["arm"] = np.array(["a", MARKUP, "c"])[subject % 3]
    signal = (
        sum(effect_fn(rows) for effect_fn in TRUE_EFFECTS.values())
        + rng.normal(0, 0.4, subject_count)[subject]
    )
    noisy = signal.to_numpy() + rng.normal(0, 0.3, (3, 6 * subject_count))
    rows["y"] = 100 + 10 * noisy[0]
    rows["count"] = rng.poisson(np.exp(1 + signal / 2))
    rows[MARKUP] = np.where(noisy[1] > 0.6, MARKUP, "no")
    rows["grade"] = np.digitize(noisy[2], [-0.5, 0.5, 1.5])
    for name in OUTCOMES:
        rows[name] = rows[name].mask(rng.random(6 * subject_count) < 0.15)
    return rows, signal


FRAME, SIGNAL = simulate_study()


@pytest.fixture(scope="module", autouse=True)
def disable_residual_network():
    """Skip training the residual network, which no test in this module uses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hl.core, "RECIPE", hl.core.Recipe(correction_subjects=10**6))
        yield


@pytest.fixture(scope="module")
def model():
    return hl.HLVAE("id", "t", ["age", "arm", "junk"], max_epochs=16).fit(FRAME)


@pytest.fixture(scope="module")
def effects(model):
    return model.effects()


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_true_effects_are_recovered_and_a_noise_covariate_explains_no_variance(effects, outcome):
    for term, effect_fn in TRUE_EFFECTS.items():
        curve = effects.curve(outcome, term)
        width = (curve["upper"] - curve["lower"]).median()
        assert 0.02 < width / np.ptp(curve["effect"]) < 0.6, term
        if outcome == MARKUP:
            curve = curve[curve["category"] == MARKUP]
        assert np.corrcoef(curve["effect"], effect_fn(curve).astype(float))[0, 1] > 0.9, term
    variance_fractions = effects.shares.query("outcome == @outcome").set_index("term")["share"]
    assert variance_fractions.sum() == pytest.approx(1)
    assert variance_fractions.filter(like="junk").sum() < 0.02


def test_effects_are_in_outcome_units_and_variance_fractions_match_the_simulation(effects):
    arms = effects.curve("y", "ca(arm)").set_index("arm")["effect"]
    np.testing.assert_allclose(arms[["a", MARKUP, "c"]], [-7, 0, 7], atol=1.2)
    variance_fractions = effects.shares.query("outcome == 'y'").set_index("term")["share"]
    for term, names in effects.terms.items():
        key = names[0] if len(names) == 1 else tuple(names)
        if key in TRUE_EFFECTS:
            expected = TRUE_EFFECTS[key](FRAME).var() / SIGNAL.var()
            assert variance_fractions[term] == pytest.approx(expected, abs=0.05)
    np.testing.assert_allclose(
        effects.curve(MARKUP, "age").groupby("age")["effect"].sum(), 0, atol=1e-5
    )


def test_interaction_plot_shows_the_total_trajectory_of_each_group(effects):
    lines = hl.plots.effect(effects, "y", ["t", "arm"], ax=Figure().subplots()).lines
    rows = pd.DataFrame({"t": lines[0].get_xdata(), "arm": "a"})
    arm_difference = (
        TRUE_EFFECTS["t", "arm"](rows.assign(arm="c")) - TRUE_EFFECTS["t", "arm"](rows) + 1.4
    )
    np.testing.assert_allclose(
        (lines[2].get_ydata() - lines[1].get_ydata()).mean(), 10 * arm_difference.mean(), atol=2
    )


def test_report_flags_out_of_range_values_and_low_coverage(model):
    frame = FRAME.assign(y=FRAME["y"].mask(FRAME.index == 7, -3.0))
    scores = {"model": 2.0, "carry_forward": 1.0, "interpolation": 1.5, "average": 3.0}
    scores |= {"column": "y", "cells": 200, "coverage 0.9": 0.7}
    text = " ".join(
        ReportSummary(model.schema, wrap_frame(frame), pd.DataFrame([scores])).describe_warnings()
    )
    for expected in (
        "above 0: y = -3 (row 7)",
        "y covered only 70%",
        "last value forward did better",
    ):
        assert expected in text


def test_effects_are_restored_by_load_and_agree_with_effects_over_the_frame(
    model, effects, tmp_path
):
    model.save(tmp_path / "model")
    assert_frame_equal(hl.load(tmp_path / "model").effects().shares, effects.shares)
    columns = {name: FRAME[name].replace({np.nan: None}).tolist() for name in FRAME}
    frame_effects = model.effects(pl.DataFrame(columns))
    assert isinstance(frame_effects.curve("y", "t"), pl.DataFrame)
    np.testing.assert_allclose(frame_effects.shares["share"], effects.shares["share"], atol=0.04)
    with pytest.raises(ValueError, match=r"No term with a curve is 'id'.*'t, by arm'"):
        effects.curve("y", "id")


def test_covariate_distribution_preserves_marginals_missingness_and_correlation(model):
    rng = np.random.default_rng(0)
    time = rng.exponential(size=4000)
    age = np.where(rng.random(4000) < 0.25, np.nan, time + rng.normal(0, 0.3, 4000))
    rows = np.c_[time, age, rng.choice(3, 4000, p=[0.7, 0.28, 0.02])]
    distribution = fit_covariate_distribution(model.schema.covariates[:3], rows, np.arange(4000))
    draws = distribution.sample_rows(4000)
    actual_quartiles = np.nanquantile(draws, [0.25, 0.5, 0.75], axis=0)
    expected_quartiles = np.nanquantile(rows, [0.25, 0.5, 0.75], axis=0)
    np.testing.assert_allclose(actual_quartiles, expected_quartiles, atol=0.05)
    np.testing.assert_allclose(
        np.bincount(draws[:, 2].astype(int)), np.bincount(rows[:, 2].astype(int)), atol=1
    )
    assert np.isnan(draws[:, 1]).mean() == pytest.approx(0.25, abs=0.02)
    assert pd.DataFrame(draws).corr().loc[0, 1] > 0.3


def test_latents_track_the_signal_and_have_larger_std_at_missing_values(model):
    shuffled = FRAME.sample(frac=1, random_state=0)
    mean, posterior_std = (table.sort_index() for table in model.embed(shuffled))
    assert_frame_equal(mean[["id", "t"]], FRAME[["id", "t"]])
    latents = np.c_[np.ones(len(mean)), mean.iloc[:, 2:]]
    fitted_signal = latents @ np.linalg.lstsq(latents, SIGNAL)[0]
    assert np.corrcoef(fitted_signal, SIGNAL)[0, 1] > 0.95
    missing_mask = FRAME["y"].isna()
    assert posterior_std["z0 y"][missing_mask].mean() > posterior_std["z0 y"][~missing_mask].mean()
    assert model.embed(FRAME[:0])[0].shape == (0, mean.shape[1])


def test_subject_plot_shows_observed_imputed_and_forecast_values(model):
    ax = Figure().subplots()
    subject_id = FRAME["id"][FRAME["y"].isna().idxmax()]
    history = FRAME[FRAME["id"] == subject_id]
    assert hl.plots.subject(model, FRAME, subject_id, "y", times=[6, 7], ax=ax) is ax
    lines = {line.get_label(): line.get_ydata() for line in ax.lines}
    np.testing.assert_allclose(lines["observed"], history["y"].dropna())
    np.testing.assert_allclose(lines["imputed"], model.impute(history)["y"][history["y"].isna()])
    np.testing.assert_allclose(lines["forecast"], model.forecast(history, times=[6, 7]).point["y"])
    with pytest.raises(ValueError, match="has no subject 'nobody'"):
        hl.plots.subject(model, FRAME, "nobody", "y", ax=ax)


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_markup_is_escaped_in_notebooks_and_in_the_report(model, effects, monkeypatch):
    monkeypatch.setattr(hl.core, "RECIPE", replace(hl.core.RECIPE, steps_per_epoch=3))
    pages = [ParsedPage(result._repr_html_()) for result in (model, model.schema, effects)]
    pages.append(ParsedPage(report.render_report(model, FRAME, MARKUP)))
    for page in pages:
        assert "script" not in page.tags
        assert MARKUP in page.text
    assert "Model: Gaussian-copula mixed model." in pages[-1].text
    assert "The model: Gaussian-copula mixed model" in pages[-1].text
    assert len(pages[-1].sources) == 3 + 3 * len(OUTCOMES)  # one shows the traces
    assert pages[-1].text.index("What needs attention") < pages[-1].text.index("prior:")
    for source in pages[-1].sources:
        png_bytes = base64.b64decode(source.removeprefix("data:image/png;base64,"))
        assert np.std(Image.open(io.BytesIO(png_bytes))) > 10


def test_estimator_supports_sklearn_clone_and_pipelines(model):
    cloned = clone(model)
    assert (
        repr(cloned)
        == "HLVAE(subject='id', time='t', covariates=['age', 'arm', 'junk'], max_epochs=16)"
    )
    statuses = model._convergence.describe_statuses()
    assert repr(model) == "\n".join([repr(cloned), repr(model.schema), *statuses])
    pipeline = make_pipeline(cloned).set_params(hlvae__max_epochs=1).set_output(transform="pandas")
    assert_frame_equal(pipeline.fit_transform(FRAME, SIGNAL), pipeline.transform(FRAME))
    assert len(cloned.history["training"]) < len(model.history["training"])
    assert model.max_epochs == 16
    with pytest.raises(ValueError, match="'epochs' is not an argument"):
        cloned.set_params(epochs=3)
