"""Hashes of a tensor's rows and columns, which show exactly where its values have moved. This runs in a worker."""

import math
from typing import NamedTuple

import numpy as np

from msprobe.core.dtypes import Dtype
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK
from msprobe.formats.lazy import Readable
from msprobe.formats.stored import numpy_dtype

_MAX_EXTENT = 2**22  # there is a hash for each row and each column


class Hashes(NamedTuple):
    rows: Array  # for each index of all axes but the last. Each element of a vector is a row
    columns: Array
    unordered: int  # the same for any order of the elements

    def equals(self, other: "Hashes") -> bool:
        return np.array_equal(self.rows, other.rows)


def can_be_hashed(tensor: Readable) -> bool:
    return tensor.dtype.kind != "complex" and tensor.count > 0 and max(_matrix_shape(tensor.shape)) <= _MAX_EXTENT


def hashes_of(tensor: Readable, dtype: Dtype) -> Hashes:
    """Hash the values as they are after a cast to `dtype`, so that a weight and its cast have the same hashes."""
    height, width = _matrix_shape(tensor.shape)
    rows, columns, unordered = np.empty(height, np.uint64), np.zeros(width, np.uint64), 0
    factors, top = _factors(max(height, width)), 0
    for block in tensor.blocks(max(BLOCK // width, 1) * width):
        with np.errstate(all="ignore"):
            values = block.astype(numpy_dtype(dtype.name), copy=False).astype(np.float64) + 0.0  # -0.0 becomes 0.0
        bits = _mixed(values.view(np.uint64)).reshape(-1, width)
        rows[top : top + len(bits)] = bits @ factors[:width]
        columns += factors[top : top + len(bits)] @ bits
        unordered, top = unordered + int(bits.sum()), top + len(bits)
    return Hashes(rows, columns, unordered % 2**64)


def combined(hashes: Array, count: int) -> Array:
    """Return one hash for each of `count` equal stretches of rows."""
    stretches = _mixed(hashes).reshape(count, -1)
    return np.asarray(stretches @ _factors(stretches.shape[1]))


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def _factors(count: int) -> Array:
    return _mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(bits: Array) -> Array:
    """Spread each number's bits over all 64, as SplitMix64 does. Sums and products then wrap around."""
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ bits >> np.uint64(31))
