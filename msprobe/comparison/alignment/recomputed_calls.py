"""Forward calls that activation checkpointing runs a second time, during the backward pass."""

from collections.abc import Hashable, Iterator
from itertools import groupby

from msprobe.comparison.alignment.similarity import CallFeatures, extract_features, largest_gap
from msprobe.dump.model import Call, Phase, Role
from msprobe.dump.names import parse_call_name

_MAX_REPEAT_GAP = 0.03  # a device need not repeat itself bit for bit
_LOOKAHEAD = 4


def link_marked_calls(calls: list[Call]) -> None:
    """Set the `first_run` of each call that the recorder marked as recomputed, whatever its results are."""
    if not any(call.recomputed for call in calls):
        return
    first_runs = _FirstRuns()
    for call in calls:
        if call.phase is Phase.FORWARD and call.recomputed:
            call.first_run = first_runs.find_first_run(call)
        elif call.phase is Phase.FORWARD:
            first_runs.add(call)


def link_unmarked_calls(calls: list[Call]) -> None:
    """Set `first_run` by the values that repeat, in a dump without marks, as mindstudio-probe 1.x and 26.x write."""
    runs = [list(run) for is_forward, run in groupby(calls, lambda call: call.phase is Phase.FORWARD) if is_forward]
    if not any(call.phase is Phase.BACKWARD for call in calls) or len(runs) < 2:
        return
    first_runs: list[CallFeatures] = []
    by_inputs: dict[Hashable, int] = {}
    for run in runs:
        features = [extract_features(call, call.operator, None) for call in run]
        repeats = dict(_find_repeats(features, first_runs, by_inputs))
        # The next micro-batch repeats a few calls too, such as those that build its mask.
        is_recomputation = len(repeats) >= 0.8 * len(run)
        for each in features:
            if each.call.name in repeats and is_recomputation:
                each.call.first_run = repeats[each.call.name].name
            else:
                by_inputs[_inputs_key(each)] = len(first_runs)
                first_runs.append(each)


class _FirstRuns:
    """The forward calls so far. A recomputation starts from the tensors that one of them had, and follows it."""

    def __init__(self) -> None:
        self._calls: list[CallFeatures] = []
        self._by_key: dict[Hashable, list[int]] = {}
        self._taken: set[int] = set()
        self._following = range(-1, -1)

    def add(self, call: Call) -> None:
        first = extract_features(call, call.operator, None)
        for key in (_inputs_key(first), _sources_key(call), _place_key(first)):
            if key is not None:
                self._by_key.setdefault(key, []).append(len(self._calls))
        self._calls.append(first)
        self._following = range(-1, -1)

    def find_first_run(self, call: Call) -> str | None:
        """Return the name of the call that this one repeats."""
        again = extract_features(call, call.operator, None)
        index = next((index for index in self._candidates(again) if self._fits(again, index)), None)
        if index is None:
            return None
        self._taken.add(index)
        self._following = range(index + 1, min(index + 1 + _LOOKAHEAD, len(self._calls)))
        return self._calls[index].call.name

    def _candidates(self, again: CallFeatures) -> Iterator[int]:
        inputs = _inputs_key(again)
        yield from (index for index in self._following if _inputs_key(self._calls[index]) == inputs)
        yield from self._latest(_sources_key(again.call))
        if again.inputs:
            yield from self._latest(inputs)
        yield from self._following
        yield from self._latest(inputs)
        yield from self._latest(_place_key(again))

    def _latest(self, key: Hashable) -> list[int]:
        """Return the last first run with this key, and prefer one that no recomputation has taken yet.

        Backward goes from the last layer to the first. Nested checkpoints repeat a call more than once.
        """
        indices = self._by_key.get(key, [])
        while len(indices) > 1 and indices[-1] in self._taken:
            indices.pop()
        return indices[-1:]

    def _fits(self, again: CallFeatures, index: int) -> bool:
        first = self._calls[index]
        if again.operator != first.operator or (again.shapes != first.shapes and index != self._following.start):
            return False
        if again.inputs and _inputs_key(again) == _inputs_key(first):
            return True
        # What encloses a checkpoint does not run again.
        return again.call.parent is None or _enclosing_module(again.call) == _enclosing_module(first.call)


def _sources_key(call: Call) -> Hashable:
    sources = tuple(value.source for value in call.values if value.role is Role.INPUT and value.source)
    return ("sources", call.operator, sources) if sources else None


def _place_key(call: CallFeatures) -> Hashable:
    is_placed = call.call.is_module or call.call.parent
    return ("place", call.operator, _enclosing_module(call.call), call.shapes) if is_placed else None


def _enclosing_module(call: Call) -> str | None:
    return parse_call_name(call.parent)[0] if call.parent and not call.is_module else None


def _find_repeats(
    run: list[CallFeatures], first_runs: list[CallFeatures], by_inputs: dict[Hashable, int]
) -> Iterator[tuple[str, Call]]:
    """Yield the name of each call of `run` that repeats an earlier call, with that call.

    A recomputation starts from the very tensors that were saved, and then follows the first run.
    """
    following = len(first_runs)
    for call in run:
        candidates = [
            *range(following, min(following + _LOOKAHEAD, len(first_runs))),
            by_inputs.get(_inputs_key(call)),
        ]
        for index in candidates:
            if index is None or first_runs[index].operator != call.operator:
                continue
            if largest_gap(call, first_runs[index]) < _MAX_REPEAT_GAP:
                following = index + 1
                yield call.call.name, first_runs[index].call
                break


def _inputs_key(call: CallFeatures) -> Hashable:
    return call.operator, tuple(tensor[:6] for tensor in call.inputs)
