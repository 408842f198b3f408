"""ICDKGP's components against dense reference implementations, in float64."""

import pickle
from dataclasses import replace
from functools import partial
from itertools import product

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from scipy import special

from hlvae_jax import core
from hlvae_jax.core import icdkgp, sparse_gp
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.icdkgp.common import initialization, objective, subject_process
from hlvae_jax.core.icdkgp.common.conditioning import compute_upper_bound
from hlvae_jax.core.icdkgp.common.kmeans import fit_kmeans
from hlvae_jax.core.icdkgp.ensemble import correction, deep_kernel, gated_network, subject_clusters
from hlvae_jax.core.icdkgp.ensemble.model import EnsembleModel
from hlvae_jax.core.icdkgp.paper import inducing_clusters, networks
from hlvae_jax.core.icdkgp.paper.model import PaperModel
from tests import oracles

pytestmark = pytest.mark.usefixtures("float64")

PAPER = replace(icdkgp.PAPER, n_clusters=6)
DEFAULT = icdkgp.Form()
# The paper's networks, combined with the mixed model.
HYBRID = icdkgp.Form(n_clusters=6, members=0)
ROW_COUNT = 24

_jit = jit_with_fast_compile(static_argnums=0)


@_jit
def evaluate_batch(form, params, buffers, batch):
    return icdkgp.Model(form).evaluate_batch(params, buffers, batch)


def make_problem(form=PAPER, seed=0, **enabled_flags):
    """Return four subjects with six visits each, perturbed initial parameters, and buffers."""
    rng = np.random.default_rng(seed)
    subject = np.arange(ROW_COUNT) // 6
    covariates = np.c_[np.sort(rng.random((4, 6))).ravel(), 3 * rng.normal(size=(ROW_COUNT, 3))]
    data = core.dataset(covariates, rng.normal(size=(ROW_COUNT, 1)), subject)
    params, buffers = icdkgp.init(rng, form, data)
    params = jax.tree.map(lambda leaf: leaf + 0.2 * rng.normal(size=leaf.shape), params)
    if form.embedding:
        buffers["frozen"]["subjects"] = params["subjects"].copy()
    buffers["on"] |= enabled_flags
    return data, params, initialization.to_float_arrays(buffers)


def build_full_batch(data):
    return next(iter(core.Batches(data, None)))


def compute_noise_variance(params, form=PAPER):
    return np.exp(params["noise"]["log_variance"]) + form.noise_floor


def replace_centers(params, buffers, centers):
    weight_posterior = initialization.init_weight_posterior(len(centers))
    return params | {"centres": centers}, buffers | weight_posterior


@_jit
def compute_loss_terms(form, params, buffers, batch):
    """Return the loss terms and the new buffers. On a full `batch`, these hold the optimal q."""
    loss_terms, updated_buffers = icdkgp.loss(params, buffers, None, batch, form=form)
    return {name: term * batch.n_rows for name, term in loss_terms.items()}, updated_buffers


def compute_elbo(params, buffers, data, form=PAPER):
    loss_terms = compute_loss_terms(form, params, buffers, build_full_batch(data))[0]
    return -loss_terms["misfit"] - loss_terms["kl"]


def compute_posterior(params, buffers, data, form=PAPER):
    """Return the latent mean, low-rank covariance and residual variance at the optimal q."""
    updated_buffers = compute_loss_terms(form, params, buffers, build_full_batch(data))[1]
    outputs = evaluate_batch(form, params, buffers, build_full_batch(data))[0]
    features = np.reshape(outputs.features, (ROW_COUNT, -1))
    covariance = features @ np.linalg.solve(updated_buffers["q"]["precision"], features.T)
    mean = outputs.mean.ravel() + features @ updated_buffers["weights"]
    return mean, covariance, outputs.residual_variance.ravel()


def compute_reference_points(params, data):
    return oracles.compute_latent_points(params, data.covariates, data.subject)


@given(st.integers(0, 2**16))
def test_kernel_matches_reference(seed):
    data, params, _ = make_problem(seed=seed)
    points = networks.compute_latent_points(PAPER, params, data.covariates, data.subject)
    np.testing.assert_allclose(points, compute_reference_points(params, data), atol=1e-10)
    gram = np.asarray(PAPER.kernel.matrix(params["kernel"], points, points))
    expected = oracles.compute_deep_kernel(params["kernel"], np.array(points), np.array(points))
    np.testing.assert_allclose(gram, expected)
    np.testing.assert_allclose(gram, gram.T)
    assert np.linalg.eigvalsh(gram).min() > -1e-10
    encoder_variance, subject_variance = (
        np.exp(term["log_amplitude"]) for term in params["kernel"]
    )
    np.testing.assert_allclose(np.diag(gram), encoder_variance + subject_variance)
    subject_gram = gram - core.kernels.Radial(0, 10).matrix(params["kernel"][:1], points, points)
    np.testing.assert_allclose(subject_gram[:6, :6], subject_variance)


def test_center_at_every_row_gives_exact_gp():
    data, params, buffers = make_problem(mean=1)
    points = compute_reference_points(params, data)
    params, buffers = replace_centers(params, buffers, points)
    mean = evaluate_batch(PAPER, params, buffers, build_full_batch(data))[0].mean.ravel()
    gram = oracles.compute_deep_kernel(params["kernel"], points, points)
    residual = data.values[:, 0] - mean
    noise_variance = compute_noise_variance(params)
    evidence = oracles.compute_log_evidence(residual, gram + noise_variance * np.eye(ROW_COUNT))
    np.testing.assert_allclose(compute_elbo(params, buffers, data), evidence, atol=1e-6)
    observed_mask = np.ones(ROW_COUNT, bool)
    shift, covariance = oracles.condition_gp(gram, noise_variance, residual, observed_mask)
    moments = compute_posterior(params, buffers, data)
    for actual, expected in zip(moments, (mean + shift, covariance, 0), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("mapped", [0, 1])
def test_elbo_with_few_centers_equals_titsias_bound(mapped):
    data, params, buffers = make_problem(clusters=mapped)
    points = compute_reference_points(params, data)
    centers = params["centres"]
    y = data.values[:, 0]
    if mapped:
        similarity = oracles.compute_deep_kernel(params["kernel"], points, centers)
        points = special.softmax(similarity / PAPER.temperature, axis=1) @ centers
    noise_variance = compute_noise_variance(params)
    bound = oracles.compute_titsias_bound(params["kernel"], points, centers, y, noise_variance)
    np.testing.assert_allclose(compute_elbo(params, buffers, data), bound, atol=1e-6)
    gram = oracles.compute_deep_kernel(params["kernel"], points, points)
    assert bound < oracles.compute_log_evidence(y, gram + noise_variance * np.eye(ROW_COUNT))


def test_without_mapping_or_penalties_stage_3_has_the_loss_of_stage_1():
    form = replace(PAPER, mapping=False, penalties=(0, 0, 0))
    data, params, stage_1_buffers = make_problem(form)
    _, _, stage_3_buffers = make_problem(form, clusters=1)
    stage_1_terms, _ = compute_loss_terms(form, params, stage_1_buffers, build_full_batch(data))
    stage_3_terms, _ = compute_loss_terms(form, params, stage_3_buffers, build_full_batch(data))
    np.testing.assert_allclose(sum(stage_1_terms.values()), sum(stage_3_terms.values()), rtol=1e-12)


@_jit
def compute_negative_elbo(form, params, buffers, batch, mean, root):
    root = jax.numpy.tril(root)
    kl = ((root**2).sum() + mean @ mean - len(mean)) / 2 - jax.numpy.log(root.diagonal()).sum()
    arguments = form, params, buffers, batch
    q = sparse_gp.Moments(mean, None, kl, root)
    return objective.compute_expected_misfit(*arguments, *evaluate_batch(*arguments), q) + kl


def test_optimal_q_is_stationary_and_minibatch_losses_average_to_full_loss():
    data, params, buffers = make_problem()
    updated_buffers = compute_loss_terms(PAPER, params, buffers, build_full_batch(data))[1]
    root = np.linalg.cholesky(np.linalg.inv(updated_buffers["q"]["precision"]))
    q = updated_buffers["weights"], root
    loss_fn = partial(compute_negative_elbo, PAPER, params, buffers)
    for gradient in jax.grad(loss_fn, (1, 2))(build_full_batch(data), *q):
        np.testing.assert_allclose(gradient, 0, atol=1e-8)
    batch_losses = [loss_fn(batch, *q) for batch in core.Batches(data, 12)]
    assert len(batch_losses) == 2
    expected = -compute_elbo(params, buffers, data)
    np.testing.assert_allclose(np.mean(batch_losses), expected, atol=1e-8)


@pytest.mark.parametrize("form", [PAPER, HYBRID], ids=["paper", "beside"])
def test_gradients_match_finite_differences(form):
    data, params, buffers = make_problem(form, gp=1, mean=1, clusters=1, jumps=0)

    def compute_loss(params):
        return sum(compute_loss_terms(form, params, buffers, build_full_batch(data))[0].values())

    gradient = jit_with_fast_compile()(jax.grad(compute_loss))(params)
    rng = np.random.default_rng(0)
    for name, group in params.items():
        flat_params, unravel_fn = ravel_pytree(group)
        step = 1e-6 * rng.normal(size=flat_params.shape)
        low = compute_loss(params | {name: unravel_fn(flat_params - step)})
        high = compute_loss(params | {name: unravel_fn(flat_params + step)})
        expected = ravel_pytree(gradient[name])[0] @ step
        np.testing.assert_allclose((high - low) / 2, expected, rtol=1e-5, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("kind", ["kernel", "log_kernel"])
def test_temperature_interpolates_between_nearest_center_and_mean_center(kind):
    data, params, _ = make_problem()
    centers = params["centres"]
    points = compute_reference_points(params, data)
    similarity = oracles.compute_deep_kernel(params["kernel"], points, centers)

    def compute_scores(temperature):
        form = replace(PAPER, scores=kind, temperature=temperature)
        return inducing_clusters.compute_scores(form, similarity)

    hard_scores = compute_scores(1e-9)
    soft_scores = compute_scores(0.5)
    uniform_scores = compute_scores(1e9)
    np.testing.assert_allclose(soft_scores.sum(1), 1)
    np.testing.assert_allclose(hard_scores @ centers, centers[similarity.argmax(1)], atol=1e-6)
    expected = np.tile(centers.mean(0), (ROW_COUNT, 1))
    np.testing.assert_allclose(uniform_scores @ centers, expected, atol=1e-6)


def test_posterior_is_invariant_to_order_of_centers_and_subjects():
    data, params, buffers = make_problem(clusters=1)
    reversed_params = params | {
        "centres": params["centres"][::-1],
        "subjects": params["subjects"][::-1],
    }
    relabeled_data = core.dataset(data.covariates, data.values, 3 - data.subject)
    reversed_mean = compute_posterior(reversed_params, buffers, relabeled_data)[0]
    mean = reversed_mean.reshape(4, 6)[::-1].ravel()
    np.testing.assert_allclose(mean, compute_posterior(params, buffers, data)[0], atol=1e-8)


def test_penalties_match_closed_form_and_decrease_along_negative_gradient():
    form = replace(HYBRID, scores="kernel")
    row_mask = np.array([True, True, False])
    centers = np.outer([0.0, 1, 3], np.eye(10)[0])
    points = np.outer([0.2, 2.1, 50], np.eye(10)[0])

    @jax.jit
    def compute_penalties(centers, points):
        params = {"centres": centers, "kernel": form.kernel.init()}
        return inducing_clusters.compute_penalties(form, params, points, row_mask)

    max_score = special.softmax(np.exp(-(np.array([2.1, 1.1, 0.9]) ** 2) / 2) / 0.5).max()
    expected = np.exp(-1) + np.exp(-4), -max_score, (0.2**2 + 0.9**2) / 0.02
    np.testing.assert_allclose(compute_penalties(centers, points), expected)
    jacobians = jax.jacobian(compute_penalties, (0, 1))(centers, points)
    updated = [
        (centers - 1e-3 * center_gradient, points - 1e-3 * point_gradient)
        for center_gradient, point_gradient in zip(*jacobians, strict=True)
    ]
    assert all(compute_penalties(*updated[index])[index] < expected[index] for index in range(3))
    assert updated[0][0][1, 0] - updated[0][0][0, 0] > 1  # The two closest centers separate.
    assert updated[2][1][0, 0] < 0.2  # A point moves toward its center.
    assert compute_penalties(100 * centers, points)[0] < 1e-12


def test_kmeans_recovers_true_centers_and_returns_no_duplicates():
    rng = np.random.default_rng(0)
    true_centers = 10.0 * np.eye(3)
    centers, fractions = fit_kmeans(rng, true_centers.repeat(50, 0) + rng.normal(size=(150, 3)), 3)
    np.testing.assert_allclose(centers[centers.argmax(0)], true_centers, atol=0.5)
    np.testing.assert_allclose(fractions, 1 / 3)
    assert fit_kmeans(rng, true_centers.repeat(4, 0), 10)[0].shape == (3, 3)


@given(st.integers(0, 2**16))
def test_ensemble_matches_reference_members_on_clipped_inputs(seed):
    rng = np.random.default_rng(seed)
    params = gated_network.init(rng, 3, 4, 5, 2)
    params = jax.tree.map(lambda leaf: leaf + rng.normal(size=leaf.shape), params)
    inputs = rng.normal(size=(7, 4))
    limits = np.outer([-1, 1], np.ones(4))
    outputs = jax.jit(gated_network.apply_members)(params, limits, inputs)
    for member_index, actual in enumerate(outputs):
        member = jax.tree.map(lambda leaf, index=member_index: leaf[index], params)
        expected = oracles.apply_gated_network(member, inputs.clip(-1, 1))
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize(("cluster_count", "is_per_subject"), [(1, True), (3, True), (3, False)])
def test_cluster_count_is_recovered_and_binary_covariate_adds_no_cluster(
    cluster_count, is_per_subject
):
    rng = np.random.default_rng(0)
    subject = np.arange(800) // 8
    unit_indices = subject if is_per_subject else np.arange(800)
    true_cluster = rng.integers(cluster_count, size=800)[unit_indices]
    covariates = np.c_[np.arange(800) % 8, subject % 2, rng.normal(size=(800, 2))]
    fitted_values = 8 * true_cluster + rng.normal(size=100)[subject] + rng.normal(0, 0.3, 800)
    data = core.dataset(covariates, fitted_values[:, None], subject)
    clusters = subject_clusters.fit_clusters(rng, data, fitted_values, np.ones(4), 10)
    probabilities = subject_clusters.compute_probabilities(clusters, data, fitted_values)
    assert (probabilities.argmax(1) == true_cluster).mean() > 0.99


@pytest.mark.parametrize("seed", range(4))
def test_skewed_covariates_make_no_clusters(seed):
    rng = np.random.default_rng(seed)
    subject = np.arange(1600) // 4
    skewed = rng.lognormal(0, [0.5, 1, 1.5], (400, 3))[subject] * rng.lognormal(0, 0.2, (1600, 3))
    fitted_values = skewed[:, 0] + rng.normal(size=400)[subject]
    data = core.dataset(np.c_[np.arange(1600) % 4, skewed], fitted_values[:, None], subject)
    clusters = subject_clusters.fit_clusters(rng, data, fitted_values, np.ones(4), 10)
    assert len(clusters["intercepts"]) == 1


@pytest.mark.parametrize("slope", [-0.3, 0, 0.3])
def test_upper_bound_of_mean_extrapolates_only_positive_trend(slope):
    rng = np.random.default_rng(0)
    subject, time = np.divmod(np.arange(400), 10)
    y = 3 * rng.normal(size=40)[subject] + slope * time
    data = core.dataset(time[:, None], y[:, None], subject)
    query_batch = core.as_batch(core.dataset([[5.0], [19.0]], [[np.nan], [np.nan]]))
    actual = compute_upper_bound(icdkgp.init(rng, DEFAULT, data)[1], query_batch).ravel()
    np.testing.assert_allclose(actual, y.max() + np.array([0, 10 * max(slope, 0)]), atol=0.4)


def test_fixed_mean_only_shifts_outcome_and_is_constant_with_one_state():
    data, params, buffers = make_problem(mean=1)
    _, _, zero_mean_buffers = make_problem()
    outputs = evaluate_batch(PAPER, params, buffers, build_full_batch(data))[0]
    mean = np.reshape(outputs.mean, (ROW_COUNT, 1))
    assert mean.std() > 1e-3
    shifted_data = replace(data, values=data.values - mean)
    actual = compute_elbo(params, buffers, data)
    expected = compute_elbo(params, zero_mean_buffers, shifted_data)
    np.testing.assert_allclose(actual, expected)
    single_state_params = params["mean"] | {"states": params["mean"]["states"][:1]}
    points = compute_reference_points(params, data)
    assert np.ptp(networks.compute_state_space_mean(single_state_params, points)) < 1e-12


def build_prediction_state(form, params, buffers, data):
    updated_buffers = compute_loss_terms(form, params, buffers, build_full_batch(data))[1]
    root = np.linalg.cholesky(np.linalg.inv(updated_buffers["q"]["precision"]))
    mixture_weights = np.full(4, 0.25)
    paths = subject_process.build_path_offsets(bool(buffers["on"]["jumps"]))
    prediction_buffers = {"root": root, "embedding_weights": mixture_weights, "paths": paths}
    return core.TrainState(params, updated_buffers | prediction_buffers, ())


def test_new_subject_is_mixture_of_training_subjects():
    data, params, buffers = make_problem(seed=1)
    params["subjects"] = 3 * params["subjects"]
    params["noise"]["log_variance"] = np.array(-4.0)
    data = replace(data, values=data.values / 10 + data.subject[:, None])
    params, buffers = replace_centers(params, buffers, compute_reference_points(params, data))
    model = icdkgp.Model(PAPER)
    state = build_prediction_state(PAPER, params, buffers, data)
    mean, covariance, residual_variance = compute_posterior(params, buffers, data)
    unobserved_data = replace(data, values=np.full((ROW_COUNT, 1), np.nan))
    latents = core.infer_latents(model, state, unobserved_data)
    true_components = np.arange(ROW_COUNT), data.subject
    np.testing.assert_allclose(np.exp(latents.log_weight), 0.25)
    np.testing.assert_allclose(latents.mean[true_components], mean, atol=1e-8)
    variance = np.diag(covariance) + residual_variance + compute_noise_variance(params)
    np.testing.assert_allclose(latents.variance[true_components], variance, atol=1e-8)
    assert (core.infer_latents(model, state, data).log_weight.argmax(1) == data.subject).all()

    replicated_data = core.dataset(
        np.tile(data.covariates[:1], (4000, 1)), np.full((4000, 1), np.nan), range(4000)
    )
    draws = core.sample(jax.random.key(0), model, state, replicated_data)
    prediction = core.predict(model, state, latents)[0, 0]
    np.testing.assert_allclose(prediction, latents.mean[0].mean())
    np.testing.assert_allclose(draws.mean(), prediction, atol=0.2)  # All rows use one draw of w.
    expected = latents.variance[0].mean() + latents.mean[0].var()
    np.testing.assert_allclose(draws.var(), expected, rtol=0.2)


@pytest.mark.parametrize("visit_count", [6, 40], ids=["dense", "state space"])
def test_subject_process_without_jumps_matches_dense_gp(visit_count):
    data, params, buffers = make_problem(DEFAULT, jumps=0)
    state = build_prediction_state(DEFAULT, params, buffers, data)
    noise_variance = compute_noise_variance(params, DEFAULT)
    rng = np.random.default_rng(0)
    time = np.sort(rng.random(visit_count))
    y = rng.normal(size=visit_count)
    observed_mask = np.arange(visit_count) % 3 > 0
    covariates = np.c_[time, rng.normal(size=(visit_count, 3))]
    subject_data = core.dataset(covariates, np.where(observed_mask, y, np.nan)[:, None])
    outputs, visits = evaluate_batch(DEFAULT, params, state.buffers, build_full_batch(subject_data))
    features = np.asarray(outputs.features[0])
    rate = subject_process.compute_jump_rate(params, buffers)
    residual = y - features @ state.buffers["weights"]
    process_covariance = oracles.compute_subject_process_covariance(
        params["subject_process"], time, np.asarray(rate) * time
    )
    noisy_covariance = process_covariance + noise_variance * np.eye(visit_count)
    observed_covariance = noisy_covariance[observed_mask][:, observed_mask]
    innovations = subject_process.compute_innovations(
        DEFAULT, params, buffers, visits, residual[None, :, None]
    )
    actual = innovations.log_density.sum()
    expected = oracles.compute_log_evidence(residual[observed_mask], observed_covariance)
    np.testing.assert_allclose(actual, expected)
    whitened = deep_kernel._whiten_batch(
        icdkgp.Model(DEFAULT), params, state.buffers, build_full_batch(subject_data)
    )
    matrix = whitened[0][0][:, observed_mask]
    np.testing.assert_allclose(matrix.T @ matrix, np.linalg.inv(observed_covariance), atol=1e-6)

    latents = core.infer_latents(icdkgp.Model(DEFAULT), state, subject_data)
    shift, covariance = oracles.condition_gp(
        process_covariance, noise_variance, residual, observed_mask
    )
    feature_shift, _ = oracles.condition_gp(
        process_covariance, noise_variance, features, observed_mask
    )
    residual_features = features - feature_shift
    variance = np.diag(covariance) + ((residual_features @ state.buffers["root"]) ** 2).sum(1)
    actual = latents.mean[~observed_mask, 0]
    expected = (y - residual + shift)[~observed_mask]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    actual = latents.variance[~observed_mask, 0]
    expected = variance[~observed_mask] + noise_variance
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_jump_filter_matches_sum_over_all_paths():
    _, params, buffers = make_problem(DEFAULT)
    for term, variance in zip(params["subject_process"]["terms"], (1, 1e-3, 1e-3, 1), strict=True):
        term["log_amplitude"] = np.log(variance)
    time = np.arange(8) * float(buffers["typical_time_step"])
    y = np.array([0, 0.02, 0, 1.5, 1.48, 1.5, 0.4, 0.4])
    jump_probability = -np.expm1(-subject_process.compute_jump_rate(params, buffers) * time[1])
    paths = np.pad(list(product((0, 1), repeat=7)), ((0, 0), (1, 0))).cumsum(1)
    covariance_fn = partial(
        oracles.compute_subject_process_covariance, params["subject_process"], time
    )
    covariances = [covariance_fn(path) + 1.01e-3 * np.eye(8) for path in paths]
    log_likelihoods = np.array([oracles.compute_log_evidence(y, matrix) for matrix in covariances])
    jump_counts = paths[:, -1]
    log_priors = jump_counts * np.log(jump_probability)
    log_priors += (7 - jump_counts) * np.log1p(-jump_probability)
    log_joint = log_likelihoods + log_priors
    ones = np.ones((1, 8))
    visits = subject_process.Visits(0 * ones, time[None], ones > 0, ones / 1000)
    arguments = DEFAULT, params, buffers, visits
    innovations = subject_process.compute_innovations(*arguments, y[None, :, None])
    log_density = innovations.log_density.sum()
    np.testing.assert_allclose(log_density, special.logsumexp(log_joint), atol=0.1)
    mean_jump_counts = _jit(subject_process.compute_expected_jumps)(*arguments, y[None])[0]
    np.testing.assert_allclose(mean_jump_counts, special.softmax(log_joint) @ paths, atol=0.02)


def test_masked_copies_include_interpolation_and_forecast_targets():
    data, params, buffers = make_problem(DEFAULT, jumps=0)
    model = icdkgp.Model(DEFAULT)
    state = build_prediction_state(DEFAULT, params, buffers, data)
    rng = np.random.default_rng(0)
    predictions = correction.predict_masked_copies(rng, model, state, data, np.zeros(ROW_COUNT))
    has_next = predictions.context[:, 5] > 0
    assert 0.25 < has_next.mean() < 0.75
    assert np.isfinite(predictions.context).all()


def test_intervals_cover_rows_drawn_from_the_model():
    data, params, buffers = make_problem(DEFAULT)
    params["subject_process"]["rate"] = np.array(0.0)
    params["noise"]["log_variance"] = np.array(-5.0)
    params["subject_process"]["terms"][3]["log_amplitude"] = np.array(0.0)
    state = build_prediction_state(DEFAULT, params, buffers, data)
    rng = np.random.default_rng(0)
    state.buffers.update(weights=0 * state.buffers["weights"], root=0 * state.buffers["root"])
    # A time step of zero gives duplicate visits.
    time_steps = np.r_[0, rng.integers(0, 3, 7)] * float(buffers["typical_time_step"])
    time = time_steps.cumsum()
    jump_rate = float(subject_process.compute_jump_rate(params, buffers))
    y = np.empty((2500, 8))
    for row in y:
        jump_count = rng.poisson(jump_rate * time_steps).cumsum()
        covariance = oracles.compute_subject_process_covariance(
            params["subject_process"], time, jump_count
        )
        root = np.linalg.cholesky(covariance + compute_noise_variance(params, DEFAULT) * np.eye(8))
        row[:] = root @ rng.normal(size=8)
    subject = np.arange(y.size) // 8
    subject[-8:] += np.arange(8)  # Add subjects with a single visit.
    held_out_mask = rng.permutation(y.size) < 5000
    y = y.ravel()
    covariates = np.pad(np.tile(time, 2500)[:, None], ((0, 0), (0, 3)))
    input_data = core.dataset(covariates, np.where(held_out_mask, np.nan, y)[:, None], subject)
    latents = core.infer_latents(icdkgp.Model(DEFAULT), state, input_data)
    assert (latents.variance > 0).all()
    latents = latents.take(held_out_mask)
    cdf_values = special.ndtr(
        (y[held_out_mask, None] - latents.mean) / np.sqrt(latents.variance)
    ).mean(1)
    assert 0.93 < np.mean(abs(cdf_values - 0.5) < 0.475) < 0.97


@pytest.mark.parametrize(
    ("form", "expected_class"),
    [(DEFAULT, EnsembleModel), (PAPER, PaperModel), (HYBRID, PaperModel)],
)
def test_form_selects_model_class(form, expected_class):
    model = icdkgp.Model(form=form)
    assert type(model) is expected_class
    assert isinstance(model, icdkgp.Model)
    assert pickle.loads(pickle.dumps(model)) == model


def test_fit_rejects_zero_members_with_upgrade_step():
    data, _, _ = make_problem(HYBRID)
    with pytest.raises(ValueError, match=r"members=0.*more accurate.*form='paper'"):
        icdkgp.fit(jax.random.key(0), HYBRID, data)
