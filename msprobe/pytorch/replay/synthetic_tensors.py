"""Synthetic inputs for a dump that has only statistics. They keep to its ranges, and are valid for their call."""

import math
from typing import Any

import torch

from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.operators.table import bare_name

_TAKES_CLASSES = ("crossentropy", "nllloss")
_WRITES_AT_INDICES = ("scatter", "indexput", "indexcopy", "setitem", "put")
_DIVIDES = ("div", "mod", "remainder")
_WANTS_ORDER = ("searchsorted", "bucketize", "embeddingbag")


def synthesize_tensor(
    leaf: dict[str, Any], dtype: torch.dtype, operator: str, generator: torch.Generator
) -> torch.Tensor:
    """Return a uniformly random tensor whose first element is the recorded minimum, and whose last is the maximum."""
    shape, name = leaf["shape"], bare_name(operator)
    low, high = (float(default if leaf.get(key) is None else leaf[key]) for key, default in (("Min", 0), ("Max", 1)))
    draws = torch.rand(shape, dtype=torch.float64, generator=generator)
    if not draws.numel():
        return draws.to(dtype)
    if dtype is torch.bool:
        values = _with_open_rows(draws < 0.5) if low < high else torch.full(shape, bool(high))
    elif dtype.is_floating_point or dtype.is_complex:
        values = _random_floats(draws, low, high, leaf)
        values = torch.complex(values, values.flatten().roll(1).view(shape)) if dtype.is_complex else values
    else:
        values = _random_integers(draws, int(low), int(high), name)
    return (values.sort().values if name in _WANTS_ORDER and shape else values).to(dtype)


def _random_floats(draws: torch.Tensor, low: float, high: float, leaf: dict[str, Any]) -> torch.Tensor:
    top = _first_finite(high, leaf.get("Max_except_inf_nan"), 1.0)
    bottom = _first_finite(low, leaf.get("Min_except_inf_nan"), -abs(top))
    # Between a mask constant and the largest score there is nothing.
    is_masked = low <= MASK_CEILING and abs(high) < -low / 100
    bottom = -abs(top) if is_masked else bottom
    values = (1 - draws) * bottom + draws * top
    flat = values.view(-1)
    flat[0], flat[-1] = low, high
    if is_masked:
        flat[0] = top
        return values.masked_fill(~_with_open_rows(draws.flatten().roll(1).view_as(draws) < 0.7), low)
    return values


def _first_finite(*candidates: object) -> float:
    return next(x for x in candidates if isinstance(x, float) and math.isfinite(x))


def _random_integers(draws: torch.Tensor, low: int, high: int, name: str) -> torch.Tensor:
    ignored = low if name in _TAKES_CLASSES and low < 0 <= high else None  # such as -100, with no class above it
    first = low if ignored is None else 0
    if name in _WRITES_AT_INDICES:  # which of two writes to one place wins is not defined
        return (torch.arange(draws.numel()) % min(high - first + 1, 2**62) + first).view_as(draws)
    values = (first + (draws * (high - first + 1)).floor()).clamp(-(2.0**62), 2.0**62).long().clamp(first, high)
    flat = values.view(-1)
    flat[0], flat[-1] = low, high
    return values.masked_fill(values == 0, 1) if any(word in name for word in _DIVIDES) else values


def _with_open_rows(mask: torch.Tensor) -> torch.Tensor:
    """Put both values into each row of a mask, since attention over a fully masked row is undefined."""
    if mask.dim() and mask.shape[-1] > 1:
        mask[..., 0], mask[..., -1] = True, False
    return mask
