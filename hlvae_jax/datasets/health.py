"""Health MNIST (section 5.1 and Appendix C.2): digits that shift with age and rotate in disease."""

import numpy as np
from scipy import special

from hlvae_jax import core
from hlvae_jax.core import kernels
from hlvae_jax.datasets import digits
from hlvae_jax.datasets.digit_models import build_digit_model
from hlvae_jax.datasets.digits import SIDE, DigitStudy

VISITS = 20
KNOWN_VISITS = 5  # the first visits of a test subject, which are in the training data
AGE, SEX, DISEASE, DISEASE_AGE, LOCATION = range(5)  # the covariates' column indices

_DIGIT_BY_SEX = (3, 6)
_ONSET_AGE = 9.0
_AGES_PER_PIXEL = 10  # of shift
_MAX_DISEASE_DEGREES = 45
_HEALTHY_DEGREES = 5
_DEGREES_STD = 2
_INITIAL_LENGTHSCALE = 2.5


def health_mnist(
    images: np.ndarray,
    labels: np.ndarray,
    variant: str = "D4",
    *,
    subjects: tuple[int, int, int] = (1000, 200, 100),
    missing: float = 0.25,
    seed: int = 0,
) -> DigitStudy:
    """Simulate Health MNIST. Each subject is a different image of a 3 or a 6, observed at 20 ages.

    Covariates are age, sex, disease, disease age and location. The first five visits of the test
    subjects are also in the training data.

    Parameters
    ----------
    images, labels
        The digits, from `bundled_mnist` or `read_mnist`.
    variant
        From "D1", in which all pixels are real, to "D5", in which all are categorical.
    subjects
        The numbers of subjects for training, validation and testing.
    missing, seed
        The fraction of masked pixels, and the random seed.

    Returns
    -------
    A `DigitStudy`.

    Examples
    --------
    >>> datasets.health_mnist(*datasets.bundled_mnist(), subjects=(2, 1, 1)).train.values.shape
    (45, 1296)
    """
    categorical_mask = digits.build_categorical_mask(variant)
    rng = np.random.default_rng(seed)
    subject_count = sum(subjects)
    sex = np.arange(subject_count) % 2
    subject_images = np.empty((subject_count, SIDE, SIDE))
    for sex_index, digit in enumerate(_DIGIT_BY_SEX):
        sex_mask = sex == sex_index
        image_count = int(sex_mask.sum())
        subject_images[sex_mask] = digits.sample_images(rng, images, labels, digit, image_count)

    subject, age = np.divmod(np.arange(subject_count * VISITS), VISITS)
    has_disease, location = rng.integers(2, size=(2, subject_count))[:, subject]
    disease_age = np.where(has_disease, age - _ONSET_AGE, np.nan)
    mean_degrees = np.where(
        has_disease, _MAX_DISEASE_DEGREES * special.expit(disease_age), _HEALTHY_DEGREES
    )
    degrees = rng.normal(0, _DEGREES_STD, len(age)) + mean_degrees
    shift = age / _AGES_PER_PIXEL
    pixels = np.stack(
        [
            digits.transform_image(subject_images[subject[row]], degrees[row], shift[row])
            for row in range(len(subject))
        ]
    )
    truth, values = digits.simulate_observations(rng, pixels, categorical_mask, missing)
    covariates = np.column_stack([age, sex[subject], has_disease, disease_age, location])
    data = core.dataset(covariates.astype(np.float32), values, subject)

    split_indices = np.repeat(range(3), subjects)[subject]
    validation_mask = split_indices == 1
    test_mask = split_indices == 2
    future_mask = age >= KNOWN_VISITS
    train_mask = (split_indices == 0) | (test_mask & ~future_mask)
    return DigitStudy(
        train=data[train_mask],
        validation=data[validation_mask],
        test=data[test_mask],
        truth=truth[test_mask],
        unseen=future_mask[test_mask],
        categorical=categorical_mask,
    )


def health_mnist_model(categorical: np.ndarray, inference: str = "structured") -> core.Model:
    """Return the model for Health MNIST, with the paper's prior.

    Parameters
    ----------
    categorical
        The mask of the categorical pixels: `DigitStudy.categorical`.
    inference
        "structured", or "minibatch" for the paper's method.

    Returns
    -------
    A `core.Model`.

    Examples
    --------
    >>> datasets.health_mnist_model(np.zeros(36 * 36, bool), "minibatch").likelihood.n_columns
    1296
    """
    age = kernels.SquaredExponential(AGE, _INITIAL_LENGTHSCALE)
    disease_age = kernels.SquaredExponential(DISEASE_AGE, _INITIAL_LENGTHSCALE)
    prior = core.Prior(
        population=age + kernels.Categorical(SEX) * age + kernels.Binary(DISEASE) * disease_age,
        subject=kernels.Constant() + age,
    )
    return build_digit_model(prior, categorical, inference)
