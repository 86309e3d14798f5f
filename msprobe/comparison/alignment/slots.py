"""Pairing the values of two calls that do one thing through different signatures."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import product

from msprobe.comparison.alignment.similarity import ALIKE, statistics_gap
from msprobe.comparison.results import CallPair
from msprobe.config.mappings import ApiRule, Matching
from msprobe.dump.model import Call, Phase, Tensor, Value

Slots = dict[str, str | None]  # the bench's slot for one of the target, or None for no partner

_MINDSPORE_PARAMETERS = {"gamma": "weight", "beta": "bias", "embedding_table": "weight", "w": "weight"}
_MAIN_SLOTS = ("input.0", "output.0")
_MOVE_COST = 0.01  # more than rounding, so that only clear evidence pairs a tensor with another position
_MAX_CANDIDATES = 8  # more tensors of one shape are a list, whose order holds


def slots_by_rule(target: Call, bench: Call, rule: ApiRule) -> Slots:
    """Pair values as an API mapping says. In a section that the rule lists, only the listed values pair."""
    slots: Slots = {}
    for value in target.values:
        if target.phase is Phase.PARAMETER_GRADIENTS:
            prefix, place, indices = "", value.slot, rule.slots.get("parameters_grad")
        else:
            word, _, place = value.slot.partition(".")
            # A backward call takes the gradients of its forward's outputs. What it gives is not numbered as those were.
            section = word if target.phase is Phase.FORWARD else "output" if word == "input" else ""
            prefix, indices = f"{word}.", rule.slots.get(section)
        if indices:
            slots[value.slot] = _mapped_slot(prefix, place, indices)
    return slots_by_content(target, bench, slots)


def describe_absent_slots(pairs: list[CallPair], matching: Matching) -> Iterator[str]:
    """Yield a sentence for each API mapping that lists an argument or a result which no call has."""
    for operator, rule in matching.apis.items():
        forwards = [p for p in pairs if p.target.operator == operator and p.target.phase is Phase.FORWARD and p.bench]
        paired = {f"{row.target.slot}." for pair in forwards for row in pair.rows if row.bench}
        listed = (f"{section}.{index}" for section in ("input", "output") for index in rule.slots.get(section, ()))
        absent = [slot for slot in listed if not any(other.startswith(f"{slot}.") for other in paired)]
        if forwards and absent:
            yield f'{matching.sources["api_mapping"]}: under "{operator}", nothing matches {", ".join(absent)}'


def slots_by_content(target: Call, bench: Call, settled: Mapping[str, str | None] | None = None) -> Slots:
    """Pair tensors by their name, or else among those of their shape by their statistics, or else in order."""
    slots: Slots = dict(settled or {})
    taken = set(slots.values())
    free = {value.slot: value for value in bench.values if value.slot not in taken}

    def take(value: Value, partner: Value) -> None:
        if value.slot not in slots and partner.slot in free:
            del free[partner.slot]
            slots[value.slot] = partner.slot

    named = {_torch_name(slot): value for slot, value in free.items() if not slot.rpartition(".")[2].isdecimal()}
    for value in target.values:
        if same_name := named.get(_torch_name(value.slot)):
            take(value, same_name)

    groups: dict[Hashable, tuple[list[Value], list[Value]]] = {}
    for side, values in enumerate(([v for v in target.values if v.slot not in slots], free.values())):
        for value in values:
            if type(value.content) is Tensor:
                groups.setdefault((value.role, value.content.shape), ([], []))[side].append(value)
    for own, others in groups.values():
        if max(len(own), len(others)) <= _MAX_CANDIDATES:
            for value, partner in sorted(product(own, others), key=lambda pair: _distance(*pair)):
                if _distance(value, partner) < (ALIKE if value.slot == partner.slot else 3 * _MOVE_COST):
                    take(value, partner)
        own, others = [v for v in own if v.slot not in slots], [v for v in others if v.slot in free]
        if len(own) == len(others):
            for value, partner in zip(own, others, strict=True):
                take(value, partner)

    for value in target.values:
        # Another shape is a fault in the main operand or result. Elsewhere it is another argument altogether.
        is_main = target.phase is Phase.FORWARD and value.slot in _MAIN_SLOTS
        if (neighbour := free.get(value.slot)) and (is_main or shapes_fit(value, neighbour)):
            take(value, neighbour)
        slots.setdefault(value.slot, None)
    return slots


def _mapped_slot(prefix: str, place: str, indices: Mapping[str, str]) -> str | None:
    index = next((index for index in indices if f"{place}.".startswith(f"{index}.")), None)
    return None if index is None else prefix + indices[index] + place.removeprefix(index)


def _torch_name(slot: str) -> str:
    head, dot, name = slot.rpartition(".")
    return slot if head.startswith(("input", "output")) else head + dot + _MINDSPORE_PARAMETERS.get(name, name)


def _distance(target: Value, bench: Value) -> float:
    assert type(target.content) is type(bench.content) is Tensor
    return statistics_gap(target.content, bench.content) + (_MOVE_COST if target.slot != bench.slot else 0)


def shapes_fit(target: Value, bench: Value) -> bool:
    """Say whether two values have one shape, or are not both tensors."""
    t, b = target.content, bench.content
    return type(t) is not Tensor or type(b) is not Tensor or t.shape == b.shape
