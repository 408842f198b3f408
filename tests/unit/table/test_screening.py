"""Columns that must not be modelled, codes, distant times, similar ids and duplicate rows."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hlvae_jax as hl
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import wrap_frame
from tests.frames import make_trial

pytestmark = pytest.mark.filterwarnings("ignore:.*returned as it is")

FRAME = make_trial()
ROW_INDEX = FRAME.index.to_numpy()
SUBJECT_INDEX = FRAME["id"].to_numpy()
RNG = np.random.default_rng(0)
DATES = pd.Timestamp("2023-01-02") + pd.to_timedelta(30 * FRAME["visit"] + SUBJECT_INDEX, "D")


def prepare_frame(frame, covariates=("age", "arm"), outcomes=None):
    return hl.HLVAE("id", "visit", covariates, outcomes)._prepare_data(wrap_frame(frame))


def build_column(default, replacements):
    """Return a column of `default`, with `replacements` by row or by mask."""
    cells = pd.Series(default, ROW_INDEX, object)
    for rows, value in replacements:
        cells[rows] = value
    return cells.infer_objects()


REMARKS = [(3, "wife Ann died in May"), (77, "HIV positive")]
PASSTHROUGH = {
    "rare tick": ("died", build_column(None, [(ROW_INDEX % 60 == 5, "yes")]), "tick box"),
    "common tick": ("female", build_column("x", [(SUBJECT_INDEX % 4 == 0, None)]), "tick box"),
    "numeric tick": ("died", build_column(np.nan, [(ROW_INDEX % 9 == 5, 1.0)]), "tick box"),
    "boolean tick": ("died", build_column(None, [(ROW_INDEX % 9 == 5, True)]), "tick box"),
    "mixed marks": ("died", build_column("", [(5, "Yes"), (11, "yes"), (17, "Y")]), "tick box"),
    "one event": ("event", build_column(None, [(ROW_INDEX % 4 == 0, "headache")]), "tick box"),
    "notes": ("notes", build_column(None, [(ROW_INDEX % 5 == 0, "ok"), *REMARKS]), "free text"),
    "unnamed notes": (
        "v9",
        build_column(None, [(ROW_INDEX % 5 == 0, "ok"), *REMARKS]),
        "free text",
    ),
    "short remark": (
        "v9",
        build_column(None, [(ROW_INDEX % 5 == 0, "ok"), REMARKS[1]]),
        "free text",
    ),
    "complete notes": ("v9", build_column("ok", REMARKS), "free text"),
    "other, specify": (
        "smoking",
        build_column(RNG.choice(["never", "former", "now"], 480), [(9, "see ann@example.org")]),
        "free text",
    ),
    "several answers": (
        "v9",
        build_column(RNG.choice(["ok", "no change"], 480), REMARKS),
        "free text",
    ),
    "repeated remark": ("v9", build_column("ok", [([3, 77], "call Mary Jones")]), "free text"),
    "category": ("v9", build_column("ok", REMARKS).astype("category"), "free text"),
    "no spaces": ("v9", build_column("ok", [(3, "妻子五月去世")]), "free text"),
    "two spellings": (
        "status",
        build_column(None, [([5, 11], "dead"), (17, "deceased")]),
        "tick box",
    ),
    "mistyped": (
        "mrn",
        build_column(4_830_001 + 7919 * SUBJECT_INDEX, [(7, 12), (SUBJECT_INDEX > 74, 0)]),
        "record number",
    ),
    "baseline": (
        "v9",
        np.where(ROW_INDEX % 6, np.nan, 4_830_001 + 7919 * SUBJECT_INDEX),
        "record number",
    ),
    "any width": ("hospital_number", 13 * SUBJECT_INDEX**2 + 5, "record number"),
    "text id": ("v9", [f"H-{7919 * subject}" for subject in SUBJECT_INDEX], "free text"),
    "padded id": ("v9", [f"{7919 * subject:08}" for subject in SUBJECT_INDEX], "free text"),
    "named number": ("PatientID", 13 * SUBJECT_INDEX**2 + 5, "record number"),
    "long number": ("v9", 4_830_001 + 7919 * SUBJECT_INDEX, "record number"),
    "row number": ("Unnamed: 0", ROW_INDEX, "record number"),
}


@pytest.mark.parametrize(("name", "values", "content"), PASSTHROUGH.values(), ids=PASSTHROUGH)
def test_checkboxes_free_text_and_record_numbers_are_passed_through(name, values, content):
    frame = FRAME.assign(**{name: values})
    with pytest.warns(UserWarning, match=f"'{name}' is returned as it is"):
        schema, _ = prepare_frame(frame)
    assert schema.passthrough == [(name, content)]
    printed_line = next(line for line in repr(schema).splitlines() if line.startswith(name))
    assert content in printed_line
    clean_schema, _ = prepare_frame(FRAME)
    actual = json.dumps(schema.to_json() | {"passthrough": []}, default=float)
    expected = json.dumps(clean_schema.to_json(), default=float)
    assert actual == expected
    assert prepare_frame(pl.from_pandas(frame))[0].passthrough == schema.passthrough


OUTCOME_COLUMNS = {
    "constant": ("route", build_column("oral", [(ROW_INDEX % 5 == 0, None)])),
    "rare event": ("died", build_column("no", [(5, "yes")])),
    "long rare level": (
        "race",
        build_column(
            np.array(["White", "Black", "Asian"])[SUBJECT_INDEX % 3],
            [(SUBJECT_INDEX == 4, "Native Hawaiian or Other Pacific Islander")],
        ),
    ),
    "baseline only": (
        "smoking",
        build_column(RNG.choice(["never", "now"], 480), [(0, "pipe"), (ROW_INDEX % 6 > 0, None)]),
    ),
    "yes or no": ("has_comments", RNG.choice(["yes", "no"], 480)),
    "rare at baseline": (
        "smoker",
        build_column("never", [(0, "current"), (ROW_INDEX % 6 > 0, None)]),
    ),
    "titre": ("ID50", RNG.integers(20, 90_000, 480)),
    "cells": ("cell_number", RNG.integers(10_000, 90_000, 480)),
    "days of a week": ("days", RNG.choice([0, 1, 2, 3, 4, 5, 7], 480)),
    "site": ("site_id", 100 + SUBJECT_INDEX % 9),
    "income": ("income", RNG.integers(12_000, 95_000, 80)[SUBJECT_INDEX]),
    "viral load": ("copy_number", np.floor(10 ** RNG.uniform(3, 7, 480))),
}


@pytest.mark.parametrize(("name", "values"), OUTCOME_COLUMNS.values(), ids=OUTCOME_COLUMNS)
def test_ordinary_columns_become_outcomes(name, values):
    assert name in prepare_frame(FRAME.assign(**{name: values}))[0]


def test_declared_kind_overrides_a_record_number_but_not_a_checkbox():
    frame = FRAME.assign(cost=PASSTHROUGH["long number"][1], died=PASSTHROUGH["rare tick"][1])
    schema, _ = prepare_frame(
        frame, outcomes={"cost": "real", "died": hl.Categorical(["no", "yes"])}
    )
    assert list(schema) == ["cost"]
    assert schema.passthrough == [("died", "tick box")]


@pytest.mark.parametrize(("case", "message"), [("rare tick", "tick box"), ("notes", "free text")])
def test_checkbox_or_free_text_covariate_is_rejected(case, message):
    name, values, _ = PASSTHROUGH[case]
    with pytest.raises(hl.InputError, match=f"'{name}'.*{message}"):
        prepare_frame(FRAME.assign(**{name: values}), covariates=[name])


def test_a_covariate_may_have_a_long_rare_label():
    status = build_column(
        "Employed", [(ROW_INDEX % 2 == 0, "Retired"), (3, "Unable to work due to illness")]
    )
    schema, _ = prepare_frame(FRAME.assign(work=status), ["work"])
    assert len(schema.covariates[1].levels) == 3


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("weight", [78, 78.5, 78, 788, 79, 788], {3: 1, 5: 1}),
        ("weight", [788, *[np.nan] * 5], {0: 1}),
        ("weight", [78, 78.5, 78, 79, 78, 0], {5: 1}),
        ("weight", [78, 78.5, 78, 79, 78, 7.85], {5: 1}),
        ("weight", [78, 78.5, 78, 79, 78, 58], {5: 0.3}),
        ("sodium", [140, 141, 139, 140, 141, 118], {5: 0.2}),
    ],
)
def test_outlier_is_an_error_only_if_implausible_for_the_population(name, values, expected):
    frame = FRAME.assign(sodium=np.random.default_rng(0).normal(140, 1.5, 480))
    schema, _ = prepare_frame(frame)
    panel = read_panel(schema, wrap_frame(frame[:6].assign(**{name: values})))
    actual = {outlier.row: outlier.error_probability for outlier in panel.outliers}
    tolerance = 0.01 if 1 in expected.values() else 0.15
    assert actual == pytest.approx(expected, abs=tolerance)


def test_icdkgp_excludes_text_and_record_numbers_from_default_covariates():
    frame = FRAME.assign(notes=PASSTHROUGH["notes"][1], mrn=PASSTHROUGH["long number"][1])
    schema, _ = hl.ICDKGP("id", "visit", outcome="weight")._prepare_data(wrap_frame(frame))
    covariate_names = [covariate.name for covariate in schema.covariates]
    assert covariate_names == ["visit", "age", "arm", "crp", "pain"]
    assert schema.passthrough == [("notes", "free text"), ("mrn", "record number")]


CODES = {
    "scale": (FRAME["pain"], 9, 30),
    "scale, once": (FRAME["pain"], 8, 1),
    "unused level": (FRAME["pain"].replace(2, 3), 9, 30),
    "binary, negative": (RNG.integers(2, size=480), -1, 30),
    "binary": (RNG.integers(2, size=480), 9, 12),
    "score": (RNG.integers(61, size=480), 99, 5),
    "count": (RNG.poisson(2, 480), -1, 12),
    "count, once": (RNG.poisson(2, 480), -1, 1),
    "small measurement": (RNG.gamma(1, size=480), -1, 3),
}


@pytest.mark.parametrize(("values", "code", "count"), CODES.values(), ids=CODES)
@pytest.mark.parametrize("covariates", [[], ["x"]], ids=["outcome", "covariate"])
def test_missing_code_near_the_valid_range_is_rejected(values, code, count, covariates):
    frame = FRAME.assign(x=build_column(values, [(7 * np.arange(1, count + 1), code)]))
    with pytest.raises(
        hl.InputError, match=rf"'x' holds {code}(\.0)? in row 7.*missing=\[{code}\]"
    ):
        prepare_frame(frame, covariates)
    for kind in (hl.Real(missing=code), hl.Real(valid=code)):
        _, panel = prepare_frame(frame, [], {"x": kind})
        assert np.isnan(panel.data.values[7, 0]) == bool(kind.missing or panel.outliers)


@given(st.integers(0, 10**6), st.floats(0.3, 4), st.floats(0, 0.8))
def test_tail_of_a_count_is_not_detected_as_a_missing_code(seed, rate, subject_std):
    rng = np.random.default_rng(seed)
    rates = rate * np.exp(subject_std * rng.normal(size=80))
    frame = FRAME.assign(
        x=rng.poisson(rates[SUBJECT_INDEX]), children=rng.poisson(rates)[SUBJECT_INDEX]
    )
    schema, _ = prepare_frame(frame, ["children"], ["x"])
    assert schema["x"].observed_range[1] == frame["x"].max()


DISTANT_TIMES = {
    "code": (FRAME["visit"], ROW_INDEX % 9 == 7, 999),
    "common code": (FRAME["visit"], ROW_INDEX % 3 == 1, 999),
    "code among days": (60 * FRAME["visit"], ROW_INDEX == 7, 999),
    "negative code": (FRAME["visit"], ROW_INDEX == 7, -99),
    "rare typo": (FRAME["visit"], ROW_INDEX == 7, 44),
    "year of a whole visit": (2020 + FRAME["visit"], ROW_INDEX % 6 == 1, 2203),
    "date": (DATES, ROW_INDEX == 7, pd.Timestamp("2203-02-01")),
    "placeholder date": (DATES, ROW_INDEX % 9 == 7, pd.Timestamp("1900-01-01")),
    "label": ("Visit " + FRAME["visit"].astype(str), ROW_INDEX % 9 == 7, "Visit 99"),
}


@pytest.mark.parametrize(("times", "mask", "time"), DISTANT_TIMES.values(), ids=DISTANT_TIMES)
@pytest.mark.filterwarnings("ignore:.*repeated")
def test_outlying_time_is_rejected_at_fit_and_at_prediction(times, mask, time):
    frame = FRAME.assign(visit=times.mask(mask, time))
    message = f"holds '?{str(time)[:10]}"
    with pytest.raises(hl.InputError, match=message):
        prepare_frame(frame)
    with pytest.raises(hl.InputError, match=message):
        read_panel(prepare_frame(FRAME.assign(visit=times))[0], wrap_frame(frame))
    schema, _ = prepare_frame(frame, {"visit": hl.Real(valid=[time])})
    assert len(read_panel(schema, wrap_frame(frame)).sorted_indices) == len(frame)


def test_late_scheduled_visit_and_long_forecast_horizon_are_accepted():
    schema, _ = prepare_frame(FRAME.assign(visit=FRAME["visit"].replace(5, 365)))
    assert schema.time.observed_range == [0, 365]
    substudy = FRAME.assign(
        visit=FRAME["visit"].mask((ROW_INDEX % 6 == 5) & (SUBJECT_INDEX < 20), 40)
    )
    assert prepare_frame(substudy)[0].time.observed_range == [0, 40]
    future = FRAME[:1].assign(visit=99, weight=np.nan, crp=np.nan, pain=np.nan)
    assert (
        len(read_panel(prepare_frame(FRAME)[0], wrap_frame(pd.concat([FRAME, future]))).data) == 481
    )


@pytest.mark.parametrize(("prefix", "similar_id"), [("S", "s1"), ("", "001")])
def test_ids_that_differ_only_in_case_or_leading_zeros_are_rejected(prefix, similar_id):
    clean = FRAME.assign(id=prefix + FRAME["id"].astype(str))
    frame = clean.assign(id=clean["id"].mask(ROW_INDEX == 8, similar_id))
    with pytest.raises(hl.InputError, match=f"'{similar_id}'.*only in case or in leading zeros"):
        prepare_frame(frame)
    with pytest.raises(hl.InputError, match=f"'{similar_id}'"):
        read_panel(prepare_frame(clean)[0], wrap_frame(clean), wrap_frame(frame[8:9]))


@given(st.lists(st.integers(0, 479), max_size=600))
def test_duplicate_rows_do_not_change_the_encoded_arrays(rows):
    schema, clean = prepare_frame(FRAME)
    panel = read_panel(schema, wrap_frame(pd.concat([FRAME, FRAME.iloc[rows]])))
    np.testing.assert_equal(vars(panel.data), vars(clean.data))
    np.testing.assert_array_equal(
        panel.sorted_indices, clean.sorted_indices[np.r_[ROW_INDEX, rows].astype(int)]
    )


def test_equal_replicates_are_not_dropped_as_duplicates():
    triplicates = FRAME.loc[ROW_INDEX.repeat(3), ["id", "visit"]]
    triplicates["positive"] = RNG.random(1440) < 0.1
    schema, panel = prepare_frame(triplicates, [])
    assert schema.has_replicates
    assert len(panel.data) == 1440
    assert len(prepare_frame(pd.concat([FRAME, FRAME]))[1].data) == 480
