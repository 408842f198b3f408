"""Schema inference and input validation, which run before any training."""

import datetime as dt
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hlvae_jax as hl
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.schema import formula
from hlvae_jax.table.schema.inference.table_schema import infer_schema
from tests.frames import OUTCOMES, make_estimator, simulate_visits

RNG = np.random.default_rng(0)
ROW_COUNT = 304
FRAME = simulate_visits([4] * (ROW_COUNT // 4))


def encode_frame(frame, outcomes=None, covariates=("arm",), text=None):
    schema = infer_schema(wrap_frame(frame), "id", "month", covariates, outcomes, text)
    return schema, read_panel(schema, wrap_frame(frame)).data


def replace_cells(values, replacements):
    cells = pd.Series(values, dtype=object)
    cells[list(replacements)] = list(replacements.values())
    return cells.infer_objects()


WEIGHT = RNG.uniform(50, 110, ROW_COUNT)
FRACTION = RNG.random(ROW_COUNT)
INVALID_OUTCOMES = {
    "missing code": (
        replace_cells(WEIGHT, {1: "-999", 8: "-999.0", 9: -999}),
        None,
        r"-999.*3 times.*missing=.*valid=",
    ),
    "large missing code": (replace_cells(WEIGHT, {1: 999, 8: 999}), "positive", "999.*2 times"),
    "missing code in ordinal": (
        replace_cells(RNG.integers(1, 6, ROW_COUNT), {1: 99, 8: 99}),
        "ordinal",
        "99.*2 times",
    ),
    "missing code in constant": (
        replace_cells([2.5] * ROW_COUNT, {1: -999, 8: -999}),
        None,
        "-999.*2 times",
    ),
    "missing code in skewed": (
        replace_cells(np.exp(9 * FRACTION), {1: -999, 8: -999}),
        None,
        "-999.*2 times",
    ),
    "small missing code": (replace_cells(WEIGHT, {1: -1, 8: -1}), None, "-1.*2 times"),
    "missing code in float32": (
        np.float32(replace_cells(WEIGHT, {1: 999.9, 8: 999.9})),
        None,
        "2 times",
    ),
    "missing code in ordered": (
        pd.Categorical([1, 2, 3, -999] * (ROW_COUNT // 4), ordered=True),
        None,
        "-999",
    ),
    "mostly censored": (
        replace_cells(WEIGHT.round(), dict.fromkeys(range(200), "<LOD")),
        None,
        "<LOD",
    ),
    "approximate value in category": (
        replace_cells(WEIGHT.round(), {1: "~5"}).astype("category"),
        None,
        "'~5'",
    ),
    "units": ([f"{value:.0f} mg" for value in WEIGHT], None, "mg"),
    "approximate value": (
        replace_cells(WEIGHT, dict.fromkeys([5, 6, 7, 8], "~0.5")),
        None,
        r"'~0\.5' in row 5.*Recode",
    ),
    "decimal commas": (
        [f"{value:.1f}".replace(".", ",") for value in WEIGHT],
        None,
        "not a finite number",
    ),
    "infinity": (replace_cells(WEIGHT, {4: np.inf}), "real", "inf in row 4"),
    "ordinal without order": (
        RNG.choice(["slight", "marked", "extreme"], ROW_COUNT),
        "ordinal",
        "Give the order",
    ),
    "negative value in positive": (replace_cells(WEIGHT, {17: -3}), "positive", r"-3\.0 in row 17"),
    "out of bounds": (replace_cells(FRACTION, {2: 1.2}), "bounded", r"1\.2 in row 2.*\[0, 1\]"),
    "fractional count": (
        replace_cells(WEIGHT.round(), {2: 1.5}),
        "count",
        r"1\.5 in row 2.*integers",
    ),
    "undeclared level": (["a", "b"] * (ROW_COUNT // 2), hl.Categorical(["a", "c"]), "'b' in row 1"),
    "free text": ([f"note {index}" for index in range(ROW_COUNT)], "categorical", "304 levels"),
    "dates": (pd.date_range("2020", periods=ROW_COUNT), None, "cannot be a date"),
    "lists": ([[index] for index in range(ROW_COUNT)], None, "one value"),
    "unknown kind": (WEIGHT, "float", "not a kind"),
}


@pytest.mark.parametrize(
    ("values", "kind", "message"), INVALID_OUTCOMES.values(), ids=INVALID_OUTCOMES
)
def test_invalid_outcome_is_rejected_with_its_column_name(values, kind, message):
    with pytest.raises(ValueError, match=f"Column 'x'.*{message}"):
        make_estimator({"x": kind}).fit(FRAME.assign(x=values))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (replace_cells(WEIGHT, {1: 99, 8: 99}), None),
        (replace_cells(WEIGHT, {1: 500, 8: 500}), None),
        (replace_cells(WEIGHT, {1: 999, 8: 999}), hl.Real(valid=999)),
        (RNG.choice([-1, 0, 1], ROW_COUNT), None),
        (RNG.choice([88, 90, 91, 97, 98, 99], ROW_COUNT), None),
        (RNG.choice([52, 55, 61, 63, 77], ROW_COUNT), None),
        (np.float32(0.3 * FRACTION.round(1)), hl.Bounded(0, 0.3)),
        (np.float32(RNG.choice([0.1, 0.2], ROW_COUNT)), hl.Ordinal([0.1, 0.2])),
    ],
)
def test_valid_values_are_accepted(values, kind):
    _, data = encode_frame(FRAME.assign(x=values), {"x": kind})
    assert np.isfinite(data.values).all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {"id": replace_cells(FRAME["id"], {2: None, 9: " "})},
            {},
            "subject column 'id'.*rows: 2, 9",
        ),
        ({"month": replace_cells(FRAME["month"], {5: np.nan})}, {}, "time column 'month'.*rows: 5"),
        ({"id": 2.0**53 + np.arange(ROW_COUNT)}, {}, "too large to tell ids apart"),
        ({"month": "01/02/2024"}, {}, "'month' holds '01/02/2024'.*pandas.to_datetime"),
        (
            {"age": replace_cells(WEIGHT, {1: -99, 2: -99})},
            {"covariates": ["age"]},
            "'age' holds -99",
        ),
        ({}, {"covariates": ["Arm"]}, "Did you mean 'arm'"),
        ({}, {"covariates": ["typo"], "formula": "se(month)"}, "no column 'typo'"),
        ({}, {"covariates": ["crp"]}, "'crp' is an outcome, but also"),
        ({}, {"inference": "fast"}, "inference must be one of"),
        ({}, {"formula": "se(month) + "}, "Cannot read the formula at character 12"),
        ({}, {"formula": "rbf(month)"}, r"uses rbf\(\)"),
        ({}, {"formula": "se(age)"}, "names 'age'"),
        ({}, {"formula": "se(id)"}, r"takes only ca\(\)"),
        ({}, {"formula": "bi(arm)"}, r"'arm' holds 'placebo'.*Use ca\(\)"),
        ({"x": 1.0}, {"outcomes": ["x"]}, "nothing to model"),
    ],
)
def test_invalid_design_is_rejected_with_its_cause(changes, options, message):
    with pytest.raises(ValueError, match=message):
        make_estimator(**options).fit(FRAME.assign(**changes))


def test_vae_rejects_squared_exponential_for_a_long_subject_and_suggests_matern():
    with pytest.raises(ValueError, match=r"300 visits.*at most 256.*matern52"):
        make_estimator(formula="ca(id)*se(month)").to_core(simulate_visits([300, 4]), train=True)


@pytest.mark.parametrize(
    ("values", "kind", "likelihood"),
    [
        (RNG.normal(size=ROW_COUNT), "real", "gaussian"),
        (np.r_[RNG.normal(size=ROW_COUNT - 4), 9, -9, 10, -10], "real", "student_t"),
        (RNG.normal(1e12, 1, ROW_COUNT), "real", "gaussian"),
        (RNG.gamma(2, size=ROW_COUNT), "positive", "gamma"),
        (RNG.lognormal(0, 4, ROW_COUNT), "positive", "lognormal"),
        (RNG.gamma(2, size=ROW_COUNT) * (FRACTION > 0.2), "positive", "hurdle_gamma"),
        (RNG.poisson(3, ROW_COUNT), "count", "negative_binomial"),
        (RNG.poisson(9, ROW_COUNT) * (FRACTION > 0.6), "count", "hurdle_negative_binomial"),
        (RNG.normal(130, 10, ROW_COUNT).round(), "count", "gaussian"),
        (FRACTION, "bounded", "beta"),
        (RNG.integers(1, 6, ROW_COUNT), "ordinal", "ordinal"),
        (RNG.integers(2, size=ROW_COUNT), "categorical", "categorical"),
        (RNG.choice(["<5", ">=5"], ROW_COUNT), "categorical", "categorical"),
        (RNG.choice(["01", "02", "10"], ROW_COUNT), "categorical", "categorical"),
    ],
)
def test_kinds_and_likelihoods_are_inferred(values, kind, likelihood):
    for frame in (FRAME.assign(x=values), pl.DataFrame(FRAME.to_dict("list") | {"x": values})):
        outcome = encode_frame(frame)[0]["x"]
        assert (outcome.kind, outcome.likelihood) == (kind, likelihood)


@pytest.mark.filterwarnings("ignore:.*case or padding")
@given(st.lists(st.sampled_from([str.upper, str.title, " {}".format, "{}  ".format]), max_size=9))
def test_case_and_padding_do_not_change_the_encoded_arrays(corruption_fns):
    corrupted = FRAME.copy()
    for row, corrupt_fn in enumerate(corruption_fns):
        corrupted.loc[row * 7, ["arm", "relapse"]] = FRAME.loc[row * 7, ["arm", "relapse"]].map(
            corrupt_fn
        )
    schema, data = encode_frame(corrupted, OUTCOMES)
    clean_schema, clean_data = encode_frame(FRAME, OUTCOMES)
    assert schema.to_json() == clean_schema.to_json()
    np.testing.assert_equal(vars(data), vars(clean_data))


def test_declared_levels_are_not_merged_or_reordered():
    frame = FRAME.assign(x=["a", "A", "b", "b "] * (ROW_COUNT // 4))
    _, data = encode_frame(frame, {"x": hl.Categorical(["b", "a", "A"])})
    assert data.values[:4, 0].tolist() == [1, 2, 0, 0]


def test_genotypes_are_not_merged_when_mixed_with_other_labels():
    schema, _ = encode_frame(
        FRAME.assign(x=["AA", "Aa", "aa", "unknown"] * (ROW_COUNT // 4)), ["x"]
    )
    assert schema["x"].levels == ["AA", "Aa", "aa", "unknown"]


def test_polars_enum_defines_the_order_of_ordinal_levels():
    grades = pl.Series(["lo", "hi"] * (ROW_COUNT // 2), dtype=pl.Enum(["lo", "mid", "hi"]))
    frame = pl.DataFrame(FRAME.to_dict("list") | {"x": grades})
    assert encode_frame(frame, {"x": "ordinal"})[0]["x"].levels == ["lo", "mid", "hi"]


def test_new_data_may_exceed_the_bounds_of_an_inferred_kind():
    columns = {
        "scale": RNG.integers(4, size=ROW_COUNT),
        "share": FRACTION,
        "count": RNG.poisson(9, ROW_COUNT),
    }
    frame = FRAME.assign(**columns, age=replace_cells(RNG.normal(50, 9, ROW_COUNT), {0: 90}))
    schema, _ = encode_frame(frame, list(columns), ["age"])
    new_frame = frame[:2].assign(scale=4, share=1.02, count=7.2, age=88)
    assert read_panel(schema, wrap_frame(new_frame)).data.values.tolist() == [[3, 1, 7]] * 2
    with pytest.raises(ValueError, match="'count' holds 9999"):
        read_panel(schema, wrap_frame(new_frame.assign(count=[9999, 1])))


def test_unsupported_column_names_and_indexes_are_rejected():
    with pytest.raises(ValueError, match="neither text nor a number"):
        encode_frame(FRAME.rename(columns={"crp": ("crp", "mean")}))
    with pytest.raises(ValueError, match="reset_index"):
        encode_frame(FRAME.set_index("id"))


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize(
    "time", ["2024-06-01", dt.datetime(2024, 6, 1), np.datetime64("2024-06-01")]
)
def test_forecast_times_take_the_time_zone_of_the_history(library, time):
    tokyo = dt.datetime(2024, 6, 1, tzinfo=ZoneInfo("Asia/Tokyo"))
    history = wrap_frame(library.DataFrame({"day": [tokyo]}))
    assert list(history.build_time_column("day", [time])) == [tokyo]


def test_all_time_dtypes_encode_to_the_same_covariates():
    durations = pd.to_timedelta(FRAME["month"], "D")
    dates = pd.Timestamp("2024-01-31") + durations
    expected = encode_frame(FRAME)[1].covariates
    time_columns = (
        durations,
        dates,
        dates.dt.date,
        dates.dt.strftime("%Y-%m-%d"),
        FRAME["month"].astype(str),
    )
    for time in time_columns:
        _, data = encode_frame(FRAME.assign(month=time))
        np.testing.assert_allclose(data.covariates, expected, atol=1e-6)
    days = [dt.date(2024, 1, 1) + dt.timedelta(month) for month in FRAME["month"]]
    frame = pl.DataFrame(FRAME.to_dict("list") | {"month": days})
    _, data = encode_frame(frame)
    np.testing.assert_allclose(data.covariates, expected, atol=1e-6)


def test_only_time_invariant_covariates_are_broadcast_to_all_visits():
    is_first_visit = FRAME["month"] == 0
    frame = FRAME.assign(
        arm=FRAME["arm"].where(is_first_visit), dose=FRAME["crp"].mask(is_first_visit)
    )
    _, data = encode_frame(frame, OUTCOMES, ["arm", "dose"])
    assert np.isnan(data.covariates).sum(0).tolist() == [0, 0, ROW_COUNT // 4]


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4, unique=True))
def test_any_column_name_round_trips_through_a_formula(names):
    terms = [[formula.Factor("se", name), formula.Factor("ca", names[0])] for name in names]
    assert formula.parse_formula(formula.format_formula(terms), names) == terms
