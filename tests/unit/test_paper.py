"""The PPMI protocol, the user's own file and the sweep of `benchmarks/paper.py`."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from paper_suite import cohorts, ppmi, protocols, report

from tests.frames import OUTCOMES, mask_at_random, simulate_visits

FRAME = mask_at_random(simulate_visits([6, 4, 5, 3] * 20), missing_fraction=0.05)
ROLES = {"subject": "id", "time": "month", "covariates": ["arm"], "outcomes": OUTCOMES}
COHORT = cohorts.build_cohort(FRAME, **ROLES)


def write_cohort_files(directory, csv_text, **roles):
    csv_path = directory / "cohort.csv"
    columns_path = directory / "columns.json"
    csv_path.write_text(csv_text, encoding="utf-8", newline="")
    columns_path.write_text(json.dumps(ROLES | roles))
    return csv_path, columns_path


def test_sparse_columns_and_subjects_with_few_visits_are_dropped():
    cohort = cohorts.build_cohort(mask_at_random(FRAME, ["crp"], 0.5), **ROLES)
    assert list(cohort.outcomes) == ["glucose", "relapse"]
    assert np.bincount(cohort.frame.groupby("id").size()).tolist() == [0, 0, 0, 0, 20, 20, 20]


@given(st.integers(0, 2**32 - 1), st.sampled_from(protocols.MISSING_PERCENTS))
def test_splits_follow_appendix_d(seed, missing_percent):
    splits = ppmi.split_cohort(COHORT, (387, 67, 91), missing_percent, seed)
    train_ids, validation_ids, test_ids = (set(frame["id"]) for frame in splits[:3])
    assert (len(train_ids - test_ids), len(validation_ids), len(test_ids)) == (43, 7, 10)
    assert not validation_ids & train_ids
    shared_visits = splits.train[splits.train["id"].isin(test_ids)]
    assert shared_visits.groupby("id").size().tolist() == [2] * 10
    assert_frame_equal(shared_visits, splits.test[~splits.held_out_mask])

    held_out_visits = splits.test[splits.held_out_mask]
    masked_frame = pd.concat([splits.train, splits.validation, held_out_visits]).sort_index()
    assert_frame_equal(masked_frame, COHORT.frame.where(masked_frame.notna()), check_like=True)
    retained_count = masked_frame[list(OUTCOMES)].count().sum()
    original_count = COHORT.frame[list(OUTCOMES)].count().sum()
    assert retained_count / original_count == pytest.approx(1 - missing_percent / 100, abs=0.06)


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_csv(index=False, na_rep="NA"),
        "\ufeff"
        + FRAME.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
        + ";;;;;\r\n",
        "Visits to year 5,,,,,\n\n" + FRAME.rename(columns=str.upper).to_csv(index=False),
    ],
    ids=["from R", "from a spreadsheet", "titled"],
)
def test_cohort_from_csv_matches_cohort_from_frame(tmp_path, text):
    outcomes = OUTCOMES | {"relapse": {"kind": "Ordinal", "levels": ["no", "yes"]}}
    cohort = cohorts.read_cohort(*write_cohort_files(tmp_path, text, outcomes=outcomes))
    assert cohort.outcomes["relapse"].name == "ordinal"
    np.testing.assert_array_equal(
        cohort.frame.astype({"month": float}).iloc[:, 2:], COHORT.frame.iloc[:, 2:]
    )


@pytest.mark.parametrize("missing_codes", ["-19", [-19], ["NA", "-19.0", "1"]])
def test_missing_codes_match_entire_cells_and_skip_subject_and_time_columns(
    tmp_path, missing_codes
):
    coded_frame = FRAME.assign(
        id=FRAME.index // 6, crp=FRAME["crp"].fillna(-19), visits=FRAME.index % 2 * 7 + 2
    )
    outcomes = {"crp": {"kind": "positive", "likelihood": "gamma"}, "visits": "count"}
    roles = {"missing": missing_codes, "outcomes": outcomes, "covariates": []}
    cohort = cohorts.read_cohort(
        *write_cohort_files(tmp_path, coded_frame.to_csv(index=False), **roles)
    )
    np.testing.assert_array_equal(
        cohort.frame[["crp", "visits"]], np.c_[FRAME["crp"], coded_frame["visits"]]
    )
    assert cohort.outcomes["crp"].likelihood == "gamma"


@pytest.mark.parametrize(
    ("frame", "roles", "message"),
    [
        (
            FRAME.assign(crp=FRAME["crp"].astype(object).mask(FRAME.index == 0, "<0.5")),
            {},
            "'crp' holds '<0.5' in row 2",
        ),
        (FRAME[:40], {}, "There are 7 such subjects"),
        (FRAME, {"time": "day"}, "'day'"),
        (FRAME, {"outcomes": {"crp": {"kind": "gamma"}}}, "'gamma', which is not a kind"),
        (FRAME, {"outcome": ["crp"]}, "unknown key 'outcome'"),
    ],
)
def test_invalid_input_files_raise_descriptive_errors(tmp_path, frame, roles, message):
    with pytest.raises(ValueError, match=message):
        cohorts.read_cohort(*write_cohort_files(tmp_path, frame.to_csv(index=False), **roles))


def test_tables_report_mean_std_and_published_scores(tmp_path):
    labels = {"experiment": "health", "data": "health", "setting": "D4", "size": "some size"}
    records = [
        labels
        | {"method": "hl-vae", "seed": seed, "task": "future", "metric": metric, "value": value}
        for metric in ("categorical_error", "real_nll")
        for seed, value in enumerate([0.1, 0.2, 0.3])
    ]
    text = report.write_report(pd.DataFrame(records), tmp_path)
    assert "Some size; 3 runs" in text
    assert "| D4 | 0.200 ± 0.100 | 0.121 | 0.097 |" in text
    assert {path.name for path in tmp_path.iterdir()} == {"tables.md", "figure4-health.png"}
