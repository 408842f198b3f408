"""Encoding the id columns as one subject index for each row."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.column import Column, Label


def parse_id_columns(subject: Any) -> list[Any]:
    """Return an estimator's `subject` argument as a list of distinct column names."""
    if isinstance(subject, list | tuple):
        return list(dict.fromkeys(subject))
    return [] if subject is None else [subject]


def encode_subjects(id_columns: Sequence[Any], *tables: Table) -> np.ndarray:
    """Return the subject index of each row of the concatenated `tables`.

    Subjects are numbered in the sort order of their ids. Ids are never converted to floats.
    """
    subject = np.zeros(sum(map(len, tables)), np.int64)
    for name in id_columns:
        id_indices = _encode_id_column(name, tables)
        combined_indices = subject * (id_indices.max(initial=0) + 1) + id_indices
        _, subject = np.unique(combined_indices, return_inverse=True)
    return subject.astype(np.int32)


def _encode_id_column(name: Any, tables: Sequence[Table]) -> np.ndarray:
    """Return the rank of each row's id among the distinct ids of column `name` in `tables`."""
    parsed_columns = [
        _parse_ids(table.read_column(name).drop_missing_codes(())) for table in tables
    ]
    is_text_sets = [
        {isinstance(label, str) for label in labels} for labels, _ in parsed_columns if labels
    ]
    if len(is_text_sets) > 1 and not set.intersection(*is_text_sets):
        raise ValueError(
            f"The subject column {name!r} holds text in one frame and numbers in the other, so "
            "no subject would match. Give both the same dtype."
        )
    distinct_ids = {label for labels, _ in parsed_columns for label in labels}
    sorted_ids = sorted(distinct_ids, key=lambda label: (isinstance(label, str), label))
    _reject_similar_ids(name, sorted_ids, tables)
    ranks = {label: rank for rank, label in enumerate(sorted_ids)}
    row_ranks = []
    for labels, label_indices in parsed_columns:
        label_ranks = np.array([ranks[label] for label in labels], np.int64)
        row_ranks.append(label_ranks[label_indices])
    return np.concatenate(row_ranks)


def _reject_similar_ids(name: Any, sorted_ids: list[Label], tables: Sequence[Table]) -> None:
    """Raise if two ids differ only in case or leading zeros, since they may be one subject."""
    if not sorted_ids or not isinstance(sorted_ids[-1], str):  # text sorts last
        return
    first_spellings: dict[str, Label] = {}
    for label in sorted_ids:
        text = str(label).casefold()
        key = text.lstrip("0") if text.isdecimal() else text
        similar_id = first_spellings.setdefault(key, label)
        if similar_id == label:
            continue
        for table in tables:
            column = table.read_column(name)
            labels, label_indices = _parse_ids(column)
            if label in labels:
                raise column.build_error(
                    (label_indices == labels.index(label)).argmax(),
                    f"and also the id {similar_id!r}, which differs only in case or in leading "
                    "zeros",
                    "If they are one subject, spell them alike. If not, rename one of them.",
                )


def _parse_ids(column: Column) -> tuple[list[Label], np.ndarray]:
    """Return the ids in `column` without padding, and the index of each row's id among them."""
    column.require_complete("subject")
    if column.values.dtype.kind == "f":
        exact_integer_limit = 2 ** (np.finfo(column.values.dtype).nmant + 1)
        inexact_mask = abs(column.values) >= exact_integer_limit
        if inexact_mask.any():
            problem = "a float too large to tell ids apart"
            raise column.build_error(
                inexact_mask.argmax(), problem, "Read the ids as integers or text."
            )
    labels, label_indices = column.factorization
    stripped_labels = [
        unicodedata.normalize("NFKC", label).strip() if isinstance(label, str) else label
        for label in labels
    ]
    return stripped_labels, label_indices
