"""Whether a call's result is consistent with that of its second run. The formulas are the original's."""

import math

import torch

from msprobe.pytorch.free_benchmark.alterations import NOISE

FLIPPED = math.inf  # the ratio of results whose signs differ
_THRESHOLDS = {torch.float16: 1.002, torch.bfloat16: 1.004}
_CPU_TOLERANCES = {torch.float16: 2**-11, torch.bfloat16: 2**-8}


def default_threshold(dtype: torch.dtype) -> float:
    return _THRESHOLDS.get(dtype, 1.0002)


def ratio_of(usual: torch.Tensor, second: torch.Tensor, is_backward: bool) -> float:
    """From 1 up: by how much an element's size differs at most. It is NaN where only one side is finite."""
    usual, floor = usual.to(second), 1e-3 if is_backward else math.sqrt(NOISE[second.dtype])
    if bool((usual * second < -(floor**2)).any()):
        return FLIPPED
    if bool((usual.isfinite() != second.isfinite()).any()):
        return math.nan
    ratios = (usual.abs().clamp(min=floor) / second.abs().clamp(min=floor)).nan_to_num(1.0)
    return max(float(ratios.max()), 1 / max(float(ratios.min()), 1e-300))


def agrees_with_cpu(usual: torch.Tensor, on_cpu: torch.Tensor) -> bool:
    """Elements that are not finite on the CPU say nothing of the device."""
    tolerance, is_judged = _CPU_TOLERANCES.get(usual.dtype, 2**-14), on_cpu.isfinite()
    device, cpu = usual.cpu().double()[is_judged], on_cpu.double()[is_judged]
    gaps = device - cpu
    is_close = (gaps.abs() <= tolerance * torch.where(device.abs() < 1, 1, cpu.abs())).all()
    return not len(cpu) or bool(is_close and (gaps / cpu.abs().clamp(min=1)).mean().abs() <= 1e-4)
