"""The parameters and buffers before the first stage."""

import jax
import numpy as np
from jaxtyping import PyTree

from hlvae_jax.core.data import history
from hlvae_jax.core.data.dataset import Dataset
from hlvae_jax.core.gp import basis
from hlvae_jax.core.icdkgp.common import calibration, subject_process
from hlvae_jax.core.icdkgp.common.model import BaseModel
from hlvae_jax.core.icdkgp.common.population import TREND_KERNEL
from hlvae_jax.core.training.steps import TrainState

_INITIAL_VARIANCE = 0.1  # of each term, for a standardized outcome
_INITIAL_JUMP_LOGIT = -2.0
_TREND_KNOT_COUNT = 10
_LOG_FACTOR_STD = 2.0  # of a slope's log variance about that of all slopes
_FEW_ROWS = 30  # an input with a smaller effective row count has a narrower prior
# One outlier hides growth from the maximum, and a growing variance hides it from the median.
_ENVELOPE_QUANTILES = 0.5, 0.9, 1.0


def init_state(
    rng: np.random.Generator, model: BaseModel, data: Dataset, input_count: int | None
) -> TrainState:
    """Return the initial state on the host. By default all covariates are inputs."""
    form = model.form
    input_count = input_count or data.covariates.shape[1]
    time = data.covariates[:, 0]
    log_noise_variance = np.log(_INITIAL_VARIANCE) if form.linear else 0.0
    process_terms = subject_process.build_prior(form).subject.init(_INITIAL_VARIANCE)
    params: PyTree = {
        "noise": {"log_variance": log_noise_variance, "log_imputation_variance_factor": 0.0},
        "subject_process": {"terms": process_terms, "rate": _INITIAL_JUMP_LOGIT},
    }
    buffers: PyTree = {
        "typical_time_step": history.estimate_time_step(data.subject, time),
        "upper_envelope": _estimate_upper_envelope(time, data.values[:, 0]),
        "calibration": calibration.UNCALIBRATED,
        "on": {"gp": not form.linear, "mean": 0.0, "clusters": 0.0, "jumps": form.jumps},
    }
    model.extend_initial_state(rng, TrainState(params, buffers, ()), data, input_count)

    weight_count = len(params.get("centres", ()))
    if form.linear:
        knots = basis.compute_knots(
            TREND_KERNEL, data.covariates, _TREND_KNOT_COUNT, check_error=False
        )
        buffers["knots"] = knots
        buffers["factor_precisions"] = _compute_factor_precisions(data.covariates[:, :input_count])
        params["linear"] = {
            "log_amplitude": np.log(_INITIAL_VARIANCE / input_count),
            # Time's slope starts with a large variance. Otherwise the trend would absorb a linear
            # effect, and would not extrapolate it.
            "log_factors": np.r_[np.log(10 * input_count), np.zeros(input_count - 1)],
            "trend": TREND_KERNEL.init(_INITIAL_VARIANCE),
        }
        weight_count += input_count + basis.count_features(knots)
    buffers |= init_weight_posterior(weight_count)
    buffers["learning"] = dict.fromkeys(params, 1.0)
    return TrainState(to_float_arrays(params), to_float_arrays(buffers), ())


def init_weight_posterior(size: int) -> PyTree:
    """Return the buffers of q(w) = p(w), for `size` weights."""
    return {"q": {"precision": np.eye(size), "shift": np.zeros(size)}, "weights": np.zeros(size)}


def to_float_arrays(tree: PyTree) -> PyTree:
    """Give all leaves one dtype that is not weakly typed, so that no stage compiles again."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, jax.dtypes.canonicalize_dtype(float)), tree)


def _compute_factor_precisions(inputs: np.ndarray) -> np.ndarray:
    """Return the prior precision of each slope's log variance factor."""
    # One outlier must not give a rare level a large slope, since new rows may often have the level.
    squares = inputs.astype(float) ** 2
    effective_row_count = squares.sum(0) ** 2 / ((squares**2).sum(0) + 1e-30)
    precisions = (1 + _FEW_ROWS / effective_row_count.clip(1)) / _LOG_FACTOR_STD**2
    precisions[0] = 0  # time's factor has a flat prior
    return precisions


def _estimate_upper_envelope(time: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the (time, value) endpoints of a line that rises with `values` to their maximum."""
    midpoint = (time.min() + time.max()) / 2
    max_value = np.nanmax(values)
    early_quantiles = np.nanquantile(values[time <= midpoint], _ENVELOPE_QUANTILES)
    late_quantiles = np.nanquantile(values[time >= midpoint], _ENVELOPE_QUANTILES)
    increase = 2 * np.max(late_quantiles - early_quantiles, initial=0)
    return np.array([[time.min(), max_value - increase], [time.max(), max_value]])
