"""Checkpoints, bounded memory, and reuse of compiled code."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from pandas.testing import assert_frame_equal

from hlvae_jax.core.training.checkpoints import Checkpoint
from tests.frames import make_estimator, mask_at_random, simulate_visits
from tests.paths import ROOT

FRAME = mask_at_random(simulate_visits([6, 2, 4] * 30))


def run_fit_until_killed(checkpoint_directory):
    """Fit, and SIGKILL the current process once two checkpoints exist. It runs in a subprocess."""
    original_save_fn = Checkpoint.save

    def save_and_kill_process(*args, **kwargs):
        original_save_fn(*args, **kwargs)
        if len(list(Path(checkpoint_directory).iterdir())) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    Checkpoint.save = save_and_kill_process
    make_estimator().fit(FRAME, checkpoints=checkpoint_directory)


@pytest.fixture(scope="module")
def model():
    return make_estimator().fit(FRAME)


def test_a_killed_fit_resumes_in_a_new_process_to_the_same_result(model, tmp_path):
    script = (
        "import sys; from tests.system.table.test_scale import run_fit_until_killed;"
        "run_fit_until_killed(sys.argv[1])"
    )
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    resumed = make_estimator().fit(FRAME, checkpoints=tmp_path)
    assert resumed.history == model.history
    assert_frame_equal(resumed.impute(FRAME), model.impute(FRAME), check_exact=True)
    changed = FRAME.assign(glucose=FRAME["glucose"].shift())
    mismatched_fits = [
        (make_estimator(learning_rate=0.02), FRAME, "correction"),
        (make_estimator(), changed, "joint"),
    ]
    for mismatched_model, frame, checkpoint_name in mismatched_fits:
        with pytest.raises(
            ValueError, match=rf"{checkpoint_name}\.npz is the checkpoint of a fit with other"
        ):
            mismatched_model.fit(frame, checkpoints=tmp_path)


def test_frame_of_similar_size_triggers_no_compilation(model, caplog):
    def compute_predictions(model, frame):
        prediction = model.predict(frame)
        return prediction.point, prediction.interval(), prediction.sample(1)

    compute_predictions(model, FRAME)
    similar_frame = mask_at_random(simulate_visits([6, 2, 4] * 32, seed=1))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        compute_predictions(make_estimator().fit(similar_frame), similar_frame)
        compute_predictions(model, similar_frame[:3])
    assert "Compiling" not in caplog.text


def test_chunked_prediction_equals_unchunked_prediction(model, monkeypatch):
    frame = FRAME.sample(frac=1, random_state=0)
    frame[frame["id"] == "site0-p3"] = simulate_visits([6, 2, 4] * 30)

    def compute_summaries():
        prediction = model.predict(frame)
        tables = prediction.point, *prediction.interval(), prediction.probabilities("relapse")
        return *tables, prediction.log_prob(simulate_visits([6, 2, 4] * 30).loc[frame.index])

    unchunked_summaries = compute_summaries()
    monkeypatch.setattr("hlvae_jax.core.data.dataset._MAX_SLICE_INPUTS", 200)
    for actual, expected in zip(compute_summaries(), unchunked_summaries, strict=True):
        assert_frame_equal(actual, expected, rtol=1e-4, atol=1e-5)
    (draw,) = model.predict(frame).sample(1)
    assert draw.notna().all(axis=None)
    assert_frame_equal(draw.where(frame.notna()), frame)
