"""Time and peak memory of every call that a user makes, on generated tables.

Each call runs in a new process. It is timed cold, which includes compilation, and then warm, on
another frame of about the same size. "subject" imputes one new subject, and "refuse" requests exact
inference, which is rejected. Times are in seconds, and on a CPU also in reference matmul times.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import pandas as pd
from generated import SHAPES, generate_table
from timing import (
    get_peak_memory_megabytes,
    load_or_compute,
    measure_median_seconds,
    measure_reference_matmul_seconds,
    measure_seconds,
)

import hlvae_jax as hl

CALLS: dict[str, Callable[[hl.HLVAE, pd.DataFrame], object]] = {
    "fit": lambda model, frame: model.fit(frame),
    "impute": lambda model, frame: model.impute(frame),
    "predict": lambda model, frame: model.predict(frame).point,
    "interval": lambda model, frame: model.predict(frame).interval(),
    "sample": lambda model, frame: model.predict(frame).sample(1),
    "forecast": lambda model, frame: model.forecast(frame, [frame["time"].max() + 1]).point,
    "subject": lambda model, frame: model.impute(frame),
    "draws": lambda model, frame: model.predict(frame).sample(100),
    "reference": lambda model, frame: model.predict(frame).sample(
        1, reference=get_first_arm(frame)
    ),
    "tipping": lambda model, frame: model.predict(frame).tipping_points(
        partial(estimate_mean, find_numeric_outcome(model)),
        find_numeric_outcome(model),
        "arm",
        {frame["arm"].iloc[0]: [0, 1, 2]},
        n=3,
    ),
    "risk": lambda model, frame: model.forecast(frame, [frame["time"].max() + 1]).risk(
        find_numeric_outcome(model), above=0, n=8
    ),
    "trajectories": lambda model, frame: model.trajectories(
        frame, find_numeric_outcome(model), "arm"
    ),
    "effects": lambda model, frame: model.effects(frame).curve(find_numeric_outcome(model), "age"),
    "add_visits": lambda model, frame: model.add_visits(frame, [frame["time"].max() + 1]),
    "outliers": lambda model, frame: model.outliers(frame),
    "generate": lambda model, frame: model.generate(frame),
    "to_core": lambda model, frame: model.to_core(frame),
    "shares": lambda model, frame: model.effects(frame).shares,
    "embed": lambda model, frame: model.embed(frame),
    "pool": lambda model, frame: hl.pool(
        np.random.default_rng(0).normal(size=(100, 50)), np.tile(np.eye(50), (100, 1, 1))
    ).test(0, 1),
}
ALL_CALL_NAMES = [*CALLS, "save", "load", "refuse"]
_DEPENDENCY_MODULES = "jax, flax, optax"


def find_numeric_outcome(model: hl.HLVAE) -> str:
    return next(outcome.name for outcome in model.schema.modelled if outcome.levels is None)


def get_first_arm(frame: pd.DataFrame) -> dict:
    return {"arm": frame["arm"].iloc[0]}


def estimate_mean(column: str, frame: pd.DataFrame) -> tuple[float, float]:
    """Return the mean of `column` and its sampling variance."""
    return frame[column].mean(), frame[column].sem() ** 2


def measure_call(shape: str, call_name: str, model_directory: Path, max_epochs: int) -> dict:
    """Time one call in this process. "fit" saves the model that the other calls load."""
    model_path = model_directory / f"{shape}.hlvae"
    compile_durations = []

    def record_compilation(event: str, duration: float, **_: object) -> None:
        if "backend_compile" in event:
            compile_durations.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    model = None if call_name in ("fit", "load", "refuse") else hl.load(model_path)
    record = {}
    for seed, phase in enumerate(("cold", "warm")):
        frame, kinds = generate_table(shape, seed)
        estimator_fn = partial(hl.HLVAE, "id", "time", ["age", "arm"], kinds, max_epochs=max_epochs)
        if call_name == "fit":
            model = estimator_fn()
        elif call_name == "subject":
            frame = frame[frame["id"] == frame["id"].max()]

        if call_name == "save":
            call_fn = partial(model.save, model_path)
        elif call_name == "load":
            call_fn = partial(hl.load, model_path)
        elif call_name == "refuse":
            call_fn = partial(check_fit_is_rejected, estimator_fn(inference="exact"), frame)
        else:
            call_fn = partial(CALLS[call_name], model, frame)
        compile_durations.clear()
        record[phase] = measure_seconds(call_fn)
        record[f"{phase} compiling"] = sum(compile_durations)

    if call_name == "subject":  # too fast for a single measurement
        record["warm"] = measure_median_seconds(call_fn, 21)
    if call_name == "fit":
        stages = "training", "refinement"
        record["epochs"] = sum(len(model.history.get(stage, ())) for stage in stages)
        model.save(model_path)
    record["rows"] = len(frame)
    record["peak MB"] = get_peak_memory_megabytes()
    if jax.default_backend() == "cpu":
        record["matmul seconds"] = measure_reference_matmul_seconds()
    return record


def check_fit_is_rejected(model: hl.HLVAE, frame: pd.DataFrame) -> None:
    with suppress(ValueError):
        model.fit(frame)
        raise RuntimeError("fit did not raise a ValueError for inference='exact'.")


def measure_in_subprocess(
    shape: str, call_name: str, model_directory: Path, max_epochs: int
) -> list[dict]:
    arguments = f"--max-epochs={max_epochs}", "--one", shape, call_name, model_directory
    output = subprocess.check_output([sys.executable, __file__, *arguments])
    return [{"table": shape, "call": call_name} | json.loads(output)]


def time_imports(repeats: int = 7) -> tuple[float, float]:
    """Return the median seconds to import the estimator, and to import jax, flax and optax."""

    def time_import(modules: str) -> float:
        code = (
            "from time import perf_counter; start = perf_counter(); "
            f"import {modules}; print(perf_counter() - start)"
        )
        return float(subprocess.check_output([sys.executable, "-c", code]))

    samples = [
        (time_import("hlvae_jax.api"), time_import(_DEPENDENCY_MODULES)) for _ in range(repeats)
    ]
    estimator_seconds, dependency_seconds = np.median(samples, axis=0)
    return estimator_seconds, dependency_seconds


def time_command(model_directory: Path, repeats: int = 3) -> tuple[float, float]:
    """Return the median seconds of two commands.

    The first is `hlvae impute --model` on the small table, with a warm compilation cache. The
    second only imports jax, flax and optax.
    """
    frame, _ = generate_table("small", 0)
    frame.to_csv(model_directory / "small.csv", index=False)
    environment = os.environ | {"XDG_CACHE_HOME": str(model_directory)}

    def time_python(*arguments: str) -> float:
        run_fn = partial(
            subprocess.run,
            [sys.executable, *arguments],
            capture_output=True,
            cwd=model_directory,
            env=environment,
            check=True,
        )
        return measure_median_seconds(run_fn, repeats)

    impute_arguments = "impute", "small.csv", "--model", "small.hlvae", "-o", "out.csv"
    command_seconds = time_python("-m", "hlvae_jax.cli", *impute_arguments)
    return command_seconds, time_python("-c", f"import {_DEPENDENCY_MODULES}")


def format_import_ratio(measured_seconds: float, dependency_seconds: float) -> str:
    return (
        f"{measured_seconds:.2f} s, {measured_seconds / dependency_seconds:.2f} times the import "
        f"of {_DEPENDENCY_MODULES} ({dependency_seconds:.2f} s)"
    )


def format_results(records: list[dict]) -> str:
    """Tabulate the times in seconds, and in reference matmul times where those were measured."""
    results = pd.DataFrame(records).set_index(["table", "call"])
    text = f"In seconds:\n{results.round(3).to_string(na_rep='')}"
    if "matmul seconds" in results:
        ratios = results.filter(regex="cold|warm").div(results["matmul seconds"], axis=0)
        text += f"\nIn reference matmul times:\n{ratios.round(2).to_string(na_rep='')}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_shapes = [shape for shape in SHAPES if shape not in ("million", "levels")]
    parser.add_argument("--tables", nargs="+", choices=SHAPES, default=default_shapes)
    parser.add_argument("--calls", nargs="+", choices=ALL_CALL_NAMES, default=ALL_CALL_NAMES)
    parser.add_argument("--max-epochs", type=int, default=hl.HLVAE.max_epochs)
    parser.add_argument("--results", type=Path, metavar="DIR", help="cache each run here")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        shape, call_name, directory = args.one
        print(json.dumps(measure_call(shape, call_name, Path(directory), args.max_epochs)))
        return

    records = []
    with TemporaryDirectory() as temporary_directory:
        directory = args.results or Path(temporary_directory)
        for shape, call_name in product(args.tables, dict.fromkeys(["fit", *args.calls])):
            if call_name == "refuse" and shape not in ("large", "million"):
                continue
            run_fn = partial(measure_in_subprocess, shape, call_name, directory, args.max_epochs)
            records += load_or_compute(directory, f"{shape}-{call_name}", run_fn)
        if "small" in args.tables:
            print(f"command: {format_import_ratio(*time_command(directory.resolve()))}")
    print(format_results(records))
    print(f"import: {format_import_ratio(*time_imports())}")


if __name__ == "__main__":
    main()
