"""The detection of columns that must not be modeled: checkboxes, free text and record numbers.

Imputing a checkbox would invent events. The other two identify people, and a model would store
them and copy them to other subjects. In every function, `subject` holds each row's subject index.
"""

import re
from itertools import compress

import numpy as np

from hlvae_jax.table.frames.column import Column, normalize_label
from hlvae_jax.table.frames.numerals import parse_number

MAX_LEVELS = 500  # each level has a latent, and a column with more is usually free text

_CHECKED_LABELS = {
    *("1", "true", "t", "x", "✓", "✔", "checked", "ticked"),
    *("yes", "y", "ja", "oui", "si", "sí"),
}
# Patterns for the last word of a column's name. Measurements can match the third one too.
_TEXT_NAME = re.compile(r"notes?|comments?|remarks?|memo|narrative|(free)?text|specify|verbatim")
_ID_NAME = re.compile(r"(u?subj|pat|pt)?id|mrn|ssn|(tele)?phone|barcode|accession|record")
_NUMBER_NAME = re.compile(r"number|no|nr|num")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])\d*")
_CONTACT_DETAILS = re.compile(r"\S@\S|\d{5}")

_MAX_RARE_SUBJECTS = 2  # a value that at most this many subjects have may be personal
_MIN_IDENTIFIERS = 8  # fewer values can be distinct by coincidence
_MIN_DISTINCT_FRACTION = 0.7
_MIN_SUBJECT_FRACTION = 0.9
_MIN_RECORD_DIGITS = 6
_RECORD_QUANTILES = (0.15, 0.95)  # which exclude a few placeholders and typos
_MIN_MINORITY_COUNT = 5  # fewer cells with other labels are no evidence of a second category
_LABEL_SAMPLE_SIZE = 8  # enough to tell text from numbers
_LONG_TEXT_FACTOR = 1.5  # times the length of the longest common label


def is_checkbox(column: Column, subject: np.ndarray) -> bool:
    """Return whether `column` marks an event, so that a blank cell may mean its absence.

    Such a column has blank cells, and holds either only labels such as "yes"; or a single value, in
    under half of the rows; or almost only one text label, for under half of the subjects.
    """
    if not 0 < len(column.row_indices) < len(column):
        return False
    labels, label_indices = column.factorization
    has_few_labels = len(labels) <= len(_CHECKED_LABELS)
    normalized_labels = set(map(normalize_label, labels)) if has_few_labels else set()
    if normalized_labels and normalized_labels <= _CHECKED_LABELS:
        return True
    if len(normalized_labels) == 1:
        return _is_sparse(column)
    minority_count = len(label_indices) - np.bincount(label_indices).max()
    is_text = all(
        isinstance(label, str) and parse_number(label) is None
        for label in labels[:_LABEL_SAMPLE_SIZE]
    )
    is_mostly_absent = _compute_subject_fraction(column, subject) < 0.5
    return bool(is_text and is_mostly_absent and minority_count < _MIN_MINORITY_COUNT)


def is_identifying_text(column: Column, subject: np.ndarray) -> bool:
    """Return whether a text `column` clearly holds identifiers, notes or contact details."""
    labels, _ = column.factorization
    subject_counts = _count_subjects(column, subject)
    if len(labels) > MAX_LEVELS or _is_mostly_distinct(subject_counts):
        return True
    texts = [str(label) for label in labels]
    is_yes_or_no = len(texts) == 2 and not _CHECKED_LABELS.isdisjoint(map(normalize_label, texts))
    if _has_name(column, _TEXT_NAME) and not is_yes_or_no:
        return True
    unusual_texts = _select_unusual_texts(texts, subject_counts)
    return any(_CONTACT_DETAILS.search(text) for text in unusual_texts)


def has_remarks(column: Column, subject: np.ndarray) -> bool:
    """Return whether some rare labels of a text `column` seem to be remarks about one visit.

    A rare category, such as an ethnicity, is instead its subject's only label, in a column that
    nearly every subject has.
    """
    labels, label_indices = column.factorization
    subject_counts = _count_subjects(column, subject)
    subject_indices = column.get_subject_indices(subject)
    rare_mask = (subject_counts <= _MAX_RARE_SUBJECTS)[label_indices]
    is_attribute = not np.isin(subject_indices[rare_mask], subject_indices[~rare_mask]).any()
    if is_attribute and _compute_subject_fraction(column, subject) > _MIN_SUBJECT_FRACTION:
        return False
    unusual_texts = _select_unusual_texts([str(label) for label in labels], subject_counts)
    common_label_count = (subject_counts > _MAX_RARE_SUBJECTS).sum()
    if _is_sparse(column) and common_label_count == 1:
        return any(normalize_label(text) not in _CHECKED_LABELS for text in unusual_texts)
    # A remark has several words, but some non-ASCII scripts have no spaces.
    return any(len(text.split()) > 1 or not text.isascii() for text in unusual_texts)


def is_record_number(column: Column, subject: np.ndarray) -> bool:
    """Return whether a numeric `column` is an identifier of subjects or rows.

    It must have a different integer for most of them. A measurement can have that too, so its name,
    its consecutive values or its constant digit count must also suggest an identifier.
    """
    numbers = column.to_numbers()
    if (numbers % 1).any() or numbers.min() < 0:
        return False
    subject_count = np.count_nonzero(np.bincount(subject[column.row_indices]))
    range_size = np.ptp(numbers) + 1
    if range_size < _MIN_DISTINCT_FRACTION * subject_count:
        return False  # most counts and scores return here, before any sorting
    subject_counts = _count_subjects(column, subject)
    if not _is_mostly_distinct(subject_counts):
        return False
    is_sequence = range_size == len(subject_counts) == subject_counts.sum()
    if _has_name(column, _ID_NAME) or (is_sequence and subject_count > 1):
        return True
    has_repeated_visits = len(column) > subject.max() + 1
    is_time_varying = _MIN_SUBJECT_FRACTION * subject_counts.sum() > subject_count
    if not has_repeated_visits or is_time_varying:
        return False  # it is not demonstrably constant within subjects
    lower_quantile, upper_quantile = np.quantile(numbers, _RECORD_QUANTILES)
    min_digit_count = len(f"{lower_quantile:.0f}")
    max_digit_count = len(f"{upper_quantile:.0f}")
    is_long = min_digit_count == max_digit_count >= _MIN_RECORD_DIGITS and (numbers % 10).any()
    return bool(is_long or _has_name(column, _NUMBER_NAME))


def _is_sparse(column: Column) -> bool:
    return len(column.row_indices) < len(column) / 2


def _select_unusual_texts(texts: list[str], subject_counts: np.ndarray) -> list[str]:
    """Return the rare `texts` that are much longer than all the common ones."""
    rare_mask = subject_counts <= _MAX_RARE_SUBJECTS
    byte_counts = np.array([len(text.strip().encode()) for text in texts])
    long_mask = byte_counts > _LONG_TEXT_FACTOR * byte_counts[~rare_mask].max(initial=0)
    return list(compress(texts, rare_mask & long_mask))


def _compute_subject_fraction(column: Column, subject: np.ndarray) -> float:
    """Return the fraction of the subjects, or of the rows of a single series, that have a value."""
    subject_count = subject.max() + 1 if subject.any() else len(subject)
    return float(len(np.unique(column.get_subject_indices(subject))) / subject_count)


def _count_subjects(column: Column, subject: np.ndarray) -> np.ndarray:
    """Return the number of subjects that have each distinct value of `column`."""
    labels, label_indices = column.factorization
    pair_ids = np.unique(column.get_subject_indices(subject) * len(labels) + label_indices)
    return np.bincount(pair_ids % len(labels))


def _is_mostly_distinct(subject_counts: np.ndarray) -> bool:
    """Return whether there are many values, and few of them belong to several subjects."""
    min_count = max(_MIN_DISTINCT_FRACTION * subject_counts.sum(), _MIN_IDENTIFIERS)
    return bool(len(subject_counts) >= min_count)


def _has_name(column: Column, pattern: re.Pattern[str]) -> bool:
    """Return whether `pattern` matches the last word of a name like "patient_id" or "PatientID"."""
    words = _NAME_WORD.findall(str(column.name))
    return bool(words and pattern.fullmatch(words[-1].lower()))
