"""mindstudio-probe's import path for `ConfigChecker`."""

from typing import TYPE_CHECKING, Any

__all__ = ["ConfigChecker"]

if TYPE_CHECKING:
    from msprobe.config_check.checker import ConfigChecker


def __getattr__(name: str) -> Any:
    import importlib

    if name not in __all__:
        raise AttributeError(f"module 'msprobe.core.config_check' has no attribute {name!r}")
    return getattr(importlib.import_module("msprobe.config_check.checker"), name)
