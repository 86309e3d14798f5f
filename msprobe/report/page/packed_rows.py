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

import msgspec

from msprobe.comparison.order import causal_order
from msprobe.comparison.results import CallPair, Cause, Row, Table, Verdict
from msprobe.dump.frames import user_frame
from msprobe.dump.model import BareValue, Constant, Content, Malformed, Phase, Tensor, Value

_BATCH = 500  # calls
_MAX_CONSTANT = 200  # characters
_WEIGHTS = ("parameter:", "buffer:")  # how their sources begin
_Key = TypeVar("_Key", bound=Hashable)


class Numbering(dict[_Key, int]):
    """Numbers each key when it is first asked for, so `list(numbering)` turns the numbers back into keys."""

    def __missing__(self, key: _Key) -> int:
        return self.setdefault(key, len(self))

    def of(self, keys: Iterable[_Key]) -> list[int]:
        return list(map(self.__getitem__, keys))


def packed_size(table: Table) -> int:
    """Count what a table adds to the page: its rows, the bench's rows without a partner, and calls without rows."""
    empty = sum(not pair.rows for pair in table.calls) + sum(not call.values for call in table.bench_only_calls)
    return table.summary.rows.total() + table.bench_only_rows + empty


def pack_rows(table: Table, with_statistics: bool = False) -> str:
    """Return one deflated stream as Base64: the columns and numbers of each batch, then the texts they refer to."""
    packer, deflater = _Packer(with_statistics), zlib.compressobj(level=1)
    calls = causal_order(table.calls)
    packed = bytearray()
    for start in range(0, len(calls), _BATCH):
        packed += deflater.compress(packer.pack_batch(calls[start : start + _BATCH]))
    packed += deflater.compress(packer.pack_glossary(table)) + deflater.flush()
    return base64.b64encode(packed).decode("ascii")


def describe_content(content: Content) -> str:
    if isinstance(content, Tensor):
        return _describe_tensor(content.dtype, content.shape)
    if isinstance(content, Constant):
        text = str(content.value)
        return text if len(text) <= _MAX_CONSTANT else f"{text[:_MAX_CONSTANT]}..."
    return "malformed" if isinstance(content, Malformed) else "None"


def describe_statistics(value: Value | None) -> str | None:
    """Return a tensor's max, min, mean and norm with commas between them. One that was not recorded is empty."""
    if value is None or type(tensor := value.content) is not Tensor:
        return None
    statistics = tensor.max, tensor.min, tensor.mean, tensor.norm
    return ",".join(["" if statistic is None else f"{statistic:.6g}" for statistic in statistics])


class _Packer:
    def __init__(self, with_statistics: bool) -> None:
        self._with_statistics = with_statistics
        self._row_count = 0
        self._results: dict[int, int] = {}  # the numbers of the rows that hold results, by the `id` of the value
        self._words: Numbering[str | None] = Numbering()
        self._stacks: Numbering[tuple[str, ...]] = Numbering()
        self._contents: Numbering[Any] = Numbering()  # a tensor by its dtype and shape alone
        self._causes: dict[int, Cause] = {}

    def pack_batch(self, pairs: list[CallPair]) -> bytes:
        calls = [pair.target for pair in pairs]
        rows = [row for pair in pairs for row in pair.rows]
        words = self._words.of
        self._causes.update((row.cause.number, row.cause) for row in rows if row.cause)
        columns: dict[str, Any] = {
            "calls": {
                "name": [call.name for call in calls],
                # 0 for the same name as the target's, and null for no partner
                "benchName": [p.bench and (p.bench.name if p.bench.name != p.target.name else 0) for p in pairs],
                "benchParent": words([pair.bench.parent if pair.bench else None for pair in pairs]),
                "number": [call.number for call in calls],
                "size": [len(pair.rows) for pair in pairs],
                "operator": words([call.operator for call in calls]),
                "phase": words([call.phase._value_ for call in calls]),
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
                "makers": self._link_makers(rows),
            },
            "remarks": {
                index: words([_remark(row.target), _remark(row.bench)])
                for index, row in enumerate(rows)
                if type(row.target) is not Value or (row.bench and type(row.bench) is not Value)
            },
            "benchOnly": {
                index: self._lone_values(pair.bench_only) for index, pair in enumerate(pairs) if pair.bench_only
            },
            "introduced": [index for index, row in enumerate(rows) if row.cause and row.cause.row is row],
        }
        if self._with_statistics:
            columns["rows"]["targetStatistics"] = words([describe_statistics(row.target) for row in rows])
            columns["rows"]["benchStatistics"] = words([describe_statistics(row.bench) for row in rows])
        # A NaN in the target leaves the error of the finite elements small, and would sit inside the band.
        errors = [
            math.nan if (seen := row.deviation) is None else math.inf if seen.nonfinite_mismatches else seen.relative_l2
            for row in rows
        ]
        limits = [math.nan if row.allowed is None else row.allowed for row in rows]
        return _json_frame(columns) + struct.pack(f"<{2 * len(rows)}d", *errors, *limits)

    def pack_glossary(self, table: Table) -> bytes:
        return _json_frame(
            {
                "benchOnlyCalls": self._bench_only_calls(table),  # first, since it adds to the numberings
                "words": list(self._words),
                # The findings are numbered after the last table, so the page finds a cause's number by these.
                "faults": {
                    number: (cause.call.name, cause.kind)
                    for number, cause in self._causes.items()
                    if cause.verdict is Verdict.ERROR
                },
                "sources": [str(user_frame(stack) or "") for stack in self._stacks],
                "areTensors": [type(key) is tuple for key in self._contents],
                "contents": [
                    _describe_tensor(*key) if type(key) is tuple else None if key == "" else describe_content(key)
                    for key in self._contents
                ],
            }
        )

    def _link_makers(self, rows: list[Row]) -> list[int | list[int] | str]:
        """Return for each row how many rows back its makers lie, or else its name as a weight, or 0.

        Distances repeat from layer to layer, and so they compress.
        """
        results, links = self._results, list[int | list[int] | str]()
        for at, row in enumerate(rows, self._row_count):
            value, makers = row.target, row.makers
            if len(makers) == 1:
                links.append(at - results.get(id(makers[0]), at))
            elif makers:
                links.append([at - results.get(id(maker), at) for maker in makers])
            else:
                links.append(value.source if value.source and value.source.startswith(_WEIGHTS) else 0)
            if value.is_output:
                results[id(value)] = at
        self._row_count += len(rows)
        return links

    def _bench_only_calls(self, table: Table) -> list[Any]:
        """List the calls that only the bench makes, each with the last call before it that has a partner."""
        alone = set(map(id, table.bench_only_calls))
        listed, before = [], None
        for call in table.bench_calls if alone else ():
            if id(call) in alone:
                own = call.name, call.operator, call.number, call.phase.value, call.is_module
                listed.append([*own, self._words[call.parent], before, self._lone_values(call.values)])
            elif call.phase is not Phase.PARAMETER_GRADIENTS:  # those are recorded out of order
                before = call.name
        return listed

    def _lone_values(self, values: list[Value]) -> list[tuple[int, ...]]:
        """Describe values of the bench that have no row: the content, the slot, the statistics and the remark."""
        contents = self._number_contents([value.content for value in values])
        texts = ((v.slot, describe_statistics(v) if self._with_statistics else None, _remark(v)) for v in values)
        return [(content, *self._words.of(text)) for content, text in zip(contents, texts, strict=True)]

    def _number_contents(self, contents: list[Any]) -> list[int]:
        return self._contents.of([content[:2] if type(content) is Tensor else content for content in contents])


def _remark(value: Value | None) -> str | None:
    return value.remark if isinstance(value, BareValue) else None


def _describe_tensor(dtype: str, shape: tuple[int, ...]) -> str:
    return f"{dtype.removeprefix('torch.')} {list(shape)}"


def _json_frame(content: object) -> bytes:
    try:
        text = msgspec.json.encode(content)
    except UnicodeEncodeError:  # a name with bytes that are not UTF-8, which only the standard library escapes
        text = json.dumps(content, separators=(",", ":")).encode("ascii")
    return struct.pack("<I", len(text)) + text
