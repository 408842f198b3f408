"""An auxiliary model for covariates whose first missing values come after `fit`.

The training rows are not available then, so it is fitted to simulated subjects: their
covariates from the schema's `covariate_distribution`, and their outcomes from the main model.
"""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from hlvae_jax import core
from hlvae_jax.table.encoding import auxiliary
from hlvae_jax.table.encoding.panel import Panel, convert_covariate
from hlvae_jax.table.rules.kinds.base import RuleColumns
from hlvae_jax.table.schema.inference.outcomes import restore_likelihood
from hlvae_jax.table.schema.schema import Schema

_SUBJECT_COUNT, _VISIT_COUNT = 500, 8
_PARAMETER_DRAWS = 8  # each simulates a subset of the subjects


def fit_simulated_auxiliary(
    key: PRNGKeyArray,
    schema: Schema,
    model: core.Joint,
    state: core.TrainState,
    names: Collection[Any],
    max_steps: int,
) -> tuple[Schema, core.TrainState]:
    """Return `schema` and `state` with an auxiliary model that draws the covariates `names` too."""
    simulation_key, fit_key = jax.random.split(key)
    panel = _simulate_panel(simulation_key, schema, model, state)
    assert panel.rule_cells is not None
    imputed_covariates = [
        restore_likelihood(covariate, panel.rule_cells.values[covariate.name])
        if covariate.name in names
        else covariate
        for covariate in schema.imputed_covariates
    ]
    schema = replace(schema, imputed_covariates=imputed_covariates)
    if not schema.sampled_covariates:  # all these covariates are constant
        return schema, state
    covariate_rules = [
        rule for rule in schema.rules if set(rule.columns) <= panel.rule_cells.values.keys()
    ]
    covariate_schema = replace(schema, rules=covariate_rules)
    auxiliary_state = auxiliary.fit(
        fit_key, covariate_schema, model.prior, panel, most_steps=max_steps
    )
    return schema, auxiliary.attach_state(state, auxiliary_state)


def _simulate_panel(
    key: PRNGKeyArray, schema: Schema, model: core.Joint, state: core.TrainState
) -> Panel:
    """Return a complete panel of subjects that are drawn from `schema.reference` and `model`."""
    assert schema.covariate_distribution is not None
    subject_count, visit_count = _SUBJECT_COUNT, _VISIT_COUNT
    if schema.subject is None:  # the table is a single series
        subject_count, visit_count = 1, _SUBJECT_COUNT * _VISIT_COUNT
    covariates = schema.covariate_distribution.sample_subjects(subject_count, visit_count)
    subject = np.arange(subject_count, dtype=np.int32).repeat(visit_count)
    # This sorts the rows by subject and time, and keeps one row for each pair.
    _, rows = np.unique(np.c_[subject, covariates[:, 0]], axis=0, return_index=True)
    values = np.full((len(rows), len(schema.modelled)), np.nan, np.float32)
    data = core.Dataset(covariates[rows], values, subject[rows])
    # `core.samples` would refuse an unconverged state, but point predictions need this panel too.
    posterior = model.condition(state, data, check=False)
    draws = np.stack(list(islice(posterior.samples(key), _PARAMETER_DRAWS)))
    data = replace(data, values=draws[data.subject % _PARAMETER_DRAWS, np.arange(len(data))])

    domains = dict(schema.domains)
    covariate_values = {
        covariate.name: convert_covariate(schema, covariate, data.covariates[:, index])
        for index, covariate in reversed(list(enumerate(schema.covariates)))
        if covariate.name in domains
    }
    covariate_values = {
        name: domains[name].round_values(values) for name, values in covariate_values.items()
    }
    observed_cells = RuleColumns(
        data.subject, data.covariates[:, 0], np.ones(len(data), bool), covariate_values, domains
    )
    return Panel(data, np.arange(len(data)), 0, [], observed_cells)
