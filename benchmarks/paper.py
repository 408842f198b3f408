"""The HL-VAE paper's Tables 2 and 3 and Figures 3 to 5, for its methods and our default.

Each run writes checkpoints, and its results when it ends, so the same command resumes an
interrupted sweep. The default protocol is a reduced one. The PPMI data are restricted, so its
protocol runs on other cohorts, or on your own file. See docs/paper.md.
"""

import argparse
import math
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from paper_suite import cohorts, images, ppmi, protocols, report
from paper_suite.methods import TITLES
from timing import load_or_compute

from hlvae_jax import datasets
from hlvae_jax.core.training.checkpoints import compute_fingerprint

EXPERIMENTS = "health", "temporal", "cohort"


class Setting(NamedTuple):
    """One row of the paper's tables."""

    labels: dict[str, str]
    cache_key: object  # everything that determines the results, except the method and the seed
    methods: list[str]
    run_fn: Callable[[str, int, Path], Iterator[dict]]  # (method, seed, checkpoint directory)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    size_group = parser.add_mutually_exclusive_group()
    add_size = partial(size_group.add_argument, action="store_const", dest="protocol")
    add_size("--full", const=protocols.FULL, help="the paper's sizes, 5 runs each; needs --mnist")
    add_size("--quick", const=protocols.QUICK, help="a smoke test of every method")
    parser.set_defaults(protocol=protocols.REDUCED)

    add_path = partial(parser.add_argument, type=Path)
    add_path("--results", metavar="DIR", default=Path("results/paper"))
    add_path("--mnist", metavar="DIR", help="a directory of MNIST IDX files")
    add_path("--csv", metavar="FILE", help="your own cohort, such as PPMI; needs --columns")
    add_path("--columns", metavar="FILE", help="the roles and kinds of its columns, as JSON")

    add_list = partial(parser.add_argument, nargs="+")
    add_list(
        "--experiments",
        type=str.lower,
        choices=EXPERIMENTS,
        help="default: all, or cohort with --csv",
    )
    add_list("--methods", type=str.lower, choices=TITLES, default=list(TITLES))
    add_list("--variants", type=str.upper, choices=protocols.VARIANTS)
    add_list(
        "--cohorts",
        type=str.lower,
        choices=cohorts.COHORT_LOADERS,
        help="default: both, or none with --csv",
    )
    add_list(
        "--missing",
        type=int,
        choices=protocols.MISSING_PERCENTS,
        help="the percentage of a cohort's cells to mask",
    )
    parser.add_argument("--runs", type=int, help="overrides the protocol's number of runs")
    parser.add_argument("--epochs", type=int, help="overrides the protocol's number of epochs")
    return parser


def build_image_settings(args: argparse.Namespace, experiment: str) -> Iterator[Setting]:
    """Yield one setting for each variant of the "health" or "temporal" experiment."""
    size = _get_size(args, experiment)
    digits = datasets.read_mnist(args.mnist) if args.mnist else datasets.bundled_mnist()
    if experiment == "temporal":
        methods = [method for method in args.methods if method in images.TEMPORAL_METHODS]
        unit = "images"
        required_count = 1
    else:
        methods = args.methods
        unit = "subjects"
        required_count = math.ceil(sum(size.split) / 2)
    _, digit_labels = digits
    available_count = min((digit_labels == digit).sum() for digit in (3, 6))
    if available_count < required_count:
        raise ValueError(
            f"this size needs {required_count} threes and as many sixes, but there are "
            f"{available_count}: pass --mnist DIR, a directory of MNIST training or test files"
        )
    train_count, _, test_count = size.split
    caption = (
        f"{args.protocol.name} size: {train_count:,} training and {test_count} test {unit}, "
        f"{size.epochs} epochs"
    )
    for variant in dict.fromkeys(args.variants or args.protocol.variants):
        labels = {"experiment": experiment, "data": experiment, "setting": variant, "size": caption}
        run_fn = partial(images.run_experiment, digits, experiment, variant, size)
        yield Setting(labels, [digits, size], methods, run_fn)


def build_cohort_settings(args: argparse.Namespace) -> Iterator[Setting]:
    """Yield one setting for each cohort and missing percentage."""
    size = _get_size(args, "cohort")
    names = args.cohorts or ([] if args.csv else cohorts.COHORT_LOADERS)
    selected_cohorts = {name: cohorts.COHORT_LOADERS[name]() for name in names}
    if args.csv:
        selected_cohorts["csv"] = cohorts.read_cohort(args.csv, args.columns)
    missing_percents = dict.fromkeys(args.missing or args.protocol.missing_percents)
    for (name, cohort), percent in product(selected_cohorts.items(), missing_percents):
        subject_count = cohort.frame[cohort.subject].nunique()
        caption = (
            f"{args.protocol.name} size: {subject_count:,} subjects, {len(cohort.outcomes)} "
            f"outcomes, {size.epochs} epochs (our default chooses its own number, up to that)"
        )
        labels = {"experiment": "cohort", "data": name, "setting": f"{percent}%", "size": caption}
        cache_key = [vars(cohort) | {"frame": cohort.frame.to_csv(index=False)}, size]
        run_fn = partial(ppmi.run_experiment, cohort, percent, size)
        yield Setting(labels, cache_key, args.methods, run_fn)


def build_settings(args: argparse.Namespace) -> list[Setting]:
    """Load and validate the data of all selected experiments."""
    default_experiments = ["cohort"] if args.csv else EXPERIMENTS
    settings = []
    for experiment in dict.fromkeys(args.experiments or default_experiments):
        if experiment == "cohort":
            settings += build_cohort_settings(args)
        else:
            settings += build_image_settings(args, experiment)
    return settings


def _get_size(args: argparse.Namespace, experiment: str) -> protocols.ExperimentSize:
    size = getattr(args.protocol, experiment)
    return size._replace(epochs=args.epochs or size.epochs)


def run_sweep(
    settings: list[Setting], run_count: int, cache_directory: Path
) -> tuple[list[dict], list[str]]:
    """Return the records of all runs, and an error message for each run that diverged."""
    records = []
    failures = []
    for seed, setting in product(range(run_count), settings):
        labels = setting.labels
        digest = compute_fingerprint(setting.cache_key)[:10]
        for method in dict.fromkeys(setting.methods):
            name = f"{labels['data']}-{labels['setting'].rstrip('%')}-{method}-{seed}-{digest}"
            checkpoint_directory = cache_directory / f"{name}.checkpoints"
            run_fn = partial(setting.run_fn, method, seed, checkpoint_directory)
            try:
                run_records = load_or_compute(cache_directory, name, run_fn)
            except FloatingPointError as error:
                # The error would recur on resumption, so raising it would block the other runs.
                failures.append(f"{name} failed: {error}")
                continue
            shutil.rmtree(checkpoint_directory, ignore_errors=True)
            run_labels = labels | {"method": method, "seed": seed}
            records += [run_labels | record for record in run_records]
    return records, failures


def main() -> None:
    parser = build_parser()
    args = parser.parse_args()
    if bool(args.csv) != bool(args.columns):
        parser.error("--csv and --columns must be passed together")
    if any(count is not None and count < 1 for count in (args.runs, args.epochs)):
        parser.error("--runs and --epochs must be at least 1")
    try:  # all input is validated before the first run
        settings = build_settings(args)
        args.results.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    run_count = args.runs or args.protocol.run_count
    try:
        records, failures = run_sweep(settings, run_count, args.results / "runs")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes the sweep.")
    if records:
        output_directory = args.results / args.protocol.name
        print(report.write_report(pd.DataFrame(records), output_directory))
        print(f"Saved tables.md and the figures in {output_directory}")
    if failures:
        sys.exit("\n".join(failures))
    if not records:
        sys.exit("These methods have nothing to score in these experiments.")


if __name__ == "__main__":
    main()
