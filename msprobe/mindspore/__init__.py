"""The import paths that users of mindstudio-probe know. Importing them does not import MindSpore."""

from msprobe.mindspore.callbacks import MsprobeInitStep, MsprobeStep
from msprobe.mindspore.debugger import PrecisionDebugger, seed_all
from msprobe.mindspore.named_values import save, save_grad, step
from msprobe.mindspore.trainer_mon import TrainerMon

__all__ = ["MsprobeInitStep", "MsprobeStep", "PrecisionDebugger", "TrainerMon", "save", "save_grad", "seed_all", "step"]
