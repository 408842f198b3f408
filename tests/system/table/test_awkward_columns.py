"""Imputation of a table whose columns cover the edge cases of dtype, spelling and support."""

import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import hlvae_jax as hl
from hlvae_jax.table.frames.adapters import wrap_frame
from hlvae_jax.table.imputation.writing import write_column
from hlvae_jax.table.schema.inference.outcomes import infer_outcome
from tests.frames import make_estimator, mask_at_random, simulate_visits

PAIN = pd.CategoricalDtype(["slight", "marked", "extreme"], ordered=True)
DECLARED_KINDS = {
    "clinic": "categorical",
    "weight": hl.Real(missing=-999),
    "alcohol_g": "positive",
    "adherence": "bounded",
    "score": hl.Bounded(-10, 30),
    "viral_copies": "count",
}


def make_edge_case_frame():
    rng = np.random.default_rng(0)
    base = simulate_visits([1] * 10 + [8] * 23)
    row_count = len(base)
    level = base["glucose"] - base["glucose"].mean()
    columns = {
        "ferritin": np.nan,
        "dose": 2.5,
        "route": "oral",
        "clinic": rng.choice([10.0, 20.0, 70.0], row_count),
        "platelets": pd.array(rng.poisson(20, row_count), "Int64"),
        "sbp": pd.array(130 + 10 * level, "Float64"),
        "fever": pd.array(level > 0, "boolean"),
        "ward": pd.array(rng.choice(["east", "west"], row_count), "string"),
        "cough": pd.Series(level > 0.3, dtype=object),
        "smoker": rng.choice(
            ["yes", "Yes", "yes ", "no", "  "], row_count, p=[0.3, 0.1, 0.1, 0.4, 0.1]
        ),
        "genotype": rng.choice(["AA", "Aa", "aa"], row_count),
        "weight": [f"{value:.1f}" for value in 80 + 8 * level],
        "pain": pd.Categorical.from_codes(np.digitize(level, [-0.5, 0.5]), dtype=PAIN),
        "alcohol_g": rng.gamma(2, 10, row_count) * (rng.random(row_count) > 0.15),
        "adherence": np.clip(0.5 + level / 2, 0, 1),
        "score": np.clip(10 + 12 * level, -10, 30).astype(np.float32),
        "viral_copies": np.minimum(np.floor(10 ** (7 + 3 * level)), 5e9)
        * (rng.random(row_count) > 0.1),
    }
    frame = mask_at_random(base[["id", "month", "arm"]].assign(**columns), columns)
    frame["cough"] = frame["cough"].where(frame["cough"].notna(), None)
    frame.loc[[3, 30, 50], "weight"] = ["-999", "-999.0", "-999"]
    frame["id"] = 2**53 + pd.factorize(frame["id"])[0]
    frame.loc[frame["id"] == 2**53 + 12, "arm"] = None
    frame.loc[[11, 12], ["month", "sbp"]] = [[6.0, 128], [6.0, 141]]
    return frame, dict.fromkeys(columns) | DECLARED_KINDS


FRAME, OUTCOMES = make_edge_case_frame()


@pytest.fixture(scope="module")
def model_and_warnings():
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = make_estimator(OUTCOMES, batch_size=32).fit(FRAME)
    return model, "\n".join(str(warning.message) for warning in caught)


@pytest.fixture(scope="module")
def model(model_and_warnings):
    return model_and_warnings[0]


@pytest.fixture(scope="module")
def warning_text(model_and_warnings):
    return model_and_warnings[1]


@pytest.fixture(scope="module")
def prediction(model):
    return model.predict(FRAME)


@pytest.fixture(scope="module", params=["impute", "sample"])
def imputed(request, prediction):
    return prediction.filled if request.param == "impute" else prediction.sample(1)[0]


def test_loss_is_finite_and_every_missing_value_is_imputed(model, imputed):
    assert np.isfinite(model.history["training"]).all()
    assert imputed.drop(columns="ferritin").notna().all(axis=None)
    assert imputed["arm"].where(FRAME["arm"].notna()).equals(FRAME["arm"])


def test_empty_column_is_left_missing_with_a_warning(warning_text, imputed):
    assert list(imputed) == list(FRAME)
    assert imputed["ferritin"].isna().all()
    assert "'ferritin' has no observed values" in warning_text


def test_constant_columns_are_imputed_with_their_constant(imputed):
    assert set(imputed["dose"]) == {2.5}
    assert set(imputed["route"]) == {"oral"}


def test_declared_kind_overrides_inference_and_is_printed_in_the_schema(model, imputed):
    assert set(imputed["clinic"]) == {10, 20, 70}
    assert model.schema["clinic"].kind == "categorical"
    assert "declared; levels 10.0, 20.0, 70.0" in repr(model.schema)


def test_dtypes_are_preserved(imputed, prediction):
    assert imputed.dtypes.equals(FRAME.dtypes)
    assert {type(value) for value in imputed["cough"]} == {bool}
    assert (prediction.point["platelets"] % 1 > 0).any()


def test_spellings_are_merged_but_genotypes_are_not(model, warning_text, imputed):
    is_blank = FRAME["smoker"].fillna("").str.strip() == ""
    assert set(imputed["smoker"][is_blank]) <= {"yes", "no"}
    assert imputed["smoker"][~is_blank].equals(FRAME["smoker"][~is_blank])
    assert "'smoker' has labels that differ only in case or padding" in warning_text
    assert model.schema["genotype"].levels == ["AA", "Aa", "aa"]


def test_both_spellings_of_a_declared_code_are_imputed(imputed):
    assert imputed["weight"].astype(float).between(30, 130).all()


def test_the_order_of_an_ordered_categorical_is_used(model, prediction):
    pain = model.schema["pain"]
    assert pain.likelihood == "ordinal"
    assert pain.levels == list(PAIN.categories)
    lower, upper = prediction.interval()
    assert (lower["pain"] <= prediction.point["pain"]).all()
    assert (prediction.point["pain"] <= upper["pain"]).all()


def test_repeated_visits_are_retained_with_a_warning(warning_text, imputed):
    assert imputed.loc[[11, 12], "sbp"].tolist() == [128, 141]
    assert "1 repeated (subject, time) pair" in warning_text


def test_ids_that_are_equal_as_floats_remain_distinct(model):
    actual = model.forecast(FRAME, times=24).point["id"].tolist()
    assert actual == [2**53 + offset for offset in range(33)]


def test_values_stay_in_their_support(model, imputed, prediction):
    likelihoods = [model.schema[name].likelihood for name in ("alcohol_g", "adherence")]
    assert likelihoods == ["hurdle_gamma", "hurdle_beta"]
    for frame in (imputed, *prediction.interval(0.99)):
        assert frame["alcohol_g"].min() == 0
        assert frame["adherence"].between(0, 1).all()
        assert frame["score"].between(-10, 30).all()
        assert ((frame["viral_copies"] >= 0) & (frame["viral_copies"] % 1 == 0)).all()
    assert frame["viral_copies"][FRAME["viral_copies"].isna()].max() > 2**31


def test_log_prob_scores_every_kind_of_column(prediction):
    log_probs = prediction.log_prob(prediction.sample(1)[0]).drop(columns="ferritin")
    assert np.isfinite(log_probs).equals(prediction.missing.drop(columns="ferritin"))
    assert log_probs["dose"].max() == 0


def test_options_are_restored_by_load(model, prediction, tmp_path):
    model.save(tmp_path / "model")
    loaded = hl.load(tmp_path / "model")
    assert loaded.outcomes["score"] == hl.Bounded(-10, 30)
    assert loaded.impute(FRAME).equals(prediction.filled)


def test_imputed_values_match_the_dtypes_and_spellings_of_a_new_frame(model):
    frame = FRAME.assign(
        pain=FRAME["pain"].cat.remove_categories("marked"),
        clinic=FRAME["clinic"].map("{:g}".format, na_action="ignore"),
        sbp=FRAME["sbp"]
        .astype(object)
        .map(lambda value: Decimal(f"{value:.1f}"), na_action="ignore"),
        alcohol_g=FRAME["alcohol_g"].astype("Sparse[float]"),
        route="iv",
    )
    prediction = model.predict(frame)
    imputed = prediction.filled
    assert imputed["pain"].dtype == PAIN
    assert set(imputed["clinic"]) == {"10", "20", "70"}
    assert {type(value) for value in imputed["sbp"]} == {Decimal}
    assert imputed["alcohol_g"].dtype == frame["alcohol_g"].dtype
    assert imputed["alcohol_g"].notna().all()
    assert not prediction.probabilities("route")["oral"].any()


def test_imputed_decimals_use_the_maximum_precision_of_the_column():
    table = wrap_frame(pd.DataFrame({"dose": [Decimal(2), Decimal("1.25"), None]}))
    outcome = infer_outcome(table.read_column("dose"), hl.Real())
    actual = write_column(
        table, outcome, np.zeros(3), np.array([2]), np.array([1.666]), as_floats=False
    )
    assert actual[2] == Decimal("1.67")
