"""Saying what went wrong in a reduction: a constant factor, a rank's share, or a narrow dtype on the wire."""

import math
import struct
from collections.abc import Iterable, Sequence

from msprobe.comparison.measure.sketches import projection
from msprobe.comparison.results import Row
from msprobe.core.dtypes import DTYPES, FLOAT32, Dtype
from msprobe.core.statistics.sample import sample_bytes
from msprobe.diagnosis.noise.operands import Operand
from msprobe.diagnosis.reductions.shares import Shares, Vector, added, sketches_of
from msprobe.diagnosis.tolerances import MARGIN
from msprobe.dump.model import Content, Tensor, dtype_of

_WIRES = (DTYPES["bfloat16"], DTYPES["float16"])
_MIN_VALUES = 8  # fewer sums or distinct elements fit almost any explanation
_SAME_SCALE = 0.05  # relative: a factor this close to a loss scale is taken for it
_FIT = 0.1  # an explanation must leave less than this share of the error


def explain_reduction(
    row: Row, operand: Operand, shares: Shares | None, wires: tuple[Dtype, Dtype], loss_scales: Sequence[float]
) -> str | None:
    """Describe a simple fault that accounts for a gradient's error. `wires` holds each side's `wire_dtype`."""
    error, (gain, rest) = operand.deviation.relative_l2, split_gain(row, operand)
    if not (operand.scale and operand.rms):
        return None
    if rest <= _FIT * operand.rms and operand.size > 1:
        tolerance = max(MARGIN * rest / operand.scale, MARGIN * operand.dtype.epsilon, 1e-3)
        return _describe_factor(gain, min(tolerance, 0.05), loss_scales)
    if shares and (both := sketches_of(row)) and (text := _describe_share(both[0], shares, _FIT * min(error, 1))):
        return text
    for side, wire, other in (("target", *wires), ("bench", *wires[::-1])):
        if wire.epsilon > other.epsilon and error < MARGIN * wire.epsilon:
            return f"the {side}'s values fit {wire.name}, so its reduction has that narrow dtype on the wire"
    for wire in _WIRES:
        if wire.epsilon > operand.dtype.epsilon and wire.epsilon / 20 < error < wire.epsilon / 2:
            return f"that is as much as a narrow dtype on the wire leaves, such as {wire.name}"
    return None


def split_gain(row: Row, operand: Operand) -> tuple[float, float]:
    """Return the factor on the bench that comes closest to the target, and the RMS of the error that it leaves."""
    if operand.deviation.estimated and (both := sketches_of(row)):
        gain = projection(*both, math.hypot(*both[1]))
        return gain, math.dist(both[0], _scaled(both[1], gain)) / math.sqrt(operand.size)
    gain = operand.deviation.gain
    along = min(abs(gain - 1) * operand.scale, operand.rms)
    return gain, math.sqrt(operand.rms - along) * math.sqrt(operand.rms + along)


def misfit(whole: Vector, parts: Vector) -> float:
    """Return the share of `whole` that no multiple of `parts` accounts for."""
    if not (length := math.hypot(*whole)):
        return float(any(parts))
    return math.dist(whole, _scaled(parts, projection(whole, parts, math.hypot(*parts)))) / length


def wire_dtype(gradients: Iterable[Content]) -> Dtype:
    """Return the narrowest dtype that holds the sampled elements of most of these float32 gradients exactly."""
    samples = [values for values in map(_float32_sample, gradients) if len(set(values)) >= _MIN_VALUES]
    for wire in _WIRES:
        if 2 * sum(_fits(values, wire) for values in samples) > len(samples):
            return wire
    return DTYPES["float64"]


def _describe_factor(gain: float, tolerance: float, loss_scales: Sequence[float]) -> str:
    if not gain:
        return "the target's is all zeros"
    times = f"the target's is {gain:.4g} times the bench's"
    for side, excess, scale in zip(("target", "bench"), (gain, 1 / gain), loss_scales, strict=False):
        if scale != 1 and math.isclose(excess, scale, rel_tol=_SAME_SCALE):
            return (
                f"{times}, so the {side}'s loss scale of {scale:g} is still on it, as without scaler.step or unscale_"
            )
        if scale != 1 and math.isclose(1 / excess, scale, rel_tol=_SAME_SCALE):
            return (
                f"{times}, so the {side}'s loss scale of {scale:g} was taken off twice, "
                "as when clipping comes before unscale_"
            )
    for count, meaning in ((gain, "a sum over {} ranks for a mean"), (1 / gain, "a mean over {} ranks for a sum")):
        if 1.5 < count < 1e6 and math.isclose(count, round(count), rel_tol=tolerance):
            return f"{times}, as when the reduction gives {meaning.format(round(count))}"
    return f"{times}, as after another weight in the reduction, another clipping or another loss scale"


def _describe_share(gradient: Vector, shares: Shares, tolerance: float) -> str | None:
    """Name the rank whose share the target's sum lacks, or has twice."""
    total = shares.target
    if not total or len(total) != len(gradient) or len(total) < _MIN_VALUES or len(shares.by_rank) < 2:
        return None
    if misfit(gradient, total) <= tolerance:
        return None
    for weight, words in ((-1.0, "is missing from"), (1.0, "counts twice in")):
        gaps = {rank: misfit(gradient, added(total, _scaled(own, weight))) for rank, own in shares.by_rank.items()}
        rank = min(gaps, key=gaps.__getitem__)
        if gaps[rank] <= tolerance:
            return f"the share of rank {rank} {words} the target's sum"
    alone = (rank for rank, own in shares.by_rank.items() if misfit(gradient, own) <= tolerance)
    return next((f"the target's holds the share of rank {rank} alone, so it was not reduced" for rank in alone), None)


def _scaled(vector: Vector, factor: float) -> Vector:
    return [factor * number for number in vector]


def _float32_sample(tensor: Content) -> tuple[float, ...]:
    is_float32 = type(tensor) is Tensor and dtype_of(tensor) is FLOAT32
    raw = sample_bytes(tensor.sample, 4, math.prod(tensor.shape)) if is_float32 and type(tensor) is Tensor else None
    return struct.unpack(f"<{len(raw) // 4}f", raw) if raw else ()


def _fits(values: tuple[float, ...], wire: Dtype) -> bool:
    """Say whether the values have no more bits than the dtype. A mean over 2, 4 or 8 ranks keeps that."""
    return all((math.frexp(value)[0] * 2 / wire.epsilon).is_integer() for value in values)
