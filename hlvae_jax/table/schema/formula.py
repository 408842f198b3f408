"""Parsing and formatting of formulas such as "ca(id) + se(age) + ca(id)*se(age)"."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hlvae_jax.core import kernels
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.schema.covariate import Role

KERNEL_FUNCTIONS: dict[str, tuple[type[kernels.Factor], Role]] = {
    "ca": (kernels.Categorical, "label"),
    "bi": (kernels.Binary, "flag"),
    "lin": (kernels.Linear, "number"),
    "se": (kernels.SquaredExponential, "number"),
    "exp": (kernels.Exponential, "number"),
    "matern32": (kernels.Matern32, "number"),
    "matern52": (kernels.Matern52, "number"),
    "walk": (kernels.Walk, "number"),
    "per": (kernels.Periodic, "number"),
}
_FACTOR_PATTERN = re.compile(
    r"\s*(?P<function>\w+)\s*\(\s*"
    r"(?:`(?P<quoted_name>(?:[^`]|``)*)`|(?P<bare_name>[^()`]*?))"
    r"(?P<argument>\s*,[^,()`]*?)?"
    r"\s*\)\s*(?P<operator>[+*]|\Z)"
)
_MAX_INTERACTION_LEVELS = 8  # a covariate with more levels has no default interaction with time


class Factor(NamedTuple):
    """One kernel function applied to one column."""

    function: str
    column: Any
    period: float | None = None  # in the column's units, or in days


Terms = list[list[Factor]]  # a sum of products


def get_role(function: str) -> Role:
    """Return the role in which `function` reads its column. A custom kernel reads a number."""
    if function not in KERNEL_FUNCTIONS:
        return "number"
    _, role = KERNEL_FUNCTIONS[function]
    return role


def parse_formula(
    formula: str, columns: Sequence[Any], custom_functions: Sequence[str] = ()
) -> Terms:
    """Return the terms of `formula`, with each name resolved to one of `columns`."""
    columns_by_text = {str(column): column for column in columns}

    def resolve_column(factor: Factor) -> Factor:
        if factor.column not in columns_by_text:
            raise ValueError(
                f"The formula names {factor.column!r}, but the columns are "
                f"{format_list(columns, 20)}."
            )
        return factor._replace(column=columns_by_text[factor.column])

    return [list(map(resolve_column, term)) for term in parse_terms(formula, custom_functions)]


def parse_terms(formula: str, custom_functions: Sequence[str] = ()) -> Terms:
    """Return the terms of `formula`, with the column names as strings."""
    terms: Terms = []
    position = 0
    operator = "+"
    while operator:
        match = _FACTOR_PATTERN.match(formula, position)
        if match is None:
            raise ValueError(
                f"Cannot read the formula at character {position + 1}, {formula[position:]!r}. "
                "Join factors such as se(age) with + and *; put names with special characters in "
                "`backticks`."
            )
        if operator == "+":
            terms.append([])
        terms[-1].append(_parse_factor(match, [*KERNEL_FUNCTIONS, *custom_functions]))
        position = match.end()
        operator = match["operator"]
    return terms


def format_formula(terms: Terms) -> str:
    """Return the formula that `parse_formula` parses as `terms`."""
    return " + ".join("*".join(map(_format_factor, term)) for term in terms)


def build_default_terms(subject: Any, time: Any, level_counts: dict[Any, int | None]) -> Terms:
    """Return a trend, each subject's trajectory, and the covariates' effects and interactions.

    `level_counts` maps each covariate to its number of levels, or to None if it is numeric.
    """
    trend = Factor("matern32", time)
    slope = Factor("lin", time)
    if subject is None:
        terms = [[Factor("se", time)], [slope], [Factor("exp", time)], [trend]]
    else:
        subject_factor = Factor("ca", subject)
        terms = [
            [trend],
            [slope],
            [subject_factor],
            [subject_factor, slope],
            [subject_factor, Factor("exp", time)],
            [subject_factor, trend],
        ]
    for name, level_count in level_counts.items():
        if level_count is None:
            terms += [[Factor("se", name)], [Factor("lin", name), slope]]
            continue
        group_factor = Factor("ca", name)
        terms.append([group_factor])
        if level_count <= _MAX_INTERACTION_LEVELS:
            terms += [[group_factor, slope], [group_factor, trend]]
    return terms


def _parse_factor(match: re.Match[str], functions: list[str]) -> Factor:
    function = match["function"].lower()
    if function not in functions:
        raise ValueError(
            f"The formula uses {match['function']}(). Choose from {', '.join(functions)}."
        )
    name = match["bare_name"] or (match["quoted_name"] or "").replace("``", "`")
    argument = match["argument"] or ""
    if function != "per":
        return Factor(function, name + argument)  # the comma is part of the name
    period = parse_number(argument.strip().removeprefix(","))
    if period is None or not 0 < period < math.inf:
        raise ValueError(f"per({name}) needs a period above 0, as in per({name}, 7).")
    return Factor(function, name, period)


def _format_factor(factor: Factor) -> str:
    name = str(factor.column)
    if not re.fullmatch(r"[\w.]+", name):
        name = f"`{name.replace('`', '``')}`"
    period = "" if factor.period is None else f", {factor.period:.15g}"
    return f"{factor.function}({name}{period})"
