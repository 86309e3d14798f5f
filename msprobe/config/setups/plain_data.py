"""Turning the objects that hold a run's settings into data that JSON can store."""

import enum
import math
import numbers
import os
from collections.abc import Mapping

_MAX_DEPTH = 24


def plain_data(value: object, max_items: int | None = None, depth: int = 0) -> object:
    """Return a value as JSON's types. An object stands as its name, since its `repr` may hold an address."""
    if isinstance(value, enum.Enum):
        return plain_data(value.value, max_items, depth)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else _finite_or_text(float(value))
    if isinstance(value, os.PathLike) or type(value).__module__ == "datetime" or "dtype" in type(value).__name__:
        return str(value)
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): plain_data(item, max_items, depth + 1) for key, item in list(value.items())[:max_items]}
    if isinstance(value, list | tuple | set | frozenset) and depth < _MAX_DEPTH:
        items = [plain_data(item, max_items, depth + 1) for item in list(value)[:max_items]]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    return str(getattr(value, "__name__", type(value).__name__))


def _finite_or_text(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)
