import numpy as np
import pytest

from hlvae_jax import datasets
from hlvae_jax.datasets.correlated import VISIT_COUNT, sample_residuals


@pytest.mark.parametrize("clusters", [0, 2, 3, 4, 5])
@pytest.mark.parametrize("smooth", [True, False])
@pytest.mark.parametrize(("preset", "scales"), [("literal", (1, 1, 1)), ("released", (0.05, 3, 1))])
def test_residuals_have_the_stated_covariance(clusters, smooth, preset, scales):
    rng = np.random.default_rng(0)
    visit = np.arange(VISIT_COUNT)
    cluster = np.arange(6) % max(clusters, 1)
    draws = [
        sample_residuals(rng, 6, clusters, smooth=smooth, preset=preset).ravel()
        for _ in range(3000)
    ]

    subject_covariance = scales[0] ** 2 * 0.9 ** abs(visit[:, None] - visit)
    if not smooth:
        is_before_jump = visit[:, None] < np.arange(5, 16)
        same_segment_probability = (is_before_jump[:, None] == is_before_jump).mean(-1)
        subject_covariance += same_segment_probability
    cluster_variance = scales[1] ** 2 if clusters else 0
    cluster_covariance = cluster_variance * (cluster[:, None] == cluster)
    expected = np.kron(np.eye(6), subject_covariance)
    expected += np.kron(cluster_covariance, np.ones((VISIT_COUNT, VISIT_COUNT)))
    np.testing.assert_allclose(np.cov(draws, rowvar=False), expected, atol=0.1 * expected.max())


def test_the_study_has_the_shape_and_the_scale_of_the_released_files():
    study = datasets.correlated_study()
    assert (len(study.columns["y"]), len(study.covariates)) == (800, 30)
    assert np.var(study.columns["y"]) == pytest.approx(0.027, abs=0.003)
