"""Finding the tensors that a row comes from, and the limit that follows from their errors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from msprobe.comparison.arrange.assembly import assembly_of
from msprobe.comparison.checkpoints.stored_weight import StoredWeight
from msprobe.comparison.results import CallPair, Kind, Row, Verdict
from msprobe.core.dtypes import Dtype, coarser
from msprobe.diagnosis.case import Case, Link
from msprobe.diagnosis.checkpoints.weight_rules import limit_of_one_cast
from msprobe.diagnosis.checks import forms
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import UNBOUNDED, Recent, Trace
from msprobe.diagnosis.noise import limits
from msprobe.diagnosis.noise.operands import Mismatch, Operand, operand_of
from msprobe.diagnosis.noise.slopes import call_tensors
from msprobe.diagnosis.tolerances import AFTER_A_FAULT, CANCELLED, CLEAR, GROSS, MARGIN
from msprobe.dump.model import UNINITIALIZED, Call, Format, Phase, Role, Tensor, dtype_of
from msprobe.operators.arguments import is_weight
from msprobe.operators.entry import Family
from msprobe.operators.table import common_name, family_of, family_of_class

_NORMS = ("norm", "foreachnorm")
_UNSEEN_WORK = (Family.OPAQUE, Family.COLLECTIVE)
_INNER_TRACES = 4


class Origins:
    """Builds the `Case` of each row from the traces of the rows that were judged before it."""

    def __init__(self, sides: Sides, recent: Recent) -> None:
        self.traces: dict[int, Trace] = {}  # by the `id` of each row that has been judged
        self.recent = recent
        self.has_begun_backward = False
        self.has_earlier_steps = bool(recent.traces)
        self._sides = sides
        self._is_loose = sides.table.place.format is Format.LOOSE  # nothing says that one tensor comes from another
        self._inner: defaultdict[str, list[Trace]] = defaultdict(list)
        self._parameters = {
            id(row.target.content): f"{pair.target.operator}.{row.target.slot.partition('.')[2]}"
            for pair in sides.calls
            if pair.target.is_module
            for row in pair.rows
            if row.target.role is Role.PARAMETER
        }

    def weight_name(self, call: Call, row: Row) -> str | None:
        """Return a name that this weight has in every step, or None if the row holds none."""
        value = row.target
        if value.is_output or not call.is_forward or type(value.content) is not Tensor:
            return None
        if value.source and value.source.startswith(("parameter:", "buffer:")):
            return value.source
        if name := self._parameters.get(id(value.content)):
            return name
        is_loaded = not self._parameters and is_weight(call, value) and not self._sides.target.earlier(value)
        return f"{call.name}.{value.slot}" if is_loaded else None

    def case_of_result(
        self, pair: CallPair, row: Row, operand: Operand | None, mismatch: Mismatch | None, inputs: Sequence[Trace]
    ) -> Case:
        """Build the case of a call's own result. For a backward call, `inputs` include its forward's tensors."""
        sides, call = self._sides, pair.target
        unrelated = _other_list_members(pair, row)
        if unrelated:
            traces = {id(self.traces.get(key)) for key in unrelated}
            inputs = [trace for trace in inputs if id(trace) not in traces] or inputs
        case = Case(pair, row, operand, mismatch, Link.RESULT, inputs)
        if not sides.has_inputs or call.lacks_inputs:
            return self._case_of_untraced(case)
        family = family_of(call.operator)
        if family in _UNSEEN_WORK:
            case.parents = [*inputs, *self._inner.get(_module_key(call), ()), *self._inner.get(call.name, ())]
        if operand is None:
            return case
        precision = sides.reduced_precision(call)
        if call.is_forward and common_name(call.operator) in _NORMS and len(inputs) == 1:
            given, error = inputs[0].operand, inputs[0].error
            if given and 0 < error < CANCELLED * given.error:
                case.limit = limits.limit_of_cancelled_norm(given, given.scale * given.error / error, operand)
                return case
        if inner := call.inner or (pair.bench and pair.bench.inner):
            results = (operand_of(own) for own in pair.rows if own.target.is_output)
            largest = None if call.is_forward else max(each.scale for each in results if each)
            case.limit = limits.limit_of_inner_calls(_operands(case.parents), operand, inner, precision, largest)
            return case
        if len(case.parents) > len(inputs) or family is Family.COLLECTIVE:
            case.limit = limits.limit_of_unseen_work(_operands(case.parents), operand, coarsest=precision)
            if call.phase is not Phase.PARAMETER_GRADIENTS:
                return case
        own = replace(pair, rows=[each for each in pair.rows if id(each) not in unrelated]) if unrelated else pair
        tensors = call_tensors(own, sides.forward_of(pair), self._operand, precision)
        if call.phase is Phase.PARAMETER_GRADIENTS:  # the gradient that arrived is in the module's backward record
            tensors = tensors._replace(gradients=_operands(self.arriving_gradients(pair)))
        is_layer = call.is_module and call.is_forward and family_of_class(call.operator) is Family.CONTRACTION
        case.limit = (limits.limit_of_linear_module if is_layer else limits.limit_of_result)(tensors, operand)
        return case

    def arriving_gradients(self, pair: CallPair) -> list[Trace]:
        """Return what a module's backward call was given, for the record of its parameters' gradients."""
        backward = self._sides.target.calls.get((pair.target.operator, pair.target.number, Phase.BACKWARD))
        rows = self._sides.pairs[id(backward)].rows if backward else ()
        rows = [row for row in rows if row.target.role is Role.INPUT]
        if backward and backward.is_isolated:  # its own gradient shows nothing of the noise in a tied weight's
            rows += [row for other in self._backward_calls_tied_to(pair) for row in other.rows]
        return [self.traces[id(row)] for row in rows if id(row) in self.traces]

    def _backward_calls_tied_to(self, pair: CallPair) -> Iterator[CallPair]:
        """Yield the backward calls of the other modules that have one of this module's parameters."""
        sides = self._sides
        forward = sides.target.forward_of(pair.target)
        for other in sides.calls_tied_to(forward) if forward else ():
            if backward := sides.target.calls.get((other.operator, other.number, Phase.BACKWARD)):
                yield sides.pairs[id(backward)]

    def case_of_earlier_tensor(
        self, pair: CallPair, row: Row, operand: Operand | None, mismatch: Mismatch | None, inputs: Sequence[Trace]
    ) -> Case:
        """Build the case of an input or of a module's result, which an earlier row may have shown."""
        case = Case(pair, row, operand, mismatch, Link.VIEW, ())
        if not self._is_loose and self._follow_edges(case, inputs):
            return case
        if row.target.is_output:
            result = self.case_of_result(pair, row, operand, mismatch, [*inputs, *case.parents])
            result.target_calls, result.bench_calls = case.target_calls, case.bench_calls
            return result
        is_updated = self.has_begun_backward and self._sides.target.overwriter_of(row.target) is None
        if self._sides.is_one_of_many_slices(row):
            case.parents = self._other_choices() or [each for each in inputs if each.carried and each.error > GROSS]
            if case.parents:  # the two calls may belong to different experts
                case.link, case.limit = Link.UNTRACED, limits.limit_of_untraced(operand, 0.0, 0.0) if operand else None
                return case
        if not is_updated and not case.parents and self.weight_name(pair.target, row):
            case.link = Link.WEIGHT
            case.limit = limits.limit_of_untraced(operand, 0.0, 0.0) if operand else None
            return case
        return self._case_of_untraced(case)

    def note_result(self, call: Call, traces: list[Trace]) -> None:
        """Keep a call's noisiest results for the module around it, whose own work on them may not be recorded."""
        inner = self._inner.pop(call.name, []) + self._inner.pop(_module_key(call), []) if call.is_module else []
        if call.parent is not None:
            keys = [call.parent]
        else:  # without `construct.json`, a module's path still tells which ones enclose it
            path = _module_key(call).split(".") if call.is_module else []
            keys = [".".join(path[:length]) for length in range(max(len(path) - 2, 1), len(path))]
        for key in keys:
            kept = self._inner[key]
            kept += traces + inner
            if len(kept) > 2 * _INNER_TRACES:
                kept.sort(key=lambda trace: (not trace.carried, -trace.error))
                del kept[_INNER_TRACES:]

    def _follow_edges(self, case: Case, inputs: Sequence[Trace]) -> bool:
        """Fill in the parents that the dataflow gives. Return whether they settle where the tensor comes from."""
        sides, operand = self._sides, case.operand
        target, bench = sides.ancestries(case.row)
        found = [self.traces.get(id(sides.rows[id(value)])) for value in target.values + bench.values]
        case.parents = list(dict.fromkeys(filter(None, found)))
        calls, is_computed = target.calls + bench.calls, None
        if calls:
            case.target_calls = [pair for call in target.calls if (pair := sides.pairs[id(call)]).bench is None]
            case.bench_calls, is_computed = bench.calls, forms.first_computing(calls)
        if is_computed and case.row.target.is_output:  # a module's fused kernel may leave no edges
            case.parents = [*case.parents, *(trace for trace in inputs if trace.carried)]
        operands = _operands(case.parents)
        if is_computed:
            case.link = Link.OTHER_CALLS
            # Gradients have no edges, so the calls that unscale or clip them may lead back to nothing.
            if not sides.is_fully_recorded or self.has_begun_backward:
                typical, largest = self.recent.noise()
                case.limit = limits.limit_of_untraced(operand, typical, largest) if operand else None
            own = limits.limit_of_other_calls(operands, operand, _coarsest(calls), calls) if operand else None
            case.limit = max(filter(None, (own, case.limit)), key=lambda limit: limit.passing, default=None)
            return True
        if not case.parents:
            return False
        if operand and (target.is_sum or bench.is_sum):
            case.limit = limits.limit_of_sum(operands, operand)
        elif operand:
            case.limit = limits.limit_of_view(operands, operand, _coarsest(calls) if calls else None)
        if target.is_certain and sides.is_fully_recorded:
            rows = [{id(sides.rows[id(value)]) for value in side.values} for side in (target, bench)]
            if all(rows) and rows[0].isdisjoint(rows[1]):
                case.other_sources = target.values[0].name, bench.values[0].name
            if rows[0] != rows[1] and case.pair.bench and case.pair.bench.number != case.pair.target.number:
                case.parents += self._other_choices()
            return True
        if operand and case.limit and not case.mismatch and operand.rms <= case.limit.passing:
            # Tensors that have underflowed hold so few values that unrelated ones look alike, and any error passes.
            has_underflowed = operand.error >= GROSS and operand.rms < MARGIN * operand.dtype.smallest
            return not (has_underflowed and case.row.target.is_output)
        return any(
            parent.carried and parent.error * AFTER_A_FAULT >= (operand.error if operand else 1)
            for parent in case.parents
        )

    def _case_of_untraced(self, case: Case) -> Case:
        """Complete the case of a tensor that no recorded call gave. The latest tensors stand in for its parents."""
        sides, operand, call = self._sides, case.operand, case.pair.target
        case.link, case.maker = (
            Link.UNTRACED,
            sides.target.overwriter_of(case.row.target) or self._module_that_made(case),
        )
        if self._is_loose:
            case.limit = limits.limit_of_untraced(operand, 0.0, 0.0) if operand else None
            if operand and case.limit and type(case.row.target) is StoredWeight:
                case.limit = limit_of_one_cast(case.row, operand, case.limit)
            return case
        forward = sides.forward_of(case.pair) if not call.is_forward else None
        saved = [self.traces[id(row)] for row in (forward.rows if forward else ()) if id(row) in self.traces]
        typical, largest = self.recent.noise()
        largest = max([largest, *(parent.error for parent in case.parents if not parent.carried)])
        if operand:
            as_computed = operand._replace(dtype=coarser(operand.dtype, sides.jitter)) if sides.jitter else operand
            case.limit = limits.limit_of_untraced(as_computed, typical, largest, _operands(saved))
            if noisy := self.recent.noisy_gradient(operand.shape):
                case.limit = case.limit._replace(worst=max(case.limit.worst, operand.rms))
                case.parents = [*case.parents, noisy]
        # Only a cause that is large enough can have reached it unseen.
        needed = operand.error / (AFTER_A_FAULT * MARGIN * CLEAR) if operand and not case.mismatch else 0.0
        candidates = (*saved, *self.recent.traces, *filter(None, [self.recent.worst_fault]))
        is_small = operand and case.limit and operand.rms <= min(case.limit.passing, GROSS * case.limit.scale)
        if is_small and not case.mismatch:
            candidates = ()
        is_first_pass = call.is_forward and not (self.has_begun_backward or self.has_earlier_steps)
        is_written = case.maker or case.row.target.source == UNINITIALIZED
        if sides.is_fully_recorded and is_first_pass and operand and not (case.mismatch or is_written):
            # Ties pass through recorded indexing, so none of them excuses floats that came from outside.
            candidates = tuple(
                trace for trace in candidates if trace.carried and trace.carried[0].cause.verdict is Verdict.ERROR
            )
        case.parents = [*case.parents, *(trace for trace in candidates if trace.carried and trace.error >= needed)]
        if operand is None and self._may_be_chosen_unseen(case):
            case.parents += [trace for trace in self.recent.traces if trace.operand][-2:]
            case.parents += [trace for trace in self.recent.traces if not (trace.operand or trace.carried)]
        return case

    def _other_choices(self) -> list[Trace]:
        """Return the latest indices or sizes that differ. After them, a loop over experts takes other turns."""
        return [trace for trace in self.recent.traces if trace.error == UNBOUNDED and trace.carried][-1:]

    def _may_be_chosen_unseen(self, case: Case) -> bool:
        """Say whether an unrecorded call may have picked these integers by the latest floats, as `argmax` does."""
        sides, call, source = self._sides, case.pair.target, case.row.target.source
        if sides.is_fully_recorded:
            return case.mismatch is not None and case.mismatch.kind is Kind.SHAPE
        # Of the integers that a model is given, only the tokens come from its earlier scores. They index a weight.
        indexes_a_weight = any(is_weight(call, value) for value in call.values)
        return source is None or source not in sides.model_inputs or indexes_a_weight

    def _module_that_made(self, case: Case) -> Call | None:
        """Return the enclosing module if its own unrecorded code must have made this input of an inner module."""
        call, tensor = case.pair.target, case.row.target.content
        if self._sides.has_api_calls or call.parent is None or type(tensor) is not Tensor or dtype_of(tensor).is_exact:
            return None
        assembly = assembly_of(case.row.target)
        if (case.row.target.is_output and call.lacks_inputs) or (assembly and assembly.has_culprit):
            return None
        around = self._sides.by_name.get(call.parent)
        given = (row.target.content for row in (around.rows if around else ()) if row.target.role is Role.INPUT)
        is_given = any(type(other) is Tensor and other[2:4] == tensor[2:4] for other in given)
        has_computed = self.recent.traces or (assembly and self.traces)
        return around.target if around and not is_given and has_computed else None

    def _operand(self, row: Row) -> Operand | None:
        trace = self.traces.get(id(row))
        return trace.operand if trace else None


def _operands(traces: Sequence[Trace]) -> list[Operand]:
    return [trace.operand for trace in traces if trace.operand]


def _module_key(call: Call) -> str:
    return f"{call.is_forward}.{call.operator.partition('.')[2].rpartition('.')[0]}"


def _coarsest(calls: Sequence[Call]) -> Dtype | None:
    found = None
    for value in (value for call in calls for value in call.values):
        if type(value.content) is Tensor:
            found = coarser(dtype_of(value.content), found or dtype_of(value.content))
    return found


def _other_list_members(pair: CallPair, result: Row) -> set[int]:
    """Return the ids of the inputs that a result of a `foreach` kernel does not depend on."""
    if "_foreach_" not in pair.target.operator or not pair.target.is_forward:
        return set()
    index = result.target.slot.rpartition(".")[2]
    slots = ((row, row.target.slot.split(".")) for row in pair.rows if not row.target.is_output)
    return {id(row) for row, parts in slots if len(parts) == 3 and parts[2] != index}
