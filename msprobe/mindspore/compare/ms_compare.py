"""Comparing the dumps that an `input.json` dictionary names."""

from collections.abc import Mapping
from typing import Any

from msprobe.core.files.reading import PathLike


def ms_compare(input_param: Mapping[str, Any], output_path: PathLike, **kwargs: Any) -> None:
    """Compare two dumps as mindstudio-probe 1.x and 8.x do, or with the `xlsx` keyword as its 26.x does."""
    from msprobe.original_calls import compare_as_v8

    compare_as_v8(input_param, output_path, **kwargs)
