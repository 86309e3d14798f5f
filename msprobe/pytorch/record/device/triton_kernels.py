# mypy: ignore-errors
"""The Triton kernels of `fused.py`. They compute what `core.statistics.sketch` defines."""

import triton
import triton.language as tl

from msprobe.core.statistics import sample, sketch
from msprobe.core.statistics.sums import MASK_CEILING

# A kernel can read no other globals than these.
BUCKETS, ROWS, PERIOD = map(tl.constexpr, (sketch.BUCKETS, sketch.ROWS, sketch.PERIOD))
HALF_FROM, HALF_TO = map(tl.constexpr, sketch.HALF_LOWEST)
SINGLE_TO = tl.constexpr(sketch.SINGLE_LOWEST[1])
CEILING, INF, SAMPLE = map(tl.constexpr, (MASK_CEILING, float("inf"), sample.SIZE))
TILE = tl.constexpr(32)  # rows, and columns: one for each bucket, and a spare one
PART = tl.constexpr(5 * 32)


# Triton would compile a variant for each alignment, and for sizes of 1, in the middle of a step.
@triton.jit(do_not_specialize=["tensor", "count", "size1", "size2", "size3", *(f"stride{axis}" for axis in range(4))])
def sum_blocks(
    tensor, signs, weights, parts, count, size1, size2, size3, stride0, stride1, stride2, stride3, IS_FLAT: tl.constexpr
):
    """Sum a share of the tensor's blocks in each program, and store the sums as that program's row of `parts`."""
    columns = tl.arange(0, TILE)
    is_bucket = columns < BUCKETS
    high, low = tl.full((TILE, TILE), -INF, tl.float32), tl.full((TILE, TILE), INF, tl.float32)
    wide = tl.zeros((TILE, TILE), tl.float64)  # in float32, masks and squares would overflow
    total, squares, buckets, weighted0, weighted1, low_values = wide, wide, wide, wide, wide, wide
    low_places, half_lowest = tl.zeros((TILE, TILE), tl.float32), wide
    none = tl.zeros((TILE, TILE), tl.int32)
    nans, positive_infs, negative_infs, masks, lowests = none, none, none, none, none

    for block in range(tl.program_id(0), tl.cdiv(count, PERIOD), tl.num_programs(0)):
        shift = block % ROWS.value
        outer = tl.load(signs + PERIOD + shift * BUCKETS + columns, is_bucket, 0).to(tl.float32)[None, :]
        for first_row in range(0, ROWS, TILE):
            place = (first_row + tl.arange(0, TILE))[:, None] * BUCKETS + columns[None, :]
            index = block * PERIOD + place
            is_used = is_bucket[None, :] & (place < PERIOD) & (index < count)
            if IS_FLAT:
                offset = index * stride3
            else:
                rest = index // size3
                offset = index % size3 * stride3 + rest % size2 * stride2
                rest = rest // size2
                offset += rest % size1 * stride1 + rest // size1 * stride0
            x = tl.load(tensor + offset, is_used, 0.0).to(tl.float32)
            sign = tl.load(signs + place, is_used, 0).to(tl.float32) * outer
            weight0 = tl.load(weights + shift + place, is_used, 0).to(tl.float32) * outer
            weight1 = tl.load(weights + PERIOD + ROWS + shift + place, is_used, 0).to(tl.float32) * outer

            high = tl.where(is_used & (x > high), x, high)
            low = tl.where(is_used & (x < low), x, low)
            total += x.to(tl.float64)
            squares += x.to(tl.float64) * x.to(tl.float64)
            kept = tl.where((x > CEILING) & (x < INF), x, 0.0).to(tl.float64)
            buckets += kept * sign.to(tl.float64)
            weighted0 += kept * weight0.to(tl.float64)
            weighted1 += kept * weight1.to(tl.float64)

            is_masked = (x <= CEILING) & (x > -INF)
            is_half = (x >= HALF_FROM) & (x <= HALF_TO)
            is_lowest = is_half | (is_masked & (x <= SINGLE_TO))
            nans += (x != x).to(tl.int32)
            positive_infs += (x == INF).to(tl.int32)
            negative_infs += (x == -INF).to(tl.int32)
            masks += is_masked.to(tl.int32)
            lowests += is_lowest.to(tl.int32)
            low_places += tl.where(x <= CEILING, sign, 0.0)
            low_values += tl.where(is_masked & ~is_lowest, x * sign, 0.0).to(tl.float64)
            half_lowest += tl.where(is_half, x * sign, 0.0).to(tl.float64)

    part = parts + tl.program_id(0) * PART
    tl.store(part + columns, tl.sum(buckets, 0))
    tl.store(part + TILE + columns, tl.sum(low_places.to(tl.float64), 0))
    tl.store(part + 2 * TILE + columns, tl.sum(low_values, 0))
    tl.store(part + 3 * TILE + columns, tl.sum(half_lowest, 0))
    singles = tl.where(columns == 0, tl.max(high).to(tl.float64), 0.0)
    singles = tl.where(columns == 1, -tl.min(low).to(tl.float64), singles)
    singles = _with_sum(singles, 2, total)
    singles = _with_sum(singles, 3, squares)
    singles = _with_sum(singles, 4, weighted0)
    singles = _with_sum(singles, 5, weighted1)
    singles = _with_sum(singles, 6, nans)
    singles = _with_sum(singles, 7, positive_infs)
    singles = _with_sum(singles, 8, negative_infs)
    singles = _with_sum(singles, 9, masks)
    singles = _with_sum(singles, 10, lowests)
    tl.store(part + 4 * TILE + columns, singles)


@triton.jit
def _with_sum(singles, column, tile):
    return tl.where(tl.arange(0, TILE) == column, tl.sum(tile).to(tl.float64), singles)


@triton.jit(do_not_specialize=["tensor", "programs"])
def join_parts(tensor, sample_offsets, parts, result, programs):
    """Add up the programs' rows, or take their maximum for the extremes, and append the sample."""
    columns, rows = tl.arange(0, 256), tl.arange(0, 16)
    is_extreme = (columns == 4 * TILE) | (columns == 4 * TILE + 1)
    sums, highs = tl.zeros((16, 256), tl.float64), tl.full((16, 256), -INF, tl.float64)
    for first in range(0, programs, 16):
        is_used = (first + rows < programs)[:, None] & (columns < PART)[None, :]
        tile = tl.load(parts + (first + rows)[:, None] * PART + columns[None, :], is_used, 0.0)
        sums += tile
        highs = tl.where(is_used & (tile > highs), tile, highs)
    tl.store(result + columns, tl.where(is_extreme, tl.max(highs, 0), tl.sum(sums, 0)), columns < PART)
    places = tl.arange(0, SAMPLE)
    values = tl.load(tensor + tl.load(sample_offsets + places))
    tl.store(result + PART + places, values.to(tl.float32).to(tl.float64))
