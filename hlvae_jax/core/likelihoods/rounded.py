"""A head that treats level indices as real numbers, as L-VAE does."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hlvae_jax.core.backend.random import NoiseSource
from hlvae_jax.core.likelihoods.base import HeadOutputs, OutcomeArray
from hlvae_jax.core.likelihoods.continuous import Gaussian
from hlvae_jax.core.likelihoods.support import Support


@dataclass(frozen=True)
class Rounded(Gaussian):
    """y ~ N(μ, σ²) as in `Gaussian`, with predictions and draws rounded to 0, ..., `levels` − 1.

    With `unit_interval`, the levels are the midpoints of equal subintervals of [0, 1]. `log_prob`
    is a log density, so it is not comparable with the log probability of a discrete head.

    Examples
    --------
    >>> likelihoods.Rounded([0], levels=5).point(jnp.array([[2.4], [7.0]])).tolist()
    [[2.0], [4.0]]
    """

    levels: Sequence[int] = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = np.broadcast_to(self.levels, len(self.columns))
        object.__setattr__(self, "levels", tuple(levels.tolist()))

    def get_support(self, index: int) -> Support:
        return Support.from_integers(0, self.levels[index] - 1)

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        if not self.unit_interval:
            return super().init(values)
        levels = np.array(self.levels, float)
        outputs, params = super().init((values + 0.5) / levels)
        return outputs, params | {"centre": np.full_like(levels, -0.5), "unit": levels}

    def point(self, expectation: Array) -> OutcomeArray:
        return jnp.clip(jnp.round(expectation), 0, np.subtract(self.levels, 1))

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        return self.point(super().sample_from_noise(noise, params, outputs))
