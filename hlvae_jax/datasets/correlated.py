"""The simulations of the ICDKGP paper: one outcome, 30 covariates and correlated residuals."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from hlvae_jax.datasets.cohort import Cohort
from hlvae_jax.table.schema import kinds

VISIT_COUNT = 20

Preset = Literal["released", "literal"]


class _Scales(NamedTuple):
    """The standard deviations of the components of ε, and the variance of F (None: unscaled)."""

    serial_std: float
    cluster_std: float
    jump_std: float
    signal_variance: float | None


_PRESETS = {"released": _Scales(0.05, 3.0, 1.0, 0.024), "literal": _Scales(1.0, 1.0, 1.0, None)}
_SERIAL_CORRELATION = 0.9  # of consecutive visits
_FIRST_JUMP_VISIT, _LAST_JUMP_VISIT = 5, 15

# Random networks map uniform inputs to the covariates, and the covariates to F.
_INPUT_COUNT = 10
_HIDDEN_UNIT_COUNT = 100
_COVARIATE_COUNT = 30
_DROPOUT_RATE = 0.7
_STD_EPSILON = 1e-9


def correlated_study(
    clusters: int = 0,
    *,
    smooth: bool = True,
    preset: Preset = "released",
    n_subjects: int = 40,
    seed: int = 0,
) -> Cohort:
    """Simulate y = F(x) + ε at 20 visits. The subject is "id", the time "visit", the outcome "y".

    Parameters
    ----------
    clusters
        The number of subject clusters: 0 is the paper's LC, and 2 to 5 are MC2 to MC5.
    smooth
        False gives each subject a jump, at a visit from 5 to 15.
    preset
        "literal" has the unit variances of the paper's text. "released" has the scales of the
        files that its predecessor, L-DKGPR, released.
    n_subjects, seed
        The number of subjects, and the random seed.

    Returns
    -------
    A `Cohort` with no missing values.

    Examples
    --------
    >>> len(datasets.correlated_study(smooth=False).covariates)
    30
    """
    if preset not in _PRESETS:
        raise ValueError(f"preset must be 'released' or 'literal', not {preset!r}.")
    rng = np.random.default_rng(seed)

    def apply_random_layer(inputs: np.ndarray, output_count: int) -> np.ndarray:
        input_count = inputs.shape[1]
        params = rng.uniform(-1, 1, (input_count + 1, output_count)) / np.sqrt(input_count)
        bias, weights = params[0], params[1:]
        return inputs @ weights + bias

    inputs = rng.random((n_subjects * VISIT_COUNT, _INPUT_COUNT))
    activations = np.tanh(apply_random_layer(inputs, _HIDDEN_UNIT_COUNT))
    activations *= rng.random(activations.shape) > _DROPOUT_RATE
    activations = (activations - activations.mean(0)) / (activations.std(0) + _STD_EPSILON)
    covariates = np.tanh(apply_random_layer(activations, _COVARIATE_COUNT))

    activations = np.tanh(apply_random_layer(covariates, _HIDDEN_UNIT_COUNT))
    signal = apply_random_layer(activations, 1)[:, 0]
    signal_variance = _PRESETS[preset].signal_variance
    if signal_variance is not None:
        signal *= np.sqrt(signal_variance) / signal.std()
    outcome = (
        signal + sample_residuals(rng, n_subjects, clusters, smooth=smooth, preset=preset).ravel()
    )

    subject, visit = np.divmod(np.arange(len(outcome)), VISIT_COUNT)
    covariate_columns = {f"x{number}": column for number, column in enumerate(covariates.T, 1)}
    arrays = {"id": subject + 1, "visit": visit, **covariate_columns, "y": outcome}
    columns = {name: values.tolist() for name, values in arrays.items()}
    return Cohort(columns, columns, list(covariate_columns), {"y": kinds.Real()})


def sample_residuals(
    rng: np.random.Generator,
    subject_count: int,
    cluster_count: int,
    *,
    smooth: bool,
    preset: Preset,
) -> Float[np.ndarray, "subjects visits"]:
    """Sample ε: an AR(1) process, a cluster intercept and, unless `smooth`, a jump per subject."""
    scales = _PRESETS[preset]
    visit = np.arange(VISIT_COUNT)
    lags = abs(visit[:, None] - visit)
    cholesky_factor = np.linalg.cholesky(_SERIAL_CORRELATION**lags)
    noise = (
        scales.serial_std * rng.standard_normal((subject_count, VISIT_COUNT)) @ cholesky_factor.T
    )
    if cluster_count:
        cluster_indices = np.arange(subject_count) % cluster_count
        noise += scales.cluster_std * rng.standard_normal((cluster_count, 1))[cluster_indices]
    if not smooth:
        level_before, level_after = rng.standard_normal((2, subject_count, 1))
        jump_visit = rng.integers(_FIRST_JUMP_VISIT, _LAST_JUMP_VISIT + 1, (subject_count, 1))
        noise += scales.jump_std * np.where(visit < jump_visit, level_before, level_after)
    return noise
