"""Reference-based imputation: after an event, a subject has another group's population terms.

The terms are replaced on the latent scale, so the method applies to every kind of column.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from hlvae_jax import core
from hlvae_jax.core.backend.devices import use_local_device
from hlvae_jax.core.copula.predictive.reference import ReferenceTerms
from hlvae_jax.table.imputation.model_predictions import ModelPredictions
from hlvae_jax.table.imputation.task import ImputationTask
from hlvae_jax.table.results.events import Strategy
from hlvae_jax.table.results.groups import Groups
from hlvae_jax.table.rules.fitting.resolve import mask_redundant_cells


def build_reference_predictions(
    task: ImputationTask,
    reference: Mapping[Any, Any],
    post_event_mask: np.ndarray,
    strategies: np.ndarray,
) -> ModelPredictions:
    """Return the main model, with the `reference` group's covariates where a strategy uses them.

    `post_event_mask` and `strategies` are the result of `find_post_event_rows`.
    """
    data = task.main.data
    if not task.main.model.supports_reference_draws:
        raise ValueError(
            "reference needs the copula model. Fit an HLVAE with its default inference."
        )
    if not isinstance(reference, Mapping) or not reference:
        raise ValueError('Name the reference group, as in reference={"arm": "placebo"}.')
    assignments = []
    for name, label in reference.items():
        groups = Groups.from_covariate(task.schema, name, data.covariates)
        assignments.append((groups, groups.find_index(label)))

    post_event_mask = post_event_mask & (strategies != Strategy.MISSING_AT_RANDOM)
    state = _refit_before_events(task, post_event_mask)
    affected_mask = np.isin(data.subject, data.subject[post_event_mask])
    copy_mask = strategies == Strategy.COPY_REFERENCE
    reassigned_mask = post_event_mask | (affected_mask & copy_mask)
    # Copy reference has one group's mean and covariance in all rows, as the reference group has.
    memberships = [groups.is_member(data.covariates, index) for groups, index in assignments]
    redraw_mask = post_event_mask & ~copy_mask & ~np.all(memberships, axis=0)
    # Copy increments keeps the difference between the groups at the last row before the event.
    last_indices = np.maximum.accumulate(np.where(post_event_mask, 0, np.arange(len(data))))
    has_history = ~post_event_mask[last_indices] & (data.subject[last_indices] == data.subject)
    offset_mask = redraw_mask & (strategies == Strategy.COPY_INCREMENTS) & has_history

    def assign_reference(covariates: np.ndarray) -> np.ndarray:
        for groups, index in assignments:
            covariates = groups.assign_rows(covariates, index)
        return covariates

    def build_terms(covariates: np.ndarray) -> ReferenceTerms:
        reference_covariates = assign_reference(covariates)
        last_reference = reference_covariates[last_indices]
        last_actual = np.where(offset_mask[:, None], covariates[last_indices], last_reference)
        offset_covariates = np.stack([last_actual, last_reference], axis=1)
        return ReferenceTerms(reference_covariates, redraw_mask, offset_covariates)

    reference_covariates = assign_reference(data.covariates)
    covariates = np.where(reassigned_mask[:, None], reference_covariates, data.covariates)
    return replace(
        task.main,
        state=state,
        data=replace(data, covariates=covariates),
        reference_terms_fn=build_terms if redraw_mask.any() else None,
    )


def _refit_before_events(task: ImputationTask, post_event_mask: np.ndarray) -> core.TrainState:
    """Return a state fitted without post-event outcomes, which would bias their own arm's mean."""
    data = task.main.data
    state = task.main.state
    if np.isnan(data.values[post_event_mask]).all():
        return state
    pre_event_data = replace(data, values=np.where(post_event_mask[:, None], np.nan, data.values))
    training_data = mask_redundant_cells(task.schema, pre_event_data)
    with use_local_device():
        refitted = core.fit_joint(jax.random.key(0), task.main.model, training_data)
    return core.TrainState(state.params | refitted.params, state.buffers | refitted.buffers, ())
