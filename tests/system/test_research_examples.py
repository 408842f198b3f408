"""The short examples for JAX users, run in this process so that their results can be read."""

import runpy

import numpy as np
import pytest
from scipy import stats

import hlvae_jax as hl
from tests.paths import ROOT


def run_example(name):
    """Run an example, and return its global variables."""
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_classifier_learns_and_stores_batch_stats_in_buffers():
    namespace = run_example("classifier")
    state = namespace["state"]
    network_buffers = state.buffers["networks"]
    assert namespace["accuracy"] > 0.9
    assert network_buffers.keys() == {"encoder", "extra"}
    assert state.buffers["step"] == 300
    running_mean = network_buffers["extra"]["batch_stats"]["BatchNorm_0"]["mean"]
    assert abs(running_mean).max() > 0.01
    assert not any("mean" in name for name in state.params["encoder"]["params"])


def test_forecast_gradient_matches_true_slope():
    namespace = run_example("sensitivity")
    np.testing.assert_allclose(namespace["slopes"], np.cos(namespace["doses"]), atol=0.25)


def test_zero_inflated_head_fits_and_must_be_passed_to_load(tmp_path):
    namespace = run_example("zero_inflated")
    drinks = namespace["drinks"]
    assert namespace["zero_fraction"] == pytest.approx(np.mean(drinks == 0), abs=0.05)
    held_out_drinks = drinks[namespace["missing_mask"]]
    poisson_log_prob = stats.poisson.logpmf(held_out_drinks, drinks.mean()).mean()
    model_log_prob = namespace["prediction"].log_prob(namespace["truth"])["drinks"].mean()
    assert model_log_prob > poisson_log_prob + 0.7

    model_path = tmp_path / "model.hlvae"
    namespace["model"].save(model_path)
    with pytest.raises(ValueError, match="custom components: the head of 'drinks'"):
        hl.load(model_path)

    def build_swapped_distribution(logit, log_rate):
        return namespace["build_zero_inflated_poisson"](log_rate, logit)

    def build_swapped_head(columns):
        return hl.core.likelihoods.TfpHead(columns, build_swapped_distribution)

    with pytest.raises(ValueError, match="differ from those at training"):
        hl.load(model_path, custom=hl.Custom(heads={"drinks": build_swapped_head}))


def test_kl_bound_is_tight_in_custom_vae():
    namespace = run_example("own_vae")
    assert namespace["exact_kl"] <= namespace["kl_bound"] < 1.05 * namespace["exact_kl"]
    latent_mean, _ = namespace["encode_values"](namespace["params"])
    correlation = np.corrcoef(latent_mean.ravel(), namespace["signal"].ravel())[0, 1]
    assert abs(correlation) > 0.98
