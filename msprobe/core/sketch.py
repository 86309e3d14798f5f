"""Sketches: 31 numbers that stand in for a tensor. The distance of two estimates that of the tensors, to about 13%.

Element `i`, in C order, is added to bucket `i % 31` with the sign `inner[i % PERIOD] * outer[j % PERIOD]`, where
`j = i // PERIOD * 31 + i % 31`. NaN, infinities and mask constants are left out, and counted.
Dumps hold sketches, so any change to this is a new version of the dump format.
"""

import hashlib
import struct
from array import array
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

BUCKETS = 31
PERIOD = BUCKETS * 1021  # a prime number of rows, so that the pattern does not line up with a tensor's own


class Profile(NamedTuple):
    """What one pass over a tensor finds."""

    max: float
    min: float
    mean: float
    norm: float
    nan: int
    positive_inf: int
    negative_inf: int
    masked: int
    buckets: Sequence[float]  # fewer than 31 for a tensor of fewer elements


@cache
def signs() -> "array[float]":
    """`inner`, then `outer`."""
    return array("d", [1.0 if byte & 1 else -1.0 for byte in hashlib.shake_128(b"msprobe sketch").digest(2 * PERIOD)])


def encode(buckets: Sequence[float], wide: bool) -> str:
    """Little-endian floats, of 8 bytes if `wide` or if 4 cannot hold them. In hex: the original refuses base64."""
    try:
        raw = struct.pack(f"<{len(buckets)}{'d' if wide else 'f'}", *buckets)
    except OverflowError:
        return encode(buckets, wide=True)
    return raw.hex()


def decode(text: str, elements: int) -> tuple[float, ...]:
    """Raises `ValueError` for anything but the sketch of a tensor of that many elements."""
    raw, count = bytes.fromhex(text), min(elements, BUCKETS)
    if len(raw) not in (4 * count, 8 * count):
        raise ValueError("a sketch of another length")
    return struct.unpack(f"<{count}{'f' if len(raw) == 4 * count else 'd'}", raw)
