"""Holding a recorded result against a reference's. This runs in a worker process."""

import math

import numpy as np

from msprobe.comparison.results import Residual
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.diagnosis.tolerances import OWN_ELEMENT, OWN_ROW

_CLIP = 4.0  # one element counts for at most this many allowances in a mean, since the worst has a test of its own
_NEAR_OVERFLOW = 4096.0  # from here on, float16 can overflow on the way to a result that it could hold


def float_residual(
    found: Array, expected: Array, spread: Array, allowed: float, floor: float, has_own_columns: bool
) -> Residual | None:
    """Measure a float result. Return None if the reference defines none of its elements.

    Each element may be off by `allowed` times its own size, its `spread` or the size of those around it. `spread` is
    what the size would be if nothing cancelled, and `floor` is the smallest absolute error that the dtype can hold.
    A product `has_own_columns`: none of them takes any rounding from the others.
    """
    is_defined = ~np.isnan(expected)
    if not is_defined.any():
        return None
    # A mask constant would dwarf all other elements, and in a narrow dtype it may have become -inf.
    is_mask = (expected <= MASK_CEILING) & ((found == -np.inf) | (np.abs(found - expected) <= -allowed * expected))
    counts = is_defined & (found != expected) & ~is_mask
    has_overflowed = counts & ~np.isfinite(found + expected)
    counts &= ~has_overflowed
    is_plain = np.isfinite(expected) & ~is_mask & ~has_overflowed
    gap = _as_matrix(np.where(counts, np.abs(found - expected), 0))
    size = _as_matrix(np.where(is_plain, np.maximum(np.abs(expected), np.nan_to_num(spread, posinf=0)), 0))

    # Trained models have rows and columns a thousand times the rest, so each element is held against its own.
    rows, columns = _rms(size, 1), _rms(size, 0)
    least = np.median(rows) / 4
    if has_own_columns:  # one outlier column raises every row
        least = min(least, 2 * np.median(columns))
    usual = rows if len(size) < 8 else np.maximum(np.minimum(rows, columns), least)
    shares = np.minimum(gap / (allowed * np.maximum(size, usual) + floor), _CLIP)
    worst = (gap / (allowed * np.maximum(size, np.maximum(np.maximum(rows, columns), usual)) + floor)).max()
    height, width = gap.shape
    excess = max(
        _rms(shares).item() / _slack(gap.size),
        _rms(shares, 1).max() / _slack(width) / OWN_ROW,
        _rms(shares, 0).max() / _slack(height) / OWN_ROW,
        worst / OWN_ELEMENT,
    )
    scale = _rms(np.where(is_plain, expected, 0).reshape(gap.shape)).item() or _rms(size).item() or floor
    error = _rms(gap).item() / scale
    if excess <= 1 and has_overflowed.any():
        is_near_the_top = np.all(np.abs(expected[has_overflowed]) > _NEAR_OVERFLOW)
        excess, error = math.inf, math.inf if is_near_the_top else 1.0
    return Residual(float(excess), error, allowed * max(_rms(size).item() / scale, 1.0), not is_defined.all())


def step_residual(found: Array, acceptable: list[Array]) -> Residual:
    """Measure a result that jumps. Each element must equal that of one of the `acceptable` results."""
    is_right = np.logical_or.reduce([(found == option) | (option != option) for option in acceptable])
    return _by_count(~is_right, may_be_wrong=0)


def integer_residual(found: Array, expected: Array, is_rounded: bool) -> Residual:
    """Measure integers. Where they were rounded from floats, a few may have gone to the next one."""
    gap = np.nan_to_num(np.abs(found.astype(np.float64) - expected))
    is_near = is_rounded and found.size > 1 and gap.max(initial=0) <= 1
    return _by_count(gap > 0, may_be_wrong=found.size // 8 if is_near else 0)


def ranking_residual(
    found: Array, expected: Array, scores: Array, axis: int, epsilon: float, is_ordered: bool
) -> Residual:
    """Measure the indices of a top-k, sort or argmax. Among scores equal up to rounding, any choice is right."""
    if found.ndim < scores.ndim:
        found, expected = (np.expand_dims(indices, axis) for indices in (found, expected))
    is_outside = (found < 0) | (found >= scores.shape[axis])
    if is_outside.any() or (np.diff(np.sort(found, axis), axis=axis) == 0).any():  # a ranking names no element twice
        return _by_count(found != expected, may_be_wrong=0)
    chosen, wanted = (np.take_along_axis(scores, indices, axis).astype(np.float64) for indices in (found, expected))
    if not is_ordered:
        chosen, wanted = np.sort(chosen, axis), np.sort(wanted, axis)
    return _by_count(np.abs(chosen - wanted) > epsilon * np.abs(wanted), may_be_wrong=0)


def _by_count(is_wrong: Array, may_be_wrong: int) -> Residual:
    wrong = int(np.count_nonzero(is_wrong))
    return Residual(math.inf if wrong > may_be_wrong else 0.0, wrong / max(is_wrong.size, 1), 0.0)


def _as_matrix(values: Array) -> Array:
    width = next((size for size in reversed(values.shape) if size > 1), 1)
    return values.reshape(-1, width)


def _rms(values: Array, axis: int | None = None) -> Array:
    peak = np.abs(values).max() or 1.0  # so that no square overflows
    rms: Array = peak * np.sqrt(np.mean((values / peak) ** 2, axis, keepdims=True))
    return rms


def _slack(count: int) -> float:
    """Return a factor on the limit for a mean of few errors, which varies more than that of many."""
    return 1 + 2 / math.sqrt(count)
