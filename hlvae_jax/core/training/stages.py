"""Multi-stage fits. After Ctrl-C, the stages that have completed an epoch keep their results."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from hlvae_jax.core.training.checkpoints import require_writable
from hlvae_jax.core.training.loop import FitResult

CheckpointDirectory = str | os.PathLike[str] | None


class Stages:
    """A context manager that runs named stages in order and collects their `results`.

    A `KeyboardInterrupt` exits the `with` block and marks the last result as interrupted. It
    propagates only if no stage has a result. Each stage writes its checkpoint to
    `checkpoint_directory`, unless that is None.
    """

    def __init__(self, checkpoint_directory: CheckpointDirectory = None) -> None:
        if checkpoint_directory is not None:
            require_writable(checkpoint_directory)
        self._checkpoint_directory = checkpoint_directory
        self.results: dict[str, FitResult] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> bool:
        if not isinstance(error, KeyboardInterrupt) or not self.results:
            return False
        name, last_result = self.results.popitem()
        self.results[name] = last_result._replace(interrupted=True)
        return True

    def get_checkpoint_path(self, name: str) -> Path | None:
        """Return the path of the checkpoint `name`, or None without a checkpoint directory."""
        if self._checkpoint_directory is None:
            return None
        return Path(self._checkpoint_directory, f"{name}.npz").expanduser()

    def run_stage(self, name: str, train_fn: Callable[[], FitResult]) -> FitResult:
        """Call `train_fn`, and record its result under `name`.

        Raise `KeyboardInterrupt` if an earlier stage was interrupted, or if this one is interrupted
        before it completes an epoch.
        """
        self.raise_if_interrupted()
        result = train_fn()
        if result.best_epoch == 0:
            raise KeyboardInterrupt
        return self.results.setdefault(name, result)

    def raise_if_interrupted(self) -> None:
        """Raise `KeyboardInterrupt`, which exits the `with` block, if any stage was interrupted."""
        if any(result.interrupted for result in self.results.values()):
            raise KeyboardInterrupt
