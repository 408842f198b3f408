"""Parsing of the CSV dialects that spreadsheets and statistical packages write."""

import csv
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from hlvae_jax.table.frames.adapters import wrap_frame
from tests.cli_support import (
    EUROPEAN_CSV,
    GROUPED_COSTS,
    VISIT_DATES,
    VISIT_ROLES,
    VISITS,
    VISITS_CSV,
    format_visits,
    prepare_input,
)


def parse_csv(text, *options, encoding="utf-8"):
    Path("in.csv").write_text(text, encoding=encoding, newline="")
    _, parsed_table = prepare_input("in.csv", *VISIT_ROLES, *options)
    return parsed_table.frame.rename(columns=str.lower).reset_index(drop=True)


CSV_VARIANTS = {
    "european": "\ufeffVisits, year 2\r\n\r\n" + EUROPEAN_CSV + ";" * 11 + "\r\n",
    "from R": VISITS.to_csv(index=False, na_rep="NA", quoting=csv.QUOTE_NONNUMERIC),
    "tabs and old line ends": VISITS.to_csv(index=False, sep="\t", lineterminator="\r"),
    "mixed line ends": VISITS_CSV.replace("\n", "\r\n", 20),
    "capitals": VISITS.rename(columns=lambda x: f" {x.upper()}").to_csv(index=False),
    "two files joined": VISITS_CSV.replace("\nP05,", f"\n{VISITS_CSV.splitlines()[0]}\nP05,", 1),
    "dollars": format_visits(cost="$" + GROUPED_COSTS),
    "dashes": format_visits(glucose=VISITS["glucose"].astype(object).fillna("-")),
    **{
        x: format_visits(date=VISIT_DATES.dt.strftime(x))
        for x in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d %b %Y",
            "%Y/%m/%d",
            "%Y%m%d",
            "%m.%d.%Y",
            "%Y-%m-%dT%H:%M",
        )
    },
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_each_csv_variant_parses_to_the_same_frame(name):
    actual = parse_csv(CSV_VARIANTS[name])
    assert_frame_equal(actual, parse_csv(VISITS_CSV))
    np.testing.assert_array_equal(actual["cost"], VISITS["cost"])
    np.testing.assert_array_equal(actual["date"], VISIT_DATES)


def test_units_totals_and_notes_are_dropped_with_a_warning():
    header, *rows = VISITS_CSV.splitlines()
    with pytest.warns(UserWarning, match="Left out 3 row.*'mmol/L', 'Total'"):
        actual = parse_csv(
            "\n".join([header, ",,,,mmol/L", *rows, "Total,,,,512", "Source: a registry"])
        )
    assert_frame_equal(actual, parse_csv(VISITS_CSV))


@pytest.mark.parametrize(
    ("row", "message", "remedy", "column", "value"),
    [
        ('2024-01-02,"1,250"', "'cost' holds '1,250' in row 2", "--decimal=,", "cost", "1.25"),
        (
            "01/02/2024,5",
            "2024-02-01 or 2024-01-02",
            "--date-format=%m/%d/%Y",
            "date",
            "2024-01-02",
        ),
    ],
)
def test_an_ambiguous_file_is_refused_until_an_option_resolves_it(
    row, message, remedy, column, value
):
    text = f"id,sex,age,date,cost\nP1,f,50,{row}\n"
    with pytest.raises(ValueError, match=message):
        parse_csv(text)
    assert str(parse_csv(text, remedy)[column][0]).startswith(value)


def test_text_that_resembles_a_quote_a_date_or_a_missing_value_is_preserved():
    notes = np.resize(["'til Monday", "primary 2019", "at parents'", "decline 2020"], 120)
    grades = np.resize(["none", "1", "1.50"], 120)
    actual = parse_csv(
        format_visits(note=notes, grade=grades), "--outcomes=note,grade:ordinal:none<1<1.50"
    )
    assert (actual["note"].tolist(), actual["grade"].tolist()) == (list(notes), list(grades))


@pytest.mark.parametrize(
    ("date_format", "is_format_passed"),
    [
        ("%d/%m/%y", False),
        ("%d/%m/%y", True),
        ("%d-%b-%y", False),
        ("%b %d, %y", False),
        ("%y%m%d", True),
    ],
)
def test_two_digit_years_resolve_to_one_range_in_every_format(date_format, is_format_passed):
    birth_dates = pd.to_datetime(
        np.resize(["1935-01-25", "1955-03-15", "1979-01-20", "2000-02-29"], 120)
    )
    options = [f"--date-format={date_format}"] if is_format_passed else []
    actual = parse_csv(format_visits(date=birth_dates.strftime(date_format)), *options)
    np.testing.assert_array_equal(actual["date"], birth_dates)


def test_a_year_and_a_month_are_not_a_decimal():
    year_months = np.resize([f"2020.{month}" for month in range(1, 13)], 120)
    actual = parse_csv(format_visits(date=year_months))
    assert actual["date"][:12].dt.month.tolist() == list(range(1, 13))
    decimal_years = np.resize([2020.0, 2020.1, 2021.5], 120)
    assert parse_csv(format_visits(date=decimal_years))["date"][2] == 2021.5


def test_formulas_are_read_as_the_library_reads_them():
    Path("in.csv").write_text(VISITS_CSV.replace("age", "age (y)", 1))
    options = "--subject=id", "--time=date", "--formula=CA( id ) + se(`age (y)`) + Ca( sex )"
    model, parsed_table = prepare_input("in.csv", *options)
    schema, _ = model._prepare_data(wrap_frame(parsed_table.frame))
    assert [covariate.name for covariate in schema.covariates] == ["date", "age (y)", "sex"]


def test_several_columns_name_a_subject():
    Path("in.csv").write_text(format_visits(site=VISITS["id"].str[:2], id=VISITS["id"].str[2:]))
    options = "--subject=site,id", "--time=date", "--outcomes=glucose"
    model, parsed_table = prepare_input("in.csv", *options)
    assert (
        model._prepare_data(wrap_frame(parsed_table.frame))[1].data.subject.max() + 1
        == VISITS["id"].nunique()
    )


def test_a_series_retains_its_empty_last_rows_and_drops_its_total():
    Path("in.csv").write_text("t,y\nJan 2021,\nFeb 2021,3\nMar 2021,\nTotal,3\n")
    with pytest.warns(UserWarning, match="Left out 1 row"):
        assert prepare_input("in.csv", "--time=t")[1].frame["t"].dt.month.tolist() == [1, 2, 3]


def test_another_encoding_must_be_named():
    text = format_visits(sex="féminin")
    with pytest.raises(ValueError, match="--encoding cp1252"):
        parse_csv(text, encoding="cp1252")
    assert parse_csv(text, "--encoding=cp1252", encoding="cp1252")["sex"][0] == "féminin"


def test_codes_can_be_declared_missing_or_real():
    text = format_visits(
        glucose=VISITS["glucose"].fillna(-999), smoker=VISITS["smoker"].fillna("NA")
    )
    actual = parse_csv(text, "--missing=-999", "--valid=NA")
    np.testing.assert_array_equal(actual["glucose"], VISITS["glucose"])
    assert set(actual["smoker"]) == {"yes", "no", "NA"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rows",
    [
        ["P1,Baseline,mild", "P1,Week 2,severe", "P2,Week 2,mild"],
        ["P1,Baseline,NA", "P2,Week 2,3", "P2,Week 4,5"],
        ["P1,Baseline,2", "Sum Li,Week 2,3", "Sum Li,Baseline,5"],
    ],
)
def test_a_visit_whose_time_has_no_digit_is_not_dropped_as_a_note(rows):
    Path("in.csv").write_text("\n".join(["id,visit,y", *rows]))
    _, parsed_table = prepare_input("in.csv", "--subject=id", "--time=visit")
    assert parsed_table.frame["id"].tolist() == [row.split(",")[0] for row in rows]


def test_a_row_of_descriptions_under_the_header_is_dropped():
    Path("in.csv").write_text("id,visit,y\nSubject,Visit,Glucose\nP1,1,5.5\nP1,2,6")
    with pytest.warns(UserWarning, match="Left out 1 row"):
        _, parsed_table = prepare_input("in.csv", "--subject=id", "--time=visit")
    assert parsed_table.frame["y"].tolist() == [5.5, 6]


@pytest.mark.parametrize("suffix", ["gz", "GZ", "bz2", "xz", "zip", "tar", "tar.gz"])
def test_compressed_input_matches_uncompressed_input(suffix):
    path = f"in.csv.{suffix}"
    VISITS.to_csv(path, index=False)
    _, actual = prepare_input(path, *VISIT_ROLES)
    _, expected = prepare_input("in.csv", *VISIT_ROLES)
    assert_frame_equal(actual.frame, expected.frame)


def test_archive_with_several_files_is_rejected():
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("a.csv", VISITS_CSV)
        archive.writestr("b.csv", VISITS_CSV)
    with pytest.raises(ValueError, match=r"must hold one file, but holds \['a.csv', 'b.csv'\]"):
        prepare_input("in.zip", *VISIT_ROLES)
