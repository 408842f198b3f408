"""Inference of an `Outcome` from its declaration and its training values."""

import warnings
from dataclasses import replace

import numpy as np

from hlvae_jax.table.frames.column import Column, to_label
from hlvae_jax.table.frames.errors import InputWarning, Remedy
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.inference import column_kinds
from hlvae_jax.table.schema.inference.covariates import with_scaling
from hlvae_jax.table.schema.inference.levels import infer_levels
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.screening.missing_codes import check_missing_codes, check_scale_codes


def infer_outcome(
    column: Column, kind: kinds.Kind | None, visits: column_kinds.Visits | None = None
) -> Outcome:
    """Return the description of the training `column`, given its declared `kind`, if any.

    `visits` holds each row's subject and time. Without it, no point mass at a bound is inferred.
    """
    missing_codes = list(map(to_label, kind.missing)) if kind else []
    column = column.drop_missing_codes(missing_codes)
    if not len(column.row_indices):
        problem = f"Column {column.name!r} has no observed values, so it stays missing."
        warnings.warn(
            InputWarning(problem, Remedy.EXCLUDE_COLUMN, column=column.name), stacklevel=2
        )
        kind_name = kind.name if kind else "real"
        return Outcome(column.name, kind_name, "none", "no observed values", missing=missing_codes)
    if column.is_temporal and (column.values.dtype != object or kind is None):
        raise column.build_error(0, "but an outcome cannot be a date", Remedy.CONVERT)

    is_inferred = kind is None
    if kind is None:
        kind, reason, lower_bound = column_kinds.infer_kind(column, visits)
    else:
        reason, lower_bound = "declared", 0
    outcome = Outcome(
        column.name,
        kind.name,
        likelihood=kind.name,
        reason=reason,
        is_kind_inferred=is_inferred,
        missing=missing_codes,
        valid=list(map(float, kind.valid)),
    )
    subject = visits[0] if visits else np.zeros(len(column), int)
    if isinstance(kind, kinds.Categorical):
        outcome = _add_levels(outcome, kind, column, subject)
    else:
        outcome = _add_bounds(outcome, kind, column, subject, lower_bound)

    # Sorting makes the floating-point sums independent of the row order.
    values = np.sort(outcome.read_values(column)[column.row_indices])
    if values[0] == values[-1]:
        reason = f"{reason}; one value"
        return replace(outcome, likelihood="constant", constant=float(values[0]), reason=reason)
    return outcome if outcome.levels else _add_likelihood(outcome, kind, values)


def restore_likelihood(covariate: Outcome, values: np.ndarray) -> Outcome:
    """Return an imputed `covariate` with the likelihood that `infer_outcome` gives `values`."""
    values = np.sort(values[~np.isnan(values)])
    if covariate.constant is not None:
        return replace(covariate, likelihood="constant")
    if covariate.levels is not None:
        return replace(covariate, likelihood=covariate.kind)
    if values[0] == values[-1]:
        return replace(covariate, likelihood="constant", constant=float(values[0]))
    kind_class = kinds.KINDS[covariate.kind]
    kind = kind_class(*covariate.bounds) if issubclass(kind_class, kinds.Bounded) else kind_class()
    return _add_likelihood(covariate, kind, values)


def _add_levels(
    outcome: Outcome, kind: kinds.Categorical, column: Column, subject: np.ndarray
) -> Outcome:
    """Return `outcome` with its levels. A numeric rating scale is screened for codes."""
    levels = infer_levels(column, kind, include_unused=True)
    outcome = replace(outcome, levels=levels)
    if kind.name != "ordinal" or kind.levels is not None or None in map(parse_number, levels):
        return outcome
    numbers = column.to_numbers()
    check_missing_codes(column, numbers, outcome.valid)
    check_scale_codes(column, numbers, subject, outcome.valid)
    if outcome.is_kind_inferred and not column.is_ordered:
        return replace(outcome, observed_range=[float(numbers.min()), float(numbers.max())])
    return outcome


def _add_bounds(
    outcome: Outcome, kind: kinds.Kind, column: Column, subject: np.ndarray, lower_bound: float
) -> Outcome:
    """Return `outcome` with the bounds of `kind`. A nonzero `lower_bound` replaces the first."""
    low, high = (float(bound) if np.isfinite(bound) else None for bound in kind.bounds)
    outcome = replace(outcome, low=lower_bound or low, high=high)
    uncensored_column, _ = column.split_censoring()
    numbers = uncensored_column.to_numbers()
    if outcome.is_kind_inferred or not isinstance(
        kind, kinds.Bounded
    ):  # declared bounds define validity
        check_scale_codes(column, numbers, subject, outcome.valid)
    if outcome.is_integer:
        return outcome
    # The overflow check of `Outcome.parse_column` needs a provisional scale.
    return replace(outcome, scale=float(abs(numbers).max()) or 1.0)


def _add_likelihood(outcome: Outcome, kind: kinds.Kind, sorted_values: np.ndarray) -> Outcome:
    """Return a numeric `outcome` with its likelihood, point masses, shift and scale."""
    shift = outcome.low or 0.0
    scale = 1.0
    point_masses: list[float] = []
    if kind.likelihood:
        likelihood, reason = kind.likelihood, ""
    else:
        likelihood, reason = column_kinds.infer_likelihood(kind, sorted_values - shift)

    if likelihood in ("gaussian", "student_t"):
        shift = sorted_values.mean()
        scale = sorted_values.std()
    elif likelihood == "beta":
        low, high = kind.bounds
        shift = low
        scale = high - low
        point_masses = [mass for mass, bound in ((0.0, low), (1.0, high)) if bound in sorted_values]
    elif likelihood in ("gamma", "lognormal"):
        positive_values = sorted_values[sorted_values > shift] - shift
        scale = np.exp(np.log(positive_values).mean())
        point_masses = [0.0] if sorted_values[0] == shift else []
    elif outcome.kind == "count" and 0 in map(parse_number, outcome.missing):
        # 0 is a missing-value code, so the count starts at 1.
        likelihood = likelihood.removeprefix("hurdle_")
        shift = 1.0
        outcome = replace(outcome, low=1.0)
    elif likelihood.startswith("hurdle_"):
        point_masses = [0.0]

    if point_masses and not likelihood.startswith("hurdle_"):
        likelihood = f"hurdle_{likelihood}"
        reason = "has values at a bound" if kind.name == "bounded" or shift else "has zeros"
    reason = "; ".join(filter(None, [outcome.reason, reason]))
    outcome = replace(outcome, likelihood=likelihood, reason=reason, atoms=point_masses)
    return with_scaling(outcome, shift, scale, sorted_values)
