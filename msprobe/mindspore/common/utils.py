"""mindstudio-probe's import path for the callbacks."""

from msprobe.mindspore.callbacks import MsprobeInitStep, MsprobeStep

__all__ = ["MsprobeInitStep", "MsprobeStep"]
