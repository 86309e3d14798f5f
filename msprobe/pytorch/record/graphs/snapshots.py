"""Keeping a tensor's content or its sums on its device, by kernels that may be captured: none of them waits."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from msprobe.capture.step import PendingRecord
from msprobe.capture.values import apply_slices, members_of
from msprobe.config.config_json.schema import Slice
from msprobe.pytorch.record.device import backends, reduction
from msprobe.pytorch.record.device.piecewise import copy_to_host
from msprobe.pytorch.record.tensors import fill_leaf, readable
from msprobe.pytorch.record.values import ValueDescriber

_MAX_COPIED = 4096  # elements. Each graph keeps its snapshots for good, and a server has dozens of graphs
_MAX_DEPTH = 8
_CONSTANTS = (int, float, complex, str, slice, np.generic, torch.Size, torch.dtype, torch.device, type(...))


class Snapshot(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    memory: torch.Tensor | None  # as bytes. None for a tensor that cannot be read
    sums_dtype: torch.dtype | None = None  # None if `memory` holds the elements themselves
    requires_grad: bool = False


def take_snapshot(tensor: torch.Tensor, slices: Sequence[Slice], whole: bool) -> Snapshot:
    shape = () if tensor.is_nested else tuple(tensor.shape)
    blank = Snapshot(shape, tensor.dtype, None, requires_grad=tensor.requires_grad)
    try:
        dense = None if tensor.is_nested else readable(tensor)
        if dense is None or backends.has_private_format(dense):
            return blank
        dense = apply_slices(dense.detach(), slices)
        blank = blank._replace(shape=tuple(dense.shape), dtype=dense.dtype)
        if whole or dense.numel() <= _MAX_COPIED or not reduction.can_reduce(dense.dtype):
            return blank._replace(memory=dense.new_empty(dense.shape).copy_(dense).view(-1).view(torch.uint8))
        sums = reduction.launch_sums(dense)
        return blank._replace(memory=sums.view(torch.uint8), sums_dtype=sums.dtype)
    except RuntimeError:  # the device refuses it, or has no memory to spare
        return blank


def replace_leaves(value: Any, kind: type, replace: Callable[[Any], object], depth: int = 0) -> Any:
    """Copy nested values, with each of this `kind` replaced. Objects that a dump does not describe become None."""
    if isinstance(value, kind):
        return replace(value)
    members = members_of(value) if depth <= _MAX_DEPTH else None
    if members is None:
        return value if isinstance(value, _CONSTANTS) else None
    if isinstance(members, list | tuple):
        return [replace_leaves(item, kind, replace, depth + 1) for item in members]
    return {key: replace_leaves(item, kind, replace, depth + 1) for key, item in members.items()}


class Kept:
    """What snapshots hold at this point of their streams, until the host wants it."""

    def __init__(self, snapshots: Sequence[Snapshot], is_replay: bool) -> None:
        """Set `is_replay` for the snapshots of a graph. They are copied, as the next replay overwrites them."""
        parts: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
        for memory in (snapshot.memory for snapshot in snapshots if snapshot.memory is not None):
            parts[memory.device if is_replay else id(memory)].append(memory)
        # Never a copy to the host: a server may let the graph go on only after `replay` has returned.
        self._groups = [
            (group, torch.cat(group) if is_replay else group[0], backends.current_stream(group[0].device))
            for group in parts.values()
        ]

    def fetch(self) -> Callable[[Snapshot], Snapshot]:
        """Bring all to the host, and return the function that gives a snapshot its content."""
        contents: dict[int, torch.Tensor] = {}
        for group, joined, stream in self._groups:
            with backends.on_stream(joined.device, stream):
                parts = torch.split(copy_to_host(joined), [len(memory) for memory in group])
            # A copy is aligned for any dtype.
            contents |= {id(memory): part.clone() for memory, part in zip(group, parts, strict=True)}
        return lambda snapshot: snapshot._replace(memory=contents.get(id(snapshot.memory)))


class SnapshotDescriber(ValueDescriber):
    """Also describes snapshots that have been brought to the host."""

    has_weak_rows = False  # whether a tensor has got no more than its extremes

    def describe(self, value: Any, row: str, record: PendingRecord, enclosing: tuple[int, ...] = ()) -> Any:
        if not isinstance(value, Snapshot):
            return super().describe(value, row, record, enclosing)
        shape, dtype, memory, sums_dtype, requires_grad = value
        if memory is not None and sums_dtype is None:
            tensor = memory.view(dtype).view(shape).requires_grad_(requires_grad)
            return self.tensor(tensor, row, record)
        leaf = self.tensor(torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad), row, record)
        assert isinstance(leaf, dict)
        if memory is not None and sums_dtype is not None:
            sums, elements = memory.view(sums_dtype), math.prod(shape)
            if statistics := reduction.read_sums(sums, elements):
                fill_leaf(leaf, dtype, statistics)
            else:  # it has NaN, infinities or a mask, and is no longer there to be read in another way
                leaf["Max"], leaf["Min"] = reduction.read_extremes(sums, elements)
                self.has_weak_rows = True
        return leaf
