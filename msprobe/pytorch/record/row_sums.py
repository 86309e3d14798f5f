"""The row sums of one tensor: whether it gets any, their numbers on the host, and the leaves that point at them."""

import ctypes
import math
from typing import Any

import numpy as np
import torch

from msprobe.capture.step import PendingRecord, StoreRowSums
from msprobe.core.statistics.numpy_row_sums import row_sums_of
from msprobe.core.statistics.row_sums import kept_axes
from msprobe.dump.model import Phase

try:
    from msprobe.core.statistics._row_sums import row_sums as _compiled_row_sums
except ImportError:
    _CODES: dict[torch.dtype, str] = {}
else:
    _CODES = {torch.float32: "f", torch.bfloat16: "E", torch.float16: "e", torch.float64: "d"}


class RowSums:
    """The row sums that a leaf is to get. Those of a device tensor arrive later."""

    def __init__(self, kept: int, store: StoreRowSums, leaf: dict[str, Any]) -> None:
        self.kept, self._store = kept, store
        self._leaves = [leaf]
        self._entry: list[int] | None = None

    def deliver(self, numbers: bytes) -> None:
        self._entry = [self._store(numbers), self.kept]
        self._fill_leaves()

    def share_with(self, other: "RowSums") -> None:
        """Give the leaf of an equal tensor the same numbers, now or when they arrive."""
        self._leaves += other._leaves
        self._fill_leaves()

    def _fill_leaves(self) -> None:
        while self._entry and self._leaves:
            self._leaves.pop()["row_sums"] = self._entry


def kept_axes_of(tensor: torch.Tensor, row: str, record: PendingRecord) -> int | None:
    """Return the number of axes that the row sums of a record's tensor keep, or None if it gets none."""
    if record.store_row_sums is None or tensor.dtype.is_complex:
        return None
    is_parameter = record.phase is Phase.PARAMETER_GRADIENTS or row.startswith(".parameters.", len(record.name))
    return kept_axes(tensor.shape, not tensor.dtype.is_floating_point, is_parameter)


def row_sums_on_host(tensor: torch.Tensor, kept: int) -> bytes:
    """Return what the file holds for a contiguous tensor with elements."""
    dtype = tensor.dtype
    if kept == tensor.ndim:
        is_narrow = dtype is torch.bool or (dtype.is_floating_point and dtype is not torch.float64)
        elements = tensor.detach().to(torch.float32 if is_narrow else torch.float64)
        return ctypes.string_at(elements.data_ptr(), elements.numel() * elements.element_size())
    rows = math.prod(tensor.shape[:kept])
    if code := _CODES.get(dtype):
        return _compiled_row_sums(tensor.data_ptr(), code, rows, tensor.numel() // rows)
    # A copy, since PyTorch refuses to resize a storage that NumPy has seen, as FSDP must.
    matrix = tensor.detach().view(rows, -1).to(dtype if dtype is torch.float64 else torch.float32, copy=True).numpy()
    with np.errstate(over="ignore"):
        return row_sums_of(matrix).astype(matrix.dtype).tobytes()
