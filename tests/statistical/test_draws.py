"""Quick versions of `benchmarks/draws.py`: draws and intervals that can be published."""

import numpy as np
import pandas as pd
import pytest
from draws_suite import checks, small_studies, trials

import hlvae_jax as hl
from tests.frames import OUTCOMES, mask_at_random, simulate_visits
from tests.paths import STORED


def test_empty_rows_change_no_draws():
    frame = mask_at_random(simulate_visits([6, 3, 5] * 20))
    model = hl.HLVAE("id", "month", ["arm"], OUTCOMES).fit(frame)
    differences = pd.DataFrame(checks.measure_empty_row_effect(model, frame, 16.5, draw_count=128))
    max_differences = differences.groupby("scale").max(numeric_only=True)
    assert max_differences.loc["deviations", "from alone"] < 0.1
    # A difference of two means of 7,680 draws has a standard error of 0.007.
    assert max_differences.loc["chances"].max() < 0.03


def test_the_mean_of_the_draws_matches_the_point_prediction():
    """`point` averages 16 parameter draws, so the seed moves it by 0.04 standard deviations."""
    frame = mask_at_random(simulate_visits([6, 3, 5] * 20))
    differences = []
    for seed in range(4):
        model = hl.HLVAE("id", "month", ["arm"], OUTCOMES, seed=seed).fit(frame)
        forecast = model.forecast(frame, times=[16.5])
        draws = np.array([draw[["glucose", "crp"]] for draw in forecast.sample(128)])
        errors = draws.mean(0) - forecast.point[["glucose", "crp"]].to_numpy()
        differences.append(errors.mean(0) / np.sqrt(draws.var(0).mean(0)))
    assert abs(np.mean(differences, axis=0)).max() < 0.1


def test_empty_rows_change_no_draws_of_a_format_1_model():
    model = hl.load(STORED / "v1-hlvae.hlvae")
    frame = pd.read_csv(STORED / "visits.csv")
    frame["date"] = pd.to_datetime(frame["date"])
    last_date = frame["date"].max()
    moments = []
    for times in ([last_date], pd.date_range(end=last_date, periods=11, freq="20D")):
        with pytest.warns(UserWarning, match="Fit it again"):
            draws = pd.concat(model.forecast(frame, times=times).sample(60))
        moments.append(draws["glucose"][draws["date"] == last_date].agg(["mean", "std"]))
    np.testing.assert_allclose(*moments, atol=0.1 * moments[0]["std"])


@pytest.mark.parametrize("effect", ["late", "subgroup", "regression"])
def test_effects_are_not_shrunk(effect):
    records = (
        record for seed in range(4) for record in checks.measure_shrinkage(effect, 320, seed, 128)
    )
    metrics = pd.DataFrame(records)
    assert abs(metrics["shift"].mean()) < 0.15
    assert 0.92 < metrics["SE ratio"].mean() < 1.12


@pytest.mark.parametrize(
    ("kind", "max_bias"), [("normal", 0.2), ("binary", 0.2), ("ordinal", 0.2), ("count", 0.3)]
)
def test_pooled_estimates_have_little_bias(kind, max_bias):
    """A mean of 12 trials has a standard error of 0.06.

    The Poisson-lognormal counts have no Gaussian copula, which adds a bias of about 0.12.
    """
    records = (
        record
        for seed in range(12)
        for record in checks.measure_pooled_bias(kind, "steady", "hlvae", seed)
    )
    assert abs(pd.DataFrame(records)["bias"].mean()) < max_bias


def test_the_bias_estimate_of_exact_imputation_is_zero():
    records = checks.measure_pooled_bias("normal", "steady", "normal", 0, draw_count=2000)
    assert abs(records[0]["bias"]) < 0.05


def test_predictions_are_unbiased_under_mar_dropout():
    metrics = pd.DataFrame(checks.measure_attrition_bias("normal", 4000, 0))
    assert (abs(metrics["bias"]) < 0.07).all()
    assert 0.87 < metrics["covers"].mean() < 0.93


@pytest.mark.parametrize(("subject_count", "minimum"), [(10, 0.85), (20, 0.87)])
def test_intervals_of_small_studies_have_nominal_coverage(subject_count, minimum):
    """A mean of 16 studies has a standard error of about 0.012 at 10 subjects."""
    records = (
        record
        for seed in range(16)
        for record in small_studies.measure_coverage(subject_count, seed)
    )
    assert minimum < pd.DataFrame(records)["covers"].mean() < 0.94


def test_the_true_posterior_of_a_small_study_matches_rejection_sampling():
    rng = np.random.default_rng(0)
    covariance = trials.build_covariance(np.arange(3))
    latents = rng.multivariate_normal(np.zeros(3), covariance, 200_000)
    values = np.array([1, 0, np.nan])
    accepted = latents[((latents[:, :2] > 0) == values[:2]).all(1)]
    draws = small_studies.sample_true_posterior(
        rng,
        lambda _, latent: latent > 0,
        1,
        np.zeros((50, 3)),
        covariance,
        np.tile([2.0, -2.0, 3.0], (50, 1)),
        np.tile(values, (50, 1)),
    ).reshape(-1, 3)
    np.testing.assert_allclose(draws.mean(0), accepted.mean(0), atol=0.03)
    np.testing.assert_allclose(draws.std(0), accepted.std(0), atol=0.03)


def test_single_outlier_does_not_shift_imputations():
    frame = simulate_visits([5] * 50)[["id", "month", "arm", "glucose"]]
    frame.loc[:4, "glucose"] = [5.1, 52.0, np.nan, 5.4, 5.3]
    model = hl.HLVAE("id", "month", ["arm"], {"glucose": "real"}).fit(frame)
    draws = model.predict(frame).sample(20)
    assert np.mean([draw["glucose"][2] for draw in draws]) == pytest.approx(5.3, abs=0.4)


def test_a_rare_group_is_imputed_at_visits_where_it_has_no_observation():
    """Subject 0 alone has both labels, and subject 1 alone is at its site."""
    rng = np.random.default_rng(0)
    subject, time = np.divmod(np.arange(700), 7)
    truth = rng.normal(size=100)[subject] + 0.1 * time + rng.normal(0, 0.05, 700)
    missing_mask = ((subject == 0) & np.isin(time, [3, 4])) | ((subject == 1) & (time > 2))
    frame = pd.DataFrame({"id": subject, "time": time, "y": np.where(missing_mask, np.nan, truth)})
    frame = frame.assign(smokes=subject % 10 == 0, rural=subject % 11 == 0, site=subject == 1)
    prediction = hl.HLVAE("id", "time", ["smokes", "rural", "site"]).fit(frame).predict(frame)
    assert abs(prediction.point["y"] - truth)[missing_mask].max() < 0.3
    draws = np.array([draw["y"] for draw in prediction.sample(20)])
    errors = np.sqrt(((draws - truth) ** 2).mean(0))
    assert errors[subject == 0].max() < 0.4
    # The trajectory of subject 1's site is extrapolated from three visits.
    assert errors.max() < 4 * truth.std()


def test_ties_near_a_bound_are_not_drawn_as_the_bound():
    rng = np.random.default_rng(0)
    subject, time = np.divmod(np.arange(300), 6)
    complete = pd.DataFrame({"cost": 37.5 * rng.poisson(1, 300), "dose": 2.5 * (subject % 4)})
    complete["adherence"] = rng.binomial(4, 0.7, 300) / 4
    frame = complete.mask(rng.random(complete.shape) < 0.3).assign(id=subject, time=time)
    prediction = hl.HLVAE("id", "time").fit(frame).predict(frame)
    draws = pd.concat(prediction.sample(20))
    for name, bound in {"cost": 0, "adherence": 1}.items():
        imputed_values = draws[name].loc[frame.index[frame[name].isna()]]
        expected_fraction = (frame[name].dropna() == bound).mean()
        assert (imputed_values == bound).mean() == pytest.approx(expected_fraction, abs=0.06)
    lowest_dose_mask = frame["dose"].isna() & (complete["dose"] == 2.5)
    assert prediction.point["dose"][lowest_dose_mask].mean() > 2.2


def test_a_missing_covariate_or_a_rarely_observed_outcome_gives_wide_intervals():
    rng = np.random.default_rng(0)
    subject, time = np.divmod(np.arange(300), 6)
    x, sparse, noise = rng.normal(size=(3, 300))
    frame = pd.DataFrame({"id": subject, "time": time, "x": x, "y": 3 * x + noise})
    frame = frame.assign(x=frame["x"].mask(rng.random(300) < 0.15), sparse=sparse)
    frame.loc[4:, "sparse"] = np.nan
    model = hl.HLVAE("id", "time", ["x"]).fit(frame)
    lower, upper = model.predict(frame.assign(x=np.nan, y=np.nan)).interval(0.9)
    assert frame["y"].between(lower["y"], upper["y"]).mean() > 0.8
    assert (upper["sparse"] - lower["sparse"])[4:].min() > 2 * frame["sparse"].std()
