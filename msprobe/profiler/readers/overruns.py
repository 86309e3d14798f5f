"""Shortening the tasks whose end was stamped late. A stream runs one task at a time."""

from dataclasses import dataclass

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.profiler.profile_records import Profile

_WORTH_A_NOTE = 1.0  # microseconds


@dataclass(slots=True)
class Overruns:
    coarsest_start: int  # in microseconds: how far the source may have rounded a start time
    count: int = 0
    time: float = 0.0

    def shorten(self, starts: Array, lengths: Array, is_serial: Array | None = None) -> Array:
        """Return the lengths of one stream's tasks, each ending where the next starts at the latest.

        Only the tasks that `is_serial` selects take part.
        """
        if is_serial is not None and not is_serial.all():
            lengths = lengths.copy()
            lengths[is_serial] = self.shorten(starts[is_serial], lengths[is_serial])
            return lengths
        if len(starts) < 2 or (lengths[:-1] * 1000 <= np.diff(starts)).all():
            return lengths
        order = np.lexsort((lengths, starts))
        gaps, earlier = np.diff(starts[order]), order[:-1]
        rounding = min(int(np.gcd.reduce(starts)) / 1000, self.coarsest_start)
        excess = lengths[earlier] - gaps / 1000
        is_late = excess > rounding
        self.count += int((excess[is_late] > _WORTH_A_NOTE).sum())
        self.time += float(excess[is_late].sum())
        lengths = lengths.copy()
        lengths[earlier[is_late]] = gaps[is_late] / 1000
        return lengths

    def add_note_to(self, profile: Profile) -> None:
        if self.count:
            profile.notes.append(
                f"in {profile.path}, {self.count:,} of the tasks end after the next of their stream starts; "
                f"they count up to that start, which leaves out {self.time / 1000:,.3f} ms"
            )
