"""The examples and benchmarks, run in subprocesses at reduced sizes."""

import json
import os
import subprocess
import sys

import pytest

from hlvae_jax.table.schema.kinds import KINDS
from tests.paths import ROOT

TWO_CORE_LAUNCHER = """
import os, runpy, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_python(*arguments, expected_exit_code=0):
    command = [sys.executable, *map(os.fspath, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert process.returncode == expected_exit_code, process.stderr
    return process


def test_kl_scaling_bound_exceeds_exact_value(tmp_path):
    json_path = tmp_path / "kl.json"
    run_python(
        "benchmarks/kl_scaling.py", "--rows", "400", "800", "--out", tmp_path, "--json", json_path
    )
    results = json.loads(json_path.read_text())
    for bound, exact in zip(results["bound"], results["exact"], strict=True):
        assert bound["rows"] == exact["rows"]
        assert bound["value"] >= exact["value"]
    assert len({bound["working_mb"] for bound in results["bound"]}) == 1
    assert (tmp_path / "kl_scaling.png").stat().st_size


def test_health_mnist_learns_on_two_cores_without_a_deadlock(tmp_path):
    size_arguments = "--epochs=1", "--subjects=200"
    run_python(
        "-c", TWO_CORE_LAUNCHER, "examples/health_mnist.py", *size_arguments, "--out", tmp_path
    )
    results = json.loads((tmp_path / "metrics.json").read_text())
    for task in ("impute", "future"):
        assert results[task]["rmse"] < results[task]["baseline_rmse"]
        assert {"categorical_error", "baseline_categorical_error"} <= results[task].keys()
    assert (tmp_path / "health_mnist.png").stat().st_size


def test_temporal_mnist_has_lower_rmse_than_baseline(tmp_path):
    run_python("examples/temporal_mnist.py", "--epochs=1", "--out", tmp_path)
    results = json.loads((tmp_path / "metrics.json").read_text())
    assert results["hlvae"]["rmse"] < results["baseline"]["rmse"]
    assert (tmp_path / "temporal_mnist.png").stat().st_size


def test_cohort_example_has_lower_error_than_locf():
    output = run_python("examples/cohort.py", "--epochs=4", "--subjects=55").stdout
    rows = [line.split() for line in output.splitlines()]
    errors = {row[0]: row[1:3] for row in rows if row and row[0] in KINDS}
    assert len(errors) == 5
    for model_error, locf_error in errors.values():
        assert float(model_error) < float(locf_error)


@pytest.mark.parametrize(
    ("argument", "message"), [("--paper", "pass --mnist DIR"), ("--mnist=tests", "no MNIST files")]
)
def test_health_mnist_reports_invalid_arguments(tmp_path, argument, message):
    process = run_python(
        "examples/health_mnist.py", argument, "--out", tmp_path, expected_exit_code=2
    )
    assert message in process.stderr
