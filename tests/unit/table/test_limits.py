"""Very wide and very long frames."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import hlvae_jax as hl
from hlvae_jax.table.frames.adapters import wrap_frame


@pytest.mark.filterwarnings("error")
def test_assigning_many_columns_preserves_order_without_a_warning():
    table = wrap_frame(pd.DataFrame({"id": [1, 2], "y7": [0, 0]}, index=[5, 5]))
    wide_frame = table.assign_columns(
        {f"y{index}": table.build_series([index, -index]) for index in range(300)}
    )
    assert list(wide_frame) == ["id", "y7", *(f"y{index}" for index in range(300) if index != 7)]
    assert wide_frame.loc[5, ["y7", "y299"]].to_numpy().tolist() == [[7, 299], [-7, -299]]


def test_exact_inference_rejects_a_million_rows_before_parsing():
    frame = pd.DataFrame({"id": range(10**6), "month": None, "glucose": None})
    with pytest.raises(ValueError, match=r"at most 5,000, not 1,000,000\. Use structured"):
        hl.HLVAE("id", "month", inference="exact").fit(frame)


def test_imputing_an_arrow_dictionary_preserves_other_nulls():
    dtype = pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))
    labels = pd.Series(["x", None, "y", None], dtype=dtype)
    table = wrap_frame(pd.DataFrame({"label": pd.concat([labels[:2], labels[2:]])}))
    actual = table.replace_values("label", np.array([1]), np.array(["z"], object), widen=False)
    assert actual.tolist() == ["x", "z", "y", pd.NA]
