"""What a measure was in the steps before each step."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from msprobe.dump.curves.model import Numbers

WINDOW = 32  # steps


class Past(NamedTuple):
    """By step and column, over a window of earlier steps. Steps without a value do not count."""

    highest: Numbers  # 0 if there is none
    mean: Numbers
    count: Numbers  # type: ignore[assignment]
    last: Numbers  # of the step just before, which may be NaN


class History:
    """Remembers the end of one block of steps for the next."""

    def __init__(self, window: int = WINDOW) -> None:
        """The window's length is a power of two."""
        self._window = window
        self._earlier: Numbers | None = None

    def advance(self, values: Numbers) -> Past:
        """Return the past of each of these steps. NaN and infinities stand for no value."""
        earlier = np.full((self._window, *values.shape[1:]), np.nan) if self._earlier is None else self._earlier
        joined = np.concatenate([earlier, values])
        self._earlier, joined = joined[-self._window :], joined[:-1]
        is_known = np.isfinite(joined)
        highest = total = np.where(is_known, joined, 0)
        count = is_known.astype(np.float32)
        for width in (1 << power for power in range(self._window.bit_length() - 1)):
            highest = np.maximum(highest[width:], highest[:-width])
            total, count = total[width:] + total[:-width], count[width:] + count[:-width]
        return Past(highest, total / count.clip(1), count, joined[self._window - 1 :])


def larger(first: Numbers, *others: Numbers | float) -> Numbers:
    """Return the largest of each element, leaving out NaN."""
    return reduce(np.fmax, others, first)
