"""What every package may use: errors, dtypes, text helpers, file access, tensor statistics and worker pools.

mindstudio-probe's users also import `SingleSave` and `SingleComparator` from here. Nothing in `core` depends on them.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["SingleComparator", "SingleSave"]

if TYPE_CHECKING:
    from msprobe.single_values.saver import SingleSave
    from msprobe.single_values.single_comparator import SingleComparator

# Imported on first use: every command and every worker process passes through this file.
_MODULES = {"SingleComparator": "msprobe.single_values.single_comparator", "SingleSave": "msprobe.single_values.saver"}


def __getattr__(name: str) -> Any:
    import importlib

    if name not in _MODULES:
        raise AttributeError(f"module 'msprobe.core' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
