import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlvae_jax import core


def make_indexed_dataset(visit_counts):
    subject = np.random.default_rng(0).permutation(
        np.repeat(np.arange(len(visit_counts)), visit_counts)
    )
    row_indices = np.arange(len(subject))[:, None]
    return core.dataset(row_indices, row_indices, subject)


@given(st.lists(st.integers(1, 400), min_size=1, max_size=40), st.none() | st.integers(1, 500))
def test_epoch_contains_every_row_once_and_splits_no_subject(visit_counts, batch_size):
    data = make_indexed_dataset(visit_counts)
    batches = list(core.Batches(data, batch_size).shuffled(np.random.default_rng(0)))
    row_indices = np.concatenate([batch.values[batch.observed] for batch in batches])
    assert sorted(row_indices) == list(range(len(data)))
    block_subjects = []
    for batch in batches:
        for block in batch.subject:
            block_subjects.extend(set(block) - {core.PADDING})
    assert sorted(block_subjects) == list(range(len(visit_counts)))
    assert {float(batch.weight) for batch in batches} == {len(batches)}


def test_one_long_subject_adds_no_padding():
    data = make_indexed_dataset([6] * 500 + [3000])
    assert sum(batch.subject.size for batch in core.Batches(data, 600)) == len(data)


def test_short_ragged_subjects_have_one_batch_shape_with_little_padding():
    data = make_indexed_dataset(np.random.default_rng(0).integers(1, 17, 300))
    batches = list(core.Batches(data, 256))
    assert len({batch.subject.shape for batch in batches}) == 1
    assert sum(batch.subject.size for batch in batches) < 1.1 * len(data)


def test_subject_labels_of_any_type_remain_distinct():
    for labels in (["b", "a", "b"], [2**53 + 1, 2**53, 2**53 + 1]):
        data = core.dataset(np.zeros((3, 1)), np.zeros((3, 1)), labels)
        assert data.subject.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("arrays", "error", "message"),
    [
        ((np.zeros(3), np.zeros((3, 1))), AssertionError, "rows, columns"),
        ((np.zeros((2, 1)), np.zeros((3, 1))), AssertionError, "one row per visit"),
        (([[0], [np.inf]], np.zeros((2, 1))), ValueError, "column 0 holds inf in row 1"),
        (([[0], [1]], [[0], [1]], [0, np.nan]), ValueError, "Row 1 has no subject"),
        ((np.zeros((0, 1)), np.zeros((0, 1))), ValueError, "no rows"),
    ],
)
def test_invalid_arrays_are_rejected(arrays, error, message):
    with pytest.raises(error, match=message):
        core.dataset(*arrays)
