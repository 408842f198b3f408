"""Small random problems that several test files share."""

from dataclasses import replace

import jax
import numpy as np

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods, networks

TIME, SEX, SICK, ONSET = range(4)
TIME_KERNEL = kernels.SquaredExponential(TIME)
POPULATION_KERNEL = (
    TIME_KERNEL
    + kernels.Categorical(SEX) * TIME_KERNEL
    + kernels.Binary(SICK) * kernels.SquaredExponential(ONSET)
)
PRIOR = core.Prior(POPULATION_KERNEL, kernels.Constant() + TIME_KERNEL, learn_noise=True)
SIMPLE_PRIOR = core.Prior(TIME_KERNEL, kernels.Constant())
POPULATION_ONLY_PRIOR = core.Prior(POPULATION_KERNEL, learn_noise=True)
LIKELIHOOD = core.Likelihood(
    [
        likelihoods.Gaussian([0, 6]),
        likelihoods.LogNormal([1], variance="network"),
        likelihoods.Beta([2]),
        likelihoods.Poisson([3]),
        likelihoods.Categorical([4, 7], [3, 2]),
        likelihoods.Ordinal([5], 4),
    ]
)


def sample_covariates(rng, visit_counts):
    """Return covariates and subject indices in shuffled row order. ONSET is NaN where SICK is 0."""
    subject = rng.permutation(np.repeat(np.arange(len(visit_counts)), visit_counts))
    sex, sick = rng.integers(2, size=(2, len(visit_counts)))[:, subject]
    time = rng.uniform(0, 6, len(subject))
    return np.column_stack([time, sex, sick, np.where(sick, time - 3, np.nan)]), subject


def perturb_params(rng, params, scale=0.3):
    return jax.tree.map(lambda leaf: leaf + scale * rng.standard_normal(np.shape(leaf)), params)


def describe_kernel(kernel, params):
    """Return one latent's kernel as the (amplitude, factors) pairs that the oracles take."""
    terms = []
    for term, term_params in zip(kernel.terms, params, strict=True):
        factors = []
        for factor, factor_params in zip(term, term_params["factors"], strict=True):
            lengthscale = np.exp(factor_params.get("log_lengthscale", 0))
            factors.append((type(factor).__name__, factor.column, lengthscale))
        amplitude = float(np.exp(term_params["log_amplitude"]))
        terms.append((amplitude, factors))
    return terms


def describe_prior(prior, params, latent):
    latent_params = jax.tree.map(lambda leaf: np.asarray(leaf)[latent], params)
    return {
        "population": describe_kernel(prior.population, latent_params["population"]),
        "subject": describe_kernel(prior.subject, latent_params["subject"]),
        "noise": np.exp(latent_params["log_noise"]),
    }


def simulate_mixed_data(rng, visit_counts, missing_fraction=0.2):
    """Return a dataset for LIKELIHOOD and its complete values: a random intercept plus a trend."""
    x, subject = sample_covariates(rng, visit_counts)
    signal = rng.normal(size=len(visit_counts))[subject] + np.sin(x[:, TIME])
    noisy = signal[:, None] + 0.2 * rng.normal(size=(len(x), 8))
    values = noisy.copy()
    values[:, 1] = np.exp(noisy[:, 1] / 2)
    values[:, 2] = 1 / (1 + np.exp(-noisy[:, 2]))
    values[:, 3] = rng.poisson(np.exp(1 + signal / 2))
    values[:, 4] = np.digitize(noisy[:, 4], [-0.5, 0.5])
    values[:, 5] = np.digitize(noisy[:, 5], [-1, 0, 1])
    values[:, 7] = noisy[:, 7] > 0
    masked = np.where(rng.random(values.shape) < missing_fraction, np.nan, values)
    return core.dataset(x, masked, subject), values


def make_gaussian_model(inference, prior=SIMPLE_PRIOR):
    """Return an all-Gaussian model of the mixed dataset, which compiles faster than LIKELIHOOD."""
    gaussian = core.Likelihood([likelihoods.Gaussian(range(8))])
    return replace(make_mixed_model(inference, prior), likelihood=gaussian)


def make_mixed_model(inference, prior=PRIOR):
    encoder = networks.MLPEncoder(2, (16,))
    decoder = networks.MLPDecoder(8, (16,))
    return core.Model(LIKELIHOOD, prior, encoder, decoder, inference)
