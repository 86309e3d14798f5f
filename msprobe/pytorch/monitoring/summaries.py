"""The norms and short sketches of one step's tensors: by a C loop on the host, and else by PyTorch's operators."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from msprobe.core.statistics.short_sketch import BUCKETS, signs
from msprobe.dump.curves.part_format import ELEMENTS, NORM, SKETCH
from msprobe.pytorch.monitoring.device_sums import DeviceSums
from msprobe.pytorch.record.host_statistics import ELEMENT_CODES

try:
    from msprobe.core.statistics._short_sketch import add_sums
except ImportError:
    _CODES: dict[torch.dtype, str] = {}
else:
    # The loop adds in float64, which would round the sums of large int64s, such as hashed ids.
    _CODES = {dtype: code for dtype, code in ELEMENT_CODES.items() if dtype is not torch.int64}

Key = TypeVar("Key", bound=Hashable)
Row = NDArray[np.float64]  # the count of elements, the norm and the sketch


class Summaries(Generic[Key]):
    """Adds up the tensors that are given under one key. A device is waited for only in `take`."""

    def __init__(self) -> None:
        # Until `take`, a row has the sum of squares in place of the norm.
        self._rows: defaultdict[Key, Row] = defaultdict(lambda: np.zeros(2 + BUCKETS))
        self._device_sums = DeviceSums()

    def add(self, key: Key, tensor: torch.Tensor, start: int | None = None) -> None:
        """Add a tensor whose first element has the index `start`. By default it follows those added before."""
        tensor = _dense_reals(tensor)
        row, count = self._rows[key], tensor.numel()
        start = int(row[ELEMENTS]) if start is None else start
        row[ELEMENTS] += count
        if not count:
            return
        if tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in _CODES:
            add_sums(tensor.data_ptr(), _CODES[tensor.dtype], count, start, signs(), row[NORM:])
        else:
            self._device_sums.add(tensor.view(-1), start, row[NORM:])

    def add_number(self, key: Key, number: torch.Tensor) -> None:
        """Add a tensor of one element, to be read with `number_in`. It leaves the device together with the rest."""
        self.add(key, number if number.is_floating_point() else number.float(), 0)

    def discard(self, key: Key) -> None:
        self._rows.pop(key, None)

    def take(self) -> dict[Key, Row]:
        """Return each key's row, and begin anew."""
        self._device_sums.fetch()
        rows = dict(self._rows)
        self._rows.clear()
        for row in rows.values():
            row[NORM] **= 0.5
        return rows


def number_in(row: Row) -> float:
    """Return the sum of what was given to `add_number`."""
    inner, outer = signs()
    return float(row[SKETCH][0] * inner[0, 0] * outer[0, 0])


def _dense_reals(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    if tensor.is_nested:
        tensor = tensor.values()
    elif tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().contiguous()
