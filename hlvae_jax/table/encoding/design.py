"""The construction of a core model, with its likelihood and its prior, from a schema."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods, networks
from hlvae_jax.core.data import history
from hlvae_jax.table.encoding.custom import Custom, build_custom_head, replace_networks
from hlvae_jax.table.schema import formula
from hlvae_jax.table.schema.formula import KERNEL_FUNCTIONS, Terms
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

INFERENCE_METHODS = ("structured", "minibatch", "exact")

_NUMERIC_HEADS: dict[str, Callable[[list[int]], likelihoods.Head]] = {
    "gaussian": partial(likelihoods.Gaussian, variance="network"),
    "student_t": partial(likelihoods.StudentT, variance="network"),
    "lognormal": partial(likelihoods.LogNormal, variance="network"),
    "gamma": likelihoods.Gamma,
    "beta": likelihoods.Beta,
    "poisson": likelihoods.Poisson,
    "negative_binomial": likelihoods.NegativeBinomial,
}

# A head pads its columns to their largest level count. These bucket limits bound that padding.
_ORDINAL_BUCKET_LIMITS = (16,)
_CATEGORICAL_BUCKET_LIMITS = (2, 4, 16, 64)

_PAPER_LATENT_COUNT = 8  # for its clinical data (Table 6)
_NATURAL_GRADIENT_STEP = 0.05

_LOG2_TIME_SCALE_BOUNDS = (-14, 4)
# Initial length scales of the subject terms, as multiples of the time scale. Rough terms start
# short and smooth ones long, so that they model different frequencies. With a random walk in the
# prior, the rough term starts shorter still, or it would be confounded with the walk.
_SMOOTH_LENGTHSCALE = 3
_ROUGH_LENGTHSCALE = 1
_ROUGH_LENGTHSCALE_WITH_WALK = 1 / 16


def build_model(
    schema: Schema, inference: str, custom: Custom, time_scale: float = 1.0
) -> core.Model:
    """Return the VAE for `schema`. `time_scale` initializes the subject terms' length scales."""
    model_likelihood = build_likelihood(schema, custom)
    prior = _build_prior(schema, inference, custom, time_scale)
    if inference == "structured":
        return replace_networks(core.RECIPE.model(model_likelihood, prior), custom)
    encoder = networks.MLPEncoder(_PAPER_LATENT_COUNT)
    decoder = networks.MLPDecoder(model_likelihood.n_columns)
    is_exact = inference == "exact"
    method = core.Exact() if is_exact else core.Minibatch(natural_step=_NATURAL_GRADIENT_STEP)
    return replace_networks(core.Model(model_likelihood, prior, encoder, decoder, method), custom)


def estimate_time_scale(data: core.Dataset) -> float:
    """Return the geometric mean of the typical time step and the median follow-up duration.

    `data` must be sorted. The result is rounded to a power of 2, so that similar tables reuse the
    same compiled code.
    """
    time = data.covariates[:, 0]
    is_same_subject = np.diff(data.subject) == 0
    time_steps = np.where(is_same_subject, np.diff(time), 0)
    durations = np.bincount(data.subject[1:], time_steps)
    median_duration = np.median(durations[durations > 0]) if durations.any() else 1.0
    exponent = np.log2(history.estimate_time_step(data.subject, time) * median_duration) / 2
    return float(2 ** np.round(exponent).clip(*_LOG2_TIME_SCALE_BOUNDS))


def build_likelihood(schema: Schema, custom: Custom) -> core.Likelihood:
    """Return the likelihood of the modeled outcomes.

    Columns have the same head if their distribution, point masses and level count bucket are equal.
    """
    outcomes = schema.modelled
    heads = []
    column_groups = defaultdict(list)
    for column_index, outcome in enumerate(outcomes):
        if outcome.likelihood == "custom":
            heads.append(build_custom_head(outcome, column_index, custom))
        else:
            group_key = outcome.likelihood, tuple(outcome.atoms), _compute_bucket_index(outcome)
            column_groups[group_key].append(column_index)
    for (likelihood_name, atoms, _), column_indices in column_groups.items():
        head = _build_head(likelihood_name, column_indices, outcomes)
        if atoms:
            shift = 1.0 if isinstance(head, likelihoods.NegativeBinomial) else 0.0
            head = likelihoods.Hurdle(head, atoms, shift)
        heads.append(head)
    return core.Likelihood(heads)


def partition_terms(schema: Schema, inference: str = "structured") -> tuple[Terms, Terms]:
    """Return the population terms and the subject terms of the formula, in the prior's order."""

    def is_subject_term(term: list[formula.Factor]) -> bool:
        if schema.subject is None and inference == "structured":
            # A single series is one subject, whose Markov terms need no basis functions.
            kernel_class = KERNEL_FUNCTIONS.get(term[0].function, [object])[0]
            is_markov = issubclass(kernel_class, kernels.Matern)
            return len(term) == 1 and is_markov and term[0].column == schema.time.name
        return any(factor.column == schema.subject for factor in term)

    population_terms = [term for term in schema.terms if not is_subject_term(term)]
    subject_terms = [term for term in schema.terms if is_subject_term(term)]
    return population_terms, subject_terms


def _compute_bucket_index(outcome: Outcome) -> int:
    limits = _ORDINAL_BUCKET_LIMITS if outcome.kind == "ordinal" else _CATEGORICAL_BUCKET_LIMITS
    return int(np.searchsorted(limits, len(outcome.levels or ())))


def _build_head(
    likelihood_name: str, column_indices: list[int], outcomes: list[Outcome]
) -> likelihoods.Head:
    """Return the head of the `outcomes` at `column_indices`, without any hurdle."""
    if likelihood_name in ("categorical", "ordinal"):
        is_ordinal = likelihood_name == "ordinal"
        head_class = likelihoods.Ordinal if is_ordinal else likelihoods.Categorical
        level_counts = [len(outcomes[index].levels or ()) for index in column_indices]
        return head_class(column_indices, level_counts)
    if likelihood_name == "beta_binomial":
        trial_counts = [int(np.ptp(outcomes[index].bounds)) for index in column_indices]
        return likelihoods.BetaBinomial(column_indices, trial_counts)
    return _NUMERIC_HEADS[likelihood_name.removeprefix("hurdle_")](column_indices)


def _build_prior(schema: Schema, inference: str, custom: Custom, time_scale: float) -> core.Prior:
    covariate_indices = {
        (covariate.name, covariate.role): index for index, covariate in enumerate(schema.covariates)
    }
    has_random_walk = any(factor.function == "walk" for term in schema.terms for factor in term)

    def build_factor(factor: formula.Factor, *, is_subject_term: bool) -> kernels.Factor:
        function_name, column_name, period = factor
        if function_name not in KERNEL_FUNCTIONS:
            return custom.kernels[function_name](covariate_indices[column_name, "number"])
        kernel_class, role = KERNEL_FUNCTIONS[function_name]
        index = covariate_indices[column_name, role]
        covariate = schema.covariates[index]
        if period:
            return kernels.Periodic(index, period=period * covariate.encoded_time_unit)
        if is_subject_term and kernel_class is not kernels.Walk:
            return _with_time_scale(
                kernel_class(index), time_scale, has_random_walk=has_random_walk
            )
        # The paper's inference methods retain the paper's categorical kernel.
        if role == "label" and inference == "structured":
            return kernels.ZeroSum(index, len(covariate.levels or ()))
        return kernel_class(index)

    def build_kernel(terms: Terms, *, is_subject_term: bool) -> kernels.Kernel:
        products = []
        for term in terms:
            factors = [
                build_factor(factor, is_subject_term=is_subject_term)
                for factor in term
                if factor.column != schema.subject
            ]
            products.append(tuple(factors))
        return kernels.Sum(tuple(products))

    population_terms, subject_terms = partition_terms(schema, inference)
    return core.Prior(
        build_kernel(population_terms, is_subject_term=False),
        build_kernel(subject_terms, is_subject_term=True),
    )


def _with_time_scale(
    factor: kernels.Factor, time_scale: float, *, has_random_walk: bool
) -> kernels.Factor:
    """Return `factor` with its initial length scale, if it is a stationary kernel of time."""
    if not isinstance(factor, kernels.Stationary) or factor.column != 0:
        return factor
    if not isinstance(factor, kernels.Exponential):
        return replace(factor, lengthscale=time_scale * _SMOOTH_LENGTHSCALE)
    multiplier = _ROUGH_LENGTHSCALE_WITH_WALK if has_random_walk else _ROUGH_LENGTHSCALE
    return replace(factor, lengthscale=time_scale * multiplier)
