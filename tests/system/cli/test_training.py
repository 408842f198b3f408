"""Commands that train a model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

import hlvae_jax as hl
from hlvae_jax.core.copula.sampling.target import Target
from tests.cli_support import (
    CODED_TRIAL,
    MODEL_PATH,
    TRIAL_ROLES,
    VISIT_ROLES,
    VISITS,
    WIDE_TRIAL,
    build_typed_table,
    format_visits,
    limit_file_size,
    list_shorter_sizes,
    read_stored_values,
    run_command,
    write_statistical,
)

SHORT_FIT = *VISIT_ROLES, "--outcomes=glucose", "--epochs=2"


def raise_disk_full(*args, **kwargs):
    raise OSError("No space left on device")


def test_an_interrupted_fit_does_not_overwrite_the_output(monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Target, "step_chains", raise_interrupt)
    Path("good.hlvae").write_text("good")
    assert run_command("fit", "in.csv", *SHORT_FIT, "-o", "good.hlvae") == 130
    assert Path("good.hlvae").read_text() == "good"


def test_a_failed_write_keeps_the_fit(monkeypatch, capsys):
    monkeypatch.setattr(pq, "write_table", raise_disk_full)
    assert run_command("impute", "in.csv", *SHORT_FIT, "-o", "out.parquet") == 1
    (saved_path,) = Path().glob("out*")
    assert f"{saved_path.name}." in capsys.readouterr().err
    assert run_command("impute", "in.csv", "--model", saved_path, "-o", "out.csv") == 0


def test_a_failed_checkpoint_keeps_the_fit(monkeypatch):
    monkeypatch.setattr(np.lib.format, "write_array", raise_disk_full)
    model = hl.HLVAE("id", "date", ["sex", "age"], ["glucose"], max_epochs=2)
    with pytest.warns(UserWarning, match="training continues"):
        model.fit(VISITS, checkpoints="kept")
    assert model.impute(VISITS)["glucose"].notna().all()


def test_a_stored_index_is_no_outcome_and_a_forecast_keeps_the_zone():
    pq.write_table(
        build_typed_table().select(["id", "date", "sex", "age", "glucose", "__index_level_0__"]),
        "in.pq",
    )
    assert run_command("fit", "in.pq", *VISIT_ROLES, "--epochs=2", "-o", "model") == 0
    assert list(hl.load("model").schema) == ["glucose"]
    assert (
        run_command("forecast", "in.pq", "--model=model", "--times=2023-01-01", "-o", "out.pq") == 0
    )
    assert pd.read_parquet("out.pq")["date"][0].isoformat() == "2023-01-01T00:00:00+09:00"


def test_a_missing_code_passed_to_fit_is_saved_with_the_model():
    Path("coded.csv").write_text(format_visits(glucose=VISITS["glucose"].fillna(-999)))
    options = *VISIT_ROLES, "--outcomes", "glucose", "--missing=-999", "--epochs=4"
    assert run_command("fit", "coded.csv", *options, "-o", "coded.hlvae") == 0
    for name in ("coded", "in"):
        assert (
            run_command("impute", f"{name}.csv", "--model", "coded.hlvae", "-o", f"{name}.out") == 0
        )
    assert_frame_equal(pd.read_csv("coded.out"), pd.read_csv("in.out"))
    assert pd.read_csv("coded.out")["glucose"].notna().all()


def test_draws_from_a_wide_file_satisfy_its_rule():
    WIDE_TRIAL.to_csv("in.csv", index=False)
    options = *TRIAL_ROLES, "--wide", "--draws=2", "--epochs=4"
    assert run_command("impute", "in.csv", *options, "-o", "out.xpt") == 0
    actual = pyreadstat.read_xport("out.xpt")[0]
    assert list(actual)[2:] == list(WIDE_TRIAL)
    assert (actual["change_4"] == actual["score_4"] - actual["base"]).all()


def test_a_monthly_time_column_is_read_as_dates_and_keeps_its_format():
    frame = CODED_TRIAL[["id", "visit", "score"]].assign(visit=767 + CODED_TRIAL["visit"])
    write_statistical(frame.drop(index=[1, 6]), "in.dta", variable_format={"visit": "%tm"})
    assert (
        run_command("fit", "in.dta", "--subject=id", "--time=visit", "--epochs=4", "-o=model") == 0
    )
    assert run_command("impute", "in.dta", "--model=model", "-o=imputed.dta") == 0
    assert (
        run_command("forecast", "in.dta", "--model=model", "--times=2024-06-01", "-o=ahead.dta")
        == 0
    )
    for path, expected_months in ("imputed.dta", {768, 769, 770, 771}), ("ahead.dta", {773}):
        actual, metadata = read_stored_values(path)
        assert set(actual["visit"]) == expected_months
        assert metadata.original_variable_types["visit"] == "%tm"
        assert actual["score"].notna().all()


def test_a_truncated_report_keeps_the_previous_file(monkeypatch, capsys):
    monkeypatch.setattr("hlvae_jax.table.reports.report.render_report", lambda *_: "x" * 20_000)
    Path("out.html").write_text("previous")
    for max_bytes in list_shorter_sizes(20_000, count=4):
        with limit_file_size(max_bytes):
            status = run_command("report", "in.csv", "--model", MODEL_PATH, "-o=out.html")
        assert (status, capsys.readouterr().err) == (1, "hlvae: error: out.html: File too large.\n")
        assert Path("out.html").read_text() == "previous"
