"""Records as bytes, to pass between processes and to wait on disk. A cause stays one object in each process."""

import copyreg
import io
import pickle
from collections import ChainMap
from collections.abc import MutableMapping
from typing import Any

from msprobe.comparison.results import Cause


def pack(record: object, causes: dict[int, Cause] | None = None) -> bytes:
    """Return a record as bytes. Each cause in it is added to `causes`, and is known by its number when unpacked."""

    def by_number(cause: Cause) -> tuple[Any, ...]:
        if causes is not None:
            causes[cause.number] = cause
        return _cause_from, (cause.number, pack_copy(cause))

    return _pickled(record, {Cause: by_number})


def pack_copy(record: object) -> bytes:
    """Return a record as bytes that unpack into a copy with causes of its own, as a table and its rows need."""
    return _pickled(record, {})


def unpack(packed: bytes) -> Any:
    """Return the record. A pickle can run code, so the bytes must be this run's own, or signed with the user's key."""
    return pickle.loads(packed)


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
