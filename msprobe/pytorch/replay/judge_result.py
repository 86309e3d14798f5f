"""One result against its reference."""

import math

import torch

from msprobe.comparison.results import Residual
from msprobe.core.dtypes import FLOAT32, find_dtype
from msprobe.core.statistics.metrics import measure_blocks
from msprobe.diagnosis.patterns.examine import can_be_examined
from msprobe.diagnosis.patterns.fits import examine_pair
from msprobe.dump.model import Phase, Tensor
from msprobe.dump.read.describe_files import statistics_of
from msprobe.formats.lazy import from_array
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.replay.element_errors import errors
from msprobe.pytorch.replay.float64_reference import Limits, Reference, ordinary
from msprobe.replay.outcomes import Evidence, OutputCheck, Status

_DROPOUT_SIGMAS = 6
_KEEP_THEIR_DTYPE = (
    Family.ADD,
    Family.MULTIPLY,
    Family.STEEP,
    Family.EXPONENTIAL,
    Family.SMOOTH,
    Family.PERIODIC,
    Family.LOSS,
    Family.SUM,
)


def judge(
    reference: Reference, phase: Phase, places: tuple[int, ...], slot: str, actual: torch.Tensor, is_recorded: bool
) -> OutputCheck:
    expected, dtype = reference.expected(phase, places), actual.dtype
    if actual.shape != expected.shape:
        return OutputCheck(
            slot, Status.ERROR, f"its shape is {list(actual.shape)}, and should be {list(expected.shape)}"
        )
    if phase is Phase.BACKWARD and dtype.is_complex and not expected.is_complex():  # autograd keeps the real part
        actual, dtype = actual.real, actual.real.dtype
    if _has_lost_precision(reference, phase, dtype):
        return OutputCheck(slot, Status.ERROR, f"its dtype is {dtype}, and narrower than that of any of its inputs")
    if _kind(dtype) != _kind(expected.dtype):
        return OutputCheck(slot, Status.ERROR, f"its dtype is {dtype}, where the CPU gives {_kind(expected.dtype)}")
    gaps = errors(reference.without_ties(phase, places, actual), expected, dtype)
    limits = reference.limits(phase, places, dtype, gaps, is_recorded)
    check = _judge_gaps(slot, actual, expected, gaps, limits)
    return check._replace(residual=_residual(expected, dtype, gaps, limits))


def _residual(expected: torch.Tensor, dtype: torch.dtype, gaps: torch.Tensor, limits: Limits) -> Residual:
    is_right = limits.admit(gaps)
    if _kind(dtype) == "integers" or not gaps.numel():
        return Residual(0.0 if is_right else math.inf, float(gaps.sum()) / max(gaps.numel(), 1), 0.0)
    distance = float(gaps.norm())
    if not (math.isfinite(distance) and limits.norm and limits.element):
        return Residual(0.0, 0.0, 0.0) if is_right else Residual(math.inf, math.inf, torch.finfo(dtype).eps)
    size = float(ordinary(expected, dtype).norm()) or limits.norm
    excess = max(distance / limits.norm, float(gaps.max()) / limits.element)
    return Residual(excess, distance / size, limits.norm / size)


def _judge_gaps(
    slot: str, actual: torch.Tensor, expected: torch.Tensor, gaps: torch.Tensor, limits: Limits
) -> OutputCheck:
    dtype = actual.dtype
    if _kind(dtype) == "integers":
        reason = f"{int(gaps.sum()):,} of {gaps.numel():,} elements differ"
        return OutputCheck(slot, Status.PASS) if limits.admit(gaps) else OutputCheck(slot, Status.ERROR, reason)
    size, name = float(ordinary(expected, dtype).norm()), str(dtype).removeprefix("torch.")
    allowed, is_finite = limits.norm / size if size else None, actual.to(expected.dtype).isfinite()
    if limits.admit(gaps):
        lost = int((~is_finite & expected.isfinite() & ~_is_mask(expected, dtype)).sum())
        reason = f"the true result is too large for {name} at {lost:,} of {gaps.numel():,} elements"
        return (
            OutputCheck(slot, Status.WARNING, reason, allowed, is_nonfinite=True)
            if lost
            else OutputCheck(slot, Status.PASS, "", allowed)
        )
    wrong = gaps.sum(-1) if dtype.is_complex else gaps
    if strays := int(((is_finite != expected.isfinite()) & (wrong > 0)).sum()):
        return OutputCheck(slot, Status.ERROR, f"NaN or infinities are wrong at {strays:,} elements", is_nonfinite=True)
    if size and gaps.norm() > limits.norm:
        reason = f"relative error {float(gaps.norm()) / size:.1e}, where rounding in {name} explains {allowed:.1e}"
    else:
        reason = f"an element is off by {float(gaps.max()):.1e}, where rounding in {name} explains {limits.element:.1e}"
    return OutputCheck(slot, Status.ERROR, reason, allowed)


def judge_dropout(reference: Reference, actual: torch.Tensor) -> OutputCheck:
    """Its draws cannot be repeated. It must still drop its share, and scale the rest."""
    (given, *rest), options = reference.call.args or [None], reference.call.kwargs
    rate = float([*rest, options.get("p", 0.5)][0])
    is_live = ordinary(given.detach(), given.dtype) != 0
    kept, count = is_live & (actual != 0), int(is_live.sum())
    scaled = given.detach().double()[kept] / max(1 - rate, 1e-30)
    limits = torch.finfo(actual.dtype)
    if (errors(actual[kept], scaled, actual.dtype) > 4 * limits.eps * (scaled.abs() + limits.tiny)).any():
        return OutputCheck(
            "output.0", Status.ERROR, f"what it keeps is not its input times {1 / max(1 - rate, 1e-30):.4g}"
        )
    dropped = count - int(kept.sum())
    if abs(dropped - rate * count) > _DROPOUT_SIGMAS * math.sqrt(count * rate * (1 - rate)) + 2 + 0.005 * count:
        return OutputCheck(
            "output.0", Status.ERROR, f"it drops {dropped / count:.1%} of the elements, and not {rate:.1%}"
        )
    return OutputCheck("output.0", Status.PASS)


def evidence_of(actual: torch.Tensor, expected: torch.Tensor, check: OutputCheck, accumulates: bool) -> Evidence | None:
    if actual.shape != expected.shape or not actual.numel():
        return None
    dtype, shape = find_dtype(str(actual.dtype)) or FLOAT32, tuple(actual.shape)
    wide = torch.complex128 if dtype.kind == "complex" else torch.int64 if dtype.is_exact else torch.float64
    ours, theirs = (from_array(side.to(wide).resolve_conj().numpy(), dtype) for side in (actual, expected))
    difference = measure_blocks(ours.blocks(), theirs.blocks(), dtype, dtype)
    evidence = Evidence(Tensor(str(expected.dtype), shape, *statistics_of(theirs)), difference)
    if check.status is not Status.ERROR or not can_be_examined(dtype, shape):
        return evidence
    pattern, error_map = examine_pair(
        (None, "result", dtype.name, shape, lambda: ours),
        (None, "reference", dtype.name, shape, lambda: theirs),
        difference.deviation,
        check.allowed or dtype.epsilon,
        accumulates,
    )
    return evidence._replace(pattern=pattern, error_map=error_map)


def _has_lost_precision(reference: Reference, phase: Phase, dtype: torch.dtype) -> bool:
    """Autocast narrows only products and their like."""
    call = reference.call
    given = [tensor.dtype for tensor in tensors_in([call.args, call.kwargs]) if tensor.is_floating_point()]
    is_asked = any(isinstance(value, torch.dtype) for value in (*call.args, *call.kwargs.values()))
    keeps_dtype = (
        family_of(reference.recorded.operator) in _KEEP_THEIR_DTYPE and phase is Phase.FORWARD and not is_asked
    )
    return keeps_dtype and dtype.is_floating_point and dtype.itemsize < min((d.itemsize for d in given), default=0)


def _is_mask(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The lowest value, plus a score."""
    return (expected.real / torch.finfo(dtype).min - 1).abs() < 0.01


def _kind(dtype: torch.dtype) -> str:
    return "floats" if dtype.is_floating_point else "complex numbers" if dtype.is_complex else "integers"
