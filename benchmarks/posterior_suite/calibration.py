"""Simulation-based calibration: the rank of a prior draw among the posterior draws of its data.

The prior is that of a template table: its knots and its design, with fixed prior variances of the
weights. Each simulated table has the template's covariates and missing cells.

The library standardizes a table and puts its knots at the quantiles, whereas the prior's scale
spans orders of magnitude. So a simulated table is rejected unless its columns are about as
dispersed as the template's. Rejection by the data alone leaves each posterior unchanged, and the
ranks uniform.
"""

from dataclasses import replace
from functools import cache
from operator import itemgetter

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from hlvae_jax import core
from hlvae_jax.core.copula.diagnostics import Status
from hlvae_jax.core.copula.log_density import Constants, Params
from hlvae_jax.core.copula.minibatches import Minibatches
from posterior_suite import hooks, nuts, tables
from posterior_suite.dense import DenseModel
from posterior_suite.quantities import compute_quantities, decode_column

SHAPE = tables.SHAPES["scores"]
LEVELS = 0.5, 0.9  # of the central intervals

_PRIOR_WARMUP_COUNT, _PRIOR_DRAW_COUNT = 300, 8192
_INTERCEPT_VARIANCE, _WEIGHT_VARIANCE = 0.25, 0.03
_MAX_STD_RATIO = 2.0  # between a simulated column and the template's
_THINNED_DRAW_COUNT = 63


def rank_prior_draw(seed: int) -> list[dict]:
    """Simulate and fit one table, and return each quantity's rank as a fraction in (0, 1).

    The rank is jittered within its step, so that a correct sampler gives a uniform distribution.
    """
    rng = np.random.default_rng(seed)
    dense, constants, template, prior_draws = _build_prior()
    while True:
        truth = jax.tree.map(itemgetter(rng.integers(_PRIOR_DRAW_COUNT)), prior_draws)
        values = np.where(np.isnan(template.values), np.nan, _simulate_values(rng, dense, truth))
        std_ratios = np.nanstd(values, 0) / np.nanstd(template.values, 0)
        if ((std_ratios > 1 / _MAX_STD_RATIO) & (std_ratios < _MAX_STD_RATIO)).all():
            break

    data = replace(template, values=values.astype(np.float32))
    with hooks.fix_prior(constants):
        state = core.fit_joint(jax.random.key(seed), dense.model, data)
    # Consecutive draws are antithetic pairs, of which at most one is used.
    pair_count = len(state.params["joint"]["weights"]) // 2
    indices = 2 * rng.choice(pair_count, _THINNED_DRAW_COUNT, replace=False)
    draws = jax.tree.map(
        lambda first, others: np.concatenate([first[None], others[indices]]),
        truth,
        state.params["joint"],
    )
    is_converged = bool(state.buffers["joint"]["status"] == Status.CONVERGED)
    records = []
    for (kind, label), values in compute_quantities(dense, draws, SHAPE.columns).items():
        # The quadrature of a discrete outcome's mean can give ties.
        rank = (values < values[0]).sum() + rng.random() * (values == values[0]).sum()
        record = {"seed": seed, "kind": kind, "label": label, "converged": is_converged}
        records.append(record | {"rank": float(rank / len(values))})
    return records


def summarize_ranks(records: pd.DataFrame) -> pd.DataFrame:
    """Return, for each kind of quantity, a test of uniform ranks and the intervals' coverage.

    The p-value is the smallest of its quantities' Kolmogorov-Smirnov tests, with Bonferroni's
    correction. The quantities of one fit are dependent, so standard errors are those over fits.
    """
    measures = {"mean rank": records["rank"]}
    for level in LEVELS:
        measures[f"{level:.0%} coverage"] = abs(records["rank"] - 0.5) < level / 2
    records = records.assign(**measures)
    records = pd.concat([records, records.assign(kind="all", label=records.kind + records.label)])
    by_fit = records.groupby(["kind", "seed"], sort=False)[[*measures, "converged"]].mean()
    summary = by_fit.groupby("kind", sort=False).agg(
        {name: ["mean", "sem"] for name in measures} | {"converged": ["mean"]}
    )
    p_values = records.groupby(["kind", "label"])["rank"].agg(
        lambda ranks: stats.kstest(ranks, "uniform").pvalue
    )
    by_kind = p_values.groupby("kind")
    summary["uniformity", "p-value"] = (by_kind.min() * by_kind.size()).clip(upper=1)
    return summary


@cache
def _build_prior() -> tuple[DenseModel, Constants, core.Dataset, Params]:
    """Return the dense model, the constants and the data of the template, and prior draws."""
    model, template = tables.build_copula_model(SHAPE)
    batches = Minibatches(model, template)
    variances = np.full(batches.initial_params["weights"].shape, _WEIGHT_VARIANCE)
    variances[:, 0] = _INTERCEPT_VARIANCE
    batches.constants = batches.constants.with_weight_variances(variances)
    dense = DenseModel(batches, template)
    chains, _ = nuts.sample_prior(dense, _PRIOR_WARMUP_COUNT, _PRIOR_DRAW_COUNT)
    return dense, batches.constants, template, jax.tree.map(np.concatenate, chains)


@jax.enable_x64(True)
def _simulate_values(
    rng: np.random.Generator, dense: DenseModel, params: Params
) -> Float[np.ndarray, "rows columns"]:
    mean, scale, covariance, knot_values = jax.device_get(dense.evaluate_params(params))
    cell_count = mean[..., 0].size
    root = np.linalg.cholesky(covariance.reshape(cell_count, cell_count))
    residuals = root @ rng.standard_normal((cell_count, mean.shape[-1]))
    latents = mean + scale * residuals.reshape(mean.shape)
    columns = [decode_column(dense, index, knot_values, z) for index, z in enumerate(latents)]
    return np.stack(columns).T.reshape(-1, len(columns))
