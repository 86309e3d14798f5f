"""A small NumPy transformer, recorded twice: once as the bench, and once as a target with one faulty kernel."""

import json
import shutil
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from msprobe.core.files.output import explaining_write_errors
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.dump.frames import Frame, format_frame
from msprobe.dump.write.journal import Journal

_TOKENS, _WIDTH, _HIDDEN, _LAYERS = 24, 64, 176, 3
_FAULTY_MATMUL = 12  # the second layer's first feed-forward product
_MARKER = "written-by-msprobe-demo"


class _Device:
    """Runs the model's operators and records each call. The target sums in another order, as real devices do."""

    def __init__(self, journal: Journal, tensors: Path, is_target: bool) -> None:
        self._journal, self._tensors, self._is_target = journal, tensors, is_target
        self._calls: Counter[str] = Counter()

    def matmul(self, x: Array, y: Array) -> Array:
        product = x[:, ::-1].copy() @ y[::-1].copy() if self._is_target else x @ y
        if self._is_target and self._calls["Torch.matmul"] == _FAULTY_MATMUL:
            product[:, -2:] = 0  # the planted fault: a kernel that forgets the last tile
        return self._record("Torch.matmul", (x, y), product)

    def add(self, x: Array, y: Array) -> Array:
        return self._record("Torch.add", (x, y), x + y)

    def layer_norm(self, x: Array) -> Array:
        centred = x - x.mean(-1, keepdims=True)
        return self._record("Functional.layer_norm", (x,), centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5))

    def softmax(self, x: Array) -> Array:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return self._record("Functional.softmax", (x,), weights / weights.sum(-1, keepdims=True))

    def silu(self, x: Array) -> Array:
        return self._record("Functional.silu", (x,), x / (1 + np.exp(-x)))

    def _record(self, operator: str, args: tuple[Array, ...], output: Array) -> Array:
        callers = [caller for caller in reversed(traceback.extract_stack()[:-2]) if caller.filename == __file__]
        stack = [Frame(caller.filename, caller.lineno or 0, caller.name, caller.line or "") for caller in callers]
        name = f"{operator}.{self._calls[operator]}.forward"
        self._calls[operator] += 1
        inputs = [self._save(f"{name}.input.{index}", value) for index, value in enumerate(args)]
        self._journal.add(name, {"input_args": inputs, "output": [self._save(f"{name}.output.0", output)]})
        self._journal.set_stack(name, tuple(map(format_frame, stack)))
        return output

    def _save(self, row: str, value: Array) -> dict[str, Any]:
        """Write a tensor's file, and return its entry in `dump.json`."""
        np.save(self._tensors / f"{row}.npy", value)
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


def _block(device: _Device, x: Array, weight: Callable[[int, int], Array]) -> Array:
    normed = device.layer_norm(x)
    query, key, value = (device.matmul(normed, weight(_WIDTH, _WIDTH)) for _ in range(3))
    attention = device.softmax(device.matmul(query / 8, key.T))
    x = device.add(x, device.matmul(attention, value))
    hidden = device.matmul(device.layer_norm(x), weight(_WIDTH, _HIDDEN))
    return device.add(x, device.matmul(device.silu(hidden), weight(_HIDDEN, _WIDTH)))


def _record_model(folder: Path, is_target: bool) -> None:
    random, tensors = np.random.default_rng(0), folder / "step0" / "rank0" / "dump_tensor_data"
    tensors.mkdir(parents=True)
    header = {"task": "tensor", "level": "L1", "framework": "numpy", "dump_data_dir": str(tensors)}
    with closing(Journal(tensors.with_name("dump.json"), header, writes_stack_and_construct=True)) as journal:
        device = _Device(journal, tensors, is_target)
        x = random.standard_normal((_TOKENS, _WIDTH), np.float32)
        for _ in range(_LAYERS):
            x = _block(device, x, lambda rows, columns: random.standard_normal((rows, columns), np.float32) / rows**0.5)
        journal.seal(incomplete=None, omitted=())


def write_demo(folder: Path) -> Path:
    """Write both dumps and an `input.json` into `folder/demo`, and return the path of that file."""
    root = folder.absolute() / "demo"
    with explaining_write_errors(f"cannot create {root}", remedy="name another folder with -o"):
        if (root / _MARKER).exists():
            shutil.rmtree(root)
        root.mkdir(parents=True)
        (root / _MARKER).touch()
        for side in ("target", "bench"):
            _record_model(root / side, side == "target")
        paths = {"npu_path": str(root / "target" / "step0"), "bench_path": str(root / "bench" / "step0")}
        (root / "input.json").write_text(json.dumps(paths, indent=1), encoding="utf-8")
    return root / "input.json"
