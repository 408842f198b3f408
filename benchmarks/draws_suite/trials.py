"""Simulated trials with monotone dropout, their analysis, and reference imputation methods."""

import subprocess
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import hlvae_jax as hl

VISIT_COUNT = 5
TIME = np.arange(VISIT_COUNT)
# The treatment effect at each visit.
EFFECTS = {
    "steady": 0.15 * TIME,
    "late": 0.7 * (TIME == 4),
    "fading": np.array([0, 0.7, 0.6, 0.3, 0]),
    "subgroup": 0.25 * TIME,  # in one sex
    "regression": 0.15 * TIME,
    "null": 0 * TIME,
}
# For each kind of outcome, the function that samples it given a Gaussian latent.
OUTCOME_SAMPLERS: dict[str, Callable[[np.random.Generator, np.ndarray], np.ndarray]] = {
    "normal": lambda rng, latent: latent,
    "binary": lambda rng, latent: rng.random(latent.shape) < special.expit(1.5 * latent - 0.7),
    "ordinal": lambda rng, latent: np.digitize(latent, [-1, 0, 0.6, 1.6]),
    "count": lambda rng, latent: rng.poisson(np.exp(0.8 + 0.5 * latent)),
    "overdispersed": lambda rng, latent: rng.negative_binomial(
        4, special.expit(0.4 - 0.7 * latent)
    ),
    "positive": lambda rng, latent: np.exp(latent / 2),
}

_QUANTILE_LEVELS = (np.arange(100) + 0.5) / 100
_MICE_SCRIPT = """
arguments <- commandArgs(TRUE)
x <- read.csv(file("stdin"))
incomplete <- colSums(is.na(x)) > 0
if (arguments[2] != "count") x[incomplete] <- lapply(x[incomplete], ordered)
predictors <- 1 * lower.tri(diag(ncol(x)))
dimnames(predictors) <- list(names(x), names(x))
imputed <- mice::mice(x, as.integer(arguments[3]), predictorMatrix = predictors, maxit = 1,
                    seed = as.integer(arguments[1]), printFlag = FALSE)
write.table(mice::complete(imputed, "stacked"),
            quote = FALSE, row.names = FALSE, col.names = FALSE)
"""


def build_covariance(times: np.ndarray) -> np.ndarray:
    """Return the covariance of a random intercept and slope, an AR(1) process and noise."""
    serial = 0.3 * 0.6 ** abs(times - times[:, None])
    return 0.4 + 0.015 * np.outer(times, times) + serial + 0.2 * np.eye(len(times))


def sample_dropout_mask(rng: np.random.Generator, hazard: np.ndarray) -> np.ndarray:
    """Return a flat mask of the visits after dropout. `hazard` is (subjects, visits - 1)."""
    dropout_events = np.pad(rng.random(hazard.shape) < hazard, ((0, 0), (1, 0)))
    return dropout_events.cumsum(1).ravel() > 0


def build_covariates(subject_count: int, effect: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a trial's rows without outcomes, and the latent mean of shape (subjects, visits)."""
    subject, time = np.indices((subject_count, VISIT_COUNT))
    arm = subject % 2
    sex = subject // 2 % 2
    is_responder = sex if effect == "subgroup" else 1
    mean = 0.1 * time + 0.2 * sex + EFFECTS[effect] * arm * is_responder
    columns = {"id": subject, "time": time}
    columns |= {"arm": np.array(["a", "b"])[arm], "sex": np.array(["f", "m"])[sex]}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()}), mean


def simulate_trial(
    rng: np.random.Generator,
    subject_count: int,
    effect: str,
    kind: str = "normal",
    dropout_strength: float = 1.0,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a complete trial, and the same trial after dropout.

    High values of y raise the dropout hazard in the control arm and lower it in the treated arm,
    in proportion to `dropout_strength`. If `effect` is "regression", there is a second outcome x
    that correlates with y.
    """
    complete, mean = build_covariates(subject_count, effect)
    residual, independent_residual = rng.multivariate_normal(
        np.zeros(VISIT_COUNT), build_covariance(TIME), (2, subject_count)
    )
    y = OUTCOME_SAMPLERS[kind](rng, mean + residual).astype(float)
    z_score = (y[:, :-1] - y.mean()) / y.std()
    arm = build_design_matrix(complete, "steady")[:, -1:]
    hazard = special.expit(-2.2 + dropout_strength * np.where(arm, -0.5, 1.0) * z_score)
    dropout_mask = sample_dropout_mask(rng, hazard)

    complete.insert(2, "y", y.ravel())
    if effect == "regression":
        complete["x"] = (0.6 * residual + 0.8 * independent_residual).ravel()
    masked = {name: complete[name].mask(dropout_mask) for name in ("y", "x") if name in complete}
    return complete, complete.assign(**masked)


def fit_and_predict(frame: pd.DataFrame, seed: int, **settings: Any) -> hl.Prediction:
    """Fit HL-VAE to the simulated trial `frame`, and return its prediction for `frame`."""
    model = hl.HLVAE("id", "time", ["arm", "sex"], seed=seed, progress=False, **settings)
    return model.fit(frame).predict(frame)


def compute_quantiles(prediction: hl.Prediction, name: str) -> np.ndarray:
    """Return 100 evenly spaced quantiles of the outcome `name`, for each row."""
    if name == "binary":  # `quantiles` has none for a categorical outcome
        zero_probabilities = prediction.probabilities(name)[0].to_numpy()
        return (zero_probabilities[:, None] < _QUANTILE_LEVELS).astype(float)
    quantile_frames = prediction.quantiles(_QUANTILE_LEVELS)
    return np.column_stack([frame[name].to_numpy(float) for frame in quantile_frames])


def build_design_matrix(frame: pd.DataFrame, effect: str) -> np.ndarray:
    """Return the design matrix, with one row per subject and the term of interest last."""
    first_visits = frame[::VISIT_COUNT]
    arm = (first_visits["arm"] == "b").to_numpy(float)
    sex = (first_visits["sex"] == "m").to_numpy(float)
    columns = [np.ones_like(arm), sex, arm]
    if effect == "subgroup":
        columns.append(arm * sex)
    return np.column_stack(columns)


def to_wide_array(frame: pd.DataFrame) -> np.ndarray:
    """Return one row per subject, with each visit's x, if `frame` has one, and then its y."""
    values = frame[[name for name in ("x", "y") if name in frame]].to_numpy(float)
    return values.reshape(len(frame) // VISIT_COUNT, -1)


def estimate_effect(
    values: np.ndarray, design_matrix: np.ndarray, effect: str
) -> tuple[float, float]:
    """Regress the last y in `values`, and return the last coefficient and its variance."""
    x = np.c_[design_matrix, values[:, -2]] if effect == "regression" else design_matrix
    coefficients, inverse_gram, sum_of_squares = _fit_least_squares(x, values[:, -1])
    return coefficients[-1], inverse_gram[-1, -1] * sum_of_squares / (len(x) - x.shape[1])


def pool_effect(
    imputations: Iterable[np.ndarray], design_matrix: np.ndarray, effect: str, **options: Any
) -> Any:
    """Estimate the effect in each wide array of `imputations`, and pool by Rubin's rules."""
    results = [estimate_effect(values, design_matrix, effect) for values in imputations]
    return hl.pool(results, **options)


def compute_bias(pooled: Any, reference: float) -> float:
    """Return the `pooled` estimate minus `reference`, in pooled standard errors.

    The complete-data estimate is a better reference than the true value: it is unbiased, and it
    shares most of the pooled estimate's sampling noise.
    """
    return float((pooled.estimate - reference) / pooled.standard_error)


def impute_by_regression(values: np.ndarray, design_matrix: np.ndarray) -> np.ndarray:
    """Return the mean of `sample_exact_imputation`: each missing value is its fitted value."""
    values = values.copy()
    for column_index in range(values.shape[1]):
        x = np.c_[design_matrix, values[:, :column_index]]
        missing_mask = np.isnan(values[:, column_index])
        coefficients, _, _ = _fit_least_squares(
            x[~missing_mask], values[~missing_mask, column_index]
        )
        values[missing_mask, column_index] = x[missing_mask] @ coefficients
    return values


def sample_exact_imputation(
    rng: np.random.Generator, values: np.ndarray, design_matrix: np.ndarray
) -> np.ndarray:
    """Impute `values` by sequential Bayesian regression, with flat priors.

    Each column is regressed on `design_matrix` and on the earlier columns. That is exact for
    normal outcomes with monotone dropout.
    """
    values = values.copy()
    for column_index in range(values.shape[1]):
        x = np.c_[design_matrix, values[:, :column_index]]
        missing_mask = np.isnan(values[:, column_index])
        coefficients, inverse_gram, sum_of_squares = _fit_least_squares(
            x[~missing_mask], values[~missing_mask, column_index]
        )
        degrees_of_freedom = (~missing_mask).sum() - x.shape[1]
        noise_std = np.sqrt(sum_of_squares / rng.chisquare(degrees_of_freedom))
        coefficients += noise_std * np.linalg.cholesky(inverse_gram) @ rng.normal(size=x.shape[1])
        noise = rng.normal(0, noise_std, missing_mask.sum())
        values[missing_mask, column_index] = x[missing_mask] @ coefficients + noise
    return values


def sample_mice_imputations(
    seed: int, values: np.ndarray, design_matrix: np.ndarray, kind: str, draw_count: int
) -> np.ndarray:
    """Impute `values` with the default method of R's mice for `kind`.

    One iteration is enough, because the missingness is monotone.
    """
    csv_text = pd.DataFrame(np.c_[design_matrix[:, 1:], values]).to_csv(index=False)
    command = ["Rscript", "-e", _MICE_SCRIPT, str(seed), kind, str(draw_count)]
    process = subprocess.run(command, input=csv_text, stdout=subprocess.PIPE, text=True, check=True)
    imputations = np.array(process.stdout.split(), float).reshape(draw_count, len(values), -1)
    return imputations[..., -VISIT_COUNT:]


def _fit_least_squares(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the coefficients, (XᵀX)⁻¹ and the residual sum of squares."""
    inverse_gram = np.linalg.inv(x.T @ x)
    coefficients = inverse_gram @ x.T @ y
    return coefficients, inverse_gram, ((y - x @ coefficients) ** 2).sum()
