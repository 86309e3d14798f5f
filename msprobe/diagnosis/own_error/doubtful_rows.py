"""Choosing the results that are worth computing again, and giving each its own error."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

from msprobe.comparison.arrange.assembly import assembly_of
from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.comparison.results import CallPair, Row
from msprobe.core.dtypes import FLOAT32, FLOAT64, Dtype, coarser
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.core.statistics import sample
from msprobe.diagnosis.checks import forms
from msprobe.diagnosis.dataflow.edges import Dataflow
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.limits import limit_of_result
from msprobe.diagnosis.noise.operands import operand_of
from msprobe.diagnosis.noise.slopes import call_tensors
from msprobe.diagnosis.own_error.bound_calls import (
    EarlierResult,
    FormulaStep,
    NotRecorded,
    Recorded,
    SideCall,
    bind_arguments,
    recorded,
    tensors_of,
)
from msprobe.diagnosis.own_error.groups import Answers, Check, measure_and_check, run_checks
from msprobe.diagnosis.tolerances import NEGLIGIBLE, is_one_rounding
from msprobe.dump.model import Call, Dump, Format, Mode, Phase, Role, Tensor, Value, dtype_of
from msprobe.operators.arguments import guess_module_operator
from msprobe.operators.entry import Family, Operator
from msprobe.operators.table import family_of, find_operator

_MAX_BYTES = 1 << 30  # of one tensor, which a worker reads whole
_MAX_FORMULA_ELEMENTS = 1 << 22
_MAX_FORMULA_STEPS = 16
_SLOWER = 4  # than measuring the same tensors, for the time limit


def check_likely_doubts(sides: Sides, pool: Pool, progress: Callable[[int, int], None]) -> Answers:
    """Measure and check the calls whose statistics predict doubt, before all others, so that their files are read once.

    This only saves work: `measure_own_errors` takes an answer from here only for a row that proves to be in doubt.
    """
    dumps = sides.dumps
    if dumps is None or sides.table.place.format is not Format.RECORDS:
        return Answers()
    likely = [(pair, row) for pair, row in _checkable_results(sides) if pair.bench and _predicts_doubt(row)]
    return measure_and_check(_plan_checks(sides, dumps, likely), pool, progress)


def measure_own_errors(sides: Sides, pool: Pool, earlier: Answers) -> None:
    """Set `own_error` and `formula_gap` in the rows that the measured errors leave in doubt."""
    dumps = sides.dumps
    if dumps is None or sides.table.place.format is not Format.RECORDS or sides.table.mode is Mode.CHECKSUM:
        return
    if not all(dump.mode is Mode.TENSOR or dump.has_edges for dump in dumps):
        return  # such a dump has neither tensors nor samples
    unanswered = []
    for pair, row in _checkable_results(sides):
        if pair.bench is None or is_in_doubt(sides, pair, row):
            if id(row) in earlier.own_errors:
                row.own_error = earlier.own_errors[id(row)]
            else:
                unanswered.append((pair, row))
    for row, result in run_checks(_plan_checks(sides, dumps, unanswered), pool, earlier.failed):
        if not isinstance(result, Failure):
            row.own_error = result
        else:  # without the check, a wider limit would decide
            row.unreadable = f"{row.target.name} could not be computed again: {result.reason}"
    formulas = list(_plan_formulas(sides, dumps))
    for index, result in pool.run("msprobe.diagnosis.own_error.formulas:formula_gap", [task for _, task in formulas]):
        formulas[index][0].formula_gap = None if isinstance(result, Failure) else result


def is_in_doubt(sides: Sides, pair: CallPair, row: Row) -> bool:
    """Say whether a result's error is beyond its limit, or large enough for a fault to hide in it."""
    deviation = row.deviation
    if deviation is None or row.unreadable or not (deviation.differing or deviation.nonfinite_mismatches):
        return False
    operand = operand_of(row)
    if operand is None or deviation.nonfinite_mismatches:
        return True
    if is_one_rounding(operand.error, deviation, operand.dtype.epsilon):
        return False
    if operand.error > NEGLIGIBLE and not deviation.estimated:
        return True
    forward = sides.forward_of(pair)
    limit = limit_of_result(call_tensors(pair, forward, operand_of, sides.reduced_precision(pair.target)), operand)
    # A sample is too small to show a fault below the noise, so it is asked only where the call adds to the error.
    passing = 1.5 * limit.inherited + limit.rounding if operand.error > NEGLIGIBLE else limit.passing
    return operand.judged_rms > min(passing, operand.scale / 10) or deviation.spike > limit.spike


def _predicts_doubt(row: Row) -> bool:
    target, bench = row.target.content, row.bench and row.bench.content
    if type(target) is not Tensor or type(bench) is not Tensor or target.shape != bench.shape:
        return False
    estimate = estimate_deviation(target, bench)
    return estimate is not None and bool(estimate.relative_l2 > NEGLIGIBLE or estimate.nonfinite_mismatches)


def _checkable_results(sides: Sides) -> Iterator[tuple[CallPair, Row]]:
    for pair in sides.calls:
        call = pair.target
        if (call.is_module and sides.has_api_calls) or _operator_of(call) is None:
            continue
        if pair.bench is None and (call.is_module or family_of(call.operator) is Family.MOVE):
            continue
        for row in pair.rows:
            if row.target.role is Role.OUTPUT:
                yield pair, row


def _plan_checks(sides: Sides, dumps: tuple[Dump, Dump], results: list[tuple[CallPair, Row]]) -> list[Check]:
    checks = []
    for pair, row in results:
        with suppress(NotRecorded):
            checks.append((row, _plan_check(sides, dumps, pair, row)))
    return checks


def _plan_check(sides: Sides, dumps: tuple[Dump, Dump], pair: CallPair, row: Row) -> Task:
    calls = [_side_call(dumps[0], pair.target, row.target, sides.target.forward_of(pair.target))]
    if pair.bench and row.bench:
        forward = sides.forward_of(pair)
        is_partner = forward and forward.bench and forward.bench.number == pair.bench.number
        partner = forward.bench if forward and is_partner else sides.bench.forward_of(pair.bench)
        calls.append(_side_call(dumps[1], pair.bench, row.bench, partner))
    tensors = [each for call in calls for each in (*tensors_of(call.arguments), call.checked, call.gradient) if each]
    is_sampled = any(each.file is None and math.prod(each.tensor.shape) > sample.SIZE for each in tensors)
    if is_sampled and not all(_works_on_samples(call) for call in calls):
        raise NotRecorded
    sizes = [math.prod(each.tensor.shape) * dtype_of(each.tensor).size for each in tensors if each.file]
    if max(sizes, default=0) > _MAX_BYTES or not math.prod(calls[0].checked.tensor.shape):
        raise NotRecorded
    dtypes = [dtype_of(each.tensor) for each in tensors if not dtype_of(each.tensor).is_exact]
    coarsest: Dtype = reduce(coarser, dtypes, FLOAT64) if dtypes else FLOAT32
    coarsest = coarser(coarsest, sides.reduced_precision(pair.target) or coarsest)
    return Task((calls, _with_reductions(sides, pair, coarsest)), _SLOWER * sum(sizes))


def _with_reductions(sides: Sides, pair: CallPair, dtype: Dtype) -> Dtype:
    """Return a logical call's precision: each rank rounds its share of a product, and then each step of the sum."""
    forward = sides.forward_of(pair) or pair
    assemblies = [each for row in (*pair.rows, *forward.rows) if (each := assembly_of(row.target))]
    if any(each.has_unequal_replicas for each in assemblies):
        raise NotRecorded
    shares = max((each.shares for each in assemblies), default=1)
    return dtype if shares == 1 else replace(dtype, epsilon=dtype.epsilon * math.sqrt(1 + shares / 4))


def _works_on_samples(call: SideCall) -> bool:
    """Say whether samples are enough. They are not for the gradient of a broadcast operand, which is a sum."""
    return call.operator.is_elementwise and (
        call.result is None or call.result.tensor.shape == call.checked.tensor.shape
    )


def _operator_of(call: Call) -> Operator | None:
    operator = guess_module_operator(call) if call.is_module else find_operator(call.operator)
    return operator if operator and operator.reference and call.phase is not Phase.SAVED else None


def _side_call(dump: Dump, call: Call, checked: Value, forward: Call | None) -> SideCall:
    operator, load = _operator_of(call), partial(recorded, dump)
    if operator is None or forward is None:
        raise NotRecorded
    if call.phase is Phase.FORWARD:
        arguments, index = bind_arguments(call, operator, load), _result_index(call, checked)
        return SideCall(operator, arguments, load(checked), index, is_module=call.is_module)
    arguments = bind_arguments(forward, operator, load)
    gradients = [value for value in call.values if value.role is Role.INPUT and type(value.content) is Tensor]
    results = [value for value in forward.values if value.role is Role.OUTPUT and type(value.content) is Tensor]
    if len(gradients) != 1 or not results or call.phase is not Phase.BACKWARD:
        raise NotRecorded
    gradient, result, own = load(gradients[0]), load(results[0]), load(checked)
    if gradient.tensor.shape != result.tensor.shape:
        raise NotRecorded
    floats = {name: x for name, x in arguments.items() if type(x) is Recorded and not dtype_of(x.tensor).is_exact}
    names, place = list(floats), _result_index(call, checked)
    candidates = [
        name
        for name in dict.fromkeys([*names[place : place + 1], *names])
        if floats[name].tensor.shape == own.tensor.shape
    ]
    if not candidates:
        raise NotRecorded
    return SideCall(operator, arguments, own, 0, gradient, result, tuple(candidates))


def _result_index(call: Call, result: Value) -> int:
    return [value for value in call.values if value.role is Role.OUTPUT].index(result)


def _plan_formulas(sides: Sides, dumps: tuple[Dump, Dump]) -> Iterator[tuple[Row, Task]]:
    """Give the rows at which calls of the target's own and of the bench's own meet again, with a task for each."""
    if not sides.table.bench_only_calls:
        return
    for pair in sides.calls:
        is_whole = pair.target.is_module
        for row in pair.rows if pair.target.phase is Phase.FORWARD else ():
            if not (row.deviation and row.deviation.rms and (is_whole or row.target.role is Role.INPUT)):
                continue
            target, bench = sides.ancestries(row)
            if not (row.bench and forms.first_computing(target.calls) and forms.first_computing(bench.calls)):
                continue
            with suppress(NotRecorded):
                steps = [
                    _formula_steps(sides, dumps, side, flow, ancestry.calls, value)
                    for side, flow, ancestry, value in (
                        (0, sides.target, target, row.target),
                        (1, sides.bench, bench, row.bench),
                    )
                ]
                tensors = [each for own in steps for step in own for each in tensors_of(step.arguments)]
                counts = [math.prod(each.tensor.shape) for each in tensors]
                is_sampled = (
                    any(each.file is None for each in tensors) or max(counts, default=0) > _MAX_FORMULA_ELEMENTS
                )
                if not is_sampled or all(step.operator.is_elementwise for own in steps for step in own):
                    yield row, Task((*steps, is_sampled), 8 * sum(counts))


def _formula_steps(
    sides: Sides, dumps: tuple[Dump, Dump], side: int, flow: Dataflow, calls: list[Call], end: Value
) -> list[FormulaStep]:
    """Return one side's calls as steps that start from the bench's tensors. No view may lie between them."""
    places: dict[int, int] = {}  # of each call's step, by the `id` of its result

    def load(value: Value) -> object:
        holder = flow.earlier(value) or value
        if _shape(holder) != _shape(value) or holder.content[2:4] != value.content[2:4]:  # type: ignore[index]
            raise NotRecorded
        if id(holder) in places:
            return EarlierResult(places[id(holder)])
        shared = sides.rows.get(id(holder))
        return recorded(dumps[1], shared.bench) if shared and shared.bench else recorded(dumps[side], value)

    steps = []
    for call in calls:
        operator, results = _operator_of(call), [value for value in call.values if value.role is Role.OUTPUT]
        if operator is None or call.is_module or not results or len(calls) > _MAX_FORMULA_STEPS:
            raise NotRecorded
        steps.append(FormulaStep(operator, bind_arguments(call, operator, load), 0))
        places[id(results[0])] = len(steps) - 1
    if load(end) != EarlierResult(len(steps) - 1):
        raise NotRecorded
    return steps


def _shape(value: Value) -> tuple[int, ...] | None:
    return value.content.shape if type(value.content) is Tensor else None
