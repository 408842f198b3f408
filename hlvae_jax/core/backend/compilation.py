"""`jax.jit` with options that shorten compilation, which is much of the time of a small fit."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from hlvae_jax.core.backend.devices import is_cpu_platform

# These options apply to a CPU, where the higher optimization levels mostly unroll loops.
_FAST_COMPILE_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
}


with jax.core.eval_context():
    _EAGER_TRACE_STATE = get_opaque_trace_state()


def is_tracing() -> bool:
    """Return whether the caller is inside `jit`, `vmap`, `grad` or another transformation."""
    return get_opaque_trace_state() != _EAGER_TRACE_STATE


def jit_with_fast_compile(**jit_options: Any) -> Callable[[Callable], Callable]:
    """Return a decorator like `partial(jax.jit, **jit_options)` that compiles faster for a CPU."""

    def decorator(fn: Callable) -> Callable:
        fast_compile_fn = jax.jit(fn, compiler_options=_FAST_COMPILE_OPTIONS, **jit_options)
        default_fn = jax.jit(fn, **jit_options)

        @wraps(fn)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # JAX accepts compiler options only on the outermost `jit`.
            if is_tracing() or not is_cpu_platform():
                return default_fn(*args, **kwargs)
            return fast_compile_fn(*args, **kwargs)

        return wrapper

    return decorator
