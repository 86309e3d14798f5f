"""The fields of a trace's event that msprobe uses, and converting one field of many events into an array.

A field may hold any JSON value, since an odd one matters only in an event that is used. Each conversion marks the
values that it cannot use, and gives the same answer for a value whatever the others are.
"""

import hashlib
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.profiler.readers.timeline import LONGEST

_ODD_VALUE_ERRORS = (TypeError, ValueError, AttributeError, OverflowError)
NO_MOMENT = 2**62  # nanoseconds; a moment so far from 0 is damage
UNUSABLE = -1  # no hash is -1
NO_LINK = 2**62  # nor is the hash of a number so large
_MAX_DIGITS = 19  # that always fit into 64 bits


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


def convert_each(convert: Callable[[Any], Any], values: Sequence[Any], unusable: float) -> Array:
    """Return an array of the converted values, with `unusable` for those that `convert` refuses."""

    def convert_or_mark(value: Any) -> Any:
        try:
            return convert(value)
        except _ODD_VALUE_ERRORS:
            return unusable

    dtype = np.float64 if type(unusable) is float else np.int64
    try:
        return np.fromiter(map(convert, values), dtype, len(values))
    except _ODD_VALUE_ERRORS:
        return np.fromiter(map(convert_or_mark, values), dtype, len(values))


def to_lengths(values: Sequence[Any]) -> Array:
    """Return durations in microseconds, with NaN for the unusable."""
    lengths = convert_each(float, values, np.nan)
    return np.where((lengths >= 0) & (lengths < LONGEST), lengths, np.nan)


def to_links(values: Sequence[Any]) -> Array:
    """Return a number for each id that ties two events together. It is the same in every process, unlike `hash`."""
    return convert_each(hash if set(map(type, values)) == {int} else _to_link, values, UNUSABLE)


def _to_link(value: Any) -> int:
    if type(value) is str:
        return int.from_bytes(hashlib.blake2b(value.encode(errors="surrogatepass"), digest_size=7).digest(), "big")
    if value is None:
        return NO_LINK
    return UNUSABLE if math.isnan(value % 1) else hash(value)


def to_moments(values: Sequence[Any]) -> Array:
    """Convert time stamps from microseconds to nanoseconds, with `NO_MOMENT` for the unusable."""
    try:
        return _moments_of_texts(values) if type(values[0]) is str else _moments_of_numbers(values)
    except _ODD_VALUE_ERRORS:
        return convert_each(to_moment, values, NO_MOMENT)


def to_moment(value: Any) -> int:
    """Convert one time stamp. Ascend writes them as text, with more digits than a double holds."""
    if type(value) is str:
        whole, _, fraction = value.partition(".")
        nanoseconds = int(whole + (fraction if len(fraction) == 3 else fraction.strip()[:3].ljust(3, "0")))
    else:
        nanoseconds = int(value) * 1000 + round((value - int(value)) * 1000)
    if not -NO_MOMENT < nanoseconds < NO_MOMENT:
        raise ValueError
    return nanoseconds


def _moments_of_numbers(values: Sequence[Any]) -> Array:
    numbers = np.asarray(array("d", values))  # unlike NumPy, `array` refuses text
    if not np.abs(numbers).max() < NO_MOMENT // 1000:  # below that, a double holds every whole number
        raise ValueError
    whole = np.trunc(numbers)
    moments: Array = whole.astype(np.int64) * 1000 + np.rint((numbers - whole) * 1000).astype(np.int64)
    return moments


def _moments_of_texts(values: Sequence[str]) -> Array:
    """Convert texts that have the same length and three decimals. Raise `ValueError` for any others."""
    count = len(values[0]) - 1
    if not 3 < count <= _MAX_DIGITS:
        raise ValueError
    characters = np.frombuffer(f"{','.join(values)},".encode(), np.uint8).reshape(len(values), count + 2)
    digits = np.concatenate([characters[:, :-5], characters[:, -4:-1]], axis=1) - ord("0")
    if digits.max() > 9 or (characters[:, -5] != ord(".")).any():
        raise ValueError
    moments: Array = np.einsum("ij,j", digits, 10 ** np.arange(count, dtype=np.uint64)[::-1])
    return np.minimum(moments, NO_MOMENT).astype(np.int64)
