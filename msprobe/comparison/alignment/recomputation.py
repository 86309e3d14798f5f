"""Forward calls that activation checkpointing runs a second time, during the backward pass."""

from collections.abc import Hashable, Iterator
from itertools import groupby

from msprobe.comparison.alignment.likeness import Profile, inputs_gap, outputs_gap, profile
from msprobe.dump.model import Call, Phase

_SAME = 0.03  # a device need not repeat itself bit for bit
_LOOKAHEAD = 4


def find_recomputed(calls: list[Call]) -> dict[str, Call]:
    """By name, the call that each one repeats. Only 8.x marks them, so they are recognised by their values."""
    runs = [list(run) for is_forward, run in groupby(calls, lambda call: call.phase is Phase.FORWARD) if is_forward]
    if not any(call.phase is Phase.BACKWARD for call in calls) or len(runs) < 2:
        return {}
    originals: list[Profile] = []
    by_inputs: dict[Hashable, int] = {}
    repeats: dict[str, Call] = {}
    for run in runs:
        profiles = [profile(call, call.operator, None) for call in run]
        twins = dict(_twins(profiles, originals, by_inputs))
        # The next micro-batch repeats a few calls too, such as those that build its mask.
        is_recomputation = len(twins) >= 0.8 * len(run)
        for each in profiles:
            if each.call.name in twins and (is_recomputation or each.call.recomputed):
                repeats[each.call.name] = twins[each.call.name]
            else:
                by_inputs[_exact_inputs(each)] = len(originals)
                originals.append(each)
    return repeats


def _twins(run: list[Profile], originals: list[Profile], by_inputs: dict[Hashable, int]) -> Iterator[tuple[str, Call]]:
    """A recomputation starts from saved tensors, which are the very same, and then follows the first run."""
    following = len(originals)
    for call in run:
        candidates = [
            *range(following, min(following + _LOOKAHEAD, len(originals))),
            by_inputs.get(_exact_inputs(call)),
        ]
        for index in candidates:
            if index is not None and _repeats(call, originals[index]):
                following = index + 1
                yield call.call.name, originals[index].call
                break


def _repeats(call: Profile, original: Profile) -> bool:
    return call.operator == original.operator and max(inputs_gap(call, original), outputs_gap(call, original)) < _SAME


def _exact_inputs(call: Profile) -> Hashable:
    return call.operator, tuple(tensor[:6] for tensor in call.inputs)
