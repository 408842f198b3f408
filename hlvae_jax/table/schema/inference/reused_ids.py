"""Detection of subject ids that several sites use for different people."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.frames.errors import InputError, Remedy
from hlvae_jax.table.schema.covariate import Covariate
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.subjects import encode_subjects

_SITE_NAME_PATTERN = re.compile(
    r"site|cent(er|re)|clinic|hospital|school|study|cohort|country", re.IGNORECASE
)
# A larger sample would not change the result.
_MAX_ROWS = 5000
_MAX_OUTCOMES = 20
_MIN_ROWS_PER_SITE = 10
_MIN_REUSED_IDS = 5

_RowPairs = tuple[np.ndarray, np.ndarray]


def reject_reused_ids(
    table: Table, subject_column: Any, time_covariate: Covariate, outcomes: Sequence[Outcome]
) -> None:
    """Raise if a column splits the ids into people whose outcomes are uncorrelated.

    The rows of one id are correlated. If that holds within a site but not between sites, although
    the visits overlap in time, then each site numbers its subjects independently.
    """
    subject = encode_subjects([subject_column], table)
    rows = np.flatnonzero(subject <= np.sort(subject)[:_MAX_ROWS][-1])
    subject = subject[rows]
    time = time_covariate.read_values(table.read_column(time_covariate.name))[rows]
    duplicate_count = len(rows) - len(np.unique(np.c_[subject, time], axis=0))
    checked_outcomes = [outcome for outcome in outcomes if outcome.is_modeled][:_MAX_OUTCOMES]
    outcome_values = {
        outcome.name: outcome.read_values(table.read_column(outcome.name))[rows]
        for outcome in checked_outcomes
    }
    outcome_names = {outcome.name for outcome in outcomes}
    for name in table.column_names:
        if name in (subject_column, time_covariate.name) or table.column_names.count(name) > 1:
            continue
        # An outcome can be a transient state, so it is a candidate only if its name suggests a
        # site, or if it separates nearly all the rows that have the same id and time.
        is_candidate = name not in outcome_names or _SITE_NAME_PATTERN.search(str(name))
        if not is_candidate and not duplicate_count:
            continue
        site = _encode_sites(table, name, rows)
        if site is None:
            continue
        distinct_count = len(np.unique(np.c_[subject, time, site], axis=0))
        separates_duplicates = distinct_count > len(rows) - duplicate_count / 10
        if not is_candidate and not separates_duplicates:
            continue
        columns = [values for key, values in outcome_values.items() if key != name]
        if columns and _is_uncorrelated_between_sites(subject, time, site, columns):
            site_labels, _ = table.read_column(name).factorization
            problem = (
                f"The ids in column {subject_column!r} recur at several values of {name!r} "
                f"({format_list(site_labels, 4)}), and the outcomes there are unrelated, so they "
                "seem to be different people."
            )
            raise InputError(problem, Remedy.SUBJECT, column=subject_column, site=name)


def _encode_sites(table: Table, name: Any, rows: np.ndarray) -> np.ndarray | None:
    """Return the level index of each of `rows`, or None if column `name` cannot hold sites."""
    try:
        column = table.build_table({"site": table.take_rows(name, rows)}).read_column("site")
        labels, label_indices = column.factorization
    except ValueError, TypeError:  # a column that the model does not read may hold any object
        return None
    is_complete = len(label_indices) == len(rows)
    if is_complete and 1 < len(labels) <= len(rows) / _MIN_ROWS_PER_SITE:
        return label_indices
    return None


def _is_uncorrelated_between_sites(
    subject: np.ndarray, time: np.ndarray, site: np.ndarray, columns: list[np.ndarray]
) -> bool:
    """Return whether an id's consecutive rows correlate far less between sites than within one."""

    def find_pairs(order: np.ndarray, *, same_site: bool) -> _RowPairs:
        first, second = order[:-1], order[1:]
        pair_mask = subject[first] == subject[second]
        pair_mask &= (site[first] == site[second]) == same_site
        return first[pair_mask], second[pair_mask]

    within_pairs = find_pairs(np.lexsort((time, site, subject)), same_site=True)
    between_pairs = find_pairs(np.lexsort((time, subject)), same_site=False)
    reused_id_count = len(np.unique(subject[between_pairs[0]]))
    # A subject who moves changes site once. Visits that overlap in time alternate between sites.
    has_overlapping_visits = len(between_pairs[0]) >= 2 * reused_id_count
    if not len(within_pairs[0]) or reused_id_count < _MIN_REUSED_IDS or not has_overlapping_visits:
        return False
    correlations = [
        _compute_pair_correlations(values, site, [within_pairs, between_pairs])
        for values in columns
    ]
    within, between = np.mean(correlations, axis=0)
    min_significant_difference = 3 / np.sqrt(reused_id_count + 25)
    return bool(between < within / 3 and within - between > min_significant_difference)


def _compute_pair_correlations(
    values: np.ndarray, site: np.ndarray, pair_sets: list[_RowPairs]
) -> list[float]:
    """Return the correlation of within-site normal scores over each of `pair_sets`.

    All are 0 if any set has no pair of observed `values`.
    """
    scores = np.full(len(values), np.nan)
    for site_index in np.unique(site):
        rows = np.flatnonzero((site == site_index) & ~np.isnan(values))
        _, value_indices, counts = np.unique(values[rows], return_inverse=True, return_counts=True)
        if len(counts) > 1:
            midranks = (counts.cumsum() - counts / 2) / len(rows)
            scores[rows] = special.ndtri(midranks)[value_indices]
    correlations = []
    for first, second in pair_sets:
        pairs = np.c_[scores[first], scores[second]]
        pairs = pairs[~np.isnan(pairs).any(1)]
        if not len(pairs):
            return [0.0] * len(pair_sets)
        correlations.append(2 * pairs.prod(1).sum() / ((pairs**2).sum() + 1e-9))
    return correlations
