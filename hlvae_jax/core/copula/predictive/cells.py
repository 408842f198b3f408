"""The predictive distribution of one column's cells, from their latents' marginals.

It takes NumPy or JAX arrays.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Float, Int
from scipy.special import softmax

from hlvae_jax.core.backend.namespaces import (
    AnyArray,
    get_namespace,
    get_special,
    map_first_axis,
    replace_rows,
    scan_steps,
)
from hlvae_jax.core.copula.latent import censoring, transforms
from hlvae_jax.core.likelihoods import Support
from hlvae_jax.core.marginals.piecewise_linear import extend_knots, interpolate_with_extrapolation

# The quadrature of a mean: its nodes over all components, their limits for each, and their range.
_TOTAL_NODES = 256
_MIN_NODES, _MAX_NODES = 32, 64
_MAX_NORMAL_SCORE = 4.5
_BISECTION_STEPS = 7  # after these, the CDF is nearly linear within a quantile's bracket
_MAX_ENUMERATED_LEVELS = 32  # with more levels, bisection is cheaper than enumeration
_INFINITE_SCORE = 1e3  # replaces an infinite bound, at which a derivative would be NaN


class Components(NamedTuple):
    """The normal components of one column's latents. Each has its own marginal transform."""

    mean: Float[AnyArray, "components rows latents"]
    std: Float[AnyArray, "components rows latents"]
    weight: Float[AnyArray, "components rows latents"]
    knot_values: Float[AnyArray, "components knots"]


class CellDistribution:
    """One column's cells in some rows, each a mixture of monotonically transformed normals.

    `marginal_transforms` has only this column. A cell whose `censoring_direction` is not 0 is
    truncated at its value in `limits`. Axis 0 of every result is the rows.
    """

    def __init__(
        self,
        support: Support,
        marginal_transforms: transforms.MarginalTransforms,
        components: Components,
        limits: Float[AnyArray, " rows"],
        censoring_direction: Int[AnyArray, " rows"] | None,
    ) -> None:
        self._xp = xp = get_namespace(*components)
        self._special = get_special(xp)
        self._tiny = xp.finfo(components.mean.dtype).tiny  # keeps a logarithm finite
        self._support = support
        self._transforms = marginal_transforms
        self._knots = marginal_transforms.knots[0].astype(float)
        self._mean, self._std, self._weight, knot_values = components
        self._knot_values = extend_knots(knot_values, transforms.count_segments(self._knots))
        self._component_indices = xp.arange(len(knot_values))

        self._censored_mask = None
        if censoring_direction is not None and not support.unordered:
            self._censored_mask = censoring_direction != 0
            bounds = self._compute_latent_bounds(limits, censoring_direction)
            # A limit at the bound of the support, like an uncensored cell, truncates nothing.
            self._censored_mask &= ~xp.isinf(bounds[0]).all(-1)
            bounds = xp.where(self._censored_mask[:, None], bounds, xp.asarray([0, np.inf]))
            self._censored_bounds = xp.moveaxis(bounds, -1, 1)[..., None]

    def mean(self) -> Float[AnyArray, " rows"]:
        """Return each cell's mean, by quadrature over each component's normal scores."""
        node_count = np.clip(_TOTAL_NODES // len(self._mean), _MIN_NODES, _MAX_NODES)
        scores = np.linspace(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE, node_count)
        node_weights = softmax(-(scores**2) / 2)

        def compute_component_mean(component: Any) -> AnyArray:
            latents = self._compute_latent_quantiles(component, scores)
            values = self._decode_latents(component, latents)
            if self._xp is np or not (self._support.is_integer or self._support.atoms):
                return values @ node_weights
            surrogate = self._compute_mean_surrogate(component, latents, values)
            return stop_gradient(values @ node_weights) + (surrogate - stop_gradient(surrogate))

        return (self._map_components(compute_component_mean) * self._weight[..., 0]).sum(0)

    def quantiles(self, probabilities: AnyArray) -> Float[AnyArray, "rows probabilities"]:
        """Invert the CDF, by bisection between the smallest and largest component quantiles."""
        xp = self._xp
        has_few_levels = self._support.is_integer and self._support.high < _MAX_ENUMERATED_LEVELS
        if self._support.unordered or (has_few_levels and self._censored_mask is None):
            cdf = self.compute_level_probabilities().cumsum(1)[:, :-1]
            return (cdf[..., None] < probabilities).sum(1)

        scores = self._special.ndtri(probabilities)

        def compute_component_quantiles(component: Any) -> AnyArray:
            latents = self._compute_latent_quantiles(component, scores)
            return self._convert_scale(latents, component, -1)

        def bisect_bracket(carry: tuple[AnyArray, AnyArray], _: Any) -> tuple[tuple, None]:
            bracket, residuals = carry
            midpoint = bracket.mean(0)
            midpoint_residual = self._compute_cdf(midpoint) - probabilities
            replace_mask = xp.stack([midpoint_residual < 0, midpoint_residual >= 0])
            bracket = xp.where(replace_mask, midpoint, bracket)
            return (bracket, xp.where(replace_mask, midpoint_residual, residuals)), None

        component_quantiles = self._map_components(compute_component_quantiles)
        bracket = xp.stack([component_quantiles.min(0), component_quantiles.max(0)])
        bracket_cdf = xp.split(self._compute_cdf(xp.hstack(bracket)), 2, axis=1)
        carry = bracket, xp.stack(bracket_cdf) - probabilities
        ((lower, upper), residuals), _ = scan_steps(
            bisect_bracket, carry, xp.arange(_BISECTION_STEPS)
        )
        bracket_mass = residuals[1] - residuals[0]
        fraction = (-residuals[0] / xp.where(bracket_mass > 0, bracket_mass, 1)).clip(0, 1)
        return self._decode_latents(-1, lower + fraction * (upper - lower))

    def compute_level_probabilities(self) -> Float[AnyArray, "rows levels"]:
        """Return the probability of each level, in the order of the level indices."""
        ndtr = self._special.ndtr
        if self._support.unordered:
            negative_probabilities = (self._weight * ndtr(-self._mean / self._std)).sum(0)
            return transforms.compute_level_probabilities(
                self._transforms, negative_probabilities.clip(0, 1)
            )
        levels = self._xp.arange(self._support.high + 1)
        upper_bounds = self._compute_latent_bounds(levels)[:, None, :, 1]
        cdf = (self._weight * ndtr(self._standardize_bounds(upper_bounds))).sum(0)
        return self._xp.diff(cdf, prepend=0)

    def log_prob(self, values: Float[AnyArray, " rows"]) -> Float[AnyArray, " rows"]:
        """Return the log probability of each value, or if it is continuous, its log density."""
        xp, special, support = self._xp, self._special, self._support
        values = xp.where(xp.isnan(values), 0, values).astype(float)
        if support.unordered:
            probabilities = self.compute_level_probabilities()
            return xp.log(probabilities[xp.arange(len(values)), values.astype(int)] + self._tiny)

        min_interior, max_interior = transforms.get_interior_range(support, self._knots)
        is_exact = (values > min_interior) & (values < max_interior) & (not support.is_integer)
        scores = self._standardize_bounds(self._compute_latent_bounds(values))
        # An exact value gets some interval, so that its unused log probability has a derivative.
        lower, upper = xp.unstack(xp.where(is_exact[:, None], xp.arange(2), scores), axis=-1)
        # Reflect each interval into the lower tail, where the CDF keeps its precision.
        lower, upper = xp.where(lower > 0, -upper, lower), xp.where(lower > 0, -lower, upper)
        upper_log_cdf = special.log_ndtr(upper)
        log_cdf_ratio = xp.minimum(special.log_ndtr(lower) - upper_log_cdf, -self._tiny)
        log_probs = upper_log_cdf + xp.log(-xp.expm1(log_cdf_ratio))

        if not support.is_integer:
            last_segment = transforms.count_segments(self._knots) - 1
            segments = (xp.searchsorted(self._knots, values, "right") - 1).clip(0, last_segment)
            slopes = xp.diff(self._knot_values)[:, segments] / self._transforms.widths[0, segments]
            log_densities = xp.log(slopes / self._std[..., 0] / np.sqrt(2 * np.pi))
            log_densities += support.scale.compute_log_jacobian(values) - scores[..., 0] ** 2 / 2
            log_probs = xp.where(is_exact, log_densities, log_probs)
        return special.logsumexp(log_probs, axis=0, b=self._weight[..., 0])

    def _map_components(self, component_fn: Callable[[Any], AnyArray]) -> AnyArray:
        return map_first_axis(component_fn, self._component_indices)

    def _compute_latent_quantiles(
        self, component: Any, scores: AnyArray
    ) -> Float[AnyArray, "rows scores"]:
        """Return the quantiles of one component at the probabilities Φ(`scores`)."""
        latents = self._mean[component] + self._std[component] * scores
        return self._replace_censored(
            latents, component, censoring.compute_truncated_quantile, scores
        )

    def _compute_cdf(self, latents: Float[AnyArray, "rows points"]) -> AnyArray:
        """Return the mixture's CDF at `latents`, which are on the scale of the last component."""

        def compute_component_cdf(component: Any) -> AnyArray:
            return self._compute_latent_cdf(component, self._convert_scale(latents, -1, component))

        return (self._weight * self._map_components(compute_component_cdf)).sum(0)

    def _compute_latent_cdf(self, component: Any, latents: AnyArray) -> AnyArray:
        cdf = self._special.ndtr((latents - self._mean[component]) / self._std[component])
        return self._replace_censored(cdf, component, censoring.compute_truncated_cdf, latents)

    def _compute_mean_surrogate(
        self, component: Any, latents: AnyArray, values: AnyArray
    ) -> Float[AnyArray, " rows"]:
        """Return −Σ_j Δy_j F(b_j), which has the derivatives of one component's mean.

        The derivatives of the `values` at the nodes `latents` would miss every jump. So each
        increment Δy_j is fixed at the midpoint b_j of its two nodes, in knot coordinates.
        """
        knot_values = self._knot_values[component]
        knot_indices = self._xp.arange(len(knot_values), dtype=float)
        midpoints = (latents[:, 1:] + latents[:, :-1]) / 2
        coordinates = interpolate_with_extrapolation(midpoints, knot_values, knot_indices)
        coordinates, increments = stop_gradient((coordinates, self._xp.diff(values)))
        midpoints = interpolate_with_extrapolation(coordinates, knot_indices, knot_values)
        return -(increments * self._compute_latent_cdf(component, midpoints)).sum(1)

    def _replace_censored(
        self, results: AnyArray, component: Any, truncated_fn: Callable, points: AnyArray
    ) -> Float[AnyArray, "rows points"]:
        """Return `results`, with those of a function of `censoring` in the censored rows."""
        if self._censored_mask is None:
            return results
        mean, std = self._mean[component], self._std[component]
        bounds = self._censored_bounds[component]
        points = self._xp.broadcast_to(points, results.shape)

        def evaluate_rows(rows: Any) -> AnyArray:
            return truncated_fn(mean[rows], std[rows], bounds[:, rows], points[rows])

        return replace_rows(results, self._censored_mask, evaluate_rows)

    def _convert_scale(self, latents: AnyArray, source: Any, target: Any) -> AnyArray:
        """Map `latents` from the scale of the component `source` to that of `target`."""
        source_values, target_values = self._knot_values[source], self._knot_values[target]
        if self._xp is np and np.array_equal(source_values, target_values):
            return latents
        return interpolate_with_extrapolation(latents, source_values, target_values)

    def _decode_latents(self, component: Any, latents: AnyArray) -> AnyArray:
        knot_values = self._knot_values[component]
        return transforms.decode_latents(self._support, self._knots, knot_values, latents)

    def _standardize_bounds(self, bounds: Float[AnyArray, "components #rows points"]) -> AnyArray:
        """Return the normal scores of `bounds` under each component."""
        xp = self._xp
        is_infinite = xp.isinf(bounds)
        scores = (xp.where(is_infinite, 0, bounds) - self._mean) / self._std
        return xp.where(is_infinite, xp.sign(bounds) * _INFINITE_SCORE, scores)

    def _compute_latent_bounds(
        self, values: AnyArray, censoring_direction: AnyArray | None = None
    ) -> Float[AnyArray, "components values 2"]:
        """Return the latent interval that corresponds to each of `values`."""
        xp = self._xp
        directions = None if censoring_direction is None else censoring_direction[:, None]
        bounds = transforms.compute_interval_bounds(
            [self._support], self._transforms, values[:, None], directions
        )[:, 0]
        bounds = xp.where(xp.isnan(bounds), xp.asarray([-np.inf, np.inf]), bounds)
        return transforms.transform_bounds(self._transforms, self._knot_values[:, None], 0, bounds)
