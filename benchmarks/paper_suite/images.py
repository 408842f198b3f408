"""One run on Health MNIST or Temporal MNIST."""

from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from hlvae_jax import datasets
from hlvae_jax.core import kernels
from hlvae_jax.datasets import health
from hlvae_jax.datasets.digit_models import REAL_PIXEL_OPTIONS
from paper_suite import methods
from paper_suite.protocols import ExperimentSize

TEMPORAL_METHODS = "l-vae", "hl-vae", "default"  # the other methods cannot use covariates


def run_experiment(
    digits: tuple[np.ndarray, np.ndarray],
    experiment: str,
    variant: str,
    size: ExperimentSize,
    method: str,
    seed: int,
    checkpoint_directory: Path,
) -> Iterator[dict]:
    """Fit `method` on the (images, labels) in `digits`, and yield its score records.

    All methods use the same data, batches, optimizer and number of steps.
    """
    inference = "structured" if method == "default" else "minibatch"
    if experiment == "health":
        study = datasets.health_mnist(*digits, variant, subjects=size.split, seed=seed)
        model = datasets.health_mnist_model(study.categorical, inference)
        tasks = {"impute": study.impute, "future": study.future}
    else:
        study = datasets.temporal_mnist(*digits, variant, rows=size.split, seed=seed)
        model = datasets.temporal_mnist_model(study.categorical, inference)
        tasks = {"future": study.future}
    if method != "default":
        time_kernel = kernels.SquaredExponential(health.AGE, 2.5)
        model = methods.build_model(method, model, time_kernel, **REAL_PIXEL_OPTIONS)
    if method in methods.TIME_INDEPENDENT_METHODS:
        del tasks["future"]

    key = jax.random.key(seed)
    checkpoint_path = checkpoint_directory / "model.npz"
    result = datasets.fit_digits(key, model, study, size.epochs, checkpoint=checkpoint_path)
    if result.interrupted:
        raise KeyboardInterrupt
    for task_name, task in tasks.items():
        point, log_density = datasets.predict_digits(model, result.state, study, task, size.draws)
        scores = study.score(task, point, log_density)
        yield from methods.build_records(method, task_name, scores)
