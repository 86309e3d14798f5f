"""What two sketches reveal of the error between their tensors: its whole size, wherever it lies."""

import math

from msprobe.core import sketch
from msprobe.core.difference import Deviation
from msprobe.core.dtypes import find_dtype
from msprobe.dump.model import Tensor


def refine_by_sketches(bound: Deviation, target: Tensor, bench: Tensor) -> Deviation:
    """`bound` is what the statistics show, and stands where the sketches cannot be compared."""
    ours, theirs = target.sketch, bench.sketch
    assert ours and theirs
    dtype = find_dtype(bench.dtype)
    count = math.prod(bench.shape) * (2 if dtype and dtype.kind == "complex" else 1)

    # A mask constant in one dtype may be -inf in another.
    lost = (
        0
        if ours.negative_inf + ours.masked == theirs.negative_inf + theirs.masked
        else ours.negative_inf - theirs.negative_inf
    )
    mismatches = abs(ours.nan - theirs.nan) + abs(ours.positive_inf - theirs.positive_inf) + abs(lost)
    if mismatches:
        return bound._replace(
            nonfinite_mismatches=mismatches, target_nonfinite=sum(ours[1:4]), bench_nonfinite=sum(theirs[1:4])
        )
    kept = count - sum(theirs[1:5])
    if kept <= 0 or sum(ours[1:5]) != sum(theirs[1:5]):
        return bound
    if ours.text == theirs.text and not bound.differing:
        return bound._replace(sketched=True)
    try:
        target_buckets, bench_buckets = sketch.decode(ours.text, count), sketch.decode(theirs.text, count)
    except ValueError:
        return bound
    distance, size = math.dist(target_buckets, bench_buckets), math.hypot(*bench_buckets)
    if not math.isfinite(distance + size):
        return bound

    # Statistics cannot leave masks out, and a sketch's own length estimates the norm of the rest.
    scale = bound.scale if kept == count and bench.norm is not None else size / math.sqrt(kept)
    rms = max(distance, bound.max_abs if kept < count else _extremes_gap(target, bench)) / math.sqrt(kept)
    if kept == count and abs(bound.offset) > 1e-4 * scale:  # beyond what summing in float32 could add
        rms = max(rms, abs(bound.offset))
    return bound._replace(
        rms=rms,
        scale=scale,
        peak=max(bound.peak, scale),
        max_abs=min(max(_extremes_gap(target, bench) if kept == count else 0.0, 3 * rms), rms * math.sqrt(kept)),
        max_relative=rms / bound.nearest_zero if bound.nearest_zero else rms / scale * kept if scale else math.inf,
        differing=int(rms > 0),
        sketched=True,
    )


def _extremes_gap(target: Tensor, bench: Tensor) -> float:
    return max(abs((target.max or 0) - (bench.max or 0)), abs((target.min or 0) - (bench.min or 0)))
