"""The configuration of JAX's persistent compilation cache."""

from types import SimpleNamespace

import pytest

from hlvae_jax.cli import compilation_cache


@pytest.fixture
def settings(tmp_path, monkeypatch):
    values = {"jax_compilation_cache_dir": None, "jax_compilation_cache_max_size": -1}
    config = SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(compilation_cache, "jax", SimpleNamespace(config=config))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return values


@pytest.mark.parametrize("mode", [0o700, 0o770])
def test_the_cache_is_enabled_only_in_a_private_directory(mode, settings, tmp_path):
    directory = tmp_path / "hlvae_jax"
    directory.mkdir()
    directory.chmod(mode)
    compilation_cache.enable_compilation_cache()
    actual = settings["jax_compilation_cache_dir"], settings["jax_compilation_cache_max_size"]
    assert actual == ((str(directory), 2**30) if mode == 0o700 else (None, -1))


def test_a_configured_size_limit_is_preserved(settings):
    settings["jax_compilation_cache_max_size"] = 1000
    compilation_cache.enable_compilation_cache()
    assert settings["jax_compilation_cache_max_size"] == 1000
