"""The command as a process: signals and its compilation cache."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli_support import MODEL_PATH

# Prints when it enters the function that its first argument names, and never returns from it.
PAUSING_SCRIPT = """
import sys, time, pydoc
from hlvae_jax import cli
owner, _, name = sys.argv.pop(1).rpartition(".")
def pause(*args, **kwargs):
    print("ready", flush=True)
    while True:
        try:
            time.sleep(1)
        except BaseException:
            pass
setattr(pydoc.locate(owner), name, pause)
sys.exit(cli.main())
"""


@pytest.mark.parametrize(
    ("function_name", "signal_number"),
    [
        ("hlvae_jax.cli.files.raw_table._match_headings", signal.SIGINT),
        ("os.fsync", signal.SIGTERM),
    ],
)
def test_a_signal_preserves_the_output_and_leaves_no_temporary_file(
    function_name, signal_number, tmp_path
):
    Path("out.csv").write_text("good")
    command = [
        sys.executable,
        "-c",
        PAUSING_SCRIPT,
        function_name,
        "impute",
        "in.csv",
        "--model",
        MODEL_PATH,
        "-o=out.csv",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal_number)
            assert process.communicate(timeout=30)[1] == "hlvae: error: Interrupted.\n"
        finally:
            process.kill()
    assert process.returncode == 128 + signal_number
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]
    assert Path("out.csv").read_text() == "good"


CACHING_SCRIPT = """
import jax
from hlvae_jax.cli import compilation_cache
compilation_cache._MAX_SIZE_BYTES = 100_000
compilation_cache.enable_compilation_cache()
jax.jit(lambda x: x + 1)(1.0)
"""


def test_a_full_cache_with_a_subdirectory_evicts_and_remains_enabled(tmp_path):
    directory = tmp_path / "hlvae_jax"
    directory.mkdir(0o700)
    (directory / "xla_gpu_per_fusion_autotune_cache_dir").mkdir()
    (directory / "old-cache").write_bytes(bytes(200_000))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", CACHING_SCRIPT], env=environment, check=True)
    assert not (directory / "old-cache").exists()
    assert list(directory.glob("jit_*-cache"))
