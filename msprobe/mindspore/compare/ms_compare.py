"""Comparing the dumps that an `input.json` dictionary names."""

from msprobe.original_calls import compare_as_v8 as ms_compare

__all__ = ["ms_compare"]
