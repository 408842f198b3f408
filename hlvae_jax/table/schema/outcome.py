"""The description of an outcome column, and its conversion to and from model units."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.table.frames.column import Column, Label
from hlvae_jax.table.frames.errors import Remedy
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.schema.levels import encode_levels, match_levels
from hlvae_jax.table.screening.missing_codes import check_missing_codes

_MAX_ABS_MODEL_VALUE = 1e25  # float32 sums overflow not far above this
# Keeps a value strictly within a censoring limit, even after it is written with six digits.
_STRICT_LIMIT_MARGIN = 2e-5


@dataclass(frozen=True)
class Outcome:
    """An outcome's kind and likelihood, and the `reason` for them.

    The model works with (value − shift) / scale, or with indices into `levels`.

    Attributes
    ----------
    likelihood
        The head that the VAE or ICDKGP uses; `copula_likelihood` is the copula model's. Both are
        "constant" if the column held one value, "none" if it held none, and "rule" if it is
        computed from other columns.
    is_kind_inferred
        Whether the kind was inferred, as opposed to declared.
    low, high, min_prediction
        The bounds of the values, and a higher lower bound for predictions if `low` never occurs.
    atoms
        The locations of the point masses, in model units.
    missing, valid
        The missing-value codes, and the values that resemble such codes but are real.
    power, exact, linear_tail_start
        The Box-Cox power, whether the copula model uses that transform without learning a further
        one, and the value above which the transform is linear.
    outlier_threshold
        The fields of the column's `OutlierThreshold`, on the Box-Cox scale.
    link
        The power and origin of ICDKGP's Box-Cox link, which is applied before `shift`.
    marginal
        A declared likelihood, which fixes the copula model's marginal transform.
    """

    name: Any
    kind: str
    likelihood: str
    reason: str
    is_kind_inferred: bool = False
    levels: list[Label] | None = None
    low: float | None = None
    high: float | None = None
    min_prediction: float | None = None
    atoms: list[float] = field(default_factory=list)
    shift: float = 0.0
    scale: float = 1.0
    constant: float | None = None
    observed_range: list[float] = field(default_factory=list)
    missing: list[Label] = field(default_factory=list)
    valid: list[float] = field(default_factory=list)
    power: float = 1.0
    exact: bool = False
    linear_tail_start: float | None = None
    outlier_threshold: list[float] | None = None
    link: list[float] | None = None
    marginal: str | None = None

    @property
    def is_integer(self) -> bool:
        """Whether the outcome is numeric and takes only integer values."""
        return self.kind in ("count", "score")

    @property
    def first_level(self) -> float | None:
        """The numeric value of the first level, if the levels are consecutive integers."""
        numbers = np.array([parse_number(level) for level in self.levels or [""]], float)
        is_consecutive = numbers[0] % 1 == 0 and (np.diff(numbers) == 1).all()
        return float(numbers[0]) if is_consecutive else None

    @property
    def has_zero_state(self) -> bool:
        """Whether the lower bound is a separate state, which the Box-Cox scale excludes."""
        return self.kind in ("positive", "count") and self.link is None

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and the upper bound of the values, which may be infinite."""
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        return low, high

    @property
    def box_cox(self) -> BoxCox:
        """The Box-Cox transform of values in model units."""
        origin = ((self.low or 0) - self.shift) / self.scale
        linear_tail_start = np.inf if self.linear_tail_start is None else self.linear_tail_start
        return BoxCox(self.power, origin, self.exact, linear_tail_start, self.marginal)

    @property
    def copula_likelihood(self) -> str:
        """The name of the column's marginal distribution in the copula model."""
        if not self.is_modeled or self.marginal:
            return self.likelihood
        if self.levels is not None:
            if self.kind == "ordinal":
                return "ordinal_probit"
            return "probit" if len(self.levels) == 2 else "sequential_probit"
        family = "warped_gaussian"
        if self.exact:
            family = {1.0: "gaussian", 0.0: "lognormal"}.get(self.power, "box_cox_gaussian")
        if self.is_integer:
            return f"rounded_{family}"
        return f"censored_{family}" if self.atoms else family

    @property
    def is_modeled(self) -> bool:
        """Whether the column has a likelihood, and so is one of the model's columns."""
        return self.likelihood not in ("constant", "none", "rule")

    def read_values(self, column: Column) -> np.ndarray:
        """Validate `column`, and return each row's number or level index, or NaN if it is missing.

        A censored cell gives the nearest value within its limit.
        """
        column = column.drop_missing_codes(self.missing)
        if self.likelihood == "none":
            return column.scatter_to_rows(np.zeros(len(column.row_indices)))
        if self.levels is not None and self.likelihood == "constant":
            labels, label_indices = column.factorization
            return column.scatter_to_rows(match_levels(labels, self.levels)[label_indices])
        # An inferred rating scale has consecutive integers as levels, and is parsed as numbers.
        is_rating_scale = self.is_kind_inferred and self.observed_range
        if self.levels is not None and not is_rating_scale:
            return column.scatter_to_rows(encode_levels(column, self.levels))

        column, numbers = self._parse_numbers(column)
        low, high = self.bounds if self.levels is None else self.observed_range
        if column.values.dtype == np.float32:  # which may have rounded a bound outward
            for bound in (low, high):
                numbers[column.values == np.float32(bound)] = bound
        self._check_support(column, numbers, low, high)
        if self.levels is not None:
            return column.scatter_to_rows(numbers - low)
        overflow_mask = abs(self.to_model(numbers)) > _MAX_ABS_MODEL_VALUE
        if overflow_mask.any():
            problem = "which is too large to model"
            raise column.build_error(overflow_mask.argmax(), problem, "Correct or rescale it.")
        return column.scatter_to_rows(numbers)

    def parse_censoring_direction(self, column: Column) -> np.ndarray:
        """Return each row's censoring direction: −1 for an upper limit, 1 for a lower, else 0."""
        directions = np.zeros(len(column), np.int8)
        if self.is_modeled and self.levels is None and not column.is_numeric:
            column = column.drop_missing_codes(self.missing)
            _, signs = column.split_censoring()
            directions[column.row_indices] = np.sign(signs)
        return directions

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Project the `values` of `parse_column` onto the model's support, in model units."""
        if self.levels is not None:
            return np.round(values).clip(0, len(self.levels) - 1)
        if self.is_integer:
            values = np.round(values)
        values = values.clip(*self.bounds)
        has_point_mass = self.atoms or self.likelihood in ("negative_binomial", "poisson")
        excludes_origin = (
            self.link
            or self.likelihood in ("gamma", "lognormal")
            or (self.power < 1 and not has_point_mass)
        )
        if excludes_origin:
            origin = self.link[1] if self.link else self.low or 0
            values = np.where(values <= origin, self.observed_range[0], values)
        return self.to_model(values)

    def round_values(self, values: np.ndarray, decimals: int = 0) -> np.ndarray:
        """Round `values` to `decimals`, within the bounds and avoiding the missing-value codes."""
        factor = 10.0**decimals
        low = np.ceil(self.bounds[0] * factor - 1e-6)
        high = np.floor(self.bounds[1] * factor + 1e-6)
        numeric_codes = [code for code in map(parse_number, self.missing) if code is not None]
        codes = np.round([code * factor for code in numeric_codes], 6)
        integers = np.round(values * factor).clip(low, high)
        code_mask = np.isin(integers, codes)
        if code_mask.any():
            candidates = integers[code_mask, None] + np.arange(-len(codes), len(codes) + 1)
            invalid_mask = np.isin(candidates, codes) | (candidates < low) | (candidates > high)
            distances = abs(candidates - values[code_mask, None] * factor)
            nearest_indices = np.where(invalid_mask, np.inf, distances).argmin(1)
            integers[code_mask] = candidates[np.arange(len(candidates)), nearest_indices]
        return integers / factor

    def to_model(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` from the column's units to model units."""
        link = BoxCox(*self.link or ())
        return (link.forward(values) - self.shift) / self.scale

    def from_model(self, values: np.ndarray) -> np.ndarray:
        """Convert `values` from model units to the column's units, clipped to its bounds."""
        low, high = self.bounds
        link = BoxCox(*self.link or ())
        numbers = link.inverse(self.shift + self.scale * values.astype(float))
        return np.clip(numbers, self.min_prediction or low, high)

    def _parse_numbers(self, column: Column) -> tuple[Column, np.ndarray]:
        """Return `column` without censoring signs, and its observed values as numbers."""
        signs = np.zeros(1)
        if not self.levels:
            column, signs = column.split_censoring()
        numbers = column.to_numbers()
        valid_values = list(self.valid)
        if signs.any():  # a limit such as >999 is not a missing-value code
            valid_values.extend(np.unique(numbers[signs != 0]))
        check_missing_codes(column, numbers, valid_values, self.observed_range)
        if signs.any():
            numbers = np.where(signs, self._compute_nearest_within_limits(numbers, signs), numbers)
        return column, numbers

    def _compute_nearest_within_limits(self, limits: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """Return the values nearest to `limits` that satisfy `signs`: −2 <, −1 ≤, 1 ≥ and 2 >."""
        direction = np.sign(signs)
        is_strict = abs(signs) > 1
        if self.is_integer:
            lower_limits = direction * limits
            nearest = np.where(is_strict, np.floor(lower_limits) + 1, np.ceil(lower_limits))
            return direction * nearest
        margins = _STRICT_LIMIT_MARGIN * abs(limits) + 1e-30
        return limits + direction * np.where(is_strict, margins, 0)

    def _check_support(self, column: Column, numbers: np.ndarray, low: float, high: float) -> None:
        """Raise if `numbers` are outside the bounds, or are not integers as declared."""
        lower_tolerance, upper_tolerance = self._compute_bound_tolerances(low, high)
        invalid_mask = (numbers < low - lower_tolerance) | (numbers > high + upper_tolerance)
        if self.is_integer and not self.is_kind_inferred:
            invalid_mask |= numbers != np.round(numbers)
        if not invalid_mask.any():
            return
        value_type = "integers" if self.is_integer else "numbers"
        support = f"from {low:g} up" if high == np.inf else f"within the bounds [{low:g}, {high:g}]"
        problem = (
            f"but the {self.kind} column ({self.reason}) takes {value_type} {support} "
            f"({invalid_mask.sum()} of {len(invalid_mask)} values are not)"
        )
        raise column.build_error(invalid_mask.argmax(), problem, Remedy.WIDEN_BOUNDS)

    def _compute_bound_tolerances(self, low: float, high: float) -> tuple[float, float]:
        """Return how far a value may lie below `low` and above `high`.

        Declared bounds are strict. Inferred ones allow one step of a bounded integer scale, or a
        quarter of `scale`. A count has no tolerance, because a negative count is a code.
        """
        if not self.is_kind_inferred:
            return 0.0, 0.0
        if self.is_integer or self.kind == "ordinal":
            tolerance = 1.0 if high < np.inf else 0.0
        else:
            tolerance = self.scale / 4
        # An inferred positive lower bound admits all values down to 0.
        lower_tolerance = tolerance if self.levels else max(tolerance, low)
        # Later visits may exceed an inferred upper bound, unless it is that of a proportion.
        if self.kind in ("score", "bounded") and high != 1:
            return lower_tolerance, high - low
        return lower_tolerance, tolerance
