"""The sweep of the paper's benchmark, and its resumption."""

import json

import numpy as np
import paper
import pytest
from paper_suite import ppmi, protocols

from hlvae_jax import DivergenceError
from tests.unit.test_paper import COHORT, FRAME, write_cohort_files


@pytest.fixture
def run_sweep(tmp_path, monkeypatch, capsys):
    def run_command(*arguments):
        command = "paper.py", "--quick", "--results", tmp_path, *arguments
        monkeypatch.setattr("sys.argv", list(map(str, command)))
        paper.main()
        return capsys.readouterr()

    return run_command


def test_sweep_on_user_csv_reuses_cached_results(tmp_path, run_sweep):
    splits = ppmi.split_cohort(COHORT, protocols.QUICK.cohort.split, 20, 0)
    target_mask = splits.test["crp"].isna() & splits.truth["crp"].notna() & splits.held_out_mask
    frame_with_zero = FRAME.assign(crp=FRAME["crp"].mask(FRAME.index == target_mask.idxmax(), 0))
    csv_path, columns_path = write_cohort_files(tmp_path, frame_with_zero.to_csv(index=False))
    file_arguments = "--csv", csv_path, "--columns", columns_path
    arguments = *file_arguments, "--methods", "hi-vae-mixture", "--epochs=60"

    first_output = run_sweep(*arguments)
    second_output = run_sweep(*arguments)
    assert "done" in first_output.err
    assert "done" not in second_output.err
    assert first_output.out == second_output.out
    assert "the PPMI protocol on your file" in first_output.out

    (cache_path,) = (tmp_path / "runs").iterdir()
    records = json.loads(cache_path.read_text())["runs"]
    scores = {record["metric"]: record["value"] for record in records}
    assert "1 values outside the training support" in first_output.err
    assert np.isfinite(scores["positive_nll"])
    gaussian_entropy = np.log(2 * np.pi * np.e * FRAME["glucose"].var()) / 2
    assert scores["real_nll"] < gaussian_entropy


def test_interrupted_sweep_resumes_and_changed_inputs_invalidate_cache(
    tmp_path, run_sweep, monkeypatch
):
    called_methods = []

    def run_fake_experiment(cohort, missing_percent, size, method, seed, checkpoint_directory):
        called_methods.append(method)
        if len(called_methods) == 2:
            raise KeyboardInterrupt
        if size.epochs == 7 and method == "l-vae":
            raise DivergenceError("The loss became nan.")
        return [{"task": "future", "metric": "nrmse", "value": 0.1}]

    csv_path, columns_path = write_cohort_files(tmp_path, FRAME.to_csv(index=False))
    arguments = "--csv", csv_path, "--columns", columns_path, "--methods", "l-vae", "default"
    monkeypatch.setattr(ppmi, "run_experiment", run_fake_experiment)
    with pytest.raises(SystemExit, match="same command resumes"):
        run_sweep(*arguments)
    run_sweep(*arguments)
    assert called_methods == ["l-vae", "default", "default"]

    run_sweep(*arguments, "--epochs=9")
    write_cohort_files(tmp_path, FRAME[1:].to_csv(index=False))
    run_sweep(*arguments)
    assert len(called_methods) == 7

    with pytest.raises(SystemExit, match=r"l-vae-0-\w+ failed: The loss became nan"):
        run_sweep(*arguments, "--epochs=7")
    assert "7 epochs" in (tmp_path / "quick/tables.md").read_text(encoding="utf-8")
