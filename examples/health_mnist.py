"""Train HL-VAE on Health MNIST D4, then impute missing pixels and forecast later visits."""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from hlvae_jax import core, datasets
from hlvae_jax.datasets.digits import SIDE
from hlvae_jax.datasets.health import DISEASE, KNOWN_VISITS, SEX, VISITS
from hlvae_jax.files import write_atomically

INFERENCES = ("structured", "minibatch")
TASK_TITLES = {"impute": "missing pixels", "future": "future visits"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, metavar="DIR", help="a directory of MNIST IDX files")
    parser.add_argument("--paper", action="store_true", help="the paper's size; needs --mnist")
    parser.add_argument("--out", type=Path, metavar="DIR", default=Path("results/health_mnist"))
    parser.add_argument(
        "--inference", choices=INFERENCES, default="structured", help="minibatch is the paper's"
    )
    parser.add_argument("--epochs", type=int, help="the number of epochs")
    parser.add_argument(
        "--subjects", type=int, default=800, help="the number of training subjects, without --paper"
    )
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main() -> None:
    parser = build_parser()
    args = parser.parse_args()
    if args.paper and args.mnist is None:
        parser.error("--paper needs 650 threes and 650 sixes: pass --mnist DIR")
    if args.epochs is not None and args.epochs < 1:
        parser.error("--epochs must be at least 1")
    if args.subjects < 160:
        parser.error("--subjects must be at least 160")

    # The numbers of training, validation and test subjects.
    subject_counts = (1000, 200, 100) if args.paper else (args.subjects, 20, args.subjects // 8)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        digits = datasets.read_mnist(args.mnist) if args.mnist else datasets.bundled_mnist()
        study = datasets.health_mnist(*digits, "D4", subjects=subject_counts, seed=args.seed)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    model = datasets.health_mnist_model(study.categorical, args.inference)
    epochs = args.epochs or 12
    print(f"Training on {len(study.train):,} images for {epochs} epochs.", flush=True)
    result = datasets.fit_digits(jax.random.key(args.seed), model, study, epochs)

    predictions = {}
    scores = {}
    for task_name, task in {"impute": study.impute, "future": study.future}.items():
        latents = core.infer_latents(model, result.state, task.given)
        predictions[task_name] = core.predict(model, result.state, latents, n_draws=16)
        scores[task_name] = study.score(task, predictions[task_name])
        for metric, value in study.score(task, study.baseline).items():
            scores[task_name][f"baseline_{metric}"] = value
    print_scores(scores)

    metrics = scores | {"best_epoch": result.best_epoch}
    with write_atomically(args.out / "metrics.json") as temporary_path:
        temporary_path.write_text(json.dumps(metrics, indent=2) + "\n")
    figure = plot_predictions(study, predictions["impute"], predictions["future"])
    with write_atomically(args.out / "health_mnist.png") as temporary_path:
        figure.savefig(temporary_path, dpi=110)
    print(f"Saved metrics.json and health_mnist.png in {args.out}")


def print_scores(scores: dict[str, dict[str, float]]) -> None:
    print(f"{'':16}{'categorical error':>21}{'per-pixel RMSE':>21}{'pooled RMSE':>21}")
    print(f"{'':16}" + f"{'HL-VAE':>11}{'baseline':>10}" * 3)
    for task_name, task_scores in scores.items():
        line = f"{TASK_TITLES[task_name]:16}"
        for metric in ("categorical_error", "rmse", "pooled_rmse"):
            line += f"{task_scores[metric]:11.3f}{task_scores['baseline_' + metric]:10.3f}"
        print(line)


def plot_predictions(
    study: datasets.DigitStudy, imputed_values: np.ndarray, forecast_values: np.ndarray
) -> Figure:
    """Plot the first sick and the first healthy test subject of each digit, at seven ages."""
    ages = np.array([0, KNOWN_VISITS - 1, 7, 9, 11, 15, 19])
    observed_values = study.test.values
    image_rows = {
        "observed": observed_values,
        "imputed": np.where(np.isnan(observed_values), imputed_values, observed_values),
        "forecast": np.where(study.unseen[:, None], forecast_values, np.nan),
        "true": study.truth,
    }
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    figure.suptitle(f"Blue is missing. Forecasts use only the first {KNOWN_VISITS} visits.")
    colormap = colormaps["gray"].with_extremes(bad="#27496d")
    first_visits = study.test.covariates[::VISITS]
    for axes, (sick, sex) in zip(figure.subplots(2, 2).flat, np.ndindex(2, 2), strict=True):
        subject_mask = (first_visits[:, DISEASE] == sick) & (first_visits[:, SEX] == sex)
        row_indices = subject_mask.argmax() * VISITS + ages
        image_grid = study.sheet([values[row_indices] for values in image_rows.values()])
        axes.imshow(image_grid, colormap, vmin=0, vmax=1)
        axes.set_xticks((np.arange(len(ages)) + 0.5) * SIDE, map(str, ages))
        axes.set_yticks((np.arange(len(image_rows)) + 0.5) * SIDE, image_rows)
        axes.set(title="sick" if sick else "healthy", xlabel="age")
    return figure


if __name__ == "__main__":
    main()
