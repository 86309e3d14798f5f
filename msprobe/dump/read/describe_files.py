"""Worker functions that list tensor files, and compute the statistics that a `dump.json` would hold for them."""

import math

import numpy as np

from msprobe.core.dtypes import find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.dump.model import Constant, Malformed, Tensor
from msprobe.formats.lazy import Readable
from msprobe.formats.stored import NotLoaded, StoredTensor
from msprobe.formats.tensor_files.registry import list_members, locate_tensor

Listing = list[tuple[str | None, int | Constant | NotLoaded]]  # by key; for a tensor, its bytes


def list_file(path: str) -> Listing | Malformed:
    """Return what a tensor file holds, or why it cannot be read."""
    try:
        members = list_members(path)
    except (TensorFileError, OSError) as error:
        return Malformed.from_error(error)
    listing: Listing = []
    for key, member in members.items():
        if isinstance(member, StoredTensor):
            listing.append((key, member.count * member.dtype.size))
        else:
            listing.append((key, member if isinstance(member, NotLoaded) else Constant(type(member).__name__, member)))
    return listing


def describe_tensor(path: str, key: str | None, dtype: str | None) -> Tensor | Malformed:
    """Return a tensor's shape and statistics. `dtype` is the one it was computed in, if the file's name says so."""
    declared = find_dtype(dtype) if dtype else None
    try:
        stored = locate_tensor(path, declared, key)
        spelling = "float32" if stored.quantization else (declared or stored.dtype).name
        return (
            Tensor(spelling, stored.shape, *statistics_of(stored)) if stored.count else Tensor(spelling, stored.shape)
        )
    except (TensorFileError, OSError) as error:
        return Malformed.from_error(error)


def statistics_of(stored: Readable) -> tuple[float, float, float, float]:
    """Return max, min, mean and norm. A complex tensor's are those of its real and imaginary parts together."""
    is_complex = stored.dtype.kind == "complex"
    highest, lowest, total, squares = -math.inf, math.inf, 0.0, 0.0
    with np.errstate(all="ignore"):
        for block in stored.blocks():
            wide = block.astype(np.complex128 if is_complex else np.float64).view(np.float64)
            highest, lowest = np.maximum(highest, wide.max()), np.minimum(lowest, wide.min())  # these keep a NaN
            total += float(wide.sum())
            squares += float(wide @ wide)
    return float(highest), float(lowest), total / (stored.count * (1 + is_complex)), math.sqrt(squares)
