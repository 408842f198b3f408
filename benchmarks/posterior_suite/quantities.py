"""The identified quantities of the copula model, as functions of its parameters."""

from functools import partial
from itertools import combinations

import jax
import numpy as np
from jaxtyping import Float
from scipy import special

from hlvae_jax.core.copula.latent import transforms
from hlvae_jax.core.copula.log_density import Params
from posterior_suite.dense import DenseModel, convert_to_float64

_NORMAL_SCORES = special.ndtri((np.arange(256) + 0.5) / 256)  # the quadrature of a mean

# For each (kind, label), the quantity at each draw.
Quantities = dict[tuple[str, str], Float[np.ndarray, " draws"]]


def compute_quantities(dense: DenseModel, draws: Params, names: tuple[str, ...]) -> Quantities:
    """Return the quantities of the columns `names` at `draws`, which have one leading axis.

    They are each arm's mean and their contrast at each visit, on the outcome's scale; and on the
    latent's scale, the residual standard deviation at each visit, the correlation of the first
    visit with each later one, and that of two columns at the first and the last visit. The first
    two subjects of `dense` must be in different arms.
    """
    with jax.enable_x64(True):
        outputs = jax.vmap(dense.evaluate_params)(convert_to_float64(draws))
    mean, scale, covariance, knot_values = jax.device_get(outputs)
    mean, scale = mean[..., :2], scale[..., :2]
    unit_std = np.sqrt(np.einsum("dlsls->dls", covariance))
    correlation = covariance / unit_std[..., None, None] / unit_std[:, None, None]
    std = scale * unit_std[..., None]

    quantities = {}
    visit_count = len(dense.time)
    for index, name in enumerate(names):
        nodes = mean[:, index, ..., None] + std[:, index, ..., None] * _NORMAL_SCORES
        decode_fn = partial(decode_column, dense, index)
        decoded_nodes = map(decode_fn, knot_values, nodes, strict=True)
        outcome_means = np.array([values.mean(-1) for values in decoded_nodes])
        for visit in range(visit_count):
            label = f"{name} at {visit}"
            control, treated = outcome_means[:, visit].T
            quantities["mean", f"{label}, arm a"] = control
            quantities["mean", f"{label}, arm b"] = treated
            quantities["contrast", label] = treated - control
            if not dense.model.supports[index].unordered:  # whose scale is not identified
                quantities["residual std", label] = std[:, index, visit].mean(-1)
            if visit:
                quantities["autocorrelation", label] = correlation[:, index, 0, index, visit]
    for first, second in combinations(range(len(names)), 2):
        for visit in (0, visit_count - 1):
            label = f"{names[first]} with {names[second]} at {visit}"
            quantities["cross-correlation", label] = correlation[:, first, visit, second, visit]
    return quantities


def decode_column(
    dense: DenseModel, index: int, knot_values: Float[np.ndarray, "latents knots"], z: np.ndarray
) -> np.ndarray:
    """Return the values of column `index` at its latents `z`."""
    support = dense.model.supports[index]
    if support.unordered:
        level = dense.transforms.level[index]
        return np.where(z > 0, level, 1 - level)
    return transforms.decode_latents(support, dense.transforms.knots[index], knot_values[index], z)
