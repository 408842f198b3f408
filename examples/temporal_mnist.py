"""Train HL-VAE on Temporal MNIST, then predict held-out images from their covariates alone."""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from hlvae_jax import datasets
from hlvae_jax.datasets.digits import SIDE, VARIANTS
from hlvae_jax.files import write_atomically

COVARIATE_TITLES = "rotation (degrees)", "shift (pixels)", "intensity"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variant", type=str.upper, choices=VARIANTS, default="D4")
    parser.add_argument("--inference", choices=("structured", "minibatch"), default="structured")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="also selects the digit")
    parser.add_argument("--out", type=Path, metavar="DIR", default=Path("results/temporal_mnist"))
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    study = datasets.temporal_mnist(*datasets.bundled_mnist(), args.variant, seed=args.seed)
    model = datasets.temporal_mnist_model(study.categorical, args.inference)
    state = datasets.fit_digits(jax.random.key(args.seed), model, study, args.epochs).state
    predictions, log_density = datasets.predict_digits(model, state, study, study.future)

    scores = study.score(study.future, predictions, log_density)
    baseline_scores = study.score(study.future, study.baseline)
    print(f"{'':18}{'HL-VAE':>8}{'baseline':>10}")
    for metric, value in scores.items():
        baseline_cell = f"{baseline_scores[metric]:10.3f}" if metric in baseline_scores else ""
        print(f"{metric:18}{value:8.3f}{baseline_cell}")

    metrics = {"hlvae": scores, "baseline": baseline_scores}
    with write_atomically(args.out / "metrics.json") as temporary_path:
        temporary_path.write_text(json.dumps(metrics, indent=2) + "\n")
    with write_atomically(args.out / "temporal_mnist.png") as temporary_path:
        plot_predictions(study, predictions).savefig(temporary_path, dpi=110)
    print(f"Saved metrics.json and temporal_mnist.png in {args.out}")


def plot_predictions(study: datasets.DigitStudy, predictions: np.ndarray) -> Figure:
    """Plot the test covariates over time, and twelve test images above their predictions."""
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplot_mosaic([COVARIATE_TITLES, ["images"] * 3])
    time, *covariate_columns = study.test.covariates.T
    row_indices = np.linspace(0, len(time) - 1, 12).astype(int)
    for title, values in zip(COVARIATE_TITLES, covariate_columns, strict=True):
        panels[title].plot(time, values, ".", color="silver")
        panels[title].plot(time[row_indices], values[row_indices], "o", markersize=4)
        panels[title].set(title=title, xlabel="time")
    axes = panels["images"]
    image_grid = study.sheet([study.truth[row_indices], predictions[row_indices]])
    axes.imshow(image_grid, "gray", vmin=0, vmax=1)
    time_labels = [f"{value:.1f}" for value in time[row_indices]]
    axes.set_xticks((np.arange(len(row_indices)) + 0.5) * SIDE, time_labels)
    axes.set_yticks([0.5 * SIDE, 1.5 * SIDE], ["true", "predicted"])
    axes.set(xlabel="time of the marked rows")
    return figure


if __name__ == "__main__":
    main()
