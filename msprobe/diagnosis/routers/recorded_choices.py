"""Finding the routers whose recorded choices differ, and the row in which their experts' results are tokens again."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from msprobe.comparison.results import CallPair, Row
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.dump.model import Role, Tensor, Value, dtype_of
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, find_operator

_LONGEST_ROUTER = 40  # calls between the product that gives the scores and the choice


class Routing(NamedTuple):
    """One pass of tokens through a mixture of experts."""

    given: Row  # the tokens that the router scored
    choices: list[Row]  # indices, with a row for each token. The last of them name the experts
    pair: CallPair  # the call that holds `result`
    result: Row


def find_routings(sides: Sides) -> Iterator[Routing]:
    """Yield each routing in which the two sides choose otherwise, in the order in which they ran."""
    routers: dict[int, tuple[Row, list[Row], int]] = {}  # by the `id` of the tokens' row
    for position, pair in enumerate(sides.calls):
        call = pair.target
        may_choose = family_of(call.operator) is Family.SELECTION if sides.has_api_calls else call.is_module
        if may_choose and call.is_forward:
            choices = _indices(pair)
            if choices and (given := _scored_tokens(sides, position, choices[-1])):
                earlier = routers[id(given)][1] if id(given) in routers else []
                routers[id(given)] = given, earlier + choices, position
    for given, choices, position in routers.values():
        if any(row.deviation and row.deviation.differing for row in choices):
            found = _module_result(sides, position, given) or _added_result(sides, position, given)
            # The choices of a second router would explain tokens that these do not.
            if found and not any(position < other < sides.calls.index(found[0]) for *_, other in routers.values()):
                yield Routing(given, choices, *found)


def _indices(pair: CallPair) -> list[Row]:
    return [
        row
        for row in pair.rows
        if type(tensor := row.target.content) is Tensor and len(tensor.shape) > 1 and dtype_of(tensor).kind == "int"
        if row.target.is_output and row.deviation
    ]


def _tokens_and_width(value: Value) -> tuple[int, int]:
    shape = value.content.shape if type(value.content) is Tensor else ()
    return (math.prod(shape[:-1]), shape[-1]) if shape else (0, 0)


def _floats(pair: CallPair, role: Role) -> list[Row]:
    return [row for row in pair.rows if row.target.role is role and operand_of(row)]


def _scored_tokens(sides: Sides, position: int, choice: Row) -> Row | None:
    """Return the input of the module that chooses, or of the last product with a matrix before the call that does."""
    router: CallPair | None = sides.calls[position]
    if sides.has_api_calls:
        before = reversed(sides.calls[max(position - _LONGEST_ROUTER, 0) : position])
        router = next((pair for pair in before if family_of(pair.target.operator) is Family.CONTRACTION), None)
        operands = _floats(router, Role.INPUT) if router else []
        if len(operands) < 2 or len(getattr(operands[1].target.content, "shape", ())) != 2:
            return None
    given = next(iter(_floats(router, Role.INPUT)), None) if router else None
    return given if given and _tokens_and_width(given.target)[0] == _tokens_and_width(choice.target)[0] else None


def _module_result(sides: Sides, position: int, given: Row) -> tuple[CallPair, Row] | None:
    """Return the result of the innermost module that takes the router's tokens, and returns as many."""
    form, tokens, seen = _tokens_and_width(given.target), operand_of(given), set()
    pair = sides.calls[position]
    while tokens and (name := pair.target.parent) in sides.by_name and name not in seen:
        seen.add(name)
        pair = sides.by_name[name]
        results = [row for row in _floats(pair, Role.OUTPUT) if _tokens_and_width(row.target) == form]
        inputs = filter(None, map(operand_of, _floats(pair, Role.INPUT)))
        # A module that takes other tokens does more than route them, and may mix them as attention does.
        if results and any(math.isclose(each.scale, tokens.scale, rel_tol=1e-5) for each in inputs):
            return pair, results[0]
    return None


def _added_result(sides: Sides, position: int, given: Row) -> tuple[CallPair, Row] | None:
    """Return the tensor of tokens that comes from the choice, and is added to one that does not, as to a residual."""
    if not sides.is_fully_recorded:
        return None
    form = _tokens_and_width(given.target)
    for pair, routed in _dependent_calls(sides, position):
        terms = [row for row in pair.rows if _tokens_and_width(row.target) == form and _is_term(pair, row)]
        if len(terms) == 2 and len(routed) == 1:
            return None if _is_one_of_many_terms(sides, pair) else (pair, routed[0])
    return None


def _dependent_calls(sides: Sides, position: int) -> Iterator[tuple[CallPair, list[Row]]]:
    """Yield the calls that depend on the one at `position`, with those inputs, until attention mixes tokens."""
    dependent = set(map(id, sides.calls[position].target.values))
    for pair in islice(sides.calls, position + 1, None):
        if not pair.target.is_forward or family_of(pair.target.operator) is Family.ATTENTION:
            return
        inputs = (row for row in pair.rows if row.target.role is Role.INPUT)
        if routed := [row for row in inputs if id(sides.target.earlier(row.target)) in dependent]:
            dependent.update(id(value) for value in pair.target.values if value.is_output)
            yield pair, routed


def _is_term(pair: CallPair, row: Row) -> bool:
    """Say whether the row is a term of an addition, and not the zeros with which a sum begins."""
    is_added = row.target.role is Role.INPUT and find_operator(pair.target.operator).name == "add"
    return bool(is_added and (operand := operand_of(row)) and operand.scale)


def _is_one_of_many_terms(sides: Sides, addition: CallPair) -> bool:
    """Say whether a loop adds one expert at a time. The two sides may then skip other experts."""
    later = _dependent_calls(sides, sides.calls.index(addition))
    return any(
        pair.target.stack == addition.target.stack and _is_term(pair, rows[0]) for pair, rows in islice(later, 1)
    )
