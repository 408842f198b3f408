"""The means of a copula column over a population, against a dense float64 quadrature."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.copula.predictive import quadrature
from hlvae_jax.core.copula.predictive.quadrature import Quadrature
from hlvae_jax.core.likelihoods import Support
from hlvae_jax.core.marginals.box_cox import BoxCox

# For each kind of column, its support and its values at standard normal z.
COLUMNS = {
    "skewed": (Support(), lambda z: z + z**3 / 10),
    "lognormal": (Support(low=0, scale=BoxCox(0, exact=True)), np.exp),
    "count": (Support.from_integers(0, np.inf), lambda z: np.floor(2 * np.exp(z))),
    "fraction": (Support(0, 1, atoms=(0, 1)), lambda z: (0.5 + z / 3).clip(0, 1)),
    "binary": (Support.from_integers(0, 1), lambda z: 1.0 * (z > 1)),
    "ordinal": (Support.from_integers(0, 3), lambda z: 1.0 * np.digitize(z, [-1, 0, 2])),
    "unordered": (Support(unordered=3), lambda z: 1.0 * np.digitize(z, [0, 1])),
}
DRAW_COUNT, ROW_COUNT = 8, 100
SUBJECT_COUNT = 100_000  # sets the spread of the draws, and so the tolerance


def compute_dense_means(support, fitted, log_slopes, mean, std, weights):
    """Return each draw's summaries, and their standard deviation among subjects."""
    if support.unordered:
        probabilities = transforms.compute_level_probabilities(fitted, special.ndtr(-mean / std))
        return weights @ probabilities, 0.4
    knot_values = transforms.compute_knot_values(fitted, log_slopes)[:, 0]
    edges = np.linspace(-8, 8, 2**17 + 1)
    means = []
    for draw in range(DRAW_COUNT):
        coarse_edges = edges[::64]
        densities = np.exp(-(((coarse_edges - mean[draw]) / std[draw]) ** 2) / 2) / std[draw]
        masses = np.interp(edges, coarse_edges, weights @ densities)
        masses /= masses.sum()
        values = transforms.decode_latents(support, fitted.knots[0], knot_values[draw], edges)
        means.append([values @ masses])
    return np.array(means), np.sqrt((values - means[-1][0]) ** 2 @ masses)


@pytest.mark.parametrize("kind", COLUMNS)
@settings(max_examples=4)
@given(seed=st.integers(0, 10**6), explained_fraction=st.sampled_from([0.1, 0.5, 0.9]))
def test_errors_are_small_against_the_standard_error_of_a_large_study(
    kind, seed, explained_fraction
):
    rng = np.random.default_rng(seed)
    support, values_fn = COLUMNS[kind]
    fitted = transforms.fit_transforms([support], values_fn(rng.normal(size=(2000, 1))))
    latent_count = len(fitted.level)

    def sample_draws(center, scale=1):
        return center + scale * rng.normal(size=(DRAW_COUNT, *center.shape)) / SUBJECT_COUNT**0.5

    log_slopes = sample_draws(rng.normal(0, 0.1, fitted.widths.shape), scale=5)
    features = np.c_[np.ones(ROW_COUNT), rng.normal(size=(ROW_COUNT, 2))]
    slope = np.sqrt(explained_fraction / 2)
    mean = features @ sample_draws(rng.choice([-slope, slope], (3, latent_count)))
    log_scale = features @ sample_draws(rng.normal(0, 0.1, (3, latent_count)))
    std = np.exp(log_scale) * np.sqrt(1 - explained_fraction)
    weights = rng.dirichlet(np.full(ROW_COUNT, 5))

    expected, subject_std = compute_dense_means(support, fitted, log_slopes, mean, std, weights)
    # The limits give no clusters, and the fewest that a state with many draws has.
    for limit in (np.inf, 0):
        with patch.multiple(quadrature, _MAX_EVALUATIONS=limit, _CLUSTER_EVALUATIONS=0):
            actual = Quadrature(support, fitted, log_slopes).average_draws(mean, std, weights)
        assert abs(actual - expected).max() < 0.1 * subject_std / SUBJECT_COUNT**0.5
        assert ((actual - expected).std(0) < 0.03 * expected.std(0)).all()


def test_only_an_exact_identity_transform_is_linear():
    values = np.random.default_rng(0).normal(3, 0.5, (200, 1))
    log_slopes = np.zeros((2, 1, transforms.KNOT_COUNT - 1))
    linear_support = Support(scale=BoxCox(exact=True))
    for support in (Support(), COLUMNS["lognormal"][0], linear_support._replace(low=0)):
        fitted = transforms.fit_transforms([support], values)
        assert not Quadrature(support, fitted, log_slopes).is_linear

    fitted = transforms.fit_transforms([linear_support], values)
    linear = Quadrature(linear_support, fitted, log_slopes)
    mean = np.array([[[-4.0], [1.0]], [[0.5], [2.0]]])
    expected = linear.average_draws(mean, np.ones_like(mean), np.array([0.5, 0.5]))
    assert linear.is_linear
    np.testing.assert_allclose(linear.decode_mean(mean.mean(1)), expected, atol=1e-4)
