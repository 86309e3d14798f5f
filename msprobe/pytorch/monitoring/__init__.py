"""Watching a whole training: the hooks and summaries behind `msprobe.pytorch.monitor`."""
