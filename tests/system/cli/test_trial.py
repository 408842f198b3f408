"""Workbooks, the files of SPSS, Stata and SAS, and wide tables, with one shared fit."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

import hlvae_jax as hl
from hlvae_jax import cli
from tests.cli_support import (
    CODED_TRIAL,
    GRADE_LABELS,
    TRIAL,
    WIDE_TRIAL,
    limit_file_size,
    list_shorter_sizes,
    read_statistical,
    write_statistical,
)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    outcomes = ["score", "change", "grade"]
    model = hl.HLVAE("id", "visit", ["arm", "base"], outcomes, wide=True, max_epochs=4)
    path = tmp_path_factory.mktemp("trial") / "model"
    model.fit(WIDE_TRIAL).save(path)
    return path


def assert_succeeds(command_line):
    assert cli.main(command_line.split()) == 0


def assert_imputed(actual, model_path):
    expected = hl.load(model_path).impute(TRIAL)
    assert_frame_equal(actual, expected, check_dtype=False, check_categorical=False)
    assert (actual["change"] == actual["score"] - actual["base"]).all()


def test_a_workbook_with_a_title_and_na_cells_keeps_its_text(model_path):
    with pd.ExcelWriter("in.xlsx") as book:
        pd.DataFrame({"read me": ["text"]}).to_excel(book, sheet_name="metadata")
        TRIAL.to_excel(book, sheet_name="visits", index=False, startrow=2, na_rep="NA")
        book.sheets["visits"]["A1"] = "Trial of 2024"
    assert_succeeds(f"impute in.xlsx --model {model_path} -o out.xlsx")
    assert_imputed(pd.read_excel("out.xlsx"), model_path)
    assert [cell.data_type for cell in openpyxl.load_workbook("out.xlsx").active[2]] == list(
        "nnsnsnns"
    )


def test_an_ambiguous_sheet_is_refused(model_path, capsys):
    with pd.ExcelWriter("in.xlsx") as book:
        for name in ("raw", "clean"):
            TRIAL.to_excel(book, sheet_name=name, index=False)
    assert cli.main(f"impute in.xlsx --model {model_path} -o out.csv".split()) == 1
    assert "'raw', 'clean' all hold such a table. Pass --sheet" in capsys.readouterr().err
    assert_succeeds(f"impute in.xlsx --model {model_path} --sheet clean -o out.csv")


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_value_labels_and_missing_codes_are_applied_and_preserved(model_path, suffix):
    code = 99 if suffix == "sav" else "a"
    read_fn = getattr(pyreadstat, f"read_{suffix}")
    coded = CODED_TRIAL.copy()
    for name in ("grade", "score"):
        coded[name] = coded[name].astype(object).fillna(code).infer_objects()
    coded["other"] = coded["score"]
    codes = {name: [code] for name in ("grade", "score", "other")}
    options = {"missing_ranges" if suffix == "sav" else "missing_user_values": codes}
    labels = {"grade": GRADE_LABELS | {code: "refused"}}
    write_statistical(coded, f"in.{suffix}", variable_value_labels=labels, **options)
    for target in (suffix, "csv", "xpt", "dta" if suffix == "sav" else "sav"):
        assert_succeeds(f"impute in.{suffix} --model {model_path} -o out.{target}")
        if target == "csv":
            actual = pd.read_csv("out.csv")
        elif target == "xpt":
            actual, _ = pyreadstat.read_xport("out.xpt")
        else:
            actual, _ = read_statistical(f"out.{target}", apply_value_formats=True)
        np.testing.assert_array_equal(actual.pop("other").astype(float), CODED_TRIAL["score"])
        assert_imputed(actual.astype({"grade": str}), model_path)
    actual, metadata = read_fn(f"out.{suffix}", user_missing=True)
    assert actual["other"].tolist() == coded["other"].tolist()
    assert metadata.variable_value_labels == labels

    assert_succeeds(f"impute in.{suffix} --model {model_path} --draws 2 -o draws.{suffix}")
    draws, _ = read_fn(f"draws.{suffix}")
    assert draws["grade"].count() == 2 * len(TRIAL) + CODED_TRIAL["grade"].count()

    assert_succeeds(f"forecast in.{suffix} --model {model_path} --times 5 -o forecast.{suffix}")
    forecast, _ = read_fn(f"forecast.{suffix}")
    assert set(forecast["grade"]) <= set(GRADE_LABELS.values())


@pytest.mark.parametrize("convert_fn", [pd.DataFrame, pl.from_pandas])
def test_a_wide_frame_is_returned_wide_with_the_imputations_of_the_long_one(model_path, convert_fn):
    frame = convert_fn(WIDE_TRIAL.astype({"score_2": "Int64"}))
    model = hl.load(model_path)
    actual = model.impute(frame)
    long_result = model.impute(TRIAL)
    assert list(actual.dtypes) == list(frame.dtypes)
    for name in ("score", "change", "grade"):
        assert list(actual[f"{name}_2"]) == long_result[name][1::4].tolist()
    assert len(model.forecast(frame, times=[5, 6])) == 2 * len(WIDE_TRIAL)


@pytest.mark.parametrize(
    ("suffix", "column", "expected"),
    [("xpt", "_Imputation_", [1, 2]), ("sav", "Imputation_", [0, 1, 2]), ("dta", "_mj", [0, 1, 2])],
)
def test_draws_include_the_input_unless_they_are_for_sas(model_path, suffix, column, expected):
    TRIAL.to_csv("in.csv", index=False)
    assert_succeeds(f"impute in.csv --model {model_path} --draws 2 -o out.{suffix}")
    actual = read_statistical(f"out.{suffix}")[0]
    assert actual[column].tolist() == np.repeat(expected, len(TRIAL)).tolist()
    assert actual["score"][actual[column] > 0].notna().all()


def test_draws_from_spss_to_csv_hold_labels_and_integers_without_decimals(model_path):
    write_statistical(CODED_TRIAL, "in.sav", variable_value_labels={"grade": GRADE_LABELS})
    assert_succeeds(f"impute in.sav --model {model_path} --draws 1 -o out.csv")
    actual = pd.read_csv("out.csv", dtype=str, keep_default_na=False)[: len(TRIAL)]
    assert actual["id"].tolist() == TRIAL["id"].astype(str).tolist()
    assert actual["grade"].tolist() == TRIAL["grade"].fillna("NA").tolist()


def test_an_imputed_value_is_never_written_as_a_missing_code(model_path):
    expected = hl.load(model_path).impute(TRIAL.mask(TRIAL.eq(20) & (TRIAL.columns == "score")))
    assert (expected["score"] == 20).any()
    write_statistical(TRIAL, "in.sav", missing_ranges={"score": [20]})
    assert_succeeds(f"impute in.sav --model {model_path} -o out.sav")
    assert read_statistical("out.sav")[0]["score"].tolist() == expected["score"].tolist()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_truncated_model_raises_its_cause_and_keeps_the_previous_file(model_path):
    model, path = hl.load(model_path), Path("saved.hlvae")
    model.save(path)
    previous_content = path.read_bytes()
    for max_bytes in list_shorter_sizes(len(previous_content)):
        with pytest.raises(OSError, match=f"too large: '{path}'"), limit_file_size(max_bytes):
            model.save(path)
        assert path.read_bytes() == previous_content
