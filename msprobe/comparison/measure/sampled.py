"""What two samples prove of the error between their tensors. A tensor that is kept whole is measured exactly."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import ne, sub

from msprobe.comparison.measure.sketches import projection
from msprobe.core.dtypes import find_dtype
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.sample import SIZE, sample_values, stored_places
from msprobe.core.statistics.sums import MASK_CEILING, KernelOptions, same_mask
from msprobe.dump.model import Tensor, dtype_of


def sample_of(tensor: Tensor) -> tuple[float, ...] | None:
    """Return the elements that a dump keeps of a tensor, or None if it has none that can be read."""
    return sample_values(tensor.sample, dtype_of(tensor), math.prod(tensor.shape))


def refine_by_samples(estimate: Deviation, target: Tensor, bench: Tensor) -> Deviation:
    """Increase `estimate` to the error that the samples prove. Return it unchanged if they cannot be read."""
    if target.sample == bench.sample and not estimate.differing:
        return estimate
    count, target_dtype, bench_dtype = math.prod(bench.shape), find_dtype(target.dtype), find_dtype(bench.dtype)
    if target_dtype is None or bench_dtype is None:
        return estimate
    target_values: Sequence[float] | None = sample_values(target.sample, target_dtype, count)
    bench_values: Sequence[float] | None = sample_values(bench.sample, bench_dtype, count)
    if target_values is None or bench_values is None:
        return estimate

    is_exact, distance = target_dtype.is_exact and bench_dtype.is_exact, math.dist(target_values, bench_values)
    if count > SIZE and not is_exact and distance <= estimate.max_abs:  # the usual case: they add nothing
        return estimate
    if count > SIZE and (distinct := _distinct_indices(bench.shape)):
        target_values, bench_values = [target_values[i] for i in distinct], [bench_values[i] for i in distinct]
    options = KernelOptions.for_dtypes(target_dtype, bench_dtype)
    nonfinite = 0, 0, 0
    if not math.isfinite(distance) or min(bench_values) <= MASK_CEILING:
        target_values, bench_values, nonfinite = without_masks_and_nonfinite(target_values, bench_values, options)
    if count <= SIZE:
        whole = _measure_whole(target_values, bench_values, nonfinite, options)
        return whole._replace(nearest_zero=estimate.nearest_zero)

    gaps = list(map(sub, target_values, bench_values))
    rms = max(estimate.rms, math.hypot(*gaps) / math.sqrt(count))
    differing = int(rms > 0)
    if is_exact and differing:
        differing = max(1, round(count * sum(map(bool, gaps)) / len(gaps)))
    mismatches, target_nonfinite, bench_nonfinite = nonfinite
    if mismatches > estimate.nonfinite_mismatches:
        estimate = estimate._replace(
            nonfinite_mismatches=mismatches,
            target_nonfinite=max(estimate.target_nonfinite, target_nonfinite),
            bench_nonfinite=max(estimate.bench_nonfinite, bench_nonfinite),
        )
    max_abs = max(estimate.max_abs, float(max(map(abs, gaps), default=0)))
    return estimate._replace(rms=rms, max_abs=max_abs, differing=differing)


@lru_cache(maxsize=4096)
def _distinct_indices(shape: tuple[int, ...]) -> list[int] | None:
    """Return one of a sample's elements for each of its places, or None if no place repeats."""
    indices = {place: index for index, place in enumerate(stored_places(shape))}
    return list(indices.values()) if len(indices) < SIZE else None


def without_masks_and_nonfinite(
    target: Sequence[float], bench: Sequence[float], options: KernelOptions
) -> tuple[list[float], list[float], tuple[int, int, int]]:
    """Return both sides' elements without mask constants, NaN and infinities, and three counts.

    The counts are of the non-finite mismatches, the target's non-finite values, and the bench's.
    """
    kept_target, kept_bench = [], []
    mismatches = target_nonfinite = bench_nonfinite = 0
    for t, b in zip(target, bench, strict=True):
        if b <= MASK_CEILING and same_mask(t, b, options.mask_tolerance, options.infinity_is_mask):
            continue
        if math.isfinite(t) and math.isfinite(b):
            kept_target.append(t)
            kept_bench.append(b)
        else:
            mismatches += t != b and not (math.isnan(t) and math.isnan(b))
            target_nonfinite += not math.isfinite(t)
            bench_nonfinite += not math.isfinite(b)
    return kept_target, kept_bench, (mismatches, target_nonfinite, bench_nonfinite)


def _measure_whole(
    target: Sequence[float], bench: Sequence[float], nonfinite: tuple[int, int, int], options: KernelOptions
) -> Deviation:
    gaps, count, norm = list(map(sub, target, bench)), max(len(bench), 1), math.hypot(*bench)
    relative = (abs(gap) / (abs(b) or options.zero_guard) for gap, b in zip(gaps, bench, strict=True))
    return Deviation(
        math.hypot(*gaps) / math.sqrt(count),
        norm / math.sqrt(count),
        float(max(map(abs, bench), default=0)),
        float(max(map(abs, gaps), default=0)),
        max(relative, default=0.0),
        sum(map(ne, target, bench)),
        *nonfinite,
        gain=projection(target, bench, norm),
        offset=sum(gaps) / count,
        estimated=True,  # there are no tensor files for a closer look, and `local` and `spike` are not measured
        sketched=True,
    )
