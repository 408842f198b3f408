"""Invalid input gives one line on standard error before any training, and writes nothing."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import hlvae_jax as hl
from hlvae_jax.cli import error_hints
from hlvae_jax.table.frames.errors import Remedy
from tests.cli_support import (
    EUROPEAN_CSV,
    MODEL_PATH,
    TRIAL,
    TRIAL_ROLES,
    VISIT_ROLES,
    VISITS,
    VISITS_CSV,
    format_visits,
    list_directory,
    run_command,
)

STRAY_QUOTE_NOTES = [{2: "<felt dizzy", 12: "lesion 2>"}.get(n, "") for n in range(120)]
STRAY_QUOTES_CSV = format_visits(note=STRAY_QUOTE_NOTES).translate(str.maketrans("<>", '""'))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (VISITS_CSV, ["-o", "./in.csv"], "never overwritten"),
        (VISITS_CSV, ["-o", "."], "Cannot write a file"),
        (VISITS_CSV, ["--time", "dates"], "Did you mean 'date'"),
        (VISITS_CSV, ["--model", MODEL_PATH], "--subject is fixed by the saved model"),
        (VISITS_CSV, ["--outcomes", "smoker:ordinal"], "smoker:ordinal:low<middle<high"),
        (VISITS_CSV, ["--outcomes", "cost:real:1"], "Cannot read 'cost:real:1'"),
        (VISITS_CSV, ["--outcomes", "cost:postive"], "ends in no kind"),
        (EUROPEAN_CSV.replace("\r\n", "\n").replace(";;", ";#DIV/0!;", 1), [], "holds '#DIV/0!'"),
        (format_visits(smoker=VISITS["smoker"].fillna("NA")), [], "--valid=NA if it is a label"),
        (VISITS_CSV, ["--icdkgp"], "takes one column"),
        (format_visits(glucose=VISITS["glucose"].fillna(-999)), [], "pass --missing=-999"),
        (
            format_visits(glucose=VISITS["glucose"].astype(object).mask(VISITS.index == 3, "<LOD")),
            [],
            "'<LOD' in row 5",
        ),
        (VISITS_CSV.replace("\nP03,", "\nP03,1,2,", 1), [], "Line 14 has more cells"),
        (VISITS_CSV.replace("\nP03,", '\nP03,"', 1), [], "stray quote"),
        (VISITS_CSV.replace("\nP03,", "\n", 1), [], "Line 14 has 11 cells"),
        (VISITS_CSV[:-20], [], "Line 121 has"),
        (VISITS_CSV[: VISITS_CSV.rindex("\nP") + 3], [], "Line 121 has 1 cells"),
        (STRAY_QUOTES_CSV, ["--ignore=note"], "opens in line 4 and closes in line 14"),
        (
            format_visits(glucose=VISITS["glucose"].mask(VISITS.index == 3, -999)),
            [],
            "--missing=-999",
        ),
        (format_visits(sbp=[f"{90 + n % 17:03}" for n in range(120)]), [], "sbp:real or sbp:cat"),
        (
            format_visits(date=np.resize(["2020.1", "2020.2", "2021.1"], 120)),
            [],
            "%Y.%m if they are",
        ),
        (VISITS_CSV.replace("glucose", "cost"), [], "several columns called 'cost'"),
        (VISITS_CSV.splitlines()[0], [], "has no rows"),
        ("", [], "No row of the file names"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_invalid_input_prints_one_line_and_writes_nothing(text, options, message, capsys):
    Path("in.csv").write_text(text, encoding="utf-8")
    assert run_command("impute", "in.csv", "-o", "out.csv", *VISIT_ROLES, *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_text(encoding="utf-8") for path in Path().iterdir()] == [text]


@pytest.mark.parametrize("name", ["utf-9", "undefined", "hex"])
def test_an_unknown_encoding_gets_one_line(name, capsys):
    with pytest.raises(SystemExit):
        run_command("impute", "in.csv", "-o", "out.csv", *VISIT_ROLES, "--encoding", name)
    assert "is no encoding" in capsys.readouterr().err


def test_every_remedy_has_a_command_line_hint():
    fields = {"column": "the frame", "site": "site", "code": -999, "value": "{x}", "max_levels": 5}
    fields |= dict.fromkeys(["rule", "fixed", "free"], "free(x)")
    for remedy in Remedy:
        error = hl.InputError("Column 'the frame' holds '{x}'.", remedy, **fields)
        assert str(pickle.loads(pickle.dumps(error))) == str(error)
        message = error_hints.format_message(error)
        assert message.startswith(error.problem)
        assert not re.search(r"hl\.|pandas|=\[", message)
        assert message != str(error)


def test_a_link_to_an_input_is_not_overwritten_either():
    Path("link.hlvae").symlink_to(shutil.copy(MODEL_PATH, "model.hlvae"))
    assert run_command("impute", "in.csv", "--model", "model.hlvae", "-o", "link.hlvae") == 1


def test_a_name_that_the_output_cannot_hold_is_refused_before_training(capsys):
    TRIAL.rename(columns={"score": "the score"}).to_csv("in.csv", index=False)
    assert run_command("impute", "in.csv", *TRIAL_ROLES, "-o", "out.dta") == 1
    assert "Stata cannot hold this table" in capsys.readouterr().err
    assert list_directory() == ["in.csv"]


@pytest.mark.parametrize(
    ("command", "output_name", "expected_suffix"),
    [
        ("impute", "out.json", ".csv"),
        ("impute", "out.rds", ".csv"),
        ("impute", "out.feather", ".parquet"),
        ("impute", "out.xls", ".xlsx"),
        ("impute", "out.dta.gz", ".csv.gz"),
        ("report", "out.pdf", ".html"),
        ("fit", "out.csv", ".hlvae"),
    ],
)
def test_the_suffix_of_another_format_is_refused(command, output_name, expected_suffix, capsys):
    assert run_command(command, "in.csv", *VISIT_ROLES, "--epochs=2", "-o", output_name) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "End -o in" in line
    assert repr(expected_suffix) in line
    assert list_directory() == ["in.csv"]
