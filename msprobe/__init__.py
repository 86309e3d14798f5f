"""Find the call at fault when a model's results differ between two devices."""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Finding",
    "MsprobeError",
    "UserError",
    "Verdict",
    "check_run",
    "compare",
    "convert",
    "load",
    "read_framework",
]

if TYPE_CHECKING:
    from msprobe.api import Comparison, check_run, compare, convert, load, read_framework
    from msprobe.comparison.results import Finding, Verdict
    from msprobe.core.errors import MsprobeError, UserError

# Imported on first use: `msprobe --help` and every worker process pass through this file.
_OUTSIDE_THE_API_MODULE = {
    "Finding": "msprobe.comparison.results",
    "Verdict": "msprobe.comparison.results",
    "MsprobeError": "msprobe.core.errors",
    "UserError": "msprobe.core.errors",
}


def __getattr__(name: str) -> Any:
    import importlib

    if name not in __all__:
        raise AttributeError(f"module 'msprobe' has no attribute {name!r}")
    return getattr(importlib.import_module(_OUTSIDE_THE_API_MODULE.get(name, "msprobe.api")), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
