"""All matrix factorizations in compiled code. Their derivatives need matrix products only."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float

from hlvae_jax.core.backend.devices import is_cpu_platform
from hlvae_jax.core.backend.fusion import prevent_fusion, sum_unrolled

_MAX_ELIMINATION_SIZE = 32  # Up to this dimension, LAPACK's call overhead exceeds the arithmetic.
_MAX_UNROLLED_MATMUL_SIZE = 8
_RELATIVE_JITTER_FLOAT32 = 1e-4
_RELATIVE_JITTER_FLOAT64 = 1e-10
_JITTER_VARIANCE_OFFSET = 1e-6  # This keeps the jitter of an all-zero matrix positive.


def matmul(a: Array, b: Array) -> Array:
    """Return the matrix product at full precision; accelerators round float32 by default.

    Parameters
    ----------
    a, b
        Arrays, as for `jnp.matmul`.

    Returns
    -------
    a @ b.

    Examples
    --------
    >>> core.linalg.matmul(jnp.ones((1, 2)), jnp.ones((2, 1))).tolist()
    [[2.0]]
    """
    is_nonempty_matrix_product = min(a.ndim, b.ndim) > 1 and a.shape[-1] > 0
    if is_nonempty_matrix_product and max(*a.shape[-2:], b.shape[-1]) <= _MAX_UNROLLED_MATMUL_SIZE:
        # A batched product costs one library call per matrix, whereas sums fuse into one loop.
        return sum_unrolled(a[..., k, None] * b[..., k, None, :] for k in range(a.shape[-1]))
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


@jax.jit
def inverse_cholesky(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """Return the inverse of the Cholesky factor, whose derivative needs matrix products only.

    Parameters
    ----------
    matrix : (*batch, n, n)
        Symmetric and positive definite. Otherwise the result is NaN.

    Returns
    -------
    The lower-triangular X with Xᵀ X = matrix⁻¹.

    Examples
    --------
    >>> core.linalg.inverse_cholesky(4 * jnp.eye(2)).diagonal().tolist()
    [0.5, 0.5]
    """
    return _compute_inverse_cholesky(matrix)


@jax.custom_jvp
def _compute_inverse_cholesky(matrix: Array) -> Array:
    if is_cpu_platform() and matrix.shape[-1] <= _MAX_ELIMINATION_SIZE:
        return _factorize_by_elimination(matrix)
    identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)


@custom_vmap
def _factorize_by_elimination(matrix: Array) -> Array:
    """Return L⁻¹, where L Lᵀ = `matrix`, by Gaussian elimination.

    The row operations that reduce `matrix` to Lᵀ turn I into L⁻¹. One workspace holds both: column
    k of I replaces column k of `matrix` at step k. The batch is its last axis, which vectorizes.
    """
    size = matrix.shape[-1]
    row_index = jnp.arange(size)[:, None, None]
    column_index = jnp.arange(size)[:, None]

    def eliminate_column(k: Array, workspace: Array) -> Array:
        pivot_scale = jnp.where(workspace[k, k] > 0, lax.rsqrt(workspace[k, k]), jnp.nan)
        pivot_row = prevent_fusion(jnp.where(column_index == k, 1, workspace[k]) * pivot_scale)
        reduced = jnp.where(column_index == k, 0, workspace) - pivot_row[:, None] * pivot_row
        return jnp.where(row_index > k, reduced, jnp.where(row_index == k, pivot_row, workspace))

    workspace = matrix.reshape(-1, size, size).transpose(1, 2, 0)
    workspace = lax.fori_loop(0, size, eliminate_column, workspace)
    lower_triangle = jnp.where(row_index >= column_index, workspace, 0)
    return lower_triangle.transpose(2, 0, 1).reshape(matrix.shape)


@_factorize_by_elimination.def_vmap
def _vmap_elimination(axis_size: int, is_batched: list[bool], matrix: Array) -> tuple[Array, bool]:
    """Treat the mapped axis as one more batch axis, so that it also moves last."""
    return _factorize_by_elimination(matrix), True


@_compute_inverse_cholesky.defjvp
def _compute_inverse_cholesky_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Return X and dX = −Φ(X dA Xᵀ) X, where Φ takes the lower triangle and halves the diagonal."""
    inverse_factor = _compute_inverse_cholesky(*primals)
    symmetric_tangent = (tangents[0] + tangents[0].mT) / 2
    whitened_tangent = matmul(matmul(inverse_factor, symmetric_tangent), inverse_factor.mT)
    size = inverse_factor.shape[-1]
    dtype = inverse_factor.dtype
    triangle_weights = jnp.tri(size, dtype=dtype) - jnp.eye(size, dtype=dtype) / 2
    return inverse_factor, -matmul(whitened_tangent * triangle_weights, inverse_factor)


def cholesky(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """Return the Cholesky factor, computed from `inverse_cholesky`.

    Parameters
    ----------
    matrix : (*batch, n, n)
        Symmetric and positive definite.

    Returns
    -------
    The lower-triangular L with L Lᵀ = matrix.

    Examples
    --------
    >>> jax.jit(core.linalg.cholesky)(4 * jnp.eye(2)).diagonal().tolist()
    [2.0, 2.0]
    """
    return matmul(matrix, inverse_cholesky(matrix).mT)


def log_determinant(inverse_root: Float[Array, "*batch n n"]) -> Float[Array, "*batch"]:
    """Return log|A| = −2 Σ log X_ii, given the inverse Cholesky factor X of A.

    Parameters
    ----------
    inverse_root : (*batch, n, n)
        X, from `inverse_cholesky(A)`.

    Returns
    -------
    An array shaped (*batch).

    Examples
    --------
    >>> round(float(core.linalg.log_determinant(jnp.eye(2) / 2)), 3)
    2.773
    """
    return -2 * jnp.log(diagonal(inverse_root)).sum(-1)


def diagonal(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n"]:
    """Return the diagonal. Unlike that of `jnp.diagonal`, its gradient needs no scatter.

    Parameters
    ----------
    matrix : (*batch, n, n)
        Square matrices.

    Returns
    -------
    An array shaped (*batch, n).

    Examples
    --------
    >>> core.linalg.diagonal(jnp.eye(2)).tolist()
    [1.0, 1.0]
    """
    return jnp.where(jnp.eye(matrix.shape[-1], dtype=bool), matrix, 0).sum(-1)


def add_diagonal(matrix: Float[Array, "*batch n n"], values: Array) -> Float[Array, "*batch n n"]:
    """Return matrix + diag(values).

    Parameters
    ----------
    matrix : (*batch, n, n)
        Square matrices.
    values
        A scalar, or one value for each row.

    Returns
    -------
    An array like `matrix`.

    Examples
    --------
    >>> core.linalg.add_diagonal(jnp.eye(2), jnp.array([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 3.0]]
    """
    return matrix + jnp.eye(matrix.shape[-1], dtype=matrix.dtype) * values[..., None]


def add_jitter(gram: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """Make a kernel matrix positive definite, even if it is all zeros.

    Parameters
    ----------
    gram : (*batch, n, n)
        Positive semi-definite matrices.

    Returns
    -------
    `gram` with 1e-4 of its mean variance (1e-10 in float64) added to the diagonal.

    Examples
    --------
    >>> bool(core.linalg.add_jitter(jnp.zeros((2, 2)))[0, 0] > 0)
    True
    """
    is_float64 = gram.dtype == jnp.float64
    relative_jitter = _RELATIVE_JITTER_FLOAT64 if is_float64 else _RELATIVE_JITTER_FLOAT32
    mean_variance = diagonal(gram).mean(-1, keepdims=True)
    return add_diagonal(gram, relative_jitter * (mean_variance + _JITTER_VARIANCE_OFFSET))


def restrict(
    matrix: Float[Array, "*batch n n"], keep: Bool[Array, "*batch n"]
) -> Float[Array, "*batch n n"]:
    """Mask rows and columns of a covariance matrix without changing its shape.

    Parameters
    ----------
    matrix : (*batch, n, n)
        Covariance matrices.
    keep : (*batch, n)
        A mask that is true for the rows and columns to retain.

    Returns
    -------
    `matrix` on the retained rows and columns, and the identity elsewhere.

    Examples
    --------
    >>> core.linalg.restrict(jnp.full((2, 2), 5.0), jnp.array([True, False])).tolist()
    [[5.0, 0.0], [0.0, 1.0]]
    """
    identity = jnp.eye(matrix.shape[-1], dtype=matrix.dtype)
    return jnp.where(keep[..., :, None] & keep[..., None, :], matrix, identity)
