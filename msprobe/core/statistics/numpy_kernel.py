"""The block sums in NumPy: the reference for `_kernel.c`, and its fallback without a compiler and for rare values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from msprobe.core.statistics.sums import MASK_CEILING, NO_SUMS, SEGMENT, KernelOptions, Sums, is_lowest

Array = NDArray[Any]
_LARGEST = float(np.finfo(np.float64).max)


def block_sums(target: Array, bench: Array, options: KernelOptions) -> Sums:
    """Return the sums of two flat blocks of equal length and any dtypes."""
    if not target.size:
        return NO_SUMS
    with np.errstate(all="ignore"):
        wide = np.complex128 if "c" in (target.dtype.kind, bench.dtype.kind) else np.float64
        t, b = target.astype(wide), bench.astype(wide)
        gap = t - b
        if target.itemsize == 8 and target.dtype.kind in "iu":
            gap += _rounded_off(target, t)
        if bench.itemsize == 8 and bench.dtype.kind in "iu":
            gap -= _rounded_off(bench, b)
        if np.isfinite(gap).all() and b.real.min() > MASK_CEILING:
            return _finite_sums(t, b, gap, 0, options.zero_guard)

        masks = _find_masks(t, b, options)
        dropped_masks = masks & options.drop_masks
        target_odd, bench_odd = ~np.isfinite(t) & ~dropped_masks, ~np.isfinite(b) & ~dropped_masks
        mismatches = (target_odd | bench_odd) & (t != b) & ~(np.isnan(t) & np.isnan(b))
        dropped = target_odd | bench_odd | dropped_masks
        t[dropped] = b[dropped] = gap[dropped] = 0
        gap = np.nan_to_num(gap, copy=False)  # the distance between two finite values can overflow: saturate it

        return _finite_sums(t, b, gap, _count(dropped), options.zero_guard)._replace(
            masks=_count(masks),
            target_nonfinite=_count(target_odd),
            bench_nonfinite=_count(bench_odd),
            nonfinite_mismatches=_count(mismatches),
        )


def _rounded_off(integers: Array, widened: Array) -> Array:
    """Return what 64-bit integers lost as float64, which merges neighbours above 2**53 but holds 32-bit halves."""
    rest: Array = ((integers >> 32).astype(np.float64) * 2.0**32 - widened) + (integers & 0xFFFFFFFF)
    return rest


def _find_masks(t: Array, b: Array, options: KernelOptions) -> Array:
    """Return where both sides hold a mask constant: the same very negative value, or each some dtype's lowest."""
    if not options.mask_tolerance:
        return np.zeros(t.shape, bool)
    close = np.isfinite(b) & (b <= MASK_CEILING) & (np.abs(t - b) <= -b * options.mask_tolerance)
    can_be_lowest = options.infinity_is_mask | np.isfinite(t) & np.isfinite(b)
    masks: Array = close | is_lowest(t) & is_lowest(b) & can_be_lowest
    return masks


def _finite_sums(t: Array, b: Array, gap: Array, dropped: int, zero_guard: float) -> Sums:
    kept = t.size - dropped
    t_abs, b_abs, gap_abs = map(_magnitudes, (t, b, gap))
    target_peak, bench_peak, max_abs = float(t_abs.max()), float(b_abs.max()), float(gap_abs.max())
    t_unit, b_unit, gap_unit = _divide(t, target_peak), _divide(b, bench_peak), _divide(gap, max_abs)
    bench_squares = float(np.vdot(b_unit, b_unit).real)
    relative = gap_abs / np.where(b_abs == 0, zero_guard, b_abs)

    (local_peak, local_norm), (gap_peak, gap_norm) = _segment_sizes(b_abs), _segment_sizes(gap_abs)
    differs = gap_peak > 0
    segment_errors = np.minimum(gap_peak / local_peak * gap_norm / local_norm, 1)[differs]
    bench_rms = bench_peak * (bench_squares / max(kept, 1)) ** 0.5
    heights = np.where(differs, gap_peak / np.maximum(local_peak, bench_rms), 0)
    return NO_SUMS._replace(
        kept=kept,
        target_peak=target_peak,
        bench_peak=bench_peak,
        max_abs=max_abs,
        target_squares=float(np.vdot(t_unit, t_unit).real),
        bench_squares=bench_squares,
        gap_squares=float(np.vdot(gap_unit, gap_unit).real),
        product=float(np.vdot(t_unit, b_unit).real),
        gap_sum=float(gap_unit.sum().real),
        max_relative=float(relative.max()),
        within_thousandth=_count(relative < 0.001) - dropped,
        within_five_thousandths=_count(relative < 0.005) - dropped,
        differing=_count(gap_abs > 0),
        segment_errors=float(segment_errors.sum()),
        live_segments=_count(differs | (local_peak > 0)),
        spike=float(heights.max()),
        spike_abs=float(gap_peak[heights.argmax()]),
    )


def _count(flags: Array) -> int:
    return int(np.count_nonzero(flags))


def _magnitudes(values: Array) -> Array:
    magnitudes: Array = np.abs(values)
    return np.minimum(magnitudes, _LARGEST) if values.dtype.kind == "c" else magnitudes


def _divide(values: Array, peak: float) -> Array:
    # As pairs of reals: NumPy's complex division takes a reciprocal, which overflows for a tiny peak.
    unit: Array = (values.view(np.float64) / (peak or 1)).view(values.dtype)
    return unit


def _segment_sizes(magnitudes: Array) -> tuple[Array, Array]:
    """Return each segment's peak, and its L2 norm in units of that peak."""
    segments = np.concatenate([magnitudes, np.zeros(-magnitudes.size % SEGMENT)]).reshape(-1, SEGMENT)
    peaks = segments.max(axis=1)
    units = segments / np.where(peaks > 0, peaks, 1)[:, None]
    return peaks, np.sqrt(np.einsum("ij,ij->i", units, units))
