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


def with_eps_rounded(call: RebuiltCall) -> list[RebuiltCall]:
    """Return variants of a `logit` whose bounds, `eps` and `1 - eps`, are rounded to its dtype as a kernel may do."""
    eps = [*call.args[1:2], call.kwargs.get("eps")][0] if call.entry.name == "logit" and call.args else None
    if not (isinstance(eps, float) and call.args[0].is_floating_point()):
        return []
    low, high = torch.tensor([eps, 1 - eps], dtype=torch.float64).to(call.args[0].dtype).tolist()
    return [replace(call, args=call.args[:1], kwargs={"eps": bound}) for bound in (low, 1 - high)]


def find_ranking(call: RebuiltCall) -> tuple[int | None, int, bool] | None:
    """Return the last three arguments of `resolve_tied_indices`, if the call gives indices into its first input."""
    if not (call.entry.name in _CHOOSES and call.args and call.args[0].dim()):
        return None
    if pooling := re.search(r"pool(\d)d", call.name):
        return -1, int(pooling[1]), False
    place, default = 2 if call.name in ("topk", "kthvalue") else 1, None if call.name in ("argmax", "argmin") else -1
    axis = [*call.args[place : place + 1], call.kwargs.get("dim", call.kwargs.get("axis", default))][0]
    return (axis, 0, call.name in ("sort", "argsort", "topk")) if axis is None or type(axis) is int else None
