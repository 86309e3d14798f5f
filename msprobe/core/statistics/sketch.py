"""Sketches: 31 signed sums of a tensor, from which the L2 distance of two tensors can be estimated to about 13%.

Element `i`, in C order, is added to bucket `i % 31` with the sign `inner[i % PERIOD] * outer[j % PERIOD]`, where
`j = i // PERIOD * 31 + i % 31`. NaN, infinities and low values (-9000 or below, as in a mask) are left out,
and counted.

Two values of one bucket and one sign can change places unseen. So there are two more sums of the same elements, in
which element `i` has the weight `weights[i % PERIOD + i // PERIOD % ROWS] * outer[j % PERIOD]`.

A tensor with low values or -inf has three more sketches, with the same buckets and signs: see `LowSketches`.
Dumps hold sketches, so any change to this is a new version of the dump format.
"""

import hashlib
import struct
from array import array
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

BUCKETS = 31
ROWS = 1021  # a prime number, so that the pattern does not line up with a tensor's own
PERIOD = BUCKETS * ROWS
WEIGHTED_SUMS = 2
WEIGHT_RMS = 147.8  # of the odd numbers from -255 to 255. They are whole, so that integer tensors have exact sums
# The lowest values of dtypes, as `core.statistics.sums.is_lowest` knows them. Scores were added to them.
HALF_LOWEST = (-65568.0, -65248.0)
SINGLE_LOWEST = (-3.41e38, -3.38e38)
DOUBLE_LOWEST = -1.79e308


class LowSketches(NamedTuple):
    """Sketches of the elements that the main one leaves out for being -9000 or below."""

    places: Sequence[float]  # of a 1 for each of them, and for each -inf
    values: Sequence[float]  # of those that are no dtype's lowest value
    half_lowest: Sequence[float]  # of those near -65504, which may be a float16 mask or ordinary data


class TensorStatistics(NamedTuple):
    """What a recorder measures of one tensor, in one pass."""

    max: float
    min: float
    mean: float
    norm: float
    nan: int
    positive_inf: int
    negative_inf: int
    masked: int
    lowest: int  # of the `masked`, those that are a dtype's lowest value
    buckets: Sequence[float]  # fewer than 31 for a tensor of fewer elements
    weighted: Sequence[float]
    low: LowSketches | None  # None without `masked` and `negative_inf`
    sample: bytes | None = None


@cache
def signs() -> "array[float]":
    """Return the `inner` signs, followed by the `outer` ones."""
    return array("f", [1.0 if byte & 1 else -1.0 for byte in hashlib.shake_128(b"msprobe sketch").digest(2 * PERIOD)])


@cache
def weights() -> "array[float]":
    """Return `PERIOD + ROWS` weights for each weighted sum."""
    noise = hashlib.shake_128(b"msprobe weights").digest(WEIGHTED_SUMS * (PERIOD + ROWS))
    return array("f", [2 * byte - 255 for byte in noise])


def make_statistics(
    statistics: Sequence[float], counts: Sequence[int], sums: Sequence[float], elements: int, sample: bytes | None
) -> TensorStatistics:
    """Build the record from max, min, sum and norm, the five counts, and all sums in the order of its fields."""
    high, low, total, norm = statistics
    _, _, negative_inf, masked, _ = counts
    size, after = min(elements, BUCKETS), BUCKETS + WEIGHTED_SUMS
    lows = None
    if masked or negative_inf:
        lows = LowSketches(*(sums[start : start + size] for start in range(after, after + 3 * BUCKETS, BUCKETS)))
    fields = (high, low, total / elements, norm, *counts, sums[:size], sums[BUCKETS:after], lows, sample)
    return TensorStatistics._make(fields)


def encode(buckets: Sequence[float], wide: bool) -> str:
    """Return a sketch as little-endian floats in hex, since mindstudio-probe refuses base64.

    Each float has 4 bytes, or 8 if `wide` is set or 4 cannot hold one of them.
    """
    try:
        raw = struct.pack(f"<{len(buckets)}{'d' if wide else 'f'}", *buckets)
    except OverflowError:
        return encode(buckets, wide=True)
    return raw.hex()


def decode(text: str, elements: int) -> tuple[float, ...]:
    """Undo `encode`. Raises `ValueError` for anything but the sketch of a tensor of that many elements."""
    raw, count = bytes.fromhex(text), min(elements, BUCKETS)
    if len(raw) not in (4 * count, 8 * count):
        raise ValueError("a sketch of another length")
    return struct.unpack(f"<{count}{'f' if len(raw) == 4 * count else 'd'}", raw)
