import jax
import numpy as np
import pytest
from blackjax import diagnostics as reference
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from hlvae_jax.core.copula.diagnostics import find_unconverged, summarize_traces

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def simulate_ar1(coefficient, shape, seed=0):
    """Return stationary AR(1) chains of unit variance, with the shape (chains, draws, ...)."""
    noise = np.random.default_rng(seed).standard_normal(shape)
    noise[:, 1:] *= np.sqrt(1 - coefficient**2)
    return signal.lfilter([1], [1, -coefficient], noise, axis=1)


def test_r_hat_and_effective_sample_size_match_blackjax(float64):
    traces = np.concatenate([simulate_ar1(value, (4, 131, 8)) for value in (-0.6, 0, 0.5, 0.9)], 2)
    traces[0, :, ::4] += 1
    traces[1, :, 1::4] *= 3
    traces[..., 2::4] = traces[..., 2::4].round()
    summary = summarize_traces(traces)
    np.testing.assert_allclose(summary.r_hat, jax.jit(reference.rhat)(traces), rtol=1e-9)
    expected = np.asarray(jax.jit(reference.ess_bulk)(traces))
    np.testing.assert_allclose(np.median(summary.effective_sample_size / expected), 1, rtol=1e-9)
    # BlackJAX truncates the autocorrelations differently when they stay positive up to long lags.
    np.testing.assert_allclose(summary.effective_sample_size, expected, rtol=0.02)


@pytest.mark.parametrize("coefficient", [-0.3, 0, 0.5, 0.8])
def test_ar1_chains_have_their_known_effective_sample_size(coefficient):
    summary = summarize_traces(simulate_ar1(coefficient, (4, 500, 400)))
    expected = 2000 * (1 - coefficient) / (1 + coefficient)
    assert summary.effective_sample_size.mean() == pytest.approx(expected, rel=0.05)
    assert summary.monte_carlo_error.mean() == pytest.approx(summary.mean.std(), rel=0.1)
    assert summary.std.mean() == pytest.approx(1, abs=0.01)
    assert not find_unconverged(summary).any()


def test_shifted_scaled_drifting_stuck_and_non_finite_chains_are_unconverged():
    traces = simulate_ar1(0, (4, 64, 7))
    traces[0, :, 1] += 3
    traces[0, :, 2] *= 20
    traces[..., 3] += np.linspace(0, 5, 64)
    traces[..., 4] = np.arange(4)[:, None]
    traces[0, 0, 5:] = np.nan, np.inf
    assert find_unconverged(summarize_traces(traces)).tolist() == [False] + [True] * 6


def test_a_constant_quantity_has_no_r_hat_and_is_not_unconverged():
    traces = np.zeros((4, 64, 3), np.float32) + np.float32([0, 0.3, 1])
    traces[0, :, 2] = np.nextafter(np.float32(1), np.float32(2))
    summary = summarize_traces(traces)
    np.testing.assert_allclose(summary.mean, [0, 0.3, 1], rtol=1e-6)
    assert np.isnan([summary.r_hat, summary.effective_sample_size]).all()
    assert not find_unconverged(summary).any()


@given(st.integers(1, 4), st.integers(4, 40), st.lists(st.integers(1, 3), max_size=2))
def test_a_summary_is_invariant_to_scale_and_the_order_of_chains(chain_count, draw_count, shape):
    traces = simulate_ar1(0.5, (chain_count, draw_count, *shape))
    summary, transformed = summarize_traces(traces), summarize_traces(4 * traces[::-1])
    assert {field.shape for field in summary} == {tuple(shape)}
    for actual, expected, scale in zip(transformed, summary, [4, 4, 1, 1, 4], strict=True):
        np.testing.assert_allclose(actual, scale * expected)


def test_a_quantity_is_summarized_independently_of_its_chunk():
    traces = simulate_ar1(0.5, (4, 64, 2500))
    np.testing.assert_allclose(
        np.array(summarize_traces(traces))[:, ::500], summarize_traces(traces[..., ::500])
    )


@pytest.mark.parametrize("shape", [(8,), (4, 3), (0, 8)])
def test_too_few_draws_raise(shape):
    with pytest.raises(ValueError, match="at least 4 draws"):
        summarize_traces(np.zeros(shape))


@pytest.mark.parametrize(("offset", "expected"), [(0.6, False), (3.0, True)])
def test_a_negligible_error_relaxes_the_limit_but_does_not_remove_it(offset, expected):
    noise = np.random.default_rng(0).normal(size=(4, 500))
    summary = summarize_traces(1e-3 * (noise + offset * np.arange(4)[:, None]))
    assert summary.r_hat > 1.1
    assert find_unconverged(summary) == expected
