"""An adapter from the scalar distributions of TensorFlow Probability to `Head`."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from hlvae_jax.core.likelihoods import scales
from hlvae_jax.core.likelihoods.base import (
    Head,
    HeadOutputs,
    OutcomeArray,
    import_tfp_distributions,
)
from hlvae_jax.core.likelihoods.support import Support

_EXAMPLE_OUTPUT = 0.3  # This is not 0, at which a term of the density may vanish.
_MEAN_SAMPLE_SIZE = 128  # Per draw of the latents, if the mean has no closed form.


@dataclass(frozen=True)
class TfpHead(Head):
    """y ~ distribution(h₁, …, h_W), for a scalar distribution of TFP's JAX substrate.

    Parameters
    ----------
    columns
        The indices of the outcome columns that the head models.
    distribution
        A function from W unconstrained arrays, which are initially 0, to a distribution. The first
        should set the location, and the support must not depend on any. Where the mean is not
        finite, the prediction is the mode.

    Examples
    --------
    >>> from tensorflow_probability.substrates.jax import distributions as tfd
    >>> head = likelihoods.TfpHead([0], lambda loc, log_b: tfd.Laplace(loc, jnp.exp(log_b)))
    >>> head.n_outputs
    2
    """

    distribution: Callable[..., Any]

    support: ClassVar[str] = "values at which its distribution has a density"

    def __post_init__(self) -> None:
        super().__post_init__()
        parameters = inspect.signature(self.distribution).parameters.values()
        is_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        if not self.n_outputs or is_variadic:
            raise TypeError("Name each output, as in lambda h: tfd.Poisson(log_rate=h).")

    @property
    def n_outputs(self) -> int:
        parameters = inspect.signature(self.distribution).parameters.values()
        return sum(parameter.default is parameter.empty for parameter in parameters)

    def supports(self, values: np.ndarray) -> np.ndarray:
        with jax.ensure_compile_time_eval():
            return _is_supported(self._build_example_distribution(), np.asarray(values, float))

    def get_support(self, index: int) -> Support:
        with jax.ensure_compile_time_eval():
            distribution = self._build_example_distribution()
            if isinstance(distribution, import_tfp_distributions().Categorical):
                return Support(unordered=distribution.logits_parameter().shape[-1])
            support = super().get_support(index)
            return (
                support if support.is_integer else support._replace(atoms=_find_atoms(distribution))
            )

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        outputs, _ = super().init(values)
        return outputs, scales.fit_scaler(np.ma.arcsinh(values))

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        return scales.standardize_values(params, jnp.arcsinh(values))[None]

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        return self.distribution(*outputs).log_prob(values.astype(outputs.dtype))

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        distribution = self.distribution(*outputs)
        try:
            mean = distribution.mean()
        except NotImplementedError:
            keys = jax.random.split(jax.random.key(0), _MEAN_SAMPLE_SIZE)
            return jax.vmap(self.sample, (0, None, None))(keys, params, outputs).mean(0)
        with suppress(NotImplementedError):
            mean = jnp.where(jnp.isfinite(mean), mean, distribution.mode())
        return mean.astype(outputs.dtype)

    def sample(self, key: PRNGKeyArray, params: PyTree, outputs: HeadOutputs) -> OutcomeArray:
        # Some samplers request float64, and work correctly when JAX gives them float32.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            return self.distribution(*outputs).sample(seed=key).astype(outputs.dtype)

    def _build_example_distribution(self) -> Any:
        return self.distribution(*jnp.full((self.n_outputs, 1), _EXAMPLE_OUTPUT))


def _is_supported(distribution: Any, values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are in the support of `distribution`.

    TFP does not expose supports, and `log_prob` may be finite outside one or underflow inside it.
    """
    distributions = import_tfp_distributions()
    if isinstance(distribution, distributions.Mixture):  # This includes `Inflated`.
        masks = [_is_supported(component, values) for component in distribution.components]
        return np.any(masks, axis=0)
    if isinstance(distribution, distributions.MixtureSameFamily):
        return _is_supported(distribution.components_distribution, values[..., None]).any(axis=-1)
    if type(distribution) is distributions.TransformedDistribution:
        preimage = distribution.bijector.inverse(jnp.asarray(values, float))
        return _is_supported(distribution.distribution, np.asarray(preimage))
    if isinstance(distribution, distributions.Deterministic):
        return np.asarray(distribution.mean() == values)

    has_density = np.isfinite(distribution.log_prob(jnp.asarray(values, float)))
    if isinstance(distribution, distributions.distribution.DiscreteDistributionMixin):
        low, high = _get_integer_bounds(distribution)
        return has_density & (values % 1 == 0) & (values >= low) & (values <= high)
    try:
        bijector = distribution.experimental_default_event_space_bijector()
    except NotImplementedError:
        return has_density
    # The bijector maps the real line onto the interior of the support, and may be decreasing.
    bounds = [np.asarray(bijector.forward(jnp.full(1, limit))) for limit in (-np.inf, np.inf)]
    is_interior = (values > np.minimum(*bounds)) & (values < np.maximum(*bounds))
    is_on_bound = (values == bounds[0]) | (values == bounds[1])
    return is_interior | (has_density & is_on_bound)


def _get_integer_bounds(distribution: Any) -> tuple[float, float]:
    """Return the bounds of the distributions whose `log_prob` is finite beyond them."""
    distributions = import_tfp_distributions()
    if isinstance(distribution, distributions.Bernoulli | distributions.ProbitBernoulli):
        return 0, 1
    if isinstance(distribution, distributions.Categorical):
        return 0, distribution.logits_parameter().shape[-1] - 1
    if isinstance(distribution, distributions.Geometric | distributions.NegativeBinomial):
        return 0, np.inf
    return -np.inf, np.inf


def _find_atoms(distribution: Any) -> tuple[float, ...]:
    """Return the sorted locations of the `Deterministic` components of `distribution`."""
    if isinstance(distribution, import_tfp_distributions().Mixture):
        atoms = {atom for component in distribution.components for atom in _find_atoms(component)}
        return tuple(sorted(atoms))
    if isinstance(distribution, import_tfp_distributions().Deterministic):
        return (distribution.mean().item(),)
    return ()
