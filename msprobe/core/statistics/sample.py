"""Samples: 64 elements of a tensor, at places that follow from its shape alone.

Along each axis, counted from the last, element `k` of a sample lies at a fixed fraction of the axis's length. So it
lies at the same place in all tensors of a shape, and in tensors that broadcast against each other: an elementwise call
can be computed again from the samples of its inputs. A tensor of at most 64 elements is kept whole.
Dumps hold samples, so any change to this is a new version of the dump format.
"""

import hashlib
import math
import struct
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache

from msprobe.core.dtypes import Dtype

SIZE = 64
_STEPS = SIZE << 16  # a fraction is a whole number of these
_STRUCT_CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"}
_STRUCT_CODES |= {"int8": "b", "int16": "h", "int32": "i", "int64": "q"}
_STRUCT_CODES |= {"uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q"}


@lru_cache(maxsize=4096)
def stored_places(shape: tuple[int, ...]) -> "array[int]":
    """Return the flat indices, in C order, of the elements that a dump keeps of a tensor."""
    count = math.prod(shape)
    return array("q", range(count)) if count <= SIZE else sampled_places(shape)


@lru_cache(maxsize=4096)
def sampled_places(shape: tuple[int, ...]) -> "array[int]":
    """Return the flat indices of the 64 places, which repeat in a small tensor."""
    places, stride = [0] * SIZE, 1
    for axis, size in enumerate(reversed(shape)):
        places = [place + step * size // _STEPS * stride for place, step in zip(places, _fractions(axis), strict=True)]
        stride *= size
    return array("q", places)


def sample_bytes(text: str | None, element_size: int, elements: int) -> bytes | None:
    """Return the bytes of the sample of a tensor of that many elements, or None if `text` is not one."""
    try:
        raw = bytes.fromhex(text or "")
    except ValueError:
        return None
    return raw if raw and len(raw) == min(elements, SIZE) * element_size else None


def sample_values(text: str | None, dtype: Dtype, elements: int) -> tuple[float, ...] | None:
    """Return a sample's elements without NumPy. None if it is absent or damaged, and for floats of one byte."""
    raw = sample_bytes(text, dtype.size, elements)
    if raw is None:
        return None
    count = min(elements, SIZE)
    if dtype.name == "bfloat16":
        widened = bytearray(4 * count)
        widened[2::4], widened[3::4] = raw[::2], raw[1::2]
        return struct.unpack(f"<{count}f", widened)
    code = _STRUCT_CODES.get(dtype.name)
    return struct.unpack(f"<{count}{code}", raw) if code else None


def sample_text(values: Sequence[float], dtype: Dtype) -> str | None:
    """Undo `sample_values` for floats. Return None unless the dtype holds each of them exactly."""
    try:
        raw = struct.pack(f"<{len(values)}{_STRUCT_CODES.get(dtype.name, 'f')}", *values)
    except OverflowError:
        return None
    if dtype.name == "bfloat16":
        raw = b"".join(raw[start : start + 2] for start in range(2, len(raw), 4))
    return raw.hex() if sample_values(raw.hex(), dtype, len(values)) == tuple(values) else None


@cache
def _fractions(axis: int) -> list[int]:
    """Return a place in each 64th of an axis, shuffled. Both ends are among them, as tiled kernels go wrong there."""
    noise = hashlib.shake_128(b"msprobe sample %d" % axis).digest(4 * SIZE)
    parts = sorted(range(1, SIZE - 1), key=lambda part: noise[4 * part : 4 * part + 2])
    return [0, *(part << 16 | int.from_bytes(noise[4 * part + 2 : 4 * part + 4], "big") for part in parts), _STEPS - 1]
