"""The default model's clusters: a Gaussian mixture over the features that the model found relevant.

A subject is described by the level and the slope of its predicted outcome, and by its means of the
most relevant covariates. If the subjects form no clusters, single rows are clustered instead.
"""

from itertools import combinations
from operator import attrgetter
from typing import NamedTuple, TypedDict

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.icdkgp.common.kmeans import fit_kmeans

_MAX_INPUTS = 12
_MAX_POINTS = 2048
_EM_ITERATIONS = 30
_MIN_CLUSTER_SIZE = 5
_MIN_VARIANCE = 1e-6
_MAX_EXTRA_CLUSTERS = 2  # the search stops once it is this far beyond the best cluster count


class Clusters(TypedDict):
    """A point p has the cluster probabilities softmax(p @ slopes + intercepts)."""

    inputs: Int[np.ndarray, " selected"]  # the indices of the covariates in p
    of_subjects: np.ndarray  # whether a point is a subject, and not a row
    slopes: Float[np.ndarray, "features clusters"]
    intercepts: Float[np.ndarray, " clusters"]


class _Mixture(NamedTuple):
    criterion: float  # the integrated completed likelihood; higher is better
    slopes: np.ndarray
    intercepts: np.ndarray


def fit_clusters(
    rng: np.random.Generator,
    data: Dataset,
    predictions: np.ndarray,
    relevance: np.ndarray,
    max_clusters: int,
) -> Clusters:
    """Find up to `max_clusters`, from the rows' `predictions` and the inputs' `relevance`."""
    input_indices = 1 + np.argsort(-relevance[1:])[:_MAX_INPUTS]  # time enters through the slope
    for by_subject in True, False:
        points, _ = _build_points(data, predictions, input_indices, by_subject=by_subject)
        mixture = _select_mixture(rng, rng.permutation(points)[:_MAX_POINTS], max_clusters)
        if len(mixture.intercepts) > 1:
            break
    return Clusters(
        inputs=input_indices,
        of_subjects=np.array(by_subject),
        slopes=mixture.slopes,
        intercepts=mixture.intercepts,
    )


def compute_probabilities(
    clusters: Clusters, data: Dataset, predictions: np.ndarray
) -> Float[np.ndarray, "rows clusters"]:
    """Return each row's probability of each cluster."""
    points, point_index = _build_points(
        data, predictions, np.asarray(clusters["inputs"]), by_subject=bool(clusters["of_subjects"])
    )
    logits = points @ np.asarray(clusters["slopes"]) + np.asarray(clusters["intercepts"])
    return special.softmax(logits, axis=1)[point_index]


def _build_points(
    data: Dataset, predictions: np.ndarray, input_indices: np.ndarray, *, by_subject: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points to cluster, and the index of each row's point."""
    row_features = np.c_[predictions, data.covariates[:, input_indices]].astype(float)
    if not by_subject:
        return row_features, np.arange(len(row_features))

    # Rows without an outcome are ignored, unless their subject has no other rows.
    subject = np.unique_inverse(data.subject).inverse_indices
    observed_mask = ~np.isnan(data.values[:, 0])
    row_mask = observed_mask | (np.bincount(subject, observed_mask) == 0)[subject]
    visit_counts = np.bincount(subject, row_mask)

    def average_by_subject(values: np.ndarray) -> np.ndarray:
        return np.bincount(subject, row_mask * values) / visit_counts

    time = data.covariates[:, 0]
    centered_time = row_mask * (time - average_by_subject(time)[subject])
    ridge_denominator = np.bincount(subject, centered_time**2) + 1
    slope = np.bincount(subject, centered_time * predictions) / ridge_denominator
    return np.column_stack([*map(average_by_subject, row_features.T), slope]), subject


def _select_mixture(rng: np.random.Generator, points: np.ndarray, max_clusters: int) -> _Mixture:
    """Return the mixture with the best integrated completed likelihood, which favors separation.

    Irrelevant features can mask the clusters from k-means. So EM starts from k-means on all
    features, and also from k-means on the outcome's level alone.
    """
    mean = points.mean(0)
    std = points.std(0) + 1e-9
    points = (points - mean) / std
    # The variance floor keeps the values of an indicator or an integer from forming clusters.
    spacings = [np.diff(np.unique(feature.round(4))) for feature in points.T]
    squared_spacings = [np.median(spacing) ** 2 if len(spacing) else 1 for spacing in spacings]
    covariance_floor = np.diag(squared_spacings) + _MIN_VARIANCE

    best = _fit_mixture(points, np.zeros(len(points), int), covariance_floor)
    max_clusters = min(max_clusters, len(points) // _MIN_CLUSTER_SIZE)
    for cluster_count in range(2, max_clusters + 1):
        for features in points, points[:, :1]:
            centers, _ = fit_kmeans(rng, features, cluster_count)
            labels = ((features[:, None] - centers) ** 2).sum(-1).argmin(1)
            candidate = _fit_mixture(points, labels, covariance_floor)
            best = max(best, candidate, key=attrgetter("criterion"))
        if cluster_count > len(best.intercepts) + _MAX_EXTRA_CLUSTERS:
            break
    slopes = best.slopes / std[:, None]
    return best._replace(slopes=slopes, intercepts=best.intercepts - mean @ slopes)


def _fit_mixture(points: np.ndarray, labels: np.ndarray, covariance_floor: np.ndarray) -> _Mixture:
    """Run EM from `labels` for Gaussians with one covariance, and sort them by outcome level."""
    point_count, feature_count = points.shape
    responsibilities = (labels[:, None] == np.unique(labels)).astype(float)
    cluster_count = responsibilities.shape[1]
    scatter = points.T @ points
    for _ in range(_EM_ITERATIONS):
        counts = responsibilities.sum(0) + 1e-9
        means = responsibilities.T @ points / counts[:, None]
        covariance = (scatter - means.T * counts @ means) / point_count + covariance_floor
        slopes = np.linalg.solve(covariance, means.T)
        intercepts = np.log(counts / point_count) - np.vecdot(means, slopes.T) / 2
        logits = points @ slopes + intercepts
        responsibilities = special.softmax(logits, axis=1)

    quadratic_term = np.trace(np.linalg.solve(covariance, scatter))
    log_determinant = np.linalg.slogdet(covariance).logabsdet
    criterion = logits.max(1).sum() - (quadratic_term + point_count * log_determinant) / 2
    criterion -= cluster_count * (feature_count + 1) * np.log(point_count) / 2
    if not all(_is_bimodal(logits, *pair) for pair in combinations(range(cluster_count), 2)):
        criterion = -np.inf
    order = np.argsort(means[:, 0])
    return _Mixture(criterion, slopes[:, order], intercepts[order])


def _is_bimodal(logits: np.ndarray, first_cluster: int, second_cluster: int) -> bool:
    """Return whether fewer points lie midway between two clusters than at either, by a std. error.

    Gaussians also split the tail of a skewed feature, but the density of a tail only decreases.
    """
    discriminant = logits[:, second_cluster] - logits[:, first_cluster]
    labels = logits.argmax(1)
    first_values = discriminant[labels == first_cluster]
    second_values = discriminant[labels == second_cluster]
    if min(len(first_values), len(second_values)) < _MIN_CLUSTER_SIZE:
        return False
    first_median = np.median(first_values)
    separation = np.median(second_values) - first_median
    positions = (np.r_[first_values, second_values] - first_median) / separation
    (first_count, midway_count, second_count), _ = np.histogram(positions, 3, (-0.25, 1.25))
    mode_count = min(first_count, second_count)
    return bool(mode_count - midway_count > np.sqrt(mode_count + midway_count))
