"""Simulated studies on which a deep kernel can matter, each with its Bayes-optimal prediction.

There are 250 subjects with 8 visits and 20 covariates, most of them noise. Each subject has a
random intercept and serial correlation. The first two functions are from Friedman (1991) and from
Hajjem, Bellavance and Larocque (2014).
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

SUBJECT_COUNT = 250
VISIT_COUNT = 8
COVARIATES = [f"x{index}" for index in range(20)]
_TIME_VARYING_COUNT = 10  # the first covariates vary in time, and the others are baseline values

# The signal function, the number of clusters, and the standard deviation of a subject's jump.
DESIGNS = {
    "curved": ("friedman", 0, 0.0),
    "thresholds": ("hajjem", 0, 0.0),
    "clusters": ("product", 4, 0.0),
    "jumps": ("product", 0, 1.0),
    "everything": ("friedman", 3, 1.0),
}
# The signal has variance 1.
_INTERCEPT_STD = 0.4
_SERIAL_STD = 0.3
_NOISE_STD = 0.55
_LAG_ONE_CORRELATION = 0.7
# The mean of the last three covariates in each cluster.
_CLUSTER_CENTERS = 1.6 * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])


class SimulatedStudy(NamedTuple):
    frame: pd.DataFrame  # with "id", "visit", the covariates and "y"
    signal: np.ndarray
    cluster_indices: np.ndarray  # one for each row
    jump_std: float

    def predict_optimal_mean(self, observed_mask: np.ndarray) -> np.ndarray:
        """Return the mean of y given the rows in `observed_mask`, the signal and all variances.

        It is a mixture of Gaussian conditional means, one for each possible time of the jump.
        """
        residual = (self.frame["y"].to_numpy() - self.signal).reshape(-1, VISIT_COUNT)
        observed_mask = observed_mask.reshape(-1, VISIT_COUNT)
        visit = np.arange(VISIT_COUNT)
        identity = np.eye(VISIT_COUNT)

        # The covariances have the shape (jump times, subjects, visits, visits).
        after_jump = (visit >= visit[1:, None]).astype(float)
        jump_covariance = (
            self.jump_std**2 * after_jump[:, None, :, None] * after_jump[:, None, None]
        )
        covariance = _compute_subject_covariance() + jump_covariance
        pair_mask = observed_mask[:, :, None] & observed_mask[:, None]
        observed_covariance = np.where(pair_mask, covariance + _NOISE_STD**2 * identity, identity)

        observed_residual = residual * observed_mask
        weights = np.linalg.solve(observed_covariance, observed_residual[..., None])[..., 0]
        log_determinant = np.linalg.slogdet(observed_covariance).logabsdet
        log_likelihood = -(np.vecdot(weights, residual) + log_determinant) / 2
        jump_probability = special.softmax(log_likelihood, axis=0)[..., None]
        return self.signal + (jump_probability * np.matvec(covariance, weights)).sum(0).ravel()


def simulate_study(name: str, seed: int) -> SimulatedStudy:
    """Simulate the study `DESIGNS[name]`."""
    function_name, cluster_count, jump_std = DESIGNS[name]
    rng = np.random.default_rng([seed, 2])
    row_count = SUBJECT_COUNT * VISIT_COUNT
    subject, visit = np.divmod(np.arange(row_count), VISIT_COUNT)
    x = rng.normal(size=(SUBJECT_COUNT, len(COVARIATES)))[subject]
    variation = rng.normal(size=(row_count, _TIME_VARYING_COUNT))
    x[:, :_TIME_VARYING_COUNT] = (x[:, :_TIME_VARYING_COUNT] + variation) / np.sqrt(2)

    signal = _compute_signal(function_name, x, visit)
    signal = signal / signal.std()
    cluster_indices = rng.integers(max(cluster_count, 1), size=SUBJECT_COUNT)[subject]
    if cluster_count:
        # A cluster shifts three baseline covariates, and has an intercept, a slope and a phase.
        x[:, -3:] += _CLUSTER_CENTERS[cluster_indices]
        grid = np.linspace(-1, 1, cluster_count)
        intercept = rng.permutation(grid)[cluster_indices]
        slope = rng.permutation(grid)[cluster_indices]
        phase = rng.permutation(grid)[cluster_indices]
        signal += intercept + slope * x[:, 4] + np.sin(visit / 2 + 2 * phase)
    signal = (signal - signal.mean()) / signal.std()

    covariance = _compute_subject_covariance()
    residual = rng.multivariate_normal(np.zeros(VISIT_COUNT), covariance, SUBJECT_COUNT).ravel()
    jump_visit = rng.integers(1, VISIT_COUNT, SUBJECT_COUNT)[subject]
    jump_size = jump_std * rng.normal(0, 1, SUBJECT_COUNT)[subject]
    noise = rng.normal(0, _NOISE_STD, row_count)
    residual += np.where(visit >= jump_visit, jump_size, 0.0) + noise
    frame = pd.DataFrame(x, columns=COVARIATES).assign(id=subject, visit=visit, y=signal + residual)
    return SimulatedStudy(frame, signal, cluster_indices, jump_std)


def _compute_signal(function_name: str, x: np.ndarray, visit: np.ndarray) -> np.ndarray:
    """Evaluate the named function of the standard normal covariates `x`."""
    if function_name == "friedman":
        u = special.ndtr(x)  # uniform on (0, 1)
        interaction = 10 * np.sin(np.pi * u[:, 0] * u[:, 1])
        return interaction + 20 * (u[:, 2] - 0.5) ** 2 + 10 * u[:, 10] + 5 * u[:, 3]
    if function_name == "hajjem":
        interaction = 2 * np.log(abs(x[:, 0])) * x[:, 1]
        return 2 * x[:, 0] + x[:, 10] ** 2 + 4 * (x[:, 1] > 0) + interaction
    return x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + np.tanh(x[:, 10]) * visit / 4


def _compute_subject_covariance() -> np.ndarray:
    """Return the (visits, visits) covariance of a random intercept plus an AR(1) process."""
    visit = np.arange(VISIT_COUNT)
    lag = abs(visit[:, None] - visit)
    return _INTERCEPT_STD**2 + _SERIAL_STD**2 * _LAG_ONE_CORRELATION**lag
