"""Simulators and loaders for the examples, benchmarks and tests."""

from hlvae_jax.datasets.cohort import Cohort, clinical_cohort
from hlvae_jax.datasets.correlated import correlated_study
from hlvae_jax.datasets.digit_models import fit_digits, predict_digits
from hlvae_jax.datasets.digits import DigitStudy
from hlvae_jax.datasets.health import health_mnist, health_mnist_model
from hlvae_jax.datasets.mnist import bundled_mnist, read_mnist
from hlvae_jax.datasets.temporal import temporal_mnist, temporal_mnist_model

__all__ = [
    "Cohort",
    "DigitStudy",
    "bundled_mnist",
    "clinical_cohort",
    "correlated_study",
    "fit_digits",
    "health_mnist",
    "health_mnist_model",
    "predict_digits",
    "read_mnist",
    "temporal_mnist",
    "temporal_mnist_model",
]
