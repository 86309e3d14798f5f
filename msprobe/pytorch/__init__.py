"""The import paths that users of the original know. Only the recorder's names import PyTorch, when they are used."""

import importlib
from typing import TYPE_CHECKING, Any

# The subpackage is imported first, so that the function takes over its name for good, as in the original.
from msprobe.pytorch.compare.distributed_compare import compare_distributed
from msprobe.pytorch.compare.pt_compare import compare

if TYPE_CHECKING:
    from msprobe.pytorch.debugger import PrecisionDebugger, module_dump, module_dump_end
    from msprobe.pytorch.seeding import seed_all

__all__ = ["PrecisionDebugger", "compare", "compare_distributed", "module_dump", "module_dump_end", "seed_all"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'seeding' if name == 'seed_all' else 'debugger'}"), name)
