"""The basis expansion of the population terms: the features Φ(x) and the weights R v."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from hlvae_jax.core.backend import linalg
from hlvae_jax.core.backend.fusion import prevent_fusion
from hlvae_jax.core.gp import kernels
from hlvae_jax.core.gp.basis.knot_selection import (
    Knots,
    count_features,
    is_builtin,
    uses_nystrom_features,
)
from hlvae_jax.core.gp.kernels import Factor, Kernel, Term

_MIN_KNOT_SPACING = 1e-30  # Two knots can be equal in float32.


class TermGroup(NamedTuple):
    """Terms that differ only in their columns. One `vmap` evaluates them, and compiles once."""

    factors: Term  # Each factor's `column` is an index into the last axis of `columns`.
    terms: list[int]  # The indices of the terms in the kernel.
    columns: Int[np.ndarray, "terms factors"] | None  # None for one term that gets all covariates.
    knots: list[Float[Array, "terms _knots"]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one term's weights: the knot count of each factor."""
        return tuple(factor_knots.shape[1] for factor_knots in self.knots)

    def compute_features(
        self, covariates: Float[Array, "*rows q"], params: PyTree = None
    ) -> Float[Array, "*rows terms size"]:
        """Return each term's columns of Φ. Only user-defined factors need the kernel's `params`."""
        params_by_factor = (
            params[self.terms[0]]["factors"] if params else [None] * len(self.factors)
        )

        def compute_term_features(term_knots: list[Array], values: Array) -> Array:
            product = jnp.ones((*values.shape[:-1], 1), values.dtype)
            for factor, factor_knots, factor_params in zip(
                self.factors, term_knots, params_by_factor, strict=True
            ):
                product = compute_row_kronecker(
                    product, compute_factor_features(factor, factor_knots, values, factor_params)
                )
            return product

        if self.columns is None:
            term_covariates = covariates[..., None, :]
        else:
            term_covariates = covariates[..., self.columns]
        return jax.vmap(compute_term_features, (0, -2), -2)(
            self.knots, prevent_fusion(term_covariates)
        )


def group_terms(kernel: Kernel, knots: Knots) -> list[TermGroup]:
    """Group the terms of `kernel` by their factors and knot counts, in the order of the basis."""
    indices_by_signature: dict[tuple, list[int]] = defaultdict(list)
    custom_groups = []
    for term_index, (term, term_knots) in enumerate(zip(kernel.terms, knots, strict=True)):
        if all(map(is_builtin, term)):
            factors = tuple(replace(factor, column=index) for index, factor in enumerate(term))
            knot_counts = tuple(map(len, term_knots))
            indices_by_signature[factors, knot_counts].append(term_index)
        else:
            # A user-defined factor may read any column, so its term is a group by itself.
            stacked_knots = _stack_terms(knots, [term_index])
            custom_groups.append(TermGroup(term, [term_index], None, stacked_knots))

    builtin_groups = []
    for (factors, _), term_indices in indices_by_signature.items():
        columns = [[factor.column for factor in kernel.terms[index]] for index in term_indices]
        stacked_knots = _stack_terms(knots, term_indices)
        builtin_groups.append(
            TermGroup(factors, term_indices, np.array(columns, int), stacked_knots)
        )
    return builtin_groups + custom_groups


def compute_term_slices(kernel: Kernel, knots: Knots) -> dict[int, slice]:
    """Return a mapping from each term's index to the slice of the basis that holds its features."""
    term_indices = [index for group in group_terms(kernel, knots) for index in group.terms]
    offsets = np.cumsum([0, *(count_features([knots[index]]) for index in term_indices)])
    slices = [slice(start, stop) for start, stop in pairwise(offsets)]
    return dict(zip(term_indices, slices, strict=True))


def compute_row_kronecker(a: Any, b: Any) -> Any:
    """Return the row-wise Kronecker product of `a`, (..., m), and `b`, (..., n): (..., m n)."""
    return (a[..., :, None] * b[..., None, :]).reshape(*a.shape[:-1], -1)


def compute_features(
    kernel: Kernel, knots: Knots, covariates: Float[Array, "*rows q"], params: PyTree = None
) -> Float[Array, "*rows features"]:
    """Return Φ(covariates). A term's features are 0 where one of its covariates is missing."""
    covariates = kernels.as_floats(covariates)
    group_features = [
        jax.lax.collapse(group.compute_features(covariates, params), -2)
        for group in group_terms(kernel, knots)
    ]
    empty_features = covariates[..., :0]  # This is the result for a kernel without terms.
    return jnp.concatenate([empty_features, *group_features], axis=-1)


def compute_shared_features(kernel: Kernel, knots: Knots, covariates: Array) -> Array | None:
    """Return Φ(covariates) if it is the same for all latents, and otherwise None."""
    if any(map(uses_nystrom_features, kernel.factors)):
        return None
    return compute_features(kernel, knots, covariates)


def compute_factor_features(
    factor: Factor, knots: Array, covariates: Array, params: PyTree = None
) -> Array:
    """Return the features of one factor, shaped (*rows, knots).

    A term's columns of Φ are the row-wise Kronecker product of its factors' features.
    """
    if isinstance(factor, kernels.RankOne):
        return factor.compute_loading(covariates)[..., None]
    values, is_observed = factor.read(covariates)
    values = values[..., None]
    is_observed = is_observed[..., None]
    if isinstance(factor, kernels.ZeroSum):
        level_count = len(knots)
        centered = (values == knots).astype(values.dtype) - 1 / level_count
        return centered * is_observed * math.sqrt(level_count / max(level_count - 1, 1))
    if factor.discrete:
        return ((values == knots) & is_observed).astype(values.dtype)
    if uses_nystrom_features(factor):
        # The Nyström features are K_xs L⁻ᵀ, where K_ss = L Lᵀ.
        knot_gram = factor.similarity(params, knots[:, None], knots[None])
        inverse_factor = linalg.inverse_cholesky(linalg.add_jitter(knot_gram))
        cross_gram = factor.similarity(params, values, knots)
        return linalg.matmul(cross_gram, inverse_factor.T) * is_observed

    # Each hat function is the difference of the ramps over its two adjacent intervals.
    offsets = values - knots[:-1]
    ramps = jnp.clip(offsets / jnp.maximum(jnp.diff(knots), _MIN_KNOT_SPACING), 0, 1)
    padded_ramps = jnp.concatenate([jnp.ones_like(values), ramps, jnp.zeros_like(values)], axis=-1)
    return -jnp.diff(padded_ramps) * is_observed


def unwhiten_weights(
    kernel: Kernel, params: PyTree, knots: Knots, white_weights: Float[Array, "features k"]
) -> Float[Array, "features k"]:
    """Return R v for one latent, for each column v of `white_weights`.

    A term's R is √amplitude times the Kronecker product of its factors' Cholesky factors.
    """
    groups = group_terms(kernel, knots)
    group_params = [_stack_terms(params, group.terms) for group in groups]
    cholesky_factors = _compute_cholesky_factors(groups, group_params)
    group_sizes = [len(group.terms) * math.prod(group.shape) for group in groups]
    # The empty remainder is the result for a kernel without terms.
    *white_blocks, remainder = jnp.split(white_weights, np.cumsum(group_sizes, dtype=int))

    weight_blocks = []
    for group_index, (group, white_block) in enumerate(zip(groups, white_blocks, strict=True)):
        # The axes are (terms, *factors, k). Each Cholesky factor multiplies its factor's axis.
        weights = white_block.reshape(len(group.terms), *group.shape, -1)
        factor_count = len(group.shape)
        for factor_index in range(factor_count):
            cholesky_factor = cholesky_factors.get((group_index, factor_index))
            if cholesky_factor is None:
                continue
            cholesky_factor = jnp.expand_dims(cholesky_factor, range(1, factor_count))
            axis = factor_index + 1
            weights = linalg.matmul(cholesky_factor, weights.swapaxes(axis, -2)).swapaxes(axis, -2)
        stds = jnp.exp(group_params[group_index]["log_amplitude"] / 2)[:, None]
        scaled_weights = stds * jax.lax.collapse(weights, 1)
        weight_blocks.append(scaled_weights.reshape(-1, white_weights.shape[1]))
    return jnp.concatenate([*weight_blocks, remainder])


def _stack_terms(trees_by_term: PyTree, term_indices: list[int]) -> PyTree:
    selected_trees = [trees_by_term[index] for index in term_indices]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *selected_trees)


def _compute_cholesky_factors(
    groups: list[TermGroup], group_params: PyTree
) -> dict[tuple[int, int], Array]:
    """Return the Cholesky factors of the Gram matrices at the knots, by (group, factor) index.

    Factors whose features need none are omitted. The other matrices are padded to one size, so that
    one batched call factorizes them all.
    """
    grams = {}
    for group_index, group in enumerate(groups):
        for factor_index, (factor, knots) in enumerate(
            zip(group.factors, group.knots, strict=True)
        ):
            if isinstance(factor, kernels.Categorical | kernels.RankOne) or uses_nystrom_features(
                factor
            ):
                continue
            factor_params = group_params[group_index]["factors"][factor_index]
            grams[group_index, factor_index] = jax.vmap(factor.similarity)(
                factor_params, knots[..., None], knots[:, None]
            )
    if not grams:
        return {}

    max_knot_count = max(gram.shape[-1] for gram in grams.values())
    padded_grams = []
    for gram in grams.values():
        padding = (0, max_knot_count - gram.shape[-1])
        padded_grams.append(jnp.pad(gram, [(0, 0), padding, padding]))
    stacked_factors = linalg.cholesky(linalg.add_jitter(jnp.concatenate(padded_grams)))
    term_counts = [len(gram) for gram in padded_grams]
    padded_factors = jnp.split(stacked_factors, np.cumsum(term_counts)[:-1])

    cholesky_factors = {}
    for (indices, gram), padded_factor in zip(grams.items(), padded_factors, strict=True):
        knot_count = gram.shape[-1]
        cholesky_factors[indices] = padded_factor[:, :knot_count, :knot_count]
    return cholesky_factors
