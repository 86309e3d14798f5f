"""What two sketches reveal of the error between their tensors: its whole size, wherever it lies.

The aim is the `Deviation` that the kernel would measure on the tensors, which leaves out the mask constants that they
share and counts every other element.
"""

import math
from collections.abc import Sequence
from operator import add, mul
from typing import NamedTuple

from msprobe.core.dtypes import coarser, find_dtype
from msprobe.core.statistics import sketch
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.dump.model import Sketch, Tensor, dtype_of

# The weighted sums estimate the L2 distance too, but roughly: noise makes them 3.5 times too large once in 200,000.
_WEIGHTED_DIVISOR = 3.5 * sketch.WEIGHT_RMS * math.sqrt(sketch.WEIGHTED_SUMS)
_SUMMING_ERROR = 1e-6  # of a sketch that a device summed in float32
_Tensors = tuple[Tensor, Tensor]  # those that two sketches belong to


class _Estimate(NamedTuple):
    """An L2 distance, with each side's buckets for the elements that it covers."""

    distance: float
    target: Sequence[float]
    bench: Sequence[float]
    elements: int

    @property
    def relative(self) -> float:
        size = math.hypot(*self.bench)
        return self.distance / size if size else math.inf if self.distance else 0.0


def refine_by_sketches(bound: Deviation, target: Tensor, bench: Tensor, extremes_gap: float) -> Deviation:
    """Refine `bound`, the error that the statistics show. Return it unchanged if the sketches cannot be compared.

    `extremes_gap` is how far the maxima or the minima lie apart, unless they are masks.
    """
    target_sketch, bench_sketch = target.sketch, bench.sketch
    assert target_sketch and bench_sketch
    dtype = find_dtype(bench.dtype)
    count = math.prod(bench.shape) * (2 if dtype and dtype.kind == "complex" else 1)
    if target_sketch == bench_sketch and not bound.differing:
        return bound._replace(sketched=_is_format_2(bench) or _count_left_out(bench_sketch) < count)
    try:
        if mismatches := _nonfinite_mismatches(target_sketch, bench_sketch, (target, bench), count):
            bound = bound._replace(target_nonfinite=sum(target_sketch[1:4]), bench_nonfinite=sum(bench_sketch[1:4]))
            return bound._replace(nonfinite_mismatches=mismatches)
        estimate = _estimate_distance(target_sketch, bench_sketch, (target, bench), count)
    except ValueError:  # a damaged sketch
        return bound
    if estimate is None:
        return bound
    size = math.hypot(*estimate.bench)
    if not math.isfinite(estimate.distance + size):
        return bound

    # Statistics cannot leave masks out, and a sketch's own length estimates the norm of the rest.
    is_whole = not (_count_left_out(target_sketch) or _count_left_out(bench_sketch))
    root_count = math.sqrt(max(estimate.elements, 1))
    if is_whole:  # integers have no norm on record, and `bound` takes the low values of a scaled gradient for a mask
        has_scale = bench.norm is not None and (bench.min or 0) > MASK_CEILING
        scale = bound.scale if has_scale else max(size, bound.peak) / root_count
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


def _count_left_out(counts: Sketch) -> int:
    return counts.nan + counts.positive_inf + counts.negative_inf + counts.masked


def _decoded(text: str | None, count: int) -> Sequence[float]:
    return (0.0,) * min(count, sketch.BUCKETS) if text is None else sketch.decode(text, count)


def _count_moved(target: Sketch, bench: Sketch, count: int) -> float:
    """Estimate how many elements are -9000 or below on one side only."""
    if target.low_places == bench.low_places:
        gap = 0.0
    else:
        gap = math.dist(_decoded(target.low_places, count), _decoded(bench.low_places, count))
    if not gap <= count:
        raise ValueError("no sketch of places")
    return min(count, max(gap * gap, abs(target.negative_inf + target.masked - bench.negative_inf - bench.masked)))


def _nonfinite_mismatches(target: Sketch, bench: Sketch, tensors: _Tensors, count: int) -> int:
    mismatches = abs(target.nan - bench.nan) + abs(target.positive_inf - bench.positive_inf)
    if not (target.negative_inf or bench.negative_inf):
        return mismatches
    lost = abs(target.negative_inf - bench.negative_inf)
    if not all(map(_is_format_2, tensors)):  # any masked element may stand for -inf
        return mismatches + (lost if target.negative_inf + target.masked != bench.negative_inf + bench.masked else 0)
    # The lowest value of one dtype may be -inf in another.
    is_mixed = find_dtype(tensors[0].dtype) != find_dtype(tensors[1].dtype)
    if lost and not (is_mixed and target.negative_inf + target.lowest == bench.negative_inf + bench.lowest):
        return mismatches + lost
    if target.masked == target.lowest and bench.masked == bench.lowest:  # as many, but perhaps in other places
        mismatches += round(_count_moved(target, bench, count))
    return mismatches


def _estimate_distance(target: Sketch, bench: Sketch, tensors: _Tensors, count: int) -> _Estimate | None:
    """Estimate the distance, or return None where format 1 leaves out elements that are not known to match."""
    buckets = sketch.decode(target.text, count), sketch.decode(bench.text, count)
    main = _Estimate(math.dist(*buckets), *buckets, count - _count_left_out(bench))
    if not all(map(_is_format_2, tensors)):
        return main if main.elements > 0 and _count_left_out(target) == _count_left_out(bench) else None
    if not (target.masked or bench.masked):
        return _with_weighted_sums(main, target, bench)
    if moved := _count_moved(target, bench, count):
        return _with_moved_lows(main, target, bench, tensors, count, moved)

    main = _with_weighted_sums(main, target, bench)
    # Values near -65504 are a mask that another dtype spells otherwise, or data that rounding moves across that band.
    without, with_half = (_estimate_low_values(target, bench, count, has_half) for has_half in (False, True))
    low = with_half if with_half.distance < without.distance / 2 else without
    if low.relative <= max(coarser(*map(dtype_of, tensors)).epsilon, _SUMMING_ERROR):  # the same mask
        return main
    whole = _join_estimates(main, low)._replace(distance=math.hypot(main.distance, low.distance))
    return whole if whole.relative >= main.relative else main  # the size of low values is not to hide other errors


def _with_weighted_sums(main: _Estimate, target: Sketch, bench: Sketch) -> _Estimate:
    if target.weighted is None or bench.weighted is None or target.weighted == bench.weighted:
        return main
    sums = sketch.decode(target.weighted, sketch.WEIGHTED_SUMS), sketch.decode(bench.weighted, sketch.WEIGHTED_SUMS)
    proven = math.dist(*sums) / _WEIGHTED_DIVISOR
    return main._replace(distance=proven) if main.distance < proven < math.inf else main


def _with_moved_lows(
    main: _Estimate, target: Sketch, bench: Sketch, tensors: _Tensors, count: int, moved: float
) -> _Estimate:
    """Estimate the distance where some elements are -9000 or below on one side only."""
    minima = [tensor.min for tensor in tensors if tensor.min is not None and tensor.min <= MASK_CEILING]
    has_huge = any(low <= sketch.SINGLE_LOWEST[1] for low in minima)
    has_only_constants = target.masked == target.lowest and bench.masked == bench.lowest
    lost = abs(target.negative_inf + target.lowest - bench.negative_inf - bench.lowest)
    if has_only_constants or (has_huge and lost):  # a dtype's lowest value stands against an ordinary one
        constant = min(-min(minima, default=sketch.HALF_LOWEST[1]), -sketch.SINGLE_LOWEST[1])
        return main._replace(distance=constant * math.sqrt(moved if has_only_constants else lost))
    whole = _join_estimates(main, _estimate_low_values(target, bench, count, has_half=not has_huge))
    # Data that rounding takes across -9000 moves by little. A mask in another place moves by its whole size, and is
    # then measured against the elements that are no mask.
    is_rounding = whole.distance < -MASK_CEILING / 2 * math.sqrt(moved)
    return whole if is_rounding or main.elements <= 0 else main._replace(distance=whole.distance)


def _estimate_low_values(target: Sketch, bench: Sketch, count: int, has_half: bool) -> _Estimate:
    t, b = _decoded(target.low_values, count), _decoded(bench.low_values, count)
    if has_half:
        t, b = _sum(t, _decoded(target.half_lowest, count)), _sum(b, _decoded(bench.half_lowest, count))
    return _Estimate(math.dist(t, b), t, b, bench.masked - (0 if has_half else bench.lowest))


def _join_estimates(main: _Estimate, low: _Estimate) -> _Estimate:
    """Estimate the distance over two sets of elements. Sketches are linear, so they can be added."""
    target, bench = _sum(main.target, low.target), _sum(main.bench, low.bench)
    return _Estimate(math.dist(target, bench), target, bench, main.elements + low.elements)


def _sum(first: Sequence[float], second: Sequence[float]) -> Sequence[float]:
    return tuple(map(add, first, second))
