"""The JSON for a call's arguments and results, in the original's shapes."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from msprobe.capture.step import Keep
from msprobe.pytorch.tensors import TensorDescriber

_MAX_DEPTH = 32
_SEQUENCES = (list, tuple)
_PLAIN = frozenset({int, float, bool, str})


class ValueDescriber(TensorDescriber):
    def describe(self, value: object, row: str, keep: Keep | None) -> Any:
        return self._any(value, row, keep, ())

    def _any(self, value: Any, row: str, keep: Keep | None, enclosing: tuple[int, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            return self.tensor(value, row, keep)
        if value is None:
            return None
        if type(value) in _PLAIN:
            return {"type": type(value).__name__, "value": value}
        members = members_of(value)
        if members is None:
            return self._other(value, row, keep)
        if len(enclosing) >= _MAX_DEPTH or id(value) in enclosing:
            return None
        enclosing += (id(value),)
        if isinstance(members, _SEQUENCES):
            return [self._any(item, f"{row}.{index}", keep, enclosing) for index, item in enumerate(members)]
        return {str(key): self._any(item, f"{row}.{key}", keep, enclosing) for key, item in members.items()}

    def _other(self, value: Any, row: str, keep: Keep | None) -> dict[str, Any] | None:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.itemsize <= 8:
            copy = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
            leaf = self.tensor(copy, row, keep)
            leaf = json.loads(leaf) if isinstance(leaf, str) else leaf
            leaf.update(type="numpy.ndarray", dtype=value.dtype.name)
            return leaf
        if dist.is_available() and isinstance(value, dist.P2POp):
            return {
                "class_type": "torch.distributed.P2POp",
                "tensor": self.tensor(value.tensor, row, keep),
                "op": value.op.__name__,
                "peer": value.peer,
                "tag": value.tag,
            }
        return _constant(value)


def members_of(value: Any) -> Mapping[Any, Any] | list[Any] | tuple[Any, ...] | None:
    """None for anything but a container."""
    if type(value) in _SEQUENCES:
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(type(value), "__dataclass_fields__"):  # a model's output is also a mapping, without its Nones
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, list | tuple | Mapping) and not isinstance(value, torch.Size) else None


def tensors_in(value: Any, depth: int = 0) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    members = None if value is None or type(value) in _PLAIN or depth >= 8 else members_of(value)
    items = () if members is None else members if isinstance(members, _SEQUENCES) else members.values()
    return [tensor for item in items for tensor in tensors_in(item, depth + 1)]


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
        case slice():
            return {"type": "slice", "value": [_bound(end) for end in (value.start, value.stop, value.step)]}
        case np.generic() if value.dtype.kind in "biuf" and value.itemsize <= 8:
            return {"type": type(value).__name__, "value": value.item()}
        case complex():
            return {"type": "complex", "value": [value.real, value.imag]}
    if value is Ellipsis:
        return {"type": "ellipsis", "value": "..."}
    if dist.is_available() and isinstance(value, dist.ProcessGroup):
        return _group(value)
    if dist.is_available() and isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
        return {"type": "torch.distributed.ReduceOp", "value": str(getattr(value, "op", value))}
    return None


def _bound(end: object) -> int | None:
    return int(end) if isinstance(end, int | np.integer) else None  # reading a tensor would wait for its device


def _group(group: "dist.ProcessGroup") -> dict[str, Any] | None:
    try:
        ranks = dist.get_process_group_ranks(group)
    except KeyError:  # made without `new_group`
        return None
    return {"type": "torch.ProcessGroup", "group_ranks": ranks, "group_id": f"{zlib.crc32(str(ranks).encode()):08x}"}
