"""Measurement of time and memory, and caching of results, for all benchmarks."""

import argparse
import json
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import numpy as np

from hlvae_jax.files import write_atomically


def measure_seconds(timed_fn: Callable[[], object]) -> float:
    """Return the wall time of one call of `timed_fn`, including the device's work."""
    start_time = time.perf_counter()
    jax.block_until_ready(timed_fn())
    return time.perf_counter() - start_time


def measure_median_seconds(timed_fn: Callable[[], object], repeat_count: int) -> float:
    """Return the median wall time of `repeat_count` calls of `timed_fn`, after one warm-up call."""
    measure_seconds(timed_fn)
    return float(np.median([measure_seconds(timed_fn) for _ in range(repeat_count)]))


def measure_reference_matmul_seconds() -> float:
    """Return the time of a 2000 × 2000 float32 matmul, the reference unit of CPU time."""
    matrix = jax.random.normal(jax.random.key(0), (2000, 2000))
    return measure_median_seconds(lambda: jax.numpy.matmul(matrix, matrix), repeat_count=11)


def get_peak_memory_megabytes() -> float:
    """Return the peak resident set size of this process, in megabytes."""
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, KiB on Linux
    return max_rss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def write_json(path: Path | None, results: dict) -> None:
    """Write `results` to `path` atomically. Do nothing if `path` is None."""
    if path is not None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(results, indent=2) + "\n")


def add_results_argument(parser: argparse.ArgumentParser) -> None:
    """Add the option --results, the directory for `load_or_compute`, to `parser`."""
    parser.add_argument(
        "--results",
        type=Path,
        metavar="DIRECTORY",
        help="save each run in this directory, and skip the runs that are already saved",
    )


def load_or_compute(
    directory: Path | None, name: str, compute_fn: Callable[[], Iterable[dict]]
) -> list[dict]:
    """Return the records saved as `name` in `directory`, or else compute and save them.

    If `directory` is None, `compute_fn` is always called and nothing is saved.
    """
    path = None if directory is None else directory / f"{name}.json"
    if path is not None and path.exists():
        return json.loads(path.read_text())["runs"]
    records = list(compute_fn())
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
    write_json(path, {"runs": records})
    print(f"{name}: done", file=sys.stderr)
    return records
