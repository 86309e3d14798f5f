"""Judging one result of a call against its float64 reference."""

import math
from functools import partial

import torch

from msprobe.comparison.results import Residual
from msprobe.core.dtypes import FLOAT32, find_dtype
from msprobe.core.statistics.kernel import measure_blocks
from msprobe.diagnosis.patterns.examine import can_be_examined
from msprobe.diagnosis.patterns.fits import examine_pair
from msprobe.dump.model import Phase, Tensor
from msprobe.dump.read.describe_files import statistics_of
from msprobe.formats.lazy import from_array
from msprobe.operators.entry import Family
from msprobe.pytorch.replay.element_errors import element_errors
from msprobe.pytorch.replay.float64_reference import ErrorLimits, Reference, without_extremes
from msprobe.pytorch.replay.rebuilt_arguments import RebuiltCall
from msprobe.replay.outcomes import Measurements, OutputCheck, Status

_DROPOUT_SIGMAS = 6
_KEEP_THEIR_DTYPE = {Family.ADD, Family.MULTIPLY, Family.SUM, Family.LOSS}
_KEEP_THEIR_DTYPE |= {Family.STEEP, Family.EXPONENTIAL, Family.SMOOTH, Family.PERIODIC}


def judge_result(
    reference: Reference, phase: Phase, places: tuple[int, ...], slot: str, actual: torch.Tensor, is_recorded: bool
) -> OutputCheck:
    expected, dtype = reference.expected(phase, places), actual.dtype
    failed = partial(OutputCheck, slot, Status.ERROR)
    if actual.shape != expected.shape:
        return failed(f"its shape is {list(actual.shape)}, and should be {list(expected.shape)}")
    if phase is Phase.BACKWARD and dtype.is_complex and not expected.is_complex():  # autograd keeps the real part
        actual, dtype = actual.real, actual.real.dtype
    if _has_lost_precision(reference.call, phase, dtype):
        return failed(f"its dtype is {dtype}, and narrower than that of any of its inputs")
    if _kind(dtype) != _kind(expected.dtype):
        return failed(f"its dtype is {dtype}, where the CPU gives {_kind(expected.dtype)}")
    gaps = element_errors(reference.without_ties(phase, places, actual), expected, dtype)
    limits = reference.limits(phase, places, dtype, gaps, is_recorded)
    check = _judge_errors(slot, actual, expected, gaps, limits)
    return check._replace(residual=_measure_residual(expected, dtype, gaps, limits))


def _measure_residual(expected: torch.Tensor, dtype: torch.dtype, gaps: torch.Tensor, limits: ErrorLimits) -> Residual:
    is_right = limits.allow(gaps)
    if _kind(dtype) == "integers" or not gaps.numel():
        return Residual(0.0 if is_right else math.inf, float(gaps.sum()) / max(gaps.numel(), 1), 0.0)
    distance = float(gaps.norm())
    if not (math.isfinite(distance) and limits.norm and limits.element):
        return Residual(0.0, 0.0, 0.0) if is_right else Residual(math.inf, math.inf, torch.finfo(dtype).eps)
    size = float(without_extremes(expected, dtype).norm()) or limits.norm
    excess = max(distance / limits.norm, float(gaps.max()) / limits.element)
    return Residual(excess, distance / size, limits.norm / size)


def _judge_errors(
    slot: str, actual: torch.Tensor, expected: torch.Tensor, gaps: torch.Tensor, limits: ErrorLimits
) -> OutputCheck:
    dtype = actual.dtype
    if _kind(dtype) == "integers":
        reason = f"{int(gaps.sum()):,} of {gaps.numel():,} elements differ"
        return OutputCheck(slot, Status.PASS) if limits.allow(gaps) else OutputCheck(slot, Status.ERROR, reason)
    size, name = float(without_extremes(expected, dtype).norm()), str(dtype).removeprefix("torch.")
    allowed, is_finite = limits.norm / size if size else None, actual.to(expected.dtype).isfinite()
    if limits.allow(gaps):
        lost = int((~is_finite & expected.isfinite() & ~_is_mask(expected, dtype)).sum())
        if lost:
            is_too_large = bool((expected.abs() >= torch.finfo(dtype).max / 2).any())
            cause = f"the true result is too large for {name}" if is_too_large else f"rounding to {name} meets a pole"
            reason = f"{cause} at {lost:,} of {gaps.numel():,} elements"
            return OutputCheck(slot, Status.WARNING, reason, allowed, is_nonfinite=True)
        return OutputCheck(slot, Status.PASS, "", allowed)
    wrong = gaps.sum(-1) if dtype.is_complex else gaps
    if count := int(((is_finite != expected.isfinite()) & (wrong > 0)).sum()):
        return OutputCheck(slot, Status.ERROR, f"NaN or infinities are wrong at {count:,} elements", is_nonfinite=True)
    if size and gaps.norm() > limits.norm:
        reason = f"relative error {float(gaps.norm()) / size:.1e}, where rounding in {name} explains {allowed:.1e}"
    else:
        reason = f"an element is off by {float(gaps.max()):.1e}, where rounding in {name} explains {limits.element:.1e}"
    return OutputCheck(slot, Status.ERROR, reason, allowed)


def judge_dropout(reference: Reference, actual: torch.Tensor) -> OutputCheck:
    """Check that dropout drops its share of the elements and scales the rest. Its draws cannot be repeated."""
    (given, *rest), options = reference.call.args or [None], reference.call.kwargs
    rate = float([*rest, options.get("p", 0.5)][0])
    is_live = without_extremes(given.detach(), given.dtype) != 0
    kept, count = is_live & (actual != 0), int(is_live.sum())
    scaled = given.detach().double()[kept] / max(1 - rate, 1e-30)
    limits = torch.finfo(actual.dtype)
    dropped, reason = count - int(kept.sum()), ""
    if (element_errors(actual[kept], scaled, actual.dtype) > 4 * limits.eps * (scaled.abs() + limits.tiny)).any():
        reason = f"what it keeps is not its input times {1 / max(1 - rate, 1e-30):.4g}"
    elif abs(dropped - rate * count) > _DROPOUT_SIGMAS * math.sqrt(count * rate * (1 - rate)) + 2 + 0.005 * count:
        reason = f"it drops {dropped / count:.1%} of the elements, and not {rate:.1%}"
    return OutputCheck("output.0", Status.ERROR if reason else Status.PASS, reason)


def measure(actual: torch.Tensor, expected: torch.Tensor, check: OutputCheck, family: Family) -> Measurements | None:
    """Measure a result against its reference for the result table, and look for the pattern of a wrong one."""
    if actual.shape != expected.shape or not actual.numel():
        return None
    dtype, shape = find_dtype(str(actual.dtype)) or FLOAT32, tuple(actual.shape)
    wide = torch.complex128 if dtype.kind == "complex" else torch.int64 if dtype.is_exact else torch.float64
    target, bench = (from_array(side.to(wide).resolve_conj().numpy(), dtype) for side in (actual, expected))
    difference = measure_blocks(target.blocks(), bench.blocks(), dtype, dtype)
    measured = Measurements(Tensor(str(expected.dtype), shape, *statistics_of(bench)), difference)
    if check.status is not Status.ERROR or not can_be_examined(dtype, shape):
        return measured
    pattern, error_map = examine_pair(
        (None, "result", dtype.name, shape, lambda: target),
        (None, "reference", dtype.name, shape, lambda: bench),
        difference.deviation,
        check.allowed or dtype.epsilon,
        family in (Family.CONTRACTION, Family.ATTENTION, Family.EXPONENTIAL),
    )
    return measured._replace(pattern=pattern, error_map=error_map)


def _has_lost_precision(call: RebuiltCall, phase: Phase, dtype: torch.dtype) -> bool:
    """Say whether a result is narrower than all its inputs, although autocast does not narrow its operator."""
    given = [tensor.dtype for tensor in call.inputs if tensor.is_floating_point()]
    is_asked = any(isinstance(value, torch.dtype) for value in (*call.args, *call.kwargs.values()))
    keeps_dtype = call.entry.family in _KEEP_THEIR_DTYPE and phase is Phase.FORWARD and not is_asked
    return keeps_dtype and dtype.is_floating_point and dtype.itemsize < min((d.itemsize for d in given), default=0)


def _is_mask(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Mark the elements that are an attention mask: the dtype's lowest value, plus a score."""
    return (expected.real / torch.finfo(dtype).min - 1).abs() < 0.01


def _kind(dtype: torch.dtype) -> str:
    return "floats" if dtype.is_floating_point else "complex numbers" if dtype.is_complex else "integers"
