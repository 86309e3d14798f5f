"""Finding the tensors among a module's arguments and results, and putting others in their places."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from msprobe.capture.values import members_of
from msprobe.pytorch.isolation.bench_tensors import NotIsolated
from msprobe.pytorch.record.storages import version_of

_MAX_DEPTH = 8


def tensors_by_slot(value: Any, slot: str) -> dict[str, torch.Tensor]:
    """Return the tensors in nested containers, by the slots that a dump gives them."""
    return {place: leaf for place, leaf in _leaves(value, slot) if isinstance(leaf, torch.Tensor)}


def input_tensors(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Return a call's tensors by their slots. Raises `NotIsolated` if it has others, which no dump shows."""
    for slot, leaf in (*_leaves(args, "input"), *_leaves(kwargs, "input")):
        if not isinstance(leaf, torch.Tensor | torch.nn.Module) and _holds_tensors(leaf, _MAX_DEPTH // 2):
            raise NotIsolated(f"{slot} is a {type(leaf).__name__}, whose tensors cannot be replaced")
    return tensors_by_slot(args, "input") | tensors_by_slot(kwargs, "input")


def with_values(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return a copy that holds other values, and passes its gradient on to `tensor`."""
    replacement = tensor.clone()
    with torch.no_grad():
        replacement.copy_(values)
    return replacement


def replace_tensors(
    value: Any, replacements: Mapping[int, torch.Tensor], on_copy: Callable[[Any, Any], None] | None = None
) -> Any:
    """Return `value` with other tensors, by the `id` of its own. `on_copy` is given each container and its copy."""
    return _replace(value, replacements, on_copy, _MAX_DEPTH)


class ReplacedInputs:
    """A module's arguments with other values in their tensors."""

    def __init__(self, own: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]) -> None:
        # One tensor in several slots stays one: attention takes another path if its query is its key.
        self.replacements = {id(tensor): with_values(tensor, values[slot]) for slot, tensor in own.items()}
        self._originals = {id(t): (t, values[slot], version_of(self.replacements[id(t)])) for slot, t in own.items()}
        self._containers: list[tuple[Any, Any, list[int]]] = []

    def apply(self, args: tuple[Any, ...], kwargs: MutableMapping[str, Any]) -> tuple[Any, ...]:
        """Return the positional arguments, and change the keyword arguments in place."""
        replaced: tuple[Any, ...] = replace_tensors(args, self.replacements, self._note_copy)
        kwargs.update({key: replace_tensors(item, self.replacements, self._note_copy) for key, item in kwargs.items()})
        return replaced

    def find_untouched(self) -> dict[int, torch.Tensor]:
        """Return the caller's tensors whose copies the module has left as they were, by the `id` of those copies."""
        untouched = {}
        for tensor, values, version in self._originals.values():
            replacement = self.replacements[id(tensor)]
            # Inference mode and kernels from outside PyTorch write without counting.
            if version_of(replacement) == version and _are_equal(replacement.detach().cpu(), values):
                untouched[id(replacement)] = tensor
        return untouched

    def write_back(self, handed_on: Mapping[int, torch.Tensor]) -> None:
        """Let the caller see what the module changed in place. `handed_on` has what stands for the module's tensors."""
        for tensor, _, _ in self._originals.values():
            replacement = self.replacements[id(tensor)]
            if (changed := handed_on.get(id(replacement), replacement)) is not tensor:
                tensor.copy_(changed)
        for container, duplicate, members in self._containers:
            if _member_ids(duplicate) != members:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(duplicate)

    def _note_copy(self, container: Any, duplicate: Any) -> None:
        if type(container) in (list, dict):
            self._containers.append((container, duplicate, _member_ids(duplicate)))


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _member_ids(container: Any) -> list[int]:
    return [id(item) for _, item in _items(container)]


def _items(value: Any) -> list[tuple[Any, Any]]:
    members = members_of(value)
    return list(members.items() if isinstance(members, Mapping) else enumerate(members or ()))


def _leaves(value: Any, slot: str, depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) or not depth or members_of(value) is None:
        yield slot, value
    else:
        for key, item in _items(value):
            yield from _leaves(item, f"{slot}.{key}", depth - 1)


def _holds_tensors(value: Any, depth: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() > 0
    if not depth or callable(value):
        return False
    inner = [item for _, item in _items(value)] or getattr(value, "__dict__", {}).values()
    return any(_holds_tensors(item, depth - 1) for item in inner)


def _replace(
    value: Any, replacements: Mapping[int, torch.Tensor], on_copy: Callable[[Any, Any], None] | None, depth: int
) -> Any:
    if isinstance(value, torch.Tensor):
        return replacements.get(id(value), value)
    old = dict(_items(value)) if depth else {}
    new = {key: _replace(item, replacements, on_copy, depth - 1) for key, item in old.items()}
    changed = {key: item for key, item in new.items() if item is not old[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(list(new.values()))
    duplicate = copy.copy(value)
    for key, item in changed.items():
        if isinstance(duplicate, list | MutableMapping):
            duplicate[key] = item
        if hasattr(type(value), "__dataclass_fields__"):  # a model's output is a mapping too
            object.__setattr__(duplicate, key, item)
    if on_copy:
        on_copy(value, duplicate)
    return duplicate
