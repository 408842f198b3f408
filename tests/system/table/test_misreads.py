"""Fits to frames with composite ids, missing-value codes and rare dtypes."""

from decimal import Decimal

import numpy as np
import polars as pl

import hlvae_jax as hl
from tests.frames import compute_rmse, mask_at_random
from tests.unit.table.test_misreads import FRAME, SUBJECT_INDEX, make_two_site_frame


def test_composite_id_identifies_a_subject(tmp_path):
    frame = mask_at_random(make_two_site_frame(1), ["glucose"])
    estimator = hl.HLVAE(["site", "id"], "month", ["site"], ["glucose"], max_epochs=4)
    estimator.fit(frame).save(tmp_path / "m")
    model = hl.load(tmp_path / "m")
    imputed = model.impute(frame)
    assert compute_rmse(imputed["glucose"], FRAME["glucose"], frame["glucose"].isna()) < 0.45
    assert len(model.forecast(frame, times=[20]).point.groupby(["site", "id"])) == 120


def test_draws_avoid_missing_codes_and_fit_int128_and_decimal_dtypes():
    rng = np.random.default_rng(0)
    counts = rng.poisson(1.2, 600)
    missing_mask = rng.random(600) < 0.2
    dose = [
        None if is_missing else Decimal(f"{min(glucose + 4, 9.9):.1f}")
        for is_missing, glucose in zip(missing_mask, FRAME["glucose"], strict=True)
    ]
    frame = pl.DataFrame(
        {
            "id": pl.Series([2**100 + int(index) for index in SUBJECT_INDEX], dtype=pl.Int128),
            "month": FRAME["month"].to_numpy(),
            "count": pl.Series(counts).cast(pl.Int128),
            "dose": pl.Series(dose, dtype=pl.Decimal(2, 1)),
        }
    )
    model = hl.HLVAE(
        "id", "month", [], {"count": hl.Count(missing=0), "dose": "real"}, max_epochs=2
    )
    for draw in model.fit(frame).predict(frame).sample(3):
        assert draw.schema == frame.schema
        assert draw["count"].min() == 1
        assert draw["dose"].max() == Decimal("9.9")
        assert draw["dose"].null_count() == 0
