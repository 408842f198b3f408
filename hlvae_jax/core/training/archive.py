"""The file format of estimators, states and checkpoints: a zip of a JSON manifest and `.npy` files.

The manifest mirrors the tree of arrays, with each array replaced by the name of its zip member.
Nothing is pickled, so reading a file runs no code.
"""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from hlvae_jax.core.training.migrations import migrate_state
from hlvae_jax.core.training.steps import Optimizer, StaticValue, TrainState
from hlvae_jax.files import write_atomically

_MANIFEST_NAME = "manifest.json"
_STATE_FORMAT = "hlvae_jax.state", 2

FilePath = str | os.PathLike[str]
Format = tuple[str, int]  # the name and the latest version


def save(path: FilePath, state: TrainState) -> None:
    """Write `state` to one file, atomically. The model is code, and is not saved.

    Parameters
    ----------
    path
        The file to write, which `load` reads.
    state
        The state of any model. Its parameters and buffers are nested dicts and lists of arrays.

    Examples
    --------
    >>> core.save("state.zip", state)
    """
    arrays = {
        "params": state.params,
        "buffers": state.buffers,
        "optimizer": jax.tree.leaves(state.opt_state),
    }
    write_archive(path, _STATE_FORMAT, {}, arrays)


def load(path: FilePath, optimizer: Optimizer | None = None) -> TrainState:
    """Read a state that `save` wrote. No code in the file is run.

    Parameters
    ----------
    path
        The file to read.
    optimizer
        The optimizer that the state was trained with. It is needed only to resume training.

    Returns
    -------
    The `TrainState`, with its arrays on the host.

    Examples
    --------
    >>> core.save("state.zip", state)
    >>> core.predict(model, core.load("state.zip"), latents).shape
    (300, 2)
    """
    manifest, arrays = read_archive(path, _STATE_FORMAT)
    state = TrainState(arrays["params"], arrays["buffers"], ())
    if optimizer is not None:
        expected_leaves, structure = jax.tree.flatten(jax.eval_shape(optimizer.init, state.params))
        saved_leaves = arrays["optimizer"]
        if [leaf.shape for leaf in expected_leaves] != [leaf.shape for leaf in saved_leaves]:
            raise ValueError(f"{path} was not trained with this optimizer. Pass that one, or none.")
        opt_state = jax.tree.unflatten(structure, saved_leaves)
        state = state._replace(opt_state=opt_state, optimizer=StaticValue(optimizer))
    # The optimizer's leaves are saved in the order of the keys, so the keys are migrated last.
    return migrate_state(state) if manifest["format_version"] == 1 else state


def supports_dtype(dtype: np.dtype) -> bool:
    """Return whether an archive can hold `dtype`: NumPy's booleans, integers and floats."""
    return dtype.kind in "biuf"


def write_archive(
    path: FilePath, file_format: Format, metadata: dict[str, Any], arrays: PyTree
) -> None:
    """Write JSON `metadata`, and `arrays` in nested dicts and lists, to `path` atomically."""
    members: dict[str, np.ndarray] = {}

    def register_arrays(node: PyTree) -> Any:
        """Add the arrays of `node` to `members`, and return the tree of their member names."""
        if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
            return {key: register_arrays(child) for key, child in node.items()}
        if isinstance(node, list):
            return [register_arrays(child) for child in node]
        if not jax.tree_util.all_leaves([node]) or not supports_dtype(np.asarray(node).dtype):
            raise TypeError(
                f"Cannot save {node!r:.80}. Use lists, dicts with string keys and numeric arrays."
            )
        member_name = f"arrays/{len(members)}.npy"
        members[member_name] = np.asarray(node)
        return member_name

    format_name, version = file_format
    manifest = {
        "format": format_name,
        "format_version": version,
        **metadata,
        "arrays": register_arrays(arrays),
    }
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as zip_file:
        zip_file.writestr(_MANIFEST_NAME, json.dumps(manifest, indent=1, default=np.generic.item))
        for member_name, array in members.items():
            with zip_file.open(member_name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_archive(path: FilePath, file_format: Format) -> tuple[dict[str, Any], PyTree]:
    """Return the manifest and the arrays at `path`, of any version up to that of `file_format`."""
    format_name, latest_version = file_format
    with Path(path).expanduser().open("rb") as file:
        try:
            with zipfile.ZipFile(file) as zip_file:
                manifest = json.loads(zip_file.read(_MANIFEST_NAME))
                if manifest["format"] != format_name:
                    raise ValueError(f"its format is {manifest['format']!r}, not {format_name!r}")
                if manifest["format_version"] in range(1, latest_version + 1):
                    return manifest, _read_arrays(zip_file, manifest["arrays"])
        except Exception as error:  # zipfile, json and NumPy raise many types on a damaged file
            raise build_damaged_file_error(path, error) from error
    raise ValueError(
        f"{path} has format version {manifest['format_version']}, but this hlvae_jax reads "
        f"up to version {latest_version}. Upgrade hlvae_jax, or fit the model again."
    )


def build_damaged_file_error(path: FilePath, cause: Exception) -> ValueError:
    """Return the error to raise when the file at `path` is not a complete model."""
    return ValueError(
        f"{path} is not an hlvae_jax model, or is truncated or damaged ({cause}). "
        "Pass a file that the matching save wrote, or copy it again."
    )


def _read_arrays(zip_file: zipfile.ZipFile, node: Any) -> PyTree:
    """Return the tree `node` with each member name replaced by its array."""
    if isinstance(node, dict):
        return {key: _read_arrays(zip_file, child) for key, child in node.items()}
    if isinstance(node, list):
        return [_read_arrays(zip_file, child) for child in node]
    with zip_file.open(node) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
