"""Holding the results of each isolated module against rounding alone, once the table's rows have their verdicts.

Such a module was given the bench's tensors, so it can inherit nothing from another call. Only its own forward call, the
calls inside it and its weights can account for an error.
"""

import math
from collections import defaultdict
from functools import reduce

from msprobe.comparison.results import CallPair, Cause, Kind, Origin, Row, Table, Verdict
from msprobe.core.dtypes import FLOAT64, Dtype, coarser
from msprobe.diagnosis import tolerances
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.isolation.between_modules import find_own_results, find_unreached_errors, inherited_gain
from msprobe.diagnosis.isolation.gain import find_gain, find_gain_of_many_steps
from msprobe.diagnosis.isolation.tipped_pooling import has_only_moved
from msprobe.diagnosis.noise.operands import Operand, evidence_of, find_mismatch, operand_of
from msprobe.diagnosis.tolerances import (
    BETWEEN_GAIN,
    CLEAR,
    ISOLATED_ERROR,
    ISOLATED_GAIN,
    MARGIN,
    MIN_GAIN,
    SKETCH_SPREAD,
    UNSEEN_STEPS,
)
from msprobe.dump.model import Call, Phase, Role, Tensor, dtype_of, enclosing_modules

RULE = "wrong_in_isolation"
_EXCUSES = ("tipped_by_rounding", "undefined_elements", "uninitialized_memory", "infinite_at_a_pole")
_OTHER_INPUTS = "its inputs are not those of this bench"


def judge_isolated_modules(sides: Sides, has_earlier_steps: bool) -> None:
    """Make each faulty isolated module a cause of its own, and mark the modules that could not be isolated."""
    if any(pair.target.is_isolated or pair.target.not_isolated for pair in sides.calls):
        _IsolatedModules(sides, has_earlier_steps).judge()
        for cause in sides.table.causes:
            cause.stands_alone = True


class _IsolatedModules:
    def __init__(self, sides: Sides, has_earlier_steps: bool) -> None:
        self._sides, self._has_earlier_steps = sides, has_earlier_steps
        calls = {pair.target.name: pair.target for pair in sides.calls}
        self._inside: defaultdict[str, list[Call]] = defaultdict(list)
        for call in calls.values():
            for name in enclosing_modules(call, calls):
                self._inside[name].append(call)
        self._own_causes: defaultdict[str, list[Cause]] = defaultdict(list)  # by the nearest isolated module call
        for cause in sides.table.causes:
            around = (*enclosing_modules(cause.call, calls), cause.call.name)
            isolated = [name for name in around if name in calls and calls[name].is_isolated]
            self._own_causes[isolated[-1] if isolated else cause.call.name].append(cause)
        self._faults: dict[str, Cause] = {}  # by the module's operator
        self._is_whole: dict[str, bool] = {}  # by operator: all its calls so far were isolated, and one was backward

    def judge(self) -> None:
        open_operators: set[str] = set()
        for position, pair in enumerate(self._sides.calls):
            call = pair.target
            if call.is_isolated and pair.bench and self._has_the_benchs_inputs(pair):
                self._judge_call(position, pair)
                if call.phase is Phase.BACKWARD:
                    self._is_whole[call.operator] = call.operator not in open_operators
            elif call.is_isolated or call.not_isolated:
                open_operators.add(call.operator)
                self._is_whole[call.operator] = False
                _mark_not_isolated(pair, call.not_isolated or _OTHER_INPUTS)
            elif call.phase is Phase.PARAMETER_GRADIENTS and pair.bench and self._is_whole.get(call.operator):
                forward = self._sides.forward_of(pair)
                if forward and not self._sides.calls_tied_to(forward.target):  # a tied gradient is a sum over modules
                    self._judge_call(position, pair)
        for position, module, row in find_unreached_errors(self._sides):
            assert row.deviation
            size = f"relative error {row.deviation.relative_l2:.1e}, where rounding explains {row.allowed:.1e}"
            self._add_cause(position, module, row, f"{size}; this call's own code made it", None)
        self._judge_code_between_modules()

    def _judge_code_between_modules(self) -> None:
        """Look for a factor on what a module's own code makes of the bench's tensors, where the usual limits pass."""
        faults = {cause.call.operator: cause for cause in reversed(self._sides.table.causes) if _is_fault(cause)}
        bounds: dict[str, tuple[Dtype, float]] = {}
        for position, module, row, sources in find_own_results(self._sides):
            call, operand = module.target, operand_of(row)
            if row.cause or row.is_left_out or not operand or abs(operand.deviation.gain - 1) < MIN_GAIN:
                continue
            if call.name not in bounds:
                forward = (self._sides.forward_of(module) or module).target
                calls = [call, forward, *self._inside[call.name], *self._inside[forward.name]]
                bounds[call.name] = self._precision(forward, calls), self._weights_error(calls)
            dtype, weights_error = bounds[call.name]
            unit = tolerances.rounding(dtype, UNSEEN_STEPS + tolerances.summation_steps(_longest_axis(module)))
            is_cut_off = dtype is self._sides.reduced_precision(call)
            allowed = max((CLEAR if is_cut_off else 1) * BETWEEN_GAIN * unit, MIN_GAIN) + MARGIN * weights_error
            if _has_underflowed(operand, dtype) or not find_gain_of_many_steps(operand, unit, allowed):
                continue
            fault = faults.get(call.operator) or next((each.cause for each in sources if each.cause), None)
            if fault:
                fault.inherit(row, self._sides.table.place)
            elif gain := find_gain_of_many_steps(operand, unit, allowed := allowed + inherited_gain(sources)):
                row.allowed = allowed
                reason = (
                    f"it is {gain:.5g} times the bench's, where rounding in {dtype.name} explains a factor "
                    f"within {allowed:.1e} of 1; this call's own code made it"
                )
                faults[call.operator] = self._add_cause(position, call, row, reason, None)

    def _has_the_benchs_inputs(self, pair: CallPair) -> bool:
        """Say whether the inputs differ by one cast at most. The run may have been isolated with another bench."""
        forward = self._sides.forward_of(pair) or pair
        for row in (*pair.rows, *forward.rows):
            if row.target.role is Role.INPUT and row.deviation and row.deviation.differing:
                operand = operand_of(row)
                if not operand or operand.rms > operand.dtype.epsilon * operand.scale + operand.dtype.smallest:
                    return False
        return True

    def _judge_call(self, position: int, pair: CallPair) -> None:
        call, forward = pair.target, self._sides.forward_of(pair) or pair
        own_calls = [call, forward.target, *self._inside[call.name], *self._inside[forward.target.name]]
        if pair is forward and not self._has_earlier_steps:
            self._judge_weights(position, pair)
        own_ids = set(map(id, own_calls))
        results = [row for row in pair.rows if row.target.role is Role.OUTPUT and row.bench and not row.is_left_out]
        for row in results:
            if call.phase is Phase.BACKWARD and row.origin is Origin.INTRODUCED and has_only_moved(forward, row):
                _excuse_as_tie(row, self._sides.table)
        weights = [row for row in forward.rows if row.target.role is not Role.OUTPUT and _is_fault(row.cause)]
        known = [row.cause for row in weights if row.target.role is Role.PARAMETER or not row.deviation]
        known += filter(_is_fault, (*self._own_causes[forward.target.name], *self._own_causes[call.name]))
        fault = self._faults.get(call.operator) if pair is not forward else None
        fault = fault or next(iter(known), None)
        dtype = self._precision(forward.target, own_calls)
        for row in results:
            if row.unreadable or (row.cause and id(row.cause.call) in own_ids and _is_fault(row.cause)):
                continue
            reason, kind = self._describe_fault(pair, row, dtype, self._weights_error(own_calls))
            if reason and fault:
                _forget_cause(row)
                fault.inherit(row, self._sides.table.place)
            elif reason and not (row.cause and id(row.cause.call) in own_ids and row.cause.rule in _EXCUSES):
                fault = self._add_cause(position, pair.target, row, reason, kind)
            elif row.cause and id(row.cause.call) not in own_ids and not fault and operand_of(row):
                _forget_cause(row)
        if fault:
            self._faults.setdefault(call.operator, fault)

    def _judge_weights(self, position: int, pair: CallPair) -> None:
        for row in pair.rows:
            if row.target.role is Role.PARAMETER and row.verdict is Verdict.PASS and (operand := operand_of(row)):
                epsilon = operand.dtype.epsilon
                if gain := find_gain(row, operand, epsilon, max(ISOLATED_GAIN * epsilon, MIN_GAIN)):
                    self._add_cause(position, pair.target, row, f"it is {gain:.5g} times the bench's", Kind.WEIGHTS)

    def _describe_fault(
        self, pair: CallPair, row: Row, dtype: Dtype, weights_error: float
    ) -> tuple[str | None, Kind | None]:
        """Say how a result is further off than rounding explains, if it is, and of which kind that fault is."""
        target, bench, operand = row.target.content, row.bench and row.bench.content, operand_of(row)
        if type(target) is not Tensor or type(bench) is not Tensor:
            return None, None
        if mismatch := find_mismatch(row, target, bench, by_checksum=False):
            return (mismatch.reason if mismatch.kind else None), mismatch.kind  # rounding can tip a choice of indices
        if operand is None or not operand.rms or _has_underflowed(operand, dtype):
            return None, None
        unit = tolerances.rounding(dtype, UNSEEN_STEPS + tolerances.summation_steps(_longest_axis(pair)))
        # TF32 may cut its operands off, which always makes them smaller.
        is_cut_off = dtype is self._sides.reduced_precision(pair.target)
        allowed = max((2 if is_cut_off else ISOLATED_GAIN) * unit, MIN_GAIN) + MARGIN * weights_error
        # A parameter's gradient is a sum over the batch, whose terms cancel.
        element_error = unit * (MARGIN if pair.target.phase is Phase.PARAMETER_GRADIENTS else 1)
        if gain := find_gain(row, operand, element_error, allowed):
            row.allowed = allowed
            reason = (
                f"given the bench's inputs, its result is {gain:.5g} times the bench's, "
                f"where rounding in {dtype.name} explains a factor within {allowed:.1e} of 1"
            )
            return reason, Kind.SCALE if pair.target.phase is Phase.FORWARD else None
        return self._describe_size(pair, row, operand, dtype, ISOLATED_ERROR * unit + MARGIN * weights_error), None

    def _describe_size(self, pair: CallPair, row: Row, operand: Operand, dtype: Dtype, allowed: float) -> str | None:
        own = row.own_error
        if pair.target.phase is not Phase.FORWARD or (own and own.target.excess <= 1):
            return None  # the terms of a gradient cancel too often, so the usual limits decide
        modules = sum(call.is_module for call in self._inside[pair.target.name] if not call.is_displaced)
        allowed *= math.sqrt(1 + modules) * (SKETCH_SPREAD if operand.deviation.estimated else 1)
        error = operand.deviation.relative_l2
        row.allowed = min(allowed, tolerances.GROSS)
        if error <= row.allowed:
            return None
        return (
            f"given the bench's inputs, its relative error is {error:.1e}, "
            f"where rounding in {dtype.name} explains {row.allowed:.1e}"
        )

    def _precision(self, forward: Call, calls: list[Call]) -> Dtype:
        """Return the coarsest dtype of all that a module computes with. Under autocast its results may be wider."""
        pairs = (self._sides.pairs[id(call)] for call in calls)
        tensors = (value.content for pair in pairs for row in pair.rows for value in (row.target, row.bench) if value)
        dtypes = {dtype_of(tensor) for tensor in tensors if type(tensor) is Tensor}
        reduced = filter(None, map(self._sides.reduced_precision, (forward, *calls)))
        return reduce(coarser, (*(dtype for dtype in dtypes if not dtype.is_exact), *reduced), FLOAT64)

    def _weights_error(self, calls: list[Call]) -> float:
        """Return how far a module's weights differ beyond one cast, as they do after an optimizer's step."""
        rows = (row for call in calls for row in self._sides.pairs[id(call)].rows if row.target.role is Role.PARAMETER)
        weights = filter(None, (operand_of(row) for row in rows if not _is_fault(row.cause)))
        return max([0.0, *(min(each.deviation.relative_l2, 1.0) - each.dtype.epsilon / 2 for each in weights)])

    def _add_cause(self, position: int, call: Call, row: Row, reason: str, kind: Kind | None) -> Cause:
        table = self._sides.table
        _forget_cause(row)
        table.causes = [cause for cause in table.causes if cause.row is not row]
        cause = Cause(table.place, position, call, row, kind, reason, rule=RULE, evidence=evidence_of(row))
        table.causes.append(cause)
        row.verdict, row.reason, row.cause = Verdict.ERROR, reason, cause
        return cause


def _excuse_as_tie(row: Row, table: Table) -> None:
    cause = row.cause
    assert cause
    cause.verdict, cause.rule = Verdict.WARNING, "tipped_by_rounding"
    cause.reason = row.reason = "rounding tipped ties among the largest inputs: the gradient has only changed places"
    for affected in (each for each in table.rows() if each.cause is cause):
        affected.verdict = Verdict.WARNING


def _mark_not_isolated(pair: CallPair, reason: str) -> None:
    results = [row for row in pair.rows if row.target.role is Role.OUTPUT] or pair.rows
    for row in results:
        if row.verdict is Verdict.PASS:
            row.verdict, row.reason = Verdict.WARNING, f"not isolated: {reason}"


def _forget_cause(row: Row) -> None:
    if row.cause and row.cause.row is not row:
        row.cause.inherited_rows -= 1
    row.verdict, row.reason, row.cause = Verdict.PASS, "", None


def _has_underflowed(operand: Operand, dtype: Dtype) -> bool:
    return operand.scale < 16 * dtype.smallest / dtype.epsilon


def _is_fault(cause: Cause | None) -> bool:
    return cause is not None and cause.verdict is Verdict.ERROR


def _longest_axis(pair: CallPair) -> int:
    tensors = (row.target.content for row in pair.rows)
    return max((max(tensor.shape, default=1) for tensor in tensors if type(tensor) is Tensor), default=1)
