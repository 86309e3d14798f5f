"""The JSON for MindSpore's values. Each tensor is copied to the host, and summarised there."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mindspore
import numpy as np

from msprobe.capture.step import Keep
from msprobe.capture.tensor_files import Snapshot
from msprobe.capture.values import ValueTree, checksum, fill_in, instances_in, python_constant
from msprobe.config.schema import Slice
from msprobe.core.numpy_kernel import Array
from msprobe.core.sketch import BUCKETS, PERIOD, Profile, signs
from msprobe.core.sums import MASK_CEILING

_ELEMENTS = {"b": bool, "i": int, "u": int}


class ValueDescriber(ValueTree):
    tensor_type = mindspore.Tensor

    def __init__(self, summary_mode: str) -> None:
        self.slices: Sequence[Slice] = ()
        self._summary_mode = summary_mode

    def tensor(self, tensor: Any, row: str, keep: Keep | None) -> dict[str, Any]:
        with mindspore._no_grad():  # MindSpore hands bfloat16 to NumPy only in some versions of the two
            array = (tensor.astype(mindspore.float32) if tensor.dtype == mindspore.bfloat16 else tensor).asnumpy()
        for cut in self.slices:
            if -array.ndim <= cut.dim < array.ndim and cut.size in (None, array.shape[cut.dim]):
                array = array[(slice(None),) * (cut.dim % array.ndim) + (slice(cut.begin, cut.end),)]
        leaf: dict[str, Any] = {"type": "mindspore.Tensor", "dtype": str(tensor.dtype), "shape": list(array.shape)}
        leaf |= dict.fromkeys(("Max", "Min", "Mean", "Norm"))
        if array.dtype.kind not in "biufc":
            return leaf
        array = np.array(array, order="C")  # on the CPU it has been the tensor's own memory
        flat = array.reshape(-1)
        content = flat.view(np.uint8).data
        if flat.size:
            reals = flat.view(flat.real.dtype)
            fill_in(leaf, _profile(reals), _ELEMENTS.get(reals.dtype.kind, float), is_wide=reals.itemsize > 4)
        if self._summary_mode in ("md5", "xor"):
            leaf["md5"] = checksum(self._summary_mode, content)
        if keep:
            keep(leaf, row, lambda: Snapshot((array.dtype, array.shape), content, ".npy", partial(np.save, arr=array)))
        return leaf

    def is_waiting(self) -> bool:
        return False

    def fetch(self) -> None:
        """Nothing is left on the device."""

    def _other(self, value: Any, row: str, keep: Keep | None) -> dict[str, Any] | None:
        is_dtype = isinstance(value, mindspore.dtype.Type)
        return {"type": "mindspore.dtype", "value": str(value)} if is_dtype else python_constant(value)


def tensors_in(value: Any) -> list[Any]:
    return instances_in(mindspore.Tensor, value)


def _profile(flat: Array) -> Profile:
    inner, outer = np.asarray(signs()).reshape(2, -1, BUCKETS)
    buckets, totals, counts = np.zeros(BUCKETS), np.zeros(2), np.zeros(4, np.int64)
    with np.errstate(all="ignore"):
        for number, start in enumerate(range(0, flat.size, PERIOD)):
            values = flat[start : start + PERIOD].astype(np.float64)
            totals += values.sum(), np.square(values).sum()
            if flat.dtype.kind == "f":
                is_finite = np.isfinite(values)
                odd = (np.isnan(values), values == np.inf, values == -np.inf, is_finite & (values <= MASK_CEILING))
                counts += list(map(np.count_nonzero, odd))
                values[~is_finite | odd[3]] = 0
            rows = np.append(values, np.zeros(-len(values) % BUCKETS)).reshape(-1, BUCKETS)
            buckets += (rows * inner[: len(rows)]).sum(0) * outer[number % len(outer)]
        nan, positive, negative, masked = counts.tolist()
        mean, norm = float(totals[0]) / flat.size, float(np.sqrt(totals[1]))
    high, low = flat.max().item(), flat.min().item()
    return Profile(high, low, mean, norm, nan, positive, negative, masked, buckets.tolist()[: flat.size])
