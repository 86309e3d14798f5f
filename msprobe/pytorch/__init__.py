"""The import paths that users of the original know. None of them imports PyTorch."""

# The subpackage is imported first, so that the function takes over its name for good, as in the original.
from msprobe.pytorch.compare.distributed_compare import compare_distributed
from msprobe.pytorch.compare.pt_compare import compare

__all__ = ["compare", "compare_distributed"]
