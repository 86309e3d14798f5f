"""What max, min, mean and norm reveal of the error between two tensors.

They can only show part of it: values that were reordered, for one, leave all four as they were. Sketches and
samples, which msprobe's own recorder adds, improve on them.
"""

import math

from msprobe.comparison.measure.sampled import refine_by_samples, without_masks_and_nonfinite
from msprobe.comparison.measure.sketches import refine_by_sketches
from msprobe.core.dtypes import FLOAT32, coarser, find_dtype
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.sums import MASK_CEILING, KernelOptions, same_mask
from msprobe.dump.model import Statistic, Tensor, dtype_of

_EMPTY = Deviation(0.0, 0.0, 0.0, 0.0, 0.0, 0)


def estimate_deviation(target: Tensor, bench: Tensor) -> Deviation | None:
    """Estimate the error between two tensors of one shape, or return None if a side has no statistics."""
    count = math.prod(target.shape)
    if not count:
        return _EMPTY
    bound = _from_statistics(target, bench, count)
    if not (bound and target.sketch and bench.sketch):
        return bound
    estimate = refine_by_sketches(bound, target, bench, _extremes_gap(target, bench) if bound.differing else 0.0)
    return refine_by_samples(estimate, target, bench) if target.sample and bench.sample else estimate


def _extremes_gap(target: Tensor, bench: Tensor) -> float:
    """Return how far the maxima or the minima lie apart, leaving out masks and what is not finite."""
    gap = 0.0
    for t, b in ((target.max or 0, bench.max or 0), (target.min or 0, bench.min or 0)):
        if b <= MASK_CEILING:
            dtypes = dtype_of(target), dtype_of(bench)
            if same_mask(t, b, coarser(*dtypes).epsilon, dtypes[0] != dtypes[1]):
                continue
        if gap < abs(t - b) < math.inf:
            gap = abs(t - b)
    return gap


def _from_statistics(target: Tensor, bench: Tensor, count: int) -> Deviation | None:
    """Return the error that max, min, mean and norm alone show."""
    t_max, t_min, t_mean, t_norm = target[2:6]
    b_max, b_min, b_mean, b_norm = bench[2:6]
    if t_max is None or t_min is None or b_max is None or b_min is None:
        return None
    dtype = dtype_of(bench) if target.dtype == bench.dtype else coarser(dtype_of(target), dtype_of(bench))

    # A mask constant or an infinity swamps the mean and the norm, and is no measure of the other elements.
    if b_min <= MASK_CEILING or not math.isfinite(t_max + t_min + b_max + b_min):
        mixed = find_dtype(target.dtype) != find_dtype(bench.dtype)
        options = KernelOptions(zero_guard=0.0, mask_tolerance=dtype.epsilon, infinity_is_mask=mixed)
        t_finite, b_finite, nonfinite = without_masks_and_nonfinite((t_max, t_min), (b_max, b_min), options)
        if len(b_finite) < 2:
            gap, size = (abs(t_finite[0] - b_finite[0]), abs(b_finite[0])) if b_finite else (0.0, 0.0)
            relative = gap / size if size else 0.0
            return Deviation(gap, size, size, gap, relative, int(gap > 0), *nonfinite, estimated=True)

    max_abs = max(abs(t_max - b_max), abs(t_min - b_min))
    if dtype.is_exact and type(t_max) is not type(b_max) and max_abs <= FLOAT32.epsilon * max(b_max, -b_min):
        max_abs = 0  # some versions of mindstudio-probe cast integers to float32 first
    peak = max(b_max, -b_min)
    root_count = math.sqrt(count)
    has_norms = _is_norm_usable(t_norm, t_max, t_min) and _is_norm_usable(b_norm, b_max, b_min)
    scale = abs(b_norm) / root_count if has_norms else peak  # type: ignore[arg-type]
    rms = max_abs / peak * scale if peak else max_abs

    # Mean and norm were summed on each device, in the tensor's own dtype: they differ even for equal tensors.
    slack = scale * (dtype.epsilon + FLOAT32.epsilon * (2 + root_count + count / 1000))
    gain, offset = 1.0, 0.0
    if has_norms:
        gain = abs(t_norm / b_norm) if b_norm else 1.0  # type: ignore[operator]
        rms = max(rms, abs(abs(t_norm) / root_count - scale) - slack)  # type: ignore[arg-type]
    if t_mean is not None and b_mean is not None and math.isfinite(t_mean + b_mean):
        offset = t_mean - b_mean
        rms = max(rms, abs(offset) - slack)
    relative = rms / scale if scale else math.inf if rms else 0.0
    # Some devices' max and min skip NaN. It still shows in the sums, where the values are too small to overflow them.
    sums_mismatch = _has_nonfinite_sums(t_mean, t_norm) != _has_nonfinite_sums(b_mean, b_norm)
    if sums_mismatch and max(peak, t_max, -t_min) * root_count > (6e4 if dtype.size <= 2 else 1e18):
        sums_mismatch = False
    return Deviation(
        rms,
        scale,
        peak,
        max(max_abs, rms),
        relative,
        int(rms > 0),
        sums_mismatch,
        gain=gain,
        offset=offset,
        estimated=True,
        nearest_zero=max(b_min, -b_max, 0.0),
    )


def _is_norm_usable(norm: Statistic, highest: float, lowest: float) -> bool:
    """Say whether a norm fits the extremes. It can overflow or underflow where no element does."""
    return norm is not None and 0.9 * highest <= abs(norm) < math.inf and abs(norm) >= -0.9 * lowest


def _has_nonfinite_sums(mean: Statistic, norm: Statistic) -> bool:
    return not math.isfinite((mean or 0) + (norm or 0))
