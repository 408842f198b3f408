"""The command's messages about convergence, for a stored model with synthetic traces."""

import re
from pathlib import Path

import pandas as pd
import pytest

from hlvae_jax.core.copula.diagnostics import Status
from tests.cli_support import VISIT_ROLES, run_command
from tests.synthetic_traces import load_with_run, replace_training

FIT_OPTIONS = *VISIT_ROLES, "--outcomes=glucose,events,smoker,stage"
MODEL_OPTIONS = "in.csv", "--model=model.hlvae"


def test_fit_prints_the_convergence_of_each_sampler(monkeypatch, capsys):
    model = load_with_run(Status.CONVERGED, auxiliary_failures=[(0, "mean")])
    replace_training(monkeypatch, model)
    assert run_command("fit", "in.csv", *FIT_OPTIONS, "-o=model.hlvae") == 0
    warning, *_, main_line, auxiliary_line, _ = capsys.readouterr().err.splitlines()
    assert re.fullmatch("hlvae: warning: .*column 'age'.*higher --epochs, .*", warning)
    diagnostics = model.diagnostics.query("column != 'age'")
    assert main_line == (
        "The sampler converged: 4 chains of 64 draws, "
        f"largest R-hat {diagnostics['r_hat'].max():.2f}, "
        f"smallest effective sample size {diagnostics['effective_sample_size'].min():.0f}."
    )
    assert auxiliary_line.startswith("The sampler of the missing covariates reached its step limit")


@pytest.mark.parametrize(
    ("status", "severity", "exit_status"),
    [(Status.NOT_CONVERGED, "error", 1), (Status.TRUNCATED, "warning", 0)],
)
def test_draws_of_an_unconverged_model_name_the_option(status, severity, exit_status, capsys):
    load_with_run(status, [(0, "trend")]).save("model.hlvae")
    assert run_command("impute", *MODEL_OPTIONS, "--draws=1", "-o=out.csv") == exit_status
    line = capsys.readouterr().err.splitlines()[0]
    assert re.fullmatch(f"hlvae: {severity}: .*column 'glucose'.*higher --epochs.*", line)
    assert Path("out.csv").exists() == (exit_status == 0)


def test_trajectories_leave_out_unconverged_outcomes_and_fail_if_none_remains(capsys):
    load_with_run(Status.NOT_CONVERGED, [(0, "trend"), (3, "mean")]).save("model.hlvae")
    assert run_command("trajectories", *MODEL_OPTIONS, "-o=out.csv") == 0
    assert set(pd.read_csv("out.csv")["outcome"]) == {"events", "smoker"}
    assert re.findall(r"'(\w+)' is left out.*--epochs", capsys.readouterr().err) == [
        "glucose",
        "stage",
    ]
    load_with_run(Status.INTERRUPTED, None).save("model.hlvae")
    assert run_command("trajectories", *MODEL_OPTIONS, "-o=out.csv") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("Fit again without interrupting.")


@pytest.mark.parametrize(
    ("status", "failures", "omitted_count"),
    [(Status.NOT_CONVERGED, [(0, "trend")], 1), (Status.INTERRUPTED, None, 4)],
)
def test_the_report_of_an_unconverged_model_renders(status, failures, omitted_count, monkeypatch):
    model = load_with_run(status, failures)
    model.save("model.hlvae")
    replace_training(monkeypatch, model)
    assert run_command("report", *MODEL_OPTIONS, "-o=out.html") == 0
    html = Path("out.html").read_text("utf-8")
    assert re.search("What needs attention</h2><ul><li>The sampler[^<]*before it converged", html)
    assert html.count("The mean trajectory is not shown") == omitted_count
    section = html.partition("<h2>Convergence</h2>")[2].partition("</section>")[0]
    assert "before it converged" in section
    assert ("<img" in section) == ("r hat" in section) == (failures is not None)
