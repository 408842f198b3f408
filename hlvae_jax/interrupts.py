"""Reliable delivery of `KeyboardInterrupt` (Ctrl-C) to the main thread."""

import _thread
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer
from typing import Any

# An interrupt that is raised inside the hook itself would be discarded again.
_REDELIVERY_DELAY_SECONDS = 0.01


class InterruptedFit(UserWarning):
    """Ctrl-C ended training early."""


@contextmanager
def redeliver_interrupts() -> Iterator[None]:
    """Within the block, raise again any `KeyboardInterrupt` that Python discards as unraisable.

    That happens when the signal arrives during JAX's garbage-collection callback.
    """
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            Timer(_REDELIVERY_DELAY_SECONDS, _thread.interrupt_main).start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
