"""The support that each head states."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods

PRIOR = core.Prior(kernels.Linear(0), kernels.Constant())


@dataclass(frozen=True)
class UserHead(likelihoods.Head):
    """A head that declares its support only through `supports`."""

    low: float = -np.inf
    high: float = np.inf
    is_integer: bool = False
    log_prob = expectation = sample = None

    def supports(self, values):
        is_within = (values >= self.low) & (values <= self.high)
        return is_within & ((values % 1 == 0) | (not self.is_integer))


def get_copula_support(head):
    support = core.Joint(core.Likelihood([head]), PRIOR).supports[0]
    return support.low, support.high, support.atoms, support.is_integer


@given(st.integers(0, 50), st.integers(1, 10**5))
def test_integer_bounds_are_inferred_from_supports(low, width):
    high = low + width
    assert get_copula_support(UserHead([0], low, high, True)) == (low, high, (low, high), True)


@given(st.floats(-10, 10), st.floats(2, 1e4))
@example(10.0, 2.5)  # All probes in this interval are integers.
def test_continuous_bounds_are_inferred_from_supports(low, width):
    actual_low, actual_high, atoms, is_integer = get_copula_support(UserHead([0], low, low + width))
    assert (actual_low, actual_high) == pytest.approx((low, low + width), abs=1e-9)
    assert (atoms, is_integer) == ((), False)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (UserHead([0]), (-np.inf, np.inf, (), False)),
        (likelihoods.Rounded([0], levels=5), (0, 4, (0, 4), True)),
        (likelihoods.Hurdle(likelihoods.Poisson([0]), shift=1), (0, np.inf, (0,), True)),
        (likelihoods.Hurdle(likelihoods.BetaBinomial([0], 5), shift=1), (0, 6, (0, 6), True)),
        (likelihoods.Hurdle(likelihoods.Beta([0]), (1.0,)), (0, 1, (1,), False)),
    ],
)
def test_heads_declare_their_supports(head, expected):
    assert get_copula_support(head) == expected


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (likelihoods.Hurdle(likelihoods.Gaussian([0])), "point mass at 0"),
        (UserHead([0], -2, 2, True), "integers down to -2"),
    ],
)
def test_copula_model_rejects_support_that_it_cannot_sample(head, message):
    with pytest.raises(ValueError, match=message):
        get_copula_support(head)
