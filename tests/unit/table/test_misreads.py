"""Ambiguous input: non-unique ids, missing-value codes, zero-padded digits and Unicode forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hlvae_jax as hl
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.schema.outcome import Outcome
from tests.frames import simulate_visits

FRAME = simulate_visits([5] * 120)[["id", "month", "arm", "glucose", "crp"]]
SUBJECT_INDEX = np.arange(600) // 5


def prepare_frame(frame, subject="id", covariates=("arm",), outcomes=None):
    return hl.HLVAE(subject, "month", covariates, outcomes)._prepare_data(wrap_frame(frame))


def make_two_site_frame(time_offset):
    is_south = SUBJECT_INDEX >= 60
    site = np.where(is_south, "south", "north")
    return FRAME.assign(
        id=SUBJECT_INDEX % 60, site=site, month=FRAME["month"] + time_offset * is_south
    )


@pytest.mark.parametrize("time_offset", [0, 1])
@pytest.mark.parametrize(
    "roles", [{"covariates": ["site"], "outcomes": ["glucose"]}, {}, {"outcomes": ["crp"]}]
)
def test_ids_that_restart_at_each_site_are_rejected(time_offset, roles):
    with pytest.raises(ValueError, match=r"subject=\['site', 'id'\]"):
        prepare_frame(make_two_site_frame(time_offset), **roles)
    _, panel = prepare_frame(make_two_site_frame(time_offset), ["id"], **roles)
    assert panel.data.subject.max() == 59


@pytest.mark.parametrize("site", [np.arange(600) % 2, np.arange(600) % 5 > 2])
def test_subjects_who_change_site_are_accepted(site):
    frame = FRAME.assign(site=site, glucose=FRAME["glucose"] + 9 * site)
    _, panel = prepare_frame(frame, covariates=["site"], outcomes=["glucose"])
    assert panel.data.subject.max() == 119


@pytest.mark.parametrize("code", [-999, 999, -9])
def test_single_missing_value_code_is_detected(code):
    with pytest.raises(ValueError, match=f"'crp' holds {code}.0 in row 1"):
        prepare_frame(FRAME.assign(crp=FRAME["crp"].mask(FRAME.index == 1, code)))


def test_new_values_may_slightly_exceed_an_inferred_bound():
    frame = FRAME.assign(grade=np.arange(600) % 4)
    schema, _ = prepare_frame(frame, outcomes=["grade", "crp"])
    new_row = frame[:1].assign(grade=4, crp=-0.01)
    actual = read_panel(schema, wrap_frame(new_row)).data.values[0]
    expected = [3, schema["crp"].to_model(frame["crp"].min())]
    np.testing.assert_allclose(actual, expected, 1e-6)
    for name, value in {"grade": 40, "crp": -5}.items():
        with pytest.raises(ValueError, match=f"'{name}' holds {value} in row 0"):
            read_panel(schema, wrap_frame(frame[:1].assign(**{name: value})))


def test_zero_padded_digits_are_categorical_only_if_they_identify_groups():
    frame = FRAME.assign(
        sbp=[f"{90 + index % 17:03}" for index in range(600)],
        ward=[f"{index % 5:02}" for index in SUBJECT_INDEX],
    )
    with pytest.raises(ValueError, match=r"'sbp' holds '090'.*measurement or a code"):
        prepare_frame(frame)
    schema, _ = prepare_frame(frame, covariates=["ward"], outcomes={"sbp": "real"})
    assert schema["sbp"].observed_range == [90, 106]
    assert schema.covariates[1].role == "label"


def test_year_month_decimals_are_rejected():
    with pytest.raises(ValueError, match="a year and a month"):
        prepare_frame(FRAME.assign(month=np.resize([2020.1, 2020.2, 2020.11, 2020.12], 600)))


def test_full_width_characters_are_normalized():
    frame = FRAME.copy()
    frame.loc[0, ["id", "arm"]] = "ｓｉｔｅ0-p0", "ｐｌａｃｅｂｏ"
    with pytest.warns(UserWarning, match="merged"):
        schema, panel = prepare_frame(frame)
    assert schema.covariates[1].levels == ["low", "placebo"]
    assert panel.data.subject.max() == 119


@given(st.sets(st.integers(0, 9), max_size=5), st.floats(-3, 12), st.integers(0, 2))
def test_rounding_returns_the_nearest_value_that_is_not_a_missing_code(codes, value, decimals):
    outcome = Outcome("y", "count", "poisson", "", low=0.0, missing=list(codes))
    allowed = np.setdiff1d(np.arange(2000) / 10**decimals, list(codes))
    (actual,) = outcome.round_values(np.array([value]), decimals)
    assert actual in allowed
    assert abs(actual - value) <= abs(allowed - value).min() + 1e-9
