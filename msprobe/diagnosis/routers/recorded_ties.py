"""Marking the results of mixtures of experts that are off in more than their routers' recorded ties explain."""

import math
from collections.abc import Iterator

from msprobe.comparison.measure.rows import reading_task
from msprobe.comparison.results import Row
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.diagnosis.routers.recorded_choices import Routing, find_routings
from msprobe.diagnosis.routers.rows import names_of, sampled_elements, task_for_sums
from msprobe.diagnosis.tolerances import CLEAR
from msprobe.dump.model import Dump, Format, Mode, Tensor

_CHECK_TENSORS = "msprobe.diagnosis.routers.tokens:check_kept_tokens"
_CHECK_SUMS = "msprobe.diagnosis.routers.token_sums:check_kept_tokens"
_ONE_WAY_SHARE = 0.8  # of a sample. Were all tokens tipped, chance would reach it once in a million results
_FEWEST_TOKENS = 16  # the elements of one token do all grow or shrink together


def mark_wrong_mixtures(sides: Sides, pool: Pool) -> None:
    """Fill `sides.wrong_mixtures`."""
    dumps, table = sides.dumps, sides.table
    if dumps is None or table.place.format is not Format.RECORDS or table.mode is Mode.CHECKSUM:
        return
    is_logical = dumps[0].first_rank_file is not None  # its experts' rows are paired by their tokens
    if is_logical or not (routings := list(find_routings(sides))):
        return
    reasons = dict((_check_tensors if table.mode is Mode.TENSOR else _check_sums)(sides, dumps, routings, pool))
    for index, routing in enumerate(routings):
        if reason := _describe_other_size(routing) or reasons.get(index):
            sides.wrong_mixtures.append(
                (routing.pair, routing.result, f"{reason}, which no tie of the router explains")
            )


def _check_tensors(
    _: Sides, dumps: tuple[Dump, Dump], routings: list[Routing], pool: Pool
) -> Iterator[tuple[int, str]]:
    tasks = {}
    for index, routing in enumerate(routings):
        rows = routing.result, routing.given, *routing.choices
        if len(readings := [task for row in rows if (task := reading_task(row, *dumps))]) == len(rows):
            result, given, *choices = (each.arguments for each in readings)
            tasks[index] = Task((result, given, choices, _epsilon(routing)), 20 * readings[0].size)
    indices = list(tasks)
    for number, reason in pool.run(_CHECK_TENSORS, list(tasks.values())):
        if type(reason) is str:
            yield indices[number], reason


def _check_sums(
    sides: Sides, dumps: tuple[Dump, Dump], routings: list[Routing], pool: Pool
) -> Iterator[tuple[int, str]]:
    """Only modules have row sums, so each tensor is looked up among the rows of modules."""
    rows = (row for pair in sides.calls if pair.target.is_module and pair.target.is_forward for row in pair.rows)
    of_modules = {_fingerprint(row): names_of(row) for row in rows if row.deviation}
    questions = {}
    for index, routing in enumerate(routings):
        given, *choices = (of_modules.get(_fingerprint(row)) for row in (routing.given, *routing.choices))
        # A router that picks groups of experts first returns its last choice alone.
        if given and choices[-1] and routing.pair.target.is_module:
            questions[index] = names_of(routing.result), given, list(filter(None, choices)), _epsilon(routing)
    for _, reasons in pool.run(_CHECK_SUMS, [task_for_sums(dumps, list(questions.values()))] if questions else []):
        if not isinstance(reasons, Failure):
            yield from ((index, reason) for index, reason in zip(questions, reasons, strict=True) if reason)


def _fingerprint(row: Row) -> tuple[object, ...]:
    """Return what tells a row's two tensors from those of other rows."""
    contents = (value.content for value in (row.target, row.bench) if value)
    return tuple((each.shape, each.sketch, each.max, each.min) for each in contents if type(each) is Tensor)


def _epsilon(routing: Routing) -> float:
    return max(operand.dtype.epsilon for row in (routing.given, routing.result) if (operand := operand_of(row)))


def _describe_other_size(routing: Routing) -> str | None:
    """Say if nearly all sampled elements have grown, or shrunk. Other experts do the one as often as the other."""
    given, result = operand_of(routing.given), operand_of(routing.result)
    if not (given and result) or math.prod(result.shape[:-1]) < _FEWEST_TOKENS:
        return None
    sample, factor = sampled_elements(routing.result), 1 + CLEAR * (given.error + _epsilon(routing))
    larger = sum(abs(target) > factor * abs(bench) for target, bench in sample)
    smaller = sum(factor * abs(target) < abs(bench) for target, bench in sample)
    if max(larger, smaller) <= _ONE_WAY_SHARE * len(sample):
        return None
    way = "larger" if larger > smaller else "smaller"
    return f"{max(larger, smaller)} of {len(sample)} sampled elements are {way} than the bench's"
