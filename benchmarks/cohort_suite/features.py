"""The longitudinal features and the training examples of the supervised baselines."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from numpy import ndarray

if TYPE_CHECKING:
    from cohort_suite.baselines import OutcomeArrays, Panel

# A panel with more rows than this has one random truncation fewer, to save time.
_LARGE_PANEL_ROW_COUNT = 10_000


class Neighbors(NamedTuple):
    """For each row, the subject's nearest observed values at other visits."""

    previous: ndarray
    following: ndarray
    interpolated: ndarray
    time_since: ndarray
    time_until: ndarray


class Examples(NamedTuple):
    """The training rows of one outcome, and the rows in `test_mask` that are to be predicted."""

    train_features: ndarray
    train_blup: ndarray
    train_targets: ndarray
    train_subjects: ndarray
    test_mask: ndarray
    test_features: ndarray
    test_blup: ndarray

    def standardize_features(self) -> list[ndarray]:
        """Return the training and the test features, standardized together."""
        stacked = standardize_columns(np.r_[self.train_features, self.test_features])
        return np.split(stacked, [len(self.train_features)])


def standardize_columns(values: ndarray) -> ndarray:
    """Center and scale each column of `values`, and replace missing values with 0."""
    frame = pd.DataFrame(values)
    return ((frame - frame.mean()) / (frame.std() + 1e-9)).fillna(0).to_numpy()


def coalesce_arrays(first: ndarray, *fallbacks: ndarray) -> ndarray:
    """Return the first argument that is not NaN, element by element."""
    if not fallbacks:
        return first
    return np.where(np.isnan(first), coalesce_arrays(*fallbacks), first)


def find_neighbors(panel: Panel, values: ndarray) -> Neighbors:
    """Return each row's neighbors in `values`. Without any, the interpolation is the mean."""
    observed_time = np.where(np.isnan(values[:, 0]), np.nan, panel.time)
    by_subject = pd.DataFrame(np.c_[observed_time, values]).groupby(panel.subject_indices)
    previous_rows = by_subject.shift(1).groupby(panel.subject_indices).ffill().to_numpy()
    following_rows = by_subject.shift(-1).groupby(panel.subject_indices).bfill().to_numpy()
    time_since = panel.time[:, None] - previous_rows[:, :1]
    time_until = following_rows[:, :1] - panel.time[:, None]
    previous = previous_rows[:, 1:]
    following = following_rows[:, 1:]
    linear = (previous * time_until + following * time_since) / (time_since + time_until)
    interpolated = coalesce_arrays(linear, previous, following, np.nanmean(values, 0))
    return Neighbors(previous, following, interpolated, time_since, time_until)


def build_features(panel: Panel, outcomes: OutcomeArrays) -> dict[str, tuple[ndarray, ndarray]]:
    """Return the features and the BLUP of each cell. Neither depends on the cell's value."""
    history_features = {}  # predict the same outcome
    cross_features = {}  # predict the other outcomes
    blups = {}
    for name, original_values in outcomes.items():
        values = panel.transform_outcome(name, original_values)
        original_model, transformed_model = panel.mixed_models[name]
        blups[name] = original_model.predict(original_values)
        expected = transformed_model.predict(values)
        previous, following, interpolated, time_since, time_until = find_neighbors(panel, values)
        other_count, other_mean = _summarize_other_visits(panel, values)
        completed = coalesce_arrays(values, expected)
        if values.shape[1] == 1:
            history = [blups[name], expected, previous, following, interpolated, other_mean]
            cross_features[name] = np.c_[completed, expected, np.nan_to_num(values - expected)]
        else:
            levels = np.arange(values.shape[1])
            history = [expected, interpolated, previous @ levels, following @ levels]
            cross_features[name] = completed
        history_features[name] = [*history, time_since, time_until, other_count, panel.covariates]

    features = {}
    for name, blup in blups.items():
        other_blocks = [block for other_name, block in cross_features.items() if other_name != name]
        features[name] = np.column_stack(history_features[name] + other_blocks), blup
    return features


def _summarize_other_visits(panel: Panel, values: ndarray) -> tuple[ndarray, ndarray]:
    """Return the count and the mean of the observed `values` at each subject's other visits."""
    summands = np.c_[~np.isnan(values[:, :1]), np.nan_to_num(values)]
    sums = (
        pd.DataFrame(summands).groupby(panel.subject_indices).transform("sum").to_numpy() - summands
    )
    count = sums[:, :1]
    return count, sums[:, 1:] / np.where(count > 0, count, np.nan)


def build_examples(panel: Panel) -> dict[str, Examples]:
    """Return training examples that resemble the missing values, for each outcome.

    Imputation is simulated by leaving out one cell at a time, and forecasting by truncating the
    observed histories.
    """
    full_features = build_features(panel, panel.outcomes)
    if panel.is_forecast:
        history_lengths = _compute_history_lengths(panel)
        target_mask = panel.visit_indices >= history_lengths[panel.subject_indices]
        training_sets = _truncate_histories(panel, history_lengths)
    else:
        target_mask = np.ones(len(panel.subject_indices), bool)
        training_sets = [(target_mask, full_features)]

    examples = {}
    for name, values in panel.outcomes.items():
        parts = []
        for row_mask, features in training_sets:
            train_mask = row_mask & ~panel.missing_masks[name]
            parts.append(
                [array[train_mask] for array in (*features[name], values, panel.subject_indices)]
            )
        train_arrays = [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
        test_mask = target_mask & panel.missing_masks[name]
        all_features, blup = full_features[name]
        examples[name] = Examples(
            *train_arrays, test_mask, all_features[test_mask], blup[test_mask]
        )
    return examples


def _compute_history_lengths(panel: Panel) -> ndarray:
    """Return each subject's number of visits up to the last one with an observed outcome."""
    has_observation = ~np.all(list(panel.missing_masks.values()), axis=0)
    visit_numbers = np.where(has_observation, panel.visit_indices + 1, 0)
    return pd.Series(visit_numbers).groupby(panel.subject_indices).max().to_numpy()


def _truncate_histories(panel: Panel, history_lengths: ndarray) -> list[tuple[ndarray, dict]]:
    """Return the mask of removed rows and the features, after a truncation at the midpoint
    and after each of several random truncations."""
    rng = np.random.default_rng(0)
    random_count = 2 if len(panel.subject_indices) > _LARGE_PANEL_ROW_COUNT else 3
    cutoffs = [(history_lengths + 1) // 2]
    cutoffs += [rng.integers(1, np.maximum(history_lengths, 2)) for _ in range(random_count)]
    training_sets = []
    for cutoff in cutoffs:
        removed_mask = panel.visit_indices >= cutoff[panel.subject_indices]
        truncated = {
            name: np.where(removed_mask[:, None], np.nan, values)
            for name, values in panel.outcomes.items()
        }
        training_sets.append((removed_mask, build_features(panel, truncated)))
    return training_sets
