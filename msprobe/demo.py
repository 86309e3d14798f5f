"""A small NumPy transformer, recorded twice: once as the bench, and once as a target with one faulty kernel."""

import json
import shutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from msprobe.core.files.output import write_error
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.dump.frames import Frame
from msprobe.dump.write.numpy_dump import DumpWriter

_TOKENS, _WIDTH, _HIDDEN, _LAYERS = 24, 64, 176, 3
_FAULTY_MATMUL = 12  # the second layer's first feed-forward product
_MARKER = "written-by-msprobe-demo"


class _Device:
    """Runs the model's operators and records each call. The target sums in another order, as real devices do."""

    def __init__(self, writer: DumpWriter, is_target: bool) -> None:
        self._writer, self._is_target = writer, is_target
        self._matmuls = 0

    def matmul(self, x: Array, y: Array) -> Array:
        product = x[:, ::-1].copy() @ y[::-1].copy() if self._is_target else x @ y
        if self._is_target and self._matmuls == _FAULTY_MATMUL:
            product[:, -2:] = 0  # the planted fault: a kernel that forgets the last tile
        self._matmuls += 1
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

    def _record(self, operator: str, args: tuple[Any, ...], output: Array) -> Array:
        callers = [caller for caller in reversed(traceback.extract_stack()[:-2]) if caller.filename == __file__]
        stack = [Frame(caller.filename, caller.lineno or 0, caller.name, caller.line or "") for caller in callers]
        self._writer.add_forward(operator, args, output, stack)
        return output


def _block(device: _Device, x: Array, weight: Callable[[int, int], Array]) -> Array:
    normed = device.layer_norm(x)
    query, key, value = (device.matmul(normed, weight(_WIDTH, _WIDTH)) for _ in range(3))
    attention = device.softmax(device.matmul(query / 8, key.T))
    x = device.add(x, device.matmul(attention, value))
    hidden = device.matmul(device.layer_norm(x), weight(_WIDTH, _HIDDEN))
    return device.add(x, device.matmul(device.silu(hidden), weight(_HIDDEN, _WIDTH)))


def _record_model(folder: Path, is_target: bool) -> None:
    random = np.random.default_rng(0)
    writer = DumpWriter(folder / "step0" / "rank0")
    device = _Device(writer, is_target)
    x = random.standard_normal((_TOKENS, _WIDTH), np.float32)
    for _ in range(_LAYERS):
        x = _block(device, x, lambda rows, columns: random.standard_normal((rows, columns), np.float32) / rows**0.5)
    writer.close()


def write_demo(folder: Path) -> Path:
    """Write both dumps and an `input.json` into `folder/demo`, and return the path of that file."""
    root = folder.absolute() / "demo"
    try:
        if (root / _MARKER).exists():
            shutil.rmtree(root)
        root.mkdir(parents=True)
        (root / _MARKER).touch()
        for side in ("target", "bench"):
            _record_model(root / side, side == "target")
        paths = {"npu_path": str(root / "target" / "step0"), "bench_path": str(root / "bench" / "step0")}
        (root / "input.json").write_text(json.dumps(paths, indent=1), encoding="utf-8")
    except OSError as error:
        raise write_error(f"cannot create {root}", error, remedy="name another folder with -o") from None
    return root / "input.json"
