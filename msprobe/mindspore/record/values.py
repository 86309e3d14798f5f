"""The JSON for MindSpore's values. Each tensor is copied to the host, and summarised there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore
import numpy as np

from msprobe.capture.step import PendingRecord
from msprobe.capture.tensor_files import Snapshot
from msprobe.capture.values import ValueTree, apply_slices, checksum, fill_in, instances_in, python_constant
from msprobe.config.config_json.schema import Slice
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.numpy_sketch import statistics_of_array
from msprobe.core.statistics.sample import stored_places

_ELEMENTS = {"b": bool, "i": int, "u": int}


class ValueDescriber(ValueTree):
    tensor_type = mindspore.Tensor

    def __init__(self, summary_mode: str) -> None:
        self.slices: Sequence[Slice] = ()
        self._summary_mode = summary_mode

    def tensor(self, tensor: Any, row: str, record: PendingRecord) -> dict[str, Any]:
        with mindspore._no_grad():  # MindSpore hands bfloat16 to NumPy only in some versions of the two
            array = (tensor.astype(mindspore.float32) if tensor.dtype == mindspore.bfloat16 else tensor).asnumpy()
        array = apply_slices(array, self.slices)
        leaf: dict[str, Any] = {"type": "mindspore.Tensor", "dtype": str(tensor.dtype), "shape": list(array.shape)}
        leaf |= dict.fromkeys(("Max", "Min", "Mean", "Norm"))
        if array.dtype.kind not in "biufc":
            return leaf
        array = np.array(array, order="C")  # on the CPU it has been the tensor's own memory
        flat = array.reshape(-1)
        content = flat.view(np.uint8).data
        if flat.size:
            reals = flat.view(flat.real.dtype)
            statistics = statistics_of_array(reals, _sample(array, tensor.dtype == mindspore.bfloat16))
            fill_in(leaf, statistics, _ELEMENTS.get(reals.dtype.kind, float), is_wide=reals.itemsize > 4)
        if self._summary_mode in ("md5", "xor"):
            leaf["md5"] = checksum(self._summary_mode, content)
        if record.keep:
            record.keep(
                leaf, row, lambda: Snapshot((array.dtype, array.shape), content, ".npy", partial(np.save, arr=array))
            )
        return leaf

    def is_waiting(self) -> bool:
        return False

    def fetch(self) -> None:
        """Do nothing, since the statistics were computed on the host and need no fetching."""

    def _describe_other(self, value: Any, row: str, record: PendingRecord) -> dict[str, Any] | None:
        is_dtype = isinstance(value, mindspore.dtype.Type)
        return {"type": "mindspore.dtype", "value": str(value)} if is_dtype else python_constant(value)


def tensors_in(value: Any) -> list[Any]:
    return instances_in(mindspore.Tensor, value)


def _sample(array: Array, is_bfloat16: bool) -> bytes | None:
    if array.dtype.kind == "c":
        return None
    sample = array.reshape(-1)[np.asarray(stored_places(array.shape))]
    if is_bfloat16:  # it was widened to float32
        sample = (sample.view(np.uint32) >> 16).astype(np.uint16)
    return bytes(sample.tobytes())
