"""Atomic file writes: a reader finds either the old contents or the complete new contents."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

_UNCHANGED_ID = -1  # `os.chown` leaves a user or group ID with this value as it is.

_temporary_directories: set[Path] = set()


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception.

    The temporary file is in a directory that only the current user can read. It takes the owner,
    the group and the permissions of the file that it replaces.
    """
    target_path = Path(path).expanduser().resolve()
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory = target_path.with_name(f".tmp-{uuid4().hex}")
    temporary_path = temporary_directory / target_path.name
    _temporary_directories.add(temporary_directory)
    try:
        temporary_directory.mkdir(0o700)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target_path.exists():
            _copy_permissions(target_path, temporary_path)
        temporary_path.replace(target_path)
    except OSError as error:
        # A failed write() has no file name, and the caller does not know the temporary path.
        names_temporary_path = str(temporary_directory) in str(error.filename)
        if error.errno and (error.filename is None or names_temporary_path):
            error.filename = os.fspath(path)
        raise
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        _temporary_directories.discard(temporary_directory)


def remove_temporary_files() -> None:
    """Delete the temporary files of all writes in progress, before the process exits abruptly."""
    for directory in _temporary_directories.copy():
        shutil.rmtree(directory, ignore_errors=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Give `destination` the mode of `source`, and its group and owner where that is permitted."""
    source_stat = source.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(destination, _UNCHANGED_ID, source_stat.st_gid)
        with suppress(OSError):  # Only root may change the owner.
            os.chown(destination, source_stat.st_uid, _UNCHANGED_ID)
    # The permissions of the original group must not be granted to a different group.
    has_same_group = destination.stat().st_gid == source_stat.st_gid
    mode_mask = 0o777 if has_same_group else 0o707
    destination.chmod(source_stat.st_mode & mode_mask)
