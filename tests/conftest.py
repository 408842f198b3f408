import gc
import os

import jax
import pytest
from hypothesis import settings

import hlvae_jax as hl
from tests.frames import OUTCOMES
from tests.paths import ROOT
from tests.shared_study import FRAME

# Tracing and compiling are most of the tests' time. The library's calls keep their options.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_include_full_tracebacks_in_locations", False)
gc.set_threshold(100_000)

# Workers and subprocesses compile many of the same programs, so they share one cache.
_CACHE_SETTINGS = {
    "jax_compilation_cache_dir": str(ROOT / ".pytest_cache" / "jax"),
    "jax_persistent_cache_min_compile_time_secs": 0.2,
}
for name, value in _CACHE_SETTINGS.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
# Each worker has one core, so further BLAS threads would only spin. Workers inherit this.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module")
def float64():
    """Enable 64-bit floats for comparisons with dense references. Other tests run in float32."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def model():
    """Return the default fit of the shared study. Tests must not modify it."""
    return hl.HLVAE("id", "month", ["arm"], OUTCOMES).fit(FRAME)


@pytest.fixture(scope="session")
def prediction(model):
    return model.predict(FRAME)
