"""Comparing two step folders, rank by rank."""

from typing import Any

from msprobe.core.files.reading import PathLike


def compare_distributed(npu_dump_dir: PathLike, bench_dump_dir: PathLike, output_path: PathLike, **kwargs: Any) -> None:
    from msprobe.original_calls import compare_as_v8

    compare_as_v8({"npu_path": npu_dump_dir, "bench_path": bench_dump_dir}, output_path, **kwargs)
