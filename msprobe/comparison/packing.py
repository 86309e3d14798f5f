"""Records as bytes, to pass between processes and to wait on disk. A cause stays one object in each process."""

import copyreg
import dataclasses
import io
import pickle
import sys
from collections import ChainMap
from collections.abc import MutableMapping
from enum import Enum
from typing import Any

from msprobe.comparison import results
from msprobe.comparison.results import Cause
from msprobe.dump import model

# Some versions of Python pickle a member as a call of `getattr`, which `require_plain_records` must refuse.
_ENUMS_BY_VALUE = {
    kind: lambda member: (type(member), (member.value,))
    for module in (results, model)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Enum)
}
_PLAIN_CLASSES = {
    *(("collections", name) for name in ("Counter", "deque")),
    *((module, name) for module in ("pathlib", "pathlib._local") for name in ("Path", "PosixPath", "WindowsPath")),
}


def pack(record: object, causes: dict[int, Cause] | None = None) -> bytes:
    """Return a record as bytes. Each cause in it is added to `causes`, and is known by its number when unpacked."""

    def by_number(cause: Cause) -> tuple[Any, ...]:
        if causes is not None:
            causes[cause.number] = cause
        return _cause_from, (cause.number, pack_copy(cause))

    return _pickled(record, {Cause: by_number, **_ENUMS_BY_VALUE})


def pack_copy(record: object) -> bytes:
    """Return a record as bytes that unpack into a copy with causes of its own, as a table and its rows need."""
    return _pickled(record, _ENUMS_BY_VALUE)


def unpack(packed: bytes) -> Any:
    """Return the record. Its bytes come from this run, or have passed `require_plain_records`."""
    return pickle.loads(packed)


def require_plain_records(packed: bytes) -> None:
    """Raise an exception unless unpacking makes nothing but msprobe's records, and so runs no other code."""
    _PlainUnpickler(io.BytesIO(packed)).load()


class KnownCauses:
    """The causes that one process has seen, by their numbers."""

    def __init__(self) -> None:
        self.by_number: dict[int, Cause] = {}

    def unpack(self, packed: bytes, remembers: bool = True) -> Any:
        """Return the record, with the known object for each cause that is known. It `remembers` the other causes."""
        unpickler = _CauseUnpickler(io.BytesIO(packed))
        unpickler.known = self.by_number if remembers else ChainMap({}, self.by_number)
        return unpickler.load()


def _pickled(record: object, reducers: dict[Any, Any]) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dispatch_table = copyreg.dispatch_table | reducers
    pickler.dump(record)
    return file.getvalue()


def _cause_from(_number: int, packed: bytes) -> Any:
    return unpack(packed)


class _CauseUnpickler(pickle.Unpickler):
    known: MutableMapping[int, Cause]

    def find_class(self, module: str, name: str) -> Any:
        found, known = super().find_class(module, name), self.known
        if found is not _cause_from:
            return found
        return lambda number, packed: known.get(number) or known.setdefault(number, unpack(packed))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = vars(sys.modules[module]).get(name)  # without an import, which would run a module's code
        if found is _cause_from:
            return lambda _number, packed: _PlainUnpickler(io.BytesIO(packed)).load()
        is_ours = isinstance(found, type) and found.__module__.startswith("msprobe.")
        is_record = is_ours and (dataclasses.is_dataclass(found) or issubclass(found, tuple | Enum))  # type: ignore[arg-type]
        if not (is_record or (module, name) in _PLAIN_CLASSES):
            raise pickle.UnpicklingError(f"{module}.{name} is no record")
        return found
