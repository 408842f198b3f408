"""Dense conditioning of a small Gaussian N(0, K) on its sites, by one rank-one update per site.

Throughout, Λ = diag(precision) and P = (K⁻¹ + Λ)⁻¹ is the posterior covariance.

Under `vmap` the mapped axes become the last axis. Thousands of small matrices then take a few
vectorized loops, whereas matrix products would cost one library call each.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from hlvae_jax.core.backend.fusion import prevent_fusion, sum_unrolled

_MAX_UNROLLED_TERMS = 32  # A longer unrolled sum takes too long to compile.

ArrayTuple = tuple[Array, ...]


def condition_on_sites(
    covariance: Float[Array, "n n"], precision: Float[Array, " n"], residuals: Float[Array, "n k"]
) -> tuple[Array, Array, Array]:
    """Return P Λ `residuals`, diag P and log|I + Λ K|, where K is `covariance`."""
    return _condition_with_custom_vjp(*prevent_fusion((covariance, precision, residuals)))


def _vmap_on_last_axis(batched_fn: Callable[..., ArrayTuple]) -> Callable[..., ArrayTuple]:
    """Convert a function of arrays with a trailing batch axis into a function of unbatched arrays.

    Each `vmap` of the result merges its mapped axis into that trailing axis.
    """
    merging_fn = jax.custom_batching.custom_vmap(batched_fn)

    @merging_fn.def_vmap
    def merge_mapped_axis(
        axis_size: int, mapped_flags: list[bool], *arrays: Array
    ) -> tuple[ArrayTuple, tuple[bool, ...]]:
        batch_size = arrays[0].shape[-1]
        merged_inputs = []
        for array, is_mapped in zip(arrays, mapped_flags, strict=True):
            mapped = array if is_mapped else jnp.broadcast_to(array, (axis_size, *array.shape))
            merged_inputs.append(jax.lax.collapse(jnp.moveaxis(mapped, 0, -2), -2))
        outputs = []
        for merged in merging_fn(*merged_inputs):
            unmerged = merged.reshape(*merged.shape[:-1], axis_size, batch_size)
            outputs.append(jnp.moveaxis(unmerged, -2, 0))
        return tuple(outputs), (True,) * len(outputs)

    def call_unbatched(fn: Callable[..., ArrayTuple], *arrays: Array) -> ArrayTuple:
        outputs = fn(*(array[..., None] for array in arrays))
        return tuple(output[..., 0] for output in outputs)

    # Second derivatives differentiate `batched_fn` directly, because `custom_vmap` has none.
    unbatched_fn = jax.custom_jvp(partial(call_unbatched, merging_fn))
    unbatched_fn.defjvp(partial(jax.jvp, partial(call_unbatched, batched_fn)))
    return unbatched_fn


@_vmap_on_last_axis
def _apply_sites(covariance: Array, precision: Array, residuals: Array) -> ArrayTuple:
    """Reduce the augmented matrix [K | r] to [P | r − P Λ r], where r is `residuals`.

    Return the three results of `condition`, and the reduced matrix.
    """
    covariance, precision, residuals = prevent_fusion((covariance, precision, residuals))
    size = len(covariance)
    augmented = jnp.concatenate([covariance, residuals], axis=1)
    row_index = jnp.arange(size)[:, None, None]
    column_index = jnp.arange(augmented.shape[1])[:, None]

    def apply_site(carry: PyTree, site: PyTree) -> tuple[PyTree, Array]:
        augmented, pivot_row = carry
        site_index, site_precision = site
        signal_to_noise = site_precision * pivot_row[site_index]
        pivot_column = pivot_row[:size, None]
        scaled_row = prevent_fusion(pivot_row / (1 + signal_to_noise))
        # The site's row and column shrink most, so they are set directly: subtraction would cancel.
        augmented = jnp.where(
            column_index == site_index,
            scaled_row[:size, None],
            augmented - site_precision * pivot_column * scaled_row,
        )
        augmented = jnp.where(row_index == site_index, scaled_row, augmented)
        return (augmented, augmented[site_index + 1]), signal_to_noise

    (augmented, _), signal_to_noise = jax.lax.scan(
        apply_site, (augmented, augmented[0]), (jnp.arange(size), precision)
    )
    variance = jnp.stack([augmented[index, index] for index in range(size)])
    smoothed = residuals - augmented[:, size:]
    log_determinant = jnp.log1p(signal_to_noise).sum(0)
    return smoothed, variance, log_determinant, augmented


@_vmap_on_last_axis
def _compute_cotangents(
    augmented: Array,
    precision: Array,
    variance: Array,
    smoothed_cotangent: Array,
    variance_cotangent: Array,
    log_determinant_cotangent: Array,
) -> ArrayTuple:
    """Return the cotangents of the arguments of `condition`, given those of its results.

    With M = I − P Λ: dP = M dK Mᵀ − P dΛ P and d log|I + Λ K| = tr(Λ M dK + P dΛ).
    """
    size = len(augmented)
    augmented, precision, smoothed_cotangent, variance_cotangent = prevent_fusion(
        (augmented, precision, smoothed_cotangent, variance_cotangent)
    )
    posterior_covariance = augmented[:, :size]  # P
    errors = augmented[:, size:]  # M r
    row_precision = precision[:, None]
    identity = jnp.eye(size, dtype=augmented.dtype)[..., None]
    gain_complement = prevent_fusion(identity - posterior_covariance * precision)  # M
    projected_cotangent = prevent_fusion(
        _multiply_transposed(posterior_covariance, smoothed_cotangent)
    )

    # Each sum has one term for each result: the smoothed residuals, diag P and the log determinant.
    covariance_cotangent = (
        _multiply_transposed(
            (smoothed_cotangent - row_precision * projected_cotangent).swapaxes(0, 1),
            (row_precision * errors).swapaxes(0, 1),
        )
        + _multiply_transposed(variance_cotangent[:, None] * gain_complement, gain_complement)
        + log_determinant_cotangent * row_precision * gain_complement
    )
    precision_cotangent = (
        sum_unrolled(projected_cotangent * errors, axis=1)
        - _multiply_transposed(posterior_covariance**2, variance_cotangent[:, None])[:, 0]
        + log_determinant_cotangent * variance
    )
    residuals_cotangent = row_precision * projected_cotangent
    return prevent_fusion((covariance_cotangent, precision_cotangent, residuals_cotangent))


def _multiply_transposed(a: Float[Array, "n p batch"], b: Float[Array, "n q batch"]) -> Array:
    """Return aᵀ b for each index of the trailing batch axis."""
    if len(a) > _MAX_UNROLLED_TERMS:
        return jnp.einsum("npb,nqb->pqb", a, b, precision="highest")
    a_rows = jnp.unstack(a[:, :, None])
    b_rows = jnp.unstack(b[:, None])
    return sum_unrolled(map(jnp.multiply, a_rows, b_rows, strict=True))


def _run_forward_pass(
    covariance: Array, precision: Array, residuals: Array
) -> tuple[PyTree, ArrayTuple]:
    smoothed, variance, log_determinant, augmented = _apply_sites(covariance, precision, residuals)
    return (smoothed, variance, log_determinant), (augmented, precision, variance)


def _run_backward_pass(saved_arrays: ArrayTuple, cotangents: ArrayTuple) -> ArrayTuple:
    return _compute_cotangents(*saved_arrays, *cotangents)


@jax.custom_vjp
def _condition_with_custom_vjp(covariance: Array, precision: Array, residuals: Array) -> PyTree:
    results, _ = _run_forward_pass(covariance, precision, residuals)
    return results


_condition_with_custom_vjp.defvjp(_run_forward_pass, _run_backward_pass)
