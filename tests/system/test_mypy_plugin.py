"""The errors that mypy still reports after NumPy's overloads are merged."""

import re
import subprocess
import sys
from pathlib import Path

SOURCE = """
import numpy as np

def use_arrays(values: np.ndarray, indices: np.ndarray) -> None:
    np.cumsumm(values)  # attr-defined
    values.summ()  # attr-defined
    values[1:].summ()  # attr-defined
    values[indices[indices]].summ()  # attr-defined
    (values + values).summ()  # attr-defined
    np.zeros(3).summ()  # attr-defined
    values.sum(axes=0)  # call-overload
    np.exp(values, wher=True)  # call-overload
    np.concatenate()  # call-overload
    np.sum(values, axis="rows")  # call-overload
    values[1.5]  # call-overload
    use_arrays([1.0], indices)  # arg-type
    text: str = values * 2  # assignment
    array: np.ndarray = np.float32(values)
    scalar: float = values[0, 1] + values.max() + np.clip(1.0, 0, 2)
"""


def test_type_errors_are_reported_with_a_cold_and_a_warm_cache(tmp_path):
    expected = set()
    for line_number, line in enumerate(SOURCE.splitlines(), 1):
        _, _, error_code = line.partition("# ")
        if error_code:
            expected.add((str(line_number), error_code))
    source_path = tmp_path / "type_errors.py"
    source_path.write_text(SOURCE)
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", source_path]
    for _ in range(2):
        result = subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
        )
        actual = re.findall(
            r"type_errors.py:(\d+): error: .*\[([\w-]+)\]$", result.stdout, re.MULTILINE
        )
        assert set(actual) == expected, result.stdout + result.stderr
