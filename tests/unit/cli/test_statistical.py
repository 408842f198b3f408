"""SPSS, Stata and SAS files keep their values, labels and formats."""

import datetime as dt
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from tests.cli_support import (
    copy_table,
    prepare_input,
    read_csv_cells,
    read_statistical,
    read_stored_values,
    write_statistical,
)

KEYS = pd.DataFrame({"id": [1, 1, 2], "visit": [1, 2, 1]})
SPSS_2024 = (dt.date(2024, 1, 1) - dt.date(1582, 10, 14)).days * 86_400
DAYS_2024 = (dt.date(2024, 1, 1) - dt.date(1960, 1, 1)).days


def write_column(path, values, display_format=None, **options):
    display_formats = {"x": display_format} if display_format else None
    write_statistical(KEYS.assign(x=values), path, variable_format=display_formats, **options)


def assert_same_file(actual_path, expected_path):
    actual, actual_metadata = read_stored_values(actual_path)
    expected, expected_metadata = read_stored_values(expected_path)
    assert_frame_equal(actual, expected, check_exact=True)
    attributes = (
        "column_labels file_label notes table_name variable_value_labels original_variable_types "
        "original_variable_informats missing_ranges variable_measure variable_storage_width"
    )
    for name in attributes.split():
        assert getattr(actual_metadata, name) == getattr(expected_metadata, name), name


@pytest.mark.parametrize(
    ("suffix", "display_format", "number", "expected_text"),
    [
        ("sav", "TIME8", 90_000, "25:00:00"),
        ("sav", "DTIME11", -90.5, "-00:01:30.5"),
        ("sav", "MOYR8", SPSS_2024, "2024-01-01"),
        ("sav", "QYR8", SPSS_2024, "2024-01-01"),
        ("sav", "DATETIME20", SPSS_2024 + 61, "2024-01-01 00:01:01"),
        ("dta", "%tcHH:MM:SS", 90_000_000, "25:00:00"),
        ("dta", "%tcHH:MM", DAYS_2024 * 86_400_000 + 60_000, "2024-01-01 00:01:00"),
        ("dta", "%tdDD/NN/CCYY", DAYS_2024, "2024-01-01"),
        ("dta", "%tw", 64 * 52 + 1, "2024-01-08"),
        ("dta", "%tm", 64 * 12 + 2, "2024-03-01"),
        ("dta", "%tq", -1, "1959-10-01"),
        ("dta", "%th", 64 * 2 + 1, "2024-07-01"),
        ("dta", "%ty", 2024, "2024"),
        ("xpt", "TIME8.", 90_000, "25:00:00"),
        ("xpt", "MONYY7.", DAYS_2024, "2024-01-01"),
        ("xpt", "DTDATE9.", DAYS_2024 * 86_400, "2024-01-01"),
        ("xpt", "DOLLAR8.2", 12.5, "12.5"),
        ("sas7bdat", "E8601TM8.", 3_600, "01:00:00"),
    ],
)
def test_a_display_format_is_preserved_or_decoded(suffix, display_format, number, expected_text):
    write_column(f"in.{suffix}", [number, np.nan, number], display_format)
    copy_table(f"in.{suffix}", f"out.{suffix}")
    assert_same_file(f"out.{suffix}", f"in.{suffix}")
    copy_table(f"in.{suffix}", "out.csv")
    assert read_csv_cells("out.csv")[1:, 2].tolist() == [expected_text, "", expected_text]


@pytest.mark.parametrize("suffix", ["dta", "xpt", "sas7bdat", "xlsx", "parquet"])
def test_a_duration_survives_conversion_to_another_format_and_back(suffix):
    write_column("in.sav", [90_000, np.nan, 61.5], "TIME11.2")
    copy_table("in.sav", f"converted.{suffix}")
    frame = copy_table(f"converted.{suffix}", "out.sav")
    assert frame["x"].iloc[0] == pd.Timedelta(hours=25)
    actual, metadata = read_stored_values("out.sav")
    np.testing.assert_array_equal(actual["x"], [90_000, np.nan, 61.5])
    assert metadata.original_variable_types["x"].startswith("TIME")


def test_a_duration_with_a_declared_kind_is_its_stored_number():
    write_column("in.sav", [90_000, 0, 60], "TIME8")
    frame = copy_table("in.sav", "out.sav", "--subject=id", "--time=visit", "--outcomes=x:real")
    assert frame["x"].tolist() == [90_000, 0, 60]


def test_a_time_of_day_in_parquet_becomes_a_time():
    times = pa.array([dt.time(1), None, dt.time(23, 59, 59)])
    pq.write_table(pa.Table.from_pandas(KEYS).append_column("x", times), "in.parquet")
    copy_table("in.parquet", "out.sav")
    np.testing.assert_array_equal(read_stored_values("out.sav")[0]["x"], [3600, np.nan, 86_399])


@pytest.mark.parametrize(
    ("suffix", "values", "display_format", "options"),
    [
        ("dta", [DAYS_2024, "a", None], "%td", {"missing_user_values": {"x": ["a"]}}),
        ("sav", [SPSS_2024, 99, None], "DATE11", {"missing_ranges": {"x": [99]}}),
        ("sas7bdat", [DAYS_2024, "_", None], "DATE9.", {"missing_user_values": {"x": ["_"]}}),
    ],
)
def test_a_date_column_may_hold_missing_codes(suffix, values, display_format, options):
    write_column(f"in.{suffix}", values, display_format, **options)
    frame = copy_table(f"in.{suffix}", f"out.{suffix}")
    assert frame["x"].tolist() == [pd.Timestamp("2024-01-01"), pd.NaT, pd.NaT]
    assert_same_file(f"out.{suffix}", f"in.{suffix}")


def test_spss_keeps_its_metadata():
    write_statistical(
        KEYS.assign(x=[1, 9, 2], text=["é" + " " * 18, "b", ""]),
        "in.sav",
        file_label="Trial 7",
        note=["Locked in May"],
        column_labels={"x": "Pain"},
        variable_value_labels={"x": {1: "none", 9: "refused"}, "text": {"b": "bee"}},
        missing_ranges={"x": [{"lo": 8, "hi": 10}, -1], "text": ["b"]},
        variable_measure={"x": "ordinal"},
        variable_format={"x": "F2.0"},
    )
    copy_table("in.sav", "out.sav")
    assert_same_file("out.sav", "in.sav")


def test_stata_is_written_as_format_118_with_its_metadata():
    write_statistical(
        KEYS.assign(x=[1, "z", None], count=np.array([1, 2, 3], np.int32)),
        "in.dta",
        version=14,
        file_label="Trial 7",
        missing_user_values={"x": ["b", "z"]},
        variable_value_labels={"x": {1: "none", "b": "unused", "z": "refused"}},
    )
    copy_table("in.dta", "out.dta")
    assert b"<release>118</release>" in Path("out.dta").read_bytes()
    assert_same_file("out.dta", "in.dta")


def test_xport_5_keeps_its_version_and_its_metadata():
    options = {"table_name": "ADVS", "file_label": "Vital signs", "file_format_version": 5}
    write_column("in.xpt", [1.5, 2, 3], "8.1", variable_informat={"x": "BEST12."}, **options)
    copy_table("in.xpt", "out.xpt")
    assert_same_file("out.xpt", "in.xpt")
    assert pd.read_sas("out.xpt")["x"].tolist() == [1.5, 2, 3]


@pytest.mark.parametrize(
    ("column", "label", "expected_header"),
    [
        ({"eight_ch": "a" * 200}, "a" * 40, b"LIBRARY"),
        ({"nine_char": "a"}, "a", b"LIBV8"),
        ({"x": "a" * 201}, "a", b"LIBV8"),
        ({"x": "a"}, "a" * 41, b"LIBV8"),
    ],
)
def test_xport_is_version_5_unless_that_would_truncate(column, label, expected_header):
    write_statistical(KEYS.assign(**column), "in.sav", column_labels={"id": label})
    copy_table("in.sav", "adlb.xpt")
    actual, metadata = read_statistical("adlb.xpt")
    assert Path("adlb.xpt").read_bytes()[20:28].strip() == expected_header
    assert (metadata.table_name, metadata.column_labels[0]) == ("ADLB", label)
    assert_frame_equal(actual, KEYS.assign(**column), check_dtype=False)


def test_xport_keeps_tagged_missing_values():
    write_column("in.xpt", np.nan, file_format_version=5)
    content = Path("in.xpt").read_bytes()
    for tag in b"A", b"Z":
        content = content.replace(b"." + bytes(7), tag + bytes(7), 1)
    Path("in.xpt").write_bytes(content)
    assert copy_table("in.xpt", "out.xpt")["x"].isna().all()
    assert Path("out.xpt").read_bytes()[-80:] == content[-80:]
    copy_table("in.xpt", "out.dta")
    assert read_stored_values("out.dta")[0]["x"].fillna(".").tolist() == ["a", "z", "."]


def test_partial_value_labels_are_converted_to_another_format():
    write_column("in.sav", [0, 4, 10], variable_value_labels={"x": {0: "none", 10: "worst"}})
    copy_table("in.sav", "out.dta")
    assert read_statistical("out.dta")[1].variable_value_labels == {"x": {0: "none", 10: "worst"}}


@pytest.mark.parametrize("labels", [{9: "Refused"}, {1: "no", 2: "yes", 9: "Refused"}])
def test_an_undeclared_nonresponse_label_is_refused_until_an_option_resolves_it(labels):
    write_column("in.sav", [1, 9, 2], variable_value_labels={"x": labels})
    roles = "--subject=id", "--time=visit"
    with pytest.raises(ValueError, match="'x' holds 9 in row 2, which is labelled 'Refused'"):
        prepare_input("in.sav", *roles)
    column = copy_table("in.sav", "out.sav", *roles, "--missing=refused")["x"]
    assert column.isna().tolist() == [False, True, False]
    assert "Refused" not in getattr(column.dtype, "categories", ())
    assert copy_table("in.sav", "out.sav", *roles, "--valid=refused")["x"].notna().all()


def test_csv_keeps_every_digit_of_a_number():
    write_column("in.sav", [1234567890123456, 0.1 + 0.2, 5])
    copy_table("in.sav", "out.csv")
    expected = ["1234567890123456", "0.30000000000000004", "5"]
    assert read_csv_cells("out.csv")[1:, 2].tolist() == expected
