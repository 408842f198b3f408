import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from hlvae_jax.core import linalg

pytestmark = pytest.mark.usefixtures("float64")


def make_positive_definite(*shape):
    root = np.random.default_rng(0).normal(size=(*shape, shape[-1]))
    return root @ root.swapaxes(-1, -2) / shape[-1] + 0.1 * np.eye(shape[-1])


@pytest.mark.parametrize("shape", [(1,), (3, 7), (2, 3, 24), (2, 25), (48,), (2, 120), (2, 260)])
def test_inverse_cholesky_matches_numpy(shape):
    matrix = make_positive_definite(*shape)
    root = jax.jit(linalg.inverse_cholesky)(matrix)
    np.testing.assert_allclose(root, np.linalg.inv(np.linalg.cholesky(matrix)), atol=1e-11)
    np.testing.assert_allclose(linalg.log_determinant(root), np.linalg.slogdet(matrix)[1])


def test_vmap_over_any_axis_gives_same_factors():
    matrix = make_positive_definite(2, 3, 5)
    actual = jax.jit(jax.vmap(jax.vmap(linalg.inverse_cholesky), 1, 1))(matrix)
    np.testing.assert_allclose(actual, np.linalg.inv(np.linalg.cholesky(matrix)), atol=1e-12)


def test_derivatives_match_finite_differences():
    factor_fn = jax.jit(lambda x: linalg.inverse_cholesky(x + x.mT))
    check_grads(factor_fn, (make_positive_definite(2, 4),), order=2, eps=1e-6)


@pytest.mark.parametrize("size", [4, 40])
def test_an_indefinite_matrix_gives_nan(size):
    matrix = np.eye(size)
    matrix[2, 2] = -1
    assert np.isnan(linalg.log_determinant(jax.jit(linalg.inverse_cholesky)(matrix)))


def test_float32_error_is_within_10_times_lapack_on_nearly_singular_kernel():
    x = np.linspace(0, 5, 120)
    matrix = np.exp(-((x[:, None] - x) ** 2) / 2) + 1e-4 * np.eye(120)
    root = np.asarray(jax.jit(linalg.inverse_cholesky)(jnp.float32(matrix)), float)
    lapack_root = np.linalg.inv(np.asarray(jnp.linalg.cholesky(jnp.float32(matrix)), float))
    error = abs(root @ matrix @ root.T - np.eye(120)).max()
    lapack_error = abs(lapack_root @ matrix @ lapack_root.T - np.eye(120)).max()
    assert error < 10 * lapack_error
