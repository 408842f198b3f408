"""Time one training step (forward, backward, update) on 20 subjects, by Eq. 6 with M = 120.

images: Health MNIST D4, 20 visits, 32 latents. structured: the same with structured inference.
table: the shape of the paper's PPMI data, 80 mixed columns, 6 visits, 8 latents, 50 hidden units.
The time does not depend on the values, so they are random.
"""

import argparse
from functools import partial
from pathlib import Path

import jax
import numpy as np
from timing import (
    measure_median_seconds,
    measure_reference_matmul_seconds,
    measure_seconds,
    write_json,
)

from hlvae_jax import core, datasets
from hlvae_jax.core import kernels, likelihoods, networks
from hlvae_jax.datasets import cohort

SUBJECT_COUNT = 20
ROUND_COUNT = 5


def build_image_workload(inference: str = "minibatch") -> tuple[core.Model, core.Dataset]:
    digits = np.random.default_rng(0).integers(256, size=(SUBJECT_COUNT, 28, 28))
    labels = np.resize([3, 6], SUBJECT_COUNT)
    study = datasets.health_mnist(digits, labels, subjects=(SUBJECT_COUNT, 0, 0))
    return datasets.health_mnist_model(study.categorical, inference), study.train


def build_table_workload() -> tuple[core.Model, core.Dataset]:
    rng = np.random.default_rng(0)
    likelihood = core.Likelihood(
        [
            likelihoods.Gaussian(range(8)),
            likelihoods.LogNormal(range(8, 20)),
            likelihoods.Poisson(range(20, 32)),
            likelihoods.Ordinal(range(32, 44), cohort.ORDINAL_LEVEL_COUNTS),
            likelihoods.Categorical(range(44, 80), cohort.CATEGORICAL_LEVEL_COUNTS),
        ]
    )
    row_count = SUBJECT_COUNT * 6
    subject, visit = np.divmod(np.arange(row_count), 6)
    level_counts = np.r_[cohort.ORDINAL_LEVEL_COUNTS, cohort.CATEGORICAL_LEVEL_COUNTS]
    values = np.column_stack(
        [
            rng.normal(size=(row_count, 8)),
            rng.lognormal(size=(row_count, 12)),
            rng.poisson(5, (row_count, 12)),
            rng.integers(level_counts, size=(row_count, 48)),
        ]
    )
    values[rng.random(values.shape) < 0.25] = np.nan
    sex, sick = rng.integers(2, size=(2, SUBJECT_COUNT))[:, subject]
    years = rng.uniform(50, 75, SUBJECT_COUNT)[subject] + visit
    covariates = np.column_stack([years, sex, sick, np.where(sick, visit, np.nan)])
    age_kernel = kernels.SquaredExponential(0, 2.5)
    sex_kernel = kernels.Categorical(1) * age_kernel
    disease_kernel = kernels.Binary(2) * kernels.SquaredExponential(3, 2.5)
    prior = core.Prior(
        population=age_kernel + sex_kernel + disease_kernel,
        subject=kernels.Constant() + age_kernel,
    )
    encoder = networks.MLPEncoder(8)
    decoder = networks.MLPDecoder(80)
    model = core.Model(likelihood, prior, encoder, decoder, core.Minibatch())
    return model, core.dataset(covariates, values, subject)


def time_steps(model: core.Model, data: core.Dataset, repeats: int) -> dict[str, float]:
    """Time a step inside `fit`, a call of `jitted_step`, and the first step, which compiles.

    Times are in milliseconds and in reference matmul times. The reference matmul is timed in each
    round, because the speed of a shared machine drifts.
    """
    key = jax.random.key(0)
    batches = model.inference.batches(model, data, len(data))
    state = core.init(key, model, data)
    (row_indices,) = batches.list_row_indices()
    stepper = core.Stepper(key, state, core.step_fn(model), batches.rows)
    batch = jax.device_put(batches.gather(row_indices))

    def time_loop_step(step_count: int) -> float:
        return (
            measure_seconds(lambda: list(stepper.advance([row_indices] * step_count))) / step_count
        )

    def run_jitted_step() -> core.TrainState:
        nonlocal state
        state, _ = core.jitted_step(key, state, batch, model=model)
        return state

    first_step_seconds = time_loop_step(1)
    time_loop_step(repeats)  # warm-up
    rounds = [
        (
            time_loop_step(repeats),
            measure_median_seconds(run_jitted_step, repeats // 4 + 1),
            measure_reference_matmul_seconds(),
        )
        for _ in range(min(ROUND_COUNT, repeats))
    ]
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, stepper.state()))):
        raise core.DivergenceError("The training state is not finite after the timed steps.")

    loop_seconds, jitted_seconds, matmul_seconds = np.transpose(rounds)
    durations = {
        "step": loop_seconds,
        "jitted_step": jitted_seconds,
        "first step": first_step_seconds,
    }
    return {
        f"{name} ({unit})": float(np.median(duration / unit_seconds))
        for unit, unit_seconds in (("matmuls", matmul_seconds), ("ms", 1e-3))
        for name, duration in durations.items()
    }


WORKLOADS = {
    "images": build_image_workload,
    "structured": partial(build_image_workload, "structured"),
    "table": build_table_workload,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument(
        "--repeats", type=int, default=25, help=f"steps in each of {ROUND_COUNT} rounds"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()

    results = {}
    print(f"On {jax.device_count()} of {jax.devices()[0].device_kind}:")
    for name in args.workloads:
        model, data = WORKLOADS[name]()
        results[name] = time_steps(model, data, args.repeats)
        print(f"{name}:", ", ".join(f"{key} {value:.2f}" for key, value in results[name].items()))
    write_json(args.json, results)


if __name__ == "__main__":
    main()
