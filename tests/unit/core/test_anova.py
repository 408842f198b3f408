"""The functional ANOVA, on a mean function whose decomposition is known."""

import numpy as np
import pytest

from hlvae_jax import core
from hlvae_jax.core import kernels
from hlvae_jax.core.predictive import anova

RNG = np.random.default_rng(0)
ROWS = np.c_[RNG.uniform(0, 2, 1024), RNG.permutation(np.arange(1024) % 2)]
TIME, ARM = kernels.Linear(0), kernels.Linear(1)


class ProductMean(anova.MeanFunction, anova.ColumnMean):
    """m = time × arm = 1/2 + (time − 1) / 2 + (arm − 1/2) + (time − 1)(arm − 1/2)."""

    max_rows = 1024
    draw_count = 1

    def __init__(self, population):
        self.prior = core.Prior(population)

    def compute_latent_mean(self, rows):
        return rows.prod(axis=1, keepdims=True)

    def sample_subject_terms(self, rng, rows, term_indices):
        return [], np.zeros((len(rows), 1))

    def compute_summaries(self, signal, noise):
        return [signal + noise]

    def select_column(self, column_index):
        return self

    def compute_band(self, draws, level):
        raise NotImplementedError

    def average_latent_mean(self, rows):
        return self.compute_latent_mean(rows).mean(axis=0, keepdims=True)

    def compute_prior_moments(self, rows):
        mean = self.compute_latent_mean(rows)[None]
        return mean, np.zeros_like(mean)

    def average_summaries(self, mean, std):
        return mean.mean(axis=1)


@pytest.mark.parametrize(
    ("population", "expected"),
    [
        (TIME + ARM + TIME * ARM, {(0,): 0.2, (1,): 0.6, (0, 1): 0.2}),
        (TIME + TIME * ARM, {(0,): 0.2, (0, 1): 0.8}),
    ],
    ids=["all main effects", "the interaction absorbs a main effect"],
)
def test_variance_fractions_are_the_analytic_ones(population, expected):
    fractions = anova.compute_variance_fractions(ProductMean(population), ROWS)
    actual = {group.columns: fraction.item() for group, fraction in fractions.items()}
    assert actual == pytest.approx(expected, abs=0.03)


def test_effects_are_the_centered_components():
    mean_function = ProductMean(TIME + ARM + TIME * ARM)
    times, arms = np.linspace(0, 2, 9), np.arange(2.0)
    main_effect = anova.compute_effect(mean_function, 0, ROWS, {0: times})
    np.testing.assert_allclose(main_effect.ravel(), (times - 1) / 2, atol=0.03)
    interaction = anova.compute_effect(mean_function, 0, ROWS, {0: times, 1: arms})
    expected = np.outer(times - 1, arms - 0.5).ravel()
    np.testing.assert_allclose(interaction.ravel(), expected, atol=0.03)


def test_interaction_is_centered_over_the_rows_on_a_coarse_grid():
    doses = np.random.default_rng(1).lognormal(size=len(ROWS))
    rows = np.c_[ROWS[:, 0], doses]
    times, dose_grid = np.linspace(0, 2, 9), np.quantile(doses, [0.1, 0.5, 0.9])
    mean_function = ProductMean(TIME + ARM + TIME * ARM)
    interaction = anova.compute_effect(mean_function, 0, rows, {0: times, 1: dose_grid})
    expected = np.outer(times - rows[:, 0].mean(), dose_grid - doses.mean()).ravel()
    np.testing.assert_allclose(interaction.ravel(), expected, atol=0.08)
