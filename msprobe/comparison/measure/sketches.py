"""What two sketches reveal of the error between their tensors: its whole size, wherever it lies.

The aim is the `Deviation` that the kernel would measure on the tensors, which leaves out the mask constants that they
share and counts every other element.
"""

import math
from collections.abc import Sequence
from operator import add, mul
from typing import NamedTuple

from msprobe.core.dtypes import FLOAT32, coarser, find_dtype
from msprobe.core.statistics import sketch
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.dump.model import Sketch, Tensor

# The weighted sums estimate the L2 distance too, but roughly: noise makes them 3.5 times too large once in 200,000.
_WEIGHTED_DIVISOR = 3.5 * sketch.WEIGHT_RMS * math.sqrt(sketch.WEIGHTED_SUMS)
_SUMMING_ERROR = 1e-6  # of a sketch that a device summed in float32


class _Estimate(NamedTuple):
    """An L2 distance, and the buckets of the elements that it is to be held against."""

    distance: float
    target: Sequence[float]
    bench: Sequence[float]
    elements: int

    @property
    def relative(self) -> float:
        size = math.hypot(*self.bench)
        return self.distance / size if size else math.inf if self.distance else 0.0


def refine_by_sketches(bound: Deviation, target: Tensor, bench: Tensor, extremes_gap: float) -> Deviation:
    """Improve on `bound`, which is what the statistics show. It stands where the sketches cannot be compared.

    `extremes_gap` is how far the maxima or the minima lie apart, unless they are masks.
    """
    ours, theirs = target.sketch, bench.sketch
    assert ours and theirs
    dtype = find_dtype(bench.dtype)
    count = math.prod(bench.shape) * (2 if dtype and dtype.kind == "complex" else 1)
    if ours == theirs and not bound.differing:
        return bound._replace(sketched=_is_format_2(bench) or _left_out(theirs) < count)
    try:
        if mismatches := _nonfinite_mismatches(target, bench, count):
            return bound._replace(
                nonfinite_mismatches=mismatches, target_nonfinite=sum(ours[1:4]), bench_nonfinite=sum(theirs[1:4])
            )
        estimate = _estimate(target, bench, count)
    except ValueError:  # a damaged sketch
        return bound
    if estimate is None:
        return bound
    size = math.hypot(*estimate.bench)
    if not math.isfinite(estimate.distance + size):
        return bound

    # Statistics cannot leave masks out, and a sketch's own length estimates the norm of the rest.
    is_whole = not (_left_out(ours) or _left_out(theirs))
    root_count = math.sqrt(max(estimate.elements, 1))
    if is_whole:  # integers have no norm on record
        scale = bound.scale if bench.norm is not None else max(size, bound.peak) / root_count
    else:
        scale = size / root_count
    rms = max(estimate.distance, extremes_gap) / root_count
    if is_whole and abs(bound.offset) > 1e-4 * scale:  # beyond what summing in float32 could add
        rms = max(rms, abs(bound.offset))
    nearest_zero = bound.nearest_zero
    return bound._replace(
        rms=rms,
        scale=scale,
        peak=max(bound.peak, scale),
        max_abs=min(max(extremes_gap, 3 * rms), rms * root_count),
        max_relative=rms / nearest_zero if nearest_zero else rms / scale * estimate.elements if scale else math.inf,
        differing=int(rms > 0),
        gain=projection(estimate.target, estimate.bench, size),
        offset=bound.offset if is_whole else 0.0,
        sketched=True,
    )


def projection(target: Sequence[float], bench: Sequence[float], bench_norm: float) -> float:
    """Return the factor on `bench` that comes closest to `target`."""
    if not bench_norm or target == bench:
        return 1.0
    gain: float = sum(map(mul, target, bench)) / bench_norm / bench_norm
    return gain if math.isfinite(gain) else 1.0


def _is_format_2(tensor: Tensor) -> bool:
    return tensor.sample is not None or (tensor.sketch is not None and tensor.sketch.weighted is not None)


def _left_out(counts: Sketch) -> int:
    return counts.nan + counts.positive_inf + counts.negative_inf + counts.masked


def _decoded(text: str | None, count: int) -> Sequence[float]:
    return (0.0,) * min(count, sketch.BUCKETS) if text is None else sketch.decode(text, count)


def _moved(ours: Sketch, theirs: Sketch, count: int) -> float:
    """Estimate how many elements are -9000 or below on one side only."""
    if ours.low_places == theirs.low_places:
        gap = 0.0
    else:
        gap = math.dist(_decoded(ours.low_places, count), _decoded(theirs.low_places, count))
    if not gap <= count:
        raise ValueError("no sketch of places")
    return min(count, max(gap * gap, abs(ours.negative_inf + ours.masked - theirs.negative_inf - theirs.masked)))


def _nonfinite_mismatches(target: Tensor, bench: Tensor, count: int) -> int:
    ours, theirs = target.sketch, bench.sketch
    assert ours and theirs
    mismatches = abs(ours.nan - theirs.nan) + abs(ours.positive_inf - theirs.positive_inf)
    if not (ours.negative_inf or theirs.negative_inf):
        return mismatches
    lost = abs(ours.negative_inf - theirs.negative_inf)
    if not (_is_format_2(target) and _is_format_2(bench)):  # any masked element may stand for -inf
        return mismatches + (lost if ours.negative_inf + ours.masked != theirs.negative_inf + theirs.masked else 0)
    # The lowest value of one dtype may be -inf in another.
    is_mixed = find_dtype(target.dtype) != find_dtype(bench.dtype)
    if lost and not (is_mixed and ours.negative_inf + ours.lowest == theirs.negative_inf + theirs.lowest):
        return mismatches + lost
    if ours.masked == ours.lowest and theirs.masked == theirs.lowest:  # as many, but perhaps in other places
        mismatches += round(_moved(ours, theirs, count))
    return mismatches


def _estimate(target: Tensor, bench: Tensor, count: int) -> _Estimate | None:
    """Return None where a sketch of format 1 leaves out elements that are not known to match."""
    ours, theirs = target.sketch, bench.sketch
    assert ours and theirs
    buckets = sketch.decode(ours.text, count), sketch.decode(theirs.text, count)
    main = _Estimate(math.dist(*buckets), *buckets, count - _left_out(theirs))
    if not (_is_format_2(target) and _is_format_2(bench)):
        return main if main.elements > 0 and _left_out(ours) == _left_out(theirs) else None
    if not (ours.masked or theirs.masked):
        return _with_weighted_sums(main, ours, theirs)
    if moved := _moved(ours, theirs, count):
        return _with_moved_lows(main, target, bench, count, moved)

    main = _with_weighted_sums(main, ours, theirs)
    # Values near -65504 are a mask that another dtype spells otherwise, or data that rounding moves across that band.
    without, with_half = (_low_values(ours, theirs, count, has_half) for has_half in (False, True))
    low = with_half if with_half.distance < without.distance / 2 else without
    epsilon = coarser(find_dtype(target.dtype) or FLOAT32, find_dtype(bench.dtype) or FLOAT32).epsilon
    if low.relative <= max(epsilon, _SUMMING_ERROR):  # the same mask
        return main
    whole = _joined(main, low)._replace(distance=math.hypot(main.distance, low.distance))
    return whole if whole.relative >= main.relative else main  # the size of low values is not to hide other errors


def _with_weighted_sums(main: _Estimate, ours: Sketch, theirs: Sketch) -> _Estimate:
    if ours.weighted is None or theirs.weighted is None or ours.weighted == theirs.weighted:
        return main
    sums = sketch.decode(ours.weighted, sketch.WEIGHTED_SUMS), sketch.decode(theirs.weighted, sketch.WEIGHTED_SUMS)
    proven = math.dist(*sums) / _WEIGHTED_DIVISOR
    return main._replace(distance=proven) if main.distance < proven < math.inf else main


def _with_moved_lows(main: _Estimate, target: Tensor, bench: Tensor, count: int, moved: float) -> _Estimate:
    """Estimate the distance where some elements are -9000 or below on one side only."""
    ours, theirs = target.sketch, bench.sketch
    assert ours and theirs
    minima = [low for low in (target.min, bench.min) if low is not None and low <= MASK_CEILING]
    has_huge = any(low <= sketch.SINGLE_LOWEST[1] for low in minima)
    has_only_constants = ours.masked == ours.lowest and theirs.masked == theirs.lowest
    lost = abs(ours.negative_inf + ours.lowest - theirs.negative_inf - theirs.lowest)
    if has_only_constants or (has_huge and lost):  # a dtype's lowest value stands against an ordinary one
        constant = min(-min(minima, default=sketch.HALF_LOWEST[1]), -sketch.SINGLE_LOWEST[1])
        return main._replace(distance=constant * math.sqrt(moved if has_only_constants else lost))
    whole = _joined(main, _low_values(ours, theirs, count, has_half=not has_huge))
    # Data that rounding takes across -9000 moves by little. A mask in another place moves by its whole size, and is
    # then held against the elements that are no mask.
    is_rounding = whole.distance < -MASK_CEILING / 2 * math.sqrt(moved)
    return whole if is_rounding or main.elements <= 0 else main._replace(distance=whole.distance)


def _low_values(ours: Sketch, theirs: Sketch, count: int, has_half: bool) -> _Estimate:
    target, bench = (_decoded(side.low_values, count) for side in (ours, theirs))
    if has_half:
        target = _sum(target, _decoded(ours.half_lowest, count))
        bench = _sum(bench, _decoded(theirs.half_lowest, count))
    return _Estimate(math.dist(target, bench), target, bench, theirs.masked - (0 if has_half else theirs.lowest))


def _joined(main: _Estimate, low: _Estimate) -> _Estimate:
    """Sketches are linear, so the sum of two is the sketch of both sets of elements."""
    target, bench = _sum(main.target, low.target), _sum(main.bench, low.bench)
    return _Estimate(math.dist(target, bench), target, bench, main.elements + low.elements)


def _sum(first: Sequence[float], second: Sequence[float]) -> Sequence[float]:
    return tuple(map(add, first, second))
