"""Temporal MNIST (Appendix C.1): one 3, whose rotation, shift and intensity follow time.

The paper gives the three curves only as a figure, so their formulas here are not the paper's.
"""

import numpy as np

from hlvae_jax import core
from hlvae_jax.core import kernels
from hlvae_jax.datasets import digits
from hlvae_jax.datasets.digit_models import build_digit_model
from hlvae_jax.datasets.digits import DigitStudy

TIME, ROTATION, SHIFT, INTENSITY = range(4)  # the covariates' column indices

# Each is close to the standard deviation of its covariate.
_INITIAL_LENGTHSCALES = {TIME: 3.0, ROTATION: 30.0, SHIFT: 1.3, INTENSITY: 0.12}


def temporal_mnist(
    images: np.ndarray,
    labels: np.ndarray,
    variant: str = "D4",
    *,
    rows: tuple[int, int, int] = (4000, 400, 400),
    missing: float = 0.25,
    seed: int = 0,
) -> DigitStudy:
    """Simulate Temporal MNIST: one series of one digit.

    Covariates are time (0 to 10), rotation in degrees, shift in pixels and intensity. Each of the
    last three is a smooth curve in time plus noise.

    Parameters
    ----------
    images, labels, variant, missing, seed
        As for `health_mnist`.
    rows
        The numbers of rows for training, validation and testing. The split is random.

    Returns
    -------
    A `DigitStudy`.

    Examples
    --------
    >>> len(datasets.temporal_mnist(*datasets.bundled_mnist(), rows=(8, 2, 2)).train)
    8
    """
    categorical_mask = digits.build_categorical_mask(variant)
    rng = np.random.default_rng(seed)
    (image,) = digits.sample_images(rng, images, labels, digit=3, count=1)
    row_count = sum(rows)
    time = np.sort(rng.uniform(0, 10, row_count))
    rotation_noise, shift_noise, intensity_noise = rng.normal(size=(3, row_count))
    degrees = 40 * np.sin(0.9 * time) + 8 * rotation_noise
    shift = 0.4 * (time - 5) + 0.5 * shift_noise
    intensity = np.clip(0.75 + 0.15 * np.cos(0.5 * time) + 0.05 * intensity_noise, 0.3, 1)
    pixels = np.stack(
        [
            digits.transform_image(intensity[row] * image, degrees[row], shift[row])
            for row in range(row_count)
        ]
    )
    truth, values = digits.simulate_observations(rng, pixels, categorical_mask, missing)
    covariates = np.array([time, degrees, shift, intensity], np.float32).T
    data = core.dataset(covariates, values)

    split_indices = rng.permutation(np.repeat(range(3), rows))
    test_mask = split_indices == 2
    return DigitStudy(
        train=data[split_indices == 0],
        validation=data[split_indices == 1],
        test=data[test_mask],
        truth=truth[test_mask],
        unseen=np.ones(test_mask.sum(), bool),
        categorical=categorical_mask,
    )


def temporal_mnist_model(categorical: np.ndarray, inference: str = "structured") -> core.Model:
    """Return the model for Temporal MNIST, with one squared exponential term per covariate.

    Parameters
    ----------
    categorical, inference
        As for `health_mnist_model`.

    Returns
    -------
    A `core.Model`.

    Examples
    --------
    >>> len(datasets.temporal_mnist_model(np.zeros(36 * 36, bool)).prior.population.terms)
    4
    """
    terms = tuple(
        (kernels.SquaredExponential(column_index, lengthscale),)
        for column_index, lengthscale in _INITIAL_LENGTHSCALES.items()
    )
    return build_digit_model(core.Prior(kernels.Sum(terms)), categorical, inference)
