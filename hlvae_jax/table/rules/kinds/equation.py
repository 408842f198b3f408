"""The rule that a column is a nonlinear function of others, and the expression tree of a rule.

An expression is data. It is evaluated with the NumPy functions in `OPERATIONS`, never as code.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlvae_jax.table.rules.kinds.base import (
    CandidateImputation,
    ColumnArrays,
    Domain,
    Rule,
    RuleColumns,
)

OPERATIONS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
    "log": np.log,
    "log10": np.log10,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.absolute,
    "min": np.minimum,
    "max": np.maximum,
}

# A number, ["column", name], or [operation, *arguments] with a key of `OPERATIONS`. The parser
# also produces ["label", text] for quoted text, which cannot be evaluated.
Expression = Any

_RELATIVE_TOLERANCE = 1e-3
_MAX_BRACKET_ITERATIONS = 50


@dataclass(frozen=True, repr=False)
class Equation(Rule):
    """`column` equals `expression`. Such a rule is only ever declared, not detected."""

    expression: Expression = 0

    @property
    def columns(self) -> list[Any]:
        return list(dict.fromkeys([self.column, *iterate_column_names(self.expression)]))

    def find_violations(self, columns: RuleColumns) -> np.ndarray:
        expected = evaluate_expression(self.expression, columns.values)
        tolerance = columns.domains[self.column].step / 2 + _RELATIVE_TOLERANCE * abs(expected)
        for name in self.columns[1:]:  # add the effect of each argument's rounding error
            perturbed = {name: columns.values[name] + columns.domains[name].step / 2}
            perturbed_result = evaluate_expression(self.expression, columns.values | perturbed)
            tolerance += abs(perturbed_result - expected)
        error = abs(expected - columns.values[self.column])
        return np.where(np.isnan(error), np.nan, error > 1.1 * tolerance)

    def propagate_constraints(self, columns: RuleColumns) -> None:
        """Solve the rows with one unknown."""
        missing_masks = {name: np.isnan(columns.values[name]) for name in self.columns}
        has_one_unknown = np.sum(list(missing_masks.values()), axis=0) == 1
        for name in self.columns:
            row_mask = has_one_unknown & missing_masks[name]
            solution = self._solve_column(columns, columns.values, name, row_mask)
            columns.set_missing_values(name, columns.domains[name].round_values(solution))

    def enforce(self, candidate: CandidateImputation) -> None:
        """Solve each row for its adjustable cell of lowest priority, preferring the left side."""
        masks = candidate.adjustable_masks
        pending_mask = np.all([~np.isnan(candidate.values[name]) for name in self.columns], axis=0)
        for name in sorted(self.columns, key=candidate.get_priority):
            row_mask = pending_mask & masks[name]
            solution = self._solve_column(candidate.fixed, candidate.values, name, row_mask)
            solved_mask = ~np.isnan(solution)
            candidate.values[name][solved_mask] = solution[solved_mask]
            masks[name] = masks[name] & ~pending_mask
            pending_mask &= ~solved_mask

    def _solve_column(
        self, fixed: RuleColumns, values: ColumnArrays, name: Any, row_mask: np.ndarray
    ) -> np.ndarray:
        """Solve for the column `name` in `row_mask`, given the `values` of the other columns.

        The result is NaN in the other rows, where there is no finite solution, and where the
        solution for an argument of `expression` is outside its bounds in `fixed`.
        """
        other_values = {other: values[other][row_mask] for other in self.columns if other != name}

        def compute_residual(x: np.ndarray, *other_arrays: np.ndarray) -> np.ndarray:
            trial_values = dict(zip(other_values, other_arrays, strict=True)) | {name: x}
            return evaluate_expression(self.expression, trial_values) - trial_values[self.column]

        solution = np.full(len(row_mask), np.nan)
        if name == self.column:
            solution[row_mask] = evaluate_expression(self.expression, other_values)
            return np.where(np.isfinite(solution), solution, np.nan)
        if row_mask.any():
            arguments = tuple(other_values.values())
            solution[row_mask] = _find_root(compute_residual, fixed.domains[name], arguments)
        low, high = fixed.compute_bounds(name)
        is_valid = np.isfinite(solution) & (solution >= low) & (solution <= high)
        return np.where(is_valid, solution, np.nan)


def evaluate_expression(expression: Expression, values: ColumnArrays) -> Any:
    """Evaluate `expression` on the columns in `values`. It is NaN where it is undefined."""
    match expression:
        case ["column", name]:
            return values[name]
        case [operation, *arguments]:
            operands = [evaluate_expression(argument, values) for argument in arguments]
            with np.errstate(all="ignore"):
                return OPERATIONS[operation](*operands)
    return float(expression)


def iterate_column_names(expression: Expression) -> Iterator[Any]:
    """Yield the name of each column in `expression`, once for each occurrence."""
    match expression:
        case ["column", name]:
            yield name
        case [_, *arguments]:
            for argument in arguments:
                yield from iterate_column_names(argument)


def extract_linear_coefficients(expression: Expression) -> dict[Any, float] | None:
    """Return the coefficient of each column in `expression`, or None if it is not linear.

    The intercept has the key None.
    """
    if not list(iterate_column_names(expression)):
        return {None: float(evaluate_expression(expression, {}))}
    operation, *arguments = expression
    if operation == "column":
        return {arguments[0]: 1.0}
    match operation, *map(extract_linear_coefficients, arguments):
        case "+" | "-", dict(left), dict(right):
            sign = 1 if operation == "+" else -1
            return {name: left.get(name, 0) + sign * right.get(name, 0) for name in left | right}
        case ("*", {None: factor, **left_terms}, dict(right)) if not left_terms:
            return {name: coefficient * factor for name, coefficient in right.items()}
        case ("*" | "/", dict(left), {None: factor, **right_terms}) if factor and not right_terms:
            operation_fn = OPERATIONS[operation]
            return {name: float(operation_fn(value, factor)) for name, value in left.items()}
    return None


def _find_root(residual_fn: Callable, domain: Domain, arguments: tuple) -> np.ndarray:
    """Solve `residual_fn(x, *arguments)` = 0 elementwise, with NaN where the solver fails.

    The bracket grows outwards from the median of `domain`. It stays positive if the median is more
    than one standard deviation above 0, or if the lower bound is 0.
    """
    from scipy.optimize import elementwise  # slow to import

    low, high = domain.bounds
    if domain.median > domain.std or low == 0:
        low = max(low, 1e-9 * domain.std)
    center = np.full(len(arguments[0]), np.clip(domain.median, low, high))
    initial_low = np.clip(center - domain.std / 4, low, high)
    initial_high = np.clip(center + domain.std / 4, low, high)
    with np.errstate(all="ignore"):
        bracket = elementwise.bracket_root(
            residual_fn,
            initial_low,
            initial_high,
            xmin=low,
            xmax=high,
            args=arguments,
            maxiter=_MAX_BRACKET_ITERATIONS,
        ).bracket
        result = elementwise.find_root(residual_fn, bracket, args=arguments)
    # A sign change at a pole also converges, but leaves a large residual.
    is_root = result.success & (abs(result.f_x) < 1e-6 * (1 + abs(arguments[0])))
    return np.where(is_root, result.x, np.nan)
