"""Comparing two models in one process. Start at `experiment.py`."""
