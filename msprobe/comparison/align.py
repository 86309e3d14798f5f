"""Pairing the target's calls with the bench's."""

from dataclasses import dataclass, field

from msprobe.comparison.results import CallPair, Row
from msprobe.dump.model import Call, Dump


@dataclass(slots=True)
class Alignment:
    pairs: list[CallPair]  # one for each call of the target, in its order
    notes: list[str] = field(default_factory=list)


def align(target: Dump, bench: Dump) -> Alignment:
    by_name = {call.name: call for call in bench.calls}
    return Alignment([pair_values(call, by_name.get(call.name)) for call in target.calls])


def pair_values(target: Call, bench: Call | None) -> CallPair:
    """By their place in the call, since a value's name depends on whether it has a file."""
    if bench and len(target.values) == len(bench.values):
        rows = [Row(t, b) for t, b in zip(target.values, bench.values, strict=True) if t.slot == b.slot]
        if len(rows) == len(bench.values):
            return CallPair(target, bench, rows, [])
    unused = {value.slot: value for value in bench.values} if bench else {}
    rows = [Row(value, unused.pop(value.slot, None)) for value in target.values]
    return CallPair(target, bench, rows, list(unused.values()))
