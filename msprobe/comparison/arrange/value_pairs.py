"""Which tensors of two modules' calls are the same one, also where the modules come from two implementations."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from msprobe.comparison.arrange.rank_runs import ROOT, ModuleCall, Part, Record
from msprobe.comparison.arrange.shards.layout import Held, Sections
from msprobe.dump.model import Role

Calls = list[list[ModuleCall]]  # of one side: for each of the modules that are fused, its calls on all ranks and passes


class Quantity(Enum):
    WEIGHT = auto()  # a parameter or a buffer
    ACTIVATION = auto()  # or its gradient: it has rows for tokens
    TOTAL = auto()  # one number for a whole batch, such as a loss
    GRADIENT = auto()  # of a parameter


class ValuePair(NamedTuple):
    quantity: Quantity
    target: Sections
    bench: Sections
    adds_sections: bool = False  # or else they lie side by side

    @property
    def first(self) -> Held:
        return self.target[0][0]


def pair_parameters(target: Calls, bench: Calls) -> tuple[list[ValuePair], list[str]]:
    """Pair the weights of forward calls, or the gradients of parameters. Also name the parameters of one side only."""
    record = target[0][0].record
    quantity, role = (Quantity.WEIGHT, Role.PARAMETER) if record is Record.FORWARD else (Quantity.GRADIENT, Role.OUTPUT)
    names = [_names(calls, role) for calls in (target, bench)]
    pairs = [ValuePair(quantity, _gather(target, name), _gather(bench, name)) for name in names[0] if name in names[1]]
    if record is Record.FORWARD:
        pairs = [pair._replace(target=_once(pair.target), bench=_once(pair.bench)) for pair in pairs]
    lone = [name for name in names[0].keys() ^ names[1].keys() if not name.startswith("buffers.")]
    return [pair for pair in pairs if all(pair.target + pair.bench)], sorted(lone)


def pair_activations(target: Calls, bench: Calls, is_leaf: bool, inputs_differ: bool) -> Iterator[ValuePair]:
    """Pair the inputs and results of forward calls, or their gradients.

    `inputs_differ` says that one side's module does more to its input, as a projection with a fused norm does.
    """
    forwards = [calls[0][0].forward or calls[0][0] for calls in (target, bench)]
    counts = [[len(_floats(call, role)) for role in (Role.INPUT, Role.OUTPUT)] for call in forwards]
    is_alike = counts[0] == counts[1] or (forwards[0].path == ROOT) or _has_same_arguments(*forwards)
    is_backward = target[0][0].record is Record.BACKWARD
    given, returned = (Role.OUTPUT, Role.INPUT) if is_backward else (Role.INPUT, Role.OUTPUT)
    for role in (Role.INPUT, Role.OUTPUT):
        own, other = (_floats(calls[0][0], role, calls[0]) for calls in (target, bench))
        if role is given and (inputs_differ or forwards[0].path == ROOT):
            continue
        if role is returned and not is_backward and _returns_bias(forwards[0]) != _returns_bias(forwards[1]):
            continue
        if role is given and is_leaf and not is_backward and sorted((len(own), len(other))) == [1, 2] and not is_alike:
            yield from _added_inputs(target, bench, own, other)
        elif is_alike or (is_leaf and role is returned):
            pairs = _by_name_or_order(own, other)[: None if is_alike else 1]
            is_shared = role is given and not is_backward  # fused modules all get the same input
            yield from (_pair(target, bench, *names, is_shared, role is given and is_backward) for names in pairs)
        has_total = any(_is_total(part) for call in forwards for part in call.tensors(Role.OUTPUT))
        if is_leaf and not is_backward and not has_total:  # labels are shifted and masked in many ways
            own, other = (_integers(calls[0][0], role) for calls in (target, bench))
            yield from (_pair(target, bench, *names, True, False) for names in _by_name_or_order(own, other))


def _pair(target: Calls, bench: Calls, own: Part, other: Part, is_shared: bool, adds: bool) -> ValuePair:
    kept = 1 if is_shared else None
    sections = _gather(target[:kept], own.slot), _gather(bench[:kept], other.slot)
    return ValuePair(Quantity.TOTAL if _is_total(own) and _is_total(other) else Quantity.ACTIVATION, *sections, adds)


def _added_inputs(target: Calls, bench: Calls, own: list[Part], other: list[Part]) -> Iterator[ValuePair]:
    """Pair the input of a norm with the two that a server's fused norm adds first: a result and the residual."""
    if len({part.shape for part in own}) == len({part.shape for part in other}) == 1:
        sides = ((target, own), (bench, other))
        sections = ([_gather(calls[:1], part.slot)[0] for part in parts] for calls, parts in sides)
        yield ValuePair(Quantity.ACTIVATION, next(sections), next(sections), adds_sections=True)


def _by_name_or_order(target: list[Part], bench: list[Part]) -> list[tuple[Part, Part]]:
    others = {part.name: part for part in bench}
    named = [(part, others[part.name]) for part in target if part.name in others]
    return list(zip(target, bench, strict=True)) if len(named) < len(target) == len(bench) else named


def _has_same_arguments(target: ModuleCall, bench: ModuleCall) -> bool:
    """Say whether two calls are of one implementation, although one returns or is given more, such as a cache."""
    own, other = ({part.name for part in _floats(call, Role.INPUT)} for call in (target, bench))
    results = [{part.shape for part in _floats(call, Role.OUTPUT)} for call in (target, bench)]
    returns_residual = any(len(_floats(c, Role.OUTPUT)) > len(r) for c, r in zip((target, bench), results, strict=True))
    return target.class_name == bench.class_name and (own <= other or other <= own) and not returns_residual


def _returns_bias(call: ModuleCall) -> bool:
    """Say whether a module leaves it to its caller to add the bias, as Megatron's do."""
    shapes = [part.shape for part in call.tensors(Role.OUTPUT) if not part.slot.startswith("output.buffers.")]
    return len(shapes) == 2 and len(shapes[0]) > 1 and shapes[1] == shapes[0][-1:]


def _floats(call: ModuleCall, role: Role, others: list[ModuleCall] | None = None) -> list[Part]:
    """Return the floats that may have rows for tokens or be a loss, of a call or of any of `others` like it."""
    parts: dict[str, Part] = {}
    for each in others or [call]:
        for part in each.tensors(role):
            is_returned_state = part.slot.startswith("output.buffers.")
            is_total = _is_total(part) and role is Role.OUTPUT and call.record is Record.FORWARD
            if (
                part.is_float
                and (is_total or len(part.shape) > 1)
                and not (is_returned_state or _is_of_attention(part))
            ):
                parts.setdefault(part.slot, part)
    return list(parts.values())


def _integers(call: ModuleCall, role: Role) -> list[Part]:
    parts = (part for part in call.tensors(role) if not part.slot.startswith("output.buffers."))
    return [part for part in parts if not (part.is_float or part.is_mask) and part.shape]


def _is_total(part: Part) -> bool:
    return part.is_float and part.shape in ((), (1,))


def _is_of_attention(part: Part) -> bool:
    """Say whether it is a mask or attention's weights, which have a column for each key and so follow the layout."""
    tensor = part.tensor
    are_weights = len(part.shape) == 4 and part.slot != "output.0" and part.role is Role.OUTPUT
    return part.is_mask or (are_weights and 0 <= (tensor.min or 0) <= (tensor.max or 0) <= 1)


def _names(calls: Calls, role: Role) -> dict[str, None]:
    return {part.slot: None for own in calls for call in own for part in call.tensors(role)}


def _gather(calls: Calls, slot: str) -> Sections:
    return [
        [Held(call, part) for call in _with_slot(own, slot) for part in call.parts if part.slot == slot]
        for own in calls
    ]


def _with_slot(calls: list[ModuleCall], slot: str) -> list[ModuleCall]:
    """A module that each stage calls, as it does the rotary embedding, is given each stage's own activations."""
    is_activation = any(part.slot == slot and part.is_float for part in calls[0].tensors(Role.INPUT))
    depth = min(call.within.stage.depth for call in calls)
    return [call for call in calls if call.within.stage.depth == depth] if is_activation else calls


def _once(sections: Sections) -> Sections:
    """Keep each rank's first record of a weight."""
    return [list({held.call.rank: held for held in own[::-1]}.values())[::-1] for own in sections]
