"""What a call writes beside its results: into its arguments, and into its module's buffers and other tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from msprobe.capture.values import members_of
from msprobe.pytorch.record.storages import local_part

_MAX_DEPTH = 8
_CODE = (type, ModuleType, FunctionType, MethodType)
State = dict[str, torch.Tensor]  # by a path such as `args.1.keys` or `norm.running_mean`


class Kept(NamedTuple):
    """A copy of one tensor of the state, as a run has left it."""

    values: torch.Tensor
    written: torch.Tensor | bool  # a mask of the elements that the run has changed, or one answer for all


class WrittenPair(NamedTuple):
    """The elements of a tensor that the compiled call or its eager twin has changed. None where a side lacks it."""

    path: str
    shape: tuple[int, ...]
    compiled: torch.Tensor | None
    eager: torch.Tensor | None


def state_of(module: nn.Module, args: Any, kwargs: Any) -> State:
    found = [
        (f"{path}.{name}" if path else name, value)
        for path, inner in module.named_modules()
        for name, value in {**vars(inner), **inner._parameters, **inner._buffers}.items()
        if isinstance(value, torch.Tensor)
    ]
    seen = set(map(id, module.modules()))
    found += [*tensors_within("args", args, seen, 0), *tensors_within("kwargs", kwargs, seen, 0)]
    return {path: local for path, tensor in found if _has_values(local := local_part(tensor))}


@contextmanager
def state_kept(module: nn.Module, args: Any, kwargs: Any) -> Iterator[State]:
    """Put the module's attributes and the values of the state back afterwards. Yield a copy of the state.

    A run cannot be given copies of the module's tensors: PyTorch 2.1 builds those that it first sees into its graph.
    """
    places: list[tuple[dict[str, Any], dict[str, Any]]] = [
        (place, dict(place)) for inner in module.modules() for place in (vars(inner), inner._buffers)
    ]
    state = state_of(module, args, kwargs)
    before = {path: tensor.detach().clone() for path, tensor in state.items()}
    try:
        yield before
    finally:
        for place, content in places:
            place.clear()
            place.update(content)
        for path, tensor in state.items():
            changed = _changed(tensor, before[path]) if _has_values(tensor) else False
            if changed is True:
                tensor.data = before[path].clone()
            elif changed is not False:
                tensor.data.copy_(before[path])


def keep(after: State, before: State) -> dict[str, Kept]:
    kept = {}
    for path, tensor in after.items():
        written = _changed(tensor, before.get(path))
        kept[path] = Kept(before[path] if written is False else tensor.detach().clone(), written)
    return kept


def pair_written(compiled: State, eager: dict[str, Kept]) -> Iterator[WrittenPair]:
    """Leave out the elements that neither side has changed: those of a large cache would hide an error in the rest."""
    for path in {**eager, **compiled}:
        own, twin = compiled.get(path), eager.get(path)
        if own is None:
            if twin and twin.written is not False:
                yield WrittenPair(path, tuple(twin.values.shape), None, twin.values)
            continue
        differing = _changed(own, twin.values if twin else None)
        if twin is None or differing is True or twin.written is True:
            yield WrittenPair(path, tuple(own.shape), own, twin.values if twin else None)
        elif (mask := twin.written | differing) is not False:
            yield WrittenPair(path, tuple(own.shape), own.detach()[mask], twin.values[mask])


def _changed(tensor: torch.Tensor, before: torch.Tensor | None) -> torch.Tensor | bool:
    """Return a mask of the elements that differ. It is False if none does, and True for another kind of tensor."""
    if before is None or (tensor.shape, tensor.dtype, tensor.device) != (before.shape, before.dtype, before.device):
        return True
    mask = (tensor != before) & ~(tensor.isnan() & before.isnan())
    return mask if mask.any() else False


def _has_values(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    return not (is_plain and tensor.numel() and not tensor.untyped_storage().nbytes())  # FSDP frees the storage


def tensors_within(path: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in containers, and in the attributes of objects such as a cache of keys."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif id(value) not in seen and depth < _MAX_DEPTH and not isinstance(value, _CODE):
        seen.add(id(value))
        members = members_of(value) or getattr(value, "__dict__", ())
        for place, key in enumerate(members):
            name, member = (key, members[key]) if isinstance(members, Mapping) else (place, key)
            yield from tensors_within(
                f"{path}.{name if isinstance(name, str | int) else place}", member, seen, depth + 1
            )
