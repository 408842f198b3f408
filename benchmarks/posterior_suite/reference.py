"""The library's likelihood and posterior, compared with those of the dense model."""

import hashlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logsumexp
from scipy import special, stats
from timing import load_or_compute

from hlvae_jax import core
from hlvae_jax.core.copula import log_density
from hlvae_jax.core.copula.log_density import Params
from hlvae_jax.core.copula.minibatches import Minibatches
from posterior_suite import nuts, tables
from posterior_suite.dense import DenseModel, convert_to_float64
from posterior_suite.quantities import compute_quantities

_PARAMETER_STD = 0.3  # around the initial values, where the likelihoods are compared
_WEIGHT_STD = 0.05
_NOISE_DRAW_COUNT = 1024  # of each estimate of the dense likelihood


class NutsLength(NamedTuple):
    """The number of chains of NUTS, and the number of transitions of each."""

    chain_count: int = 2
    warmup_count: int = 400
    draw_count: int = 1200


_references: dict[str, list[dict]] = {}


def compare_likelihoods(shape: tables.TableShape, seed: int) -> list[dict]:
    """Return the errors of `log_likelihood` and of its gradient, at random parameters.

    The value's error is in nats, and the gradient's is relative to its norm. Each has the Monte
    Carlo error of the dense model, from two independent scramblings of a Sobol sequence.
    """
    rng = np.random.default_rng(seed)
    model, data = tables.build_copula_model(shape)
    batches = Minibatches(model, data)
    dense = DenseModel(batches, data)
    params = jax.tree.map(lambda x: rng.normal(x, _PARAMETER_STD), batches.initial_params)
    params["weights"] *= _WEIGHT_STD / _PARAMETER_STD
    params["scales"] /= 3

    def compute_library_value(params: Params) -> jax.Array:
        log_likelihood_fn = partial(log_density.log_likelihood, model, params, constants)
        return sum(log_likelihood_fn(batch) for batch in minibatches)

    def compute_dense_value(params: Params, noise: jax.Array) -> jax.Array:
        log_weights = jax.vmap(dense.compute_log_weights, (None, 0))(params, noise)
        return (logsumexp(log_weights, 0) - np.log(len(noise))).sum()

    def sample_noise() -> np.ndarray:
        if not dense.interval_count:
            return np.zeros((1, 0))
        sequence = stats.qmc.Sobol(dense.interval_count, bits=52, rng=rng)
        return special.ndtri(sequence.random(_NOISE_DRAW_COUNT))

    with jax.enable_x64(True):
        inputs = dense.constants, [batches[index] for index in range(len(batches))]
        constants, minibatches = jax.device_put(convert_to_float64(inputs))
        dense_fn = jax.jit(jax.value_and_grad(compute_dense_value))
        results = [jax.jit(jax.value_and_grad(compute_library_value))(params)]
        results += [dense_fn(params, sample_noise()) for _ in range(2)]
        actual, first, second = (np.asarray(ravel_pytree(result)[0]) for result in results)
    expected, noise = (first + second) / 2, (first - second) / 2
    gradient_norm = np.linalg.norm(expected[1:])
    return [
        {
            "columns": " ".join(shape.columns),
            "intervals": dense.interval_count,
            "value error": float(abs(actual - expected)[0]),
            "value MC error": float(abs(noise[0])),
            "gradient error": float(np.linalg.norm((actual - expected)[1:]) / gradient_norm),
            "gradient MC error": float(np.linalg.norm(noise[1:]) / gradient_norm),
        }
    ]


def compare_posteriors(
    table_name: str, length: NutsLength, results_directory: Path | None, seed: int
) -> list[dict]:
    """Fit the table with `seed`, and compare each quantity's posterior with that of NUTS.

    "difference" is that of the means, in posterior standard deviations, and "ratio" is that of the
    standard deviations. The reference is cached under a digest of the data and the prior.
    """
    shape = tables.SHAPES[table_name]
    estimator = tables.build_estimator(shape, seed).fit(tables.simulate_table(shape))
    model, data = tables.build_copula_model(shape)
    batches = Minibatches(model, data)
    variances = estimator.fitted.state.buffers["joint"]["weight_variances"]
    batches.constants = batches.constants.with_weight_variances(variances.astype(float))
    dense = DenseModel(batches, data)

    inputs = repr(model.terms), length, data.values, dense.features, dense.constants
    digest = hashlib.sha256(b"".join(np.array(x).tobytes() for x in jax.tree.leaves(inputs)))
    name = f"reference-{table_name}-{digest.hexdigest()[:12]}"
    if name not in _references:
        compute_fn = partial(_summarize_reference, dense, shape.columns, length)
        _references[name] = load_or_compute(results_directory, name, compute_fn)

    quantities = compute_quantities(dense, estimator.fitted.state.params["joint"], shape.columns)
    records = []
    for reference in _references[name]:
        draws = quantities[reference["kind"], reference["label"]]
        difference = float((draws.mean() - reference["mean"]) / reference["std"])
        comparison = {"difference": difference, "ratio": float(draws.std() / reference["std"])}
        records.append({"table": table_name} | reference | comparison)
    return records


def summarize_posteriors(records: pd.DataFrame) -> pd.DataFrame:
    """Return the extreme results of any fit, with the root mean square Monte Carlo errors.

    The library's Monte Carlo error is that of one fit, and is estimated from the fits' variation.
    """
    by_quantity = records.groupby(["table", "kind", "label"], sort=False)
    records = records.assign(
        distance=records["difference"].abs(),
        difference_std=by_quantity["difference"].transform("std"),
        ratio_std=by_quantity["ratio"].transform("std"),
    )

    def compute_rms(values: pd.Series) -> float:
        return np.sqrt((values**2).mean())

    columns = {
        "rms difference": ("difference", compute_rms),
        "max difference": ("distance", "max"),
        "its MC error": ("difference_std", compute_rms),
        "that of NUTS": ("mean_error", compute_rms),
        "mean ratio": ("ratio", "mean"),
        "min ratio": ("ratio", "min"),
        "max ratio": ("ratio", "max"),
        "ratio's MC error": ("ratio_std", compute_rms),
        "NUTS' std error": ("std_error", compute_rms),
        "NUTS R-hat": ("r_hat", "max"),
        "divergent": ("divergent_fraction", "max"),
    }
    return records.groupby(["table", "kind"], sort=False).agg(**columns)


def _summarize_reference(
    dense: DenseModel, names: tuple[str, ...], length: NutsLength
) -> list[dict]:
    """Return each quantity's moments under NUTS, and their errors in standard deviations."""
    chains, is_divergent = nuts.sample_posterior(dense, *length)
    draws = jax.tree.map(np.concatenate, chains)
    records = []
    for (kind, label), values in compute_quantities(dense, draws, names).items():
        trace = values.reshape(is_divergent.shape)
        scores = (trace - trace.mean()) / trace.std()
        summary = core.summarize_traces(np.stack([scores, scores**2 / 2], -1))
        mean_error, std_error = summary.monte_carlo_error.tolist()
        records.append(
            {"kind": kind, "label": label, "mean": trace.mean(), "std": trace.std()}
            | {"mean_error": mean_error, "std_error": std_error, "r_hat": summary.r_hat[0]}
            | {"divergent_fraction": is_divergent.mean()}
        )
    return records
