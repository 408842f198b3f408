"""ICDKGP, its ablations and the baseline methods. Each predicts every row of a task."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from cohort_suite import baselines
from cohort_suite.studies import Cohort
from cohort_suite.tasks import Task
from scipy import stats

import hlvae_jax as hl
from hlvae_jax.core import icdkgp, kernels, linalg, sparse_gp

INTERVAL_LEVEL = 0.95
_GP_INDUCING_COUNT = 100
_GP_MAX_TRAINING_ROWS = 2000  # for the hyperparameters; the prediction conditions on all rows
_GP_STEP_COUNT = 200


class MethodResult(NamedTuple):
    """The predictive means, and functions for the outputs that are excluded from the timing."""

    mean: np.ndarray
    # Returns the log density of each true value, and whether its interval covers it.
    score_fn: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None
    details_fn: Callable[[], dict[str, float]] | None = None
    clusters_fn: Callable[[], np.ndarray] | None = None


MethodFn = Callable[[Cohort, Task, int], MethodResult]


def run_icdkgp(
    form: icdkgp.Form, cohort: Cohort, task: Task, seed: int, kind: str | None = None
) -> MethodResult:
    """Fit ICDKGP with the configuration `form`. If `kind` is None, the outcome's is inferred."""
    (outcome,) = cohort.outcomes
    model = hl.ICDKGP(
        cohort.subject, cohort.time, cohort.covariates, {outcome: kind}, form=form, seed=seed
    )
    prediction = model.fit(task.frame[task.training_mask]).predict(task.frame)

    def score_truth() -> tuple[np.ndarray, np.ndarray]:
        lower, upper = prediction.interval(INTERVAL_LEVEL)
        log_density = prediction.log_prob(cohort.frame)[outcome]
        return log_density, cohort.frame[outcome].between(lower[outcome], upper[outcome])

    def assign_clusters() -> np.ndarray:
        return model.clusters(task.frame)["cluster"]

    def describe_model() -> dict[str, float]:
        flags = {f"has_{name}": name in model.parts for name in ("jumps", "gp", "correction")}
        return flags | {"clusters": assign_clusters().nunique()}

    mean = prediction.point[outcome].to_numpy()
    return MethodResult(mean, score_truth, describe_model, assign_clusters)


class _MainEffectsPanel(baselines.Panel):
    @cached_property
    def design(self) -> np.ndarray:
        """The design matrix without covariate-by-time terms, which would overfit here."""
        return np.c_[
            np.ones_like(self.time),
            self.covariates,
            baselines.standardize_columns(self.time[:, None] ** 2),
        ]


def _build_gaussian_result(cohort: Cohort, mean: np.ndarray, std: np.ndarray) -> MethodResult:
    def score_truth() -> tuple[np.ndarray, np.ndarray]:
        (outcome,) = cohort.outcomes
        truth = cohort.frame[outcome]
        normal = stats.norm(mean, std + 1e-12)
        covered_mask = abs(normal.cdf(truth) - 0.5) < INTERVAL_LEVEL / 2
        return normal.logpdf(truth), covered_mask

    return MethodResult(mean, score_truth)


def run_mixed_model(cohort: Cohort, task: Task, seed: int) -> MethodResult:
    """Fit a random intercept and slope, two serial correlations, and a slope for each covariate."""
    (outcome,) = cohort.outcomes
    panel = _MainEffectsPanel(cohort, task)
    model = baselines.LinearMixedModel(panel, panel.outcomes[outcome])
    mean = model.predict(panel.outcomes[outcome])[:, 0]
    return _build_gaussian_result(
        cohort, mean, model.compute_predictive_std(~panel.missing_masks[outcome])
    )


def run_boosting(cohort: Cohort, task: Task, seed: int) -> MethodResult:
    """Fit trees to the mixed model's residuals, from the covariates and neighboring outcomes."""
    (outcome,) = cohort.outcomes
    panel = _MainEffectsPanel(cohort, task)
    return MethodResult(panel.predict("boosting")[outcome][:, 0])


def run_gpboost(cohort: Cohort, task: Task, seed: int) -> MethodResult:
    """Fit trees with a random intercept, a random slope and serial correlation (Sigrist, 2022).

    The size and number of the trees are chosen on validation rows, and the model is then refitted
    on all observed rows.
    """
    import gpboost as gpb

    (outcome,) = cohort.outcomes
    panel = _MainEffectsPanel(cohort, task)
    missing_mask = panel.missing_masks[outcome]
    observed_mask = ~missing_mask
    values = panel.outcomes[outcome][:, 0]
    center = values[observed_mask].mean()
    scale = values[observed_mask].std()
    targets = (values - center) / scale
    covariates = pd.get_dummies(task.frame[[cohort.time, *cohort.covariates]], dummy_na=True)
    features = covariates.to_numpy(float)

    def build_effect_arguments(row_mask: np.ndarray, suffix: str = "") -> dict:
        return {
            f"group_data{suffix}": panel.subject_indices[row_mask],
            f"cluster_ids{suffix}": panel.subject_indices[row_mask],
            f"group_rand_coef_data{suffix}": panel.time[row_mask],
            f"gp_coords{suffix}": panel.time[row_mask],
        }

    def train_booster(
        train_mask: np.ndarray,
        leaf_count: int,
        round_count: int,
        validation_mask: np.ndarray | None = None,
    ) -> Any:
        model = gpb.GPModel(
            **build_effect_arguments(train_mask),
            ind_effect_group_rand_coef=[1],
            cov_function="exponential",
        )
        # The default initialization fails if the first subject has one row.
        model.set_optim_params({"init_cov_pars": np.array([0.3, 0.3, 0.05, 0.2, 1.0])})
        data = gpb.Dataset(features[train_mask], targets[train_mask])
        stopping_options = {}
        if validation_mask is not None:
            model.set_prediction_data(**build_effect_arguments(validation_mask, "_pred"))
            validation_data = data.create_valid(features[validation_mask], targets[validation_mask])
            stopping_options = {
                "valid_sets": validation_data,
                "verbose_eval": False,
                "early_stopping_rounds": 15,
            }
        settings = {
            "learning_rate": 0.05,
            "num_leaves": leaf_count,
            "min_data_in_leaf": 20,
            "metric": "l2",
            "verbose": 0,
        }
        return gpb.train(settings, data, round_count, model, **stopping_options)

    validation_mask = observed_mask & (np.random.default_rng(seed).random(len(targets)) < 0.2)
    train_mask = observed_mask & ~validation_mask
    candidates = {
        leaf_count: train_booster(train_mask, leaf_count, 600, validation_mask)
        for leaf_count in (4, 16)
    }
    leaf_count = min(candidates, key=lambda count: candidates[count].best_score["valid_0"]["l2"])
    booster = train_booster(observed_mask, leaf_count, candidates[leaf_count].best_iteration)

    prediction = booster.predict(
        features[missing_mask], predict_var=True, **build_effect_arguments(missing_mask, "_pred")
    )
    # The observed rows are not scored, so they keep these placeholders.
    mean = np.zeros_like(targets)
    variance = np.ones_like(targets)
    mean[missing_mask] = prediction["response_mean"]
    variance[missing_mask] = prediction["response_var"]
    return _build_gaussian_result(cohort, center + scale * mean, scale * np.sqrt(variance))


def run_sparse_gp(cohort: Cohort, task: Task, seed: int) -> MethodResult:
    """Fit a squared-exponential GP of the covariates and time, by the Titsias bound."""
    (outcome,) = cohort.outcomes
    panel = _MainEffectsPanel(cohort, task)
    values = panel.outcomes[outcome][:, 0]
    rng = np.random.default_rng(seed)
    observed_indices = rng.permutation(np.flatnonzero(~panel.missing_masks[outcome]))
    center = values[observed_indices].mean()
    scale = values[observed_indices].std()
    feature_count = panel.covariates.shape[1]
    features = np.float32(panel.covariates / np.sqrt(feature_count))
    targets = np.float32((values - center) / scale)

    initial_params = {
        "kernel": kernels.Radial(0, feature_count).init(),
        "points": features[observed_indices[:_GP_INDUCING_COUNT]],
        "log_noise": -1.0,
    }
    initial_params = jax.tree.map(np.float32, initial_params)
    train_indices = observed_indices[:_GP_MAX_TRAINING_ROWS]
    params = _fit_gp(initial_params, features[train_indices], targets[train_indices])
    mean, variance, _, _ = jax.jit(_predict_gp)(
        params, features[observed_indices], targets[observed_indices], features
    )
    mean = center + scale * np.asarray(mean)
    return _build_gaussian_result(cohort, mean, scale * np.sqrt(variance))


def _predict_gp(
    params: dict, features: jax.Array, targets: jax.Array, query_features: jax.Array
) -> tuple:
    """Return the mean and variance at `query_features`, the noise variance, and KL(q ‖ p)."""
    kernel = kernels.Radial(0, features.shape[1])
    noise_variance = jnp.exp(params["log_noise"]) + 1e-3
    project_fn = partial(sparse_gp.project, kernel, params["kernel"], params["points"])
    projection = project_fn(features)
    query_projection = project_fn(query_features)

    precision = linalg.add_diagonal(projection.T @ projection / noise_variance, jnp.ones(()))
    information = projection.T @ targets / noise_variance
    posterior = sparse_gp.moments(sparse_gp.InducingPosterior(precision, information))

    prior_variance = kernel.diagonal(params["kernel"], query_features)
    explained_variance = (query_projection**2).sum(1)
    inducing_variance = ((query_projection @ posterior.root) ** 2).sum(1)
    variance = prior_variance - explained_variance + inducing_variance + noise_variance
    return query_projection @ posterior.mean, variance, noise_variance, posterior.kl


@jax.jit
def _fit_gp(params: dict, features: jax.Array, targets: jax.Array) -> dict:
    optimizer = optax.adam(0.05)

    def compute_loss(params: dict) -> jax.Array:
        mean, variance, noise_variance, kl = _predict_gp(params, features, targets, features)
        expected_squared_error = (targets - mean) ** 2 + variance
        return kl + (jnp.log(noise_variance) + expected_squared_error / noise_variance).sum() / 2

    def step(_: int, state: tuple) -> tuple:
        params, opt_state = state
        updates, opt_state = optimizer.update(jax.grad(compute_loss)(params), opt_state)
        return optax.apply_updates(params, updates), opt_state

    params, _ = jax.lax.fori_loop(0, _GP_STEP_COUNT, step, (params, optimizer.init(params)))
    return params


def _disable_penalty(index: int) -> dict:
    """Return the change to the paper's configuration that sets the penalty at `index` to 0."""
    penalties = list(icdkgp.PAPER.penalties)
    penalties[index] = 0
    return {"penalties": penalties}


_PAPER_CHANGES = {
    "stage 1 alone": {"stages": 1},
    "mean only": {"stages": 2},
    "no mean": {"n_states": 0},
    "mapping off": {"mapping": False},
    "scores of log k": {"scores": "log_kernel"},
    **{f"λ{index + 1} = 0": _disable_penalty(index) for index in range(3)},
    "random start": {"kmeans": False},
    "no embedding": {"embedding": False},
    **{f"M = {size}": {"n_clusters": size} for size in (5, 20, 50)},
    "uncalibrated": {"calibrate": False},
    "linear terms": {"linear": True},
}
_DEFAULT_CHANGES = {
    "no jumps": {"jumps": False},
    "no courses": {"jumps": False, "courses": False},
    "no linear terms": {"linear": False},
    "uncalibrated": {"calibrate": False},
}


def _build_ablations(base_name: str, base_form: icdkgp.Form, changes: dict) -> dict[str, MethodFn]:
    return {
        f"{base_name}, {name}": partial(run_icdkgp, replace(base_form, **fields))
        for name, fields in changes.items()
    }


MAIN_METHODS: dict[str, MethodFn] = {
    "default": partial(run_icdkgp, icdkgp.Form()),
    "paper": partial(run_icdkgp, icdkgp.PAPER),
    "mixed": run_mixed_model,
    "boosting": run_boosting,
    "GPBoost": run_gpboost,
    "sparse GP": run_sparse_gp,
}
ABLATIONS: dict[str, MethodFn] = {
    **_build_ablations("paper", icdkgp.PAPER, _PAPER_CHANGES),
    **_build_ablations("default", icdkgp.Form(), _DEFAULT_CHANGES),
    "default, declared real": partial(run_icdkgp, icdkgp.Form(), kind="real"),
}
