"""The column names of wide tables."""

import pytest

from hlvae_jax.table.frames import wide


def test_time_suffixes_are_parsed_and_ambiguous_ones_are_refused():
    names = ["id", "vit_d_0.5", "vit_d_2", "HAMD17.1", "HAMD17.2"]
    assert list(
        wide.find_repeated_columns(names, ["vit_d", "hamd17"], infer_stems=False).values()
    ) == [
        ("vit_d", "0.5"),
        ("vit_d", "2"),
        ("hamd17", "1"),
        ("hamd17", "2"),
    ]
    actual = wide.find_repeated_columns(
        ["y_baseline", "y_week_12", "x_baseline", "x_week_12", "a1c"], [], infer_stems=True
    )
    assert (actual["y_week_12"], len(actual)) == (("y", "week_12"), 4)
    assert wide.find_repeated_columns(["Score_0", "score_4"], [], infer_stems=True)["score_4"] == (
        "Score",
        "4",
    )
    with pytest.raises(ValueError, match="'item3', so it may count items"):
        wide.find_repeated_columns(["y1", "y2", "item1", "item2", "item3"], [], infer_stems=True)
