"""The row sums of a NumPy array, as `core.statistics.row_sums` defines them."""

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import ALTERNATING_SUM, MOMENT, NORM, NUMBERS_PER_ROW, SUM

_BLOCK = 1 << 18  # elements that are widened at once. It is even, so that the signs go on from block to block


def row_sums_of(matrix: Array) -> Array:
    """Return each row's sum, alternating sum, moment and L2 norm, as rows x 4 in float64, for a real matrix."""
    rows, columns = matrix.shape
    sums, step = np.zeros((rows, NUMBERS_PER_ROW)), max(_BLOCK // max(columns, 1), 1)
    with np.errstate(all="ignore"):
        for first in range(0, rows, step):
            found = sums[first : first + step]
            for start in range(0, columns, _BLOCK):
                block = matrix[first : first + step, start : start + _BLOCK].astype(np.float64)
                even, odd = block[:, ::2].sum(1), block[:, 1::2].sum(1)
                found[:, SUM] += even + odd
                found[:, ALTERNATING_SUM] += even - odd
                weights = (np.arange(start, start + block.shape[1]) - (columns - 1) / 2) / columns
                found[:, MOMENT] += np.einsum("ij,j->i", block, weights)
                found[:, NORM] += np.einsum("ij,ij->i", block, block)
        np.sqrt(sums[:, NORM], out=sums[:, NORM])
    return sums


def moment_within(sums: Array, first: Array | int, width: Array | int, whole_width: int) -> Array:
    """Return what runs of `width` columns from `first` on add to the moment of a row, given their own sums."""
    offset = first + (width - whole_width) / 2  # of a run's middle from the row's
    with np.errstate(all="ignore"):
        moment: Array = (sums[..., MOMENT] * width + sums[..., SUM] * offset) / whole_width
    return moment
