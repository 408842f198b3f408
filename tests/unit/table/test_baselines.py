"""The baseline imputations that `evaluate` reports."""

import numpy as np

from hlvae_jax import core
from hlvae_jax.table.reports import baselines


def test_baselines_stay_within_the_subject_and_interpolate_in_time():
    values = np.array([np.nan, 1, np.nan, 5, np.nan, np.nan, 0])[:, None]
    data = core.dataset(np.c_[[0.0, 1, 4, 5, 6, 0, 0]], values, [0, 0, 0, 0, 0, 1, 2])
    missing_mask = np.isnan(values[:, 0])
    actual = baselines.impute_with_baselines(data, 0, "real")
    assert actual["carry_forward"][missing_mask].tolist() == [1, 1, 5, 2]
    assert actual["interpolation"][missing_mask].tolist() == [1, 4, 5, 2]
    assert baselines.impute_with_baselines(data, 0, "categorical")["interpolation"][2] == 5
