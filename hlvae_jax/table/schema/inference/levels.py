"""Inference of a categorical column's levels, and rejection of levels that identify people."""

import re
import warnings
from collections import defaultdict

import numpy as np

from hlvae_jax.table.frames.column import Column, Label, format_list, normalize_label, to_label
from hlvae_jax.table.frames.errors import InputError, InputWarning, Remedy
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.covariate import Covariate, find_varying_subjects
from hlvae_jax.table.schema.levels import strip_label
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.screening import passthrough
from hlvae_jax.table.screening.passthrough import MAX_LEVELS

_IDENTIFIER_FRACTION = 0.7  # of the rows or subjects; an identifier has more levels than this
_MAX_LEVELS_DISTINCT_BY_ACCIDENT = 7
_MAX_LEVELS_PER_OBSERVED_LEVEL = 4  # beyond this, a dtype's unused categories are dropped
_GENOTYPE_PATTERN = re.compile(r"(([a-z])/?\2)+")  # AA, Aa or A/a, after case folding


def infer_levels(column: Column, kind: kinds.Categorical, *, include_unused: bool) -> list[Label]:
    """Return the levels of `column` in order.

    With `include_unused`, the categories of the dtype are levels even if they never occur.
    """
    is_ordinal = isinstance(kind, kinds.Ordinal)
    missing_keys = set(map(normalize_label, kind.missing))
    categories = (column.categories or []) if include_unused else []
    has_ordered_dtype = column.is_ordered or (is_ordinal and column.is_enumerated)

    fixed_levels = kind.levels
    if fixed_levels is None and categories and has_ordered_dtype:
        fixed_levels = [label for label in categories if normalize_label(label) not in missing_keys]
    if fixed_levels is not None:
        levels = list(map(to_label, fixed_levels))
        if len(levels) > MAX_LEVELS:
            raise _build_level_count_error(column, levels)
        return levels

    levels = _merge_spellings(column)
    if len(levels) > MAX_LEVELS or _is_nearly_unique(len(levels), len(column.row_indices)):
        raise _build_level_count_error(column, levels)
    excluded_keys = {"", *missing_keys, *map(normalize_label, levels)}
    unused = [
        to_label(label) for label in categories if normalize_label(label) not in excluded_keys
    ]
    if len(levels) + len(unused) <= min(_MAX_LEVELS_PER_OBSERVED_LEVEL * len(levels), MAX_LEVELS):
        levels += unused
    if is_ordinal and len(levels) > 1 and any(parse_number(level) is None for level in levels):
        problem = (
            f"Column {column.name!r} is ordinal, but {format_list(levels)} have no known order."
        )
        raise InputError(problem, Remedy.ORDER_LEVELS, column=column.name)
    return sorted(levels, key=_get_sort_key)


def reject_subject_identifier(
    description: Covariate | Outcome, column: Column, subject: np.ndarray
) -> None:
    """Raise if the levels are constant within subjects, and nearly unique among them.

    Such levels would save the subjects' names in the model, and would exclude new subjects.
    """
    level_count = len(description.levels or ())
    subject_count = subject.max() + 1
    if not _is_nearly_unique(level_count, subject_count):
        return
    if not find_varying_subjects(description.read_values(column), subject).any():
        problem = (
            f"Column {column.name!r} has {level_count:,} levels for {subject_count:,} subjects "
            "and never changes within one, like an identifier."
        )
        raise _build_identifier_error(column, problem)


def reject_free_text(column: Column, subject: np.ndarray) -> None:
    """Raise if the observed values of a categorical covariate are identifiers or notes."""
    if passthrough.is_identifying_text(column, subject):
        problem = f"The covariate {column.name!r} looks like free text, which a model would save."
        raise _build_identifier_error(column, problem)


def _is_nearly_unique(level_count: int, item_count: int) -> bool:
    """Return whether most of `item_count` rows or subjects could have a level to themselves."""
    return level_count > max(_IDENTIFIER_FRACTION * item_count, _MAX_LEVELS_DISTINCT_BY_ACCIDENT)


def _build_level_count_error(column: Column, levels: list[Label]) -> InputError:
    problem = (
        f"Column {column.name!r} has {len(levels):,} levels in {len(column.row_indices):,} values "
        f"({format_list(levels, 3)}), so it looks like free text or an identifier."
    )
    return _build_identifier_error(column, problem)


def _build_identifier_error(column: Column, problem: str) -> InputError:
    return InputError(problem, Remedy.LIST_LEVELS, column=column.name, max_levels=MAX_LEVELS)


def _get_sort_key(level: Label) -> tuple:
    """Return a key that sorts numbers by value, and then text alphabetically."""
    number = parse_number(level)
    return number is None, number, normalize_label(level), str(level)


def _merge_spellings(column: Column) -> list[Label]:
    """Return the most frequent label of each group that differs only in padding or case."""
    labels, label_indices = column.factorization
    counts = dict(zip(labels, np.bincount(label_indices), strict=True))
    differ_only_in_case = len(set(map(normalize_label, labels))) == 1 and isinstance(labels[0], str)
    groups = defaultdict(list)
    for label in sorted(labels, key=lambda label: (-counts[label], len(str(label)), str(label))):
        # Case is significant in genotypes, and where it is the only difference between labels.
        is_case_sensitive = differ_only_in_case or _GENOTYPE_PATTERN.fullmatch(
            normalize_label(label)
        )
        key = strip_label(label) if is_case_sensitive else normalize_label(label)
        groups[key].append(label)
    merges = [
        f"{format_list(variants)} as {level!r}" for level, *variants in groups.values() if variants
    ]
    if merges:
        problem = (
            f"Column {column.name!r} has labels that differ only in case or padding; merged "
            f"{'; '.join(merges[:8])}."
        )
        warnings.warn(
            InputWarning(problem, Remedy.DISTINGUISH_LEVELS, column=column.name), stacklevel=2
        )
    return [spellings[0] for spellings in groups.values()]
