"""Columns that the model does not read get types in an output format that has them."""

import datetime as dt
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.cli_support import (
    copy_table,
    read_statistical,
)

ROLES = "--subject=id", "--time=visit", "--outcomes=y"


def write_csv(texts):
    frame = pd.DataFrame({"id": [1, 1, 2], "visit": [1, 2, 1], "y": 0.5, "x": texts})
    frame.to_csv("in.csv", index=False)


def read_output(path):
    if path.endswith(".xlsx"):
        header, *rows = openpyxl.load_workbook(path).active.values
        return pd.DataFrame(rows, columns=header)
    return pd.read_parquet(path) if path.endswith(".parquet") else read_statistical(path)[0]


@pytest.mark.parametrize("suffix", ["dta", "sav", "xpt", "xlsx", "parquet"])
def test_numbers_and_numeric_ids_become_numbers(suffix):
    write_csv(["71.5", "NA", "-3"])
    copy_table("in.csv", f"out.{suffix}", *ROLES)
    actual = read_output(f"out.{suffix}")
    np.testing.assert_array_equal(actual["x"], [71.5, np.nan, -3])
    assert actual["id"].tolist() == [1, 1, 2]


@pytest.mark.parametrize("suffix", ["dta", "xlsx"])
def test_decimals_become_numbers(suffix):
    decimals = [Decimal("71.50"), None, Decimal(3)]
    pd.DataFrame({"id": 1, "visit": [1, 2, 3], "y": 0.5, "x": decimals}).to_parquet("in.parquet")
    copy_table("in.parquet", f"out.{suffix}", *ROLES)
    np.testing.assert_array_equal(read_output(f"out.{suffix}")["x"], [71.5, np.nan, 3])


def test_dates_become_dates():
    write_csv(["31/01/2024", "01/02/2024", "01/02/2024"])
    copy_table("in.csv", "out.dta", *ROLES)
    assert read_output("out.dta")["x"].tolist()[:2] == [dt.date(2024, 1, 31), dt.date(2024, 2, 1)]


@pytest.mark.parametrize(
    "texts",
    [
        ["007", "12", "5"],
        ["250.1", "250.10", "401.9"],
        ["12345678901234567", "1", "2"],
        ["+4412345", "+4412346", "+4412347"],
        ["12%", "5%", "1%"],
        ["1", "2", "unknown"],
        ["01/02/2024", "03/04/2024", "03/04/2024"],
        ["2024-01-01T10:00+02:00"] * 3,
    ],
)
def test_text_is_not_converted_if_the_conversion_is_lossy(texts):
    write_csv(texts)
    copy_table("in.csv", "out.dta", *ROLES)
    assert read_output("out.dta")["x"].tolist() == texts
