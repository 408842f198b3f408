"""Workbooks keep the types, the values and the number formats of their cells."""

import datetime as dt
import re
import zipfile

import numpy as np
import openpyxl
import pytest

from tests.cli_support import (
    copy_table,
)

ROLES = "--subject=id", "--time=visit", "--outcomes=y"


def write_workbook(values, number_formats=(), replacements=None):
    """Write `values` as column x. `replacements` edit the XML, as openpyxl saves no results."""
    book = openpyxl.Workbook()
    book.active.append(["id", "visit", "y", "x"])
    for index, value in enumerate(values):
        book.active.append([1, index, 0.5, value])
    for row, number_format in enumerate(number_formats, 2):
        book.active.cell(row, 4).number_format = number_format
    book.save("base.xlsx")
    with zipfile.ZipFile("base.xlsx") as source, zipfile.ZipFile("in.xlsx", "w") as target:
        for name in source.namelist():
            text = source.read(name).decode()
            for pattern, replacement in (replacements or {}).items():
                text = re.sub(pattern, replacement, text)
            target.writestr(name, text)


def read_column(path):
    return [(cell.value, cell.number_format) for cell in openpyxl.load_workbook(path).active["D"]]


def test_a_formula_gives_its_saved_result_even_if_that_is_empty():
    results = {
        r'(<c r="D2")(><f>.*?</f>)<v ?/>': r'\1 t="str"\2<v></v>',
        r'(<c r="D3"><f>.*?</f>)<v ?/>': r"\1<v>3</v>",
    }
    write_workbook(['=IF(C2>1,C2,"")', "=1+2", 4], replacements=results)
    frame = copy_table("in.xlsx", "out.xlsx")
    np.testing.assert_array_equal(frame["x"].astype(float), [np.nan, 3, 4])
    assert [value for value, _ in read_column("out.xlsx")] == ["x", None, 3, 4]


def test_a_formula_with_no_result_is_refused_in_a_column_that_the_model_reads():
    write_workbook([4, "=1+2"])
    with pytest.raises(ValueError, match=r"'x' holds the formula '=1\+2' in row 3"):
        copy_table("in.xlsx", "out.xlsx")


@pytest.mark.parametrize(
    ("values", "number_formats"),
    [
        ([0.25, 0.25, 7], ["0%", "0.00", "000"]),
        ([dt.datetime(2024, 1, 31), None], ["dd/mm/yyyy"]),
        ([dt.time(8, 30), dt.timedelta(hours=25)], ["h:mm", "[h]:mm:ss"]),
        (["123", 123, True, "True", dt.datetime(2024, 1, 31)], ["@"]),
        (["1", "2"], []),
        ([2 * 10**15, 1e300], []),
    ],
)
def test_cell_types_and_number_formats_are_preserved(values, number_formats):
    write_workbook(values, number_formats)
    copy_table("in.xlsx", "out.xlsx", *ROLES)
    assert repr(read_column("out.xlsx")) == repr(read_column("in.xlsx"))


def test_a_number_keeps_all_17_digits():
    write_workbook([0.125], replacements={"0.125": "0.30000000000000004"})
    copy_table("in.xlsx", "out.xlsx")
    assert read_column("out.xlsx")[1][0] == 0.1 + 0.2


def test_an_undefined_style_is_ignored():
    write_workbook([4], replacements={'<c r="D2"': '<c r="D2" s="99"'})
    assert copy_table("in.xlsx", "out.xlsx")["x"].tolist() == [4]
