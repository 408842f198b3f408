"""Each group's mean trajectory and its contrast with a reference, standardized over subjects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from hlvae_jax import core
from hlvae_jax.table.encoding.future import build_time_table
from hlvae_jax.table.frames.adapters import Frame
from hlvae_jax.table.frames.column import normalize_label
from hlvae_jax.table.imputation.task import ImputationTask
from hlvae_jax.table.results.convergence import Convergence
from hlvae_jax.table.results.groups import Groups
from hlvae_jax.table.results.outcome_means import MeanFn, build_outcome_mean, find_source_outcome

_DEFAULT_TIME_COUNT = 12  # without a schedule; they span this quantile of the rows' times
_LAST_TIME_QUANTILE = 0.95
_MAX_SCHEDULED_TIMES = 60
_CONTROL_LABELS = "placebo", "control", "sham", "usual care"
_RESERVED_NAMES = "category", "mean", "contrast", "standard_error", "lower", "upper", "p_value"


@dataclass(frozen=True, eq=False, repr=False)
class Trajectories:
    """The result of `HLVAE.trajectories`.

    Attributes
    ----------
    means
        For each group and time, the "mean", its "standard_error", and "lower" and "upper". For a
        categorical outcome it is the probability of each "category", or of the second of two.
    contrasts
        The same for each other group minus the `reference`, as "contrast", with a "p_value".
    outcome, by, reference, level
        The arguments of the call.

    Examples
    --------
    >>> list(model.trajectories(frame, "scan_1", by="group").means)
    ['group', 'year', 'mean', 'standard_error', 'lower', 'upper']
    """

    means: Frame
    contrasts: Frame
    outcome: Any
    by: Any
    reference: Any
    level: float

    def __repr__(self) -> str:
        text = f"Mean {self.outcome}, with {100 * self.level:g}% intervals\n{self.means}"
        if self.by is None:
            return text
        return f"{text}\nLess {self.by} {self.reference}\n{self.contrasts}"


def estimate_trajectories(
    task: ImputationTask, outcome: Any, by: Any, reference: Any, times: Any, level: float
) -> Trajectories:
    """Return the result of `HLVAE.trajectories`, for a model that supports marginal means."""
    schema = task.schema
    table = task.table
    column = schema.get_modeled_outcome(outcome, include_derived=True)
    data = task.panel.data
    if task.auxiliary:  # subjects who lack a covariate may differ from the others
        data = task.impute_covariates(next(task.iterate_draws(0, np.random.default_rng(0))))
    groups = Groups.from_covariate(schema, by, data.covariates)
    reference_index = _find_reference_group(groups, reference)
    time_grid = _choose_times(task, data, times)

    mean_function = task.main.model.build_mean_function(task.main.state)
    mean_fn = build_outcome_mean(schema, mean_function, outcome)
    convergence = Convergence(schema, task.main.model, task.main.state)
    convergence.check_outcome(find_source_outcome(schema, outcome))
    means = _standardize_means(mean_fn, data, groups, time_grid)
    categories = column.levels if column.kind == "categorical" else None
    if categories and len(categories) == 2:
        means = means[:, :, 1:]
        categories = categories[1:]

    def build_frame(estimate_name: str, draws: np.ndarray, group_indices: Sequence[int]) -> Frame:
        row_groups, row_categories, row_times = np.indices(draws.shape[1:]).reshape(3, -1)
        keys = {}
        if by is not None:
            keys[by] = [groups.labels[group_indices[index]] for index in row_groups]
        time_name = schema.time.name
        time_table = build_time_table(table, time_name, schema.time.decode_times(time_grid))
        keys[time_name] = time_table.take_rows(time_name, row_times)
        columns: dict[Any, Any] = {
            f"{name}_" if name in _RESERVED_NAMES else name: values for name, values in keys.items()
        }
        if categories:
            columns["category"] = [categories[index] for index in row_categories]
        band = mean_function.compute_band(draws, level)
        columns[estimate_name] = band.estimate.ravel()
        columns["standard_error"] = band.standard_error.ravel()
        columns["lower"] = band.lower.ravel()
        columns["upper"] = band.upper.ravel()
        if estimate_name == "contrast":
            columns["p_value"] = band.p_value.ravel()
        return table.build_table(
            {name: table.build_series(values) for name, values in columns.items()}
        ).frame

    all_indices = range(len(groups.labels))
    other_indices = [index for index in all_indices if index != reference_index]
    contrasts = means[:, other_indices] - means[:, [reference_index]]
    return Trajectories(
        means=build_frame("mean", means, all_indices),
        contrasts=build_frame("contrast", contrasts, other_indices),
        outcome=outcome,
        by=by,
        reference=groups.labels[reference_index],
        level=level,
    )


def _find_reference_group(groups: Groups, reference: Any) -> int:
    """Return the index of `reference`, or else of the first control group, or else 0."""
    if reference is not None:
        return groups.find_index(reference)
    for index, label in enumerate(groups.labels):
        if normalize_label(label) in _CONTROL_LABELS:
            return index
    return 0


def _choose_times(task: ImputationTask, data: core.Dataset, times: Any) -> np.ndarray:
    """Return sorted times in model units: `times`, or else the schedule, or else an even grid."""
    time_covariate = task.schema.time
    if times is not None:
        time_column = build_time_table(task.table, time_covariate.name, times).read_column(
            time_covariate.name
        )
        return np.unique(time_covariate.read_values(time_column))
    if task.schema.schedule:
        time_grid = np.array(task.schema.schedule)
    else:
        first_time, last_time = np.quantile(data.covariates[:, 0], [0, _LAST_TIME_QUANTILE])
        time_grid = np.unique(np.linspace(first_time, last_time, _DEFAULT_TIME_COUNT))
    indices = np.linspace(0, len(time_grid) - 1, _MAX_SCHEDULED_TIMES).astype(int)
    return time_grid[np.unique(indices)]


def _standardize_means(
    mean_fn: MeanFn, data: core.Dataset, groups: Groups, time_grid: np.ndarray
) -> Float[np.ndarray, "draws groups summaries times"]:
    """Return the means with all subjects in each group in turn.

    At each time, a subject has the other covariates of its nearest row.
    """
    _, first_rows = np.unique(data.subject, return_index=True)
    means = []
    for time in time_grid:
        by_distance = np.lexsort((abs(data.covariates[:, 0] - time), data.subject))
        rows = data.covariates[by_distance[first_rows]]
        rows[:, 0] = time
        means.append([mean_fn(groups.assign_rows(rows, i)) for i in range(len(groups.labels))])
    return np.transpose(means, (2, 1, 3, 0))
