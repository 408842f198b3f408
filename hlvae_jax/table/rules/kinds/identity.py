"""The rule that the columns of a row satisfy a linear equation, as a total and its items do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hlvae_jax.table.rules.kinds.base import (
    CandidateImputation,
    ColumnArrays,
    Priority,
    Rule,
    RuleColumns,
)

# The relative weight of a cell that is adjusted only if no other cell can be.
_NEGLIGIBLE_WEIGHT = 1e-9
_RELATIVE_PRECISION = 5e-6  # of a number that is stored with 6 significant digits
_EPSILON = 1e-9  # a smaller residual is floating-point error


@dataclass(frozen=True, repr=False)
class Identity(Rule):
    """`column` = `intercept` + Σ coefficient · term.

    `terms` holds pairs of a column name and its coefficient. `tolerance` is the largest absolute
    residual that rounding caused in the training data.
    """

    terms: Sequence[Sequence[Any]] = ()
    intercept: float = 0.0
    tolerance: float = 0.0

    @property
    def coefficients(self) -> dict[Any, float]:
        """The coefficient c of each column x, including `column`, in intercept + Σ c · x = 0."""
        return {self.column: -1.0} | {term[0]: term[1] for term in self.terms}

    @property
    def columns(self) -> list[Any]:
        return list(self.coefficients)

    def compute_residual(self, values: ColumnArrays) -> np.ndarray:
        """Return the right side minus the left side, for each row of `values`."""
        products = [coefficient * values[name] for name, coefficient in self.coefficients.items()]
        return self.intercept + np.sum(products, 0)

    def find_violations(self, columns: RuleColumns) -> np.ndarray:
        error = abs(self.compute_residual(columns.values))
        is_violated = error > 1.1 * self._compute_max_rounding_error(columns)
        return np.where(np.isnan(error), np.nan, is_violated)

    def estimate_parameters(self, columns: RuleColumns) -> Identity:
        """Return the rule with `tolerance` estimated from the rows of `columns` that satisfy it."""
        errors = abs(self.compute_residual(columns.values))[self.find_violations(columns) == 0]
        max_error = errors.max() if len(errors) else columns.domains[self.column].step / 2
        return replace(self, tolerance=float(max_error) if max_error > _EPSILON else 0.0)

    def solve_missing_values(self, values: ColumnArrays) -> ColumnArrays:
        """Return each column's solution in the rows where only it is missing, and NaN elsewhere."""
        missing_masks = {name: np.isnan(values[name]) for name in self.columns}
        has_one_unknown = np.sum(list(missing_masks.values()), axis=0) == 1
        zero_filled_values = {name: np.nan_to_num(values[name]) for name in missing_masks}
        residual = self.compute_residual(zero_filled_values)
        return {
            name: np.where(has_one_unknown & missing_masks[name], -residual / coefficient, np.nan)
            for name, coefficient in self.coefficients.items()
        }

    def propagate_constraints(self, columns: RuleColumns) -> None:
        """Solve the rows with one unknown, and bound the other unknowns by interval arithmetic."""
        for name, solution in self.solve_missing_values(columns.values).items():
            rounded_solution = columns.domains[name].round_values(solution)
            columns.set_missing_values(name, rounded_solution.clip(*columns.compute_bounds(name)))

        coefficients = self.coefficients
        term_intervals = [  # each has the shape (2, rows)
            np.sort(coefficient * np.array(columns.compute_bounds(name)), 0)
            for name, coefficient in coefficients.items()
        ]
        intercept_interval = self.intercept + np.array([[-self.tolerance], [self.tolerance]])
        for name, interval in zip(coefficients, _sum_other_terms(term_intervals), strict=True):
            interval += intercept_interval
            low, high = np.sort(-interval / coefficients[name], axis=0)
            domain = columns.domains[name]
            # The offsets round the lower bound up and the upper bound down.
            columns.tighten_bounds(
                name, domain.round_values(low, 1 - 1e-6), domain.round_values(high, 1e-6)
            )

    def enforce(self, candidate: CandidateImputation) -> None:
        """Distribute each row's residual over its adjustable cells, in proportion to (c · std)².

        This equals Gaussian conditioning on the identity if the cells are independent. The model
        was conditioned on any fixed total, so the residual is small and has mean 0. The columns
        are adjusted in turn, so that each absorbs the rounding and clipping of the earlier ones.
        """
        values = candidate.values
        coefficients = self.coefficients
        has_adjustable_cell = np.any([candidate.adjustable_masks[name] for name in coefficients], 0)
        row_mask = has_adjustable_cell & ~np.isnan(self.compute_residual(values))
        names = self._sort_coarsest_first(candidate)
        weights = self._compute_weights(candidate, names)[:, row_mask]
        remaining_weights = weights[::-1].cumsum(0)[::-1]

        bounds = []  # for each column, with the shape (2, selected rows)
        term_ranges = []  # the interval by which each column can change the residual
        for name in names:
            adjustable_mask = candidate.adjustable_masks[name] & row_mask
            # Rounding to the nearest step would undo a small shift.
            is_shifted = candidate.get_priority(name) == Priority.SHIFTED
            values[name][adjustable_mask] = candidate.round_values(
                name, values[name][adjustable_mask], stochastic=is_shifted
            )
            candidate.adjustable_masks[name] = candidate.adjustable_masks[name] & ~row_mask
            cell_bounds = np.where(
                adjustable_mask, candidate.fixed.compute_bounds(name), values[name]
            )
            bounds.append(cell_bounds[:, row_mask])
            value_range = bounds[-1] - values[name][row_mask]
            term_ranges.append(np.sort(coefficients[name] * value_range, axis=0))

        residual = self.compute_residual(values)[row_mask]
        for index, name in enumerate(names):
            residual[abs(residual) <= self.tolerance + _EPSILON] = 0
            fraction = weights[index] / remaining_weights[index].clip(1e-300)
            # The later columns must be able to absorb the remainder within their bounds.
            later_min, later_max = sum(term_ranges[index + 1 :], np.zeros((2, 1)))
            change = np.clip(-residual * fraction, -residual - later_max, -residual - later_min)

            old_values = values[name][row_mask]
            exact_values = old_values + change / coefficients[name]
            takes_full_residual = fraction > 1 - 1e-6
            new_values = np.where(
                takes_full_residual,
                candidate.round_values(name, exact_values),
                candidate.round_values(name, exact_values, stochastic=True),
            ).clip(*bounds[index])
            values[name][row_mask] = new_values
            residual = residual + coefficients[name] * (new_values - old_values)

    def _compute_max_rounding_error(self, columns: RuleColumns) -> float:
        """Return the largest residual that the columns' steps and finite precision can cause."""
        errors = []
        for name, coefficient in self.coefficients.items():
            domain = columns.domains[name]
            magnitude = abs(domain.median) + 4 * domain.std
            errors.append(abs(coefficient) * (domain.step / 2 + _RELATIVE_PRECISION * magnitude))
        return sum(errors)

    def _sort_coarsest_first(self, candidate: CandidateImputation) -> list[Any]:
        """Return the column names in descending order of |coefficient| · rounding step."""
        term_steps = {}
        for name, coefficient in self.coefficients.items():
            step = candidate.fixed.domains[name].step if candidate.is_rounded(name) else 0.0
            term_steps[name] = abs(coefficient) * step
        return sorted(term_steps, key=lambda name: -term_steps[name])

    def _compute_weights(self, candidate: CandidateImputation, names: Sequence[Any]) -> np.ndarray:
        """Return each cell's weight in the distribution of the residual, shaped (columns, rows).

        The left side takes the whole residual, unless all terms are adjustable too. In such an
        empty row the model predicts the left side best, so the terms are adjusted.
        """
        masks = candidate.adjustable_masks
        weights = []
        for name in names:
            weight: Any = (self.coefficients[name] * candidate.fixed.domains[name].std) ** 2
            # The factor 3 makes a difference in priority outweigh the left side's factor below.
            weight *= _NEGLIGIBLE_WEIGHT ** (3 * candidate.get_priority(name))
            if name == self.column:
                is_empty_row = np.all([masks[term] for term in names if term != name], axis=0)
                weight *= np.where(is_empty_row, _NEGLIGIBLE_WEIGHT, 1 / _NEGLIGIBLE_WEIGHT)
            weights.append(weight * masks[name])
        return np.array(weights)


def _sum_other_terms(terms: list[np.ndarray]) -> list[np.ndarray]:
    """Return for each of `terms` the sum of all the others.

    It adds prefix and suffix sums. Subtracting from the total would fail for infinite terms.
    """
    zero = np.zeros_like(terms[0])
    prefix_sums = np.cumsum([zero, *terms[:-1]], axis=0)
    suffix_sums = np.cumsum([zero, *reversed(terms[1:])], axis=0)[::-1]
    return list(prefix_sums + suffix_sums)
