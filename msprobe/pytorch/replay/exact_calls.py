"""Calls that only pick, order or compare their inputs. Rounding excuses nothing there; a tie, any choice."""

import re
from dataclasses import replace
from typing import Any

import torch

from msprobe.pytorch.replay.rebuilt_arguments import Rebuilt

_CHOOSES = re.compile(r"(arg|a|cum)?(max|min)|(arg)?sort|topk|kthvalue|median|(adaptive)?maxpool\dd(withindices)?")
_COMPARES = re.compile(r"[gl][te]|eq|ne|(greater|less|not)?(equal)?|cl(amp|ip)(min|max)?|hardtanh|threshold")
_IS_EXACT = re.compile(r"relu6?|abs|sign|m(ax|in)imum|where|maskedfill|floor|ceil|trunc|bucketize|searchsorted|nonzero")
_GIVES_EACH_ONCE = ("sort", "argsort", "topk")


def is_exact(call: Rebuilt) -> bool:
    return any(pattern.fullmatch(call.name) for pattern in (_CHOOSES, _COMPARES, _IS_EXACT))


def with_rounded_bounds(call: Rebuilt) -> Rebuilt:
    """`x == 0.1` compares with the 0.1 of x's dtype."""
    first = call.args[0] if call.args else None
    if not (_COMPARES.fullmatch(call.name) and isinstance(first, torch.Tensor) and first.is_floating_point()):
        return call

    def rounded(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(first.dtype) if first.dim() and not (value.dim() or value.requires_grad) else value
        return torch.tensor(value, dtype=torch.float64).to(first.dtype).item() if type(value) in (int, float) else value

    return replace(call, args=[*map(rounded, call.args)], kwargs={k: rounded(v) for k, v in call.kwargs.items()})


def with_ties_broken(call: Rebuilt) -> list[Rebuilt]:
    """Variants of the call whose choices differ only among equal elements: the first, the last, and some at random."""
    if not (_CHOOSES.fullmatch(call.name) and call.args and call.args[0].is_floating_point()):
        return []
    values, generator = call.args[0].detach().double(), torch.Generator().manual_seed(0)
    ramp = torch.linspace(-1, 1, values.numel(), dtype=torch.float64).view(values.shape)
    shifts = [ramp, -ramp, *(torch.rand(values.shape, dtype=torch.float64, generator=generator) for _ in range(8))]
    step = (values.abs().nan_to_num(0, 0) + 1e-200) * min(torch.finfo(call.args[0].dtype).eps / 8, 1e-4)
    return [
        replace(call, args=[(values + shift * step).requires_grad_(call.args[0].requires_grad), *call.args[1:]])
        for shift in shifts
    ]


def as_the_reference_chooses(call: Rebuilt, indices: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """`indices`, with the expected one in the place of each that points at an equal element."""
    if not (_CHOOSES.fullmatch(call.name) and call.args and indices.numel() and call.args[0].dim()):
        return indices
    values, place = call.args[0].detach(), 2 if call.name in ("topk", "kthvalue") else 1
    default = None if call.name in ("argmax", "argmin") else -1
    axis = [*call.args[place : place + 1], call.kwargs.get("dim", call.kwargs.get("axis", default))][0]
    ours, theirs = indices.long(), expected.long()
    if pooling := re.search(r"pool(\d)d", call.name):
        values, ours, theirs = (tensor.flatten(-int(pooling[1])) for tensor in (values, ours, theirs))
        axis = -1
    elif axis is None:
        values, ours, theirs, axis = values.flatten(), ours.flatten(), theirs.flatten(), 0
    elif type(axis) is not int:
        return indices
    elif ours.dim() < values.dim():
        ours, theirs = ours.unsqueeze(axis), theirs.unsqueeze(axis)
    inside = ours.clamp(0, values.shape[axis] - 1)
    is_tie = (values.gather(axis, inside) == values.gather(axis, theirs)) & (inside == ours)
    if call.name in _GIVES_EACH_ONCE:
        uses = torch.zeros(values.shape, dtype=torch.long).scatter_add_(axis, inside, torch.ones_like(inside))
        is_tie &= uses.gather(axis, inside) == 1
    return torch.where(is_tie.view(indices.shape), expected.to(indices.dtype), indices)
