"""A truncated output keeps the previous file, and a truncated input is refused."""

import errno
import gc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli_support import (
    CODED_TRIAL,
    GRADE_LABELS,
    TRIAL,
    TRIAL_ROLES,
    copy_table,
    limit_file_size,
    list_directory,
    list_shorter_sizes,
    prepare_input,
    write_statistical,
)

SUFFIXES = [
    "csv.gz",
    "csv.bz2",
    "csv.xz",
    "csv.zip",
    "parquet",
    "xlsx",
    "sav",
    "zsav",
    "dta",
    "xpt",
    "sas7bdat",
]


def read_trial(path):
    return prepare_input(path, *TRIAL_ROLES)[1]


@pytest.fixture
def parsed_table():
    labels = {"grade": GRADE_LABELS}
    write_statistical(CODED_TRIAL[:21], "in.sav", variable_value_labels=labels)
    return read_trial("in.sav")


@pytest.mark.parametrize("suffix", ["csv", *SUFFIXES])
def test_a_truncated_write_raises_its_cause_and_keeps_the_previous_file(suffix, parsed_table):
    path = Path(f"out.{suffix}")
    parsed_table.write_cells(path, parsed_table.source.raw_cells)
    # A workbook's timestamps change its compressed size by a few bytes.
    size = path.stat().st_size - 8 * (suffix == "xlsx")
    path.write_text("previous")
    for max_bytes in list_shorter_sizes(size, count=5):
        with pytest.raises(OSError, match="File too large") as error, limit_file_size(max_bytes):
            parsed_table.write_cells(path, parsed_table.source.raw_cells)
        assert (error.value.errno, error.value.filename) == (errno.EFBIG, path.name)
        assert path.read_text() == "previous"
        assert list_directory() == ["in.csv", "in.sav", path.name]


def test_a_truncated_write_leaves_nothing_that_fails_when_finalized(monkeypatch):
    unraisable_errors = []
    monkeypatch.setattr("sys.unraisablehook", unraisable_errors.append)
    TRIAL.to_csv("in.csv", index=False)
    parsed_table = read_trial("in.csv")
    with limit_file_size(100):
        for name in "out.xlsx", "out.csv.zip":
            with pytest.raises(OSError, match="File too large"):
                parsed_table.write_cells(Path(name), parsed_table.source.raw_cells)
        gc.collect()
    assert unraisable_errors == []


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_input_is_refused(suffix, parsed_table):
    path = Path(f"out.{suffix}")
    parsed_table.write_cells(path, parsed_table.source.raw_cells)
    content = path.read_bytes()
    assert len(read_trial(path).frame) == 21
    for size in list_shorter_sizes(len(content), count=5)[1:]:
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match=f"Cannot read {path}"):
            read_trial(path)


def test_xport_8_truncated_at_a_row_boundary_is_refused():
    frame = pd.DataFrame({"id": np.arange(20), "visit": 1})  # five rows fill a record
    write_statistical(frame, "in.xpt", file_format_version=8)
    Path("in.xpt").write_bytes(Path("in.xpt").read_bytes()[:-80])
    with pytest.raises(ValueError, match="ends after 15 of 20 rows"):
        copy_table("in.xpt", "out.csv")


def test_xport_with_two_data_sets_is_refused():
    write_statistical(CODED_TRIAL[["id", "visit"]], "in.xpt", file_format_version=5)
    content = Path("in.xpt").read_bytes()
    Path("in.xpt").write_bytes(content + content[240:])  # without the library's three records
    with pytest.raises(ValueError, match="holds 2 data sets"):
        copy_table("in.xpt", "out.csv")
