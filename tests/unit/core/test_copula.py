"""The copula model's components, against dense float64 references and analytic posteriors."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods
from hlvae_jax.core.copula import log_density
from hlvae_jax.core.copula.latent import batched, censoring, information, posterior, transforms
from hlvae_jax.core.copula.latent.terms import DataSummary
from hlvae_jax.core.data import windows
from tests import oracles

SEEDS = st.integers(0, 10**6)
PRIOR = core.Prior(
    kernels.Linear(0),
    kernels.Constant() + kernels.Linear(0) + kernels.Exponential(0),
    learn_noise=True,
)
HEADS = core.Likelihood(
    [
        likelihoods.Gaussian([0]),
        likelihoods.Gamma([1]),
        likelihoods.NegativeBinomial([2]),
        likelihoods.Hurdle(likelihoods.Beta([3]), (0.0, 1.0)),
        likelihoods.Ordinal([4], 4),
        likelihoods.Categorical([5], 3),
    ]
)
TERMS = core.Joint(HEADS, PRIOR).terms
TIME = np.array([0, 0.3, 1, -1, 0, 2.0])
SUBJECT = np.array([0, 0, 0, 1, 1, 1])


def simulate_mixed_values(rng, row_count):
    z = rng.normal(size=(6, row_count))
    levels = np.digitize(z[4], [-1, 0, 1]), np.digitize(z[5], [0, 1])
    fractions = (0.5 + z[3] / 3).clip(0, 1)
    return np.column_stack([z[0], np.exp(z[1]), rng.poisson(3 * np.exp(z[2])), fractions, *levels])


def initialize_params(model, marginals, factor_count, scale_feature_count):
    """Return the initial parameters, except the weights."""
    cell_counts = np.full(len(marginals.level), 200)
    summary = DataSummary(marginals, cell_counts, 1, scale_feature_count, factor_count)
    params, _ = log_density.init(model, summary, typical_time_step=1.0)
    del params["weights"]
    return params


@jax.jit
def differentiate_likelihood(marginals, params, block, terms, sites, sign):
    """Return the log likelihood, its by-products, and its gradients by `params` and `terms`."""
    gradient_fn = jax.value_and_grad(batched.compute_log_likelihood, (2, 4), has_aux=True)
    (value, sweep), gradient = gradient_fn(TERMS, marginals, params, block, terms, sites, sign)
    return value, sweep, gradient


def make_problem(seed):
    """Return two continuous columns with missing values, and random parameters."""
    rng = np.random.default_rng(seed)
    model = core.Joint(core.Likelihood([likelihoods.Gaussian([0]), likelihoods.Gamma([1])]), PRIOR)
    marginals = transforms.fit_transforms(model.supports, simulate_mixed_values(rng, 50)[:, :2])
    values = simulate_mixed_values(rng, 6)[:, :2]
    values[rng.random(values.shape) < 0.25] = np.nan
    params = jax.tree.map(
        lambda leaf: leaf + rng.normal(0, 0.4, leaf.shape),
        initialize_params(model, marginals, 3, 1),
    )
    params["min_noise_variance"] = np.float64(0.01)
    interval_bounds = transforms.compute_interval_bounds(model.supports, marginals, values).astype(
        float
    )
    block = batched.Block(TIME[None, :, None], SUBJECT[None], interval_bounds[None])
    terms = batched.PopulationTerms(*rng.normal(0, 0.3, (2, 1, 6, 2)))
    sites = posterior.Sites(*np.zeros((2, 1, 6, 2)))
    return marginals, params, block, terms, sites, values


def compute_reference_posterior(marginals, params, terms, values):
    knot_values = transforms.compute_knot_values(marginals, params["log_slopes"])
    mean, log_scale = (term[0] for term in terms)
    arguments = (
        params,
        TIME,
        SUBJECT,
        marginals.knots,
        knot_values,
        mean,
        log_scale,
        values,
    )
    return oracles.compute_copula_posterior(*arguments, params["min_noise_variance"])


@pytest.mark.usefixtures("float64")
@given(SEEDS)
def test_posterior_and_gradient_match_reference(seed):
    marginals, params, block, terms, sites, values = make_problem(seed)
    actual = batched.condition_latents(
        TERMS, marginals, params, block, terms, sites, 0 * terms.mean
    )
    _, mean, covariance = compute_reference_posterior(marginals, params, terms, values)
    np.testing.assert_allclose(actual[0].ravel(), mean, atol=1e-4)
    np.testing.assert_allclose(actual[1].ravel(), covariance.diagonal(), atol=1e-5)

    rng = np.random.default_rng(seed)
    point = params, terms
    *_, gradient = differentiate_likelihood(marginals, params, block, terms, sites, np.ones((1, 6)))
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)

    def compute_log_likelihood(step_size):
        shifted = jax.tree.map(lambda x, dx: x + step_size * dx, point, direction)
        return compute_reference_posterior(marginals, *shifted, values)[0]

    high = compute_log_likelihood(1e-5)
    low = compute_log_likelihood(-1e-5)
    slope = sum(jax.tree.leaves(jax.tree.map(lambda g, d: (g * d).sum(), gradient, direction)))
    assert slope == pytest.approx((high - low) / 2e-5, 1e-3, 1e-3)


@pytest.mark.usefixtures("float64")
def test_draws_have_the_dense_posterior_covariance():
    marginals, params, block, terms, sites, values = make_problem(1)
    # With unit vectors as noise, the scatter matrix of the draws equals their covariance.
    unit_noise = np.eye(30).reshape(30, 5, 6, 1)
    block, terms, sites = jax.tree.map(lambda x: x.repeat(30, 0), (block, terms, sites))
    prior_draws = batched.sample_prior(
        TERMS, None, params, block.covariates, block.subject, unit_noise
    )
    draws = batched.condition_latents(TERMS, marginals, params, block, terms, sites, prior_draws)[0]
    draws = draws.reshape(30, -1)
    _, mean, covariance = compute_reference_posterior(marginals, params, terms, values)
    np.testing.assert_allclose((draws - mean).T @ (draws - mean), covariance, atol=1e-4)


@pytest.mark.parametrize(
    ("low", "high"), [(0.5, np.inf), (-np.inf, -3), (-1, 0.2), (7, 8), (1, 1.01), (9, np.inf)]
)
def test_ep_site_matches_truncated_normal_moments(low, high):
    censoring_direction = 1.0 * np.isinf(high) - np.isinf(low)
    anchor = np.mean([bound for bound in (low, high) if np.isfinite(bound)])
    width = 0 if censoring_direction else high - low
    intervals = posterior.Intervals(*np.float32([anchor, width, censoring_direction]), np.True_)
    sites = posterior.Sites(0.0, 1.0)
    reference = stats.truncnorm(low, high)
    for _ in range(20):
        sites = posterior.update_sites(intervals, sites, 0.0, 1.0)
    posterior_mean = (anchor + sites.offset) / (1 + sites.variance)
    assert posterior_mean == pytest.approx(reference.mean(), abs=2e-3)
    assert sites.variance / (1 + sites.variance) == pytest.approx(reference.var(), abs=3e-3)
    log_probability = np.log(stats.norm.sf(low) - stats.norm.sf(high))
    assert posterior.compute_log_probability(intervals, 0.0, 1.0) == pytest.approx(
        log_probability, abs=1e-3
    )


@given(SEEDS, st.integers(3, 300))
def test_latent_inside_observation_interval_decodes_to_observed_value(seed, row_count):
    rng = np.random.default_rng(seed)
    model = core.Joint(HEADS, PRIOR)
    values = simulate_mixed_values(rng, row_count).astype(np.float32)
    marginals = transforms.fit_transforms(model.supports, values)
    knot_values = transforms.compute_knot_values(
        marginals, rng.normal(size=(7, transforms.KNOT_COUNT - 1))
    )
    interval_bounds = transforms.compute_interval_bounds(model.supports, marginals, values).astype(
        float
    )
    for column, support in enumerate(model.supports[:5]):
        knot_count = len(np.unique(marginals.knots[column]))
        low, high = interval_bounds[:, column].T
        interior_points = np.where(np.isinf(high), low + 0.1, low / 2 + high / 2)
        interior_points = np.where(np.isinf(low), high - 0.1, interior_points)
        z = transforms.interpolate_with_extrapolation(
            interior_points, np.arange(knot_count), knot_values[column, :knot_count]
        )
        decoded = transforms.decode_latents(
            support, marginals.knots[column], knot_values[column], z
        )
        np.testing.assert_allclose(decoded, values[:, column], 1e-4, 1e-4)
    level_indices = np.c_[interval_bounds[:, 5:, 1] > 0, np.ones(row_count, bool)].argmax(1)
    actual = transforms.get_level_order(marginals, model.spans[5])[level_indices]
    np.testing.assert_array_equal(actual, values[:, 5])


@pytest.mark.usefixtures("float64")
@given(SEEDS)
def test_log_prior_matches_its_stated_densities(seed):
    rng = np.random.default_rng(seed)
    model = core.Joint(HEADS, PRIOR)
    marginals = transforms.fit_transforms(model.supports, simulate_mixed_values(rng, 200))
    summary = DataSummary(marginals, np.full(7, 200), 3, 2, 4)
    initial, constants = log_density.init(model, summary, typical_time_step=1.0)

    def compute_reference(params):
        arguments = params, constants.prior_mean, constants.prior_std
        total = sum(
            leaf.sum() for leaf in jax.tree.leaves(jax.tree.map(stats.norm.logpdf, *arguments))
        )
        total += stats.t.logpdf(params["loadings"][:, 4:], 2, scale=0.04).sum()
        total += stats.norm.logpdf(params["scales"][:, 0].clip(max=0), scale=0.15 * 200**0.5).sum()
        kernel_params = params["kernels"]
        log_variances = [term["log_amplitude"] for term in kernel_params["subject"]]
        variances = np.exp([*log_variances, kernel_params["log_noise"]])[:, :7]
        total += np.log(variances[[0, -1]] / variances.sum(0)).sum()
        for latent, padded_knots in enumerate(marginals.knots):
            knots = np.unique(padded_knots).astype(float)
            midpoints = (knots[1:] + knots[:-1]) / 2
            log_slopes = params["log_slopes"][latent, : len(midpoints)]
            if knots[0] > 0:
                log_slopes = log_slopes + params["power"][latent] * np.log(midpoints)
            total += stats.t.logpdf(np.diff(log_slopes), 2, scale=0.15).sum()
        return total

    params = jax.tree.map(lambda leaf: leaf + rng.normal(0, 0.5, leaf.shape), initial)
    log_prior_fn = jax.jit(core.log_prior, static_argnums=0)
    actual = log_prior_fn(model, params, constants) - log_prior_fn(model, initial, constants)
    assert actual == pytest.approx(compute_reference(params) - compute_reference(initial), abs=2e-3)


@pytest.mark.usefixtures("float64")
@given(SEEDS)
def test_information_about_the_weights_matches_the_dense_hessian(seed):
    marginals, params, block, terms, sites, values = make_problem(seed)
    rng = np.random.default_rng(seed)
    features, roots = rng.normal(size=(1, 6, 3)), rng.normal(size=(2, 3, 3))
    _, sweep, _ = differentiate_likelihood(marginals, params, block, terms, sites, np.ones((1, 6)))
    empty_values = np.full_like(values, np.nan)
    _, _, covariance = compute_reference_posterior(marginals, params, terms, empty_values)
    observed_mask = ~np.isnan(values).ravel()
    design_matrix = np.einsum("ip,lm->ilmp", features[0], np.eye(2)).reshape(12, 6)[observed_mask]
    observed_covariance = covariance[np.ix_(observed_mask, observed_mask)]
    expected = design_matrix.T @ np.linalg.solve(observed_covariance, design_matrix)
    expected = expected.reshape(2, 3, 2, 3)

    actual_blocks = information.compute_latent_information(sweep.precision, features)
    np.testing.assert_allclose(actual_blocks, np.einsum("lplq->lpq", expected), atol=1e-6)
    precision = information.add_joint_precision(0, jax.tree.map(lambda x: x[None], sweep.precision))
    actual = information.compute_joint_information(precision, 1.0, features, roots, None)
    expected = np.einsum("lpa,lpmq,mqb->lamb", roots, expected, roots)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@given(SEEDS, st.integers(1, 120), st.integers(0, 60))
def test_conditioning_set_is_independent_of_unobserved_rows(seed, observed_count, unobserved_count):
    rng = np.random.default_rng(seed)
    observed_times = np.sort(rng.random(observed_count))
    query_times = rng.random(unobserved_count + 1)

    def find_conditioning_times(unobserved_times):
        time = np.sort(np.r_[observed_times, unobserved_times])
        observed_mask = np.isin(time, observed_times)
        rows, window, output_mask = windows.build_prediction_windows(
            np.zeros(len(time), int), observed_mask
        )
        np.testing.assert_array_equal(np.sort(rows[output_mask]), np.arange(len(time)))
        assert np.bincount(window).max() <= windows.WINDOW_SLOT_COUNT
        window_mask = window == window[output_mask & (time[rows] == unobserved_times[0])]
        return time[rows[window_mask & observed_mask[rows]]]

    actual = find_conditioning_times(query_times)
    expected = find_conditioning_times(query_times[:1])
    np.testing.assert_array_equal(actual, expected)


@given(st.integers(1, 200))
def test_windowed_likelihood_is_exact_for_markov_process(length):
    rng = np.random.default_rng(length)
    time = np.arange(length)
    y = rng.normal(size=length)
    covariance = 0.9 ** abs(time - time[:, None])
    rows, factor, sign = windows.build_likelihood_factors(np.zeros(length, int))
    assert np.bincount(factor).max() <= windows.WINDOW_SLOT_COUNT

    def compute_log_density(row_indices):
        distribution = stats.multivariate_normal(cov=covariance[np.ix_(row_indices, row_indices)])
        return distribution.logpdf(y[row_indices])

    actual = 0
    for factor_index, factor_sign in set(zip(factor, sign, strict=True)):
        window_rows = rows[(factor == factor_index) & (sign == factor_sign)]
        actual += factor_sign * compute_log_density(window_rows)
    assert actual == pytest.approx(compute_log_density(time))


@pytest.mark.usefixtures("float64")
def test_window_with_negative_sign_subtracts_its_value_and_gradient():
    marginals, params, block, terms, sites, _ = make_problem(2)

    def compute_gradient(block, sign):
        value, _, gradient = differentiate_likelihood(marginals, params, block, terms, sites, sign)
        return value, gradient[0]

    def compute_gradient_without(subject):
        interval_bounds = np.where(SUBJECT[:, None, None] == subject, np.nan, block.interval_bounds)
        return compute_gradient(block._replace(interval_bounds=interval_bounds), np.ones((1, 6)))

    first = compute_gradient_without(1)
    second = compute_gradient_without(0)
    combined = compute_gradient(block, 1.0 - 2 * SUBJECT[None])
    jax.tree.map(
        lambda x, a, b: np.testing.assert_allclose(x, a - b, atol=1e-7), combined, first, second
    )


@given(st.floats(-20, 20), st.floats(-4, 4), st.booleans())
def test_censored_latent_has_truncated_normal_quantiles(limit, score, is_left_censored):
    interval_bounds = np.array([-np.inf, limit] if is_left_censored else [limit, np.inf])
    expected = stats.truncnorm(*(interval_bounds - 1) / 2, 1, 2).ppf(stats.norm.cdf(score))
    assert censoring.compute_truncated_quantile(1.0, 2.0, interval_bounds, score) == pytest.approx(
        expected, abs=1e-6
    )


def test_nearly_tied_extremes_do_not_form_last_segment():
    """Its slope would be steep, and would confine every larger value to a narrow interval."""
    values = np.r_[np.random.default_rng(0).uniform(1, 5, 400), 6.80, 6.81][:, None]
    model = core.Joint(core.Likelihood([likelihoods.Gamma([0])]), PRIOR)
    marginals = transforms.fit_transforms(model.supports, values)
    assert np.diff(np.unique(marginals.knots))[-1] > 1
