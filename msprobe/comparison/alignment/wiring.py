"""Checking pairs against the recorded edges: two calls of one operator may play different parts."""

import math
from collections.abc import Iterator

from msprobe.comparison.alignment.likeness import Profile
from msprobe.comparison.alignment.sequences import Match
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.dump.model import Call, Constant, Role, Tensor, Value, dtype_of
from msprobe.operators.copies import is_copy
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, find_operator

_SAME = 0.05  # of a statistic, against the tensor's peak or norm: more than the noise of bfloat16


def without_other_parts(left: list[Profile], right: list[Profile], matches: list[Match]) -> list[Match]:
    """Drop the pairs that lie within two ways to compute one thing, and are given different things there.

    A pair stays if its calls are given the same, whatever they make of it, or if another pair reads both results.
    It also stays if no later pair depends on it, since its difference would then be seen nowhere.
    """
    target, bench = _Wiring([each.call for each in left]), _Wiring([each.call for each in right])
    sound: dict[int, int] = {}
    for i, j in matches:
        if left[i].call.is_module or _are_given_the_same(target, bench, (i, j), sound):
            sound[i] = j

    lined_up = dict(matches)
    kept: dict[int, int] = {}
    partners = set(lined_up.values())
    reaching = set[int](), set[int]()  # the calls that are paired, or that a paired call depends on
    for j in reversed(range(len(right))):
        if j in partners or not reaching[1].isdisjoint(bench.readers[j]):
            reaching[1].add(j)
    for i in reversed(range(len(left))):
        is_seen_later = not reaching[0].isdisjoint(target.readers[i])
        if is_seen_later or i in lined_up:
            reaching[0].add(i)
        if i not in lined_up:
            continue
        j = lined_up[i]
        is_last = not is_seen_later or reaching[1].isdisjoint(bench.readers[j])
        is_read_alike = any(kept.get(reader) in bench.readers[j] for reader in target.readers[i])
        if i in sound or is_last or (is_read_alike and not _ends_two_formulas(left[i], right[j])):
            kept[i] = j
    return sorted(kept.items())


class _Wiring:
    """One side's edges between calls, by their indices. They lead through copies and casts."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self.readers: list[set[int]] = [set() for _ in calls]
        self._makers: dict[str | None, int] = {}
        for index, call in enumerate(calls):
            read = [v for v in call.values if v.source and (v.role is not Role.OUTPUT or call.is_module)]
            makers = [found for value in read if (found := self.maker_of(value)) is not None]
            maker: int | None = index
            if is_copy(call.operator):
                maker = self.maker_of(read[0]) if read else None
            else:
                for earlier in makers:
                    self.readers[earlier].add(index)
            if maker is not None and not call.is_module:
                for value in call.values:
                    if value.role is Role.OUTPUT and value.source and value.source.startswith(call.name):
                        self._makers[value.source] = maker

    def maker_of(self, value: Value) -> int | None:
        """Return None for a weight, and for a tensor from outside."""
        return self._makers.get(value.source)


def _are_given_the_same(target: _Wiring, bench: _Wiring, match: Match, sound: dict[int, int]) -> bool:
    own, others = list(_operands(target.calls[match[0]])), list(_operands(bench.calls[match[1]]))
    if {value.source for value in own if _is_weight(value)} & {value.source for value in others}:
        return True
    if find_operator(target.calls[match[0]].operator).is_elementwise:
        numbers = _numbers(target.calls[match[0]]), _numbers(bench.calls[match[1]])
        if numbers[0] and numbers[1] and numbers[0].isdisjoint(numbers[1]):
            return False
    elif family_of(target.calls[match[0]].operator) is not Family.MOVE:
        return True  # a product, a norm or a softmax has few namesakes with its shapes

    def is_same(ours: Value, theirs: Value) -> bool:
        makers = target.maker_of(ours), bench.maker_of(theirs)
        if makers[0] is not None and makers[0] in sound and sound[makers[0]] == makers[1]:
            return True
        assert type(ours.content) is type(theirs.content) is Tensor
        return _have_same_values(ours.content, theirs.content)

    if not own:
        return _numbers(target.calls[match[0]]) == _numbers(bench.calls[match[1]])
    if len(own) == len(others) > 2:
        return all(map(is_same, own, others))
    return all(any(is_same(ours, theirs) for theirs in others) for ours in own)


def _ends_two_formulas(target: Profile, bench: Profile) -> bool:
    """Say whether two elementwise calls arrive at one result from operands that are all different."""
    if not (find_operator(target.call.operator).is_elementwise and target.outputs and bench.outputs):
        return False
    shares_an_operand = any(_have_same_values(ours, theirs) for ours in target.inputs for theirs in bench.inputs)
    return not shares_an_operand and _have_same_values(target.outputs[0], bench.outputs[0])


def _operands(call: Call) -> Iterator[Value]:
    return (value for value in call.values if value.role is Role.INPUT and type(value.content) is Tensor)


def _is_weight(value: Value) -> bool:
    return value.source is not None and value.source.startswith("parameter:")


def _numbers(call: Call) -> set[float]:
    """Return the numbers that a call is given. All that mask a score count as one."""
    constants = (value.content.value for value in call.values if type(value.content) is Constant)
    return {max(number, MASK_CEILING) for number in constants if isinstance(number, int | float)}


def _have_same_values(target: Tensor, bench: Tensor) -> bool:
    if target.shape != bench.shape or dtype_of(target).is_exact != dtype_of(bench).is_exact:
        return False
    if dtype_of(target).is_exact:
        return target[2:6] == bench[2:6]
    extremes = [(t, b) for t, b in zip(target[2:4], bench[2:4], strict=True) if t is not None and b is not None]
    extremes = [(t, b) for t, b in extremes if not max(t, b) <= MASK_CEILING]
    peak = max((abs(number) for pair in extremes for number in pair), default=0.0)
    if any(abs(t - b) > _SAME * peak for t, b in extremes):
        return False
    return len(extremes) < 2 or math.isclose(target.norm or 0.0, bench.norm or 0.0, rel_tol=_SAME)
