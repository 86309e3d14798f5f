"""Finding and replacing the tensors within a call's arguments and results."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from msprobe.capture.values import members_of

Tensors = dict[str, torch.Tensor]  # by slot, such as `input.hidden_states` or `output.0`
_MAX_DEPTH = 8


def tensors_by_slot(slot: str, value: Any, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors within lists, tuples, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        yield slot, value
    elif depth < _MAX_DEPTH:
        for key, member in _members(value):
            yield from tensors_by_slot(f"{slot}.{key}", member, depth + 1)


def with_tensors(slot: str, value: Any, new: Tensors, undoing: ExitStack | None = None, depth: int = 0) -> Any:
    """Return `value` with the tensors of `new` in their slots. A container that gets one is copied.

    With `undoing`, a container is changed in place until that stack closes, so that what a call adds to it stays.
    """
    if isinstance(value, torch.Tensor):
        return new.get(slot, value)
    changed, former = {}, {}
    for key, member in _members(value) if depth < _MAX_DEPTH else ():
        if (other := with_tensors(f"{slot}.{key}", member, new, undoing, depth + 1)) is not member:
            changed[key], former[id(other)] = other, (other, member)
    if not changed:
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value._replace(**changed)  # type: ignore[attr-defined]
    if isinstance(value, tuple):
        return type(value)([changed.get(index, member) for index, member in enumerate(value)])
    if undoing is None:
        value = copy.copy(value)
    else:
        undoing.callback(_put_back, value, former)
    _set_members(value, changed)
    return value


def _put_back(container: Any, former: dict[int, tuple[Any, Any]]) -> None:
    """Put each former member where its replacement now lies. `former` has both, by the replacement's id."""
    _set_members(container, {key: former[id(own)][1] for key, own in _members(container) if id(own) in former})


def _set_members(container: Any, members: dict[Any, Any]) -> None:
    for key, member in members.items():
        if isinstance(container, list | MutableMapping):
            container[key] = member
        if dataclasses.is_dataclass(container):
            object.__setattr__(container, key, member)  # it may be frozen


def argument_slots(module: nn.Module, count: int) -> list[str]:
    """Return the slots of a call's positional arguments. They are named, since the other side may use keywords."""
    names = _positional_names(getattr(type(module), "forward", None))
    return [f"input.{names[index] if index < len(names) else index}" for index in range(count)]


def result_slot(result: Any) -> str:
    """Return the slot of a call's whole result. A tensor by itself stands where the first of a tuple does."""
    return "output.0" if isinstance(result, torch.Tensor) else "output"


def is_plain(tensor: torch.Tensor) -> bool:
    """Say whether a tensor has elements that can be read and copied in the ordinary way."""
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout is not torch.strided
    has_own_kernels = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (is_special or has_own_kernels) and tensor.numel() > 0


def _members(value: Any) -> list[tuple[Any, Any]]:
    members = None if isinstance(value, type) else members_of(value)
    if not isinstance(members, Mapping):
        return list(enumerate(members or ()))
    is_read_only = members is value and not isinstance(value, MutableMapping)
    return [] if is_read_only else list(members.items())


@lru_cache(maxsize=1024)
def _positional_names(forward: Callable[..., Any]) -> list[str]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
