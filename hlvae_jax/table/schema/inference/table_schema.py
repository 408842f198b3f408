"""Inference of a schema from an estimator's arguments and its training table."""

import warnings
from collections.abc import Sequence
from typing import Any

from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.column import format_list, to_label
from hlvae_jax.table.frames.errors import InputWarning
from hlvae_jax.table.schema import formula, kinds, subjects
from hlvae_jax.table.schema.covariate import Covariate, Role
from hlvae_jax.table.schema.inference import column_checks
from hlvae_jax.table.schema.inference.column_kinds import Visits
from hlvae_jax.table.schema.inference.covariates import infer_covariate, infer_role
from hlvae_jax.table.schema.inference.levels import reject_subject_identifier
from hlvae_jax.table.schema.inference.outcomes import infer_outcome
from hlvae_jax.table.schema.inference.reused_ids import reject_reused_ids
from hlvae_jax.table.schema.input_encoder import MAX_INPUTS
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import PASSTHROUGH, Schema

MAX_OUTCOMES = 5_000
MAX_COVARIATES = 100

_Declarations = dict[Any, kinds.Kind | None]


def infer_schema(
    table: Table,
    subject: Any,
    time: Any,
    covariates: Any,
    outcomes: Any,
    formula_text: str | None = None,
    *,
    is_additive: bool = True,
    kernels: Sequence[str] = (),
    unread: Sequence[Any] = (),
) -> Schema:
    """Return the schema of the training `table`.

    Parameters
    ----------
    subject, time, covariates, outcomes, formula_text
        The estimator's arguments.
    is_additive
        Whether the model has an additive prior. If not, it has no formula and reads all covariates.
    kernels
        The names of the custom kernel functions that the formula may use.
    unread
        Columns that are excluded from the outcomes if `outcomes` is None.
    """
    if not len(table):
        raise ValueError("The table has no rows. Pass one row per visit.")
    id_columns = subjects.parse_id_columns(subject)
    subject_indices = subjects.encode_subjects(id_columns, table)
    table.read_column(time).drop_missing_codes(()).require_complete("time")
    covariate_kinds = kinds.parse_declarations(covariates)
    time_kind = covariate_kinds.pop(time, None)
    subject_column = _select_subject_column(table, id_columns, time, covariate_kinds)
    _check_covariate_count(len(covariate_kinds), is_additive=is_additive)

    # A formula may read one column in several roles.
    covariates_by_role: dict[tuple[Any, Role], Covariate] = {}

    def add_covariate(name: Any, role: Role) -> Covariate:
        if (name, role) not in covariates_by_role:
            kind = covariate_kinds.get(name)
            covariates_by_role[name, role] = infer_covariate(
                table.read_column(name), kind, role, subject_indices, is_time=name == time
            )
        return covariates_by_role[name, role]

    time_covariate = add_covariate(time, "number")
    column_checks.reject_outlying_times(time_covariate, table.read_column(time), time_kind)
    has_user_formula = formula_text is not None
    if formula_text is None:
        level_counts = {}
        for name, kind in covariate_kinds.items():
            covariate = add_covariate(name, infer_role(table.read_column(name), kind))
            levels = covariate.levels
            level_counts[covariate.name] = None if levels is None else len(levels)
        if is_additive:
            terms = formula.build_default_terms(subject_column, time, level_counts)
            formula_text = formula.format_formula(terms)
    terms = (
        []
        if formula_text is None
        else formula.parse_formula(formula_text, table.column_names, kernels)
    )
    for term in terms:
        for function, name, _ in term:
            if name != subject_column:
                add_covariate(name, formula.get_role(function))
            elif function != "ca":
                raise ValueError(
                    f"The formula has {function}({name}). The subject takes only ca()."
                )
    for name in covariate_kinds:
        table.require_column(
            name
        )  # the formula may omit a covariate, but a misspelled name is an error
    inferred_covariates = list(covariates_by_role.values())

    input_names = [*id_columns, *covariate_kinds, *(name for name, _ in covariates_by_role)]
    outcome_kinds = _select_outcomes(table, outcomes, input_names, unread)
    visits = subject_indices, time_covariate.read_values(table.read_column(time))
    inferred_outcomes, passthrough = _infer_outcomes(table, outcome_kinds, visits)

    column_kinds = covariate_kinds | outcome_kinds
    undeclared_names = {name for name, kind in column_kinds.items() if kind is None}
    if has_user_formula:  # its functions say which covariates are categorical
        undeclared_names -= set(covariate_kinds)
    descriptions: list[Covariate | Outcome] = [*inferred_covariates, *inferred_outcomes]
    for description in descriptions:
        name = description.name
        if description.levels and not getattr(column_kinds.get(name), "levels", None):
            reject_subject_identifier(description, table.read_column(name), subject_indices)
        if description.levels and name in undeclared_names:
            column_checks.reject_ambiguous_padding(
                description, table.read_column(name), subject_indices
            )
    for covariate in inferred_covariates[1:]:
        column = table.read_column(covariate.name)
        kind = covariate_kinds.get(covariate.name)
        column_checks.check_covariate(
            covariate, column, kind, subject_indices, is_imputed=is_additive
        )
    if not any(outcome.is_modeled for outcome in inferred_outcomes):
        raise ValueError(
            f"There is nothing to model: none of the outcomes ({format_list(list(outcome_kinds))}) "
            "holds two different values that are not free text or record numbers. Name at least "
            "one that does, or declare its kind."
        )
    # By passing a list, the user confirms that its columns identify a subject.
    if id_columns and not isinstance(subject, list | tuple):
        reject_reused_ids(table, subject_column, time_covariate, inferred_outcomes)
    return Schema(
        None if subject_column is None else to_label(subject_column),
        formula_text,
        inferred_covariates,
        inferred_outcomes,
        within=[to_label(name) for name in id_columns if name != subject_column],
        kernels=list(kernels),
        passthrough=passthrough,
    )


def _select_subject_column(
    table: Table, id_columns: list[Any], time: Any, covariate_kinds: _Declarations
) -> Any:
    """Return the id column that stands for the subject in a formula, or None if there is none.

    It is the one with the most distinct values. The other `id_columns` may also be covariates.
    """

    def get_priority(name: Any) -> tuple[bool, int]:
        labels, _ = table.read_column(name).factorization
        return name not in covariate_kinds, len(labels)

    subject_column = max(id_columns, key=get_priority, default=None)
    if time in id_columns or subject_column in covariate_kinds:
        raise ValueError(
            f"Column {subject_column!r} is the subject. Do not name it as anything else."
        )
    return subject_column


def _check_covariate_count(covariate_count: int, *, is_additive: bool) -> None:
    limit = MAX_COVARIATES if is_additive else MAX_INPUTS
    if covariate_count <= limit:
        return
    remedy = "Leave some out."
    if is_additive:
        remedy = "Make some of them outcomes, which inform each other too."
    raise ValueError(
        f"There are {covariate_count:,} covariates, and the limit is {limit:,}. {remedy}"
    )


def _select_outcomes(
    table: Table, outcomes: Any, input_names: list[Any], excluded_names: Sequence[Any]
) -> _Declarations:
    """Return the declared `outcomes`, or by default all columns without another role."""
    if outcomes is None:
        outcomes = [
            name for name in table.column_names if name not in (*input_names, *excluded_names)
        ]
    outcome_kinds = kinds.parse_declarations(outcomes)
    for name in outcome_kinds:
        if name in input_names:
            raise ValueError(
                f"Column {name!r} is an outcome, but also the subject, the time or a covariate. "
                "Give it one role."
            )
    for name in [*input_names, *outcome_kinds]:
        if name is not None and to_label(name) != name:
            raise ValueError(f"The column name {name!r} is neither text nor a number. Rename it.")
    if len(outcome_kinds) > MAX_OUTCOMES:
        raise ValueError(
            f"There are {len(outcome_kinds):,} outcomes; choose at most {MAX_OUTCOMES:,}."
        )
    return outcome_kinds


def _infer_outcomes(
    table: Table, outcome_kinds: _Declarations, visits: Visits
) -> tuple[list[Outcome], list[tuple[Any, str]]]:
    """Return the outcomes, and the name and content type of each passthrough column."""
    subject_indices, _ = visits
    outcomes, passthrough = [], []
    for name, kind in outcome_kinds.items():
        column = table.read_column(name)
        content_type = column_checks.classify_passthrough(column, kind, subject_indices)
        if content_type is None:
            outcomes.append(infer_outcome(column, kind, visits))
            continue
        passthrough.append((name, content_type))
        reason, remedy = PASSTHROUGH[content_type]
        problem = f"Column {name!r} is returned as it is ({content_type}: {reason})."
        warnings.warn(InputWarning(problem, remedy, column=name), stacklevel=2)
    return outcomes, passthrough
