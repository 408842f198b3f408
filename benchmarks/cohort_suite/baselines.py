"""Baseline methods for imputing a longitudinal table, and the arrays that they work on.

A method predicts a matrix with one row per visit for each outcome. It has one column of means for
a numeric outcome, and one column of probabilities per level for a discrete one.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from time import perf_counter

import numpy as np
import pandas as pd
from numpy import ndarray
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer
from sklearn.linear_model import LogisticRegression

from cohort_suite.features import (
    Examples,
    build_examples,
    coalesce_arrays,
    find_neighbors,
    standardize_columns,
)
from cohort_suite.learners import LEARNERS
from cohort_suite.mixed_model import LinearMixedModel, build_variance_components
from cohort_suite.studies import DISCRETE_KINDS, SKEWED_KINDS, Cohort
from cohort_suite.tasks import Task, encode_column

OutcomeArrays = dict[str, ndarray]

# With at most this many distinct times, each has its own mean. Otherwise the trend is quadratic.
_MAX_WAVE_COUNT = 20


class Panel:
    """A masked table as arrays, sorted by subject and time. It never reads `cohort.frame`.

    `covariates` holds the standardized time and then the standardized covariates. In `outcomes`,
    discrete columns are one-hot encoded, and missing values are rows of NaN.
    """

    def __init__(self, cohort: Cohort, task: Task) -> None:
        frame = task.frame
        self.frame = frame
        self.is_forecast = task.name == "forecast"
        self.kinds = cohort.outcomes
        self.subject_indices = pd.factorize(frame[cohort.subject])[0]
        self.time = standardize_columns(frame[[cohort.time]].to_numpy())[:, 0]
        self.visit_indices = frame.groupby(cohort.subject).cumcount().to_numpy()
        dummies = pd.get_dummies(frame[cohort.covariates], drop_first=True)
        self.covariates = np.c_[self.time, standardize_columns(dummies.to_numpy(float))]
        self.outcomes: OutcomeArrays = {}
        for name, kind in self.kinds.items():
            values = encode_column(frame[name], frame[name])[:, None]
            if kind in DISCRETE_KINDS:
                levels = np.arange(len(frame[name].cat.categories))
                values = np.where(np.isnan(values), np.nan, values == levels)
            self.outcomes[name] = values
        self.missing_masks = {
            name: np.isnan(values[:, 0]) for name, values in self.outcomes.items()
        }
        self.prediction_cache: dict[str, OutcomeArrays] = {}

    @cached_property
    def design(self) -> ndarray:
        """The fixed effects: covariates, their interactions with time, and a trend."""
        time = self.time[:, None]
        covariates = self.covariates[:, 1:]
        is_follow_up = self.visit_indices[:, None] > 0
        waves = np.unique(time)
        trend = time == waves if len(waves) <= _MAX_WAVE_COUNT else standardize_columns(time**2)
        interactions = np.c_[covariates * is_follow_up, covariates * time]
        return np.c_[np.ones_like(time), self.covariates, is_follow_up, interactions, trend]

    @cached_property
    def variance_components(self) -> list[tuple[ndarray, ndarray]]:
        """The row indices and the kernels of the subjects with each number of visits."""
        return build_variance_components(self.subject_indices, self.time)

    @cached_property
    def mixed_models(self) -> dict[str, tuple[LinearMixedModel, LinearMixedModel]]:
        """The mixed models of each outcome, on the original and on the transformed scale."""
        models = {}
        for name, values in self.outcomes.items():
            original_model = LinearMixedModel(self, values)
            transformed = self.transform_outcome(name, values)
            is_unchanged = transformed is values
            transformed_model = (
                original_model if is_unchanged else LinearMixedModel(self, transformed)
            )
            models[name] = original_model, transformed_model
        return models

    @cached_property
    def examples(self) -> dict[str, Examples]:
        """The learners' training and test examples for each outcome."""
        return build_examples(self)

    def transform_outcome(self, name: str, values: ndarray) -> ndarray:
        """Return logarithms of skewed `values`, scores of ordered levels, or else `values`."""
        if self.kinds[name] in SKEWED_KINDS:
            positive_values = self.outcomes[name][self.outcomes[name] > 0]
            return np.log(values + np.quantile(positive_values, 0.1))
        if self.kinds[name] == "ordinal" or values.shape[1] == 2:
            return values @ np.arange(values.shape[1])[:, None]
        return values

    def label_columns(self, blocks: OutcomeArrays) -> ndarray:
        """Return the outcome name of each column of `blocks`, then "" for each covariate."""
        outcome_names = [name for name, block in blocks.items() for _ in range(block.shape[1])]
        return np.array(outcome_names + [""] * self.covariates.shape[1])

    def predict(self, method: str) -> OutcomeArrays:
        """Return the predictions of `method`, which are computed once and cached."""
        if method not in self.prediction_cache:
            self.prediction_cache[method] = METHODS[method](self)
        return self.prediction_cache[method]

    def impute_frame(self, method: str) -> pd.DataFrame:
        """Impute with the mean (clipped to the observed range), mode or median of `method`."""
        imputed_frame = self.frame.copy()
        for name, prediction in self.predict(method).items():
            column = imputed_frame[name]
            if self.kinds[name] == "ordinal":
                cdf = prediction.clip(0).cumsum(1)
                values = column.cat.categories[(cdf >= cdf[:, -1:] / 2).argmax(1)]
            elif self.kinds[name] == "categorical":
                values = column.cat.categories[prediction.argmax(1)]
            else:
                values = prediction[:, 0].clip(column.min(), column.max())
            imputed_frame[name] = column.fillna(pd.Series(values, column.index, column.dtype))
        return imputed_frame


def predict_locf(panel: Panel) -> OutcomeArrays:
    """Carry the last observation forward, or else use the next one, or else the column mean."""
    predictions = {}
    for name, values in panel.outcomes.items():
        neighbors = find_neighbors(panel, values)
        predictions[name] = coalesce_arrays(
            neighbors.previous, neighbors.following, neighbors.interpolated
        )
    return predictions


def predict_interpolation(panel: Panel) -> OutcomeArrays:
    """Interpolate linearly between a subject's visits, and extrapolate with a constant."""
    return {
        name: find_neighbors(panel, values).interpolated for name, values in panel.outcomes.items()
    }


def predict_mixed(panel: Panel) -> OutcomeArrays:
    """Return each outcome's BLUPs, from the log scale if that has a lower leave-one-out error."""
    predictions = {}
    for name, values in panel.outcomes.items():
        original_model, transformed_model = panel.mixed_models[name]
        observed_mask = ~panel.missing_masks[name]
        candidates = [original_model.predict(values)]
        if panel.kinds[name] in SKEWED_KINDS:
            log_values = panel.transform_outcome(name, values)
            back_transformed = np.exp(transformed_model.predict(log_values))
            calibration = np.polyfit(
                back_transformed[observed_mask, 0], values[observed_mask, 0], 1
            )
            candidates.append(np.polyval(calibration, back_transformed))
        errors = [np.mean((candidate - values)[observed_mask] ** 2) for candidate in candidates]
        predictions[name] = candidates[np.argmin(errors)]
    return predictions


def predict_mice(panel: Panel) -> OutcomeArrays:
    """Run chained regressions that ignore the subject, then classify the discrete outcomes."""
    blocks = {}
    for name, values in panel.outcomes.items():
        block = values if values.shape[1] == 1 else panel.transform_outcome(name, values)
        # Indicators of one column would only predict each other, so they enter as complete data.
        blocks[name] = standardize_columns(block) if block.shape[1] > 1 else block
    column_labels = panel.label_columns(blocks)
    imputer = IterativeImputer(skip_complete=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        completed = imputer.fit_transform(np.column_stack([*blocks.values(), panel.covariates]))

    predictions = {}
    for name, values in panel.outcomes.items():
        if values.shape[1] == 1:
            predictions[name] = completed[:, column_labels == name]
            continue
        features = standardize_columns(completed[:, column_labels != name])
        observed_mask = ~panel.missing_masks[name]
        model = LogisticRegression(C=0.1, max_iter=300)
        model.fit(features[observed_mask], values[observed_mask].argmax(1))
        predictions[name] = model.predict_proba(features) @ np.eye(values.shape[1])[model.classes_]
    return predictions


def predict_with_learner(learner_fn: Callable[[Examples], ndarray], panel: Panel) -> OutcomeArrays:
    """Predict each outcome's test rows with `learner_fn`. The other rows keep their BLUP."""
    predictions = {name: blup.copy() for name, blup in panel.predict("mixed").items()}
    for name, examples in panel.examples.items():
        if examples.test_mask.any():
            predictions[name][examples.test_mask] = learner_fn(examples)
    return predictions


def predict_ensemble(panel: Panel) -> OutcomeArrays:
    """Return the unweighted mean of the predictions of `LEARNERS`."""
    return {
        name: np.mean([panel.predict(learner)[name] for learner in LEARNERS], axis=0)
        for name in panel.outcomes
    }


METHODS: dict[str, Callable[[Panel], OutcomeArrays]] = {
    "locf": predict_locf,
    "interpolation": predict_interpolation,
    "mice": predict_mice,
    "mixed": predict_mixed,
    **{name: partial(predict_with_learner, learner_fn) for name, learner_fn in LEARNERS.items()},
    "blend": predict_ensemble,
}


def impute_with_each_method(panel: Panel) -> Iterator[tuple[str, pd.DataFrame, float]]:
    """Yield each method's name, imputed frame and time in seconds.

    A shared step runs once, and its time is added to that of every method that depends on it.
    """
    dependencies = {name: ["mixed", "examples"] for name in LEARNERS}
    dependencies["blend"] = ["mixed", "examples", *LEARNERS]
    step_seconds = {}
    for name in METHODS:
        if name in dependencies and "examples" not in step_seconds:
            start_time = perf_counter()
            _ = panel.examples  # computes the cached property
            step_seconds["examples"] = perf_counter() - start_time
        start_time = perf_counter()
        imputed_frame = panel.impute_frame(name)
        step_seconds[name] = perf_counter() - start_time
        steps = [name, *dependencies.get(name, [])]
        yield name, imputed_frame, sum(step_seconds[step] for step in steps)
