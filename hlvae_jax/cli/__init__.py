"""The `hlvae` command."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from hlvae_jax.cli import error_hints
from hlvae_jax.files import remove_temporary_files
from hlvae_jax.interrupts import InterruptedFit

# By name, because Windows has no SIGHUP.
_TERMINATION_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
_SIGNAL_STATUS_OFFSET = 128  # a shell reports termination by signal n as the status 128 + n
_STDERR_DESCRIPTOR = 2
_SHOW_CURSOR_SEQUENCE = b"\x1b[?25h\n"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand in `arguments`, and return the exit status.

    An error prints one line on standard error, and gives the status 1. If `arguments` is None, this
    is the entry point of the process: it parses `sys.argv`, enables the compilation cache, and
    exits immediately on a termination signal without writing the output.
    """
    is_entry_point = arguments is None
    handled_signals = _install_signal_handlers() if is_entry_point else []
    from hlvae_jax.cli.arguments import build_parser

    options = build_parser().parse_args(arguments)
    from hlvae_jax.cli import commands  # after parsing, because JAX and pandas are slow to import
    from hlvae_jax.core import ConvergenceError

    if is_entry_point:  # a calling program keeps its JAX configuration
        from hlvae_jax.cli.compilation_cache import enable_compilation_cache

        enable_compilation_cache()
    with warnings.catch_warnings():
        # Fitting and predicting can issue the same warning, which is printed once.
        print_warning_fn = cache(partial(_print_message, "warning"))
        warnings.showwarning = lambda message, *_: print_warning_fn(
            error_hints.format_message(message)
        )
        warnings.simplefilter("error", InterruptedFit)
        # If the cache fails, JAX compiles the function instead.
        warnings.filterwarnings("ignore", ".* persistent compilation cache")
        try:
            commands.run_command(options)
        except (
            ValueError,
            OSError,
            FloatingPointError,
            ImportError,
            MemoryError,
            ConvergenceError,
        ) as error:
            _print_message("error", error)
            return 1
        except KeyboardInterrupt, InterruptedFit:
            _print_message("error", "Interrupted; nothing was written.")
            return _SIGNAL_STATUS_OFFSET + signal.SIGINT
    for signal_number in handled_signals:  # the output is complete, so a signal is not a failure
        signal.signal(signal_number, signal.SIG_IGN)
    return 0


def _install_signal_handlers() -> list[signal.Signals]:
    """Handle the termination signals that the parent process does not ignore, and return them."""
    handled_signals = [
        number for number in _TERMINATION_SIGNALS if signal.getsignal(number) != signal.SIG_IGN
    ]
    for signal_number in handled_signals:
        signal.signal(signal_number, _exit_on_signal)
    return handled_signals


def _exit_on_signal(signal_number: int, _: Any) -> None:
    """Delete temporary files and exit without an exception, which a library could suppress."""
    remove_temporary_files()
    message = b"hlvae: error: Interrupted.\n"
    with suppress(OSError):
        if os.isatty(_STDERR_DESCRIPTOR):  # the progress bar hides the cursor
            message = _SHOW_CURSOR_SEQUENCE + message
        os.write(_STDERR_DESCRIPTOR, message)
    os._exit(_SIGNAL_STATUS_OFFSET + signal_number)


def _print_message(severity: str, message: Any) -> None:
    print(f"hlvae: {severity}: {error_hints.format_message(message)}", file=sys.stderr)
