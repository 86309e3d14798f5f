"""The base of the immutable records that are made for each row of a table."""

from typing import Any, TypeVar

import msgspec

_Self = TypeVar("_Self", bound="Record")


class Record(msgspec.Struct, frozen=True):
    """Used like a `NamedTuple`, though it cannot be unpacked. Its constructor is in C, and several times as fast."""

    def _replace(self: _Self, **changes: Any) -> _Self:
        return msgspec.structs.replace(self, **changes)
