"""Nesting the host's operators, to find each one's own time, and which of them was running at a given moment."""

import re
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.profiler.readers.timeline import Track, in_chunks

_OPERATOR = re.compile(r"(?!autograd::|torch::autograd)\w+::\S+")
_MAX_CHAIN = 16


class Contexts:
    """Numbers each event name together with the operators around it. There are few, however many the events."""

    def __init__(self, names: Sequence[str]) -> None:
        self.entries: list[tuple[str, tuple[str, ...]]] = [("", ())]  # 0 is outside all events
        self._names = names
        self._by_entry = {self.entries[0]: 0}
        self._known: dict[tuple[int, int], int] = {}

    def number_of(self, enclosing: int, name_number: int) -> int:
        """Return the context of an event with this name that lies directly in the context `enclosing`."""
        return self._known.get((enclosing, name_number)) or self._add(enclosing, name_number)

    def _add(self, enclosing: int, name_number: int) -> int:
        name, chain = self._names[name_number], self.entries[enclosing][1]
        if _OPERATOR.fullmatch(name) and chain[-1:] != (name,):
            chain = (*chain[: _MAX_CHAIN - 1], name)
        if (number := self._by_entry.setdefault((name, chain), len(self.entries))) == len(self.entries):
            self.entries.append((name, chain))
        self._known[enclosing, name_number] = number
        return number

    def launcher(self, number: int) -> tuple[str, ...]:
        """Return a context's nested operators. Outside all operators, as in a custom function, the event's own name."""
        name, chain = self.entries[number]
        return chain or ((name,) if name else ())


class _Open(NamedTuple):
    """An event that later ones may still lie in."""

    place: int
    end: float
    context: int


class HostThread:
    def __init__(self, track: Track, contexts: Contexts) -> None:
        """Take over the track's columns, sort them, and find each event's parent."""
        self.starts, self.lengths, self.contexts = track.columns()
        _sort_outer_first(self.starts, self.lengths, self.contexts)
        self.parents = np.empty(len(self.starts), np.int32)
        _nest(self.starts, self.lengths, self.contexts, self.parents, contexts.number_of)

    def own_times(self) -> Array:
        times: Array = np.append(self.lengths, 0.0)  # the last stands for the parent -1
        for parents, lengths in in_chunks(self.parents, self.lengths):
            np.subtract.at(times, parents, lengths)
        np.maximum(times, 0, out=times)
        return times[:-1]

    def contexts_at(self, moments: Array) -> Array:
        """Return the context of the innermost event that was running at each moment."""
        places = np.searchsorted(self.starts, moments, "right") - 1
        pending = np.flatnonzero(places >= 0)
        while len(pending):
            events = places[pending]
            pending = pending[moments[pending] - self.starts[events] > self.lengths[events] * 1000]
            places[pending] = self.parents[places[pending]]
            pending = pending[places[pending] >= 0]
        return np.where(places >= 0, self.contexts[places], 0)


def nest_in_numpy(
    starts: Array, lengths: Array, names: Array, parents: Array, number_of: Callable[[int, int], int], /
) -> None:
    """Fill in the parent of each of the sorted events, or -1, and replace the number of its name by its context."""
    enclosing = [_Open(-1, np.inf, 0)]  # the last event so far and those around it, the outermost first
    for own_starts, own_lengths, own_names, own_parents in in_chunks(starts, lengths, names, parents):
        # By its middle, since rounded times let neighbours overlap a little, and children outlast their parents.
        middles, ends = (own_starts - starts[0] + own_lengths * scale for scale in (500, 1000))
        first = enclosing[-1].place + 1
        places = np.append([event.place for event in enclosing], np.arange(first, first + len(own_starts)))
        ends = np.append([event.end for event in enclosing], ends)
        nearest = _find_parents(ends, middles)
        own, numbers = nearest[len(enclosing) :], [event.context for event in enclosing]
        for parent, name in zip(own.tolist(), own_names.tolist(), strict=True):
            numbers.append(number_of(numbers[parent], name))
        own_names[:], own_parents[:] = array("I", numbers[len(enclosing) :]), places[own]
        enclosing = [_Open(int(places[n]), ends[n], numbers[n]) for n in _path_to_last(nearest)]


try:
    from msprobe.profiler.readers._host import nest_in_c as _nest
except ImportError:
    _nest = nest_in_numpy


def _find_parents(ends: Array, middles: Array) -> Array:
    """Return for each event the nearest earlier one that ends after its middle.

    `ends` begins with events that `middles` lacks, each inside the one before it. The first of them never ends.
    """
    parents = np.arange(-1, len(ends) - 1)
    pending = np.arange(len(ends) - len(middles), len(ends))
    while len(pending):
        has_ended = ends[parents[pending]] <= middles
        pending, middles = pending[has_ended], middles[has_ended]
        parents[pending] = parents[parents[pending]]  # whatever had ended before that event has ended before this one
    return parents


def _path_to_last(parents: Array) -> list[int]:
    path = [len(parents) - 1]
    while path[-1]:
        path.append(int(parents[path[-1]]))
    return path[::-1]


def _sort_outer_first(starts: Array, lengths: Array, names: Array) -> None:
    is_tie = starts[1:] == starts[:-1]
    if np.any(starts[1:] < starts[:-1]) or np.any(is_tie & (lengths[1:] > lengths[:-1])):
        np.negative(lengths, out=lengths)
        order = np.lexsort((lengths, starts))
        np.negative(lengths, out=lengths)
        for column in (starts, lengths, names):
            column[:] = column[order]
