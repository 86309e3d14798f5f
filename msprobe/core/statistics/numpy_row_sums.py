"""The row sums of a NumPy array, as `core.statistics.row_sums` defines them."""

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import ALTERNATING_SUM, NORM, NUMBERS_PER_ROW, SUM

_BLOCK = 1 << 18  # elements that are widened at once. It is even, so that the signs go on from block to block


def row_sums_of(matrix: Array) -> Array:
    """Return each row's sum, alternating sum and L2 norm, as rows x 3 in float64, for a matrix of real numbers."""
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
                found[:, NORM] += np.einsum("ij,ij->i", block, block)
        np.sqrt(sums[:, NORM], out=sums[:, NORM])
    return sums
