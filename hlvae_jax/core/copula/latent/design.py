"""The population terms of the copula model: their features, and the groups of their weights.

An imputation model that shrinks a term biases it towards 0 in the analysis, while an unnecessary
term only adds a little variance. So the features include, besides the formula's terms, those that
analysts fit: each covariate and each pair of covariates, by visit. For draws these have weakly
informative priors, as far as the data identify them (`terms/weight_prior.py`).

The features Φ(x) of the mean are the *contrasts*, and then the *basis features* of the population
kernel. A contrast is the product of two main effects (either may be the constant 1) and an
orthonormal polynomial in time. The contrasts are sorted by *tier*:

    0   the polynomials in time alone, which are the mean trajectory
    1   a main effect, and its slope in time
    2   a main effect times a polynomial of higher degree
    3   a pair of discrete main effects, times any polynomial
    4   a discrete and a continuous main effect, times any polynomial
"""

from functools import partial
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from hlvae_jax.core.backend.chunks import map_row_chunks
from hlvae_jax.core.backend.compilation import jit_with_fast_compile
from hlvae_jax.core.backend.namespaces import (
    AnyArray,
    get_namespace,
    get_result_dtype,
    map_first_axis,
)
from hlvae_jax.core.gp import basis, kernels
from hlvae_jax.core.gp.kernels import Kernel
from hlvae_jax.core.marginals.piecewise_linear import compute_excess

_MAX_VISITS = 24  # more distinct times than this are treated as irregular
_IRREGULAR_TIME_KNOTS = 7
_KERNEL_KNOTS = 12
_MIN_FEATURES, _MAX_FEATURES = 48, 1024  # the range of the limit on their number
_MAX_PRECISION_ENTRIES = 2**24  # in the precision matrices of all latents together
_MAX_CONTRASTS, _MAX_LEVELS = 256, 32  # the cost is cubic in the number of weights
_MAX_PAIRED_EFFECTS = 64
_MAX_DISCRETE_VALUES = 8  # a covariate with more distinct values is continuous
_MAX_ABS_EFFECT = 6  # in standard deviations
_MIN_INDICATOR_STD = 0.2
_MAX_ABS_CONTRAST = 2.0  # a rare group's standardized contrast would allow implausible effects
_MIN_RELATIVE_SINGULAR_VALUE = 0.05  # of a retained basis direction, within its term
_CHUNK_ROWS = 1024
_MAX_SVD_ROWS = 4 * _CHUNK_ROWS

_SCALE_DEGREES, _SCALE_COVARIATES = 4, 8  # a variance is harder to estimate than a mean
_MAX_ABS_SCALE_EFFECT = 3
_LEADING_CURVES = 4  # of a covariate's basis features, which may get a weakly informative prior
_MISSING_INDICATOR_VALUE = 5.0  # a covariate's absence may change a scale far more than its value

Precisions = Float[np.ndarray, "latents features features"]
Weights = Float[np.ndarray, "*draws latents features"]


class FeatureGroups(NamedTuple):
    """The structure of the weights' prior. The features of one group share a learned variance."""

    group_indices: Int[np.ndarray, " features"]
    tiers: Int[np.ndarray, " contrasts"]
    # Whether a basis feature is among the first of a stationary kernel in one covariate, not time.
    leading_curve_mask: Bool[np.ndarray, " basis_features"]


def fit_design(
    kernel: Kernel, covariates: Float[np.ndarray, "rows q"], subject_count: int, latent_count: int
) -> tuple[PyTree, FeatureGroups]:
    """Select the features for the training `covariates`, and group them for their prior.

    Returns
    -------
    constants
        What `compute_features` needs: the time basis, the main effects, the contrasts with their
        scale factors, the knots and projection of the basis of `kernel`, and the indices of the
        covariates that have missing values.
    groups
        Contrasts are grouped by tier, by degree (0, 1 or higher), and in tier 1 by covariate.
        Basis features are grouped by their term of `kernel`.
    """
    max_features = np.sqrt(_MAX_PRECISION_ENTRIES / latent_count)
    max_features = int(np.clip(max_features, _MIN_FEATURES, _MAX_FEATURES))
    constants = _build_time_basis(covariates[:, 0], subject_count)
    constants |= _select_main_effects(kernel, covariates)

    max_contrasts = min(_MAX_CONTRASTS, max_features // 2)
    first, second, degrees, tiers = _select_contrasts(constants, covariates, max_contrasts).T
    effect_columns = np.r_[-1, constants["source"]]
    group_keys = np.c_[np.where(tiers == 1, effect_columns[second], 0), tiers, degrees.clip(max=2)]
    _, contrast_groups = np.unique(group_keys, axis=0, return_inverse=True)

    knots = basis.compute_knots(kernel, covariates, _KERNEL_KNOTS, check_error=False)
    projection, term_indices = _compute_basis_projection(
        kernel, knots, covariates, max_features - len(tiers)
    )
    constants["incomplete_covariate_indices"] = np.flatnonzero(np.isnan(covariates).any(0))[
        :_SCALE_COVARIATES
    ]
    max_effects = abs(compute_main_effects(constants, covariates)).max(0)
    constants["contrasts"] = np.c_[first, second, degrees]
    constants["knots"] = knots
    constants["projection"] = projection
    max_products = max_effects[first] * max_effects[second]
    constants["gains"] = np.minimum(_MAX_ABS_CONTRAST / max_products, 1)

    curve_terms = [
        index
        for index, term in enumerate(kernel.terms)
        if len(term) == 1 and term[0].column and isinstance(term[0], kernels.Stationary)
    ]
    rank_in_term = np.tril(term_indices[:, None] == term_indices).sum(1)
    leading_curve_mask = np.isin(term_indices, curve_terms) & (rank_in_term <= _LEADING_CURVES)
    group_indices = np.r_[contrast_groups, contrast_groups.max() + 1 + term_indices]
    return constants, FeatureGroups(group_indices, tiers, leading_curve_mask)


def compute_features(
    kernel: Kernel, constants: PyTree, covariates: Float[AnyArray, "rows q"]
) -> tuple[AnyArray, ...]:
    """Return Φ(x) of shape (rows, features) for the mean, and Ψ(x) (rows, scales) for log scale.

    Ψ holds the first polynomials in time, the first main effects, and indicators of missing
    covariates. A missing covariate gives zeros in Φ, and its indicator lets the scale compensate.
    The last column of Ψ is 0 up to the last visit and then grows; see `extrapolate_scale_weights`.
    """
    xp = get_namespace(covariates)
    dtype = get_result_dtype(xp)
    time = covariates[:, 0]
    visits, polynomials = constants["visits"], constants["polynomials"]
    clamped_basis = map_first_axis(partial(xp.interp, time, visits), polynomials.T).T
    # Outside the visits, the linear term continues and the others are constant.
    slope = xp.ptp(polynomials[:, 1]) / xp.ptp(visits) if len(visits) > 1 else 0
    before, after = (slope * excess for excess in compute_excess(time, visits[0], visits[-1]))
    is_linear = np.arange(polynomials.shape[1]) == 1
    time_basis = (clamped_basis + (before + after)[:, None] * is_linear).astype(dtype)

    effects = compute_main_effects(constants, covariates)
    first, second, degrees = constants["contrasts"].T
    contrasts = effects[:, first] * effects[:, second] * time_basis[:, degrees]
    contrasts *= constants["gains"]
    basis_features = _compute_basis_features(
        kernel, constants["knots"], covariates, constants["projection"]
    )
    scale_features = [
        clamped_basis[:, : 1 + _SCALE_DEGREES],
        effects[:, 1 : 1 + _SCALE_COVARIATES].clip(-_MAX_ABS_SCALE_EFFECT, _MAX_ABS_SCALE_EFFECT),
        _MISSING_INDICATOR_VALUE
        * xp.isnan(covariates[:, constants["incomplete_covariate_indices"]]),
        xp.log1p(after)[:, None],
    ]
    mean_features = [contrasts, basis_features]
    return xp.hstack(mean_features, dtype=dtype), xp.hstack(scale_features, dtype=dtype)


def compute_main_effects(constants: PyTree, covariates: AnyArray) -> AnyArray:
    """Return (rows, 1 + effects): ones, and the standardized main effects, 0 where missing."""
    xp = get_namespace(covariates)
    values = covariates[:, constants["source"]]
    is_numeric = constants["level"] < 0
    effects = xp.where(is_numeric, values, values == constants["level"])
    effects = xp.where(xp.isnan(values), 0, effects - constants["centre"]) / constants["unit"]
    effects = effects.clip(-_MAX_ABS_EFFECT, _MAX_ABS_EFFECT)
    return xp.hstack([xp.ones((len(values), 1)), effects], dtype=get_result_dtype(xp))


def extrapolate_scale_weights(scale_weights: Weights) -> Weights:
    """Return `scale_weights` with the last one set to max(the weight of linear time, 0).

    So a log scale that grew during the study grows logarithmically after it, and one that
    decreased stays constant.
    """
    return np.concatenate([scale_weights[..., :-1], scale_weights[..., 1:2].clip(0)], axis=-1)


def _build_time_basis(time: Float[np.ndarray, " rows"], subject_count: int) -> PyTree:
    """Return the visits (or knots among irregular times), and polynomials evaluated at them.

    The polynomials have the shape (visits, degrees). They are orthonormal when each visit is
    weighted by the fraction of the rows that are nearest to it.
    """
    visits = np.unique(time)
    max_visits = int(np.clip(subject_count // 2, 2, _MAX_VISITS))
    if len(visits) > max_visits:
        probabilities = np.linspace(0, 1, min(max_visits, _IRREGULAR_TIME_KNOTS))
        visits = np.unique(np.quantile(time, probabilities).astype(np.float32))
    midpoints = (visits[1:] + visits[:-1]) / 2
    row_counts = np.bincount(midpoints.searchsorted(time), minlength=len(visits))
    root_weights = np.sqrt((row_counts + 1) / (len(time) + len(visits)))[:, None]
    scaled_visits = np.interp(visits, visits[[0, -1]], [-1, 1])
    chebyshev = np.polynomial.chebyshev.chebvander(scaled_visits, len(visits) - 1)
    orthonormal, triangular = np.linalg.qr(root_weights * chebyshev)
    signs = np.where(triangular.diagonal() < 0, -1, 1)
    return {"visits": visits, "polynomials": orthonormal * signs / root_weights}


def _select_main_effects(kernel: Kernel, covariates: np.ndarray) -> PyTree:
    """Return the covariate index, level (−1 if numeric), mean and scale of each main effect.

    A numeric covariate has one effect, and a categorical one has an indicator for each level except
    the most frequent. Covariates with fewer distinct values come first; a numeric one counts as 3.
    """
    is_categorical_by_column = {
        factor.column: isinstance(factor, kernels.Categorical)
        for factor in kernel.factors
        if factor.column  # not time
    }
    effects = []
    for column, is_categorical in is_categorical_by_column.items():
        values = covariates[~np.isnan(covariates[:, column]), column]
        levels, counts = np.unique_counts(values)
        if len(levels) <= 1:
            continue
        if not is_categorical:
            effects.append((min(len(levels), 3), column, -1, values.mean(), values.std()))
            continue
        for level in levels[np.argsort(-counts)[1:_MAX_LEVELS]]:
            indicator = values == level
            std = max(indicator.std(), _MIN_INDICATOR_STD)
            effects.append((len(levels), column, level, indicator.mean(), std))
    _, columns, levels, means, stds = np.reshape(sorted(effects), (-1, 5)).T
    return {"source": columns.astype(np.int32), "level": levels, "centre": means, "unit": stds}


def _select_contrasts(
    constants: PyTree, covariates: np.ndarray, max_count: int
) -> Int[np.ndarray, "contrasts 4"]:
    """Return the first `max_count` contrasts as rows of (effect, effect, degree, tier).

    The effects index the columns of `compute_main_effects`, so 0 is the constant.
    """
    degree_count = constants["polynomials"].shape[1]
    columns = constants["source"]
    effects = range(1, len(columns) + 1)
    is_discrete = {
        effect: len(np.unique(covariates[:, column])) <= _MAX_DISCRETE_VALUES
        for effect, column in zip(effects, columns, strict=True)
    }
    discrete_pairs, mixed_pairs = [], []
    for first, second in combinations(effects[:_MAX_PAIRED_EFFECTS], 2):
        if columns[first - 1] == columns[second - 1]:
            continue
        if is_discrete[first] and is_discrete[second]:
            discrete_pairs.append((first, second))
        elif is_discrete[first] or is_discrete[second]:
            mixed_pairs.append((first, second))

    degrees = range(degree_count)
    # With irregular times the last knots have few rows, so a slope within a group there is noise.
    has_regular_visits = len(np.unique(covariates[:, 0])) == degree_count
    mixed_degrees = degrees if has_regular_visits else degrees[:2]
    tiers = [
        ((0, 0, degree) for degree in degrees),
        ((0, effect, degree) for degree in degrees[:2] for effect in effects),
        ((0, effect, degree) for effect in effects for degree in degrees[2:]),
        ((*pair, degree) for pair in discrete_pairs for degree in degrees),
        ((*pair, degree) for pair in mixed_pairs for degree in mixed_degrees),
    ]
    contrasts = ((*contrast, tier) for tier, members in enumerate(tiers) for contrast in members)
    return np.array(list(islice(contrasts, max_count)))


class _BasisDirection(NamedTuple):
    prior_std: float
    term_index: int
    basis_slice: slice
    coefficients: np.ndarray


def _compute_basis_projection(
    kernel: Kernel, knots: list, covariates: np.ndarray, max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the projection of the basis onto its `max_count` directions of most prior variance.

    With B a term's basis at a subsample of `covariates`, and L Lᵀ the prior covariance of its
    coefficients, the directions are L times the right singular vectors of B L. The projection has
    the shape (basis functions, directions). The second result is each direction's term index.
    """
    stride = -(-len(covariates) // _MAX_SVD_ROWS)
    subsample = covariates[::stride]
    basis_values = _compute_basis_features(kernel, knots, subsample, None)
    directions = []
    for term_index, basis_slice in basis.compute_term_slices(kernel, knots).items():
        root = np.ones((1, 1))
        for factor, factor_knots in zip(kernel.terms[term_index], knots[term_index], strict=True):
            root = np.kron(root, _compute_prior_root(factor, factor_knots))
        whitened = basis_values[:, basis_slice] @ root / np.sqrt(len(subsample))
        _, singular_values, right_vectors = np.linalg.svd(whitened, full_matrices=False)
        for value, vector in zip(singular_values, right_vectors, strict=True):
            if value > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]:
                directions.append(_BasisDirection(value, term_index, basis_slice, root @ vector))

    directions = sorted(directions, key=lambda direction: -direction.prior_std)[:max_count]
    projection = np.zeros((basis.count_features(knots), len(directions)), np.float32)
    for index, direction in enumerate(directions):
        projection[direction.basis_slice, index] = direction.coefficients
    return projection, np.array([direction.term_index for direction in directions], int)


def _compute_prior_root(factor: kernels.Factor, knots: np.ndarray) -> np.ndarray:
    """Return L, where L Lᵀ is the initial prior covariance of `factor`'s basis coefficients."""
    if isinstance(factor, kernels.Categorical | kernels.RankOne) or basis.uses_nystrom_features(
        factor
    ):
        return np.eye(len(knots))
    eigenvalues, eigenvectors = np.linalg.eigh(
        basis.compute_gram(factor, factor.init_factor(), knots)
    )
    return eigenvectors * np.sqrt(eigenvalues.clip(0))


def _compute_basis_features(
    kernel: Kernel, knots: list, covariates: AnyArray, projection: AnyArray | None
) -> AnyArray:
    """Return the basis of `kernel` at `covariates`, multiplied by `projection` if there is one."""
    xp = get_namespace(covariates)

    def evaluate_chunk(chunk: AnyArray) -> AnyArray:
        basis_values = xp.asarray(_jitted_basis_fn(kernel, knots, chunk, kernel.init()))
        return basis_values if projection is None else basis_values @ projection

    if xp is not np:
        return evaluate_chunk(covariates)
    return map_row_chunks(evaluate_chunk, _CHUNK_ROWS, covariates)


_jitted_basis_fn = jit_with_fast_compile(static_argnums=0)(basis.compute_features)
