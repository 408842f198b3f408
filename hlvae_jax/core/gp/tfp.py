"""An adapter from the positive semi-definite kernels of TensorFlow Probability to `Factor`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from hlvae_jax.core.gp.kernels import Factor


@dataclass(frozen=True)
class TfpFactor(Factor):
    """k(a, b) = kernel(**parameters).apply(a, b), for a kernel of TFP's JAX substrate.

    Parameters
    ----------
    column
        The index of the covariate that the factor reads.
    kernel
        A class of `tfp.math.psd_kernels`, or a function that returns such a kernel.
    learned
        A dict from the name of each positive parameter to learn to its initial value. Each term
        has an amplitude already.

    Examples
    --------
    >>> from tensorflow_probability.substrates.jax.math import psd_kernels
    >>> factor = core.TfpFactor(0, psd_kernels.RationalQuadratic, {"length_scale": 2.0})
    >>> round(float(factor.similarity(factor.init_factor(), 0.0, 2.0)), 3)
    0.667
    """

    kernel: Callable[..., Any]
    learned: Any = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "learned", tuple(dict(self.learned).items()))
        for name, initial_value in self.learned:
            if not initial_value > 0:
                raise ValueError(
                    f"{name} is learned as a logarithm, so its initial value must be above 0, "
                    f"not {initial_value}."
                )

    def init_factor(self) -> PyTree:
        return {name: np.log(initial_value) for name, initial_value in self.learned}

    def similarity(self, params: PyTree, a: Array, b: Array) -> Array:
        a, b = jnp.broadcast_arrays(a, b)
        arguments = {name: jnp.exp(log_value).astype(a.dtype) for name, log_value in params.items()}
        return self.kernel(**arguments).apply(a[..., None], b[..., None])
