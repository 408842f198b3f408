"""The auxiliary model: a copula model of the covariates that have missing values.

It conditions on the other covariates and on features of the subject's outcomes. A draw samples the
covariates from it, and then the outcomes from the main model, conditional on those covariates.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hlvae_jax import core
from hlvae_jax.core import kernels
from hlvae_jax.core.backend.devices import use_local_device
from hlvae_jax.core.copula import subject_features
from hlvae_jax.table.encoding import design
from hlvae_jax.table.encoding.custom import Custom
from hlvae_jax.table.encoding.panel import Panel, encode_covariate
from hlvae_jax.table.encoding.rows import encode_times
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.errors import InputError, InputWarning
from hlvae_jax.table.rules import enforce
from hlvae_jax.table.rules.kinds.constant import Constant
from hlvae_jax.table.rules.kinds.identity import Identity
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.covariate import Covariate, find_varying_subjects
from hlvae_jax.table.schema.inference import longitudinal
from hlvae_jax.table.schema.inference.outcomes import infer_outcome
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.schema.subjects import encode_subjects


def with_imputed_covariates(
    schema: Schema, table: Table, declared_kinds: Mapping[Any, Any]
) -> Schema:
    """Return `schema` with an `Outcome` for each covariate that can be imputed.

    The time, dates and durations are never imputed.
    """
    subject = encode_subjects(schema.id_columns, table)
    time = encode_times(schema, table)
    outcomes: dict[Any, Outcome | None] = {schema.time.name: None}
    for covariate in schema.covariates:
        if covariate.name not in outcomes and covariate.unit == "number":
            kind = declared_kinds.get(covariate.name)
            outcomes[covariate.name] = _infer_as_outcome(covariate, table, kind, (subject, time))
    return replace(schema, imputed_covariates=[outcome for outcome in outcomes.values() if outcome])


def with_sampled_covariates(schema: Schema, panel: Panel, *, is_copula: bool) -> Schema:
    """Return `schema` with a likelihood only for the covariates that must be sampled.

    Only the copula model (`is_copula`) samples covariates. The others get the likelihood "rule".
    """
    sampled_names = _find_sampled_names(schema, panel) if is_copula else set()
    imputed_covariates = [
        column if column.name in sampled_names else replace(column, likelihood="rule")
        for column in schema.imputed_covariates
    ]
    schema = replace(schema, imputed_covariates=imputed_covariates)
    if not sampled_names:
        return schema
    auxiliary_schema = replace(schema, outcomes=schema.sampled_covariates)
    auxiliary_schema = longitudinal.fit_outcome_transforms(
        auxiliary_schema, _build_dataset(schema, panel), {}
    )
    transformed = [
        auxiliary_schema.get(column.name, column) for column in schema.imputed_covariates
    ]
    return replace(schema, imputed_covariates=transformed)


def compute_missing_mask(panel: Panel, name: Any) -> np.ndarray:
    """Return a mask of the sorted rows in which the covariate `name` must still be imputed."""
    assert panel.rule_cells is not None
    skipped_mask = panel.rule_cells.skipped_masks.get(name, np.False_)
    return np.isnan(panel.rule_cells.values[name]) & ~skipped_mask


def fit(
    key: Any, schema: Schema, prior: core.Prior, panel: Panel, **options: Any
) -> core.TrainState:
    """Fit the auxiliary model, and return its state with the outcome scores among its buffers.

    `prior` is that of the main model, and `options` are those of `core.fit_joint`.
    """
    categorical_level_counts = [
        len(outcome.levels or ()) if outcome.kind == "categorical" else 0
        for outcome in schema.modelled
    ]
    scores = subject_features.select_scores(
        _build_feature_dataset(schema, panel),
        categorical_level_counts,
        _build_dataset(schema, panel).values,
    )
    model, data = build_model(schema, prior, panel, scores)
    with use_local_device():
        state = core.fit_joint(key, model, data, **options)
    return state._replace(buffers=state.buffers | {"digest": scores})


def attach_state(state: core.TrainState, auxiliary_state: core.TrainState) -> core.TrainState:
    """Return the main model's `state` with `auxiliary_state` nested in it."""
    params = state.params | {"auxiliary": auxiliary_state.params}
    buffers = state.buffers | {"auxiliary": auxiliary_state.buffers}
    return core.TrainState(params, buffers, ())


def build_model(
    schema: Schema, prior: core.Prior, panel: Panel, scores: list[subject_features.OutcomeScore]
) -> tuple[core.Joint, core.Dataset]:
    """Return the auxiliary model and its data.

    Its prior has the terms of `prior` that read no sampled covariate, and a linear term for each
    subject feature of `scores`. The features are appended to the covariates.
    """
    data = _build_dataset(schema, panel)
    features = subject_features.compute_features(scores, _build_feature_dataset(schema, panel))
    sampled_mask = _compute_sampled_mask(schema)

    def select_terms(kernel: kernels.Kernel) -> tuple[Any, ...]:
        return tuple(
            term for term in kernel.terms if not any(sampled_mask[factor.column] for factor in term)
        )

    feature_terms = tuple(
        (kernels.Linear(len(schema.covariates) + feature_index),)
        for feature_index in range(features.shape[1])
    )
    auxiliary_prior = replace(
        prior,
        population=kernels.Sum(select_terms(prior.population) + feature_terms),
        subject=kernels.Sum(select_terms(prior.subject)),
    )
    auxiliary_schema = replace(schema, outcomes=schema.sampled_covariates)
    likelihood = design.build_likelihood(auxiliary_schema, Custom())
    model = core.Joint(
        likelihood, auxiliary_prior, auxiliary_schema.box_cox_transforms, wide_priors=False
    )
    return model, replace(data, covariates=np.hstack([data.covariates, features]))


def insert_covariate_draw(
    schema: Schema, data: core.Dataset, row_indices: np.ndarray, draw: Mapping[Any, np.ndarray]
) -> core.Dataset:
    """Return `data` with its missing covariates in `row_indices` replaced by those of `draw`.

    `draw` holds, for each sampled covariate, a number or a level index for each of those rows.
    """
    covariates = data.covariates.copy()
    sampled_columns = {column.name: column for column in schema.sampled_covariates}
    for index, covariate in enumerate(schema.covariates):
        column = sampled_columns.get(covariate.name)
        if column is None:
            continue
        missing_mask = np.isnan(covariates[row_indices, index])
        covariates[row_indices[missing_mask], index] = encode_covariate(
            schema, covariate, draw[column.name][missing_mask], offset=column.first_level or 0
        )
    return replace(data, covariates=covariates)


def _find_sampled_names(schema: Schema, panel: Panel) -> set[Any]:
    """Return the covariates with missing values that no rule determines, now or in added visits."""
    rule_cells = panel.rule_cells
    if rule_cells is None:
        return set()
    time_indices = np.unique(rule_cells.time, return_inverse=True)[1]
    scheduled_row_count = len(schema.schedule or ()) * (rule_cells.subject.max() + 1)
    has_absent_visits = len(time_indices) < scheduled_row_count
    derived_names = {rule.column for rule in schema.rules if isinstance(rule, Constant | Identity)}
    sampled_names = set()
    for column in schema.imputed_covariates:
        name = column.name
        if not column.is_modeled or name not in rule_cells.values:
            continue
        # An added visit copies a covariate that is a function of time.
        is_missing_in_added_visits = (
            has_absent_visits
            and name not in derived_names
            and find_varying_subjects(rule_cells.values[name], time_indices).any()
        )
        if is_missing_in_added_visits or compute_missing_mask(panel, name).any():
            sampled_names.add(name)
    return sampled_names


def _compute_sampled_mask(schema: Schema) -> list[bool]:
    """Return for each covariate whether the auxiliary model samples it."""
    sampled_names = [column.name for column in schema.sampled_covariates]
    return [covariate.name in sampled_names for covariate in schema.covariates]


def _build_feature_dataset(schema: Schema, panel: Panel) -> core.Dataset:
    """Return the outcomes, with a design matrix of the unsampled covariates as the covariates."""
    covariates = np.where(_compute_sampled_mask(schema), np.nan, panel.data.covariates)
    design_matrix = longitudinal.build_design_matrix(schema, covariates, slice(None))
    return replace(panel.data, covariates=design_matrix[:, 1:])  # without time²


def _build_dataset(schema: Schema, panel: Panel) -> core.Dataset:
    """Return a dataset whose outcomes are the sampled covariates. As covariates, they are 0."""
    assert panel.rule_cells is not None
    constant_names = [rule.column for rule in enforce.select_rules(schema.rules, Constant)]
    encoded_columns = []
    for column in schema.sampled_covariates:
        # A time-varying covariate is observed even in a row that has no outcome.
        is_time_varying = column.name not in constant_names
        rule_cells = replace(
            panel.rule_cells, attended_mask=panel.rule_cells.attended_mask | is_time_varying
        )
        input_values = enforce.select_model_input(schema.rules, rule_cells, column.name)
        encoded_columns.append(column.encode_values(input_values - (column.first_level or 0)))
    covariates = np.where(_compute_sampled_mask(schema), np.float32(0), panel.data.covariates)
    values = np.column_stack(encoded_columns).astype(np.float32)
    return core.Dataset(covariates, values, panel.data.subject)


def _infer_as_outcome(
    covariate: Covariate, table: Table, kind: Any, visits: tuple[np.ndarray, np.ndarray]
) -> Outcome | None:
    """Describe `covariate` as an outcome, or return None if it cannot be one.

    `kind` is its declared kind or None, and `visits` holds each row's subject and time.
    """
    column = table.read_column(covariate.name).drop_missing_codes(covariate.missing)
    is_numeric = covariate.role == "number"
    if not is_numeric:
        kind_class = kinds.Ordinal if isinstance(kind, kinds.Ordinal) else kinds.Categorical
        kind = kind_class(covariate.levels)
    elif isinstance(kind, kinds.Categorical):  # but the formula reads it as numeric
        kind = None
    # The warnings about this column were issued when it was inferred as a covariate.
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        try:
            outcome = infer_outcome(column, kind, visits)
        except InputError:  # a covariate need not match its declared kind
            return None
    if outcome.levels and is_numeric and outcome.first_level is None:
        outcome = infer_outcome(column, kinds.Real(valid=covariate.valid), visits)
    if covariate.role == "flag" and len(outcome.levels or ()) != 2:
        return None
    return replace(outcome, missing=covariate.missing)
