"""Telling several faults in the code between isolated modules apart, where the calls of that code have no records.

The usual rules let such a tensor inherit from any earlier fault, as they cannot see its path. In an isolated run, an
error reaches a module's own code only through that module's inputs, or from something inside it.
"""

from collections.abc import Iterator

from msprobe.comparison.results import CallPair, Origin, Row, Verdict
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.tolerances import CLEAR
from msprobe.dump.model import Call, Role, enclosing_modules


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
