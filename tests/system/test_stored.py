"""Files of every released format version open, and predict what their release predicted.

`expected.json` holds the results of the release that could first compute them. It is never
regenerated with later code.
"""

import json

import numpy as np
import pandas as pd
import pytest

import hlvae_jax as hl
from tests.paths import STORED

EXPECTED = json.loads((STORED / "expected.json").read_text(encoding="utf-8"))
EXPECTED_DISTRIBUTIONS = json.loads((STORED / "distributions.json").read_text(encoding="utf-8"))
COPY_COUNT, DRAW_COUNT = 25, 16

pytestmark = pytest.mark.filterwarnings("ignore:.*earlier release")


def read_truth():
    """Return two subjects' rows, which are complete."""
    return pd.read_csv(STORED / "visits.csv")[:12]


def read_input(file_name, model):
    if "rules" in file_name:
        return pd.read_csv(STORED / "rules.csv")
    truth = read_truth()
    return truth.assign(**{name: truth[name].mask(truth.index % 2 > 0) for name in model.schema})


def select_imputed_cells(result, frame):
    """Return the missing cells of `frame`, by column, as `result` has them. NaN becomes None."""
    cells = result.astype(object).where(result.notna(), None)
    missing_mask = frame.isna()
    return {name: cells[name][missing_mask[name]].tolist() for name in frame if name in cells}


def compute_draw_moments(model, frame, draw_count):
    """Return each draw's mean and standard deviation of each cell, shaped (draws, 2, cells).

    Copies of the subjects make many draws of each cell cheap. Labels count as level indices.
    """
    copies = pd.concat(
        frame.assign(id=frame["id"].astype(str) + f"-{copy_index}")
        for copy_index in range(COPY_COUNT)
    )
    moments = []
    for draw in model.predict(copies).sample(draw_count):
        columns = []
        for name in frame.columns[frame.isna().any()]:
            values = draw[name]
            if not pd.api.types.is_numeric_dtype(values):
                levels = model.schema[name].levels
                values = values.map({level: index for index, level in enumerate(levels)})
            by_copy = values.to_numpy(float).reshape(COPY_COUNT, -1)
            columns.append(by_copy[:, frame[name].isna()])
        cells = np.nan_to_num(np.hstack(columns), nan=-1)  # a rule can leave a cell missing
        moments.append([cells.mean(0), cells.var(0, ddof=1) ** 0.5])
    return np.array(moments)


def assert_cells_match(actual, expected):
    for name, values in expected.items():
        # Labels and cells that stay missing match exactly.
        approximate_values = [
            pytest.approx(value, 2e-3, 2e-3) if isinstance(value, float) else value
            for value in values
        ]
        assert actual[name] == approximate_values, name


@pytest.mark.parametrize("file_name", EXPECTED)
def test_points_and_densities_are_unchanged(file_name):
    model = hl.load(STORED / file_name)
    frame = read_input(file_name, model)
    prediction = model.predict(frame)
    expected = EXPECTED[file_name]
    assert_cells_match(select_imputed_cells(prediction.point, frame), expected["point"])
    log_densities = prediction.log_prob(read_truth())
    assert_cells_match(select_imputed_cells(log_densities, frame), expected["log_prob"])
    if "shares" in expected:
        np.testing.assert_allclose(model.effects().shares["share"], expected["shares"], atol=0.03)


@pytest.mark.parametrize("file_name", EXPECTED_DISTRIBUTIONS)
def test_intervals_and_draws_are_unchanged(file_name):
    model = hl.load(STORED / file_name)
    frame = read_input(file_name, model)
    expected = EXPECTED_DISTRIBUTIONS[file_name]
    prediction = model.predict(frame)
    results = prediction.filled, *prediction.interval(0.9)
    for summary, result in zip(("filled", "lower", "upper"), results, strict=True):
        assert_cells_match(select_imputed_cells(result, frame), expected[summary])

    # The reference has the mean and the standard deviation of each moment over 64 draws.
    mean = np.array(expected["draw_moments"])
    std = np.array(expected["draw_moment_spread"])
    standard_error = std * np.sqrt(1 / DRAW_COUNT + 1 / 64)
    difference = compute_draw_moments(model, frame, DRAW_COUNT).mean(0) - mean
    np.testing.assert_array_less(abs(difference), 5 * standard_error + 1e-3 * (1 + abs(mean)))


def test_the_stored_rules_are_of_every_kind():
    schema = hl.load(STORED / "v2-hlvae-rules.hlvae").schema
    kinds = {type(rule).__name__ for rule in schema.rules}
    assert kinds == {"Baseline", "Constant", "Equation", "Gate", "Identity", "Monotone"}
    assert schema.notes == EXPECTED_DISTRIBUTIONS["v2-hlvae-rules.hlvae"]["notes"]
