"""Writing a tensor dump of NumPy arrays in mindstudio-probe's format, for `msprobe demo`."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.dump.frames import Frame, format_frame


class DumpWriter:
    """Fills one rank folder. The tensor files are written as calls come, and the JSON files by `close`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensor_folder = folder / "dump_tensor_data"
        self._tensor_folder.mkdir(parents=True)
        self._records: dict[str, Any] = {}
        self._stacks: dict[tuple[str, ...], list[str]] = {}
        self._numbers: Counter[str] = Counter()

    def add_forward(self, operator: str, args: Sequence[Array], output: Array, stack: Sequence[Frame]) -> None:
        name = f"{operator}.{self._numbers[operator]}.forward"
        self._numbers[operator] += 1
        self._records[name] = {
            "input_args": [self._describe(f"{name}.input.{index}", value) for index, value in enumerate(args)],
            "input_kwargs": {},
            "output": [self._describe(f"{name}.output.0", output)],
        }
        self._stacks.setdefault(tuple(map(format_frame, stack)), []).append(name)

    def close(self) -> None:
        header = {"task": "tensor", "level": "L1", "framework": "numpy", "dump_data_dir": str(self._tensor_folder)}
        files = {
            "stack.json": {str(index): [names, stack] for index, (stack, names) in enumerate(self._stacks.items())},
            "construct.json": {},
            "dump.json": {**header, "data": self._records},
        }
        for name, content in files.items():
            (self._folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")

    def _describe(self, row: str, value: Array) -> dict[str, Any]:
        np.save(self._tensor_folder / f"{row}.npy", value)
        return {
            "type": "numpy.ndarray",
            "dtype": value.dtype.name,
            "shape": value.shape,
            "Max": value.max().item(),
            "Min": value.min().item(),
            "Mean": value.mean().item(),
            "Norm": np.linalg.norm(value).item(),
            "data_name": f"{row}.npy",
        }
