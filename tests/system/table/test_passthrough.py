"""Checkbox, free-text and record-number columns are not imputed, saved or reported."""

import pytest
from pandas.testing import assert_frame_equal

import hlvae_jax as hl
from hlvae_jax.table.reports import report
from tests.unit.table.test_screening import FRAME, PASSTHROUGH


@pytest.mark.filterwarnings("ignore:.*returned as it is")
def test_passthrough_values_are_excluded_from_the_saved_model_and_the_report(tmp_path):
    cases = {"died": "rare tick", "notes": "notes", "mrn": "long number"}
    frame = FRAME.assign(**{name: PASSTHROUGH[case][1] for name, case in cases.items()})
    with pytest.warns(UserWarning, match="returned as it is"):
        hl.HLVAE("id", "visit", ["age", "arm"], max_epochs=4).fit(frame).save(tmp_path / "model")
    model = hl.load(tmp_path / "model")
    prediction = model.predict(frame)
    for result in (prediction.filled, prediction.point, *prediction.sample(2)):
        assert_frame_equal(result[list(cases)], frame[list(cases)])
        assert result[["weight", "crp", "pain"]].notna().all(axis=None)
    page = report.render_report(model, frame, "Trial")
    assert "died (tick box)" in page
    for private_text in ("wife Ann", "HIV positive", "4830001"):
        assert private_text not in page
        assert private_text.encode() not in (tmp_path / "model").read_bytes()
