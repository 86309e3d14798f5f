"""Choosing the calls and tensors that the two models have in common, at which one is given the other's values."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from msprobe.core.errors import UserError
from msprobe.pytorch.two_models.casts import epsilon_of
from msprobe.pytorch.two_models.free_run import LOSS, WRITTEN, Form, FreeRun
from msprobe.pytorch.two_models.side import ROOT, CallKey, Side


class SlotPair(NamedTuple):
    """One tensor of a call, on both sides."""

    target: str
    bench: str
    dtype: torch.dtype  # the coarser of the two
    has_gradient: bool
    same_as: str | None  # an earlier slot of the target, if both sides have one tensor in the two slots


class PlannedCall(NamedTuple):
    inputs: list[SlotPair]
    results: list[SlotPair]


Plan = dict[CallKey, PlannedCall]  # in the order in which the target began the calls


def pair_names(target: Side, bench: Side, names: Mapping[str, str]) -> None:
    """Give the modules that belong together one path. `names` has the bench's names for some of the target's."""
    for side, listed in ((target, names.keys()), (bench, names.values())):
        if unknown := [name for name in listed if name not in side.modules]:
            raise UserError(
                f"msprobe_names lists {unknown}, and the {side.label} has no such module",
                remedy="map names from the target's named_modules() to those of the bench",
            )
    if not names:  # one model may be the other inside a wrapper, such as one that turns autocast on
        candidates = [("", ""), *((own, "") for own in _wrappings(target)), *(("", own) for own in _wrappings(bench))]
        inner = bench.modules.keys() - {""}
        best = max(candidates, key=lambda pair: len(inner & {_renamed(n, dict([pair])) for n in target.modules if n}))
        names = dict([best])
    taken = set(names.values()) - {""}
    target.rename(lambda name: _renamed(name, names) if name not in taken or _renamed(name, names) != name else None)


def plan_calls(target: FreeRun, bench: FreeRun) -> Plan:
    """Pair the calls that both sides make equally often, from the same module and on inputs of the same shape.

    Any other call counts as part of the code of the module around it.
    """
    counts = [Counter(key.path for key in run.calls) for run in (target, bench)]
    # While the models' outputs have one shape, another shape inside is another way to the same end.
    shapes_agree = _first_shapes_agree(target.calls[ROOT].results, bench.calls[ROOT].results)
    plan: Plan = {}
    for key, own in target.calls.items():
        other = bench.calls.get(key)
        if other is None or counts[0][key.path] != counts[1][key.path]:
            continue
        inputs, results = _pair_slots(own.inputs, other.inputs, False), _pair_slots(own.results, other.results, True)
        if key == ROOT or not shapes_agree:
            results += _pair_other_shapes(own.results, other.results, results)
        has_main_input = not (own.inputs or other.inputs) or any(
            pair.target == next(iter(own.inputs)) or pair.bench == next(iter(other.inputs)) for pair in inputs
        )
        is_nested_alike = enclosing(target, own.parent, plan) == enclosing(bench, other.parent, plan)
        if key == ROOT or (has_main_input and results and is_nested_alike):
            plan[key] = PlannedCall(inputs, results)
    return plan


def enclosing(run: FreeRun, key: CallKey | None, plan: Plan) -> CallKey:
    """Return this call if it is planned, or else the nearest planned call around it."""
    while key is not None and key not in plan:
        key = run.calls[key].parent
    return key or ROOT


def backward_roots(plan: Plan) -> list[SlotPair]:
    """Return the outputs from which backward starts: the loss if the model returns one, or else all that can."""
    outputs = [pair for pair in plan[ROOT].results if pair.has_gradient and not pair.target.startswith(WRITTEN)]
    return [pair for pair in outputs if LOSS in (pair.target, pair.bench)] or outputs


def _pair_slots(target: dict[str, Form], bench: dict[str, Form], are_results: bool) -> list[SlotPair]:
    """Pair tensors of one shape by their slots, and then those that are left in their order."""
    partners = {slot: slot for slot in target if slot in bench and _fit(target[slot], bench[slot])}
    own, others = ([slot for slot in side if slot not in partners] for side in (target, bench))
    if are_results:  # a tuple against a dict, say
        for slot in own:
            kin = (other for other in others if other.startswith(WRITTEN) == slot.startswith(WRITTEN))
            if other := next((other for other in kin if _fit(target[slot], bench[other])), None):
                partners[slot] = others.pop(others.index(other))
    elif own and others and (len(own) == len(others) or (own[0], others[0]) == (next(iter(target)), next(iter(bench)))):
        # Two optional arguments of one shape need not mean the same.
        by_order = zip(own, others, strict=True) if len(own) == len(others) else [(own[0], others[0])]
        partners |= {slot: other for slot, other in by_order if _fit(target[slot], bench[other])}
    pairs = []
    for slot in (slot for slot in target if slot in partners):
        first, twin = target[slot].first_slot, bench[partners[slot]]
        is_repeated = first != slot and partners.get(first) == twin.first_slot
        pairs.append(
            _slot_pair(slot, partners[slot], target[slot], twin)._replace(same_as=first if is_repeated else None)
        )
    return pairs


def _pair_other_shapes(target: dict[str, Form], bench: dict[str, Form], paired: list[SlotPair]) -> list[SlotPair]:
    own = [slot for slot in target if all(slot != pair.target for pair in paired)]
    others = [slot for slot in bench if all(slot != pair.bench for pair in paired)]
    partners = [(slot, slot) for slot in own if slot in others] or (
        [] if paired else list(zip(own, others, strict=False))[:1]
    )
    return [
        _slot_pair(slot, other, target[slot], bench[other])._replace(has_gradient=False) for slot, other in partners
    ]


def _slot_pair(slot: str, other: str, target: Form, bench: Form) -> SlotPair:
    dtype = max(bench.dtype, target.dtype, key=epsilon_of)
    return SlotPair(slot, other, dtype, target.requires_grad or bench.requires_grad, None)


def _fit(target: Form, bench: Form) -> bool:
    kinds = {
        (form.dtype.is_floating_point, form.dtype.is_complex, form.dtype is torch.bool) for form in (target, bench)
    }
    return target.shape == bench.shape and len(kinds) == 1


def _first_shapes_agree(target: dict[str, Form], bench: dict[str, Form]) -> bool:
    return not _pair_other_shapes(target, bench, _pair_slots(target, bench, True))


def _wrappings(side: Side) -> list[str]:
    """Return the names of the modules that may be the real model: those at most two levels down that have children."""
    return [name for name in side.modules if name and name.count(".") < 2 and side.has_children(name)][:16]


def _renamed(name: str, names: Mapping[str, str]) -> str:
    """Return a name with its longest listed beginning replaced."""
    listed = [own for own in names if not own or f"{name}.".startswith(f"{own}.")]
    if not listed:
        return name
    prefix = max(listed, key=len)
    return ".".join(filter(None, (names[prefix], name.removeprefix(prefix).lstrip("."))))
