"""Holding tasks as columns of numbers, a few bytes each, and adding them up into a `Profile`."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.profiler.profile_records import Activity, Occupancy, Platform, Profile, Step, Tally, Work
from msprobe.profiler.task_names import without_numbers

CHUNK = 1 << 18
NO_STEP = -1
LONGEST = 1e12  # microseconds; a longer time is damage


class Track:
    """Events of one stream or thread, as they are read."""

    def __init__(self) -> None:
        self.starts = array("q")  # in nanoseconds: a double keeps only a quarter of a microsecond of the epoch
        self.lengths = array("d")
        self.names = array("i")  # into a table that the reader keeps
        self.arrays = self.starts, self.lengths, self.names

    def add(self, start: int, length: float, name: int) -> None:
        self.starts.append(start)
        self.lengths.append(length)
        self.names.append(name)

    def columns(self) -> tuple[Array, Array, Array]:
        """Return the starts, lengths and names as NumPy views. Nothing can be added afterwards."""
        return np.asarray(self.starts), np.asarray(self.lengths), np.asarray(self.names)


class Stream(NamedTuple):
    """The tasks of one of a device's streams in a trace."""

    device: str
    starts: Array
    lengths: Array
    names: Array
    links: Array  # the number of each task's launch
    describe: Callable[[int], Work | None]  # by the number of a name
    is_serial: Array | None = None  # which tasks run one at a time, if not all do


class Tasks(NamedTuple):
    starts: Array
    lengths: Array
    works: Array  # into a table of `Work`
    steps: Array
    own_times: Array | None = None  # where tasks nest: their lengths, less those of the tasks inside them


class ProfileBuilder:
    """Adds tasks to a profile as they come. Of their places in time, it keeps only the spans that they cover."""

    def __init__(self, profile: Profile, works: Sequence[Work | None]) -> None:
        """Prepare to add tasks to `profile`.

        Each task's `Work` is looked up in `works`, which may change between calls. None leaves a task out.
        """
        self._profile, self._works = profile, works
        self._kinds: dict[Work, Work] = {}  # so that all steps share one object for each
        self._spans: dict[Step, dict[bool, list[tuple[Array, Array]]]] = {}  # by whether they communicate
        self._unnumbered: dict[Work, int] = {}
        self._orders: dict[int, list[tuple[Array, Array]]] = {}  # of the last two steps: starts, and into `_unnumbered`

    def add(self, tasks: Tasks) -> None:
        for columns in in_chunks(*(column for column in tasks if column is not None)):
            self._add_chunk(Tasks(*columns))

    def finish(self, has_starts: bool = True) -> Profile:
        spans = {}
        while self._spans and has_starts:
            step, by_kind = self._spans.popitem()
            computing, communicating = (_covered_time(*_concatenate(own)) if own else 0.0 for own in by_kind.values())
            starts, ends = _concatenate([*by_kind[False], *by_kind[True]])
            busy = _covered_time(starts, ends) if by_kind[True] else computing
            spans[step] = first, last = int(starts.min()), int(ends.max())
            self._profile.occupancy[step] = Occupancy((last - first) / 1000, busy, computing, communicating, 0.0)
        for step, (_, last) in spans.items():
            if step is not None and step + 1 in spans:
                pause = max(spans[step + 1][0] - last, 0) / 1000
                self._profile.occupancy[step] = self._profile.occupancy[step]._replace(pause=pause)
        works = list(self._unnumbered)
        for _, parts in sorted(self._orders.items()):
            starts, numbers = _concatenate(parts)
            if has_starts:
                numbers = numbers[np.argsort(starts, kind="stable")]
                self._profile.last_start = int(starts.max())
            self._profile.last_orders.append(list(map(works.__getitem__, numbers.tolist())))
        return self._profile

    def _add_chunk(self, tasks: Tasks) -> None:
        numbers, places = find_distinct(tasks.works)
        works = [self._works[number] for number in numbers.tolist()]
        kinds = [work and self._kinds.setdefault(kind := work.whole_type(), kind) for work in works]
        spent = tasks.lengths if tasks.own_times is None else tasks.own_times
        for place, is_in_step, tally in _sum_by_pair(places, tasks.steps != NO_STEP, spent):
            if work := works[place]:
                self._profile.count(work, tally, bool(is_in_step))
        one_of_kind = {kind: place for place, kind in enumerate(kinds)}
        kind_places = np.array([one_of_kind[kind] for kind in kinds])[places]
        for place, step, tally in _sum_by_pair(kind_places, tasks.steps, spent):
            if own := kinds[place]:
                self._profile.count_in_step(own, tally, _step(step))

        if self._profile.platform is not Platform.HOST:
            self._keep_order(tasks, works, places)
        # The Ascend profiler counts the time of a copy as free, and its tables list none.
        idle = (Activity.WAIT, Activity.COPY) if self._profile.platform is Platform.ASCEND else (Activity.WAIT,)
        is_work = np.array([work is not None and work.activity not in idle for work in works])[places]
        communicates = np.array([work is not None and work.activity is Activity.COMMUNICATION for work in works])
        groups = tasks.steps.astype(np.int64) * 2 + communicates[places]
        starts, ends = tasks.starts, ends_of(tasks.starts, tasks.lengths)
        for group, members in group_by(groups, np.flatnonzero(is_work)):
            step, is_communication = divmod(group, 2)
            by_kind = self._spans.setdefault(_step(step), {False: [], True: []})
            by_kind[bool(is_communication)].append(merge_spans(starts[members], ends[members]))

    def _keep_order(self, tasks: Tasks, works: list[Work | None], places: Array) -> None:
        """Keep the kernels and collectives of the two latest steps so far."""
        known, ordered = self._unnumbered, (Activity.COMPUTE, Activity.COMMUNICATION)
        numbers = np.array(
            [known.setdefault(without_numbers(w), len(known)) if w and w.activity in ordered else -1 for w in works],
            np.int32,
        )[places]
        for step in find_distinct(tasks.steps[numbers >= 0])[0][-2:].tolist():
            members = (tasks.steps == step) & (numbers >= 0)
            self._orders.setdefault(step, []).append((tasks.starts[members], numbers[members]))
        latest = sorted(self._orders.keys() - {NO_STEP})[-2:] or list(self._orders)
        self._orders = {step: self._orders[step] for step in latest}


def in_chunks(*columns: Array) -> Iterator[list[Array]]:
    """Yield the same part of each column in turn, so that the temporary arrays stay small."""
    for start in range(0, len(columns[0]), CHUNK):
        yield [column[start : start + CHUNK] for column in columns]


def group_by(keys: Array, indices: Array) -> Iterator[tuple[int, Array]]:
    """Yield each key that occurs at these indices, in ascending order, with those of the indices that have it."""
    order = indices[np.argsort(keys[indices], kind="stable")]
    ordered = keys[order]
    bounds = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(order)] if len(order) else []
    for start, end in pairwise(bounds):
        yield int(ordered[start]), order[start:end]


def ends_of(starts: Array, lengths: Array) -> Array:
    ends: Array = starts + np.rint(lengths * 1000).astype(np.int64)
    return ends


def look_up(ordered: Array, wanted: Array) -> tuple[Array, Array]:
    """Return the place of each wanted number, and whether it is there."""
    places = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return places, ordered[places] == wanted if len(ordered) else np.zeros(len(wanted), bool)


def find_distinct(numbers: Array) -> tuple[Array, Array]:
    """Return the distinct numbers in ascending order, and the place of each number among them."""
    if not len(numbers) or int(numbers.max()) - (least := int(numbers.min())) > CHUNK:
        return np.unique(numbers, return_inverse=True)
    offsets = np.subtract(numbers, least, dtype=np.intp)
    occurs = np.bincount(offsets) > 0  # several times as fast as sorting
    return np.flatnonzero(occurs) + least, (np.cumsum(occurs) - 1)[offsets]


def find_distinct_pairs(first: Array, second: Array) -> tuple[list[int], list[int], Array]:
    """Return both halves of the distinct pairs in ascending order, and the place of each pair among them."""
    least = int(second.min())
    width = int(second.max()) - least + 1
    keys, places = find_distinct(first.astype(np.int64) * width + second - least)
    return (keys // width).tolist(), (keys % width + least).tolist(), places


def _sum_by_pair(first: Array, second: Array, spent: Array) -> Iterator[tuple[int, int, Tally]]:
    """Return the count and the time for each pair of numbers that occurs."""
    firsts, seconds, places = find_distinct_pairs(first, second)
    tallies = map(Tally, np.bincount(places).tolist(), np.bincount(places, spent).tolist())
    return zip(firsts, seconds, tallies, strict=True)


def _step(number: int) -> Step:
    return None if number == NO_STEP else number


def _concatenate(spans: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    return np.concatenate([starts for starts, _ in spans]), np.concatenate([ends for _, ends in spans])


def merge_spans(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return spans that cover the same time, in order and without overlaps."""
    starts, ends = np.sort(starts), np.sort(ends)  # which start an end belongs to does not change the cover
    gaps = starts[1:] > ends[:-1]
    return starts[np.append(True, gaps)], ends[np.append(gaps, True)]


def _covered_time(starts: Array, ends: Array) -> float:
    """Return the microseconds that the spans cover. To save memory, this sorts its arguments in place."""
    starts.sort()
    ends.sort()
    gaps = starts[1:] - ends[:-1]
    return int(ends[-1] - starts[0] - gaps.sum(where=gaps > 0)) / 1000
