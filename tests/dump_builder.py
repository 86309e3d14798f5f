"""Small dumps in mindstudio-probe's format, written by hand for tests."""

import json
import zlib

import numpy as np


class DumpBuilder:
    """One rank folder. Arrays become tensors; dictionaries with a `type` go in as they are."""

    def __init__(self, folder, mode="tensor", framework="pytorch"):
        self.folder, self.mode, self.framework = folder, mode, framework
        self.records, self.stacks, self.parents = {}, {}, {}
        (folder / "dump_tensor_data").mkdir(parents=True)

    def forward(self, name, inputs, outputs, kwargs=None, parameters=None, parent=None, line=None):
        self.records[name] = {
            "input_args": self._describe(f"{name}.input", list(inputs)),
            "input_kwargs": self._describe(f"{name}.kwargs", kwargs or {}),
            "output": self._describe(f"{name}.output", list(outputs)),
        }
        if parameters is not None:
            self.records[name]["parameters"] = self._describe(f"{name}.parameters", parameters)
        self.parents[name] = parent
        if line:
            self.stacks[name] = [f"File /home/user/model.py, line 7, in forward, \n {line}"]
        return self

    def backward(self, name, inputs, outputs):
        self.records[name] = {
            "input": self._describe(f"{name}.input", list(inputs)),
            "output": self._describe(f"{name}.output", list(outputs)),
        }
        return self

    def gradients(self, name, **gradients):
        self.records[name] = {key: [self._describe(f"{name}.{key}", value)] for key, value in gradients.items()}
        return self

    def save(self):
        """Returns the path of dump.json."""
        task = "tensor" if self.mode == "tensor" else "statistics"
        files = {
            "dump.json": {"task": task, "level": "mix", "framework": self.framework, "data": self.records},
            "stack.json": {str(n): [[name], frames] for n, (name, frames) in enumerate(self.stacks.items())},
            "construct.json": self.parents,
        }
        for name, content in files.items():
            (self.folder / name).write_text(json.dumps(content, indent=1))
        return self.folder / "dump.json"

    def _describe(self, row, value):
        if value is None or (isinstance(value, dict) and "type" in value):
            return value
        if isinstance(value, dict):
            return {key: self._describe(f"{row}.{key}", item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._describe(f"{row}.{index}", item) for index, item in enumerate(value)]
        if not isinstance(value, np.ndarray | np.generic):
            return {"type": type(value).__name__, "value": value}
        return self._tensor(row, np.asarray(value))

    def _tensor(self, row, array):
        name = array.dtype.name
        is_torch = self.framework == "pytorch"
        leaf = {
            "type": "torch.Tensor" if is_torch else "mindspore.Tensor",
            "dtype": f"torch.{name}" if is_torch else name.capitalize(),
            "shape": array.shape,
        }
        if array.size:
            wide = array.astype(np.float64)
            with np.errstate(all="ignore"):
                leaf |= {"Max": wide.max(), "Min": wide.min(), "Mean": wide.mean(), "Norm": np.linalg.norm(wide)}
        if is_torch:
            leaf["requires_grad"] = False
        if self.mode == "md5":
            leaf["md5"] = f"{zlib.crc32(array.tobytes()):08x}"
        elif self.mode == "tensor" and array.size:
            leaf["data_name"] = f"{row}.npy"
            np.save(self.folder / "dump_tensor_data" / leaf["data_name"], array)
        return leaf


def record_pair(folder, record, mode="tensor", inner=""):
    """Calls `record(builder, is_target)` for each side. Returns the two sides' folders."""
    for side in ("target", "bench"):
        builder = DumpBuilder(folder / side / inner, mode)
        record(builder, side == "target")
        builder.save()
    return folder / "target", folder / "bench"
