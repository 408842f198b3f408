"""K-means on the host, with restarts."""

import warnings

import numpy as np
from jaxtyping import Float

_RESTART_COUNT = 10
_MAX_POINTS = 2048


def fit_kmeans(
    rng: np.random.Generator, points: Float[np.ndarray, "rows d"], max_clusters: int
) -> tuple[Float[np.ndarray, "m d"], Float[np.ndarray, " m"]]:
    """Return the best centers of several k-means++ runs, and the fraction of points at each.

    If there are at most `max_clusters` distinct points, they are the centers.
    """
    from scipy.cluster import vq  # slow to import

    points = points[rng.permutation(len(points))[:_MAX_POINTS]].astype(float)

    def compute_inertia(centers: np.ndarray) -> float:
        _, distances = vq.vq(points, centers)
        return (distances**2).sum()

    centers = np.unique(points, axis=0)
    if len(centers) > max_clusters:
        with warnings.catch_warnings(action="ignore"):  # an empty cluster retains its center
            candidates = [
                vq.kmeans2(points, max_clusters, minit="++", seed=rng)[0]
                for _ in range(_RESTART_COUNT)
            ]
        centers = min(candidates, key=compute_inertia)
    labels, _ = vq.vq(points, centers)
    return centers, np.bincount(labels, minlength=len(centers)) / len(points)
