"""User-defined heads, kernels and networks in `HLVAE`. They are code, and so are never saved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from hlvae_jax import core
from hlvae_jax.core import kernels, likelihoods, networks
from hlvae_jax.core.predictive.additive_model import AdditiveModel
from hlvae_jax.core.vae.networks import flax_adapter
from hlvae_jax.table.schema.formula import KERNEL_FUNCTIONS
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

# The inputs of a fingerprint. Nearly every head supports some of them.
_PROBE_VALUES = np.array([0, 0.25, 1, 2], np.float32)
_RELATIVE_TOLERANCE = 0.03  # networks compute in bfloat16 on an accelerator
_ABSOLUTE_TOLERANCE = 0.003


@dataclass(frozen=True, eq=False)
class Custom:
    """User-defined components for `HLVAE(custom=...)`. Pass them to `load` too.

    With a custom head or network, every prediction and draw comes from the VAE, because the copula
    model has neither. Do not pool such draws. A custom kernel applies to all the models.

    Parameters
    ----------
    heads
        For some outcomes, a function from a list of column indices to a `core.likelihoods.Head`.
        Its values depend on the outcome's kind, so declare that. Counts and scores start from 0 at
        their lowest possible value. Real numbers are standardised, positive ones are divided by a
        typical value, and bounded ones lie from 0 to 1. Levels are 0, 1, and so on, and need a
        subclass of `core.likelihoods.Discrete`.
    kernels
        For lower-case names, a function from a covariate's index to a `core.kernels.Factor`. A
        formula can use them on any numeric column, which is standardised.
    encoder, decoder
        A Flax module with the shapes that `core.networks` describes, or a function from the
        `core.Likelihood` to one. An encoder alone gets a `core.networks.MLPDecoder`.

    Examples
    --------
    >>> custom = hl.Custom(heads={"errors_1": hl.core.likelihoods.Poisson})
    >>> unfitted = hl.HLVAE("id", "year", outcomes=["errors_1", "lab_1"], custom=custom)
    >>> unfitted.to_core(frame).schema["errors_1"].likelihood
    'custom'
    """

    heads: Mapping[Any, Callable[[list[int]], likelihoods.Head]] = field(default_factory=dict)
    kernels: Mapping[str, Callable[[int], kernels.Factor]] = field(default_factory=dict)
    encoder: Any = None
    decoder: Any = None

    def __post_init__(self) -> None:
        for name in self.kernels:
            if name in KERNEL_FUNCTIONS or not (name.isidentifier() and name.islower()):
                raise ValueError(f"A kernel cannot be called {name!r}. Use a new, lower-case word.")

    @property
    def needs_vae(self) -> bool:
        """Whether there is a head or a network, which the copula model would ignore."""
        return bool(self.heads) or self.encoder is not None or self.decoder is not None


def list_component_names(custom: Custom) -> list[str]:
    """Return the sorted names of the components of `custom`, for messages and for saved files."""
    component_names = [f"the head of {outcome!r}" for outcome in custom.heads]
    component_names += [f"{kernel}()" for kernel in custom.kernels]
    component_names += [f"the {name}" for name in ("encoder", "decoder") if getattr(custom, name)]
    return sorted(component_names)


def assign_custom_heads(schema: Schema, custom: Custom) -> Schema:
    """Return `schema`, with the likelihood "custom" and the units that `Custom.heads` documents."""
    custom_outcomes = {}
    for name in custom.heads:
        outcome = schema.get_modeled_outcome(name)
        if outcome.likelihood == "gaussian" and outcome.kind != "real":
            lower_bound = outcome.low or 0.0
            scale = 1.0 if outcome.is_integer else outcome.shift - lower_bound
            outcome = replace(outcome, shift=lower_bound, scale=scale)
        custom_outcomes[outcome.name] = replace(outcome, likelihood="custom")
    outcomes = [custom_outcomes.get(outcome.name, outcome) for outcome in schema.outcomes]
    return replace(schema, outcomes=outcomes)


def build_custom_head(outcome: Outcome, column_index: int, custom: Custom) -> likelihoods.Head:
    """Return the custom head of `outcome`, and check that it has the outcome's level count."""
    head = custom.heads[outcome.name]([column_index])
    level_count = len(outcome.levels or ())
    head_level_count = head.max_levels if isinstance(head, likelihoods.Discrete) else 0
    if level_count != head_level_count:
        raise ValueError(
            f"The {outcome.kind} column {outcome.name!r} has {level_count or 'no'} levels, but its "
            f"head has {head_level_count or 'none'}. Levels need a likelihoods.Discrete with their "
            "count. For any other head, declare a numeric kind, such as 'count'."
        )
    return head


def replace_networks(model: core.Model, custom: Custom) -> core.Model:
    """Return `model`, with the encoder and the decoder of `custom` where it has them."""

    def build_network(network_or_factory: Any) -> Any:
        if flax_adapter.is_network(network_or_factory):
            return network_or_factory
        return network_or_factory(model.likelihood)

    if custom.encoder is not None:
        default_decoder = networks.MLPDecoder(model.likelihood.n_columns)
        model = replace(model, encoder=build_network(custom.encoder), decoder=default_decoder)
    if custom.decoder is not None:
        model = replace(model, decoder=build_network(custom.decoder))
    return model


def compute_fingerprint(model: AdditiveModel, state: core.TrainState) -> list[float]:
    """Return the outputs of a fitted model at a few fixed inputs, which identify its code."""
    values: Any = np.tile(_PROBE_VALUES[:, None], model.likelihood.n_columns)
    factors = (model.prior.population + model.prior.subject).factors
    covariate_count = 1 + max((factor.column for factor in factors), default=0)

    @jax.jit
    def compute_prior_covariance() -> Any:
        initial_params = jax.tree.map(lambda leaf: leaf[0], model.prior.init(1))
        covariates = values[:, :1].repeat(covariate_count, 1)
        subject = 0 * values[:, 0]
        return model.prior.compute_covariance(initial_params, covariates, subject)

    outputs = [compute_prior_covariance(), *model.compute_fingerprint(state, values)]
    return np.nan_to_num(np.concatenate(outputs, axis=None)).tolist()


def check_fingerprint(expected: list[float], model: AdditiveModel, state: core.TrainState) -> None:
    """Raise unless the fingerprint of `model` is close to the saved one, `expected`."""
    try:
        actual = compute_fingerprint(model, state)
        np.testing.assert_allclose(actual, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)
    except Exception as error:  # different user code can raise any exception
        raise ValueError(
            "The outputs of the components in `custom` differ from those at training. "
            "Pass the components that were used in `fit`, or fit the model again."
        ) from error
