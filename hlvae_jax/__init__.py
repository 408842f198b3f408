"""Imputation and forecasting for longitudinal data of mixed type.

Names load on first use, so that the command handles Ctrl-C before JAX is imported.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hlvae_jax.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name in ("api", "cli", "core", "datasets", "files", "interrupts", "legacy", "table"):
        return import_module(f"{__name__}.{name}")
    if name in (api := import_module(f"{__name__}.api")).__all__ or name == "__all__":
        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __getattr__("__all__")
