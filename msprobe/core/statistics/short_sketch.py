"""Short sketches: 13 signed sums of a tensor, small enough to keep for every step of a training.

The element at flat index `i` is added to bucket `i % 13`, with the sign
`inner[i % PERIOD] * outer[(i // PERIOD * 13 + i % 13) % PERIOD]`. Two sketches lie as far apart as their tensors do, to
about 20%. The index counts through the whole tensor, so the sketches of shards or micro-batches add up to the whole's.
Monitored runs hold these sketches, so any change to this is a new version of their format.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from msprobe.core.statistics import sketch

BUCKETS = 13
ROWS = 2003  # both are prime numbers, so that the pattern does not line up with a tensor's own
PERIOD = BUCKETS * ROWS
INTEGER_MODULUS = 2**24  # the sums of integers are kept modulo this, which float32 holds exactly


@cache
def signs() -> NDArray[np.float32]:
    """Return the `inner` and the `outer` signs, each by row and bucket."""
    return np.array(sketch.signs()[: 2 * PERIOD], np.float32).reshape(2, ROWS, BUCKETS)


def sketch_array(flat: NDArray[Any], start: int = 0) -> NDArray[np.float64]:
    """Return the sketch of real numbers, of which the first has the index `start`."""
    inner, outer = signs()
    buckets = np.zeros(BUCKETS)
    for block in range(start // PERIOD, -(-(start + flat.size) // PERIOD)):
        first = block * PERIOD - start
        piece, before = flat[max(first, 0) : first + PERIOD], max(-first, 0)
        values = np.zeros(PERIOD)
        values[before : before + piece.size] = piece
        buckets += (values.reshape(ROWS, BUCKETS) * inner).sum(0) * outer[block % ROWS]
    return buckets
