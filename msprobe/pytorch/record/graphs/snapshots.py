"""Keeping a tensor's content or its sums on its device, by kernels that may be captured: none of them waits."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from msprobe.capture.step import PendingRecord
from msprobe.pytorch.record.device import backends, reduction
from msprobe.pytorch.record.device.piecewise import copy_to_host
from msprobe.pytorch.record.tensors import fill_leaf, readable
from msprobe.pytorch.record.values import ValueDescriber

_MAX_COPIED = 4096  # elements. Each graph keeps its snapshots for good, and a server has dozens of graphs


class Snapshot(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    memory: torch.Tensor | None  # as bytes. None for a tensor that cannot be read
    sums_dtype: torch.dtype | None = None  # None if `memory` holds the elements themselves
    requires_grad: bool = False


def take_snapshot(tensor: torch.Tensor, whole: bool) -> Snapshot:
    shape, dense = tuple(tensor.shape), readable(tensor)
    if dense is None or backends.has_private_format(dense):
        return Snapshot(shape, tensor.dtype, None)
    if whole or dense.numel() <= _MAX_COPIED or not reduction.can_reduce(dense.dtype):
        copy = dense.new_empty(dense.shape).copy_(dense)
        return Snapshot(tuple(dense.shape), dense.dtype, copy.view(-1).view(torch.uint8))
    sums = reduction.launch_sums(dense)
    return Snapshot(tuple(dense.shape), dense.dtype, sums.view(torch.uint8), sums.dtype)


class Replayed:
    """A copy of what one replay has left in a graph's snapshots, which the next replay overwrites."""

    def __init__(self, snapshots: Sequence[Snapshot], must_copy: bool) -> None:
        self._snapshots = snapshots
        parts = [snapshot.memory for snapshot in snapshots if _is_on_device(snapshot.memory)]
        # Never a copy to the host: a server may let the graph go on only after `replay` has returned.
        self._memory = torch.cat(parts) if len(parts) > 1 or (parts and must_copy) else next(iter(parts), None)  # type: ignore[arg-type]
        self._stream = None if self._memory is None else backends.current_stream(self._memory.device)

    def on_host(self) -> Iterator[Snapshot]:
        host, start = torch.empty(0, device="cpu"), 0
        if self._memory is not None:
            with backends.on_stream(self._memory.device, self._stream):
                host = copy_to_host(self._memory)
        for snapshot in self._snapshots:
            if snapshot.memory is not None and _is_on_device(snapshot.memory):
                start, part = start + len(snapshot.memory), host[start : start + len(snapshot.memory)]
                snapshot = snapshot._replace(memory=part.clone())  # which aligns it for any dtype
            yield snapshot


class SnapshotDescriber(ValueDescriber):
    """Also describes snapshots that have been brought to the host."""

    def describe(self, value: Any, row: str, record: PendingRecord, enclosing: tuple[int, ...] = ()) -> Any:
        if not isinstance(value, Snapshot):
            return super().describe(value, row, record, enclosing)
        shape, dtype, memory, sums_dtype, requires_grad = value
        if memory is not None and sums_dtype is None:
            tensor = memory.view(dtype).view(shape).requires_grad_(requires_grad)
            return self.tensor(tensor, row, record.keep)
        leaf = self.tensor(torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad), row, None)
        assert isinstance(leaf, dict)
        if memory is not None and sums_dtype is not None:
            sums, elements = memory.view(sums_dtype), math.prod(shape)
            if statistics := reduction.read_sums(sums, elements):
                fill_leaf(leaf, dtype, statistics)
            else:  # it has NaN, infinities or a mask, and is no longer there to be read in another way
                leaf["Max"], leaf["Min"] = reduction.read_extremes(sums, elements)
        return leaf


def _is_on_device(memory: torch.Tensor | None) -> bool:
    return memory is not None and not memory.is_cpu
