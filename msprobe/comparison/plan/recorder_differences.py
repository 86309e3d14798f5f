"""Differences between two dumps that come from how they were recorded, and not from what was computed."""

from msprobe.dump.model import Call, Constant, Dump, Phase, Tensor
from msprobe.operators.arguments import argument_of
from msprobe.operators.copies import is_copy
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

_GRADIENTS_NOTE = (
    "one side was recorded by mindstudio-probe, whose gradients of calls such as linear are not those of the inputs: "
    "these are compared only where they enter the next call"
)


def reconcile_recorders(target: Dump, bench: Dump) -> list[str]:
    """If mindstudio-probe wrote just one dump, drop the values that it records differently. Return a note or none."""
    if target.is_original == bench.is_original or target.framework != bench.framework:
        return []
    own, original = (target, bench) if bench.is_original else (bench, target)
    has_dropped = _drop_unlike_gradients(own, original)
    _drop_overwritten_inputs(own, original)
    return [_GRADIENTS_NOTE] if has_dropped else []


def _drop_unlike_gradients(own: Dump, original: Dump) -> bool:
    """Drop the gradients that the two recorders take at different places, and say whether there were any.

    For a call that is several autograd nodes, as `linear` is, mindstudio-probe records the gradients of the last node
    and msprobe those of the call's inputs.
    """
    unlike = {call.name: call.unlike_original for call in own.calls if call.unlike_original}
    # The two runs may number their calls differently, so a call whose name is new goes by its operator.
    by_operator = {call.operator: call.unlike_original for call in own.calls if call.unlike_original}
    names = {call.name for call in own.calls}
    is_renumbered = any(call.name not in names for call in original.calls if call.operator in by_operator)
    misplaced = _misplaced_gradients(original)
    original.calls = [call for call in original.calls if not (call.name in misplaced and _may_do_nothing(call))]
    has_dropped = False
    for call in (*own.calls, *original.calls):
        sections = by_operator.get(call.operator) if is_renumbered else unlike.get(call.name)
        if call.name in misplaced and not _may_do_nothing(call):
            sections = (*(sections or ()), "output")
        if sections and call.phase is Phase.BACKWARD:
            call.values = [value for value in call.values if value.slot.partition(".")[0] not in sections]
            has_dropped = True
    return has_dropped


def _drop_overwritten_inputs(own: Dump, original: Dump) -> None:
    """Drop the input of each module that works in place, which mindstudio-probe 8.x reads too late."""
    late = {c.name: c for c in original.calls if c.is_module and c.phase is Phase.FORWARD and _returns_its_input(c)}
    for call in own.calls:
        if call.name in late and not _returns_its_input(call):
            for side in (call, late[call.name]):
                side.values = [value for value in side.values if value.slot != "input.0"]


def _misplaced_gradients(original: Dump) -> set[str]:
    """Name the backward records for which mindstudio-probe hooked another node than the call's own.

    A cast or a dropout that changes nothing has no node. Under that tool's module hooks, a call that works in place
    changes a view, and its record shows the arriving gradient twice.
    """
    forwards = {(call.operator, call.number): call for call in original.calls if call.phase is Phase.FORWARD}
    names = set()
    for call in original.calls:
        forward = forwards.get((call.operator, call.number))
        if call.phase is not Phase.BACKWARD or forward is None or call.is_module:
            continue
        if _may_do_nothing(call):
            is_misplaced = _returns_its_input(forward)
        else:
            is_misplaced = original.level == "mix" and _works_in_place(forward) and _returns_its_input(call)
        if is_misplaced:
            names.add(call.name)
    return names


def _may_do_nothing(call: Call) -> bool:
    return is_copy(call.operator) or family_of(call.operator) is Family.RANDOM


def _returns_its_input(call: Call) -> bool:
    contents = {value.slot: value.content for value in call.values}
    return type(contents.get("input.0")) is Tensor and contents["input.0"] == contents.get("output.0")


def _works_in_place(forward: Call) -> bool:
    flags = (value.content for value in forward.values if argument_of(forward, value) == "inplace")
    is_named_so = forward.operator.endswith("_") and not forward.operator.endswith("__")
    return is_named_so or any(type(flag) is Constant and flag.value is True for flag in flags)
