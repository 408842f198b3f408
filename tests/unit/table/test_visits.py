"""Visit schedules, rows for absent visits, and time columns that hold labels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

import hlvae_jax as hl
from hlvae_jax.table.encoding import schedule
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.schema.inference.table_schema import infer_schema

LABELS = np.array(["Baseline", "Week 2", "Week 4", "Week 8", "Week 12"])


def simulate_trial():
    """Return the complete trial, and the rows that remain after score-dependent dropout."""
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(1500), 5)
    complete = pd.DataFrame(
        {"id": subject, "visit": LABELS[visit], "arm": np.where(subject % 2, "a", "b")}
    )
    complete["score"] = (50 + 5 * rng.normal(size=300)[subject] + rng.normal(0, 2, 1500)).round(1)
    drops_out = (complete["score"] > 53) & (rng.random(1500) < 0.4)
    earlier_dropout_count = drops_out.groupby(subject).cumsum() - drops_out
    return complete, complete[earlier_dropout_count == 0]


COMPLETE_FRAME, DROPOUT_FRAME = simulate_trial()


def build_schema(frame, time="visit"):
    schema = infer_schema(wrap_frame(frame), "id", time, ["arm"], ["score"])
    return replace(schema, schedule=schedule.detect_schedule(schema, wrap_frame(frame)))


def parse_time_labels(labels, new_labels=None):
    frame = pd.DataFrame(
        {"id": 0, "visit": labels, "arm": "a", "score": np.arange(len(labels)) / 7}
    )
    time = build_schema(frame).time
    if new_labels is not None:
        frame = pd.DataFrame({"visit": new_labels})
    return time.decode_values(time.read_values(wrap_frame(frame).read_column("visit")))


@pytest.mark.parametrize(
    ("labels", "times"),
    [
        (["Week 12", "baseline", "WEEK 2", "wk4", "week_8"], [12, 0, 2, 4, 8]),
        (["Day -7", "Day 1", "2 weeks", "Month 12"], [-7, 1, 14, 365.25]),
        (["V10", "Visit 2", "visit 1"], [10, 2, 1]),
        (pd.Categorical(["end", "start"], ["start", "middle", "end"], ordered=True), [2, 0]),
    ],
)
def test_time_labels_are_parsed_from_their_text_or_category_order(labels, times):
    np.testing.assert_allclose(parse_time_labels(labels), times, atol=1e-3)


def test_new_labels_of_the_same_format_are_parsed_and_ambiguous_ones_are_rejected():
    assert parse_time_labels(LABELS, ["Week 16", "Day 21"]).tolist() == [16, 3]
    with pytest.raises(hl.InputError, match=r"'Visit 9' in row 0.*known visits"):
        parse_time_labels(LABELS, ["Visit 9"])
    for labels in (["Week 1", "Screening"], ["Visit 3", "Week 2"], ["Day1", "Day-7"]):
        with pytest.raises(hl.InputError, match=rf"{labels[1]!r} in row 1.*ordered Categorical"):
            parse_time_labels(labels)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_added_visits_inherit_columns_that_are_constant_per_subject_or_time(library):
    visit_indices = {label: index for index, label in enumerate(LABELS)}
    frame = DROPOUT_FRAME.assign(
        number=DROPOUT_FRAME["visit"].map(visit_indices), weight=DROPOUT_FRAME["score"] + 20
    )
    table = wrap_frame(library(frame.to_dict("list")))
    expanded_table = schedule.add_absent_visits(build_schema(frame), table, None)[0]
    columns = expanded_table.frame.to_numpy().T
    expanded = pd.DataFrame(
        {name: list(values) for name, values in zip(frame, columns, strict=True)}
    )
    assert_frame_equal(expanded[["id", "visit", "arm"]], COMPLETE_FRAME[["id", "visit", "arm"]])
    assert expanded["number"].tolist() == [0, 1, 2, 3, 4] * 300
    for name in ("score", "weight"):
        np.testing.assert_array_equal(
            expanded[name].astype(float), frame[name].reindex(COMPLETE_FRAME.index)
        )
    extended = schedule.add_absent_visits(build_schema(frame), table, ["Week 16"])[0].frame
    assert list(extended["visit"]).count("Week 16") == len(extended) - len(frame) == 300


def test_added_visits_preserve_date_dtype_and_irregular_times_have_no_schedule():
    dates = pd.date_range("2024-01-01", periods=5, tz="Asia/Tokyo")
    days = DROPOUT_FRAME["visit"].map(dict(zip(LABELS, dates, strict=True)))
    dated_frame = DROPOUT_FRAME.assign(visit=days)
    expanded = schedule.add_absent_visits(
        build_schema(dated_frame), wrap_frame(dated_frame[:1]), None
    )[0].frame
    assert expanded["visit"].tolist() == sorted(days.unique())
    irregular_frame = DROPOUT_FRAME.assign(
        visit=np.random.default_rng(0).uniform(0, 9, len(DROPOUT_FRAME)).round(2)
    )
    with pytest.raises(ValueError, match="has no schedule"):
        schedule.add_absent_visits(build_schema(irregular_frame), wrap_frame(irregular_frame), None)
