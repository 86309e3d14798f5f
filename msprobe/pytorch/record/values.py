"""The JSON for the values that are PyTorch's own."""

import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from msprobe.capture.step import PendingRecord
from msprobe.capture.values import ValueTree, instances_in, python_constant
from msprobe.pytorch.record.tensors import TensorDescriber


class ValueDescriber(TensorDescriber, ValueTree):
    tensor_type = torch.Tensor

    def _describe_other(self, value: Any, row: str, record: PendingRecord) -> dict[str, Any] | None:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.itemsize <= 8:
            copy = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
            described = self._describe_with_source(copy, row, record)
            leaf: dict[str, Any] = json.loads(described) if isinstance(described, str) else described
            leaf.update(type="numpy.ndarray", dtype=value.dtype.name)
            return leaf
        if dist.is_available() and isinstance(value, dist.P2POp):
            return {
                "class_type": "torch.distributed.P2POp",
                "tensor": self._describe_with_source(value.tensor, row, record),
                "op": value.op.__name__,
                "peer": value.peer,
                "tag": value.tag,
            }
        return _constant(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return instances_in(torch.Tensor, value)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to everything within nested lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change) for item in value)
    return {key: map_leaves(item, change) for key, item in value.items()} if type(value) is dict else change(value)


def _constant(value: Any) -> dict[str, Any] | None:
    match value:
        case torch.Size():
            return {"type": "torch.Size", "value": list(map(int, value))}
        case torch.dtype():
            return {"type": "torch.dtype", "value": str(value)}
        case torch.device():
            return {"type": "torch.device", "value": f"{value.type}:{value.index}"}
        case torch.memory_format():
            return {"type": "torch.memory_format", "format": str(value).removeprefix("torch.")}
    if dist.is_available() and isinstance(value, dist.ProcessGroup):
        return _group(value)
    if dist.is_available() and isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
        return {"type": "torch.distributed.ReduceOp", "value": str(getattr(value, "op", value))}
    return python_constant(value)


def _group(group: "dist.ProcessGroup") -> dict[str, Any] | None:
    try:
        ranks = dist.get_process_group_ranks(group)
    except KeyError:  # made without `new_group`
        return None
    return {"type": "torch.ProcessGroup", "group_ranks": ranks, "group_id": f"{zlib.crc32(str(ranks).encode()):08x}"}
