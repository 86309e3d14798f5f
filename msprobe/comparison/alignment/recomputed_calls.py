"""Forward calls that activation checkpointing runs a second time, during the backward pass."""

from collections.abc import Hashable, Iterator
from itertools import groupby

from msprobe.comparison.alignment.likeness import Profile, inputs_gap, outputs_gap, profile
from msprobe.dump.model import Call, Phase, Role
from msprobe.dump.names import parse_call_name

_SAME = 0.03  # a device need not repeat itself bit for bit
_LOOKAHEAD = 4


def link_marked_calls(calls: list[Call]) -> None:
    """Set the `first_run` of each call that the recorder marked as recomputed, whatever its results are."""
    if not any(call.recomputed for call in calls):
        return
    first_runs = _FirstRuns()
    for call in calls:
        if call.phase is Phase.FORWARD and call.recomputed:
            call.first_run = first_runs.take(call)
        elif call.phase is Phase.FORWARD:
            first_runs.add(call)


def link_unmarked_calls(calls: list[Call]) -> None:
    """Set `first_run` in a dump without marks, as the original's 1.x and 26.x write, by the values that repeat."""
    runs = [list(run) for is_forward, run in groupby(calls, lambda call: call.phase is Phase.FORWARD) if is_forward]
    if not any(call.phase is Phase.BACKWARD for call in calls) or len(runs) < 2:
        return
    originals: list[Profile] = []
    by_inputs: dict[Hashable, int] = {}
    for run in runs:
        profiles = [profile(call, call.operator, None) for call in run]
        twins = dict(_twins(profiles, originals, by_inputs))
        # The next micro-batch repeats a few calls too, such as those that build its mask.
        is_recomputation = len(twins) >= 0.8 * len(run)
        for each in profiles:
            if each.call.name in twins and is_recomputation:
                each.call.first_run = twins[each.call.name].name
            else:
                by_inputs[_exact_inputs(each)] = len(originals)
                originals.append(each)


class _FirstRuns:
    """The forward calls so far. A recomputation starts from the tensors that one of them had, and follows it."""

    def __init__(self) -> None:
        self._calls: list[Profile] = []
        self._by_key: dict[Hashable, list[int]] = {}
        self._taken: set[int] = set()
        self._following = range(-1, -1)

    def add(self, call: Call) -> None:
        first = profile(call, call.operator, None)
        for key in (_exact_inputs(first), _sources(call), _place(first)):
            if key is not None:
                self._by_key.setdefault(key, []).append(len(self._calls))
        self._calls.append(first)
        self._following = range(-1, -1)

    def take(self, call: Call) -> str | None:
        """Return the name of the call that this one repeats."""
        again = profile(call, call.operator, None)
        index = next((index for index in self._candidates(again) if self._fits(again, index)), None)
        if index is None:
            return None
        self._taken.add(index)
        self._following = range(index + 1, min(index + 1 + _LOOKAHEAD, len(self._calls)))
        return self._calls[index].call.name

    def _candidates(self, again: Profile) -> Iterator[int]:
        inputs = _exact_inputs(again)
        yield from (index for index in self._following if _exact_inputs(self._calls[index]) == inputs)
        yield from self._latest(_sources(again.call))
        if again.inputs:
            yield from self._latest(inputs)
        yield from self._following
        yield from self._latest(inputs)
        yield from self._latest(_place(again))

    def _latest(self, key: Hashable) -> list[int]:
        """Backward goes from the last layer to the first. Nested checkpoints repeat a call more than once."""
        indices = self._by_key.get(key, [])
        while len(indices) > 1 and indices[-1] in self._taken:
            indices.pop()
        return indices[-1:]

    def _fits(self, again: Profile, index: int) -> bool:
        first = self._calls[index]
        if again.operator != first.operator or (again.shapes != first.shapes and index != self._following.start):
            return False
        if again.inputs and _exact_inputs(again) == _exact_inputs(first):
            return True
        # What encloses a checkpoint does not run again.
        return again.call.parent is None or _enclosing(again.call) == _enclosing(first.call)


def _sources(call: Call) -> Hashable:
    sources = tuple(value.source for value in call.values if value.role is Role.INPUT and value.source)
    return ("sources", call.operator, sources) if sources else None


def _place(call: Profile) -> Hashable:
    is_placed = call.call.is_module or call.call.parent
    return ("place", call.operator, _enclosing(call.call), call.shapes) if is_placed else None


def _enclosing(call: Call) -> str | None:
    return parse_call_name(call.parent)[0] if call.parent and not call.is_module else None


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
