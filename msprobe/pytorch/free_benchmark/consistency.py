"""Whether a call's result is consistent with that of its second run. The formulas are mindstudio-probe's."""

import math
from typing import NamedTuple

import torch


class Thresholds(NamedTuple):
    noise: float  # what `add_noise` adds
    ratio: float  # the largest ratio of the two results that is consistent, unless preheating finds a wider one
    cpu_error: float  # the largest error against the CPU that is consistent


THRESHOLDS = {
    torch.bfloat16: Thresholds(1e-4, 1.004, 2**-8),
    torch.float16: Thresholds(1e-6, 1.002, 2**-11),
    torch.float32: Thresholds(1e-8, 1.0002, 2**-14),
    torch.float64: Thresholds(1e-16, 1.0002, 2**-14),
}
FIRST_PREHEAT_RATIO = 2.05
FLIPPED = math.inf  # the ratio of results whose signs differ


def largest_ratio(usual: torch.Tensor, second: torch.Tensor, is_backward: bool) -> float:
    """Return the largest factor by which an element's size differs, or NaN if one is finite on one side only."""
    usual, floor = usual.to(second), 1e-3 if is_backward else math.sqrt(THRESHOLDS[second.dtype].noise)
    if bool((usual * second < -(floor**2)).any()):
        return FLIPPED
    if bool((usual.isfinite() != second.isfinite()).any()):
        return math.nan
    ratios = (usual.abs().clamp(min=floor) / second.abs().clamp(min=floor)).nan_to_num(1.0)
    return max(float(ratios.max()), 1 / max(float(ratios.min()), 1e-300))


def agrees_with_cpu(usual: torch.Tensor, on_cpu: torch.Tensor) -> bool:
    """Say whether a result is close to the CPU's, ignoring the elements that are not finite on the CPU."""
    tolerance, is_judged = THRESHOLDS[usual.dtype].cpu_error, on_cpu.isfinite()
    device, cpu = usual.cpu().double()[is_judged], on_cpu.double()[is_judged]
    gaps = device - cpu
    is_close = (gaps.abs() <= tolerance * torch.where(device.abs() < 1, 1, cpu.abs())).all()
    return not len(cpu) or bool(is_close and (gaps / cpu.abs().clamp(min=1)).mean().abs() <= 1e-4)
