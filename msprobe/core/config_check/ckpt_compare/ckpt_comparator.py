"""mindstudio-probe's import path for `compare_checkpoints`. Nothing in `core` depends on it."""

from msprobe.pipeline.checkpoint_similarity import compare_checkpoints

__all__ = ["compare_checkpoints"]
