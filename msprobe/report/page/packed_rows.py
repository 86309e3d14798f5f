"""A table's rows, compressed for the page. `rows.js` is the reader.

Rows go by columns, a batch of calls at a time: per-row records would take several times the time and the memory.
"""

import base64
import json
import math
import struct
import zlib
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

from msprobe.comparison.order import causal_order
from msprobe.comparison.results import CallPair, Cause, Table, Verdict
from msprobe.dump.frames import user_frame
from msprobe.dump.model import Constant, Content, Malformed, Tensor

_BATCH = 500  # calls
_MAX_CONSTANT = 200  # characters
_Key = TypeVar("_Key", bound=Hashable)


class Numbering(dict[_Key, int]):
    """Numbers each key when it is first asked for, so `list(numbering)` turns the numbers back into keys."""

    def __missing__(self, key: _Key) -> int:
        return self.setdefault(key, len(self))

    def of(self, keys: Iterable[_Key]) -> list[int]:
        return list(map(self.__getitem__, keys))


def pack_rows(table: Table) -> str:
    """Return one deflated stream as Base64: the columns and numbers of each batch, then the texts they refer to."""
    packer, deflater = _Packer(), zlib.compressobj(level=1)
    calls = causal_order(table.calls)
    packed = bytearray()
    for start in range(0, len(calls), _BATCH):
        packed += deflater.compress(packer.pack_batch(calls[start : start + _BATCH]))
    packed += deflater.compress(packer.pack_glossary()) + deflater.flush()
    return base64.b64encode(packed).decode("ascii")


def describe_content(content: Content) -> str:
    if isinstance(content, Tensor):
        return _describe_tensor(content.dtype, content.shape)
    if isinstance(content, Constant):
        text = str(content.value)
        return text if len(text) <= _MAX_CONSTANT else f"{text[:_MAX_CONSTANT]}..."
    return "malformed" if isinstance(content, Malformed) else "None"


class _Packer:
    def __init__(self) -> None:
        self._words: Numbering[str | None] = Numbering()
        self._stacks: Numbering[tuple[str, ...]] = Numbering()
        self._contents: Numbering[Any] = Numbering()  # a tensor by its dtype and shape alone
        self._causes: dict[int, Cause] = {}

    def pack_batch(self, pairs: list[CallPair]) -> bytes:
        calls = [pair.target for pair in pairs]
        rows = [row for pair in pairs for row in pair.rows]
        words = self._words.of
        self._causes.update((row.cause.number, row.cause) for row in rows if row.cause)
        columns = {
            "calls": {
                "name": [call.name for call in calls],
                "number": [call.number for call in calls],
                "size": [len(pair.rows) for pair in pairs],
                "operator": words([call.operator for call in calls]),
                "phase": words([call.phase.value for call in calls]),
                "parent": words([call.parent for call in calls]),
                "source": self._stacks.of([call.stack for call in calls]),
                "isModule": [call.is_module for call in calls],
            },
            "rows": {
                "name": [row.target.name for row in rows],
                # 0 for the same name as the target's, which nearly all have
                "benchName": [b.name if (b := row.bench) and b.name != row.target.name else 0 for row in rows],
                "role": words([row.target.role._value_ for row in rows]),
                "target": self._number_contents([row.target.content for row in rows]),
                "bench": self._number_contents([row.bench.content if row.bench else "" for row in rows]),
                "verdict": words([row.verdict for row in rows]),
                "reason": words([row.reason for row in rows]),
                "cause": [row.cause.number if row.cause else 0 for row in rows],
            },
            "introduced": [index for index, row in enumerate(rows) if row.cause and row.cause.row is row],
        }
        # A NaN in the target leaves the error of the finite elements small, and would sit inside the band.
        errors = [
            math.nan if (seen := row.deviation) is None else math.inf if seen.nonfinite_mismatches else seen.relative_l2
            for row in rows
        ]
        limits = [math.nan if row.allowed is None else row.allowed for row in rows]
        return _json_frame(columns) + struct.pack(f"<{2 * len(rows)}d", *errors, *limits)

    def pack_glossary(self) -> bytes:
        return _json_frame(
            {
                "words": list(self._words),
                # The findings are numbered after the last table, so the page finds a cause's number by these.
                "faults": {
                    number: (cause.call.name, cause.kind)
                    for number, cause in self._causes.items()
                    if cause.verdict is Verdict.ERROR
                },
                "sources": [str(user_frame(stack) or "") for stack in self._stacks],
                "contents": [
                    _describe_tensor(*key) if type(key) is tuple else None if key == "" else describe_content(key)
                    for key in self._contents
                ],
            }
        )

    def _number_contents(self, contents: list[Any]) -> list[int]:
        return self._contents.of([content[:2] if type(content) is Tensor else content for content in contents])


def _describe_tensor(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype.removeprefix('torch.')} {list(shape)}"


def _json_frame(content: object) -> bytes:
    text = json.dumps(content, separators=(",", ":"), check_circular=False).encode("ascii")
    return struct.pack("<I", len(text)) + text
