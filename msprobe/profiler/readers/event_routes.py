"""Adding a batch of a trace's events to columns of numbers.

Events that differ only in their times and ids are of one kind, and take the same route: one function reads them, and
their values go into the same columns. The route is chosen once for each kind.
"""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from msprobe.profiler.readers.event_fields import (
    NO_ARGUMENTS,
    ODD_VALUE_ERRORS,
    Arguments,
    Event,
    Row,
    read_flow,
    read_gpu_task,
    read_launch,
    read_span,
    read_unmarked,
)

try:
    from msprobe.profiler.readers._event_routes import add_in_c
except ImportError:
    IS_COMPILED = False
else:
    IS_COMPILED = True

Reader = Callable[[Event, int], Row | None]  # takes an event, and the number of its name
# The phase, category, process, thread and name, and of the arguments both spellings of the task's type and the subtask.
Kind = tuple[Any, ...]
NESTED = object()  # in a kind, it stands for a list or an object, which cannot be hashed
_MAX_KINDS = 1 << 14  # the names of Python calls can hold addresses, so that each is new
_READERS_IN_C = read_span, read_gpu_task, read_unmarked, read_launch, read_flow  # in the order of `Reader` there


class Route(NamedTuple):
    read: Reader | None  # None for events that are of no use
    columns: tuple["array[Any]", ...] = ()
    name: int = 0


def _refuse(event: Event, name: int) -> None:
    raise ValueError


UNUSED = Route(None)
DAMAGED = Route(_refuse)


class Router(dict[Kind, Route]):
    """Chooses the route of each kind of event as it first occurs, and sends events along their routes."""

    def __init__(self, choose_route: Callable[..., Route]) -> None:
        self._choose_route = choose_route
        self._recent: list[object] = [None] * _MAX_KINDS  # where the C code keeps the routes that it has found

    def __missing__(self, kind: Kind) -> Route:
        if len(self) >= _MAX_KINDS:
            self.clear()
        route = self[kind] = self._choose_route(*kind)
        return route

    def find(self, event: Event) -> Route:
        own = event.args or NO_ARGUMENTS
        name = event.name if event.ph in ("X", "M") else None  # Ascend gives each of its flows a name of its own
        kind = event.ph, event.cat, event.pid, event.tid, name, own.task_type, own.older_task_type, own.subtask
        try:
            return self[kind]
        except TypeError:  # a field holds a list or an object, which may not matter in the name and the arguments
            rest = tuple(NESTED if isinstance(value, list | dict) else value for value in kind[4:])
            return self[kind[:4] + rest]

    def add_in_python(self, events: list[Event]) -> list[int]:
        """Add the events to their columns, and return the indices of those that are damaged, in ascending order."""
        damaged = []
        for index, event in enumerate(events):
            try:
                read, columns, name = self.find(event)
                row = read(event, name) if read else None
            except ODD_VALUE_ERRORS:
                damaged.append(index)
                continue
            if row:
                for column, value in zip(columns, row, strict=True):
                    column.append(value)
        return damaged

    def add(self, events: list[Event]) -> list[int]:
        """Do what `add_in_python` does, by the fastest means."""
        if not IS_COMPILED:
            return self.add_in_python(events)
        return add_in_c(events, self.find, self._recent, Event, Arguments, _READERS_IN_C, ODD_VALUE_ERRORS)
