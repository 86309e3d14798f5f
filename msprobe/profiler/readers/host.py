"""Nesting the host's operators, to find each one's own time, and which of them was running at a given moment."""

import re
from array import array
from collections.abc import Sequence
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
        self.known: list[dict[int, int]] = [{}]  # by the enclosing context, and then the name

    def add(self, enclosing: int, name_number: int) -> int:
        name, chain = self._names[name_number], self.entries[enclosing][1]
        if _OPERATOR.fullmatch(name) and chain[-1:] != (name,):
            chain = (*chain[: _MAX_CHAIN - 1], name)
        if (number := self._by_entry.setdefault((name, chain), len(self.entries))) == len(self.entries):
            self.entries.append((name, chain))
            self.known.append({})
        self.known[enclosing][name_number] = number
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
        enclosing = [_Open(-1, np.inf, 0)]  # the last event so far and those around it, the outermost first
        for starts, lengths, names, parents in in_chunks(self.starts, self.lengths, self.contexts, self.parents):
            # By its middle, since rounded times let neighbours overlap a little, and children outlast their parents.
            middles, ends = (starts - self.starts[0] + lengths * scale for scale in (500, 1000))
            first = enclosing[-1].place + 1
            places = np.append([event.place for event in enclosing], np.arange(first, first + len(starts)))
            ends = np.append([event.end for event in enclosing], ends)
            nearest = _find_parents(ends, middles)
            own, numbers, known = nearest[len(enclosing) :], [event.context for event in enclosing], contexts.known
            for parent, name in zip(own.tolist(), names.tolist(), strict=True):
                try:
                    numbers.append(known[numbers[parent]][name])
                except KeyError:
                    numbers.append(contexts.add(numbers[parent], name))
            names[:], parents[:] = array("I", numbers[len(enclosing) :]), places[own]
            enclosing = [_Open(int(places[n]), ends[n], numbers[n]) for n in _path_to_last(nearest)]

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
