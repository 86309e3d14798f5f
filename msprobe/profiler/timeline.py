"""Tasks as columns of numbers, and their reduction to a `Profile`. Millions of them take a few bytes each."""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from msprobe.core.numpy_kernel import Array
from msprobe.profiler.model import Activity, Occupancy, Profile, Step, Tally, Work

CHUNK = 1 << 18
NO_STEP = -1
LONGEST = 1e12  # microseconds; a longer time is damage


class Track:
    """Events of one stream or thread, as they are read."""

    def __init__(self) -> None:
        self.starts = array("q")  # in nanoseconds: a double keeps only a quarter of a microsecond of the epoch
        self.lengths = array("d")
        self.names = array("i")  # into a table that the reader keeps

    def add(self, start: int, length: float, name: int) -> None:
        self.starts.append(start)
        self.lengths.append(length)
        self.names.append(name)

    def columns(self) -> tuple[Array, Array, Array]:
        """Views: nothing can be added afterwards."""
        return np.asarray(self.starts), np.asarray(self.lengths), np.asarray(self.names)


class Tasks(NamedTuple):
    starts: Array
    lengths: Array
    works: Array  # into a table of `Work`
    steps: Array
    own_times: Array | None = None  # where tasks nest: their lengths, less those of the tasks inside them

    def chunk(self, start: int) -> "Tasks":
        return Tasks._make(None if column is None else column[start : start + CHUNK] for column in self)


class Reduction:
    """Adds tasks up as they come. Of their places in time, only the stretches that they cover are kept."""

    def __init__(self, profile: Profile, works: Sequence[Work | None]) -> None:
        """Tasks whose `Work` is None are left out. The table may change between calls."""
        self._profile, self._works = profile, works
        self._kinds: dict[Work, Work] = {}  # so that all steps share one object for each
        self._stretches: dict[Step, dict[bool, list[tuple[Array, Array]]]] = {}  # by whether they communicate

    def add(self, tasks: Tasks) -> None:
        for start in range(0, len(tasks.starts), CHUNK):
            self._add_chunk(tasks.chunk(start))

    def finish(self, has_starts: bool = True) -> Profile:
        while self._stretches and has_starts:
            step, by_kind = self._stretches.popitem()
            computing = _covered(*_joined(by_kind[False])) if by_kind[False] else 0.0
            starts, ends = _joined([*by_kind[False], *by_kind[True]])
            busy = _covered(starts, ends) if by_kind[True] else computing
            self._profile.occupancy[step] = Occupancy(int(ends.max() - starts.min()) / 1000, busy, computing)
        return self._profile

    def _add_chunk(self, tasks: Tasks) -> None:
        numbers, places = np.unique(tasks.works, return_inverse=True)
        works = [self._works[number] for number in numbers.tolist()]
        kinds = [work and self._kinds.setdefault(kind := work.whole_type(), kind) for work in works]
        spent = tasks.lengths if tasks.own_times is None else tasks.own_times
        for place, is_in_step, tally in _sums(places, tasks.steps != NO_STEP, spent):
            if work := works[place]:
                self._profile.count(work, tally, bool(is_in_step))
        one_of_kind = {kind: place for place, kind in enumerate(kinds)}
        for place, step, tally in _sums(
            np.array([one_of_kind[kind] for kind in kinds])[places], tasks.steps + 1, spent
        ):
            if own := kinds[place]:
                self._profile.count_in_step(own, tally, _step(step - 1))

        is_work = np.array([work is not None and work.activity is not Activity.WAIT for work in works])[places]
        talks = np.array([work is not None and work.activity is Activity.COMMUNICATION for work in works])[places]
        groups = (tasks.steps.astype(np.int64) * 2 + talks)[is_work]
        starts = tasks.starts[is_work]
        ends = starts + np.rint(tasks.lengths[is_work] * 1000).astype(np.int64)
        order = np.argsort(groups, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else ():
            step, is_communication = divmod(int(groups[members[0]]), 2)
            by_kind = self._stretches.setdefault(_step(step), {False: [], True: []})
            by_kind[bool(is_communication)].append(_merged(starts[members], ends[members]))


def _sums(first: Array, second: Array, spent: Array) -> Iterator[tuple[int, int, Tally]]:
    """For each pair of numbers that occurs."""
    keys, places = np.unique((first.astype(np.int64) << 32) + second, return_inverse=True)
    tallies = map(Tally, np.bincount(places).tolist(), np.bincount(places, spent).tolist())
    return zip((keys >> 32).tolist(), (keys & 0xFFFFFFFF).tolist(), tallies, strict=True)


def _step(number: int) -> Step:
    return None if number == NO_STEP else number


def _joined(stretches: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    return np.concatenate([starts for starts, _ in stretches]), np.concatenate([ends for _, ends in stretches])


def _merged(starts: Array, ends: Array) -> tuple[Array, Array]:
    """The same cover by stretches that are in order and apart."""
    starts, ends = np.sort(starts), np.sort(ends)  # which start an end belongs to does not change the cover
    gaps = starts[1:] > ends[:-1]
    return starts[np.append(True, gaps)], ends[np.append(gaps, True)]


def _covered(starts: Array, ends: Array) -> float:
    """It sorts its arguments in place, as they may take much of the memory."""
    starts.sort()
    ends.sort()
    gaps = starts[1:] - ends[:-1]
    return int(ends[-1] - starts[0] - gaps.sum(where=gaps > 0)) / 1000
