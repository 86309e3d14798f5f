"""Row sums: four numbers for each row of a tensor, by which a part of it can be matched with another run's.

The tensor is seen as a matrix, whose rows run over its first `kept` axes in C order. A row of n elements gives its
sum, its alternating sum (x0 - x1 + x2 ...), its moment and its L2 norm, with NaN and infinities left in. The moment
weighs element j by (j - (n - 1) / 2) / n, so that it changes where heads or shards change places. Unlike a sketch,
these can be joined after the run, wherever a piece turns out to lie in the whole. Where all axes are kept, the
elements themselves are stored. Dumps hold row sums, so any change to this is a new version of the file.
"""

import math
from collections.abc import Sequence

FILE_NAME = "row_sums.bin"
FILE_HEADER = b"msprobe rows 1\n\0"
NUMBERS_PER_ROW = 4
SUM, ALTERNATING_SUM, MOMENT, NORM = range(NUMBERS_PER_ROW)

# These keep one tensor's numbers to a few megabytes.
MAX_ELEMENTS = 1 << 18  # that are stored as they are
MAX_ROWS = 1 << 18  # with one axis kept, which is enough for the vocabulary of an embedding
MAX_TOKEN_ROWS = 1 << 17  # with two of three axes kept: the batch and the sequence
MAX_HEAD_ROWS = 1 << 14  # with two of four or more axes kept, of which the second may be heads or channels


def kept_axes(shape: Sequence[int], is_exact: bool, is_parameter: bool) -> int | None:
    """Return the number of leading axes over which a tensor's rows run, or None if it gets no row sums.

    `is_exact` is for integers and booleans, and `is_parameter` for a parameter or its gradient.
    """
    axes, elements = len(shape), math.prod(shape)
    if not elements:
        return None
    if axes <= (2 if is_exact else 1):
        return axes if elements <= MAX_ELEMENTS else None
    if is_exact:
        return None
    if axes == 3 and shape[0] * shape[1] <= MAX_TOKEN_ROWS:
        return 2
    if axes > 3 and shape[0] * shape[1] <= MAX_HEAD_ROWS and not is_parameter:
        return 2
    return 1 if shape[0] <= MAX_ROWS else None


def stored_shape(shape: Sequence[int], kept: int) -> tuple[int, ...]:
    """Return the shape of the numbers that the file holds for a tensor."""
    return tuple(shape) if kept == len(shape) else (*shape[:kept], NUMBERS_PER_ROW)
