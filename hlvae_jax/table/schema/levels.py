"""Matching the labels in a categorical column to its levels."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from hlvae_jax.table.frames.column import Column, Label, format_list, normalize_label


def match_levels(labels: Sequence[Label], levels: Sequence[Label]) -> np.ndarray:
    """Return the index in `levels` of each of `labels`, or −1 if it has no unique match.

    An exact match is tried first, then one that ignores padding, then one that also ignores case.
    """
    exact_indices = {level: index for index, level in enumerate(levels)}
    stripped_indices = {strip_label(level): index for index, level in enumerate(levels)}
    normalized_indices: dict[str, int] = {}
    for index, key in enumerate(map(normalize_label, levels)):
        normalized_indices[key] = -1 if key in normalized_indices else index

    def find_index(label: Label) -> int:
        if label in exact_indices:
            return exact_indices[label]
        if strip_label(label) in stripped_indices:
            return stripped_indices[strip_label(label)]
        return normalized_indices.get(normalize_label(label), -1)

    return np.array([find_index(label) for label in labels], int)


def encode_levels(column: Column, levels: Sequence[Label]) -> np.ndarray:
    """Return the index in `levels` of each observed value, and raise if one has no match."""
    labels, label_indices = column.factorization
    level_indices = match_levels(labels, levels)[label_indices]
    unmatched_mask = level_indices < 0
    if unmatched_mask.any():
        raise column.build_error(
            unmatched_mask.argmax(),
            f"which is not one of its known levels: {format_list(levels, 20)}",
            "Correct it, make it missing, or fit again with it among the column's levels.",
        )
    return level_indices


def strip_label(label: Label) -> str:
    """Return `label` as NFKC-normalized text without leading or trailing whitespace."""
    return unicodedata.normalize("NFKC", str(label)).strip()
