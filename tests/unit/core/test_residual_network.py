"""The mixture weights of the copula model's residual network."""

from types import SimpleNamespace

import numpy as np

from hlvae_jax.core.copula.residual import model, train


def test_mixture_weight_decays_with_retention_probability():
    """Half of the subjects drop out at time 1, and the other half at time 4."""
    constants = {
        "latent_weights": np.array([[0.6], [0.8]]),
        "last_visit_quantiles": np.array([1, 4]),
        "typical_time_step": 1.0,
    }
    time = np.array([1, 4, 9, 0])
    last_observed_time = np.array([0, 0, 0, 1])
    actual = model._compute_network_weights(
        constants,
        time,
        SimpleNamespace(
            last_observed_time=last_observed_time, is_forecast=time > last_observed_time
        ),
    )
    np.testing.assert_allclose(actual[:, 0], [0.8, 0.2, 0, 0.6])


def test_mixture_weight_is_zero_without_likelihood_gain():
    y = np.random.default_rng(0).normal(size=4000)
    latent_indices = np.arange(4000) % 2
    worse_log_ratio = 0.3 * y - 0.045  # log N(y; 0.3, 1) − log N(y; 0, 1)
    assert not train._fit_mixture_weights(worse_log_ratio, latent_indices, 2).any()
    better_log_ratio = 0.125 - 0.5 * y  # log N(y; 0, 1) − log N(y; 0.5, 1)
    assert (train._fit_mixture_weights(better_log_ratio, latent_indices, 2) > 0.7).all()
