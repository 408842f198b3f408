"""Long-format data on the host: one row per visit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import chex
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

_MAX_SERIES_VISITS = 128
_MAX_SLICE_INPUTS = 2**20  # rows × width of one slice; their contexts take about 50 MB


@dataclass(frozen=True, eq=False)
class Dataset:
    """One row per visit, on the host. Build it with `dataset`.

    `censored` is −1 where a value is an upper bound, 1 where it is a lower bound, and otherwise 0.
    Only the copula model reads it.

    Examples
    --------
    >>> len(data[data.subject < 10])
    60
    """

    covariates: Float[np.ndarray, "rows q"]
    values: Float[np.ndarray, "rows columns"]
    subject: Int[np.ndarray, " rows"]
    censored: Int[np.ndarray, "rows columns"] | None = None

    def __len__(self) -> int:
        return len(self.subject)

    def __getitem__(self, rows: np.ndarray | slice) -> Dataset:
        censored = None if self.censored is None else self.censored[rows]
        return Dataset(self.covariates[rows], self.values[rows], self.subject[rows], censored)

    @property
    def censoring_direction(self) -> Int[np.ndarray, "rows columns"]:
        """`censored`, or zeros if that is None."""
        return np.zeros(self.values.shape, np.int8) if self.censored is None else self.censored

    def argsort_rows(self, time_column: int = 0) -> Int[np.ndarray, " rows"]:
        """Return the row indices in a stable sort by subject and then by `time_column`."""
        return np.lexsort((*self.covariates.T[time_column : time_column + 1], self.subject))


def dataset(covariates: ArrayLike, values: ArrayLike, subject: ArrayLike | None = None) -> Dataset:
    """Collect aligned arrays, with one row per visit.

    Parameters
    ----------
    covariates : (rows, q)
        The inputs of the kernels. NaN is missing, and disables the terms that read it.
    values : (rows, columns)
        The outcomes, which the likelihood models. NaN is missing.
    subject : (rows,)
        Labels of any sortable type. None means one series.

    Returns
    -------
    A `Dataset`, whose subjects are numbered from 0.

    Examples
    --------
    >>> core.dataset([[0], [1], [0]], [[1.5], [np.nan], [2.0]], ["b", "b", "a"]).subject.tolist()
    [1, 1, 0]
    """
    covariates = np.asarray(covariates)
    values = np.asarray(values)
    chex.assert_rank([covariates, values], 2, custom_message="Pass (rows, columns) arrays.")
    labels = np.zeros(len(values), int) if subject is None else np.asarray(subject)
    chex.assert_rank(labels, 1, custom_message="Pass one subject label per row.")
    chex.assert_equal_shape_prefix(
        [covariates, values, labels], 1, custom_message="Pass one row per visit in each array."
    )
    if not len(values):
        raise ValueError("The data have no rows.")
    unlabeled_rows = np.flatnonzero(labels != labels)
    if unlabeled_rows.size:
        raise ValueError(f"Row {unlabeled_rows[0]} has no subject (NaN). Label it or drop it.")
    infinite_cells = np.argwhere(np.isinf(covariates))
    if infinite_cells.size:
        row, column = infinite_cells[0]
        raise ValueError(
            f"Covariate column {column} holds {covariates[row, column]} in row {row}. "
            "Mark a missing covariate with NaN."
        )
    subject_index = np.unique_inverse(labels).inverse_indices.astype(np.int32)
    return Dataset(_to_float_array(covariates), _to_float_array(values), subject_index)


def _to_float_array(array: np.ndarray) -> np.ndarray:
    return array if array.dtype in (np.float32, np.float64) else array.astype(float)


def require_dataset(data: object) -> None:
    """Raise `TypeError` unless `data` is a `Dataset`, which calls that loop on the host need."""
    if not isinstance(data, Dataset):
        raise TypeError("This call runs on the host. Pass a Dataset, or use the model's VAE.")


def slice_by_subject(subject: Int[np.ndarray, " rows"], width: int) -> Iterator[slice]:
    """Return slices of complete subjects, which can be predicted one by one in bounded memory.

    `subject` is sorted, and `width` is the number of inputs in a row.
    """
    rows_per_slice = max(_MAX_SLICE_INPUTS // width, 1)
    start_rows = subject.searchsorted(subject[::rows_per_slice])
    edges = np.unique([*start_rows, len(subject)])
    return map(slice, edges[:-1], edges[1:], strict=True)


def split_long_series(data: Dataset) -> Dataset:
    """Relabel each long subject of sorted `data` as several, to bound the cost of a step."""
    _, first_rows, subject_index, visit_counts = np.unique_all(data.subject)
    segment_counts = -(-visit_counts // _MAX_SERIES_VISITS)
    first_labels = segment_counts.cumsum() - segment_counts
    visit_index = np.arange(len(data)) - first_rows[subject_index]
    segment_index = visit_index * segment_counts[subject_index] // visit_counts[subject_index]
    return replace(data, subject=(first_labels[subject_index] + segment_index).astype(np.int32))
