"""Checkpoints, from which an interrupted fit resumes. They use the file format of `archive`."""

import hashlib
import os
import re
import warnings
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter

import jax
import numpy as np
from jaxtyping import PyTree

from hlvae_jax.core.backend.devices import is_prng_key
from hlvae_jax.core.training import archive

_FORMAT = "hlvae_jax.checkpoint", 1
# The interval between saves, over the duration of the last one. Saving then takes at most 5%.
_SAVE_INTERVAL_FACTOR = 20
_REMEDY = "Delete it, or choose another path."


def compute_fingerprint(description: PyTree) -> str:
    """Return a SHA-256 digest of the leaves of `description`, which is equal in every process.

    An array contributes its bytes, and any other leaf its `repr` without memory addresses.
    """
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(description):
        if isinstance(leaf, np.ndarray | jax.Array):
            digest.update(_to_numpy(leaf).ravel().view(np.uint8).data)
        else:
            digest.update(re.sub(r" at 0x\w+", "", repr(leaf)).encode())
    return digest.hexdigest()


def require_writable(directory: str | os.PathLike[str]) -> None:
    """Create `directory`, and raise `ValueError` if checkpoints cannot be written in it."""
    if jax.process_index() != 0:  # only the first process writes
        return
    path = Path(directory).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path).close()
    except OSError as error:
        raise ValueError(
            f"Checkpoints cannot be written in {directory} ({error.strerror}). "
            "Choose a directory that you can write to."
        ) from error


class Checkpoint:
    """The checkpoint file at `path`, which belongs to the fit with this `fingerprint`.

    The file holds the leaves of a pytree, but not its structure. If `is_writer` is false, as in
    all processes but the first, `save` does nothing.
    """

    def __init__(self, path: str | os.PathLike[str], fingerprint: str, *, is_writer: bool) -> None:
        self._path = Path(path).expanduser()
        self._fingerprint = fingerprint
        self._is_writer = is_writer
        self._next_save_time = 0.0

    def load(self, template: PyTree) -> PyTree | None:
        """Return the saved arrays in the structure of `template`, or None if there is no file.

        Raise `ValueError` if the file is damaged, has another format or belongs to another fit.
        """
        if not self._path.exists():
            return None
        template_leaves, structure = jax.tree.flatten(template)
        try:
            manifest, saved_leaves = archive.read_archive(self._path, _FORMAT)
            if manifest["fingerprint"] == self._fingerprint:
                leaves = map(_deserialize_leaf, saved_leaves, template_leaves, strict=True)
                return jax.tree.unflatten(structure, leaves)
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self._path} is not a complete checkpoint, or another version of hlvae_jax "
                f"wrote it. {_REMEDY}"
            ) from error
        raise ValueError(
            f"{self._path} is the checkpoint of a fit with other data, settings or code. {_REMEDY}"
        )

    def save(self, arrays: PyTree, *, force: bool) -> None:
        """Replace the file atomically with `arrays`, if the save interval has passed or `force`."""
        is_due = force or perf_counter() >= self._next_save_time
        if not (self._is_writer and is_due):
            return
        start_time = perf_counter()
        leaves = [_serialize_leaf(leaf) for leaf in jax.tree.leaves(arrays)]
        try:
            archive.write_archive(self._path, _FORMAT, {"fingerprint": self._fingerprint}, leaves)
        except OSError as error:  # a failed checkpoint must not abort the fit
            warnings.warn(
                f"Could not write {self._path} ({error}); training continues.", stacklevel=2
            )
        end_time = perf_counter()
        self._next_save_time = end_time + _SAVE_INTERVAL_FACTOR * (end_time - start_time)


def _to_numpy(leaf: PyTree) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if is_prng_key(leaf) else leaf)


def _serialize_leaf(leaf: PyTree) -> np.ndarray:
    """Return `leaf` as an array that `archive` accepts.

    A typed PRNG key becomes its key data. An unsupported dtype, such as bfloat16, is viewed as
    bytes along a new last axis.
    """
    array = _to_numpy(leaf)
    return array if archive.supports_dtype(array.dtype) else array[..., None].view(np.uint8)


def _deserialize_leaf(saved: np.ndarray, template: PyTree) -> PyTree:
    """Invert `_serialize_leaf`, for a leaf with the dtype of `template`."""
    if is_prng_key(template):
        return jax.random.wrap_key_data(jax.device_put(saved), impl=jax.random.key_impl(template))
    dtype = np.dtype(getattr(template, "dtype", type(template)))  # a Python number has no dtype
    return saved if archive.supports_dtype(dtype) else saved.view(dtype)[..., 0]
