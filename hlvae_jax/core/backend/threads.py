"""Thread-level parallelism. Compilation uses about one core, as does a program of small arrays."""

import os
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Event, Lock, local
from typing import Any

from jax._src.config import config_states  # This has every option with a context manager.
from threadpoolctl import ThreadpoolController

_MAX_THREADS = 8  # With more threads, the global interpreter lock is the bottleneck.


class _BlasLimitState(local):
    """A thread's active BLAS-limit contexts, and the limit to undo when the last one exits."""

    def __init__(self) -> None:
        self.context_tokens = set[object]()
        self.exit_stack = ExitStack()


_blas_lock = Lock()
_blas_limit_state = _BlasLimitState()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread within the block. Blocks may overlap.

    Idle BLAS threads busy-wait, which takes half of the CPU time from XLA's threads.

    threadpoolctl lets only the thread that set OpenBLAS's limit undo it. So a thread that finds the
    limit already set does not set it again, or it would later restore a thread count of 1.
    """
    context_tokens = _blas_limit_state.context_tokens
    exit_stack = _blas_limit_state.exit_stack
    token = object()
    with _blas_lock:
        controller = _get_blas_controller()
        if any(library.num_threads > 1 for library in controller.lib_controllers):
            exit_stack.enter_context(controller.limit(limits=1))
        context_tokens.add(token)
    try:
        yield
    finally:
        with _blas_lock:
            context_tokens.remove(token)
            if not context_tokens:
                exit_stack.close()


@contextmanager
def run_in_thread[Result](task_fn: Callable[..., Result]) -> Iterator[Future[Result]]:
    """Run `task_fn(on_step=...)` in another thread, and yield its future.

    After the block exits, `on_step` raises `CancelledError`, so the task stops at its next step.
    """
    cancelled = Event()

    def raise_if_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError

    with limit_blas_threads(), ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(_bind_jax_settings(task_fn), on_step=raise_if_cancelled)
        finally:
            cancelled.set()


def map_in_threads[Result](
    task_fn: Callable[..., Result], *arguments: Collection
) -> Iterator[Result]:
    """Yield the results of `map(task_fn, *arguments)` in order, computed by a thread pool."""
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS, len(arguments[0]))
    if thread_count < 2:
        yield from map(task_fn, *arguments, strict=True)
        return
    with limit_blas_threads(), ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(_bind_jax_settings(task_fn), *arguments, buffersize=2 * thread_count)


def _bind_jax_settings[Result](task_fn: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap `task_fn` to run in any thread with the calling thread's overrides of JAX's options."""
    overrides = [
        (option, option.value)
        for option in config_states.values()
        if option.value is not option.get_global()
    ]

    def wrapper(*args: Any, **kwargs: Any) -> Result:
        with ExitStack() as stack:
            for option, value in overrides:
                stack.enter_context(option(value))
            return task_fn(*args, **kwargs)

    return wrapper


@cache
def _get_blas_controller() -> ThreadpoolController:
    # XLA calls SciPy's copy of BLAS, which threadpoolctl finds only after it has been loaded.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")
