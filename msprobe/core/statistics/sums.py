"""What a kernel gathers from one block of a tensor pair, and how blocks add up."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from msprobe.core.dtypes import FLOAT32, FLOAT64, Dtype, coarser

BLOCK = 65_536  # elements: a block of each side stays in the L2 cache between the read and the sums
SEGMENT = 256  # elements: the neighbourhood that gives an element its local scale
MASK_CEILING = -9000.0  # attention masks use -1e4, -1e9 or the dtype's lowest value


class KernelOptions(NamedTuple):
    zero_guard: float  # stands in for a bench value of 0 in a relative error
    mask_tolerance: float  # how closely two very negative values must agree to be one mask constant; 0: no masks
    infinity_is_mask: bool  # a masked float16 score overflows to -inf where a float32 one stays finite
    drop_masks: bool = False

    @classmethod
    def for_dtypes(cls, target: Dtype, bench: Dtype) -> "KernelOptions":
        narrow = all(0 < dtype.epsilon != FLOAT64.epsilon for dtype in (target, bench))
        can_mask = all(dtype.kind == "float" and dtype.size > 1 for dtype in (target, bench))
        return cls(
            zero_guard=FLOAT32.epsilon if narrow else FLOAT64.epsilon,
            mask_tolerance=coarser(target, bench).epsilon if can_mask else 0.0,
            infinity_is_mask=target != bench,
        )


class Sums(NamedTuple):
    """Sums over the elements that are finite on both sides; `gap` is target minus bench.

    Each term is divided by the peak of its side first, so no sum can overflow or underflow.
    """

    kept: int
    target_peak: float
    bench_peak: float
    max_abs: float  # the peak of the gap
    target_squares: float
    bench_squares: float
    gap_squares: float
    product: float  # target times bench
    gap_sum: float
    max_relative: float
    within_thousandth: int
    within_five_thousandths: int
    differing: int
    segment_errors: float  # the sum of each segment's relative L2 error, taken as 1 at most
    live_segments: int  # those that are not all zero on both sides
    spike: float  # the largest gap against its local scale: its segment's peak, or the block's RMS if that is more
    spike_abs: float  # that gap itself
    masks: int
    target_nonfinite: int
    bench_nonfinite: int
    nonfinite_mismatches: int  # +inf against -inf counts; NaN against NaN does not


NO_SUMS = Sums._make([0] * len(Sums._fields))


def add_sums(parts: Sequence[Sums]) -> Sums:
    if len(parts) < 2:
        return parts[0] if parts else NO_SUMS
    plain = Sums._make(map(sum, zip(*parts, strict=True)))
    target_peak = max(part.target_peak for part in parts)
    bench_peak = max(part.bench_peak for part in parts)
    max_abs = max(part.max_abs for part in parts)
    target_squares = bench_squares = gap_squares = product = gap_sum = 0.0
    for part in parts:
        target = part.target_peak and part.target_peak / target_peak
        bench = part.bench_peak and part.bench_peak / bench_peak
        gap = part.max_abs and part.max_abs / max_abs
        target_squares += part.target_squares * target * target
        bench_squares += part.bench_squares * bench * bench
        gap_squares += part.gap_squares * gap * gap
        product += part.product * target * bench
        gap_sum += part.gap_sum * gap
    spikiest = max(parts, key=lambda part: part.spike)
    return plain._replace(
        target_peak=target_peak,
        bench_peak=bench_peak,
        max_abs=max_abs,
        target_squares=target_squares,
        bench_squares=bench_squares,
        gap_squares=gap_squares,
        product=product,
        gap_sum=gap_sum,
        max_relative=max(part.max_relative for part in parts),
        spike=spikiest.spike,
        spike_abs=spikiest.spike_abs,
    )


def is_lowest(x: Any) -> Any:
    """Say whether a number, or each element of an array, is about the lowest value of a float dtype, or below.

    The test is loose, since attention scores have been added to a mask.
    """
    return (abs(x + 65408.0) <= 160.0) | (abs(x + 3.395e38) <= 1.5e36) | (x <= -1.79e308)


def same_mask(target: float, bench: float, epsilon: float, mixed_dtypes: bool) -> bool:
    """Say whether two values are the same mask constant, by the test that the kernels apply to each element."""
    are_lowest = all(mixed_dtypes if x == -math.inf else is_lowest(x) for x in (target, bench))
    close = -math.inf < bench <= MASK_CEILING and abs(target - bench) <= -bench * epsilon
    return epsilon > 0 and (close or are_lowest)
