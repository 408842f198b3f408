"""Sample tables and helpers for the tests of the `hlvae` command."""

import csv
import resource
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

from hlvae_jax import cli
from hlvae_jax.cli import arguments, inputs
from tests.paths import STORED

MODEL_PATH = STORED / "v2-hlvae.hlvae"
VISITS = pd.read_csv(STORED / "visits.csv")
VISIT_DATES = pd.to_datetime(VISITS["date"])
VISITS_CSV = VISITS.to_csv(index=False)
VISIT_ROLES = "--subject", "id", "--time", "date", "--covariates", "sex,age"
GROUPED_COSTS = VISITS["cost"].map("{:,.1f}".format, na_action="ignore")
EUROPEAN_CSV = VISITS.assign(
    cost=GROUPED_COSTS.str.translate(str.maketrans(",.", ".,")),
    date=VISIT_DATES.dt.strftime("%d.%m.%Y"),
).to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")

TRIAL_ROLES = "--subject=id", "--time=visit", "--covariates=arm,base", "--ignore=note"
GRADE_LABELS = {1: "mild", 2: "moderate", 3: "severe"}
READSTAT_FORMATS = {".zsav": "sav", ".xpt": "xport"}


def generate_trial(subject_count=56):
    rng = np.random.default_rng(0)
    row_count = 4 * subject_count
    subject, visit = np.divmod(np.arange(row_count), 4)
    level = rng.normal(size=subject_count)[subject]
    arm = np.where(subject % 2, "a", "b")
    frame = pd.DataFrame({"id": subject, "visit": visit + 1, "arm": arm})
    frame["base"] = (20 + 4 * level).round()
    frame["note"] = "=1+1"
    frame["score"] = (20 + 4 * level + rng.normal(0, 3, row_count)).round()
    frame["change"] = frame["score"] - frame["base"]
    frame["grade"] = 1.0 + np.digitize(level + rng.normal(size=row_count), [-0.5, 0.5])
    frame.loc[rng.random(row_count) < 0.2, ["score", "change", "grade"]] = np.nan
    return frame


def pivot_trial(frame):
    wide = frame.pivot(index=["id", "arm", "base", "note"], columns="visit")
    return wide.set_axis([f"{name}_{visit}" for name, visit in wide], axis=1).reset_index()


CODED_TRIAL = generate_trial()
TRIAL = CODED_TRIAL.assign(grade=CODED_TRIAL["grade"].map(GRADE_LABELS))
WIDE_TRIAL = pivot_trial(TRIAL)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """An empty working directory, apart from `in.csv`."""
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(VISITS_CSV, encoding="utf-8")


def run_command(*argv):
    return cli.main(list(map(str, argv)))


def prepare_input(path, *options):
    """Return the unfitted model and the parsed file."""
    parsed_options = arguments.build_parser().parse_args(
        ["impute", str(path), "-o=out.csv", *options]
    )
    return inputs.prepare_inputs(parsed_options)


def copy_table(input_path, output_path, *options):
    """Read and write a table as `impute` does, with no model. Return what a model would get."""
    _, parsed_table = prepare_input(input_path, *(options or ["--subject=id", "--time=visit"]))
    parsed_table.write_cells(Path(output_path), parsed_table.source.raw_cells)
    return parsed_table.frame


def format_visits(**columns):
    return VISITS.assign(**columns).to_csv(index=False)


def read_csv_cells(path, **dialect):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return np.array(list(csv.reader(file, **dialect)))


def write_statistical(frame, path, **options):
    suffix = Path(path).suffix
    getattr(pyreadstat, f"write_{READSTAT_FORMATS.get(suffix, suffix[1:])}")(frame, path, **options)


def read_statistical(path, **options):
    suffix = Path(path).suffix
    return getattr(pyreadstat, f"read_{READSTAT_FORMATS.get(suffix, suffix[1:])}")(path, **options)


def read_stored_values(path):
    """Return the numbers that a file stores, with its missing codes, and its metadata."""
    options = {} if Path(path).suffix == ".xpt" else {"user_missing": True}
    options |= {"disable_datetime_conversion": True, "output_format": "dict"}
    columns, metadata = read_statistical(path, **options)
    return pd.DataFrame(columns), metadata


def build_typed_table():
    frame = VISITS.assign(
        date=VISIT_DATES.dt.tz_localize("Asia/Tokyo"),
        sex=VISITS["sex"].astype("category"),
        smoker=pd.Categorical(VISITS["smoker"], ["yes", "no", "unused"]),
        events=VISITS["events"].astype("UInt8"),
        wait=pd.to_timedelta(VISITS.index, "h"),
        t=2**53 + 1,
        T=[[1, 2]] * len(VISITS),
    )
    table = pa.Table.from_pandas(frame.set_axis(VISITS.index[::-1].to_numpy() ** 2))
    # Most imputed values would exceed 9.9, the maximum of this type.
    cost = [None if np.isnan(value) else Decimal("9.9") for value in VISITS["cost"]]
    cost_index = table.schema.get_field_index("cost")
    return table.set_column(cost_index, "cost", pa.array(cost, pa.decimal128(2, 1)))


@contextmanager
def limit_file_size(max_bytes):
    """Make write() fail beyond `max_bytes`, as it does on a full disk."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def list_shorter_sizes(size, count=12):
    """Return sizes below `size`: evenly spaced ones, record boundaries and the last bytes."""
    spaced_sizes = np.linspace(0, size - 1, count, dtype=int).tolist()
    record_boundaries = [size - 80, size - 160]
    sizes = {*spaced_sizes, *record_boundaries, *range(size - count, size)}
    return sorted(value for value in sizes if value >= 0)


def list_directory():
    return sorted(path.name for path in Path().iterdir())
