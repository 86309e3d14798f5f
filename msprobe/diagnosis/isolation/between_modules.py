"""Finding the faults in the code between isolated modules, where the calls of that code have no records.

The usual rules let such a tensor inherit from any earlier fault, as they cannot see its path. In an isolated run, an
error reaches a module's own code only through that module's inputs, or from something inside it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msprobe.comparison.results import CallPair, Origin, Row, Verdict
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.diagnosis.tolerances import CLEAR
from msprobe.dump.model import Call, Phase, Role, enclosing_modules


class OwnResult(NamedTuple):
    """A tensor that a module's own code made, for a module inside it or as its result."""

    position: int
    module: CallPair
    row: Row
    sources: list[Row]  # what that code has had so far, other than the bench's tensors


def find_own_results(sides: Sides) -> Iterator[OwnResult]:
    """Yield the results of the code of each module that encloses others and is not isolated itself."""
    if sides.has_api_calls or _hands_own_results_on(sides):
        return
    parents = {pair.target.parent for pair in sides.calls}
    inner_results: defaultdict[tuple[str, int], list[Row]] = defaultdict(list)
    for position, pair in enumerate(sides.calls):
        call, around = pair.target, sides.by_name.get(pair.target.parent or "")
        if call.is_isolated or call.phase not in (Phase.FORWARD, Phase.BACKWARD):
            continue
        for module, role in ((around, Role.INPUT), (pair if call.name in parents else None, Role.OUTPUT)):
            if module and module.bench and not module.target.is_isolated:
                rows = (*module.rows, *(sides.forward_of(module) or module).rows)
                sources = [row for row in rows if row.target.role is not Role.OUTPUT]
                sources += inner_results[module.target.operator, module.target.number]
                yield from (OwnResult(position, module, row, sources) for row in pair.rows if row.target.role is role)
        if around:
            results = (row for row in pair.rows if row.target.role is Role.OUTPUT)
            inner_results[around.target.operator, around.target.number] += results


def inherited_gain(sources: list[Row]) -> float:
    """Return how far from 1 the errors of these tensors can bring the factor on what is made of them."""
    largest = 0.0
    for operand in filter(None, map(operand_of, sources)):
        beyond_a_cast = operand.deviation.relative_l2 - operand.dtype.epsilon / 2
        as_exponent = operand.rms if operand.size == 1 else 0.0  # as a learned temperature is
        largest = max(largest, beyond_a_cast, CLEAR * abs(operand.deviation.gain - 1), CLEAR * as_exponent)
    return largest


def _hands_own_results_on(sides: Sides) -> bool:
    load = (sides.dumps[0].config or {}).get("load") if sides.dumps else None
    return isinstance(load, dict) and bool(load.get("modules"))


def find_unreached_errors(sides: Sides) -> Iterator[tuple[int, Call, Row]]:
    """Yield the rows that cannot have inherited their errors, each with its position and the module that made it."""
    if sides.has_api_calls:
        return
    calls = {pair.target.name: pair.target for pair in sides.calls}
    spoiled: set[tuple[str, int]] = set()  # the module calls inside which an error has shown, in either direction
    for position, pair in enumerate(sides.calls):
        wrong = [row for row in pair.rows if row.verdict is Verdict.ERROR]
        around = sides.by_name.get(pair.target.parent or "")
        is_first = around and (around.target.operator, around.target.number) not in spoiled
        if wrong and pair.target.is_displaced and around and is_first:
            row = wrong[0]
            is_clear = row.deviation and row.allowed and row.deviation.relative_l2 > CLEAR * row.allowed
            if is_clear and row.origin is Origin.INHERITED and not _is_given_an_error(sides, around):
                yield position, around.target, row
        for name in enclosing_modules(pair.target, calls) if wrong else ():
            if name in calls:
                spoiled.add((calls[name].operator, calls[name].number))


def _is_given_an_error(sides: Sides, module: CallPair) -> bool:
    rows = (*module.rows, *(sides.forward_of(module) or module).rows)
    return any(row.cause for row in rows if row.target.role is not Role.OUTPUT)
