"""mindstudio-probe's import path for `GradComparator`. Nothing in `core` depends on it."""

from msprobe.gradients.comparator import GradComparator

__all__ = ["GradComparator"]
