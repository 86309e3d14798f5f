"""Where NaN and infinities begin in one rank's calls, as their statistics show."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Flag
from typing import NamedTuple

from msprobe.comparison.order import causal_order
from msprobe.comparison.results import CallPair
from msprobe.core.dtypes import find_dtype
from msprobe.core.statistics.infinities import Infinities, adds_infinities
from msprobe.dump.model import Call, Constant, Content, Phase, Role, Tensor, Value
from msprobe.operators.arguments import is_ignored
from msprobe.operators.entry import Family
from msprobe.operators.table import bare_name, family_of, find_operator


class Odd(Flag):
    """The values other than finite ones that a tensor holds."""

    NONE = 0
    NAN = 1
    INF = 2
    MINUS_INF = 4

    def __str__(self) -> str:
        words = {Odd.NAN: "NaN", Odd.INF: "inf", Odd.MINUS_INF: "-inf"}
        return " and ".join(word for odd, word in words.items() if odd in self)


Meeting = tuple[str, object, int]  # one collective as all its ranks know it: operator, group, and count so far


class Onset(NamedTuple):
    call: Call
    value: Value  # an input where no recorded call made it
    odd: Odd
    collectives_before: int
    meeting: Meeting | None
    is_behind_mask: bool = False  # the inputs have infinities too, but fewer


class Search(NamedTuple):
    onsets: list[Onset]  # up to the first NaN or inf. Before it comes the first -inf, which may well be harmless
    sent: set[Meeting]  # the collectives to which this rank handed such values
    has_masks: bool  # infinities that the model asked for
    uncounted: int  # float16 results that may have overflowed behind a mask, and whose infinities cannot be counted


def search_calls(calls: list[Call], count_infinities: Callable[[Value], int | None]) -> Search:
    """Find where one rank's NaN and infinities begin. `count_infinities` gives None where the dump cannot tell."""
    uncounted = 0
    onsets: list[Onset] = []
    sent: set[Meeting] = set()
    counts: Counter[tuple[str, object]] = Counter()
    asked_for = leftovers = Odd.NONE
    for call in (pair.target for pair in causal_order([CallPair(call, None, [], []) for call in calls])):
        family, before = family_of(call.operator), counts.total()
        meeting = _meeting(call, counts) if family is Family.COLLECTIVE else None
        inputs = [value for value in _used_inputs(call) if type(value.content) is Tensor]
        outputs = [value for value in call.values if value.role is Role.OUTPUT and type(value.content) is Tensor]
        handed, given = _odd_in(inputs), _odd_in(outputs)
        if not (handed or given):
            continue
        if meeting and handed:
            sent.add(meeting)
        if family is Family.UNINITIALIZED:
            leftovers |= given
            continue
        if family is Family.MOVE:  # masked_fill(mask, -inf)
            asked_for |= given & _odd_in(value for value in call.values if type(value.content) is Constant)
        moves = family is Family.MOVE or call.is_module
        # A -inf that nothing recorded has made is a mask that was built ahead of the step.
        arrived = handed & ~(asked_for | Odd.MINUS_INF | (leftovers if moves else Odd.NONE))
        born = given & ~(handed | (asked_for if moves else Odd.NONE)) if Odd.NAN not in handed else Odd.NONE
        asked_for |= handed & Odd.MINUS_INF if not onsets else Odd.NONE
        is_behind_mask = False
        if not (arrived or born or Odd.NAN in handed or (onsets and onsets[-1].odd is not Odd.MINUS_INF)):
            overflows = _overflows_behind_mask(call, count_infinities)
            uncounted += overflows is None
            if overflows:
                born, is_behind_mask = given, True
        odd, values = (arrived, inputs) if arrived else (born, outputs)
        if odd and all(onset.odd is Odd.MINUS_INF and odd is not Odd.MINUS_INF for onset in onsets):
            value = next(value for value in values if _odd(value.content) & odd)
            onsets.append(Onset(call, value, odd, before, None if arrived else meeting, is_behind_mask))
    return Search(onsets, sent, bool(asked_for), uncounted)


def _overflows_behind_mask(call: Call, count_infinities: Callable[[Value], int | None]) -> bool | None:
    """Say whether the call made infinities beside those that it was given. None if it may have, unseen."""
    if call.is_module or call.phase is not Phase.FORWARD or not find_operator(call.operator).keeps_infinities:
        return False
    inputs = [value for value in _used_inputs(call) if _odd(value.content)]
    counted: list[Infinities] = []
    for value in (*inputs, *(value for value in call.values if value.role is Role.OUTPUT and _odd(value.content))):
        tensor = value.content
        if type(tensor) is not Tensor:
            return False  # an infinite constant reaches every element
        number = count_infinities(value)
        if number is None:
            # Only float16 overflows at sizes that the scores beside a mask can reach.
            return None if find_dtype(tensor.dtype) is find_dtype("float16") else False
        counted.append(Infinities(number, tensor.shape))
    return any(adds_infinities(counted[: len(inputs)], result) for result in counted[len(inputs) :])


def _used_inputs(call: Call) -> Iterator[Value]:
    """A buffer that the call overwrites may hold anything."""
    for value in call.values:
        if value.role is Role.PARAMETER or (value.role is Role.INPUT and not is_ignored(call, value)):
            yield value


def _meeting(call: Call, counts: Counter[tuple[str, object]]) -> Meeting:
    name = bare_name(call.operator)
    constants = (value.content for value in call.values if type(value.content) is Constant)
    group = next((constant.value for constant in constants if "ProcessGroup" in constant.type), None)
    counts[name, group] += 1
    if "send" in name or "recv" in name:  # the two ends count their calls apart
        return "point to point", None, 0
    return name, group, counts[name, group]


def _odd_in(values: Iterable[Value]) -> Odd:
    found = Odd.NONE
    for value in values:
        if odd := _odd(value.content):
            found |= odd
    return found


def _odd(content: Content) -> Odd:
    """By max and min alone: a mean or a norm can overflow where no element does."""
    numbers = (
        (content.max, content.min) if type(content) is Tensor else (content.value,) if type(content) is Constant else ()
    )
    found = Odd.NONE
    for number in numbers:
        if type(number) is float and not math.isfinite(number):
            found |= Odd.NAN if math.isnan(number) else Odd.INF if number > 0 else Odd.MINUS_INF
    return found
