"""The path from which mindstudio-probe's users import `TrainerMonitorV2`."""

from msprobe.pytorch.monitor.monitor_v2 import TrainerMonitorV2

__all__ = ["TrainerMonitorV2"]
