"""The import paths that users of mindstudio-probe know. Importing them does not import MindSpore."""

from msprobe.mindspore.debugger import PrecisionDebugger, seed_all

__all__ = ["PrecisionDebugger", "seed_all"]
