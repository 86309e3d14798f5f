"""Where NaN and infinities begin in one rank's calls, as their statistics show."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msprobe.comparison.order import causal_order
from msprobe.comparison.results import CallPair
from msprobe.core.dtypes import find_dtype
from msprobe.diagnosis.nonfinite.kinds import MINUS_INF, NAN, NONE, NonFiniteKinds, kinds_of_values
from msprobe.diagnosis.nonfinite.masks import Infinities, adds_infinities
from msprobe.dump.model import Call, Constant, Phase, Role, Tensor, Value
from msprobe.operators.arguments import is_ignored
from msprobe.operators.entry import Family
from msprobe.operators.table import bare_name, family_of, find_operator

CollectiveId = tuple[str, object, int]  # the same on all its ranks: operator, group, and count so far


class NonFiniteOrigin(NamedTuple):
    """A call where NaN or infinity first appears."""

    call: Call
    value: Value  # an input where no recorded call made it
    kinds: NonFiniteKinds
    collectives_before: int
    collective: CollectiveId | None
    is_behind_mask: bool  # the inputs have infinities too, but fewer

    def describe(self) -> str:
        """Say what the value holds, as the rest of a sentence about it."""
        if self.is_behind_mask:
            return f"holds {self.kinds}, in more places than its inputs do"
        remark = "and no input does" if self.value.role is Role.OUTPUT else "which no recorded call made"
        return f"holds {self.kinds}, {remark}"


class RankSearch(NamedTuple):
    origins: list[NonFiniteOrigin]  # up to the first NaN or inf. Before it comes the first -inf, which may be harmless
    sent: set[CollectiveId]  # the collectives to which this rank gave such values
    has_masks: bool  # infinities that the model asked for
    uncounted: int  # float16 results that may have overflowed behind a mask, and whose infinities cannot be counted


def search_rank(calls: list[Call], count_infinities: Callable[[Value], int | None]) -> RankSearch:
    """Find where one rank's NaN and infinities begin. `count_infinities` gives None where the dump cannot tell."""
    uncounted = 0
    origins: list[NonFiniteOrigin] = []
    sent: set[CollectiveId] = set()
    counts: Counter[tuple[str, object]] = Counter()
    asked_for = uninitialized = NONE
    for call in (pair.target for pair in causal_order([CallPair(call, None, [], []) for call in calls])):
        family, before = family_of(call.operator), counts.total()
        collective = _identify_collective(call, counts) if family is Family.COLLECTIVE else None
        inputs = [value for value in _used_inputs(call) if type(value.content) is Tensor]
        outputs = [value for value in call.values if value.role is Role.OUTPUT and type(value.content) is Tensor]
        given, made = kinds_of_values(inputs), kinds_of_values(outputs)
        if not (given or made):
            continue
        if collective and given:
            sent.add(collective)
        if family is Family.UNINITIALIZED:
            uninitialized |= made
            continue
        if family is Family.MOVE:  # masked_fill(mask, -inf)
            asked_for |= made & kinds_of_values(value for value in call.values if type(value.content) is Constant)
        moves = family is Family.MOVE or call.is_module
        # A -inf that nothing recorded has made is a mask that was built ahead of the step.
        arrived = given & ~(asked_for | MINUS_INF | (uninitialized if moves else NONE))
        new = NONE if NAN in given else made & ~(given | (asked_for if moves else NONE))
        if not origins:
            asked_for |= given & MINUS_INF
        is_behind_mask = False
        if not (arrived or new or NAN in given or (origins and origins[-1].kinds is not MINUS_INF)):
            overflows = _overflows_behind_mask(call, count_infinities)
            uncounted += overflows is None
            if overflows:
                new, is_behind_mask = made, True
        kinds, values = (arrived, inputs) if arrived else (new, outputs)
        if kinds and all(origin.kinds is MINUS_INF and kinds is not MINUS_INF for origin in origins):
            value = next(value for value in values if kinds_of_values([value]) & kinds)
            origins.append(NonFiniteOrigin(call, value, kinds, before, None if arrived else collective, is_behind_mask))
    return RankSearch(origins, sent, bool(asked_for), uncounted)


def makes_nan_from_finite_inputs(call: Call) -> bool:
    tensors = [value for value in call.values if type(value.content) is Tensor]
    if NAN not in kinds_of_values(value for value in tensors if value.role is Role.OUTPUT):
        return False
    given = kinds_of_values(value for value in tensors if value.role is not Role.OUTPUT)
    return not given and family_of(call.operator) is not Family.UNINITIALIZED


def _overflows_behind_mask(call: Call, count_infinities: Callable[[Value], int | None]) -> bool | None:
    """Say whether the call made infinities beside those that it was given. None if it may have, unseen."""
    if call.is_module or call.phase is not Phase.FORWARD or not find_operator(call.operator).keeps_infinities:
        return False
    inputs = [value for value in _used_inputs(call) if kinds_of_values([value])]
    outputs = [value for value in call.values if value.role is Role.OUTPUT and kinds_of_values([value])]
    counted: list[Infinities] = []
    for value in (*inputs, *outputs):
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
    """Yield the inputs that the call reads. A buffer that it only overwrites may hold anything."""
    for value in call.values:
        if value.role is Role.PARAMETER or (value.role is Role.INPUT and not is_ignored(call, value)):
            yield value


def _identify_collective(call: Call, counts: Counter[tuple[str, object]]) -> CollectiveId:
    name = bare_name(call.operator)
    constants = (value.content for value in call.values if type(value.content) is Constant)
    group = next((constant.value for constant in constants if "ProcessGroup" in constant.type), None)
    counts[name, group] += 1
    if "send" in name or "recv" in name:  # the two ends count their calls apart
        return "point to point", None, 0
    return name, group, counts[name, group]
