"""Errors, files, dtypes, pair metrics and the worker pool."""
