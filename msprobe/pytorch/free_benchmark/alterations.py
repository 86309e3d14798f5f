"""The six ways to alter a call's arguments."""

import math
from typing import Any

import torch

from msprobe.pytorch.free_benchmark.consistency import THRESHOLDS
from msprobe.pytorch.record.as_typed import Arguments
from msprobe.pytorch.record.values import map_leaves, tensors_in

CHANGES_DTYPES = ("improve_precision", "to_cpu")
_HALVES = (torch.float16, torch.bfloat16)
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_arguments(arguments: Arguments) -> Arguments:
    """Copy the tensors out of the model's graph, keeping strides and `requires_grad`, which decide the kernel."""
    copies: dict[int, torch.Tensor] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and id(value) not in copies:
            copies[id(value)] = _copy(value)
        return copies.get(id(value), value)

    return map_leaves(arguments, copy)  # type: ignore[no-any-return]


def alter_arguments(mode: str, arguments: Arguments) -> Arguments | None:
    """Return altered arguments, or None if the mode finds nothing to alter. The given tensors are not changed."""
    if mode == "no_change":
        return arguments
    if mode in CHANGES_DTYPES:
        if mode == "improve_precision" and not any(tensor.dtype in _HALVES for tensor in tensors_in(arguments)):
            return None
        return map_leaves(arguments, _on_the_cpu if mode == "to_cpu" else _widened)  # type: ignore[no-any-return]
    chosen = next((tensor for tensor in tensors_in(arguments[0]) if tensor.dtype in THRESHOLDS), None)
    values = _ALTERATIONS[mode](chosen.detach()) if chosen is not None and chosen.numel() else None
    if chosen is None or values is None:
        return None
    replacement = chosen.clone()
    replacement.detach().copy_(values)  # its gradient still reaches the original tensor
    remaining = [replacement]  # a tensor that is passed twice is altered once
    return map_leaves(arguments, lambda v: remaining.pop() if v is chosen and remaining else v)  # type: ignore[no-any-return]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    source = tensor.detach().resolve_conj().resolve_neg()
    span = 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride(), strict=True))
    memory = source.as_strided([span if source.numel() else 0], [1]).requires_grad_(tensor.requires_grad)
    return memory.clone().as_strided(source.shape, source.stride())


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _on_the_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _widened(value.cpu() if isinstance(value, torch.Tensor) else value)


def _with_noise(values: torch.Tensor) -> torch.Tensor | None:
    noise, sizes = THRESHOLDS[values.dtype].noise, values.abs()
    return None if sizes.max() < noise else torch.where(sizes > math.sqrt(noise), values + noise, values)


def _with_last_bit_flipped(values: torch.Tensor) -> torch.Tensor | None:
    sizes, bits = values.abs(), values.view(_SAME_WIDTH[values.element_size()])
    is_flipped = (sizes > torch.finfo(values.dtype).tiny) & sizes.isfinite()  # an infinity would become NaN
    flipped = (bits ^ is_flipped.to(bits.dtype)).view(values.dtype)
    return None if sizes.max() < THRESHOLDS[values.dtype].noise else flipped


def _with_ends_swapped(values: torch.Tensor) -> torch.Tensor | None:
    first, last = (0,) * min(values.dim(), 2), (-1,) * min(values.dim(), 2)
    if math.prod(values.shape[:2]) < 2:
        return None
    swapped = values.clone()
    swapped[first], swapped[last] = values[last], values[first]
    return swapped


_ALTERATIONS = {"add_noise": _with_noise, "bit_noise": _with_last_bit_flipped, "change_value": _with_ends_swapped}
