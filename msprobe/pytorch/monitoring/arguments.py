"""Finding the tensors in a module's arguments and results, and naming them."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

# A batch may also hold long lists of strings or numbers, or refer to itself.
_MAX_DEPTH, _MAX_ITEMS, _MAX_VISITS = 6, 64, 5000


def name_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name positional arguments as `forward` does, so that a side which passes them by keyword has the same names."""
    if schema := getattr(module.forward, "schema", None):  # TorchScript's
        names = [each.name for each in schema.arguments[1:]]
    else:
        declared = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return {names[index] if index < len(names) else str(index): value for index, value in enumerate(args)} | kwargs


def tensors_in(value: object) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in a nest of containers, with names such as `batch.images.0`."""
    return ((name, item) for name, item in islice(_walk(value, "", 0), _MAX_VISITS) if isinstance(item, torch.Tensor))


def _walk(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    yield name, value
    if depth < _MAX_DEPTH and not isinstance(value, torch.Tensor):
        for key, item in islice(_items_of(value), _MAX_ITEMS):
            yield from _walk(item, f"{name}.{key}" if name else str(key), depth + 1)


def _items_of(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(value._fields, value, strict=True) if hasattr(value, "_fields") else enumerate(value)
    if dataclasses.is_dataclass(value):
        return ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    # Any other object may lead to anything, such as a cache. Only its own tensors and mappings are followed.
    attributes = {} if isinstance(value, nn.Module) else getattr(value, "__dict__", {})
    return [(key, item) for key, item in attributes.items() if isinstance(item, torch.Tensor | Mapping)]
