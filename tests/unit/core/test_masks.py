"""The generator of held-out masks."""

import numpy as np

from hlvae_jax.core.data import masks
from hlvae_jax.core.data.dataset import Dataset


def test_mask_covers_visits_from_cutoff_and_sampled_cells():
    uniform_samples = np.array([[0.1, 0.9], [0.9, 0.9], [0.9, 0.9]])
    actual = masks.generate_mask(np.arange(3), np.full(3, 2), 0.5, uniform_samples)
    assert actual.tolist() == [[True, False], [False, False], [True, True]]


def test_cutoff_is_uniform_except_at_first_visit():
    uniform_samples = (np.arange(350) + 0.5) / 350
    cutoff = masks.compute_cutoff(True, uniform_samples, 4, first_visit_weight=0.5)
    assert np.bincount(cutoff.astype(int)).tolist() == [50, 100, 100, 100]
    assert np.isinf(masks.compute_cutoff(False, uniform_samples, 4, 0.5)).all()


def test_masking_clears_values_and_censoring():
    data = Dataset(np.zeros((3, 1)), np.c_[[1.0, 2, 3]], np.zeros(3, int), np.ones((3, 1), np.int8))
    copies = masks.SubjectCopies.from_ranges(np.array([1, 0]), np.array([2, 1]))
    actual = copies.apply_mask(data[copies.row_indices], copies.visit_index[:, None] > 0)
    np.testing.assert_array_equal(actual.values[:, 0], [2, np.nan, 1])
    assert actual.subject.tolist() == [0, 0, 1]
    assert actual.censored[:, 0].tolist() == [1, 0, 1]
