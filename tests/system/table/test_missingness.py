"""The plot and the report count absent visits and missing covariates."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import hlvae_jax as hl
from hlvae_jax.table.reports import report


def simulate_trial():
    """Of 400 scheduled visits, 80 have no row. Ten subjects who complete the trial have no age."""
    rng = np.random.default_rng(0)
    subject, week = np.divmod(np.arange(400), 4)
    age = np.where(subject < 10, np.nan, rng.normal(50, 9, 100)[subject])
    score = rng.normal(size=100)[subject] + rng.normal(size=400)
    columns = {"id": subject, "week": week, "arm": subject % 2, "age": age, "score": score}
    return pd.DataFrame(columns)[(subject < 60) | (week < 2)]


FRAME = simulate_trial()


@pytest.fixture(scope="module")
def model():
    return hl.HLVAE("id", "week", ["arm", "age"]).fit(FRAME)


@pytest.mark.parametrize("has_all_rows", [False, True])
def test_plot_counts_absent_visits_and_missing_covariates(model, has_all_rows):
    frame = model.add_visits(FRAME) if has_all_rows else FRAME
    ax = hl.plots.missingness(model, frame, ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["score (20%)", "age (10%)"]
    fractions_by_week = ax.images[0].get_array().reshape(2, 4, -1).mean(axis=-1)
    np.testing.assert_allclose(fractions_by_week, [[0, 0, 0.4, 0.4], [0.1] * 4])


def test_report_counts_absent_visits_and_missing_covariates(model):
    page = report.render_report(model, FRAME, "Trial")
    assert "80 outcome values (20.0%) are missing, counting absent visits" in page
    assert "Covariate values are missing too: age (40, 10.0%)." in page
