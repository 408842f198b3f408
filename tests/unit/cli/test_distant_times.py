"""The remedy that the command gives for a distant time works as typed."""

import re

import pandas as pd
import pytest

from hlvae_jax.cli import error_hints
from hlvae_jax.table.frames.errors import InputError
from tests.cli_support import prepare_input
from tests.frames import make_trial

FRAME = make_trial()
DATES = (pd.Timestamp("2023-01-02") + pd.to_timedelta(30 * FRAME["visit"], "D")).astype(str)


@pytest.mark.parametrize(("times", "time"), [(FRAME["visit"], 999), (DATES, "2203-01-02")])
def test_valid_accepts_a_distant_time(times, time):
    FRAME.assign(visit=times.mask(FRAME.index == 7, time)).to_csv("in.csv", index=False)

    def infer_schema(*options):
        model, parsed_table = prepare_input("in.csv", "--subject=id", "--time=visit", *options)
        return model.to_core(parsed_table.frame).schema

    with pytest.raises(InputError, match=str(time)) as caught:
        infer_schema()
    value = re.search(r"--valid='?([^']+)'?\.$", error_hints.format_message(caught.value))[1]
    time_covariate = infer_schema(f"--valid={value}").time
    assert time_covariate.observed_range[1] > time_covariate.shift + 10 * time_covariate.scale
