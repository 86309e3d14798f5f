"""Pairing the values of two calls."""

from collections.abc import Mapping

from msprobe.comparison.alignment.similarity import ALIKE, statistics_gap
from msprobe.comparison.results import CallPair, Row
from msprobe.dump.model import Call, Content, Tensor, Value
from msprobe.operators.table import common_name

_COMMUTATIVE = ("add", "mul", "maximum", "minimum")


def pair_values(target: Call, bench: Call | None, slots: Mapping[str, str | None] | None = None) -> CallPair:
    """Pair values by their place in the call, since a value's name depends on whether it has a file.

    `slots` gives the bench's slot for those of the target that differ, or None for one that has no partner.
    """
    if bench is None:
        return CallPair(target, None, [Row(value, None) for value in target.values], [])
    if not slots and len(target.values) == len(bench.values):
        rows = [Row(t, b) for t, b in zip(target.values, bench.values, strict=True) if t.slot == b.slot]
        if len(rows) == len(bench.values):
            return CallPair(target, bench, rows, [])
    slots = slots or {}
    unused: dict[str | None, Value] = {value.slot: value for value in bench.values}
    rows = [Row(value, unused.pop(slots.get(value.slot, value.slot), None)) for value in target.values]
    for row in rows:
        if row.bench is None and row.target.slot not in slots and (partner := _find_renamed(row.target, unused)):
            row.bench = unused.pop(partner.slot)
    return CallPair(target, bench, rows, list(unused.values()))


def has_swapped_operands(target: Call, bench: Call) -> bool:
    """Say whether one side computes `weight * x`, and the other `x * weight`."""
    if len(target.values) != 3 or len(bench.values) != 3 or common_name(target.operator) not in _COMMUTATIVE:
        return False
    (t0, t1, _), (b0, b1, _) = ([value.content for value in call.values] for call in (target, bench))
    if type(t0) is type(b0) is Tensor and t0.shape == b0.shape and _are_close(t0.max, b0.max):
        return False
    straight, crossed = max(_distance(t0, b0), _distance(t1, b1)), max(_distance(t0, b1), _distance(t1, b0))
    return crossed < min(ALIKE, straight / 10) or (straight == 1 > crossed and _shape(t0) != _shape(b0))


def _find_renamed(value: Value, unused: Mapping[str | None, Value]) -> Value | None:
    """Find the same tensor under another name: passed by keyword, or a parameter called `gamma` and not `weight`."""
    if type(value.content) is not Tensor:
        return None
    candidates = [
        other for other in unused.values() if other.role is value.role and _shape(other.content) == value.content.shape
    ]
    closest = min(candidates[:64], key=lambda other: _distance(value.content, other.content), default=None)
    return closest if closest and _distance(value.content, closest.content) < ALIKE else None


def _are_close(target: float | None, bench: float | None) -> bool:
    return target is not None and bench is not None and abs(target - bench) <= 1e-4 * abs(bench) != 0


def _distance(target: Content, bench: Content) -> float:
    return statistics_gap(target, bench) if type(target) is Tensor and type(bench) is Tensor else float(target != bench)


def _shape(content: Content) -> tuple[int, ...] | None:
    return content.shape if type(content) is Tensor else None
