"""The copula model's predictions for a `Batch`: pure, differentiable, and equal to the host's."""

from dataclasses import replace
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import hlvae_jax as hl
from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods
from hlvae_jax.core.copula.predictive.reference import ReferenceTerms
from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import wrap_frame
from tests.paths import STORED

KEY = jax.random.key(0)
PROBABILITIES = [0.1, 0.6]
NORMAL, POSITIVE, COUNT, FRACTION, ORDINAL, CATEGORICAL, SECOND_NORMAL = range(7)
MODEL = core.Joint(
    core.Likelihood(
        [
            likelihoods.Gaussian([NORMAL, SECOND_NORMAL]),
            likelihoods.Gamma([POSITIVE]),
            likelihoods.NegativeBinomial([COUNT]),
            likelihoods.Hurdle(likelihoods.Beta([FRACTION]), (0.0, 1.0)),
            likelihoods.Ordinal([ORDINAL], 4),
            likelihoods.Categorical([CATEGORICAL], 3),
        ]
    ),
    core.Prior(
        kernels.Matern32(0) + kernels.SquaredExponential(1),
        kernels.Constant() + kernels.Exponential(0),
    ),
    scales=(BoxCox(exact=True), BoxCox(0), BoxCox(0.5)),
)


def simulate_study(rng, subject_count):
    subject, visit = np.divmod(np.arange(4 * subject_count), 4)
    covariates = np.c_[visit - 1.5, rng.normal(size=subject_count)[subject]]
    signal = rng.normal(size=subject_count)[subject] + covariates.sum(1)
    z = 0.5 * signal + 0.6 * rng.normal(size=(7, len(subject)))
    values = np.c_[
        z[0],
        np.exp(z[1] / 2),
        rng.poisson(2 * np.exp(z[2] / 2)),
        (0.5 + z[3] / 3).clip(0, 1),
        np.digitize(z[4], [-1, 0, 1]),
        np.digitize(z[5], [0, 1]),
        z[6],
    ]
    return core.dataset(covariates, values, subject)


@pytest.fixture(scope="module")
def state():
    return core.fit_joint(KEY, MODEL, simulate_study(np.random.default_rng(0), 60), most_steps=200)


@pytest.fixture(scope="module")
def study():
    """Return ragged data with missing and censored cells and a missing covariate, and the truth."""
    rng = np.random.default_rng(1)
    truth = simulate_study(rng, 6)[np.r_[0:9, 12:23]]
    truth.covariates[4:8, 1] = np.nan
    values = np.where(rng.random(truth.values.shape) < 0.4, np.nan, truth.values)
    censored = rng.choice([-1, 0, 0, 0, 1], values.shape).astype(np.int8) * ~np.isnan(values)
    censored[:, FRACTION:] = 0
    return replace(truth, values=values, censored=censored), truth


def compute_summaries(model, state, data, scored_values):
    latents = core.infer_latents(model, state, data)
    return {
        "expectations": core.expectations(model, state, latents),
        "points": core.predict(model, state, latents),
        "quantiles": core.quantiles(model, state, latents, PROBABILITIES),
        "log_probs": core.log_predictive(model, state, latents, scored_values),
    }


def select_missing_values(data, truth):
    """Return the true values of the missing cells of `data`, and NaN for its other cells."""
    return replace(truth, values=np.where(np.isnan(data.values), truth.values, np.nan))


def assert_paths_agree(model, state, data, truth):
    scored = select_missing_values(data, truth)
    expected = compute_summaries(model, state, data, scored.values)
    batch = core.as_batch(data)
    row_mask = batch.subject != core.PADDING
    # The contents of padding and of unobserved cells are ignored.
    batch = batch._replace(
        covariates=np.where(row_mask[..., None], batch.covariates, np.nan),
        values=np.where(batch.observed, batch.values, 7),
    )
    summarize_fn = jax.jit(compute_summaries, static_argnums=0)
    actual = summarize_fn(model, state, batch, core.as_batch(scored).values)
    for (path, traced), host in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(traced[..., row_mask, :], host, 1e-3, 1e-3, err_msg=str(path))


def test_a_batch_under_jit_gives_the_summaries_of_its_dataset(state, study):
    assert_paths_agree(MODEL, state, *study)


def test_a_batch_may_have_more_visits_than_a_window(state):
    """With few observed visits, each window is conditioned on all of them, and so is exact."""
    values = simulate_study(np.random.default_rng(2), 10).values
    values[::2] = np.nan
    data = core.dataset(np.c_[np.linspace(-2, 2, 40), np.zeros(40)], values)
    expected = core.infer_latents(MODEL, state, data)
    actual = core.infer_latents(MODEL, state, core.as_batch(data))
    np.testing.assert_allclose(actual.mean[0], expected.mean, atol=2e-3)
    np.testing.assert_allclose(actual.variance[0], expected.variance, atol=2e-3)


def read_stored_study():
    schema, model, state = hl.load(STORED / "v2-hlvae.hlvae").fitted
    assert isinstance(model, core.Corrected)
    truth = read_panel(schema, wrap_frame(pd.read_csv(STORED / "visits.csv")[:22])).data
    values = np.where(
        np.random.default_rng(0).random(truth.values.shape) < 0.3, np.nan, truth.values
    )
    values[6:8] = np.nan  # a forecast
    return model, state, replace(truth, values=values), truth


def test_a_corrected_model_gives_the_summaries_of_its_dataset():
    model, state, data, truth = read_stored_study()
    latents = core.infer_latents(model, state, data)
    assert latents.weight[:, len(state.buffers["joint"]["used"]) :].sum(1).max() > 0.01
    assert_paths_agree(model, state, data, truth)


def test_draws_under_vmap_have_the_distribution_of_host_draws(state, study):
    data, _ = study
    batch = core.as_batch(data)
    draw_count = 400
    sample_fn = jax.vmap(lambda key: core.sample(key, MODEL, state, batch))
    traced = np.asarray(sample_fn(jax.random.split(KEY, draw_count)))
    traced = traced[:, batch.subject != core.PADDING]
    host = np.array(list(islice(core.samples(MODEL, state, data, KEY), draw_count)))

    exact_mask = ~np.isnan(data.values) & (data.censored == 0)
    assert (traced[:, exact_mask] == data.values[exact_mask].astype(np.float32)).all()
    assert (np.nan_to_num(data.censored * (traced - data.values)) > -1e-4).all()
    # A subject's total depends on the correlations of its cells too.
    membership = data.subject[:, None] == np.unique(data.subject)
    for statistic_fn in (
        lambda draws: draws[:, ~exact_mask],
        lambda draws: ((draws - host.mean(0)).sum(2) @ membership) ** 2,
    ):
        first, second = statistic_fn(traced), statistic_fn(host)
        standard_error = np.sqrt((first.var(0) + second.var(0)) / draw_count)
        assert (abs(first.mean(0) - second.mean(0)) <= 4 * standard_error).all()


def perturb_inputs(state, batch, steps):
    """Move the covariates, the observed values and the parameters, each by one of `steps`."""
    rng = np.random.default_rng(0)

    def move_leaf(leaf):
        return leaf + steps[2] * rng.normal(size=leaf.shape)

    buffers = state.buffers["joint"] | {"shrunk": move_leaf(state.buffers["joint"]["shrunk"])}
    state = state._replace(
        params=jax.tree.map(move_leaf, state.params), buffers=state.buffers | {"joint": buffers}
    )
    value_direction = rng.normal(size=batch.values.shape) * (batch.values % 1 > 0)
    return state, batch._replace(
        covariates=batch.covariates + steps[0] * rng.normal(size=batch.covariates.shape),
        values=batch.values + steps[1] * value_direction,
    )


def assert_gradients_match_finite_differences(scalar_fn):
    """Start at a small offset, because covariates on a knot have no derivative."""
    step = 1e-7
    with jax.enable_x64(True):
        points = 1e-3 + step * np.r_[np.eye(3), -np.eye(3)]
        values, gradients = jax.jit(jax.vmap(jax.value_and_grad(scalar_fn)))(points)
        assert abs(gradients).min() > 1e-3
        np.testing.assert_allclose(gradients[0], (values[:3] - values[3:]) / 2 / step, 1e-3)


def test_gradients_match_finite_differences(state, study):
    data, truth = study
    scored_values = core.as_batch(select_missing_values(data, truth)).values

    def sum_predictions(steps):
        moved_state, batch = perturb_inputs(state, core.as_batch(data), steps)
        summaries = compute_summaries(MODEL, moved_state, batch, scored_values)
        # The mean of a column with point masses has the next test.
        return (
            summaries["points"][..., [NORMAL, POSITIVE]].sum()
            + sum((probabilities**2).sum() for probabilities in summaries["expectations"][-2:])
            + jnp.nansum(summaries["quantiles"])
            + summaries["log_probs"].sum()
            + core.sample(KEY, MODEL, moved_state, batch).sum()
        )

    assert_gradients_match_finite_differences(sum_predictions)


def test_gradients_are_finite_in_float32(state, study):
    """The covariates lie on knots, and observed cells are scored too."""
    batch = core.as_batch(study[0])

    def sum_predictions(params, covariates, values):
        moved_state = state._replace(params=params)
        moved = batch._replace(covariates=covariates, values=values)
        summaries = compute_summaries(MODEL, moved_state, moved, core.as_batch(study[1]).values)
        leaves = jax.tree.leaves([summaries, core.sample(KEY, MODEL, moved_state, moved)])
        return sum(jnp.nansum(leaf) for leaf in leaves)

    gradient_fn = jax.jit(jax.grad(sum_predictions, (0, 1, 2)))
    gradients = gradient_fn(state.params, batch.covariates, batch.values)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert not gradients[2][~batch.observed].any()


def test_gradients_of_a_corrected_model_match_finite_differences():
    model, state, data, truth = read_stored_study()
    scored_values = core.as_batch(select_missing_values(data, truth)).values

    def sum_log_probs(steps):
        moved_state, batch = perturb_inputs(state, core.as_batch(data), steps)
        return model.condition(moved_state, batch).log_prob(scored_values).sum()

    assert_gradients_match_finite_differences(sum_log_probs)


def test_the_mean_of_a_count_has_the_gradient_of_its_exact_mean(state, study):
    """The quadrature of a mean is a step function, so its own finite differences are mostly 0."""
    data = replace(study[0], censored=None)
    latents = core.infer_latents(MODEL, state, data)
    missing_mask = latents.missing[:, COUNT]
    counts = np.arange(200)

    def move_inputs(steps):
        params = state.params["joint"]
        log_slopes = params["log_slopes"] + steps[2] * np.linspace(
            -1, 1, params["log_slopes"].shape[-1]
        )
        moved = latents._replace(
            mean=latents.mean + steps[0], variance=latents.variance * (1 + steps[1])
        )
        return state._replace(params={"joint": params | {"log_slopes": log_slopes}}), moved

    def compute_exact_total(steps):
        moved_state, moved = move_inputs(steps)
        repeated = moved.take(np.flatnonzero(missing_mask).repeat(len(counts)))
        values = np.full(repeated.values.shape, np.nan)
        values[:, COUNT] = np.tile(counts, missing_mask.sum())
        log_probs = core.log_predictive(MODEL, moved_state, repeated, values)
        return np.exp(log_probs[:, COUNT]) @ values[:, COUNT]

    gradient_fn = jax.grad(lambda steps: core.predict(MODEL, *move_inputs(steps))[:, COUNT].sum())
    expected = [
        (compute_exact_total(step) - compute_exact_total(-step)) / 0.02 for step in np.eye(3) / 100
    ]
    np.testing.assert_allclose(gradient_fn(np.zeros(3)), expected, atol=0.02 * expected[0])


def test_vmap_over_batches_treats_each_separately(state, study):
    batch = core.as_batch(study[0])
    forecast_batch = batch._replace(observed=batch.observed & (batch.covariates[..., :1] < 0))
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), batch, forecast_batch)
    means = jax.vmap(lambda single: core.infer_latents(MODEL, state, single).mean)(stacked)
    for mean, single in zip(means, (batch, forecast_batch), strict=True):
        np.testing.assert_allclose(mean, core.infer_latents(MODEL, state, single).mean, atol=1e-3)


@pytest.mark.parametrize("convert_fn", [core.as_batch, lambda data: data], ids=["batch", "dataset"])
def test_each_imputation_has_a_distinct_parameter_draw(state, study, convert_fn):
    """Each draw's intercept is far from the others, so an imputation identifies its draw."""
    draw_count = 12
    params = jax.tree.map(lambda leaf: leaf[:1].repeat(draw_count, 0), state.params["joint"])
    params["weights"][:, NORMAL, 0] = 100 * np.arange(draw_count)
    buffers = state.buffers["joint"] | {"used": np.zeros_like(state.buffers["joint"]["used"])}
    state = core.TrainState({"joint": params}, {"joint": buffers}, ())
    data = core.dataset(study[0].covariates[:1], np.full((1, 7), np.nan))
    draws = islice(core.samples(MODEL, state, convert_fn(data), KEY), draw_count)
    values = np.sort([np.ravel(draw)[NORMAL] for draw in draws])
    assert np.diff(values).min() > 50


def test_host_only_inputs_are_rejected(state, study):
    data, _ = study
    with pytest.raises(TypeError, match="as_batch"):
        jax.jit(lambda: core.infer_latents(MODEL, state, data))()
    terms = ReferenceTerms(data.covariates, data.covariates[:, 0] > 0, data.covariates[:, None])
    with pytest.raises(TypeError, match="Reference-based draws run on the host"):
        MODEL.condition(state, core.as_batch(data), reference=terms)
    with pytest.raises(AssertionError, match="one value for each cell"):
        MODEL.condition(state, data).log_prob(data.values[:2])


@pytest.mark.parametrize("column", [NORMAL, POSITIVE, COUNT, FRACTION, ORDINAL, CATEGORICAL])
def test_a_marginal_mean_uses_every_row(state, column):
    """The reference averages slices that are small enough to be evaluated under every draw."""
    rng = np.random.default_rng(column)
    rows = np.c_[np.full(2560, 0.5), rng.normal(size=2560)].astype(np.float32)
    rows[::10, 1] = np.nan
    column_mean = MODEL.build_mean_function(state).select_column(column)
    actual = column_mean.compute_marginal_mean(rows)
    expected = np.mean(
        [
            column_mean.average_summaries(*column_mean.compute_prior_moments(chunk))
            for chunk in np.split(rows, 10)
        ],
        axis=0,
    )
    standard_error = expected.std(0)
    assert (abs(actual - expected).mean(0) < 0.05 * standard_error).all()
    np.testing.assert_allclose(actual.std(0), standard_error, rtol=0.02)
