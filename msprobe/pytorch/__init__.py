"""The import paths that users of mindstudio-probe know. Importing them does not import PyTorch."""

# The subpackage is imported first, so that the function takes over its name for good, as in mindstudio-probe.
from msprobe.pytorch.compare.distributed_compare import compare_distributed
from msprobe.pytorch.compare.pt_compare import compare
from msprobe.pytorch.debugger import PrecisionDebugger, module_dump, module_dump_end, seed_all

__all__ = ["PrecisionDebugger", "compare", "compare_distributed", "module_dump", "module_dump_end", "seed_all"]
