"""Time and memory of a full pass (value and gradient) of the Eq. 6 bound and of the exact KL.

Subjects have 20 visits; the prior is Health MNIST's, with 4 latents and 120 inducing points.
The bound is evaluated at its optimal q(u), in batches of 400 rows. "working" memory is what XLA
allocates for one call, excluding the data; "peak" is the resident size of a new process.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from timing import get_peak_memory_megabytes, measure_median_seconds, write_json

from hlvae_jax import core
from hlvae_jax.core import sparse_gp
from hlvae_jax.datasets import health_mnist_model
from hlvae_jax.datasets.digits import SIDE
from hlvae_jax.files import write_atomically

LATENT_COUNT = 4
INDUCING_COUNT = 120
VISIT_COUNT = 20
BATCH_ROWS = 400
MAX_EXACT_ROWS = 4000  # the exact KL takes cubic time
PRIOR = health_mnist_model(np.zeros(SIDE**2, bool), "minibatch").prior
PARAMS = jax.tree.map(np.float32, PRIOR.init(LATENT_COUNT))


def simulate_encodings(row_count: int) -> core.Dataset:
    """Return encodings that depend on age and subject. The columns are means, then variances."""
    rng = np.random.default_rng(0)
    subject, visit = np.divmod(np.arange(row_count), VISIT_COUNT)
    subject_count = subject[-1] + 1
    age = visit + rng.uniform(-0.5, 0.5, row_count)
    sex, sick = rng.integers(2, size=(2, subject_count))[:, subject]
    covariates = np.column_stack([age, sex, sick, np.where(sick, age - 9, np.nan)])
    signal = np.sin(age / 3)[:, None] + rng.normal(size=(subject_count, LATENT_COUNT))[subject]
    mean = signal + rng.normal(size=signal.shape)
    variance = rng.uniform(0.05, 0.2, signal.shape)
    return core.dataset(np.float32(covariates), np.float32(np.hstack([mean, variance])), subject)


def build_bound_pass(data: core.Dataset) -> tuple[Callable, jax.stages.Compiled]:
    """Return a function that sums the bound and its gradient over `data`, and its compiled step."""
    points = sparse_gp.place_inducing_points(PRIOR.population, data.covariates, INDUCING_COUNT)
    params = jax.device_put((PARAMS, np.float32([points] * LATENT_COUNT)))
    batches = core.Batches(data, BATCH_ROWS)

    def compute_bound(params, encodings, posterior, batch):
        mean, variance = jnp.split(encodings, 2, axis=-1)
        inputs = batch.covariates, batch.subject, mean, variance
        return core.kl_bound(PRIOR, *params, posterior, *inputs, batch.weight)

    @jax.jit
    def accumulate_batch(totals, params, posterior, batch):
        value_and_grad_fn = jax.value_and_grad(compute_bound, (0, 1), has_aux=True)
        outputs, (grads, encoding_grads) = value_and_grad_fn(params, batch.values, posterior, batch)
        value, optimal_posterior = outputs
        terms = value, grads, optimal_posterior
        totals = jax.tree.map(lambda total, term: total + term / batch.weight, totals, terms)
        return totals, encoding_grads

    def run_pass():
        totals = zero_totals
        for batch in batches:
            # Blocking prevents queued batches from accumulating in memory.
            totals, _ = jax.block_until_ready(compiled(totals, params, posterior, batch))
        return totals

    posterior = sparse_gp.standard_posterior(LATENT_COUNT, INDUCING_COUNT)
    zero_totals = jax.tree.map(jnp.zeros_like, (np.float32(0), params, posterior))
    compiled = accumulate_batch.lower(zero_totals, params, posterior, next(iter(batches))).compile()
    # The first pass computes the optimal q(u), which the later passes use.
    _, _, posterior = run_pass()
    return run_pass, compiled


def build_exact_pass(data: core.Dataset) -> tuple[Callable, jax.stages.Compiled]:
    """Return a function that computes the exact KL and its gradient, and its compiled form."""

    def compute_kl(params, encodings, covariates, subject):
        mean, variance = jnp.split(encodings, 2, axis=-1)
        return core.exact_kl(PRIOR, params, covariates, subject, mean, variance)

    inputs = PARAMS, data.values, data.covariates, data.subject
    compiled = jax.jit(jax.value_and_grad(compute_kl, (0, 1))).lower(*inputs).compile()
    return lambda: compiled(*inputs), compiled


def measure_pass(method: str, row_count: int) -> dict[str, float]:
    build_fn = {"bound": build_bound_pass, "exact": build_exact_pass}[method]
    pass_fn, compiled = build_fn(simulate_encodings(row_count))
    pass_seconds = measure_median_seconds(pass_fn, repeat_count=7 if row_count < 2000 else 3)
    peak_memory = get_peak_memory_megabytes()
    return {
        "rows": row_count,
        "seconds": pass_seconds,
        "value": float(pass_fn()[0]),
        "working_mb": compiled.memory_analysis().temp_size_in_bytes / 1e6,
        "peak_mb": peak_memory,
    }


def estimate_time_exponent(runs: list[dict]) -> float:
    """Return the least-squares slope of log seconds against log rows."""
    log_rows = np.log([run["rows"] for run in runs])
    log_seconds = np.log([run["seconds"] for run in runs])
    return np.polyfit(log_rows, log_seconds, 1)[0]


def format_run(method: str, run: dict) -> str:
    text = f"{method:6}{run['rows']:8}{run['seconds']:10.3f}"
    text += f"{run['working_mb']:12.1f}{run['peak_mb']:9.0f}"
    if "relative_gap" in run:
        text += f"{run['relative_gap']:8.2%}"
    return text


def plot_results(results: dict[str, list[dict]]) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    titles = {"seconds": "seconds per pass", "working_mb": "working memory (MB)"}
    for axes, (metric, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for method, label in (("bound", "Eq. 6 bound"), ("exact", "exact KL")):
            row_counts = [run["rows"] for run in results[method]]
            values = [run[metric] for run in results[method]]
            axes.loglog(row_counts, values, "o-", label=label)
        axes.set(xlabel="rows", ylabel=title)
        axes.legend()
    return figure


def main() -> None:
    row_counts = [400, 800, 1600, 3200, 12_800, 51_200, 102_400, 204_800]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=row_counts, help="the values of N")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--out", type=Path, metavar="DIR", default=Path("results"))
    args = parser.parse_args()

    results = {"bound": [], "exact": []}
    print(f"{'':6}{'rows':>8}{'seconds':>10}{'working MB':>12}{'peak MB':>9}{'gap':>8}")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for row_count in args.rows:
            has_exact_value = row_count <= MAX_EXACT_ROWS
            methods = ("exact", "bound") if has_exact_value else ("bound",)
            for method in methods:
                run = pool.submit(measure_pass, method, row_count).result()
                if method == "bound" and has_exact_value:
                    run["relative_gap"] = run["value"] / results["exact"][-1]["value"] - 1
                results[method].append(run)
                print(format_run(method, run), flush=True)

    slopes = {
        method: estimate_time_exponent(runs) for method, runs in results.items() if len(runs) > 1
    }
    print("log-log slope:", ", ".join(f"{method} {slope:.2f}" for method, slope in slopes.items()))
    write_json(args.json, results | {"slopes": slopes})
    with write_atomically(args.out / "kl_scaling.png") as temporary_path:
        plot_results(results).savefig(temporary_path, dpi=110)


if __name__ == "__main__":
    main()
