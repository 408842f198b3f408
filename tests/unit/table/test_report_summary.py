"""The text of the printed schema and of the report."""

import numpy as np
import pandas as pd
import pytest

import hlvae_jax as hl
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.reports.summary_text import ReportSummary
from tests.frames import OUTCOMES, make_estimator, simulate_visits

FRAME = simulate_visits([4] * 20)
MODELS = {
    "Gaussian-copula mixed model": make_estimator(OUTCOMES),
    "variational autoencoder (HL-VAE)": make_estimator(OUTCOMES, inference="minibatch"),
    "ICDKGP": hl.ICDKGP("id", "month", outcome=next(iter(OUTCOMES)), covariates=["arm"]),
}


@pytest.mark.parametrize("expected", MODELS)
def test_schema_and_report_name_the_model(expected):
    table = wrap_frame(FRAME)
    schema, _ = MODELS[expected]._prepare_data(table)
    assert f"model: {expected}" in repr(schema).splitlines()
    assert f"model: {expected}" in schema._repr_html_()
    summary = ReportSummary(schema, table, pd.DataFrame())
    assert f"Model: {expected}." in summary.describe_assumptions()


@pytest.mark.filterwarnings("ignore")
def test_duplicate_rows_do_not_change_the_irregular_row_that_is_reported():
    subject, visit = np.divmod(np.arange(1000), 5)
    total = np.random.default_rng(0).uniform(1, 2, (200, 5)).cumsum(1).ravel()
    total[8] = total[7] - 0.5
    frame = pd.DataFrame({"id": subject, "visit": visit, "total": total})

    def describe_decreases(frame):
        table = wrap_frame(frame)
        schema, _ = hl.HLVAE("id", "visit")._prepare_data(table)
        outliers = pd.DataFrame({"column": [], "cells": []})
        warnings = ReportSummary(schema, table, outliers).describe_warnings()
        return [warning for warning in warnings if "hardly ever falls" in warning]

    expected = describe_decreases(frame)
    assert len(expected) == 1
    assert describe_decreases(pd.concat([frame, frame[:2]], ignore_index=True)) == expected
