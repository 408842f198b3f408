"""With no declarations, ordinary columns and series get accurate, calibrated predictions."""

import pytest
from draws_suite import columns

COVERAGE = {"covers": (0.8, 1)}
WIDTH_BOUNDS = {f"width at {horizon}": (0.7, 1.3) for horizon in (1, 10, 100, "a third")}
# The lower and upper bound of each metric, for the cases whose names start with these prefixes.
BOUNDS_BY_PREFIX = {
    ("whole",): {"width": (3.3, 4.7)} | COVERAGE,
    ("score",): {"largest / top": (1, 1), "whole": (1, 1), "excess at top": (-0.07, 0.07)},
    ("straight", "gentle", "proportional", "exponential"): {"point / truth": (0.95, 1.05)}
    | COVERAGE,
    ("one series", "falling"): {"error / interpolation": (0, 0.9), "bias": (0, 0.4)} | COVERAGE,
    ("one walk", "four"): WIDTH_BOUNDS | {"error / interpolation": (0, 1.02)},
    ("steady",): WIDTH_BOUNDS,
    ("weekly", "yearly", "cycle"): {"error": (0, 1.25)} | COVERAGE,
    ("typo",): {"fill": (77, 79), "expected": (76, 80), "named alone": (1, 1)},
    ("below", "above"): {"within": (1, 1), "bias": (-0.2, 0.2)} | COVERAGE,
}
CASES = {
    case: bounds
    for case in columns.CASES
    for prefixes, bounds in BOUNDS_BY_PREFIX.items()
    if case.startswith(prefixes)
}


@pytest.mark.parametrize("case", CASES)
def test_metrics_are_within_their_bounds(case):
    metrics = columns.CASES[case](0)
    for metric, (lower, upper) in CASES[case].items():
        assert lower <= metrics[metric] <= upper, metric
