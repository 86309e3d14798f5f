"""Comparing how two runs were set up."""

from msprobe.comparison.setups.differences import SettingDifference, compare_setups, find_differences

__all__ = ["SettingDifference", "compare_setups", "find_differences"]
