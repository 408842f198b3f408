"""The subcommands, with one shared fit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import hlvae_jax as hl
from tests.cli_support import (
    EUROPEAN_CSV,
    VISITS,
    build_typed_table,
    format_visits,
    limit_file_size,
    read_csv_cells,
    run_command,
)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("visits") / "model.hlvae"
    hl.HLVAE("id", "date", ["sex", "age"], max_epochs=4).fit(VISITS).save(path)
    return path


def test_impute_preserves_observed_text_and_uses_its_number_format(model_path):
    Path("in.csv").write_text(EUROPEAN_CSV, encoding="utf-8", newline="")
    assert run_command("impute", "in.csv", "--model", model_path, "-o", "out.csv") == 0
    before, after = (read_csv_cells(name, delimiter=";") for name in ("in.csv", "out.csv"))
    assert (after[before != ""] == before[before != ""]).all()
    assert (after != "").all()
    actual = pd.read_csv("out.csv", sep=";", decimal=",")
    expected = hl.load(model_path).impute(VISITS)
    np.testing.assert_allclose(actual["glucose"], expected["glucose"], atol=0.0051)
    assert actual["smoker"].equals(expected["smoker"])


def test_draws_are_written_in_the_long_format_of_mice(model_path):
    assert (
        run_command("impute", "in.csv", "--model", model_path, "--draws", 2, "-o", "out.csv") == 0
    )
    long_frame = pd.read_csv("out.csv", keep_default_na=False, na_values="NA")
    blocks = [
        block.drop(columns=".imp").set_index(".id") for _, block in long_frame.groupby(".imp")
    ]
    assert_frame_equal(blocks[0], VISITS.set_axis(VISITS.index + 1), check_names=False)
    assert [block.notna().all(axis=None) for block in blocks] == [False, True, True]
    assert not blocks[1].equals(blocks[2])


def test_a_quoted_cell_may_contain_line_breaks(model_path):
    notes = np.resize(["one, two\n3, 4", 'said "no"', "a\rb"], 120)
    Path("in.csv").write_text("\ufeff" + format_visits(note=notes), encoding="utf-8", newline="")
    assert run_command("impute", "in.csv", "--model", model_path, "-o", "out.csv") == 0
    assert read_csv_cells("out.csv")[1:, -1].tolist() == notes.tolist()
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbfid,")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_a_compressed_file_is_read_and_written(model_path, suffix):
    VISITS.to_csv(f"in.csv.{suffix}", index=False)
    assert (
        run_command("impute", f"in.csv.{suffix}", "--model", model_path, "-o", f"out.csv.{suffix}")
        == 0
    )
    assert pd.read_csv(f"out.csv.{suffix}").count().tolist() == [120] * VISITS.shape[1]


def test_parquet_schema_and_observed_values_are_preserved(model_path):
    pq.write_table(build_typed_table(), "in[1].parquet")
    assert run_command("impute", "in[1].parquet", "--model", model_path, "-o", "out.parquet") == 0
    before, after = (pq.ParquetFile(path).read() for path in ("in[1].parquet", "out.parquet"))
    assert after.schema.equals(before.schema, check_metadata=True)
    for old, new in zip(before.to_pylist(), after.to_pylist(), strict=True):
        assert None not in new.values()
        assert all(value is None or value == new[name] for name, value in old.items())
    assert (
        run_command("impute", "in[1].parquet", "--model", model_path, "--draws=2", "-o", "long.pq")
        == 0
    )
    assert pq.read_table("long.pq").schema.types[2:] == before.schema.types
    assert run_command("impute", "in[1].parquet", "--model", model_path, "-o", "out.csv") == 0
    assert pd.read_csv("out.csv")["t"][0] == 2**53 + 1


def test_csv_becomes_typed_parquet(model_path):
    assert run_command("impute", "in.csv", "--model", model_path, "-o", "out.parquet") == 0
    assert pd.read_parquet("out.parquet")["glucose"].dtype == float


@pytest.mark.parametrize("suffix", ["xpt", "zsav"])
def test_a_truncated_write_gives_status_1_and_its_cause(model_path, suffix, capsys):
    path = Path(f"out.{suffix}")
    command = "impute", "in.csv", "--model", model_path, "-o", path
    assert run_command(*command) == 0
    previous_content = path.read_bytes()
    capsys.readouterr()
    with limit_file_size(len(previous_content) - 80):
        status = run_command(*command)
    assert (status, capsys.readouterr().err) == (1, f"hlvae: error: {path}: File too large.\n")
    assert path.read_bytes() == previous_content
