"""The linear mixed model that serves as a baseline and as a source of the learners' features."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy import ndarray
from scipy.optimize import minimize

if TYPE_CHECKING:
    from cohort_suite.baselines import Panel

# The length scales of the serial correlation, in standard deviations of time.
_LENGTH_SCALES = 0.7, 3.0
# One variance for each kernel of `build_variance_components`.
_INITIAL_VARIANCES = [0.2, 0.02, 0.02, 0.02, 0.2, 0.2, 0.3]
_LOG_VARIANCE_BOUNDS = [(-9, 3)] * len(_INITIAL_VARIANCES)


class _Block(NamedTuple):
    """The subjects with one number of visits. `precision` is zero outside the observed visits."""

    row_indices: ndarray
    kernels: ndarray
    covariance: ndarray
    precision: ndarray
    log_determinant: float


def build_variance_components(
    subject_indices: ndarray, time: ndarray
) -> list[tuple[ndarray, ndarray]]:
    """Return the row indices and the kernels of the subjects with each number of visits.

    The shapes are (subjects, visits) and (components, subjects, visits, visits).
    """
    visit_counts = np.bincount(subject_indices)[subject_indices]
    components = []
    for visit_count in np.unique(visit_counts):
        row_indices = np.flatnonzero(visit_counts == visit_count).reshape(-1, visit_count)
        s = time[row_indices][:, :, None]
        t = time[row_indices][:, None, :]
        linear_kernels = [1.0, s * t, (1 + s) * (1 + t), (1 - s) * (1 - t)]
        serial_kernels = [np.exp(-abs(s - t) / length_scale) for length_scale in _LENGTH_SCALES]
        kernels = np.broadcast_arrays(*linear_kernels, *serial_kernels, np.eye(visit_count))
        components.append((row_indices, np.stack(kernels)))
    return components


class LinearMixedModel:
    """A linear mixed model with a random intercept and slope, serial correlation and noise.

    The variances are fitted by maximum likelihood, and are shared by the columns of `values`.
    """

    def __init__(self, panel: Panel, values: ndarray) -> None:
        self.panel = panel
        observed_mask = ~np.isnan(values[:, 0])
        self.mean = values[observed_mask].mean(0)
        self.scale = np.sqrt(values[observed_mask].var(0).mean()) + 1e-9
        self._fit(np.nan_to_num((values - self.mean) / self.scale), observed_mask)

    def _fit(self, y: ndarray, observed_mask: ndarray) -> None:
        """Start from ridge regression, then alternate between variances and fixed effects."""
        design = self.panel.design
        prior_precision = np.diag([1e-6] + [50.0] * (design.shape[1] - 1))
        gram = design[observed_mask].T @ design[observed_mask] + prior_precision
        moments = design[observed_mask].T @ y[observed_mask]
        self.fixed_effects = design @ np.linalg.solve(gram, moments)

        log_variances = np.log(_INITIAL_VARIANCES)
        for _ in range(2):
            log_variances = minimize(
                self._compute_deviance,
                log_variances,
                args=(y, observed_mask),
                jac=True,
                bounds=_LOG_VARIANCE_BOUNDS,
                options={"ftol": 1e-4},
            ).x
            self.variances = np.exp(log_variances)
            weighted_design = np.zeros_like(design)
            for block in self._iterate_blocks(observed_mask):
                weighted_design[block.row_indices] = block.precision @ design[block.row_indices]
            gram = weighted_design.T @ design + prior_precision
            self.fixed_effects = design @ np.linalg.solve(gram, weighted_design.T @ y)

    def _compute_deviance(
        self, log_variances: ndarray, y: ndarray, observed_mask: ndarray
    ) -> tuple[float, ndarray]:
        """Set the variances, and return the deviance per observed visit and its gradient."""
        self.variances = np.exp(log_variances)
        column_count = y.shape[1]
        deviance = 0.0
        gradient = 0.0
        for block in self._iterate_blocks(observed_mask):
            residual = (y - self.fixed_effects)[block.row_indices]
            alpha = block.precision @ residual
            deviance += block.log_determinant + (alpha * residual).sum() / column_count
            covariance_gradient = block.precision - alpha @ alpha.mT / column_count
            gradient += np.tensordot(block.kernels, covariance_gradient, 3)
        observed_count = observed_mask.sum()
        return deviance / observed_count, gradient * self.variances / observed_count

    def _iterate_blocks(self, observed_mask: ndarray) -> Iterator[_Block]:
        for row_indices, kernels in self.panel.variance_components:
            block_mask = observed_mask[row_indices]
            pair_mask = block_mask[:, :, None] & block_mask[:, None, :]
            covariance = np.tensordot(self.variances, kernels, 1)
            observed_covariance = np.where(pair_mask, covariance, np.eye(row_indices.shape[1]))
            log_determinant = np.linalg.slogdet(observed_covariance)[1].sum()
            precision = np.linalg.inv(observed_covariance) * pair_mask
            yield _Block(row_indices, kernels, covariance, precision, log_determinant)

    def predict(self, values: ndarray) -> ndarray:
        """Return the BLUP of every visit, given `values` at the subject's *other* visits."""
        observed_mask = ~np.isnan(values[:, 0])
        residual = np.nan_to_num((values - self.mean) / self.scale - self.fixed_effects)
        prediction = self.fixed_effects.copy()
        for block in self._iterate_blocks(observed_mask):
            row_indices = block.row_indices
            alpha = block.precision @ residual[row_indices]
            precision_diagonal = np.einsum("sii->si", block.precision)[..., None]
            leave_one_out = residual[row_indices] - alpha / (precision_diagonal + 1e-12)
            is_observed = observed_mask[row_indices][..., None]
            prediction[row_indices] += np.where(
                is_observed, leave_one_out, block.covariance @ alpha
            )
        return self.mean + self.scale * prediction

    def compute_predictive_std(self, observed_mask: ndarray) -> ndarray:
        """Return the predictive standard deviation of each visit outside `observed_mask`."""
        variance = np.zeros(len(observed_mask))
        for block in self._iterate_blocks(observed_mask):
            explained = block.covariance @ block.precision @ block.covariance
            variance[block.row_indices] = np.einsum("sii->si", block.covariance - explained)
        return self.scale * np.sqrt(variance.clip(0))
