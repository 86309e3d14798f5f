"""Pairing the values of two calls, where one side calls a fused operator in place of the other side's."""

from msprobe.comparison.alignment.slots import Slots, shapes_fit
from msprobe.dump.model import Call, Phase, Role, Tensor, Value, dtype_of
from msprobe.operators.arguments import argument_of, is_mask
from msprobe.operators.table import common_name, find_operator

_SYNONYMS = {"gamma": "weight", "epsilon": "eps", "scale_value": "scale"}


def are_equivalents(target: Call, bench: Call) -> bool:
    """Say whether one call is to a fused NPU operator, and the other to a different operator that does the same."""
    target_entry, bench_entry = find_operator(target.operator), find_operator(bench.operator)
    is_fused = target_entry.name.startswith("npu_") or bench_entry.name.startswith("npu_")
    return (
        is_fused
        and target_entry.name != bench_entry.name
        and common_name(target.operator) == common_name(bench.operator)
    )


class FusedSlots:
    """Pairs values by what they mean. It must see a forward call before its backward call."""

    def __init__(self) -> None:
        self._forwards: dict[tuple[str, int], tuple[Call, Call]] = {}

    def pair(self, target: Call, bench: Call) -> Slots:
        forwards: tuple[Call | None, Call | None] = target, bench
        if target.phase is Phase.FORWARD:
            self._forwards[target.operator, target.number] = target, bench
        else:
            forwards = self._forwards.get((target.operator, target.number), (None, None))
        own, others = _common_value_names(target, forwards[0]), _common_value_names(bench, forwards[1])
        by_meaning = {meaning: value for value, meaning in zip(bench.values, others, strict=True) if meaning}
        slots: Slots = {}
        for value, meaning in zip(target.values, own, strict=True):
            partner = by_meaning.pop(meaning, None) if meaning else None
            # Another shape is a fault in the main result. Elsewhere it is another form, such as repeated heads of keys.
            is_main = value.name.endswith("forward.output.0")
            slots[value.slot] = partner.slot if partner and (is_main or shapes_fit(value, partner)) else None
        return slots


def _common_value_names(call: Call, forward: Call | None) -> list[str | None]:
    """Return a name for each value that both operators share, such as `result`, or None if it has no counterpart."""
    if call.phase is Phase.FORWARD:
        return ["result" if value.slot == "output.0" else _argument_meaning(call, value) for value in call.values]
    gradients = {f"output.{place}": name for place, name in enumerate(_differentiated_arguments(call, forward))}
    return [{"input.0": "result", **gradients}.get(value.slot) for value in call.values]


def _argument_meaning(forward: Call, value: Value) -> str | None:
    if is_mask(forward, value):
        return "mask" if type(value.content) is Tensor else None
    name = argument_of(forward, value)
    return name and _SYNONYMS.get(name, name)


def _differentiated_arguments(backward: Call, forward: Call | None) -> list[str | None]:
    """Name the arguments that a backward call's results are the gradients of."""
    order = [_SYNONYMS.get(name, name) for name in find_operator(backward.operator).arguments]
    if forward is None:
        return [name for name in order if name in ("input", "weight", "bias", "query", "key", "value")]
    names = [
        _argument_meaning(forward, value)
        for value in forward.values
        if value.role is Role.INPUT and type(value.content) is Tensor and not dtype_of(value.content).is_exact
    ]
    if backward.unlike_original:  # the recorder put it together from several nodes, in the order that was typed
        return names
    return sorted(names, key=lambda name: order.index(name) if name in order else len(order))
