"""The command's persistent compilation cache. Compilation dominates its time on a small file."""

import os
from pathlib import Path

import jax

_MAX_SIZE_BYTES = 2**30


def enable_compilation_cache() -> None:
    """Configure JAX's cache in a private directory, unless the user has configured one.

    JAX executes the cache's entries, so a directory that another user can access is not used.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None or not hasattr(os, "getuid"):
        return
    try:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        directory = cache_home / "hlvae_jax"
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.lstat()
    except OSError, RuntimeError:  # the home directory is undefined or read-only
        return
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        return
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_max_size"] == -1:  # JAX's default: unlimited
        jax.config.update("jax_compilation_cache_max_size", _MAX_SIZE_BYTES)
