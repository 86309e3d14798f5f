"""The fields of a trace's event that msprobe uses, and turning them into the numbers of one row.

A field may hold any JSON value, since an odd one matters only in an event that is used. A function that cannot use a
value raises one of `ODD_VALUE_ERRORS`, and the event then counts as damaged. _event_routes.c repeats the `read_`
functions for the usual values.
"""

import hashlib
import math
from typing import Any

import msgspec

from msprobe.profiler.readers.timeline import LONGEST

ODD_VALUE_ERRORS = (TypeError, ValueError, AttributeError, OverflowError)
NO_CONNECTION = -1
ASCEND_NONE = 2**32 - 1  # how the Ascend profiler writes a missing number
_NO_LINK = 2**62  # no hash of a number is so large
_TOO_LATE = 2**62  # nanoseconds; a moment so far from 0 is damage

Row = tuple[int | float, ...]


class Arguments(msgspec.Struct, frozen=True, gc=False):
    name: Any = None
    correlation: Any = None
    connection_id: Any = None
    subtask: Any = msgspec.field(default=None, name="Subtask Id")
    task_type: Any = msgspec.field(default=None, name="Task Type")
    older_task_type: Any = msgspec.field(default=None, name="task type")


class Event(msgspec.Struct, gc=False):
    ph: Any
    cat: Any = None
    name: Any = None
    pid: Any = None
    tid: Any = None
    ts: Any = None
    dur: Any = None
    id: Any = None
    args: Arguments | None = None


NO_ARGUMENTS = Arguments()
_ODD_ARGUMENTS = Arguments(*[[]] * len(Arguments.__struct_fields__))  # a list is unusable in every field


def event_from(fields: dict[str, Any]) -> Event:
    """Make an event from what the standard library has parsed."""
    if not fields:  # some profilers end their list with `{}`
        return Event(ph="")
    event = Event(*map(fields.get, Event.__struct_fields__))
    if type(arguments := fields.get("args")) is dict:
        event.args = Arguments(*map(arguments.get, Arguments.__struct_encode_fields__))
    else:
        event.args = _ODD_ARGUMENTS if arguments else None
    return event


def read_span(event: Event, name: int) -> Row:
    return to_moment(event.ts), to_length(event.dur), name


def read_gpu_task(event: Event, name: int) -> Row:
    correlation = (event.args or NO_ARGUMENTS).correlation
    return to_moment(event.ts), to_length(event.dur), name, _NO_LINK if correlation is None else _to_link(correlation)


def read_unmarked(event: Event, label: int) -> Row:
    number = (event.args or NO_ARGUMENTS).connection_id
    connection = number % 2**31 if type(number) is int and 0 <= number != ASCEND_NONE else NO_CONNECTION
    return to_moment(event.ts), to_length(event.dur), label, connection


def read_launch(event: Event, _: int) -> Row | None:
    """Return when a call of the GPU's runtime was made, and its link. Return None for a call that launches nothing."""
    correlation = (event.args or NO_ARGUMENTS).correlation
    return None if correlation is None else (to_moment(event.ts), _to_link(correlation))


def read_flow(event: Event, _: int) -> Row:
    return to_moment(event.ts), _to_link(event.id)


def to_moment(value: Any) -> int:
    """Convert microseconds to nanoseconds. Ascend writes time stamps as text, with more digits than a double holds."""
    if type(value) is str:
        whole, _, fraction = value.partition(".")
        nanoseconds = int(whole + (fraction if len(fraction) == 3 else fraction.strip()[:3].ljust(3, "0")))
    else:
        nanoseconds = (number := int(value)) * 1000 + round((value - number) * 1000)
    if not -_TOO_LATE < nanoseconds < _TOO_LATE:
        raise ValueError
    return nanoseconds


def to_length(value: Any) -> float:
    if not 0 <= (length := float(value)) < LONGEST:
        raise ValueError
    return length


def _to_link(value: Any) -> int:
    """Return a number for an id that ties two events together. It is the same in every process, unlike `hash`."""
    if type(value) is str:
        return int.from_bytes(hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=7).digest(), "big")
    if math.isnan(value % 1):
        raise ValueError
    return hash(value)
