"""The images, splits and metrics that are common to the two MNIST studies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from hlvae_jax import core
from hlvae_jax.core import metrics

SIDE = 36
LEVEL_COUNT = 5
VARIANTS = ("D1", "D2", "D3", "D4", "D5")

_PADDING = 4  # pixels on each side of a 28 × 28 digit
_MAX_INTENSITY = 255
_INTENSITIES_PER_LEVEL = 50
# For each quadrant, the index of the first variant in which it is categorical (Fig. 2).
_QUADRANT_VARIANT_INDICES = np.array([[4, 1], [2, 3]])


class Task(NamedTuple):
    """The input data of a model (`given`), and a mask of the cells to score (`scored`)."""

    given: core.Dataset
    scored: np.ndarray


@dataclass(frozen=True, eq=False)
class DigitStudy:
    """The splits of a study. Each row is an image of 36 × 36 pixels, some of them masked.

    Attributes
    ----------
    truth
        The values of `test` with nothing masked.
    unseen
        A mask of the held-out rows: those of `test` that are not in `train`. They are scored.
    categorical
        A mask of the categorical pixels, which hold levels 0 to 4. The others lie in [0, 1].

    Examples
    --------
    >>> study = datasets.temporal_mnist(*datasets.bundled_mnist(), rows=(20, 2, 2))
    >>> sorted(study.score(study.impute, study.baseline))
    ['categorical_error', 'pooled_rmse', 'rmse']
    """

    train: core.Dataset
    validation: core.Dataset
    test: core.Dataset
    truth: np.ndarray
    unseen: np.ndarray
    categorical: np.ndarray

    @property
    def impute(self) -> Task:
        """The task of imputing the masked pixels of the held-out images."""
        return Task(self.test, self.unseen[:, None] & np.isnan(self.test.values))

    @property
    def future(self) -> Task:
        """The task of forecasting every pixel of the held-out images, whose inputs are all NaN."""
        target_mask = np.broadcast_to(self.unseen[:, None], self.truth.shape)
        input_values = np.where(target_mask, np.nan, self.test.values)
        return Task(replace(self.test, values=input_values), target_mask)

    @property
    def baseline(self) -> np.ndarray:
        """The baseline prediction: each pixel's training mean, or its mode if it is categorical."""
        train_values = self.train.values
        level_counts = [(train_values == level).sum(0) for level in range(LEVEL_COUNT)]
        mode = np.argmax(level_counts, axis=0)
        prediction = np.where(self.categorical, mode, np.nanmean(train_values, 0))
        return np.broadcast_to(prediction, self.truth.shape)

    def score(
        self, task: Task, guess: np.ndarray, log_density: np.ndarray | None = None
    ) -> dict[str, float]:
        """Return the "categorical_error", "rmse" (Eq. 16) and "pooled_rmse" of predictions `guess`.

        With `log_density`, also return "categorical_nll" and "real_nll". A metric is omitted if the
        study has no pixels of its kind.
        """
        kinds = np.where(self.categorical, "categorical", "real")
        scores = metrics.by_kind(
            kinds, self.truth, guess, task.scored, log_density, normalise=False
        )
        if "real_error" in scores:
            scores["rmse"] = scores.pop("real_error")
            real_target_mask = task.scored & ~self.categorical
            scores["pooled_rmse"] = metrics.pooled_rmse(self.truth, guess, real_target_mask)
        return scores

    def sheet(self, strips: Sequence[np.ndarray]) -> np.ndarray:
        """Tile `strips`, each of shape (images, pixels), into one image with values in [0, 1]."""
        intensities = np.where(self.categorical, np.divide(strips, LEVEL_COUNT - 1), strips)
        tiles = intensities.reshape(len(strips), -1, SIDE, SIDE).swapaxes(1, 2)
        return tiles.reshape(len(strips) * SIDE, -1)


def build_categorical_mask(variant: str) -> np.ndarray:
    """Return a mask of the categorical pixels: none in "D1", and one more quadrant per variant."""
    if variant not in VARIANTS:
        raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, not {variant!r}.")
    quadrant_mask = VARIANTS.index(variant) >= _QUADRANT_VARIANT_INDICES
    return np.kron(quadrant_mask, np.ones((SIDE // 2, SIDE // 2), bool)).ravel()


def sample_images(
    rng: np.random.Generator, images: np.ndarray, labels: np.ndarray, digit: int, count: int
) -> np.ndarray:
    """Sample `count` `images` of `digit` without replacement, and pad them to 36 × 36."""
    candidates = images[labels == digit]
    if len(candidates) < count:
        raise ValueError(
            f"The study needs {count} images of the digit {digit}, but there are "
            f"{len(candidates)}. Use fewer subjects or more MNIST files."
        )
    sampled_images = rng.permutation(candidates)[:count]
    pad_widths = (0, 0), (_PADDING, _PADDING), (_PADDING, _PADDING)
    return np.pad(sampled_images, pad_widths).astype(float)


def transform_image(image: np.ndarray, degrees: float, shift: float) -> np.ndarray:
    """Rotate `image` counterclockwise about its center, and then shift it down and to the right.

    The result is flattened and has the dtype uint8.
    """
    cos, sin = special.cosdg(degrees), special.sindg(degrees)
    inverse_rotation = np.array([[cos, sin], [-sin, cos]])
    center = np.full(2, (SIDE - 1) / 2)
    offset = center - inverse_rotation @ (center + shift)
    transformed = ndimage.affine_transform(image, inverse_rotation, offset)
    return transformed.round().clip(0, _MAX_INTENSITY).astype(np.uint8).ravel()


def simulate_observations(
    rng: np.random.Generator,
    pixels: np.ndarray,
    categorical_mask: np.ndarray,
    missing_fraction: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Encode uint8 `pixels` as levels or as values in [0, 1].

    Return the complete values, and a copy in which `missing_fraction` of them are NaN.
    """
    truth = np.where(
        categorical_mask,
        np.minimum(pixels // _INTENSITIES_PER_LEVEL, LEVEL_COUNT - 1),
        pixels / np.float32(_MAX_INTENSITY),
    )
    missing_mask = rng.random(truth.shape, np.float32) < missing_fraction
    return truth, np.where(missing_mask, np.nan, truth)
