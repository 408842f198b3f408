"""The support of a head's distribution: the values that have a probability or a density."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from hlvae_jax.core.marginals.box_cox import BoxCox

# The integers 1 to 99, then all numbers with two significant digits from 1e-7 to 1e9.
_MAGNITUDES = np.r_[1:100, np.outer(10.0 ** np.arange(-6, 10), np.arange(10, 100) / 100).ravel()]
COMMON_VALUES = np.r_[_MAGNITUDES, -_MAGNITUDES]
# The probes are sorted, and are exactly representable in both float32 and float64.
_PROBES = np.unique(np.r_[0, COMMON_VALUES].astype(np.float32)).astype(float)
_MAX_HALF_INTEGER = 2**22  # Up to this magnitude, float32 represents half-integers exactly.
_REFINEMENT_COUNT = 4  # Each divides the uncertainty of a bound by the number of probes.


class Support(NamedTuple):
    """The support of one column. `core.Joint` restricts its draws to it.

    Parameters
    ----------
    low, high
        The lower and upper bounds.
    atoms
        The locations of the point masses. For integers, these are the finite bounds.
    is_integer
        Whether all values are integers.
    unordered
        The number of levels, if the values are the indices of unordered levels; otherwise 0.
    scale
        The Box-Cox scale on which the copula model learns the column's transform.

    Examples
    --------
    >>> likelihoods.Poisson([0]).get_support(0) == likelihoods.Support.from_integers(0, np.inf)
    True
    """

    low: float = -np.inf
    high: float = np.inf
    atoms: tuple[float, ...] = ()
    is_integer: bool = False
    unordered: int = 0
    scale: BoxCox = BoxCox()

    @classmethod
    def from_integers(cls, low: float, high: float) -> Self:
        """Return the support of the integers from `low` to `high`, inclusive."""
        bounds = float(low), float(high)
        return cls(*bounds, atoms=tuple(filter(np.isfinite, bounds)), is_integer=True)


def infer_support(is_supported: Callable[[np.ndarray], np.ndarray]) -> Support:
    """Return the narrowest interval, of numbers or of integers, that has all supported probes.

    Each finite bound is refined by repeated grid search between two adjacent probes.
    """
    indices = np.flatnonzero(is_supported(_PROBES))
    if not len(indices):
        raise ValueError("The head supports no common value. Override its `get_support`.")
    # All probes of magnitude 10 or more are integers, so also test the half-integers next to them.
    half_integer_mask = is_supported(_PROBES + 0.5) & (abs(_PROBES) < _MAX_HALF_INTEGER)
    is_integer = not (_PROBES[indices] % 1).any() and not half_integer_mask[indices].any()

    def find_bound(index: int, direction: int) -> float:
        if not 0 <= index + direction < len(_PROBES):
            return direction * np.inf
        inside, outside = _PROBES[[index, index + direction]]
        for _ in range(_REFINEMENT_COUNT):
            grid = np.linspace(inside, outside, len(_PROBES))
            grid = grid.round() if is_integer else grid
            last_index = np.flatnonzero(is_supported(grid))[-1]
            inside, outside = grid.take([last_index, last_index + 1], mode="clip")
        return float(inside)

    low, high = find_bound(indices[0], -1), find_bound(indices[-1], 1)
    return Support.from_integers(low, high) if is_integer else Support(low, high)
