"""Adding a batch of a trace's events to columns of numbers.

Events with the same phase, category, process, thread and name are of one kind, and take the same route: one function
reads them, and their values go into the same columns. Python runs once for each kind, and NumPy does most of the rest.
"""

from array import array
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.profiler.readers.event_fields import Event, convert_each
from msprobe.profiler.readers.timeline import group_by

Columns = tuple["array[Any]", ...]
_MAX_KINDS = 1 << 15  # the names of Python calls can hold addresses, so that each is new


class Values(NamedTuple):
    """What was read from some events. Each array has one entry for each event."""

    is_damaged: Array
    columns: Sequence[Array] = ()
    is_unused: Array | bool = False


Reader = Callable[[list[Event], Array], Values]  # takes events, and the numbers of their names


class Route(NamedTuple):
    read: Reader | None  # None for events that are of no use
    columns: Columns = ()
    name: int = 0


UNUSED = Route(None)
DAMAGED = Route(lambda events, _: Values(np.ones(len(events), bool)))


class Router(dict[tuple[Any, ...], int]):
    """Numbers each kind of event as it first occurs, and sends events along the routes of their kinds."""

    def __init__(self, choose_route: Callable[[Any, Any, Any, Any, Any], Route]) -> None:
        self._choose_route = choose_route
        self._readers: dict[Reader | None, int] = {}
        self._columns: list[Columns] = []
        self._column_numbers: dict[int, int] = {}  # by the id of the first column
        self._routes = array("i")  # for each kind, the numbers of its reader, its columns and its name
        self._number_route(DAMAGED)

    def __missing__(self, kind: tuple[Any, ...]) -> int:
        number = self[kind] = self._number_route(self._choose_route(*kind))
        return number

    def add(self, events: list[Event]) -> list[int]:
        """Add the events to their columns, and return the indices of those that are damaged, in ascending order."""
        kinds = self._number_kinds(events)
        readers, places, names = np.asarray(self._routes).reshape(-1, 3).take(kinds, axis=0).T
        damaged = []
        for read, number in self._readers.items():
            if read is None or not (is_own := readers == number).any():
                continue
            own = np.flatnonzero(is_own)
            values = read(list(compress(events, is_own.tobytes())), names[own])
            damaged += own[values.is_damaged].tolist()
            for place, members in group_by(places[own], np.flatnonzero(~(values.is_damaged | values.is_unused))):
                for column, added in zip(self._columns[place], values.columns, strict=True):
                    column.frombytes(added[members].astype(column.typecode, copy=False).tobytes())
        return sorted(damaged)

    def _number_kinds(self, events: list[Event]) -> Array:
        if len(self) > _MAX_KINDS:
            self.clear()
            del self._routes[3:]
        try:
            return np.asarray(array("I", [self[e.ph, e.cat, e.pid, e.tid, e.name] for e in events]))
        except TypeError:  # a field holds a list or an object
            return convert_each(self._number_odd_kind, events, unusable=0)  # which is `DAMAGED`

    def _number_odd_kind(self, event: Event) -> int:
        name = None if isinstance(event.name, list | dict) else event.name
        return self[event.ph, event.cat, event.pid, event.tid, name]

    def _number_route(self, route: Route) -> int:
        place = self._column_numbers.setdefault(id(route.columns[0]) if route.columns else 0, len(self._columns))
        if place == len(self._columns):
            self._columns.append(route.columns)
        self._routes.extend((self._readers.setdefault(route.read, len(self._readers)), place, route.name))
        return len(self._routes) // 3 - 1
