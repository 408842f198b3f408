"""The baseline imputation methods that `evaluate` compares with the model."""

from typing import Any

import numpy as np

from hlvae_jax import core


def impute_with_baselines(
    data: core.Dataset, column_index: int, kind: str
) -> dict[str, np.ndarray]:
    """Return each baseline method's imputed values for one column of sorted `data`.

    The arrays have an entry for every row, but only those of missing values are meaningful. If a
    subject has no earlier value, its next one is used; if it has none, the column's average is.
    """
    # `Any` avoids NumPy's overloads, which would take mypy minutes to check.
    values: Any = data.values[:, column_index].astype(float)
    time: Any = data.covariates[:, 0].astype(float)
    observed_rows: Any = np.flatnonzero(~np.isnan(values))
    rows: Any = np.arange(len(data))
    insertion_indices = observed_rows.searchsorted(rows)
    previous_rows = observed_rows[(insertion_indices - 1).clip(0)]
    next_rows = observed_rows[insertion_indices.clip(max=len(observed_rows) - 1)]
    has_previous = (previous_rows < rows) & (data.subject[previous_rows] == data.subject)
    has_next = (next_rows > rows) & (data.subject[next_rows] == data.subject)
    previous_values = values[previous_rows]
    next_values = values[next_rows]

    average = _compute_average(values[observed_rows], kind)
    carried = np.select([has_previous, has_next], [previous_values, next_values], average)

    durations = np.maximum(time[next_rows] - time[previous_rows], 1e-30)
    elapsed_fraction = (time - time[previous_rows]) / durations
    if kind == "categorical":  # nearest-neighbor interpolation
        interpolated = np.where(elapsed_fraction > 0.5, next_values, previous_values)
    else:
        change = (next_values - previous_values) * elapsed_fraction
        interpolated = previous_values + (np.round(change) if kind == "ordinal" else change)
    return {
        "carry_forward": carried,
        "interpolation": np.where(has_previous & has_next, interpolated, carried),
        "average": np.full(len(data), average),
    }


def _compute_average(values: np.ndarray, kind: str) -> float:
    """Return the mode of a categorical column, the median of an ordinal one, or else the mean."""
    if kind == "categorical":
        return float(np.bincount(values.astype(int)).argmax())
    if kind == "ordinal":
        return float(np.quantile(values, 0.5, method="lower"))
    return float(values.mean())
