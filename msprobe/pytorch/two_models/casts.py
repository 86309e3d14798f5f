"""Copying tensors and arguments to a model's device and dtype."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from msprobe.core.errors import UserError
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.two_models.nests import is_plain

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def cast(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return a copy outside of any graph. A mask's lowest value stays the lowest, and does not become infinite."""
    tensor = tensor.detach()
    copied = tensor.to(device, dtype, copy=True)
    if dtype is not tensor.dtype and epsilon_of(dtype) and tensor.is_floating_point() and tensor.numel():
        lowest = torch.finfo(tensor.dtype).min
        if min(tensor.element_size(), copied.element_size()) > 1 and not float(tensor.min()) > lowest:
            copied.masked_fill_((tensor == lowest).to(device), torch.finfo(dtype).min)
    return copied


def rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a copy in the coarser dtype, unless it overflows there: both sides would then agree on infinities."""
    if not tensor.is_floating_point() or epsilon_of(dtype) <= epsilon_of(tensor.dtype):
        return tensor.clone()
    narrow = cast(tensor, tensor.device, dtype)
    is_narrow = torch.finfo(dtype).max < 1e38
    if is_narrow and (narrow.element_size() == 1 or not torch.equal(narrow.isinf(), tensor.isinf())):
        return tensor.clone()
    return narrow


def loses_whole_numbers(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Say whether a float tensor holds whole numbers only, such as timesteps, and `dtype` would change some."""
    if not (tensor.is_floating_point() and is_plain(tensor)) or epsilon_of(dtype) <= epsilon_of(tensor.dtype):
        return False
    is_whole = bool((tensor.frac() == 0).all() and tensor.min() >= 0)  # an additive mask holds negative ones
    return is_whole and not torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def epsilon_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point else 0.0


def copy_arguments(
    arguments: Arguments, convert: Callable[[torch.Tensor], torch.Tensor], modules: Iterable[nn.Module]
) -> Arguments:
    """Copy all that a call might change, such as a cache of keys, with each tensor converted. `modules` are shared."""
    known: dict[int, Any] = {id(module): module for module in modules}
    # A parameter copies itself without the mode.
    known |= {id(own): convert(own) for own in tensors_in(arguments) if isinstance(own, nn.Parameter)}
    try:
        with _ConvertingTensors(convert):
            return copy.deepcopy(arguments, known)
    except TypeError as error:
        raise UserError(
            f"each run needs its own copy of the arguments, and one cannot be copied: {error}",
            remedy="wrap each model in a module whose forward passes that argument itself",
        ) from error


class _ConvertingTensors(TorchFunctionMode):
    def __init__(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._convert(args[0]) if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
