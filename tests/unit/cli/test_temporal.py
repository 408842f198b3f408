"""The encodings of dates and durations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hlvae_jax.cli.files.statistical import temporal


@pytest.mark.parametrize("display_format", ["%tc", "%tcHH:MM", "%td", "%tw", "%tm", "%tq", "%th"])
@given(st.lists(st.integers(-3000, 3000) | st.none(), min_size=1, max_size=5))
def test_encode_inverts_decode(display_format, counts):
    encoding = temporal.parse_display_format("Stata", display_format)
    numbers = pd.Series(counts, dtype=float)
    np.testing.assert_array_equal(encoding.encode_times(encoding.decode_times(numbers)), numbers)


@pytest.mark.parametrize(
    ("date", "expected"), [("1960-03-01", (2, "%tm")), ("1960-01-16", (15, "%td"))]
)
def test_a_format_is_replaced_only_if_it_would_change_a_date(date, expected):
    numbers, display_format = temporal.encode_column(
        pd.to_datetime(pd.Series([date])), "Stata", "%tm"
    )
    assert (numbers[0], display_format) == expected
