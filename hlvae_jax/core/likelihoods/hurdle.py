"""A head with added point masses, for excess zeros and for values exactly on a bound."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hlvae_jax.core.backend.random import NoiseSource
from hlvae_jax.core.likelihoods.base import Head, HeadOutputs, NoiseHead, OutcomeArray
from hlvae_jax.core.likelihoods.discrete import Categorical
from hlvae_jax.core.likelihoods.support import Support


@dataclass(frozen=True)
class Hurdle(NoiseHead):
    """p(y) = π_k if y is atom k, and π₀ p_base(y − `shift`) otherwise; π = softmax(0, h₁, …).

    `Hurdle(Gamma(columns))` models a positive column with zeros, and
    `Hurdle(Beta(columns), (0, 1))` a proportion that attains both bounds. Counts need `shift=1`, so
    that `base` models y − 1 and cannot itself give a zero. In the decoder's outputs and the
    encoder's inputs, the entries of `base` precede those of the `atoms`.

    Examples
    --------
    >>> likelihoods.Hurdle(likelihoods.Gamma([0])).supports(np.array([0.0, 1.5])).tolist()
    [True, True]
    """

    columns: Sequence[int] = field(init=False)
    base: Head
    atoms: tuple[float, ...] = (0.0,)
    shift: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", self.base.columns)

    @property
    def support(self) -> str:  # type: ignore[override]
        atoms = " and ".join(f"{atom:g}" for atom in self.atoms)
        return f"{self.base.support}, and {atoms}"

    @property
    def n_outputs(self) -> int:
        return self.base.n_outputs + len(self.atoms)

    @property
    def can_vmap_columns(self) -> bool:
        return self.base.can_vmap_columns

    @property
    def column_constants(self) -> dict[str, np.ndarray]:
        return self.base.column_constants

    @property
    def encodes_logarithm(self) -> bool:
        return self.base.encodes_logarithm

    def supports(self, values: np.ndarray) -> np.ndarray:
        return np.isin(values, self.atoms) | self.base.supports(values - self.shift)

    def get_support(self, index: int) -> Support:
        base_support = self.base.get_support(index)
        low = min(base_support.low + self.shift, *self.atoms)
        high = max(base_support.high + self.shift, *self.atoms)
        has_integer_offsets = not np.mod([self.shift, *self.atoms], 1).any()
        if base_support.is_integer and has_integer_offsets:
            return Support.from_integers(low, high)
        if base_support.unordered:
            level_count = max(base_support.unordered + self.shift, max(self.atoms) + 1)
            return Support(unordered=int(level_count))
        return Support(low, high, self.atoms, scale=base_support.scale)

    def init(self, values: np.ma.MaskedArray) -> tuple[np.ndarray, PyTree]:
        components = np.ma.masked_array(self._find_components(values.filled(np.nan)), values.mask)
        base_values = np.ma.masked_where(components > 0, values - self.shift)
        base_outputs, params = self.base.init(base_values)
        gate_outputs, _ = self._gate.init(components)
        return np.concatenate([base_outputs, gate_outputs]), params

    def encode(self, params: PyTree, values: OutcomeArray) -> Array:
        components, base_values = self._split_values(values)
        atom_indicators = self._gate.encode({}, components)[1:]
        base_features = jnp.where(components == 0, self.base.encode(params, base_values), 0)
        return jnp.concatenate([base_features, atom_indicators])

    def compute_expected_encoding(self, params: PyTree, outputs: HeadOutputs) -> Array:
        base_outputs, gate_outputs = self._split_outputs(outputs)
        probabilities = self._gate.expectation({}, gate_outputs)
        base_features = probabilities[0] * self.base.compute_expected_encoding(params, base_outputs)
        return jnp.concatenate([base_features, probabilities[1:]])

    def log_prob(self, params: PyTree, outputs: HeadOutputs, values: OutcomeArray) -> OutcomeArray:
        base_outputs, gate_outputs = self._split_outputs(outputs)
        components, base_values = self._split_values(values)
        is_base = components == 0
        base_log_prob = jnp.where(is_base, self.base.log_prob(params, base_outputs, base_values), 0)
        return self._gate.log_prob({}, gate_outputs, components) + base_log_prob

    def expectation(self, params: PyTree, outputs: HeadOutputs) -> Array:
        base_outputs, gate_outputs = self._split_outputs(outputs)
        base_probability, *atom_probabilities = self._gate.expectation({}, gate_outputs)
        atom_contribution = sum(
            atom * probability
            for atom, probability in zip(self.atoms, atom_probabilities, strict=True)
        )
        base_mean = self.base.expectation(params, base_outputs) + self.shift
        return base_probability * base_mean + atom_contribution

    def sample_from_noise(
        self, noise: NoiseSource, params: PyTree, outputs: HeadOutputs
    ) -> OutcomeArray:
        base_outputs, gate_outputs = self._split_outputs(outputs)
        components = self._gate.sample_from_noise(noise, {}, gate_outputs)
        values = self.base.sample_from_noise(noise, params, base_outputs) + self.shift
        for component, atom in enumerate(self.atoms, 1):
            values = jnp.where(components == component, atom, values)
        return values

    @cached_property
    def _gate(self) -> Categorical:
        """The distribution π of the mixture component."""
        return Categorical(self.columns, 1 + len(self.atoms))

    def _find_components(self, values: PyTree) -> PyTree:
        """Return each value's component: k for `atoms[k − 1]`, and 0 for `base`.

        It uses only arithmetic, so that `values` may be a NumPy array or a JAX array.
        """
        return sum(component * (values == atom) for component, atom in enumerate(self.atoms, 1))

    def _split_values(self, values: OutcomeArray) -> tuple[Array, Array]:
        """Return each value's component, and y − `shift` with a fill value for each atom."""
        components = self._find_components(values).astype(values.dtype)
        return components, self.base.fill_missing(values - self.shift, components == 0)

    def _split_outputs(self, outputs: HeadOutputs) -> tuple[Array, Array]:
        """Return the outputs of `base`, and those of the gate."""
        return outputs[: self.base.n_outputs], outputs[self.base.n_outputs :]
