from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlvae_jax.core import kernels
from hlvae_jax.core.gp import basis
from tests import oracles, studies
from tests.studies import ONSET, SEX, SICK, TIME, TIME_KERNEL

pytestmark = pytest.mark.usefixtures("float64")

LEAVES = [
    TIME_KERNEL,
    kernels.SquaredExponential(ONSET, 2.5),
    kernels.Categorical(SEX),
    kernels.Categorical(ONSET),
    kernels.Binary(SICK),
    kernels.Constant(),
    kernels.Exponential(TIME),
    kernels.Matern32(ONSET, 2.0),
    kernels.Matern52(TIME),
    kernels.Linear(ONSET),
]
EXPRESSIONS = st.recursive(
    st.sampled_from(LEAVES),
    lambda operand: st.builds(
        lambda a, b, add: a + b if add else a * b, operand, operand, st.booleans()
    ),
    max_leaves=5,
)


def assert_matches_reference(kernel):
    rng = np.random.default_rng(0)
    covariates, _ = studies.sample_covariates(rng, [2] * 6)
    params = studies.perturb_params(rng, kernel.init())
    expected = oracles.compute_kernel_matrix(
        studies.describe_kernel(kernel, params), covariates, covariates
    )
    actual = kernel.matrix(params, covariates, covariates[:5])
    np.testing.assert_allclose(actual, expected[:, :5], atol=1e-12)
    np.testing.assert_allclose(kernel.diagonal(params, covariates), expected.diagonal(), atol=1e-12)
    assert np.linalg.eigvalsh(kernel.matrix(params, covariates, covariates)).min() > -1e-10


@pytest.mark.parametrize("kernel", [*LEAVES, studies.POPULATION_KERNEL, kernels.Sum()], ids=repr)
def test_every_kernel_matches_reference(kernel):
    assert_matches_reference(kernel)


@given(EXPRESSIONS)
def test_any_sum_or_product_matches_reference_and_is_positive_semidefinite(kernel):
    assert_matches_reference(kernel)


@given(EXPRESSIONS, EXPRESSIONS)
def test_operators_add_and_multiply_matrices(left, right):
    covariates, _ = studies.sample_covariates(np.random.default_rng(0), [2] * 6)
    left_matrix = left.matrix(left.init(), covariates, covariates)
    right_matrix = right.matrix(right.init(), covariates, covariates)
    sum_kernel = left + right
    product_kernel = left * right
    total = sum_kernel.matrix(sum_kernel.init(), covariates, covariates)
    product = product_kernel.matrix(product_kernel.init(), covariates, covariates)
    np.testing.assert_allclose(total, left_matrix + right_matrix, atol=1e-12)
    np.testing.assert_allclose(product, left_matrix * right_matrix, atol=1e-12)


def test_gradients_are_finite_with_missing_covariate():
    covariates = np.array([[0, 0, 1, np.nan], [1, 1, 1, 2.0]])
    kernel = studies.POPULATION_KERNEL

    def sum_matrix(params, right):
        return kernel.matrix(params, covariates, right).sum()

    grads = jax.grad(sum_matrix, (0, 1))(kernel.init(), covariates)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))


def test_user_factor_is_masked_and_combined_like_builtin_factors():
    @dataclass(frozen=True)
    class Cosine(kernels.Factor):
        def similarity(self, params, a, b):
            return jnp.cos(a - b)

    kernel = Cosine(TIME) * kernels.Categorical(SEX)
    covariates = np.array([[0, 0], [1, 0], [2, 1], [np.nan, 0]])
    actual = kernel.matrix(kernel.init(), covariates[:1], covariates)
    np.testing.assert_allclose(actual, [[1, np.cos(1), 0, 0]])


def test_error_names_out_of_range_column():
    kernel = kernels.Binary(4)
    with pytest.raises(ValueError, match="column 4, but there are 2 covariates"):
        kernel.diagonal(kernel.init(), np.zeros((3, 2)))


@pytest.mark.parametrize("level_count", [1, 2, 5])
def test_zero_sum_effects_cancel_and_their_basis_is_exact(level_count):
    kernel = kernels.ZeroSum(0, level_count)
    levels = np.arange(float(level_count))[:, None]
    gram = kernel.matrix(kernel.init(), levels, levels)
    np.testing.assert_allclose(gram.sum(1), 0, atol=1e-6)
    np.testing.assert_allclose(np.diag(gram), level_count > 1)
    features = basis.compute_features(kernel, basis.compute_knots(kernel, levels[:1], 12), levels)
    np.testing.assert_allclose(features @ features.T, gram, atol=1e-6)
