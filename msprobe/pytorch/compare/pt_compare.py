"""Comparing the dumps that an `input.json` dictionary names."""

from collections.abc import Mapping
from typing import Any

from msprobe.core.files.reading import PathLike


def compare(
    input_param: Mapping[str, Any],
    output_path: PathLike,
    stack_mode: bool = False,
    auto_analyze: bool = True,
    fuzzy_match: bool = False,
    **kwargs: Any,
) -> None:
    """Compare as mindstudio-probe 1.x and 8.x do, and write an Excel table and an advisor file."""
    from msprobe.original_calls import compare_as_v8

    compare_as_v8(input_param, output_path, auto_analyze=auto_analyze, fuzzy_match=fuzzy_match, **kwargs)


def pt_compare(input_param: Mapping[str, Any], output_path: PathLike, **kwargs: Any) -> None:
    """Compare as mindstudio-probe 26.x does, and write a CSV table, or Excel with `xlsx=True`."""
    from msprobe.original_calls import compare_as_v26

    compare_as_v26(input_param, output_path, **kwargs)
