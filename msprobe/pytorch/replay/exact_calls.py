"""Calls that only select, order or compare their inputs. They do not round, but may choose any of equal elements."""

import re
from dataclasses import replace
from typing import Any

import torch

from msprobe.core.text import words
from msprobe.pytorch.replay.rebuilt_arguments import RebuiltCall

# By their names in the operator table. Its families do not say which operators are exact: `Family.KINK` has `l1_loss`.
_CHOOSES = words("max min amax amin argmax argmin cummax cummin sort argsort topk kthvalue median")
_CHOOSES |= {f"{kind}_pool{axes}d" for kind in ("max", "adaptive_max") for axes in (1, 2, 3)}
_COMPARES = words("eq ne gt ge lt le equal clamp clamp_min clamp_max hardtanh threshold")
_OTHERS = words("relu relu6 abs sign maximum minimum where masked_fill floor ceil trunc bucketize searchsorted nonzero")


def is_exact(call: RebuiltCall) -> bool:
    return call.entry.name in _CHOOSES | _COMPARES | _OTHERS


def with_rounded_bounds(call: RebuiltCall) -> RebuiltCall:
    """Round the scalars of a comparison to the dtype of its tensor, as `x == 0.1` does."""
    first = call.args[0] if call.args else None
    if not (call.entry.name in _COMPARES and isinstance(first, torch.Tensor) and first.is_floating_point()):
        return call

    def rounded(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(first.dtype) if first.dim() and not (value.dim() or value.requires_grad) else value
        return torch.tensor(value, dtype=torch.float64).to(first.dtype).item() if type(value) in (int, float) else value

    return replace(call, args=[*map(rounded, call.args)], kwargs={k: rounded(v) for k, v in call.kwargs.items()})


def with_ties_broken(call: RebuiltCall) -> list[RebuiltCall]:
    """Return variants of the call that choose differently among equal elements: the first, the last, or at random."""
    if not (call.entry.name in _CHOOSES and call.args and call.args[0].is_floating_point()):
        return []
    values, generator = call.args[0].detach().double(), torch.Generator().manual_seed(0)
    ramp = torch.linspace(-1, 1, values.numel(), dtype=torch.float64).view(values.shape)
    shifts = [ramp, -ramp, *(torch.rand(values.shape, dtype=torch.float64, generator=generator) for _ in range(8))]
    step = (values.abs().nan_to_num(0, 0) + 1e-200) * min(torch.finfo(call.args[0].dtype).eps / 8, 1e-4)
    return [
        replace(call, args=[(values + shift * step).requires_grad_(call.args[0].requires_grad), *call.args[1:]])
        for shift in shifts
    ]


def resolve_tied_indices(call: RebuiltCall, indices: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return `indices`, with the expected index in place of each one that points at an equal element."""
    if not (call.entry.name in _CHOOSES and call.args and indices.numel() and call.args[0].dim()):
        return indices
    values, place = call.args[0].detach(), 2 if call.name in ("topk", "kthvalue") else 1
    default = None if call.name in ("argmax", "argmin") else -1
    axis = [*call.args[place : place + 1], call.kwargs.get("dim", call.kwargs.get("axis", default))][0]
    given, wanted = indices.long(), expected.long()
    if pooling := re.search(r"pool(\d)d", call.name):
        values, given, wanted = (tensor.flatten(-int(pooling[1])) for tensor in (values, given, wanted))
        axis = -1
    elif axis is None:
        values, given, wanted, axis = values.flatten(), given.flatten(), wanted.flatten(), 0
    elif type(axis) is not int:
        return indices
    elif given.dim() < values.dim():
        given, wanted = given.unsqueeze(axis), wanted.unsqueeze(axis)
    inside = given.clamp(0, values.shape[axis] - 1)
    is_tie = (values.gather(axis, inside) == values.gather(axis, wanted)) & (inside == given)
    if call.name in ("sort", "argsort", "topk"):  # these give no index twice
        uses = torch.zeros(values.shape, dtype=torch.long).scatter_add_(axis, inside, torch.ones_like(inside))
        is_tie &= uses.gather(axis, inside) == 1
    return torch.where(is_tie.view(indices.shape), expected.to(indices.dtype), indices)
