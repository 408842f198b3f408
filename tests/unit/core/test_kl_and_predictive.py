"""The exact KL, Eq. 6 and section 4.1 against dense reference implementations."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlvae_jax import core
from hlvae_jax.core import sparse_gp
from hlvae_jax.core.vae.paper.predictive import predict_from_training_rows
from tests import oracles, studies

pytestmark = pytest.mark.usefixtures("float64")

LATENT_COUNT = 2
VISIT_COUNTS = (1, 5, 2, 3, 4)
PRIORS = {
    "longitudinal": studies.PRIOR,
    "temporal": studies.POPULATION_ONLY_PRIOR,
    "subjects only": core.Prior(subject=studies.TIME_KERNEL),
}
kl_bound = jax.jit(core.kl_bound, static_argnums=0)
exact_kl = jax.jit(core.exact_kl, static_argnums=0)
exact_predictive = jax.jit(core.exact_predictive, static_argnums=0)
sparse_predictive = jax.jit(core.sparse_predictive, static_argnums=0)
parametrize_priors = pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)


@dataclass
class Problem:
    prior: core.Prior
    params: dict
    points: np.ndarray
    posterior: sparse_gp.InducingPosterior
    data: core.Dataset  # Its values are the encoder's means.
    variance: np.ndarray

    def get_rows(self):
        return self.data.covariates, self.data.subject

    def build_batches(self, rows=None):
        return core.Batches(self.data, rows, by_subject=bool(self.prior.subject.terms))

    def get_sparse_arguments(self, batch):
        return self.prior, self.params, self.points, self.posterior, batch.covariates, batch.subject

    def compute_bounds(self, rows=None):
        batches = self.build_batches(rows)
        return [
            kl_bound(
                *self.get_sparse_arguments(batch),
                batch.values,
                self.variance[index.clip(0)],
                batch.weight,
            )
            for index, batch in zip(batches.list_row_indices(), batches, strict=True)
        ]

    def compute_exact_kl(self):
        return exact_kl(self.prior, self.params, *self.get_rows(), self.data.values, self.variance)

    def with_optimal_posterior(self):
        return replace(self, posterior=self.compute_bounds()[0][1])

    def compute_sparse_predictive(self, observed_mask):
        (index,) = self.build_batches().list_row_indices()
        (batch,) = self.build_batches()
        row_mask = index != core.PADDING
        encoded = (
            observed_mask[index.clip(0)] & row_mask,
            batch.values,
            self.variance[index.clip(0)],
        )
        moments = np.asarray(sparse_predictive(*self.get_sparse_arguments(batch), *encoded))
        return moments[:, row_mask][:, np.argsort(index[row_mask])]

    def compute_reference(self, reference_fn, *observed_mask, inducing=False):
        """Return `reference_fn` for each latent, stacked along the last axis."""
        inducing_arrays = (self.points, *self.posterior) if inducing else ()
        results = []
        for latent in range(LATENT_COUNT):
            result = reference_fn(
                studies.describe_prior(self.prior, self.params, latent),
                *(array[latent] for array in inducing_arrays),
                *self.get_rows(),
                *observed_mask,
                self.data.values[:, latent],
                self.variance[:, latent],
            )
            results.append(result)
        return np.stack(results, axis=-1)


def make_problem(prior=studies.PRIOR, seed=0, visit_counts=VISIT_COUNTS):
    rng = np.random.default_rng(seed)
    covariates, subject = studies.sample_covariates(rng, visit_counts)
    points = np.stack([studies.sample_covariates(rng, [1] * 6)[0] for _ in range(LATENT_COUNT)])
    root = rng.normal(size=(LATENT_COUNT, 6, 6))
    posterior = sparse_gp.InducingPosterior(root @ root.mT + np.eye(6), root[:, 0])
    data = core.dataset(covariates, rng.normal(size=(len(covariates), LATENT_COUNT)), subject)
    variance = rng.uniform(0.05, 2, data.values.shape)
    params = studies.perturb_params(rng, prior.init(LATENT_COUNT))
    return Problem(prior, params, points, posterior, data, variance)


def make_bound_tight(case):
    """Return `case` with inducing points at the data, variances near 0 and the optimal q(u)."""
    points = np.stack([case.data.covariates] * LATENT_COUNT)
    posterior = sparse_gp.standard_posterior(LATENT_COUNT, len(case.data))
    limit_case = replace(case, points=points, posterior=posterior, variance=case.variance * 1e-9)
    return limit_case.with_optimal_posterior()


@parametrize_priors
def test_exact_kl_matches_reference(prior):
    case = make_problem(prior)
    expected = case.compute_reference(oracles.compute_exact_kl).sum()
    np.testing.assert_allclose(case.compute_exact_kl(), expected, rtol=1e-10)


def test_exact_kl_ignores_padding():
    case = make_problem()
    arrays = *case.get_rows(), case.data.values, case.variance
    pad_values = np.inf, core.PADDING, np.nan, -1
    padded = [
        np.concatenate([array, np.full_like(array[:2], pad_value)])
        for array, pad_value in zip(arrays, pad_values, strict=True)
    ]
    np.testing.assert_allclose(exact_kl(case.prior, case.params, *padded), case.compute_exact_kl())


@parametrize_priors
def test_bound_matches_eq_6_term_by_term(prior):
    case = make_problem(prior)
    expected = case.compute_reference(oracles.compute_kl_bound, inducing=True).sum()
    np.testing.assert_allclose(case.compute_bounds()[0][0], expected, rtol=1e-9)


@given(st.integers(0, 10**6), st.sampled_from(list(PRIORS.values())))
def test_bound_is_never_below_the_exact_kl(seed, prior):
    case = make_problem(prior, seed)
    exact_value = case.compute_reference(oracles.compute_exact_kl).sum()
    bound = case.compute_bounds()[0][0]
    optimal_bound = case.with_optimal_posterior().compute_bounds()[0][0]
    assert bound >= optimal_bound >= exact_value - 1e-9


@parametrize_priors
def test_bound_equals_exact_kl_in_the_limit(prior):
    case = make_bound_tight(make_problem(prior))
    actual = case.compute_bounds()[0][0]
    expected = case.compute_reference(oracles.compute_exact_kl).sum()
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@parametrize_priors
def test_minibatch_estimates_average_to_the_full_bound_and_target(prior):
    case = make_problem(prior, visit_counts=(*VISIT_COUNTS, 40))
    estimates = case.compute_bounds(rows=6)
    assert len(estimates) > 2
    average = jax.tree.map(lambda *parts: np.mean(parts, axis=0), *estimates)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), average, case.compute_bounds()[0]
    )


def test_the_natural_gradient_target_is_a_stationary_point():
    case = make_problem().with_optimal_posterior()
    grads = jax.grad(lambda q: replace(case, posterior=q).compute_bounds()[0][0])(case.posterior)
    assert max(abs(leaf).max() for leaf in grads) < 1e-9


def test_chunking_latents_preserves_bound_and_gradient(monkeypatch):
    case = make_problem()
    (index,) = case.build_batches().list_row_indices()
    (batch,) = case.build_batches()

    def compute_bound_and_gradient():
        def compute_bound(params):
            arguments = case.get_sparse_arguments(batch)[2:]
            variance = case.variance[index.clip(0)]
            return core.kl_bound(case.prior, params, *arguments, batch.values, variance)[0]

        return jax.jit(jax.value_and_grad(compute_bound))(case.params)

    expected = compute_bound_and_gradient()
    monkeypatch.setattr("hlvae_jax.core.vae.paper.kl._MAX_CHUNK_ENTRIES", 1)
    jax.tree.map(np.testing.assert_allclose, compute_bound_and_gradient(), expected)


@parametrize_priors
def test_predictives_match_references_for_observed_and_new_subjects(prior):
    case = make_problem(prior)
    observed_mask = (case.data.subject != 3) & (case.data.covariates[:, studies.TIME] < 4)
    expected = case.compute_reference(oracles.compute_exact_predictive, observed_mask)
    encoded = np.where(observed_mask[:, None], case.data.values, np.nan), case.variance
    actual = exact_predictive(prior, case.params, *case.get_rows(), observed_mask, *encoded)
    np.testing.assert_allclose(actual, expected, atol=1e-10)
    expected = case.compute_reference(
        oracles.compute_sparse_predictive, observed_mask, inducing=True
    )
    np.testing.assert_allclose(case.compute_sparse_predictive(observed_mask), expected, atol=1e-8)


def test_sparse_predictive_equals_exact_predictive_in_the_limit():
    case = make_bound_tight(make_problem())
    observed_mask = np.ones(len(case.data), bool)
    expected = case.compute_reference(oracles.compute_exact_predictive, observed_mask)
    np.testing.assert_allclose(case.compute_sparse_predictive(observed_mask), expected, atol=1e-6)


def test_stored_encodings_give_exact_predictive_for_training_subjects():
    case = make_problem()
    observed_mask = (case.data.subject != 3) & (case.data.covariates[:, studies.TIME] < 4)
    stored_encodings = {
        "covariates": case.data.covariates,
        "subject": np.where(observed_mask, case.data.subject, core.PADDING),
        "mean": case.data.values,
        "variance": case.variance * 0,
    }
    case = replace(case, variance=stored_encodings["variance"])
    rows = (
        array[None] for array in (*case.get_rows(), observed_mask, case.data.values, case.variance)
    )
    predict_fn = jax.jit(predict_from_training_rows, static_argnums=0)
    actual = predict_fn(case.prior, case.params, stored_encodings, *rows)
    expected = case.compute_reference(oracles.compute_exact_predictive, observed_mask)
    np.testing.assert_allclose(np.asarray(actual)[:, 0], expected, atol=1e-10)


def test_wrong_latent_count_is_rejected():
    case = make_problem()
    with pytest.raises(AssertionError, match="per row and latent"):
        core.exact_kl(
            case.prior, case.params, *case.get_rows(), case.data.values[:, :1], case.variance
        )


def test_inducing_points_cover_rare_levels_and_are_not_data_rows():
    covariates, _ = studies.sample_covariates(np.random.default_rng(0), [4] * 100)
    covariates[0, studies.SEX] = 2
    covariates = np.column_stack([covariates, np.arange(len(covariates))])
    points = sparse_gp.place_inducing_points(studies.POPULATION_KERNEL, covariates, 20)
    assert set(points[:, studies.SEX]) == {0, 1, 2}
    assert np.isfinite(points).all()
    assert not np.isin(points[:, studies.TIME], covariates[:, studies.TIME]).any()
    assert not points[:, -1].any()
