"""`.safetensors` files: the length of a JSON header, the header, and then the elements."""

import json
import os
import sys
from typing import Any

from msprobe.core.dtypes import DTYPES
from msprobe.core.errors import TensorFileError
from msprobe.formats.stored import MAX_DIMENSIONS, Members, NotLoaded, StoredTensor, contiguous_strides

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": "bool",
    **{
        f"{letter}{bits}": f"{name}{bits}" for letter, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}


def list_safetensors(path: str) -> Members:
    with open(path, "rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        try:
            if length > min(_MAX_HEADER_BYTES, size - 8):
                raise ValueError("its header is longer than the file")
            header = json.loads(file.read(length))
            header.pop("__metadata__", None)
            return {key: _member(path, entry, 8 + length, size) for key, entry in header.items()}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise TensorFileError(f"it is cut short, damaged, or not a .safetensors file ({error!s:.200})") from None


def _member(path: str, entry: dict[str, Any], origin: int, size: int) -> StoredTensor | NotLoaded:
    if entry["dtype"] not in _DTYPES:
        return NotLoaded(f"it holds elements of type {entry['dtype']!s:.40}")
    dtype, shape, (start, end) = DTYPES[_DTYPES[entry["dtype"]]], tuple(entry["shape"]), entry["data_offsets"]
    if start < 0 or len(shape) > MAX_DIMENSIONS or not all(type(extent) is int for extent in shape):
        raise ValueError("bad offset or shape")
    strides, swapped = contiguous_strides(shape), sys.byteorder != "little"
    tensor = StoredTensor(path, dtype, shape, strides, origin + start, min(origin + end, size), swapped)
    if tensor.count * dtype.size != end - start:
        raise ValueError("a shape does not fit its bytes")
    return tensor
