"""The Box-Cox transform of a column."""

from typing import NamedTuple

import numpy as np

from hlvae_jax.core.backend.namespaces import AnyArray, get_namespace

_TINY = 1e-30


class BoxCox(NamedTuple):
    """u = (y − origin)^power / power; log(y − origin) at power 0; and y itself at power 1.

    If `exact`, u is normal around the subject's trajectory, and no further transform is learned.
    Above `linear_tail_start`, u continues linearly, so that a wide prediction has a plausible mean.
    If `marginal` names a family in `normal_scores.py`, the copula model's transform is fixed at
    that family's normal scores.
    """

    power: float = 1.0
    origin: float = 0.0
    exact: bool = False
    linear_tail_start: float = np.inf
    marginal: str | None = None

    def forward(self, y: AnyArray) -> AnyArray:
        """Return the transformed values u of `y`."""
        if self.power == 1:
            return y
        xp = get_namespace(y)
        clipped = xp.minimum(y, self.linear_tail_start)
        shifted = xp.maximum(clipped - self.origin, _TINY)
        transformed = shifted**self.power / self.power if self.power else xp.log(shifted)
        return transformed + xp.maximum(y - self.linear_tail_start, 0) / self._tail_slope

    def inverse(self, u: AnyArray) -> AnyArray:
        """Return the values y whose transform is `u`."""
        if self.power == 1:
            return u
        xp = get_namespace(u)
        transformed_tail_start = self.forward(np.array(self._finite_tail_start))
        clipped = xp.minimum(u, transformed_tail_start)
        if self.power:
            shifted = xp.maximum(self.power * clipped, 0) ** (1 / self.power)
        else:
            shifted = xp.exp(clipped)
        # In reverse mode, u − clipped would cancel the derivative of `shifted` in rounding errors.
        excess = xp.maximum(u - transformed_tail_start, 0)
        return self.origin + shifted + excess * self._tail_slope

    def compute_log_jacobian(self, y: AnyArray) -> AnyArray:
        """Return the log Jacobian, log du/dy, at `y`."""
        xp = get_namespace(y)
        shifted = xp.maximum(xp.minimum(y, self.linear_tail_start) - self.origin, _TINY)
        return (self.power - 1) * xp.log(shifted)

    @property
    def _finite_tail_start(self) -> float:
        return min(self.linear_tail_start, 1 / _TINY)

    @property
    def _tail_slope(self) -> float:
        """dy/du in the linear tail."""
        return float(max(self._finite_tail_start - self.origin, _TINY) ** (1 - self.power))
