"""Comparing two step folders rank by rank, or two graph dumps."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike
from msprobe.original_calls import compare_as_v8, compare_as_v26


def ms_compare_distributed(
    npu_dump_dir: PathLike, bench_dump_dir: PathLike, output_path: PathLike, **kwargs: Any
) -> None:
    compare_as_v8({"npu_path": npu_dump_dir, "bench_path": bench_dump_dir}, output_path, **kwargs)


def ms_graph_compare(inputs: Mapping[str, Any] | Namespace, outputs: PathLike | None = None) -> None:
    """Compare two graph dumps, given an `input.json` dictionary and a folder, or as in 26.x the parsed arguments."""
    if isinstance(inputs, Mapping):
        if outputs is None:
            raise UserError("ms_graph_compare was given no output folder", remedy='ms_graph_compare(inputs, "output")')
        compare_as_v8(inputs, outputs, auto_analyze=False)
        return
    given = vars(inputs)
    keys = {"npu_path": given.get("target_path"), "bench_path": given.get("golden_path")}
    keys |= {f"{name}_id": _numbers(given.get(name)) for name in ("rank", "step")}
    compare_as_v26(keys, outputs or given.get("output_path") or "output", xlsx=bool(given.get("xlsx")))


def _numbers(given: object) -> object:
    """Parse the `"0,1"` that 26.x takes. Anything else is left for the check that `input.json` gets."""
    if isinstance(given, str):
        return [int(word) if word.strip().isdecimal() else word for word in given.split(",") if word.strip()]
    return given
