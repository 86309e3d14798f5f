"""Checking pairs against the recorded data flow: two calls of one operator may be different steps of a formula."""

import math

from msprobe.comparison.alignment.sequences import Match
from msprobe.comparison.alignment.similarity import CallFeatures
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.dump.model import Call, Constant, Role, Tensor, Value, dtype_of
from msprobe.operators.copies import is_copy
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, find_operator

_TOLERANCE = 0.05  # of a statistic, against the tensor's peak or norm: more than the noise of bfloat16


def drop_pairs_with_other_inputs(
    left: list[CallFeatures], right: list[CallFeatures], matches: list[Match]
) -> list[Match]:
    """Drop the pairs whose inputs differ because the two sides compute one result by different formulas.

    A pair stays if its calls are given the same, whatever they make of it, or if another pair reads both results.
    It also stays if no later pair depends on it, since its difference would then be seen nowhere.
    """
    target, bench = _Wiring([each.call for each in left]), _Wiring([each.call for each in right])
    confirmed: dict[int, int] = {}
    for i, j in matches:
        if left[i].call.is_module or _have_same_inputs(target, bench, (i, j), confirmed):
            confirmed[i] = j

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
        if i in confirmed or is_last or (is_read_alike and not _ends_two_formulas(left[i], right[j])):
            kept[i] = j
    return sorted(kept.items())


class _Wiring:
    """One side's edges between calls, by their indices. They lead through copies and casts."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self.readers: list[set[int]] = [set() for _ in calls]
        self._producers: dict[str | None, int] = {}
        for index, call in enumerate(calls):
            read = [v for v in call.values if v.source and (v.role is not Role.OUTPUT or call.is_module)]
            producers = [found for value in read if (found := self.producer_of(value)) is not None]
            producer: int | None = index
            if is_copy(call.operator):
                producer = self.producer_of(read[0]) if read else None
            else:
                for earlier in producers:
                    self.readers[earlier].add(index)
            if producer is not None and not call.is_module:
                for value in call.values:
                    if value.role is Role.OUTPUT and value.source and value.source.startswith(call.name):
                        self._producers[value.source] = producer

    def producer_of(self, value: Value) -> int | None:
        """Return the index of the call that produced a value, or None for a weight or a tensor from outside."""
        return self._producers.get(value.source)


def _have_same_inputs(target: _Wiring, bench: _Wiring, match: Match, confirmed: dict[int, int]) -> bool:
    target_call, bench_call = target.calls[match[0]], bench.calls[match[1]]
    own, others = _operands(target_call), _operands(bench_call)
    if {value.source for value in own if _is_weight(value)} & {value.source for value in others}:
        return True
    if find_operator(target_call.operator).is_elementwise:
        numbers = _numbers(target_call), _numbers(bench_call)
        if numbers[0] and numbers[1] and numbers[0].isdisjoint(numbers[1]):
            return False
    elif family_of(target_call.operator) is not Family.MOVE:
        return True  # a product, a norm or a softmax seldom has another call of its kind and shapes nearby

    def is_same(target_value: Value, bench_value: Value) -> bool:
        producers = target.producer_of(target_value), bench.producer_of(bench_value)
        if producers[0] is not None and producers[0] in confirmed and confirmed[producers[0]] == producers[1]:
            return True
        assert type(target_value.content) is type(bench_value.content) is Tensor
        return _have_same_values(target_value.content, bench_value.content)

    if not own:
        return _numbers(target_call) == _numbers(bench_call)
    if len(own) == len(others) > 2:
        return all(map(is_same, own, others))
    return all(any(is_same(t, b) for b in others) for t in own)


def _ends_two_formulas(target: CallFeatures, bench: CallFeatures) -> bool:
    """Say whether two elementwise calls arrive at one result from operands that are all different."""
    if not (find_operator(target.call.operator).is_elementwise and target.outputs and bench.outputs):
        return False
    shares_an_operand = any(_have_same_values(t, b) for t in target.inputs for b in bench.inputs)
    return not shares_an_operand and _have_same_values(target.outputs[0], bench.outputs[0])


def _operands(call: Call) -> list[Value]:
    return [value for value in call.values if value.role is Role.INPUT and type(value.content) is Tensor]


def _is_weight(value: Value) -> bool:
    return value.source is not None and value.source.startswith("parameter:")


def _numbers(call: Call) -> set[float]:
    """Return a call's numeric arguments. All attention-mask constants count as the same number."""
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
    if any(abs(t - b) > _TOLERANCE * peak for t, b in extremes):
        return False
    return len(extremes) < 2 or math.isclose(target.norm or 0.0, bench.norm or 0.0, rel_tol=_TOLERANCE)
