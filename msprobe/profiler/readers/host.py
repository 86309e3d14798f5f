"""Nesting the host's operators, to find each one's own time, and which of them was running at a given moment."""

import re
from array import array
from collections.abc import Sequence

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
        self.known: dict[tuple[int, int], int] = {}  # by the enclosing context and the name

    def add(self, enclosing: int, name_number: int) -> int:
        name, chain = self._names[name_number], self.entries[enclosing][1]
        if _OPERATOR.fullmatch(name) and chain[-1:] != (name,):
            chain = (*chain[: _MAX_CHAIN - 1], name)
        if (number := self._by_entry.setdefault((name, chain), len(self.entries))) == len(self.entries):
            self.entries.append((name, chain))
        self.known[enclosing, name_number] = number
        return number

    def launcher(self, number: int) -> tuple[str, ...]:
        """Return a context's nested operators. Outside all operators, as in a custom function, the event's own name."""
        name, chain = self.entries[number]
        return chain or ((name,) if name else ())


class HostThread:
    def __init__(self, track: Track, contexts: Contexts) -> None:
        """Take over the track's columns, sort them, and find each event's parent."""
        self.starts, self.lengths, self.contexts = track.columns()
        _sort_outer_first(self.starts, self.lengths, self.contexts)
        parents, stack, known = array("i"), [(float("inf"), -1, 0)], contexts.known
        for starts, lengths, names in in_chunks(self.starts, self.lengths, self.contexts):
            # By its middle, since rounded times let neighbours overlap a little, and children outlast their parents.
            middles, ends = ((starts - self.starts[0] + lengths * scale).tolist() for scale in (500, 1000))
            numbers = []
            for index, (middle, end, name) in enumerate(zip(middles, ends, names.tolist(), strict=True), len(parents)):
                while stack[-1][0] <= middle:
                    stack.pop()
                _, parent, enclosing = stack[-1]
                context = known.get((enclosing, name)) or contexts.add(enclosing, name)
                stack.append((end, index, context))
                parents.append(parent)
                numbers.append(context)
            names[:] = numbers
        self.parents = np.asarray(parents)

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


def _sort_outer_first(starts: Array, lengths: Array, names: Array) -> None:
    is_tie = starts[1:] == starts[:-1]
    if np.any(starts[1:] < starts[:-1]) or np.any(is_tie & (lengths[1:] > lengths[:-1])):
        np.negative(lengths, out=lengths)
        order = np.lexsort((lengths, starts))
        np.negative(lengths, out=lengths)
        for column in (starts, lengths, names):
            column[:] = column[order]
